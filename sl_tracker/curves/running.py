"""Follows a running trunk: forecasts each evaluation from those before it, and the final annealed loss.

The law gives all of a run's log losses one normal distribution, and each sound evaluation narrows it. The
trunk should stay under every forecast that was ever made for it. The latest catches a sudden fault, older
ones catch a slow drift, and the first catches a run that was wrong from the start.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from sl_tracker.curves.constants import Alarm
from sl_tracker.curves.form import Positions
from sl_tracker.curves.law import DECAYED, CurveLaw, multiplier
from sl_tracker.curves.table import Curve
from sl_tracker.numerics import Array, evenly_spaced

MAX_EVALUATIONS = 300
_FUTURE_STEPS = 100
# With no law, a trunk is only held not to rise by more than this above its best earlier loss.
_CLIMB = 0.02
# An excess of this many margins is an alarm as soon as it is seen twice.
_GROSS = 2.5
# An evaluation is held to many earlier forecasts, so each of those has this many times its margin.
_ALLOWANCE = 1.5
_COLUMNS = [
    *("step", "tokens", "loss", "expected", "low", "high", "off_track"),
    *("final", "final_low", "final_high"),
]


class Followed(NamedTuple):
    """What the law says of a running trunk.

    Attributes:
        evaluations: Each evaluation with the `expected`, `low` and `high` that those before it gave, whether
            the trunk was then `off_track`, and the `final`, `final_low` and `final_high` that it led to.
            What is unknown is NaN.
        future: The `loss`, `low` and `high` to expect at each `step` that is still to come.
    """

    evaluations: pd.DataFrame
    future: pd.DataFrame


def follow(law: CurveLaw, trunk: Curve, branches: Sequence[Curve] = ()) -> Followed:
    """Follow a trunk that the law was not fitted to. Its schedule should go on to its planned end.

    The last loss of each of its `branches` shows what a decay gains at its size. A trunk that the law
    cannot speak of raises `InputError`.
    """
    trunk = trunk.take(_thinned(len(trunk.steps)))
    future, ends = _future(trunk), [each.take(slice(-1, None)) for each in branches]
    decayed = trunk.schedule.fallen(future.steps) >= DECAYED
    if not law.has_decays:
        future, decayed, ends = future.take(~decayed), decayed[~decayed], []
    curves = [each for each in (trunk, *ends, future) if len(each.steps)]
    at = Positions.join([law.positions(trunk.params, c.schedule, c.steps, c.tokens) for c in curves])
    judge, count = _Judge(*law.joint(at), trunk.steps, law.constants.alarm), len(trunk.steps)
    # A branch is known once the trunk has passed its end, or else now.
    known_at = np.searchsorted(trunk.steps, [end.steps[0] for end in ends]).clip(max=count - 1)
    rows = []
    for now, (step, tokens, loss) in enumerate(zip(trunk.steps, trunk.tokens, trunk.loss, strict=True)):
        limits, off_track = judge.judge(now, np.log(loss))
        for number in np.flatnonzero(known_at == now).tolist():
            judge.see_branch(count + number, np.log(ends[number].loss[0]))
        ahead = judge.forecast(off_track)[:, count + len(ends) :]
        final = ahead[:, -1] if decayed[-1:].any() else np.full(3, np.nan)
        rows.append((step, tokens, loss, *np.exp(limits), off_track, *final))
    expected = dict(zip(("loss", "low", "high"), ahead, strict=True))
    return Followed(
        pd.DataFrame(rows, columns=_COLUMNS),
        pd.DataFrame({"step": future.steps, "tokens": future.tokens, **expected}),
    )


def follow_alone(evaluations: pd.DataFrame) -> Followed:
    """Follow a trunk with no law. Nothing is expected of it, except that its loss does not climb."""
    table = evaluations.iloc[_thinned(len(evaluations))].reset_index(drop=True)
    loss = table["loss"]
    # The median of three keeps one lucky evaluation from setting the limit.
    high = (1 + _CLIMB) * loss.rolling(3, min_periods=1).median().cummin().ffill().shift()
    above = loss > high
    off_track = (above & above.shift(fill_value=False)) | ~np.isfinite(loss)
    return Followed(table.assign(high=high, off_track=off_track).reindex(columns=_COLUMNS), pd.DataFrame())


class _Judge:
    """Takes a trunk's evaluations in order, and learns from those that are sound.

    Attributes:
        mean, covariance: The distribution of the log losses. Its first rows are the evaluations.
        excess: How far the latest evaluation is from its forecast, if it was too far to learn from.
    """

    def __init__(self, mean: Array, covariance: Array, steps: np.ndarray, alarm: Alarm) -> None:
        self.mean, self.covariance, self.excess = mean, covariance, 0.0
        self._steps, self._alarm = steps, alarm
        self._first_low = mean - self._margins()
        # For each row, the earlier forecast that limits it most tightly, and that forecast's margin.
        self._tightest, self._room = mean, self._margins()
        # The evaluation at which the present excess began, and the margin that it crossed.
        self._onset: tuple[int, float] | None = None
        self._was_ahead = False

    def judge(self, now: int, value: float) -> tuple[Array, bool]:
        """Give the evaluation's forecast with its limits, and whether the trunk is off track."""
        expected, margin = self.mean[now], self._margins()[now]
        centre, room = min((expected, margin), (self._tightest[now], self._room[now]), key=sum)
        if self._onset:
            # The margin widens while nothing is learnt, which must not pass for a recovery.
            room = min(room, self._onset[1] / 2)
        limits = np.array([min(expected, centre + room), min(expected, centre) - margin, centre + room])
        if not np.isfinite(value):
            self.excess = np.nan
            return limits, True
        was_ahead, self._was_ahead = self._was_ahead, value < self._first_low[now]
        if value > centre + room:
            start, crossed = self._onset = self._onset or (now, room)
            self.excess = value - expected
            has_lasted = self._steps[start] <= (1 - self._alarm.lasting) * self._steps[now]
            return limits, bool(now > start and (has_lasted or value - centre > _GROSS * crossed))
        self._onset = None
        self._learn(now, value, is_low=value < expected - margin)
        return limits, bool(was_ahead and self._was_ahead)

    def _learn(self, now: int, value: float, is_low: bool) -> None:
        if is_low and not self.excess < 0:
            self.excess = value - self.mean[now]
            return
        if is_low:
            # A drop that lasts is a new level, from which the trunk is judged from now on.
            self.covariance[now:, now:] += self.excess**2
        self.excess = 0.0
        self._see(now, value)
        room = _ALLOWANCE * self._margins()
        is_tighter = self.mean + room < self._tightest + self._room
        self._tightest = np.where(is_tighter, self.mean, self._tightest)
        self._room = np.where(is_tighter, room, self._room)

    def see_branch(self, row: int, value: float) -> None:
        if abs(value - self.mean[row]) < _ALLOWANCE * self._margins()[row]:
            self._see(row, value)

    def forecast(self, off_track: bool) -> Array:
        """Give every row's loss with its interval, which holds whether an excess passes or stays."""
        margin, excess = multiplier() * self._spreads(), self.excess
        likely = self.mean + excess * off_track
        return np.exp(
            [likely, self.mean + np.minimum(excess, 0) - margin, self.mean + np.maximum(excess, 0) + margin]
        )

    def _see(self, row: int, value: float) -> None:
        gain = self.covariance[row] / (self.covariance[row, row] + 1e-10)
        self.mean = self.mean + gain * (value - self.mean[row])
        self.covariance -= np.outer(gain, self.covariance[row])

    def _spreads(self) -> Array:
        return np.asarray(np.sqrt(self.covariance.diagonal().clip(0)))

    def _margins(self) -> Array:
        return np.asarray(np.maximum(self._alarm.deviations * self._spreads(), self._alarm.tolerance))


def _thinned(count: int) -> np.ndarray:
    """Choose a bounded number of evaluations, always including the latest two."""
    return np.union1d(evenly_spaced(count - 1, MAX_EVALUATIONS), [count - 1])


def _future(trunk: Curve) -> Curve:
    """Choose steps from the latest evaluation to the end of the schedule, at the latest tokens a step."""
    last = trunk.steps[-1]
    steps = np.unique(np.ceil(np.linspace(last, trunk.schedule.length, _FUTURE_STEPS + 1)).astype(int))[1:]
    pace = np.diff(trunk.tokens, prepend=0)[-1] / np.diff(trunk.steps, prepend=0)[-1]
    tokens = trunk.tokens[-1] + (steps - last) * max(pace, 0)
    return Curve(
        trunk.run, trunk.trunk, trunk.params, trunk.schedule, steps, tokens, np.full(len(steps), np.nan)
    )
