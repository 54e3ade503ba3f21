"""A run's metrics over time, from any tracker or log, and the rows of the curves table that they give."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sl_tracker.numerics import Array
from sl_tracker.points.curves import check_curves, no_curves
from sl_tracker.points.schedules import schedule_text
from sl_tracker.points.schema import words_of
from sl_tracker.sources.formulas import as_number, evaluate
from sl_tracker.sources.records import LAST_STEP, RATE_METRIC, Row, RunRecord

_RATE_WORDS = re.compile(r"(\w+ )*(lr|learning rate)")
_WARMUP = re.compile(r"(\w+ )*(warm ?up( steps| iters| iterations| updates)?)")
# The columns of a run's point that its curve repeats.
_DESCRIBING = ("study", "run", "params", "name", "run_id", "experiment_id", "seed")


class History(NamedTuple):
    """One metric's values, at rising steps."""

    steps: Array
    values: Array

    @classmethod
    def of(cls, entries: Iterable[tuple[float, float]]) -> "History":
        """Take (step, value) in the order written. A restart replaces whatever it goes over again."""
        steps, values = np.array(list(entries), dtype=float).reshape(-1, 2).T
        # A summary that was logged last, with no step, has step 0 and is no restart.
        end = np.flatnonzero(steps).max(initial=len(steps) - 1 if not steps.any() else 0) + 1
        steps, values = steps[:end], values[:end]
        later = np.minimum.accumulate(np.r_[steps, np.inf][::-1])[::-1][1:]
        return cls(steps[steps < later], values[steps < later])

    @property
    def entries(self) -> list[tuple[float, float]]:
        return list(zip(self.steps.tolist(), self.values.tolist(), strict=True))

    def where(self, kept: np.ndarray) -> "History":
        return History(self.steps[kept], self.values[kept])

    def then(self, later: "History") -> "History":
        """Give this history up to where `later` begins, and that one from there on."""
        return History.of(self.entries + later.entries)

    def at(self, steps: Any) -> Array:
        if not len(self.steps):
            return np.full(np.shape(steps), math.nan)
        return np.asarray(np.interp(steps, self.steps, self.values))

    def total_at(self, steps: Any) -> Array:
        """Read a running total, such as the tokens seen, which starts from zero and grows at every step."""
        known = self.where((self.steps > 0) & (self.values > 0))
        if not len(known.steps):
            return np.full(np.shape(steps), math.nan)
        inside = np.interp(steps, np.r_[0, known.steps], np.r_[0, known.values])
        return np.asarray(inside * np.maximum(np.divide(steps, known.steps[-1]), 1))


NO_HISTORY = History.of([])
# Gives a metric's history, which is empty if the run has no such metric.
Histories = Callable[[str], History]


def rate_key(run: RunRecord, mapping: Mapping[str, str]) -> str:
    """Find the metric that holds the learning rate. Of several groups' rates, this takes the first."""
    if (chosen := mapping.get("lr", "").removeprefix("metrics.")) in run.logged:
        return chosen
    likely = [
        key
        for key in run.logged
        if RATE_METRIC.fullmatch(key) or _RATE_WORDS.fullmatch(" ".join(words_of(key)))
    ]
    return min(likely, key=lambda key: (not RATE_METRIC.fullmatch(key), len(key), key), default="")


