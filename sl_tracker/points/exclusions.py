"""The reasons why a row does not feed the law. The same rules serve every source.

A source applies the rules that need only the row itself. The other rules depend on the law and the metric, so
the fit applies them, through `exclude_for_law`.
"""

from collections.abc import Collection
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from sl_tracker.numerics import evenly_spaced, group_close_values, number_groups
from sl_tracker.points.factors import factor_columns, levels_of, swept_columns
from sl_tracker.points.schema import table_columns
from sl_tracker.points.sweeps import compare_settings
from sl_tracker.points.table import Arrays

DELETED = "deleted"

NOT_ANNEALED = "not annealed"
PENDING = "unfinished: no annealed point yet"
# The reasons of rows that are still being trained, or wait to be.
IN_PROGRESS = (
    PENDING,
    *(f"unfinished: its status is {status}" for status in ("running", "scheduled", "pending", "queued")),
)
NO_LOSS = "the loss is missing or NaN"
REPEATED_DATA = "repeated data: more tokens than unique_tokens"
_NOT_BEST = "not the best {} for its params and tokens"
NOT_BEST_SETTING = _NOT_BEST.format("learning rate and batch size")
NOT_USUAL = "an ablation: not the usual {} for its params, tokens and inputs"
DIVERGED = "diverged: the loss is far above that of smaller, shorter runs"
TOO_GOOD = "not of this study: the loss is below that of far larger, longer runs"

_UNFINISHED = {"running", "scheduled", "pending", "queued", "preempted", "preempting", "unfinished"}
_UNFINISHED |= {"failed", "killed", "crashed", "cancelled", "canceled", "stopped", "diverged", "oom"}
# MLflow stores infinity as the largest float.
_LARGEST_LOSS = 1e300
# A budget rounded up to whole steps may pass the end of the corpus by a little.
_ONE_EPOCH = 1.01
_DIVERGED_RATIO = 1.5
# No run beats this share of the far larger runs by this ratio, and one by the ratio above, unless it measures
# something else.
_BEATEN_SHARE, _BEATEN_RATIO = 0.25, 1.1
_FAR_LARGER = 4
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
        leave_out(reasons, table["status"] == status, unfinished_status(status))
    if "annealed" in table:
        leave_out(reasons, ~table["annealed"], NOT_ANNEALED)


def unfinished_status(status: str) -> str:
    """Give the reason for a status in a table, where any word that we do not know counts as finished."""
    return unfinished_reason(status) if status.lower() in _UNFINISHED else ""


def unfinished_reason(status: str) -> str:
    return "" if status == "FINISHED" else f"unfinished: its status is {status.lower()}"


def exclude_missing(table: Arrays) -> None:
    """Leave out the rows that lack a size or a finite loss."""
    reasons = table["left_out"]
    leave_out(reasons, np.abs(table["loss"]) > _LARGEST_LOSS, "diverged: the loss is infinite")
    leave_out(reasons, np.isnan(table["loss"]), NO_LOSS)
    # A table with no tokens at all may still give a law in N.
    for name in ("params",) if np.isnan(table["tokens"]).all() else ("params", "tokens"):
        leave_out(reasons, np.isnan(table[name]), f"no value for {name}")


def depends_on_other_rows(reason: str) -> bool:
    """Tell whether a reason comes from comparing a row with other rows."""
    return reason in (DIVERGED, TOO_GOOD) or any(
        fnmatchcase(reason, each.format("*")) for each in (_NOT_BEST, NOT_USUAL)
    )


def exclude_for_law(
    points: pd.DataFrame, *, higher_is_better: bool = False, inputs: Collection[str] = ()
) -> pd.DataFrame:
    """Leave out the rows that a law of fresh data and tuned settings does not describe.

    Those are runs that repeated data, measure something else, diverged, or lost a sweep. `inputs` are the
    law's inputs beyond N, D and C.
    """
    factors = factor_columns(points, inputs)
    names = [*(column.name for column in table_columns(points.columns)), *inputs, *factors]
    table = {name: points[name].to_numpy() for name in names}
    table["tokens"] = np.nan_to_num(table["tokens"], nan=1)
    reasons = points["left_out"].to_numpy(object, copy=True)
    if higher_is_better:
        table["loss"] = -table["loss"]
        # `read_points` may have judged these rows already, as losses.
        reasons[np.isin(reasons, list(filter(depends_on_other_rows, set(reasons))))] = ""
    if "unique_tokens" in table and not {"epochs", "unique_tokens"} & {*inputs}:
        leave_out(reasons, table["tokens"] > _ONE_EPOCH * table["unique_tokens"], REPEATED_DATA)
    candidates = np.flatnonzero(reasons == "")
    study = pd.factorize(table["study"][candidates])[0]
    for rows in np.split(candidates[np.argsort(study, kind="stable")], np.cumsum(np.bincount(study))[:-1]):
        # A fixed order makes ties fall the same way however the table was sorted.
        rows = rows[np.lexsort([table[name][rows] for name in ("loss", "tokens", "params")])]
        # One odd run can hide another, so the rules run until they find no more.
        while len(rows) > 1:
            runs = {name: values[rows] for name, values in table.items()}
            if not higher_is_better and (odd := _too_good(runs)).any():
                reasons[rows[odd]] = TOO_GOOD
            elif not higher_is_better and (odd := _diverged(runs)).any():
                reasons[rows[odd]] = DIVERGED
            else:
                reasons[rows] = _sweep_reasons(runs, inputs, factors)
            if (reasons[rows] == "").all():
                break
            rows = rows[reasons[rows] == ""]
    return points.assign(left_out=reasons)


