"""What a study that runs itself is asked for, parsed and checked once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any

from sl_tracker.design.input_ranges import InputRanges
from sl_tracker.design.target import Target
from sl_tracker.errors import InputError
from sl_tracker.limits import MAX_CANDIDATES
from sl_tracker.plain import stable_id
from sl_tracker.planning.request import Amount, read_amount, read_sizes, read_whole_number

# A law needs two sizes, and the run that checks it needs a third.
FEWEST_SIZES = 3


@dataclass(frozen=True, kw_only=True)
class StudySettings:
    """The keywords of `sl_tracker.run_study` that decide which jobs are run. It describes each of them.

    `sizes` is ordered from the smallest up.
    """

    sizes: Mapping[Any, float]
    flops: float
    tokens_per_step: int
    lr: float
    target: Target
    precision: float | None
    warmup_steps: int | None
    decay: float
    seed: int
    max_tokens: float | None
    inputs: InputRanges

    @cached_property
    def aim(self) -> str:
        """A digest of the sizes and the target. When it changes, a finished study may go on."""
        return stable_id(self.sizes, self.target)

    @classmethod
    def parse(
        cls,
        *,
        sizes: Mapping[Any, Amount],
        flops: Amount,
        tokens_per_step: Amount,
        lr: float,
        target_flops: Amount | None = None,
        target_params: Amount | None = None,
        target_tokens: Amount | None = None,
        precision: float | None = None,
        warmup_steps: int | None = None,
        decay: float = 0.2,
        seed: int = 0,
        max_tokens: Amount | None = None,
        inputs: Mapping[str, Sequence[float]] | None = None,
        mixture: Iterable[str] = (),
    ) -> "StudySettings":
        """Read the keywords, and raise an `InputError` for any that is wrong."""
        if not isinstance(seed, Integral) or isinstance(seed, bool) or not 0 <= int(seed) < 2**32:
            raise InputError(f"seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}")
        if precision is not None:
            precision = _read_share("precision", precision, "0.02 for a forecast within 2% either way")
        if warmup_steps is not None:
            warmup_steps = read_whole_number("warmup_steps", warmup_steps, least=0)
        return cls(
            sizes=_read_sizes(sizes),
            flops=read_amount("flops", flops),
            tokens_per_step=read_whole_number("tokens_per_step", tokens_per_step),
            lr=read_amount("lr", lr),
            target=Target.parse(target_flops, target_params, target_tokens),
            precision=precision,
            warmup_steps=warmup_steps,
            decay=_read_share("decay", decay, "0.2 for the last fifth of each budget"),
            seed=int(seed),
            max_tokens=None if max_tokens is None else read_amount("max_tokens", max_tokens),
            inputs=InputRanges.parse(inputs, mixture),
        )


def _read_share(name: str, value: Any, example: str) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"{name} must lie between 0 and 1, such as {example}, not {value!r}")
    return float(value)


def _read_sizes(sizes: Mapping[Any, Amount]) -> dict[Any, float]:
    if not isinstance(sizes, Mapping):
        raise InputError(
            "sizes must map each size that your code can build to about how many parameters it has, "
            f"such as {{128: '1.2M', 192: '3.4M', 256: '7M'}}, not {sizes!r}"
        )
    if not FEWEST_SIZES <= len(sizes) <= MAX_CANDIDATES:
        raise InputError(
            f"a study takes {FEWEST_SIZES} to {MAX_CANDIDATES} sizes, not {len(sizes)}; six or more, "
            "each about twice the one before, work best"
        )
    return read_sizes(sizes)
