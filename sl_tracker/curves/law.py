"""`CurveLaw`: forecasts of the loss at any step of a run, with intervals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sl_tracker.curves.constants import CurveConstants
from sl_tracker.curves.form import Coefficients, Form, Parts, Positions
from sl_tracker.curves.residuals import kernels, untested
from sl_tracker.curves.schedules import Schedule
from sl_tracker.curves.table import Curve
from sl_tracker.errors import InputError
from sl_tracker.limits import DEFAULT_LEVEL, MAX_SIZE
from sl_tracker.numerics import Array, evenly_spaced, t_multiplier
from sl_tracker.points.sizes import format_size, parse_size

# The spreads are themselves estimates, so intervals are Student's t.
_FREEDOM = 8
_DEFAULT_STEPS = 200
# The process is worked out at up to twice this many steps, in blocks that bound its memory.
_ANCHORS, _BLOCK = 500, 128
# The form is worked out in longer blocks. Each passes over the whole schedule, so their number is bounded.
_LONG_BLOCK, _MOST_LONG_BLOCKS = 20_000, 50
# A rate has decayed once it is this far below its peak.
DECAYED = 0.2
# Sizes whose logs are this close are one size that was rounded.
_SAME_SIZE, _ROUNDING = 0.03, 0.002
# The best peak rate falls as a power of N, which lies within this of the power that the study shows.
_RATE_LEEWAY = 0.35
# Nothing is said of a peak rate that is this many times beyond those of the study.
_FURTHEST_PEAK = 4
# Nor of a batch this many times the largest, in a run with fewer steps than any of the study.
_LARGEST_BATCH = 4
_NEW_RUN = -1


class PeakRates(NamedTuple):
    """The study's usual peak rate, as a line in log N and log rate."""

    intercept: float
    slope: float

    @classmethod
    def of(cls, curves: Sequence[Curve]) -> "PeakRates":
        runs = {curve.trunk: (curve.params, curve.schedule.peak) for curve in curves}
        size, rate = np.log(list(runs.values())).T
        centred = size - size.mean()
        # Sizes that hardly differ must not take up the differences of a sweep.
        slope = centred @ rate / (centred @ centred + 0.01)
        return cls(rate.mean() - slope * size.mean(), slope)

    def excess(self, params: float, peak: float) -> float:
        return float(np.log(peak) - self.intercept - self.slope * np.log(params))


class Change(NamedTuple):
    """A change in the loss, as a share of it, with its interval."""

    change: float
    low: float
    high: float


class Group(NamedTuple):
    """Runs whose residuals are modelled together.

    Attributes:
        whiten: The matrix that makes the residuals independent, with variance 1.
        residuals, slopes: The residuals and the form's slopes in its coefficients, both whitened.
    """

    at: Positions
    parts: Parts
    whiten: Array
    residuals: Array
    slopes: Array