def _too_good(table: Arrays) -> np.ndarray:
    """Find small runs that beat far larger ones, as a test on toy data or a mistyped loss does.

    Either those or the larger runs are wrong. The larger ones stand if they are more, and if their losses
    fall with scale, which those of diverged runs do not.
    """
    params, loss, compute = table["params"], table["loss"], table["params"] * table["tokens"]
    cell = number_groups(params, group_close_values(table["tokens"]))
    # Only the best run of each cell is compared with, since a small run may well beat a badly tuned one.
    by_loss = np.argsort(loss, kind="stable")
    best = by_loss[np.unique(cell[by_loss], return_index=True)[1]]
    others = best[evenly_spaced(len(best), _COMPARED_RUNS)][:, None]
    larger = (params[others] >= params) & (compute[others] >= _FAR_LARGER * compute)
    # A far larger model on fewer tokens may be too undertrained to compare, unless its compute is vast.
    larger &= (table["tokens"][others] >= table["tokens"]) | (compute[others] >= _FAR_LARGER**3 * compute)
    beaten = larger & (loss[others] > _BEATEN_RATIO * loss)
    count = beaten.sum(axis=0)
    odd = np.asarray((count >= 3) & (count >= _BEATEN_SHARE * larger.sum(axis=0)))
    odd &= (larger & (loss[others] > _DIVERGED_RATIO * loss)).any(axis=0)
    if not odd.any():
        return odd
    losers = others[beaten[:, odd].any(axis=1), 0]
    # Pairs are counted, so that a few large runs which did diverge cannot hide the trend of the rest.
    grows = compute[losers][:, None] > compute[losers]
    falls = 3 * (grows & (loss[losers][:, None] < loss[losers])).sum() > 2 * grows.sum()
    kept = others[~odd[others[:, 0]], 0]
    return np.asarray(
        odd & bool(falls and odd[others].sum() < len(kept) and 2 * len(losers) >= odd[others].sum())
    )


def _diverged(table: Arrays) -> np.ndarray:
    """Loss falls with size and data, so a run far above most of the runs that had less of both has failed."""
    params, tokens, loss = (table[name] for name in ("params", "tokens", "loss"))
    others = evenly_spaced(len(loss), _COMPARED_RUNS)[:, None]
    lesser = (params[others] <= params) & (tokens[others] <= tokens) & (others != np.arange(len(loss)))
    far_above = (lesser & (loss > _DIVERGED_RATIO * loss[others])).sum(axis=0)
    return np.asarray((far_above >= 2) & (2 * far_above > lesser.sum(axis=0)))


def _sweep_reasons(table: Arrays, inputs: Collection[str], factors: Collection[str]) -> np.ndarray:
    """Give each run that lost a sweep a reason that names the settings in which it differs from the best."""
    sweep = compare_settings(table, inputs)
    reasons = np.full(len(sweep.cell), "", dtype=object)
    if sweep.cell.max() + 1 == len(reasons):
        return reasons
    if further := list(swept_columns(table, factors, sweep.setting)):
        sweep = compare_settings(table, inputs, further)
    winner = pd.Series(sweep.mean_loss).groupby(sweep.cell).transform("idxmin").to_numpy(int)
    differs = {name: (level := levels_of(table[name])) != level[winner] for name in further}
    for row in np.flatnonzero(sweep.mean_loss > sweep.best_loss):
        names = " and ".join([name for name in further if differs[name][row]][:3])
        reasons[row] = _NOT_BEST.format(names) if names else NOT_BEST_SETTING
    return reasons
