"""Whether a run that never used the callback went through its whole schedule before its loss was taken."""

import re
from typing import Any

from mlflow.entities import Run

from sl_tracker.tracking.rows import number

PEAK_RATE_KEYS = ("learning_rate", "lr", "max_lr", "peak_lr")
_RATE_METRIC = re.compile(r"(train/)?(learning_rate|lr)|lr-\w+(/\w+)?")
# Loggers write every so many steps, so the last entry may fall a little short of the end.
_NEAR_THE_END = 0.95
# Usual schedules end at a tenth of their peak or less.
_DECAYED = 0.5


def latest_metrics(run: Run) -> dict[str, Any]:
    """The last entry of each metric, with its step and timestamp. System metrics count their own steps."""
    return {entry.key: entry for entry in run.data.to_proto().metrics if not entry.key.startswith("system/")}


def last_step(run: Run) -> int:
    return max((entry.step for entry in latest_metrics(run).values()), default=0)


def schedule_problem(run: Run, loss_key: str) -> str:
    """What shows that the loss is not that of a full schedule; "" if nothing does."""
    latest = latest_metrics(run)
    if not latest:
        return ""
    last = max(latest.values(), key=lambda entry: (entry.step, -entry.timestamp))
    if "lr_scheduler_type" in run.data.params and (problem := _transformers_problem(run, last.step)):
        return problem
    loss = latest.get(loss_key)
    # A final loss that was logged with no step has step 0, but comes last in time.
    if loss and loss.step < _NEAR_THE_END * last.step and loss.timestamp < last.timestamp:
        return f"its last {loss_key} is from step {loss.step:,} of {last.step:,}"
    peak = next((number(run.data.params[key]) for key in PEAK_RATE_KEYS if key in run.data.params), 0.0)
    for key, rate in latest.items():
        is_final = _RATE_METRIC.fullmatch(key) and rate.step >= _NEAR_THE_END * last.step > 0
        if is_final and rate.value > _DECAYED * peak > 0:
            return f"its learning rate ended at {rate.value / peak:.0%} of the peak"
    return ""


def _transformers_problem(run: Run, step: int) -> str:
    params, metrics = run.data.params, run.data.metrics
    # MLflow marks a run FINISHED when its process crashes; only a Trainer that reached its end logs this.
    if "train_loss" not in metrics:
        return "its training did not reach the end"
    if "constant" in params["lr_scheduler_type"].lower():
        return "its learning rate is constant"
    steps, epochs = number(params.get("max_steps")), number(params.get("num_train_epochs"))
    if step < _NEAR_THE_END * steps:
        return f"it stopped at step {step:,} of {steps:,.0f}"
    if not steps > 0 and metrics.get("epoch", epochs) < _NEAR_THE_END * epochs:
        return f"it stopped at epoch {metrics['epoch']:.3g} of {epochs:g}"
    return ""