@dataclass(frozen=True, eq=False, repr=False)
class CurveLaw:
    """The loss at every step, from the history of the learning rate and the size. `fit_curves` makes it.

    Attributes:
        curves: The curves that were fitted.
        left_out: The reason for each run that was not fitted, or not to its end.
    """

    curves: Sequence[Curve]
    left_out: dict[str, str]
    form: Form
    theta: Array
    theta_covariance: Array
    spreads: Array
    peaks: PeakRates
    groups: Sequence[Group]
    trunk_numbers: dict[str, int]
    constants: CurveConstants

    @property
    def coefficients(self) -> dict[str, float]:
        """The coefficients by name, as `sl_tracker.curves.form.Coefficients` defines them."""
        return dict(zip(Coefficients._fields, map(float, self.theta), strict=True))

    @property
    def sizes(self) -> list[float]:
        """The numbers of parameters that were fitted, from the smallest up."""
        return sorted({curve.params for curve in self.curves})

    @property
    def has_decays(self) -> bool:
        """Whether any curve shows what a decay gains."""
        return any(group.at.fallen.max() >= DECAYED for group in self.groups)

    def peak_rate(self, params: float) -> float:
        """Give the peak learning rate that the study's runs suggest for a size."""
        return float(np.exp(-self.peaks.excess(params, 1.0)))

    def schedule_of(self, run: str) -> Schedule:
        """Give the schedule of a fitted run."""
        return self._curve_of(run).schedule

    def predict(
        self,
        *,
        params: float | str | None = None,
        schedule: Schedule | ArrayLike,
        steps: ArrayLike | None = None,
        tokens_per_step: float | str | None = None,
        run: str | None = None,
        level: float = DEFAULT_LEVEL,
    ) -> pd.DataFrame:
        """Forecast the loss of a run along its schedule.

        Args:
            params: Its size. It may be left out if the law has one size, or `run` is given.
            schedule: The learning rate of every update, or a `Schedule`.
            steps: The numbers of updates after which to forecast. The default is 200, up to the last.
            tokens_per_step: The default is that of the nearest fitted size.
            run: A fitted run that this one continues, and whose own luck it therefore shares. The default
                is a new run.
            level: The share of runs that the interval holds.

        Returns:
            A row for each step, with `step`, `tokens`, `loss`, `low` and `high`.

        Raises:
            InputError: An argument is wrong, or the curves cannot tell: they have one size and this is
                another, or no decay and this has one, or peak rates far from this one.

        Example:
            >>> law = sl_tracker.fit_curves("ladder_curves.csv")
            >>> wsd = sl_tracker.Schedule.standard(20_000, peak=law.peak_rate(5e7), warmup=128)
            >>> curve = law.predict(params=5e7, schedule=wsd, steps=[10_000, 20_000])
        """
        schedule, deviations = Schedule.of(schedule), multiplier(level)
        params = self._size(params, run)
        chosen = _checked_steps(steps, schedule)
        batch = self._tokens_per_step(params, run, tokens_per_step)
        mean, spread = self._along(
            lambda some: self.positions(params, schedule, some, some * batch, run), chosen
        )
        tokens, margin = chosen * batch, deviations * spread
        losses = {"loss": np.exp(mean), "low": np.exp(mean - margin), "high": np.exp(mean + margin)}
        return pd.DataFrame({"step": chosen, "tokens": tokens, **losses})

    def difference(
        self,
        *,
        params: float | str | None = None,
        schedule: Schedule | ArrayLike,
        baseline: Schedule | ArrayLike,
        tokens_per_step: float | str | None = None,
        level: float = DEFAULT_LEVEL,
    ) -> Change:
        """Give the change in a run's final loss from taking `schedule` in place of `baseline`.

        The result is a share, with the low and high ends of its interval. A gain is negative. What is
        uncertain about both alike, such as the effect of the size, cancels.
        """
        params, ends = self._size(params, None), []
        for each in map(Schedule.of, (schedule, baseline)):
            last = np.array([each.length])
            tokens = last * self._tokens_per_step(params, None, tokens_per_step)
            ends.append(self.positions(params, each, last, tokens))
        (mean, covariance), signs = self.joint(Positions.join(ends)), np.array([1, -1])
        margin = multiplier(level) * np.sqrt(max(signs @ covariance @ signs, 0))
        change, low, high = np.expm1(signs @ mean + np.array([0, -margin, margin]))
        return Change(float(change), float(low), float(high))

    def positions(
        self, params: float, schedule: Schedule, steps: np.ndarray, tokens: Array, run: str | None = None
    ) -> Positions:
        """Place a run's steps for `joint`, or refuse if the curves say nothing of them."""
        sizes, size = np.log(self.sizes), float(np.log(params))
        distance = np.abs(sizes - size).min()
        if np.ptp(sizes) < _SAME_SIZE <= distance:
            raise InputError(
                f"all the curves have {format_size(self.sizes[0])} parameters, so they say nothing of "
                f"{format_size(params)}; add curves of other sizes"
            )
        # At a new size, a peak near the usual one is taken to suit it as well as the others suit theirs.
        peak = self.peaks.excess(params, schedule.peak)
        peak = float(np.sign(peak) * max(abs(peak) - _RATE_LEEWAY * distance, 0))
        seen = np.concatenate([group.at.peak for group in self.groups])
        if max(seen.min() - peak, peak - seen.max()) > np.log(_FURTHEST_PEAK):
            raise InputError(
                f"this schedule peaks at {schedule.peak:.3g}, and the curves suggest "
                f"{self.peak_rate(params):.3g} at this size; they cannot tell what so different a rate does"
            )
        # The law knows nothing of the batch, and a larger one does no harm only if the steps are still many.
        batch, fewest = tokens[-1] / steps[-1], min(curve.steps[-1] for curve in self.curves)
        largest = max(curve.tokens[-1] / curve.steps[-1] for curve in self.curves)
        if batch > _LARGEST_BATCH * largest and schedule.length < fewest:
            raise InputError(
                f"this run takes {schedule.length:,} steps of {format_size(batch)} tokens, and the curves "
                f"take {fewest:,} steps or more of at most {format_size(largest)}; they cannot tell what so "
                "few, large steps do. A schedule needs one rate for every step"
            )
        number = _NEW_RUN if run is None else self.trunk_numbers[self._curve_of(run).trunk]
        at = Positions.of(schedule, steps, tokens, run=number, size=size, peak=peak)
        if at.fallen.max() >= DECAYED and not self.has_decays:
            raise InputError(
                "no curve has a decay, so they cannot tell what this schedule's decay gains; "
                "add a run or a branch whose rate falls"
            )
        return at

    def joint(self, at: Positions) -> tuple[Array, Array]:
        """Give the mean and the covariance of the log losses at some positions of one run."""
        group = min(
            self.groups,
            key=lambda each: (at.run[0] not in each.at.run, np.abs(each.at.size - at.size[0]).min()),
        )
        parts, slopes = self.form.linearised(self.theta, at)
        variances = self.spreads**2
        shared = (
            np.tensordot(variances, kernels(at, parts, group.at, group.parts, self.constants), 1)
            @ group.whiten.T
        )
        own = np.tensordot(variances, kernels(at, parts, at, parts, self.constants), 1)
        own += untested(at, parts, self.form.progress)
        slopes = slopes - shared @ group.slopes
        covariance = own - shared @ shared.T + slopes @ self.theta_covariance @ slopes.T
        return parts.log_loss + shared @ group.residuals, covariance

    def _along(self, place: Callable[[np.ndarray], Positions], steps: np.ndarray) -> tuple[Array, Array]:
        """Give the mean and the standard deviation of the log loss at each step.

        The form is worked out at every step. The process is far dearer and changes slowly, so between very
        many steps it is interpolated.
        """
        ordered, order = np.unique(steps, return_inverse=True)
        early = np.geomspace(1, len(ordered), _ANCHORS).astype(int) - 1
        anchors = ordered[np.union1d(early, evenly_spaced(len(ordered), _ANCHORS))]
        at, (corrections, spreads) = place(anchors), np.empty((2, len(anchors)))
        for first in range(0, len(anchors), _BLOCK):
            rows = slice(first, first + _BLOCK)
            block = at.take(rows)
            mean, covariance = self.joint(block)
            corrections[rows] = mean - self.form.parts(self.theta, block).log_loss
            spreads[rows] = np.sqrt(covariance.diagonal().clip(0))
        pieces = np.array_split(ordered, min(1 + len(ordered) // _LONG_BLOCK, _MOST_LONG_BLOCKS))
        form = np.concatenate([self.form.parts(self.theta, place(some)).log_loss for some in pieces])
        return form[order] + np.interp(steps, anchors, corrections), np.interp(steps, anchors, spreads)

    def _curve_of(self, run: str) -> Curve:
        if not (found := [curve for curve in self.curves if curve.run == str(run)]):
            raise InputError(
                f"run {run!r} was not fitted: {self.left_out.get(run, 'there is no such curve')}"
            )
        return found[0]

    def _size(self, params: float | str | None, run: str | None) -> float:
        sizes = self.sizes if run is None else [self._curve_of(run).params]
        if params is None and len(sizes) > 1:
            raise InputError("the curves have several sizes, so give `params`")
        size = sizes[0] if params is None else _positive("params", params)
        nearest = min(sizes, key=lambda each: abs(np.log(size / each)))
        # Among several sizes, two that are close may be different shapes.
        if abs(np.log(size / nearest)) < (_SAME_SIZE if len(sizes) == 1 else _ROUNDING):
            return nearest
        if run is not None:
            raise InputError(f"run {run!r} has {format_size(sizes[0])} parameters, not {format_size(size)}")
        return size

    def _tokens_per_step(self, params: float, run: str | None, given: float | str | None) -> float:
        if given is not None:
            return _positive("tokens_per_step", given)
        curves = self.curves if run is None else [self._curve_of(run)]
        nearest = min(curves, key=lambda curve: (abs(np.log(curve.params / params)), -curve.steps[-1]))
        return float(nearest.tokens[-1] / nearest.steps[-1])

    def __repr__(self) -> str:
        sizes = " to ".join(dict.fromkeys(format_size(size) for size in (self.sizes[0], self.sizes[-1])))
        return f"<CurveLaw: {len(self.curves):,} curves of {sizes} parameters>"


def _positive(name: str, value: float | str) -> float:
    value = parse_size(value) if isinstance(value, str) else value
    if not (isinstance(value, int | float | np.number) and 1 <= value <= MAX_SIZE):
        raise InputError(f"{name} must be one number from 1 to {MAX_SIZE:g}, not {value!r}")
    return float(value)


def multiplier(level: float = DEFAULT_LEVEL) -> float:
    """Give the standard deviations that an interval extends on either side."""
    if not (isinstance(level, float | np.floating) and 0 < level < 1):
        raise InputError(f"level must be between 0 and 1, such as 0.8, not {level!r}")
    return t_multiplier(_FREEDOM, level)


def _checked_steps(steps: ArrayLike | None, schedule: Schedule) -> np.ndarray:
    if steps is None:
        return np.unique(np.ceil(np.linspace(0, schedule.length, _DEFAULT_STEPS + 1)[1:]).astype(int))
    try:
        chosen = np.atleast_1d(np.asarray(steps, float))
    except (TypeError, ValueError):
        chosen = np.empty(0)
    is_sound = (chosen >= 1) & (chosen <= schedule.length) & (chosen == np.round(chosen))
    if chosen.ndim != 1 or not chosen.size or not is_sound.all():
        raise InputError(
            f"steps must be whole numbers from 1 to {schedule.length:,}, where the schedule ends"
        )
    return chosen.astype(int)
