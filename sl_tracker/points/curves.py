"""The curves table: a row for each evaluation of each run, with the learning rates that led up to it.

Each row carries its run's whole schedule, so the table can be filtered, joined and saved without losing any.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sl_tracker.errors import InputError
from sl_tracker.limits import MAX_SCHEDULE_STEPS, MAX_SIZE
from sl_tracker.numerics import Array
from sl_tracker.points.schedules import Corners, corners_of, schedule_text

# Every curves table begins with these columns, in this order. docs/logs.md describes them.
CURVE_COLUMNS = (
    "study", "run", "params", "step", "tokens", "loss", "lr", "trunk", "fork_step", "annealed", "running",
    "schedule",
)  # fmt: skip
_REQUIRED = ("run", "params", "step", "tokens", "loss")
_DEFAULTS: dict[str, Any] = {
    "study": "", "lr": np.nan, "trunk": "", "fork_step": np.nan, "annealed": False, "running": False,
    "schedule": "",
}  # fmt: skip
# Rows that share their trunk's `run` belong to a branch if one of these columns labels them.
_BRANCH_LABELS = ("branch", "end_step")


def check_curves(table: pd.DataFrame) -> pd.DataFrame:
    """Check and sort a table of evaluations, and add the columns that it lacks.

    Rows from before the first step are dropped. Rows without a finite loss stay, since they may show a
    divergence or hold a rate.
    """
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"curves must be a DataFrame, as load_curves gives, not a {type(table).__name__}")
    if absent := [name for name in _REQUIRED if name not in table]:
        raise InputError(f"the curves have no column {absent[0]!r}; they need {', '.join(_REQUIRED)}")
    curves = table.assign(**{name: value for name, value in _DEFAULTS.items() if name not in table})
    curves = curves.assign(**{name: _numbers(curves, name) for name in (*_REQUIRED[1:], "lr", "fork_step")})
    curves = curves[curves["step"] != 0]
    for name in _REQUIRED[1:]:
        most = MAX_SCHEDULE_STEPS if name == "step" else MAX_SIZE
        is_right = (curves[name] > 0) & (curves[name] <= most)
        is_needed = np.isfinite(curves["loss"]) | (name == "step")
        for run, value in curves.loc[is_needed & ~is_right, ["run", name]].to_numpy():
            raise InputError(f"the run {run!r} has {name} {value:g}; it must be above 0 and at most {most:g}")
    run, trunk = _texts(curves["run"]), _texts(curves["trunk"])
    curves = curves.assign(
        study=_texts(curves["study"]),
        run=run,
        step=curves["step"].round().astype(int),
        trunk=trunk.where(trunk != "", run),
        annealed=curves["annealed"].eq(True).fillna(False).astype(bool),
        running=curves["running"].eq(True).fillna(False).astype(bool),
        schedule=curves["schedule"].astype(object).where(curves["schedule"].notna(), ""),
    ).sort_values("step", kind="stable", ignore_index=True)
    for label in set(_BRANCH_LABELS).intersection(curves):
        _separate_branches(curves, _texts(curves[label]).str.removesuffix(".0"))
    curves = curves.astype({"schedule": "category"}).reindex(
        columns=list(dict.fromkeys([*CURVE_COLUMNS, *curves]))
    )
    return curves.sort_values(["study", "run"], kind="stable", ignore_index=True)


def no_curves() -> pd.DataFrame:
    return check_curves(pd.DataFrame(columns=list(_REQUIRED)))


def branch_name(trunk: str, label: object) -> str:
    return f"{trunk} @ {label}"


def corners_by_run(
    curves: pd.DataFrame, schedules: Mapping[str, ArrayLike] | None = None
) -> dict[str, Corners]:
    """Give the corners of each run's schedule, at least as far as its last row, for one checked study.

    A run's entry in `schedules` comes first, then its `schedule`, and then its `lr`.
    """
    given = {str(run): rates for run, rates in (schedules or {}).items()}
    steps, logged, texts = (curves[name].to_numpy() for name in ("step", "lr", "schedule"))
    found = {}
    for name, rows in curves.groupby("run").indices.items():
        run, last = str(name), steps[rows[-1]]
        if run in given:
            rates = checked_rates(given[run], f"the schedule of {run!r}")
            if len(rates) < last:
                raise InputError(
                    f"the schedule of {run!r} has {len(rates):,} rates, but the run goes on to step "
                    f"{last:,}; give one rate for every step"
                )
            at = np.arange(1.0, len(rates) + 1)
        elif text := texts[rows[-1]]:
            at, rates = corners_of(str(text))
        else:
            at, rates = _logged_corners(run, steps[rows], logged[rows])
        found[run] = (at, rates) if at[-1] >= last else (np.append(at, last), np.append(rates, rates[-1]))
    return found


def checked_rates(rates: ArrayLike, whose: str) -> Array:
    """Check a list of rates that the user gave."""
    try:
        checked = np.asarray(rates, dtype=float)
    except (TypeError, ValueError):
        raise InputError(f"{whose} must be a list of numbers, with one rate for each step") from None
    if checked.ndim != 1 or not 0 < len(checked) <= MAX_SCHEDULE_STEPS:
        raise InputError(f"{whose} must list one rate for each of at most {MAX_SCHEDULE_STEPS:,} steps")
    if not (np.isfinite(checked).all() and checked.min() >= 0 and checked.max() > 0):
        raise InputError(f"{whose} must hold finite rates of 0 or more, and one at least above 0")
    return checked


def _logged_corners(run: str, steps: Array, rates: Array) -> Corners:
    if not (known := np.isfinite(rates)).any():
        raise InputError(f"the run {run!r} has no learning rates; give an `lr` column, or schedules=")
    steps, rates = steps[known], checked_rates(rates[known], f"the `lr` of {run!r}")
    if ((np.diff(steps) == 0) & (np.diff(rates) != 0)).any():
        raise InputError(
            f"the run {run!r} has two rates at one step; label its branches in a column `branch`"
        )
    steps, firsts = np.unique(steps, return_index=True)
    return steps.astype(float), rates[firsts]


def _separate_branches(curves: pd.DataFrame, labels: pd.Series) -> None:
    """Make a run of each labelled branch. By default it forks at its trunk's last row before its own."""
    steps, rates, forks = (curves[name].to_numpy(copy=True) for name in ("step", "lr", "fork_step"))
    runs, texts = curves["run"].to_numpy(object, copy=True), curves["schedule"].to_numpy(object, copy=True)
    groups: dict[Any, Any] = curves.groupby(
        ["study", "run", labels.where(curves["run"] == curves["trunk"], "")]
    ).indices
    for (study, run, label), rows in groups.items():
        # A run whose rows all have a label was trained from scratch, unless its rows say where they forked.
        trunk = groups.get((study, run, ""), rows[:0])
        if label and (len(trunk) or np.isfinite(forks[rows[0]])):
            earlier = steps[trunk][steps[trunk] < steps[rows[0]]]
            fork = forks[rows] = forks[rows[0]] if forks[rows[0]] >= 0 else earlier.max(initial=0)
            shared, own = (each[np.isfinite(rates[each])] for each in (trunk, rows[steps[rows] > fork]))
            runs[rows] = branch_name(run, label)
            if len(shared) and len(own) and not texts[rows[-1]]:
                corners = {steps[row]: rates[row] for row in shared if steps[row] < fork}
                corners[max(fork, 1)] = np.interp(fork, steps[shared], rates[shared])
                corners |= dict(zip(steps[own], rates[own], strict=True))
                texts[rows] = schedule_text(corners, corners.values())
    curves["run"], curves["fork_step"], curves["schedule"] = runs.astype(str), forks, texts


def _numbers(curves: pd.DataFrame, name: str) -> pd.Series:
    try:
        return curves[name].astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"the curves' column {name!r} must hold numbers: {error}") from None


def _texts(column: pd.Series) -> pd.Series:
    return column.astype(object).where(column.notna(), "").astype(str)
