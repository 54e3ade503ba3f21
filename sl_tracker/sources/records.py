"""A training run as any tracker describes it, and the formulas and annealing rules that are read from it."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from sl_tracker.errors import InputError
from sl_tracker.points.schema import Column
from sl_tracker.points.sizes import parse_number

# One row of the points table, by column.
Row = dict[str, Any]

# In a formula this stands for the last step that the run logged.

LAST_STEP = "step"
_PLUS = re.compile(r"(?<!\d[eE])\+")
_RATE_METRIC = re.compile(r"(train/)?(learning_rate|lr)|lr-\w+(/\w+)?")
# Loggers write every so many steps, so the last entry may fall a little short of the end.
_NEAR_THE_END = 0.95
# Usual schedules end at a tenth of their peak or less.
_DECAYED = 0.5


class Logged(NamedTuple):
    """When a metric's last value was logged."""

    step: int
    time: int


@dataclass(frozen=True)
class RunRecord:
    """A run that never used the callback, whose keys the user has to map to our columns.

    Attributes:
        metrics: The last value of each metric.
        logged: When that value was logged, for the metrics that count training steps.
        known: The columns that the source itself can fill, such as `name` and `run_id`.
        excluded: Why the user has left the run out, or "".
        unfinished: How the run failed to finish, or "".
    """

    metrics: Mapping[str, float]
    params: Mapping[str, str]
    tags: Mapping[str, str]
    logged: Mapping[str, Logged]
    known: Row
    excluded: str = ""
    unfinished: str = ""

    @property
    def last_step(self) -> int:
        return max((entry.step for entry in self.logged.values()), default=0)

    def look_up(self, key: str) -> str | float | None:
        """Find a key among metrics, then params, then tags. A prefix, as in "params.KEY", chooses one."""
        places: dict[str, Mapping[str, str | float]] = {
            "metrics": self.metrics,
            "params": self.params,
            "tags": self.tags,
        }
        place, _, bare = key.partition(".")
        for values in places.values():
            if key in values:
                return values[key]
        if bare in places.get(place, ()):
            return places[place][bare]
        return float(self.last_step) if key == LAST_STEP else _constant(key)

    def evaluate(self, formula: str) -> float:
        """Evaluate a key, or a sum of products such as "max_steps*batch_size*1024".

        The result is NaN where a key is missing or holds no number.
        """
        return sum(math.prod(_as_number(self.look_up(key)) for key in term) for term in _terms(formula))

    def missing_keys(self, formula: str) -> list[str]:
        return [key for term in _terms(formula) for key in term if self.look_up(key) is None]

    def usual_param(self, column: Column) -> str | None:
        """Give the param in which training code usually logs this column, if the run has one."""
        return next((self.params[key] for key in column.usual_params if key in self.params), None)


def is_single_key(formula: str) -> bool:
    return _terms(formula) == ((formula,),)


@lru_cache(maxsize=256)
def _terms(formula: str) -> tuple[tuple[str, ...], ...]:
    """Split a formula into terms and those into factors. MLflow allows neither + nor * in a key."""
    return tuple(tuple(factor.strip() for factor in term.split("*")) for term in _PLUS.split(formula))


def _as_number(value: str | float | None) -> float:
    if isinstance(value, str):
        parsed = _constant(value)
        return to_float(value) if parsed is None else parsed
    return math.nan if value is None else value


@lru_cache(maxsize=4096)
def _constant(text: str) -> float | None:
    if text.lower() in ("true", "false"):
        return float(text.lower() == "true")
    with suppress(InputError):
        return parse_number(text)
    return None


def to_float(text: str | None) -> float:
    try:
        return math.nan if text is None else float(text)
    except ValueError:
        return math.nan


def annealing_problem(run: RunRecord, loss_key: str, peak_rate: float) -> str:
    """Say what shows that the run's loss is not that of a whole schedule, or give "" if nothing does."""
    if not run.logged:
        return ""
    last = max(run.logged.values(), key=lambda entry: (entry.step, -entry.time))
    if "lr_scheduler_type" in run.params and (problem := _transformers_problem(run, last.step)):
        return problem
    loss = run.logged.get(loss_key)
    # A final loss that was logged with no step has step 0, but comes last in time.
    if loss and loss.step < _NEAR_THE_END * last.step and loss.time < last.time:
        return f"its last {loss_key} is from step {loss.step:,} of {last.step:,}"
    for key, entry in run.logged.items():
        is_final_rate = _RATE_METRIC.fullmatch(key) and entry.step >= _NEAR_THE_END * last.step > 0
        if is_final_rate and run.metrics[key] > _DECAYED * peak_rate > 0:
            return f"its learning rate ended at {run.metrics[key] / peak_rate:.0%} of the peak"
    return ""


def _transformers_problem(run: RunRecord, step: int) -> str:
    params, metrics = run.params, run.metrics
    # MLflow marks a run FINISHED when its process crashes; only a Trainer that reached its end logs this.
    if "train_loss" not in metrics:
        return "its training did not reach the end"
    if "constant" in params["lr_scheduler_type"].lower():
        return "its learning rate is constant"
    steps, epochs = to_float(params.get("max_steps")), to_float(params.get("num_train_epochs"))
    if step < _NEAR_THE_END * steps:
        return f"it stopped at step {step:,} of {steps:,.0f}"
    if not steps > 0 and metrics.get("epoch", epochs) < _NEAR_THE_END * epochs:
        return f"it stopped at epoch {metrics['epoch']:.3g} of {epochs:g}"
    return ""
