"""The keywords that ScalingRun and both ScalingCallbacks share."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral, Real
from os import PathLike
from typing import Any

import torch.distributed as dist

from sl_tracker.callbacks.schedule import Decay
from sl_tracker.design.jobs import Job
from sl_tracker.errors import InputError
from sl_tracker.limits import MAX_BUDGETS, MAX_SIZE
from sl_tracker.points.schedules import DECAY_SHAPES
from sl_tracker.points.schema import check_input_name
from sl_tracker.points.sizes import parse_size
from sl_tracker.running.launched_job import LaunchedJob, current_job
from sl_tracker.tracking.address import with_credentials

Size = float | str
Folder = str | PathLike[str]

_SIZES = ("flops_per_token", "active_params", "peak_flops", "unique_tokens")
_LONGEST_NAME = 200
_TEXTS = ("experiment", "run_id", "name", "study", "data", "tokenizer", "validation_set")


class _Unstated(float):
    """A default that a job may replace, unlike the same number when the user states it."""


class _FromJob(int):
    """A number that the job has given, and that the user has not confirmed."""


DEFAULT_DECAY: float = _Unstated(0.2)


@dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    """The keywords of a run. `ScalingRun` describes each of them."""

    job: Job | None = None
    experiment: str | None = None
    tracking_uri: str | None = field(default=None, repr=False)  # it may hold a password
    run_id: str | None = None
    name: str | None = None

    study: str | None = None
    data: str | None = None
    tokenizer: str | None = None
    validation_set: str | None = None
    unique_tokens: Size | None = None
    inputs: Mapping[str, float] | None = None
    seed: int | None = None

    tokens_per_step: Size | Callable[[Any], Any] | None = None
    tokens_seen: Size | None = None
    unit: str = "tokens"
    active_params: Size | None = None
    flops_per_token: Size | None = None
    peak_flops: Size | None = None
    data_group: Any = None

    evaluate: Callable[[], Any] | None = None
    evaluate_every: int | None = None
    log_every: int = 10

    budgets: Sequence[Size] = ()
    decay: float = DEFAULT_DECAY
    decay_shape: str | Callable[[float], float] = "sqrt"
    decay_floor: float = 0.0
    on_decay: Callable[[float], Any] | None = None
    decay_last: bool | None = None
    state: Sequence[Any] = ()
    snapshot_dir: Folder | None = None
    weights_dir: Folder | None = None
    fork_dir: Folder | None = None

    def __post_init__(self) -> None:
        for name in ("snapshot_dir", "weights_dir", "fork_dir"):
            self._require(name, isinstance(getattr(self, name), str | PathLike | None), "a path")
        self._require("job", isinstance(self.job, Job | None), "the job that a study passes to your function")
        self._require("seed", isinstance(self.seed, Integral | None), "a whole number")
        for name in _TEXTS:
            self._require(name, isinstance(getattr(self, name), str | None), "text")
        for name in _SIZES:
            self.size(name)
        for name in ("evaluate_every", "log_every"):
            value = getattr(self, name)
            unset = value is None and name == "evaluate_every"
            self._require(
                name,
                unset or (isinstance(value, Integral) and int(value) > 0),
                "a whole number of steps, 1 or more",
            )
        for name in ("evaluate", "on_decay"):
            self._require(name, getattr(self, name) is None or callable(getattr(self, name)), "a function")
        shape, floor = self.decay_shape, self.decay_floor
        known = callable(shape) or (isinstance(shape, str) and shape in DECAY_SHAPES)
        self._require("decay_shape", known, f"one of {', '.join(DECAY_SHAPES)}, or a function")
        self._require("decay_floor", isinstance(floor, Real) and 0 <= floor < 1, "0 or more, and below 1")
        self.rate_decay.check()
        _ = self.earlier_tokens, self.input_values
        self._require("decay", isinstance(self.decay, Real) and 0 < self.decay < 1, "between 0 and 1")
        self._require(
            "state",
            isinstance(self.state, list | tuple) and not any(isinstance(x, Real | str) for x in self.state),
            "a list of objects, such as [scheduler, scaler, ema]",
        )
        if not callable(self.tokens_per_step):
            fixed = self.size("tokens_per_step")
            self._require("tokens_per_step", fixed is None or fixed.is_integer(), "a whole number")
        has_budgets = bool(self.token_budgets or self.job or (self.decay_last and current_job()))
        self._require("budgets", has_budgets or not self.decay_last, "given with decay_last")

    def with_job(self, counts_tokens: bool = False) -> "Settings":
        """Fill in what was left unsaid from the job, which may also be that of this process's environment.

        With `counts_tokens` the front end can count its batches, which is better than the job's word.
        """
        if (given := self.job or current_job()) is None:
            return replace(self, decay=float(self.decay))
        # Only a study reserves FLOPs. Being a copy, it is also safe from a restore of what the step reaches.
        job = LaunchedJob(
            **vars(given if isinstance(given, LaunchedJob) else replace(given, max_flops=math.inf))
        )
        ranks = dist.get_world_size(self.data_group) if dist.is_available() and dist.is_initialized() else 1
        per_rank, rest = divmod(job.tokens_per_step, ranks)
        if rest and self.tokens_per_step is None and not counts_tokens:
            raise InputError(f"the job's {job.tokens_per_step} tokens a step do not divide by {ranks} ranks")
        offered: dict[str, Any] = {
            "experiment": job.experiment,
            "tracking_uri": job.tracking_uri and with_credentials(job.tracking_uri),
            "study": job.study,
            "name": job.name[:_LONGEST_NAME],
            "seed": job.seed,
            "tokens_per_step": None if counts_tokens else _FromJob(per_rank),
            "decay_last": True,
        }
        taken = {name: value for name, value in offered.items() if getattr(self, name) is None}
        decay = job.decay if isinstance(self.decay, _Unstated) else self.decay
        return replace(self, job=job, budgets=self.token_budgets or job.budgets, decay=decay, **taken)

    @property
    def batch_is_the_jobs(self) -> bool:
        return isinstance(self.tokens_per_step, _FromJob)

    def size(self, name: str) -> float | None:
        """A field that may be written like "7B", as a number."""
        value = getattr(self, name)
        return None if value is None else read_size(name, value)

    @cached_property
    def token_budgets(self) -> tuple[int, ...]:
        listed = hasattr(self.budgets, "__len__") and not isinstance(self.budgets, str)
        self._require("budgets", listed, 'a list such as ["100M", "200M"]')
        if len(self.budgets) > MAX_BUDGETS:
            raise InputError(f"a trunk takes at most {MAX_BUDGETS} budgets, not {len(self.budgets)}")
        return tuple(sorted({round(read_size("budgets", budget)) for budget in self.budgets}))

    @cached_property
    def input_values(self) -> dict[str, float]:
        """The job's further inputs, and those that the user has given."""
        rule = "a mapping of names to finite numbers"
        self._require("inputs", isinstance(self.inputs, Mapping | None), rule)
        given = {**(self.job.inputs if self.job else {}), **(self.inputs or {})}
        for name, value in given.items():
            check_input_name(name)
            self._require("inputs", isinstance(value, Real) and math.isfinite(value), rule)
        return {name: float(value) for name, value in given.items()}

    @property
    def size_of_step(self) -> float:
        """`tokens_per_step` if that is a number, and zero if tokens are counted in each batch."""
        return 0 if callable(self.tokens_per_step) else self.size("tokens_per_step") or 0

    @property
    def rate_decay(self) -> Decay:
        return Decay(self.decay_shape, float(self.decay_floor))

    @property
    def earlier_tokens(self) -> int:
        """`tokens_seen` as a number. Unlike other sizes it may be zero."""
        return 0 if self.tokens_seen in (None, 0, "0") else round(read_size("tokens_seen", self.tokens_seen))

    def fork_tokens(self, budget: int) -> int:
        """Where the decay of a budget starts."""
        return round(budget * (1 - self.decay))

    def next_evaluation(self, steps: int) -> int:
        """By default twice in each doubling of the steps, so a long run spends almost nothing on it."""
        if self.evaluate_every is not None:
            return (steps // self.evaluate_every + 1) * self.evaluate_every
        return next(step for power in itertools.count(16) if (step := round(2 ** (power / 2))) > steps)

    def decays_in_trunk(self, budget: int) -> bool:
        return bool(self.decay_last) and budget == self.token_budgets[-1]

    @cached_property
    def replayed_budgets(self) -> tuple[int, ...]:
        if self.fork_dir is not None:
            return ()
        return tuple(budget for budget in self.token_budgets if not self.decays_in_trunk(budget))

    def _require(self, name: str, holds: bool, rule: str) -> None:
        if not holds:
            raise InputError(f"{name} must be {rule}, not {getattr(self, name)!r}")


def read_size(name: str, value: Size) -> float:
    try:
        size = parse_size(value)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if size > MAX_SIZE:
        raise InputError(f"{name} must be at most {MAX_SIZE:g}, not {value!r}")
    return size
