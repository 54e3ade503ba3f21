"""Splits a checked table of curves into one `Curve` for each run, with its schedule."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sl_tracker.curves.schedules import Schedule
from sl_tracker.errors import InputError
from sl_tracker.numerics import Array
from sl_tracker.points.curves import corners_by_run

Schedules = Mapping[str, Schedule | ArrayLike]

# A run whose loss ends this many times above its lowest has diverged.
_DIVERGED = 1.15


@dataclass(frozen=True)
class Curve:
    """The evaluations of one run, in order. A branch names its `trunk`, and a trunk names itself."""

    run: str
    trunk: str
    params: float
    schedule: Schedule
    steps: np.ndarray
    tokens: Array
    loss: Array

    def take(self, rows: np.ndarray | slice) -> "Curve":
        return replace(self, steps=self.steps[rows], tokens=self.tokens[rows], loss=self.loss[rows])

    def before_divergence(self) -> "Curve":
        """Keep the finite losses, and only those up to the lowest if the run ends far above that."""
        sound = self.take(np.isfinite(self.loss))
        if len(sound.loss) and np.median(sound.loss[-3:]) > _DIVERGED * sound.loss.min():
            return sound.take(slice(sound.loss.argmin() + 1))
        return sound


def split_curves(curves: pd.DataFrame, schedules: Schedules | None = None) -> list[Curve]:
    """Split one study's curves. An entry of `schedules` outranks the rates in the table."""
    if not isinstance(schedules, Mapping | None):
        raise InputError("schedules must map the name of each run to its learning rates")
    given = {str(run): rates for run, rates in (schedules or {}).items()}
    numbers, trunks = curves[["params", "step", "tokens", "loss"]].to_numpy(float), curves["trunk"].to_numpy()
    logged, found = corners_by_run(curves[~curves["run"].isin(given)]), []
    for name, rows in curves.groupby("run").indices.items():
        run, (params, steps, tokens, loss) = str(name), numbers[rows].T
        if not (is_evaluation := ~np.isnan(loss)).any():
            continue
        try:
            schedule = Schedule.of(given[run]) if run in given else Schedule(*logged[run])
        except InputError as error:
            raise InputError(f"the schedule of {run!r} is wrong: {error}") from None
        size = params[is_evaluation]
        curve = Curve(run, trunks[rows[0]], size[0], schedule, steps.astype(int), tokens, loss)
        if np.nanmax(size) > 1.001 * size[0]:
            raise InputError(f"the run {run!r} has several sizes; give each model a run of its own")
        found.append(_checked(curve.take(is_evaluation)))
    return found


def _checked(curve: Curve) -> Curve:
    if curve.steps[-1] > curve.schedule.length:
        raise InputError(
            f"the schedule of {curve.run!r} has {curve.schedule.length:,} rates, but the run goes on to step "
            f"{curve.steps[-1]:,}; give one rate for every step"
        )
    is_repeat = np.diff(curve.steps, prepend=0) == 0
    if (differs := is_repeat & (curve.loss != np.roll(curve.loss, 1))).any():
        raise InputError(
            f"the run {curve.run!r} has two losses at step {curve.steps[differs][0]:,}; give each seed a "
            "`run` of its own, and label decay branches in a column `branch`"
        )
    if np.ptp(curve.steps) and (np.diff(curve.tokens[~is_repeat]) <= 0).all():
        raise InputError(
            f"the tokens of the run {curve.run!r} do not grow with its steps; `tokens` is the total seen "
            "so far, and not the tokens in a step or in the whole run"
        )
    return curve.take(~is_repeat)
