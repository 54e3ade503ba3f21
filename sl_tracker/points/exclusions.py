"""The reasons why a row does not feed the law. The same rules serve every source.

A source applies the rules that need only the row itself. The other rules depend on the law and the metric, so
the fit applies them, through `exclude_for_law`.
"""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import pandas as pd

from sl_tracker.numerics import evenly_spaced
from sl_tracker.points.schema import table_columns
from sl_tracker.points.sweeps import compare_settings
from sl_tracker.points.table import Arrays

DELETED = "deleted"

NOT_ANNEALED = "not annealed"
NO_LOSS = "the loss is missing or NaN"
REPEATED_DATA = "repeated data: more tokens than unique_tokens"
NOT_BEST_SETTING = "not the best learning rate and batch size for its params and tokens"
DIVERGED = "diverged: the loss is far above that of smaller, shorter runs"

_UNFINISHED = {"running", "scheduled", "pending", "queued", "preempted", "preempting", "unfinished"}
_UNFINISHED |= {"failed", "killed", "crashed", "cancelled", "canceled", "stopped", "diverged", "oom"}
# MLflow stores infinity as the largest float.
_LARGEST_LOSS = 1e300
# A budget rounded up to whole steps may pass the end of the corpus by a little.
_ONE_EPOCH = 1.01
_DIVERGED_RATIO = 1.5
# Each run is compared with this many others at most, which keeps the time linear.
_COMPARED_RUNS = 64


def leave_out(reasons: np.ndarray, rows: np.ndarray, reason: str) -> None:
    """Give `rows` a reason, unless they already have one."""
    reasons[rows & (reasons == "")] = reason


def exclude_unfinished(table: Arrays) -> None:
    """Leave out the rows that were deleted, did not finish or were not annealed."""
    reasons = table["left_out"]
    if "lifecycle_stage" in table:
        leave_out(reasons, table["lifecycle_stage"] == "deleted", DELETED)
    for problem in set(table.get("sl.problem", ())) - {""}:
        leave_out(reasons, table["sl.problem"] == problem, problem)
    for status in set(table.get("status", ())):
        if status.lower() in _UNFINISHED:
            leave_out(reasons, table["status"] == status, unfinished_reason(status))
    if "annealed" in table:
        leave_out(reasons, ~table["annealed"], NOT_ANNEALED)


def unfinished_reason(status: str) -> str:
    return "" if status == "FINISHED" else f"unfinished: its status is {status.lower()}"


def exclude_missing(table: Arrays) -> None:
    """Leave out the rows that lack a size or a finite loss."""
    reasons = table["left_out"]
    leave_out(reasons, np.abs(table["loss"]) > _LARGEST_LOSS, "diverged: the loss is infinite")
    leave_out(reasons, np.isnan(table["loss"]), NO_LOSS)
    for name in ("params", "tokens"):
        leave_out(reasons, np.isnan(table[name]), f"no value for {name}")


def exclude_for_law(
    points: pd.DataFrame, *, higher_is_better: bool = False, inputs: Collection[str] = ()
) -> pd.DataFrame:
    """Leave out the rows that a law of fresh data and tuned settings does not describe.

    Those are runs that repeated data, diverged, or lost a sweep. `inputs` are the law's inputs beyond N, D
    and C.
    """
    names = [*(column.name for column in table_columns(points.columns)), *inputs]
    table = {name: points[name].to_numpy() for name in names}
    reasons = points["left_out"].to_numpy(object, copy=True)
    if higher_is_better:
        table["loss"] = -table["loss"]
    if higher_is_better or inputs:
        # `read_points` may have judged these rows already, as losses of a law in N and D.
        reasons[np.isin(reasons, [DIVERGED, NOT_BEST_SETTING])] = ""
    if "unique_tokens" in table:
        leave_out(reasons, table["tokens"] > _ONE_EPOCH * table["unique_tokens"], REPEATED_DATA)
    rules: dict[str, Callable[[Arrays], np.ndarray]] = {
        DIVERGED: _diverged,
        NOT_BEST_SETTING: partial(_lost_sweep, inputs=inputs),
    }
    if higher_is_better:
        del rules[DIVERGED]
    candidates = np.flatnonzero(reasons == "")
    study = pd.factorize(table["study"][candidates])[0]
    for rows in np.split(candidates[np.argsort(study, kind="stable")], np.cumsum(np.bincount(study))[:-1]):
        # A fixed order makes ties fall the same way however the table was sorted.
        rows = rows[np.lexsort([table[name][rows] for name in ("loss", "tokens", "params")])]
        # One diverged run can hide another, so the rules run until they find no more.
        count = 0
        while count != len(rows) > 1:
            count = len(rows)
            for reason, rule in rules.items():
                is_worse = rule({name: values[rows] for name, values in table.items()})
                reasons[rows[is_worse]] = reason
                rows = rows[~is_worse]
    return points.assign(left_out=reasons)


def _diverged(table: Arrays) -> np.ndarray:
    """Loss falls with size and data, so a run far above most of the runs that had less of both has failed."""
    params, tokens, loss = (table[name] for name in ("params", "tokens", "loss"))
    others = evenly_spaced(len(loss), _COMPARED_RUNS)[:, None]
    lesser = (params[others] <= params) & (tokens[others] <= tokens) & (others != np.arange(len(loss)))
    far_above = (lesser & (loss > _DIVERGED_RATIO * loss[others])).sum(axis=0)
    return np.asarray((far_above >= 2) & (2 * far_above > lesser.sum(axis=0)))


def _lost_sweep(table: Arrays, inputs: Collection[str]) -> np.ndarray:
    sweep = compare_settings(table, inputs)
    return sweep.mean_loss > sweep.best_loss
