"""The choices that shape a fit."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from numbers import Integral, Real

from sl_tracker.errors import InputError
from sl_tracker.limits import MAX_DOMAINS, MAX_DRAWS, MAX_INPUTS, MAX_LOSSES
from sl_tracker.points.schema import table_columns

COUNTS = {
    "params": "all parameters (the active ones, with experts)",
    "total_params": "all parameters, idle experts included",
    "non_embedding_params": "parameters outside the embeddings",
    "flops_per_token": "FLOPs per token",
}
_SIZE_UNITS = {
    "params": "parameters",
    "total_params": "total parameters",
    "non_embedding_params": "non-embedding parameters",
    "flops_per_token": "FLOPs per token",
}
RESIDUALS = ("log", "raw")
# Fewer draws than this cannot place the ends of a 95% interval.
MIN_DRAWS = 20
# A reader needs a loss, so it is given this constant until several losses have been averaged.
NO_LOSS_YET = "1"

Names = str | Iterable[str] | None
Losses = Names | Mapping[str, float]


@dataclass(frozen=True)
class FitSettings:
    """The keywords of `sl_tracker.fit`, which describes them, passed inward as one object."""

    law: str = "default"
    count: str = "params"
    metric: str = "loss"
    # The ceiling is given when higher is better. The law is then fitted to the ceiling minus the metric.
    ceiling: float | None = None
    pin: Mapping[str, float] = field(default_factory=dict)
    residuals: str = "log"
    draws: int = 1000
    seed: int = 0
    # These three may hold patterns such as "weight_*". Those of a fit hold the names that were found.
    inputs: Sequence[str] = ()
    mixture: Sequence[str] = ()
    losses: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._read_inputs()
        for name in ("law", "count", "metric"):
            if not isinstance(value := getattr(self, name), str):
                raise InputError(f"{name} must be text, not {value!r}")
        if self.count not in COUNTS:
            raise InputError(f"count must be one of {', '.join(COUNTS)}, not {self.count!r}")
        if self.residuals not in RESIDUALS:
            raise InputError(f"residuals must be {' or '.join(RESIDUALS)}, not {self.residuals!r}")
        if not isinstance(self.draws, Integral) or not MIN_DRAWS <= self.draws <= MAX_DRAWS:
            raise InputError(
                f"draws must be a whole number from {MIN_DRAWS} to {MAX_DRAWS:,}, not {self.draws!r}"
            )
        if not isinstance(self.seed, Integral) or self.seed < 0:
            raise InputError(f"seed must be a whole number, zero or more, not {self.seed!r}")
        if self.ceiling is not None and not _is_finite(self.ceiling):
            raise InputError(f"ceiling must be a finite number, not {self.ceiling!r}")
        if not isinstance(self.pin, Mapping) or not all(map(_is_finite, self.pin.values())):
            raise InputError(f"pin must give coefficients finite values, such as E=1.7, not {self.pin!r}")

    @staticmethod
    def further(
        inputs: Names, mixture: Names, losses: Losses
    ) -> tuple[Sequence[str], Sequence[str], dict[str, float]]:
        """Read the last three fields.

        One name stands for a list of it, and names of losses for equal weights.
        """
        names = _read_names("losses", losses, MAX_LOSSES)
        weights = dict(losses) if isinstance(losses, Mapping) else dict.fromkeys(names, 1.0)
        return (
            _read_names("inputs", inputs, MAX_INPUTS),
            _read_names("mixture", mixture, MAX_DOMAINS),
            weights,
        )

    def _read_inputs(self) -> None:
        # Flags, settings files and fit files give these fields as they were written.
        read = self.further(self.inputs, self.mixture, self.losses)
        for name, value in zip(("inputs", "mixture", "losses"), read, strict=True):
            object.__setattr__(self, name, value)
        losses = self.losses
        if not all(_is_finite(weight) and weight > 0 for weight in losses.values()):
            raise InputError(f"losses must give each loss a weight above zero, not {losses!r}")
        if losses and (self.metric != "loss" or self.ceiling is not None):
            raise InputError("losses says what to fit, so it takes no metric and no ceiling")
        if both := set(self.inputs) & set(self.mixture):
            raise InputError(f"{both.pop()!r} cannot be both an input and a weight of the mixture")

    @property
    def input_names(self) -> tuple[str, ...]:
        """The settings and the weights."""
        return (*self.inputs, *self.mixture)

    def mapped_inputs(self, columns: Mapping[str, str] | None) -> list[str]:
        """Name the inputs that `columns` gives a key or a formula for, and that no reader knows."""
        return [
            name
            for name, theirs in (columns or {}).items()
            if theirs
            and not table_columns([name])
            and any(fnmatchcase(name, each) for each in self.input_names)
        ]

    @property
    def size_unit(self) -> str:
        return size_unit(self.count)

    @property
    def higher_is_better(self) -> bool:
        return self.ceiling is not None

    @property
    def loss_name(self) -> str:
        """What the law's L stands for."""
        if len(self.losses) > 1:
            kind = "mean" if len(set(self.losses.values())) == 1 else "weighted mean"
            return f"the {kind} of {', '.join(self.losses)}"
        if self.losses:
            return next(iter(self.losses))
        return self.metric if self.ceiling is None else f"{self.ceiling:g} − {self.metric}"

    def in_metric(self, loss: float, low: float, high: float) -> tuple[float, float, float]:
        """Convert a forecast of L and its interval to values of the user's own metric."""
        top = self.ceiling
        return (loss, low, high) if top is None else (top - loss, top - high, top - low)

    def columns(self, given: Mapping[str, str] | None) -> dict[str, str] | None:
        """Give the mapping for a reader, which puts the metric in the place of the loss."""
        if self.metric != "loss" and (given or {}).get("loss") not in (None, "", self.metric):
            raise InputError(
                f"both the metric {self.metric!r} and the column for loss say what to fit; give one"
            )
        ours = self.mapped_inputs(given)
        mapping = {name: theirs for name, theirs in (given or {}).items() if name not in ours}
        if self.losses:
            return {"loss": NO_LOSS_YET} | mapping
        return mapping | ({} if self.metric == "loss" else {"loss": self.metric}) or None


def _read_names(what: str, given: Names, most: int) -> tuple[str, ...]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    names = () if given is None else tuple(given) if is_list else (given,)
    if not all(isinstance(name, str) and name for name in names):
        raise InputError(f"{what} takes the names of columns, not {given!r}")
    if len(names) > most:
        raise InputError(f"{what} takes at most {most} columns, not {len(names):,}")
    return tuple(dict.fromkeys(map(str, names)))


def size_unit(count: str) -> str:
    return _SIZE_UNITS[count]


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
