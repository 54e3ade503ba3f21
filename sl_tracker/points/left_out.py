"""Why a row does not feed the law. The same rules serve tables and MLflow runs."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pandas as pd

from sl_tracker.points.levels import levels

Table = Mapping[str, np.ndarray]
Rule = Callable[[Table, np.ndarray], np.ndarray]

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
_YARDSTICKS = 64
_ROUNDING = 0.01


def leave_out(reasons: np.ndarray, rows: np.ndarray, reason: str) -> None:
    """A row keeps the first reason that it is given."""
    reasons[rows & (reasons == "")] = reason


def own_reasons(table: Table) -> Iterator[tuple[np.ndarray, str]]:
    """Rows that are left out for what they hold themselves."""
    if "lifecycle_stage" in table:
        yield table["lifecycle_stage"] == "deleted", "deleted"
    for problem in set(table.get("sl.problem", ())) - {""}:
        yield table["sl.problem"] == problem, problem
    for status in set(table.get("status", ())):
        if status.lower() in _UNFINISHED:
            yield table["status"] == status, f"unfinished: its status is {status.lower()}"
    if "annealed" in table:
        yield ~table["annealed"], NOT_ANNEALED


def missing_reasons(table: Table) -> Iterator[tuple[np.ndarray, str]]:
    yield np.abs(table["loss"]) > _LARGEST_LOSS, "diverged: the loss is infinite"
    yield np.isnan(table["loss"]), NO_LOSS
    for name in ("params", "tokens"):
        yield np.isnan(table[name]), f"no value for {name}"


def compare_rows(table: Table, higher_is_better: bool) -> None:
    """Leave out the rows that are told by comparison with the rest of their study."""
    reasons = table["left_out"]
    rules = {DIVERGED: _diverged, NOT_BEST_SETTING: _beaten}
    if higher_is_better:
        # An earlier reading may have judged these scores as losses.
        reasons[np.isin(reasons, list(rules))] = ""
        table, rules = {**table, "loss": -table["loss"]}, {NOT_BEST_SETTING: _beaten}
    if "unique_tokens" in table:
        leave_out(reasons, table["tokens"] > _ONE_EPOCH * table["unique_tokens"], REPEATED_DATA)
    candidates = np.flatnonzero(reasons == "")
    study = pd.factorize(table["study"][candidates])[0]
    ends = np.cumsum(np.bincount(study))[:-1]
    for rows in np.split(candidates[np.argsort(study, kind="stable")], ends):
        if len(rows) > 1:
            # Rows in a fixed order, so that ties fall the same way however the table was sorted.
            rows = rows[np.lexsort([table[name][rows] for name in ("loss", "tokens", "params")])]
            _leave_out_worse(table, rows, rules)


def _leave_out_worse(table: Table, rows: np.ndarray, rules: Mapping[str, Rule]) -> None:
    # One diverged run can hide another, so the rules run until they find no more.
    count = 0
    while count != len(rows):
        count = len(rows)
        for reason, rule in rules.items():
            worse = rule(table, rows)
            table["left_out"][rows[worse]] = reason
            rows = rows[~worse]


def _diverged(table: Table, rows: np.ndarray) -> np.ndarray:
    """Loss falls with size and data, so a run far above most of the runs that had less of both has failed."""
    params, tokens, loss = (table[name][rows] for name in ("params", "tokens", "loss"))
    # A fixed number of runs to compare with keeps the time linear.
    others = np.unique(np.linspace(0, len(rows) - 1, _YARDSTICKS).astype(int))[:, None]
    lesser = (params[others] <= params) & (tokens[others] <= tokens) & (others != np.arange(len(rows)))
    far_above = (lesser & (loss > _DIVERGED_RATIO * loss[others])).sum(axis=0)
    return np.asarray((far_above >= 2) & (2 * far_above > lesser.sum(axis=0)))


def _beaten(table: Table, rows: np.ndarray) -> np.ndarray:
    """In a sweep, all but the setting with the lowest mean loss over seeds at each (N, D)."""
    beaten = np.zeros(len(rows), dtype=bool)
    knobs = {name: table[name][rows] for name in ("lr", "batch_tokens", "batch_size") if name in table}
    if not knobs or not len(rows):
        return beaten
    # Batch size decides how a budget is rounded to whole steps.
    budget = levels(table["tokens"][rows], _ROUNDING)
    if "batch_size" in knobs:
        # It may be text, such as "auto"; all that matters is which rows share one.
        knobs["batch_size"] = pd.factorize(knobs["batch_size"])[0] + 1.0
    if "lr" in knobs:
        trunk = _groups(table["run"][rows], table["params"][rows])
        knobs["lr"] = np.where(_follows_schedule(trunk, budget, knobs["lr"]), np.nan, knobs["lr"])
    known = np.any([values > 0 for values in knobs.values()], axis=0)
    cell = _groups(table["params"][rows], budget)[known]
    # One rate may be rounded in two ways, as 0.00195 and 0.001953 are.
    choices = [levels(np.where(values > 0, values, 1e300)[known], _ROUNDING) for values in knobs.values()]
    setting = _groups(cell, *choices)
    mean = (np.bincount(setting, table["loss"][rows][known]) / np.bincount(setting))[setting]
    best = np.full(len(rows), np.inf)
    np.minimum.at(best, cell, mean)
    beaten[known] = mean > best[cell]
    return beaten


def _follows_schedule(trunk: np.ndarray, budget: np.ndarray, lr: np.ndarray) -> np.ndarray:
    """Rows whose `lr` is the rate at the time of logging: it changes along a trunk that has no repeats."""

    def distinct(values: np.ndarray) -> np.ndarray:
        firsts = np.unique(_groups(trunk, values), return_index=True)[1]
        return np.bincount(trunk[firsts])

    return np.asarray(((distinct(lr) > 1) & (distinct(budget) == np.bincount(trunk)))[trunk])


def _groups(*columns: np.ndarray) -> np.ndarray:
    """Numbers the distinct combinations from zero."""
    group = np.zeros(len(columns[0]), dtype=np.int64)
    for column in columns:
        group = pd.factorize(group * (len(group) + 1) + pd.factorize(column)[0] + 1)[0]
    return group