def whole_schedule(logged: History, last_step: float, settings: Mapping[str, str]) -> History:
    """Fill in what a rate that is logged every so many steps leaves out: its warm-up, and its last steps."""
    steps, rates = logged.where((logged.steps > 0) & (logged.values >= 0) & np.isfinite(logged.values))
    if not rates.any():
        return NO_HISTORY
    corners = dict(zip(steps.tolist(), rates.tolist(), strict=True))
    top = int(rates.argmax())
    stated = (as_number(x) or 0 for key, x in settings.items() if _WARMUP.fullmatch(" ".join(words_of(key))))
    warmup = next((round(each) for each in stated if each > 1), 0)
    # A stated warm-up counts only if it ends where the logged rates allow, since it may be in other units.
    if (steps[top - 1] if top else 0) < warmup < steps[top]:
        corners[warmup] = rates[top]
    first = min(corners)
    if top or first == warmup:
        corners.setdefault(1, corners[first] / first)
    if len(steps) > 1 and steps[-1] < last_step and rates[-1] < rates[-2]:
        # A falling rate goes on falling, though not for longer than the gap that the logger leaves.
        slope, gap = (rates[-1] - rates[-2]) / (steps[-1] - steps[-2]), steps[-1] - steps[-2]
        ahead = max(round(min(last_step - steps[-1], gap, -rates[-1] / slope)), 1)
        corners[steps[-1] + ahead] = max(rates[-1] + slope * ahead, 0)
    corners.setdefault(1, corners[first])
    return History.of(sorted(corners.items()))


def evaluations(formula: str, histories: Histories, constant: Callable[[str], Any]) -> History:
    """Work out a key or a formula at each step on which the first metric in it was logged."""
    found: list[History] = []

    def look_up(key: str) -> Any:
        if not len((history := histories(key.removeprefix("metrics."))).steps):
            return constant(key)
        found.append(history)
        return history.values if history is found[0] else history.at(found[0].steps)

    values = evaluate(formula, look_up)
    return (
        History(found[0].steps, values + 0 * found[0].steps) if found and values is not None else NO_HISTORY
    )


def curve_of(run: RunRecord, histories: Histories, row: Row, mapping: Mapping[str, str]) -> Row:
    """Give the curve of a run that never used the callback, from the `row` that `mapping` made of it."""
    losses = evaluations(mapping["loss"], histories, run.number)

    def total(key: str) -> Any:
        history = histories(key.removeprefix("metrics."))
        if len(history.steps) > 1:
            return history.total_at(losses.steps)
        return losses.steps if key == LAST_STEP and key not in run.params else run.number(key)

    tokens = evaluate(mapping.get("tokens", "tokens"), total)
    if np.ndim(tokens) == 0:
        # A total for the whole run says nothing of a step if the run was cut short.
        each = math.nan if run.unfinished else row["tokens"] / max(run.last_step, 1)
        tokens = losses.steps * (row["batch_tokens"] if row.get("batch_tokens", 0) > 0 else each)
    rates = whole_schedule(histories(rate_key(run, mapping)), run.last_step, run.params)
    return curve_columns(row, losses, tokens, rates, annealed=bool(row["annealed"] and not run.unfinished))


def curve_columns(row: Row, losses: History, tokens: Array, rates: History, annealed: bool) -> Row:
    """Give one run's part of the curves table. `annealed` says whether its last loss is."""
    return {name: row[name] for name in _DESCRIBING if name in row} | {
        "step": losses.steps,
        "tokens": tokens,
        "loss": losses.values,
        "lr": rates.at(losses.steps),
        "annealed": annealed & (losses.steps == losses.steps.max(initial=0)),
        "schedule": schedule_text(rates.steps, rates.values),
    }


def curves_table(curves: Sequence[Row]) -> pd.DataFrame:
    """Join the runs' columns, in which a single value stands for all of a run's rows."""
    if not (curves := [each for each in curves if len(each["step"]) and each["params"] > 0]):
        return no_curves()
    lengths = [len(each["step"]) for each in curves]
    columns = {}
    for name in dict.fromkeys(name for each in curves for name in each):
        if isinstance(curves[0].get(name), np.ndarray):
            columns[name] = np.concatenate([each[name] for each in curves])
        else:
            # As objects, a run's rows share one copy of its texts.
            values = pd.Series(
                [each.get(name) for each in curves], dtype=object if name == "schedule" else None
            )
            columns[name] = values.to_numpy().repeat(lengths)
    table = pd.DataFrame(columns | {"schedule": pd.Categorical(columns["schedule"])})
    return check_curves(table[table["tokens"] > 0])
