"""A training run as any tracker describes it, and the annealing rules that are read from it."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sl_tracker.points.schema import Column
from sl_tracker.sources.formulas import as_number, evaluate, missing_key, quoted_text, to_float

# One row of the points table, by column.
Row = dict[str, Any]

# In a formula this stands for the last step that the run logged.
LAST_STEP = "step"
RATE_METRIC = re.compile(r"(train/)?(learning_rate|lr)|lr-\w+(/\w+)?")
# Loggers write every so many steps, so the last entry may fall a little short of the end.
NEAR_THE_END = 0.95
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
        is_annealed: What the user has said of this run's last loss, if anything.
        schedule_problem: What the run's whole history of rates shows to be unfinished, if that was read.
    """

    metrics: Mapping[str, float]
    params: Mapping[str, str]
    tags: Mapping[str, str]
    logged: Mapping[str, Logged]
    known: Row
    excluded: str = ""
    unfinished: str = ""
    is_annealed: bool | None = None
    schedule_problem: str = ""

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
        return (
            float(self.last_step) if key == LAST_STEP else self.known.get(key) if key == "logged_at" else None
        )

    def evaluate(self, formula: str) -> float:
        """Evaluate a key or a formula. The result is NaN where a key is missing or holds no number."""
        value = evaluate(formula, self.number)
        return math.nan if value is None else float(value)

    def text(self, key: str) -> str:
        """Give a key's value, or a constant, as text."""
        value = quoted_text(key) or self.look_up(key)
        if value is None and not self.missing_key(key):
            value = self.evaluate(key)
        return f"{value:g}" if isinstance(value, float) else value or ""

    def missing_key(self, formula: str) -> str:
        return missing_key(formula, self.number)

    def number(self, key: str) -> float | None:
        return as_number(self.look_up(key))

    def without(self, keys: Collection[str]) -> "RunRecord":
        """Give the run as if it had never logged these keys."""

        def kept(values: Mapping[str, Any], place: str) -> dict[str, Any]:
            return {key: x for key, x in values.items() if key not in keys and f"{place}.{key}" not in keys}

        metrics, params = kept(self.metrics, "metrics"), kept(self.params, "params")
        return replace(self, metrics=metrics, params=params, logged=kept(self.logged, "metrics"))

    def usual_param(self, column: Column) -> str | None:
        """Give the param in which training code usually logs this column, if the run has one."""
        return next((self.params[key] for key in column.usual_params if key in self.params), None)


def annealing_problem(run: RunRecord, loss_key: str, peak_rate: float) -> str:
    """Say what shows that the run's loss is not that of a whole schedule, or give "" if nothing does."""
    if run.is_annealed is not None:
        return "" if run.is_annealed else "the table of runs says so"
    if run.schedule_problem or not run.logged:
        return run.schedule_problem
    last = max(run.logged.values(), key=lambda entry: (entry.step, -entry.time))
    if "lr_scheduler_type" in run.params and (problem := _transformers_problem(run, last.step)):
        return problem
    loss = run.logged.get(loss_key)
    # A final loss that was logged with no step has step 0, but comes last in time.
    if loss and loss.step < NEAR_THE_END * last.step and loss.time < last.time:
        return f"its last {loss_key} is from step {loss.step:,} of {last.step:,}"
    for key, entry in run.logged.items():
        is_final_rate = RATE_METRIC.fullmatch(key) and entry.step >= NEAR_THE_END * last.step > 0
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
    if step < NEAR_THE_END * steps:
        return f"it stopped at step {step:,} of {steps:,.0f}"
    if not steps > 0 and metrics.get("epoch", epochs) < NEAR_THE_END * epochs:
        return f"it stopped at epoch {metrics['epoch']:.3g} of {epochs:g}"
    return ""
