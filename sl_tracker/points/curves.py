"""The curves table: a row for each evaluation of each run, with the learning rates that led up to it.

Each row carries its run's whole schedule, so the table can be filtered, joined and saved without losing any.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sl_tracker.errors import InputError
from sl_tracker.limits import MAX_SCHEDULE_STEPS, MAX_SIZE
from sl_tracker.points.schedules import Rates, every_step, rates_of

# Every curves table begins with these columns, in this order. docs/logs.md describes them.
CURVE_COLUMNS = (
    "study", "run", "params", "step", "tokens", "loss", "lr", "trunk", "annealed", "running", "schedule",
)  # fmt: skip
_REQUIRED = ("run", "params", "step", "tokens", "loss")


def check_curves(table: pd.DataFrame) -> pd.DataFrame:
    """Check and sort a table of evaluations, and add the columns that it lacks.

    Rows before the first step, and rows without a finite loss, hold nothing that a law could describe.
    """
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"curves must be a DataFrame, as load_curves gives, not a {type(table).__name__}")
    if absent := [name for name in _REQUIRED if name not in table]:
        raise InputError(f"the curves have no column {absent[0]!r}; they need {', '.join(_REQUIRED)}")
    defaults = {"study": "", "lr": np.nan, "annealed": False, "running": False, "schedule": ""}
    curves = table.assign(**{name: value for name, value in defaults.items() if name not in table})
    curves = curves.assign(**{name: _numbers(curves, name) for name in (*_REQUIRED[1:], "lr")})
    curves = curves[np.isfinite(curves["loss"]) & (curves["step"] != 0)]
    for name in _REQUIRED[1:]:
        most = MAX_SCHEDULE_STEPS if name == "step" else MAX_SIZE
        for run, value in curves.loc[~((curves[name] > 0) & (curves[name] <= most)), ["run", name]].values:
            raise InputError(f"the run {run!r} has {name} {value:g}; it must be above 0 and at most {most:g}")
    run = curves["run"].astype(str)
    curves = curves.assign(
        study=_texts(curves["study"]),
        run=run,
        step=curves["step"].round().astype(int),
        trunk=_texts(curves["trunk"]).where(lambda names: names != "", run) if "trunk" in curves else run,
        annealed=curves["annealed"].eq(True).fillna(False).astype(bool),
        running=curves["running"].eq(True).fillna(False).astype(bool),
        schedule=pd.Categorical(curves["schedule"].astype(object).where(curves["schedule"].notna(), "")),
    )
    columns = list(dict.fromkeys([*CURVE_COLUMNS, *curves]))
    return curves[columns].sort_values(["study", "run", "step"], kind="stable", ignore_index=True)


def no_curves() -> pd.DataFrame:
    return check_curves(pd.DataFrame(columns=list(_REQUIRED)))


def rates_by_run(
    curves: pd.DataFrame, schedules: Mapping[str, ArrayLike] | None = None
) -> Mapping[str, Rates]:
    """Give each run of one study the rate of every step, at least as far as its last evaluation.

    A run's entry in `schedules` comes first, then its `schedule`, and then its `lr`. The rates are worked out
    when they are looked up, so that those of many long runs are never all in memory.
    """
    return _RatesByRun(curves, {str(run): rates for run, rates in (schedules or {}).items()})


def checked_rates(rates: ArrayLike, whose: str) -> Rates:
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


class _RatesByRun(Mapping[str, Rates]):
    def __init__(self, curves: pd.DataFrame, given: Mapping[str, ArrayLike]) -> None:
        self._curves, self._given = curves, given

    @cached_property
    def _rows(self) -> dict[str, np.ndarray]:
        return {str(run): np.asarray(at) for run, at in self._curves.groupby("run").indices.items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, run: str) -> Rates:
        rows = self._rows[run]
        steps, logged = (self._curves[name].to_numpy()[rows] for name in ("step", "lr"))
        if run in self._given:
            rates = checked_rates(self._given[run], f"the schedule of {run!r}")
            if len(rates) < steps[-1]:
                raise InputError(
                    f"the schedule of {run!r} has {len(rates):,} rates, but the run goes on to step "
                    f"{steps[-1]:,}; give one rate for every step"
                )
            return rates
        if text := str(self._curves["schedule"].iloc[rows[-1]]):
            return rates_of(text, at_least=steps[-1])
        if not (known := np.isfinite(logged)).any():
            raise InputError(f"the run {run!r} has no learning rates; give an `lr` column, or schedules=")
        if (np.diff(steps[known]) == 0)[np.diff(logged[known]) != 0].any():
            raise InputError(
                f"the run {run!r} has two rates at one step; give each branch a `run` of its own, or read "
                "the table with load_curves"
            )
        rates = np.interp(every_step(steps[-1]), steps[known], logged[known])
        return checked_rates(rates, f"the `lr` of {run!r}")


def _numbers(curves: pd.DataFrame, name: str) -> pd.Series:
    try:
        return curves[name].astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"the curves' column {name!r} must hold numbers: {error}") from None


def _texts(column: pd.Series) -> pd.Series:
    return column.astype(object).where(column.notna(), "").astype(str)
