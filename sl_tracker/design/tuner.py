"""Finds the best learning rate where it can be swept, and carries it to larger runs by a fitted rule.

A setting is a tuple with the learning rate first. It may go on with the batch size, which is tuned in the
same way. docs/study-method.md explains the method.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, isfinite, log

import numpy as np

from sl_tracker.numerics import Array

Setting = tuple[float, ...]

# Trials are this factor apart. A sweep that has run this many trials in one direction takes double steps.
STEP = 2.0
_HURRY_AFTER = 4
_MOST_TRIALS = 16
# When this many trials have all diverged, over a range of 4,000 times, the rate is not to blame.
_MOST_FAILURES = 7
# A step that gains less than this share of the loss is no reason to take another.
_FLAT = 0.001
# Probes take steps of this factor, over a range of at most this, until the loss is worse by this share.
_PROBE, _WIDEST, _CLEARLY_WORSE = 6.0, 2000, 0.01
# A trial whose loss is this many times the best has stalled or blown up, and lies on no smooth curve.
_CLIFF = 1.25
# Two trials of one seed still differ by about this share of the loss, by chance.
_NOISE = 0.003
# The loss is not quite a parabola in the log of a setting, so the log of its best is known only to this.
_LEAST_ERROR = 0.12
_EDGE_ERROR = 0.5

# These are the priors on the exponents of N and of D, for the rate and for the batch size. They are wide
# enough for a rate that does not move with size, as under μP, and for one that falls as 1/N.
_EXPONENTS = np.array([[-0.4, -0.1], [0.0, 0.5]])
_EXPONENT_SPREADS = np.array([0.4, 0.25])
_START_SPREAD = 3.0
# The best setting strays from the power law by this much, and alike for sizes within this distance, in logs.
_STRAY, _STRAY_RANGE = 0.15, 1.0


def round_setting(value: float) -> float:
    return float(f"{value:.3g}")


@dataclass(frozen=True)
class Parabola:
    """The log loss along the log of one setting: where it is lowest, how surely, and how sharply it rises."""

    lowest: float
    error: float
    curvature: float


@dataclass(frozen=True)
class Sweep:
    """The trials at one size and token budget. The loss of one that diverged is infinite."""

    params: float
    tokens: float
    losses: Mapping[Setting, float]

    @cached_property
    def best(self) -> Setting | None:
        finished = [setting for setting, loss in self.losses.items() if isfinite(loss)]
        return min(finished, key=lambda setting: (self.losses[setting], setting), default=None)

    def next_trials(self, pending: Collection[Setting] = ()) -> list[Setting]:
        """List the trials that a sweep which has begun still needs, the most useful first.

        There are none once the best has a worse trial about one step away on every side. So a best value
        at the edge widens the sweep, and a divergence narrows it.
        """
        tried = {*self.losses, *pending}
        if len(tried) >= _MOST_TRIALS:
            return []
        if best := self.best:
            trials = [
                _moved(best, axis, factor)
                for axis in range(len(best))
                for side in (-1, 1)
                if (factor := self._next_step(best, axis, side, tried))
            ]
            # A larger batch bears a higher rate, so the best pairs lie along a valley that neither setting
            # can follow alone.
            valley = [tuple(round_setting(value * STEP**half) for value in best) for half in (-0.5, 0.5)]
            return trials + [setting for setting in valley if len(best) > 1 and setting not in tried]
        if not self.losses:
            # Until the first trial has ended, the rates on either side of it are the best guesses.
            return [_moved(min(tried), 0, 1 / STEP), _moved(max(tried), 0, STEP)][len(tried) - 1 :]
        lowest = min(tried)
        return [_moved(lowest, 0, STEP**-2)] if lowest in self.losses and len(tried) < _MOST_FAILURES else []

    def _next_step(self, best: Setting, axis: int, side: int, tried: Collection[Setting]) -> float | None:
        """Give the factor by which to move from the best trial on one side, if that side needs a trial."""
        if ahead := _along(best, axis, side, tried):
            gap = ahead[0][axis] / best[axis]
            return gap**0.5 if abs(log(gap)) > 1.5 * log(STEP) else None
        behind = _along(best, axis, -side, self.losses)
        if len(behind) > 1 and self.losses[behind[0]] < (1 + _FLAT) * self.losses[best]:
            return None
        return float(STEP ** (side * (2 if len(behind) >= _HURRY_AFTER else 1)))

    def probes(self, pending: Collection[Setting] = ()) -> list[Setting]:
        """List rates far from the best, on each side where no trial has yet done clearly worse.

        Rates that are all far too high or far too low give much the same loss, so one of them can seem to be
        the best. Only a rate at which the model really learns shows that it is not.
        """
        best, tried, found = self.best, [*self.losses, *pending], []
        if best is None or pending or len(tried) >= _MOST_TRIALS or max(tried)[0] / min(tried)[0] > _WIDEST:
            return []
        for side, end in ((-1, min(tried)), (1, max(tried))):
            # The loss is erratic where training is unstable, so a worse trial just below proves nothing.
            is_near = side < 0 and best[0] / end[0] < 1.5 * STEP
            if is_near or self.losses[end] < (1 + _CLEARLY_WORSE) * self.losses[best]:
                found.append(_moved(end, 0, _PROBE**side))
        return found

    @property
    def is_bracketed(self) -> bool:
        """Whether the best trial has a worse one on every side."""
        best = self.best
        return best is not None and all(
            _along(best, axis, side, self.losses) for axis in range(len(best)) for side in (-1, 1)
        )

    def parabola(self, axis: int) -> Parabola | None:
        """Locate the best value of one setting from the best trial and its two nearest neighbours."""
        if (best := self.best) is None:
            return None
        below, above = (_along(best, axis, side, self.losses) for side in (-1, 1))
        centre, is_inside = log(best[axis]), bool(below and above)
        near = [*below[:1], *above[:1]] if is_inside else [*below, *above][:2]
        if not near:
            return None
        sound = [setting for setting in near if self.losses[setting] < _CLIFF * self.losses[best]]
        if is_inside and sound != near:
            # The loss fell all the way to a cliff, so the last rate before it is as good as can be had.
            return Parabola(centre, 2 * _LEAST_ERROR, np.nan)
        trials = [best, *sound]
        if len(trials) < 3:
            return Parabola(centre, log(STEP), np.nan)
        offsets = np.log([setting[axis] for setting in trials]) - centre
        curvature, slope, _ = np.polyfit(offsets, np.log([self.losses[setting] for setting in trials]), 2)
        curvature = max(curvature, 1e-9)
        offset = np.clip(-slope / (2 * curvature), -log(STEP), log(STEP))
        is_inside = offsets.min() <= offset <= offsets.max()
        error = np.hypot(_LEAST_ERROR if is_inside else _EDGE_ERROR, _NOISE / (2 * curvature * log(STEP)))
        # Where the trials do not bend but still slope, the best one is a fair guess.
        most_error = log(STEP) if abs(slope) * log(STEP) > _NOISE else inf
        return Parabola(
            float(centre + offset), float(min(error, most_error)), curvature if is_inside else np.nan
        )


def _moved(setting: Setting, axis: int, factor: float) -> Setting:
    return (*setting[:axis], round_setting(setting[axis] * factor), *setting[axis + 1 :])


def _along(best: Setting, axis: int, side: int, tried: Collection[Setting]) -> list[Setting]:
    """List the trials that differ from `best` in one setting alone, on one side of it, the nearest first."""
    others = _moved(best, axis, 0)
    line = [
        each for each in tried if _moved(each, axis, 0) == others and side * (each[axis] - best[axis]) > 0
    ]
    return sorted(line, reverse=side < 0)


@dataclass(frozen=True)
class TuningRule:
    """The best setting as a power law in N and D, fitted to the sweeps so far.

    It is a Gaussian process: a line in the logs, plus a stray that nearby sizes share. So it follows the
    nearest sweeps where there are some, and the line beyond them.

    Attributes:
        start: The setting that was guessed for the run `origin`, which is its N and its D.
    """

    start: Setting
    origin: tuple[float, float]
    sweeps: Sequence[Sweep] = ()

    def __call__(self, params: float, tokens: float) -> Setting:
        at = np.log([[params, tokens]]) - np.log(self.origin)
        return tuple(
            round_setting(start * np.exp(at @ exponents + _covariance(at, places) @ weights).item())
            for start, exponents, (places, weights) in zip(self.start, _EXPONENTS, self._fits, strict=False)
        )

    @cached_property
    def _fits(self) -> list[tuple[Array, Array]]:
        return list(self._fit_each_setting())

    def _fit_each_setting(self) -> Iterator[tuple[Array, Array]]:
        for axis, start in enumerate(self.start):
            rows = [
                (log(sweep.params), log(sweep.tokens), found.lowest, found.error)
                for sweep in self.sweeps
                if (found := sweep.parabola(axis))
            ]
            table = np.reshape(rows, (-1, 4))
            places = table[:, :2] - np.log(self.origin)
            surprises = table[:, 2] - log(start) - places @ _EXPONENTS[axis]
            yield places, np.linalg.solve(_covariance(places, places) + np.diag(table[:, 3] ** 2), surprises)

    @cached_property
    def curvature(self) -> float:
        """How fast the log loss rises with the square of the log rate's error. NaN until it is measured."""
        found = [each.curvature for sweep in self.sweeps if (each := sweep.parabola(0))]
        measured = list(filter(isfinite, found))
        return float(np.median(measured)) if measured else np.nan


def _covariance(these: Array, those: Array) -> Array:
    line = _START_SPREAD**2 + (these * _EXPONENT_SPREADS**2) @ those.T
    return np.asarray(line + _STRAY**2 * np.exp(-(((these[:, :1] - those[:, 0]) / _STRAY_RANGE) ** 2) / 2))
