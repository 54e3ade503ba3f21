"""Widens the draws beyond resampling, to allow for a wrong form and for a new run's own noise."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sl_tracker.fitting.regression import Regression
from sl_tracker.fitting.surface import misfit_growth
from sl_tracker.numerics import Array

# Rival forms are compared at this many times the best run's compute.
_PROBE_REACH = 30
# Misses are divided by the progress that was forecast, but never by less than this, which is lost in noise.
_LEAST_PROGRESS = 0.05
# Misses have heavier tails than a normal distribution.
_FREEDOM = 5
# Forms that fit a real study equally well still differ by about _SKEW in the log of the best size. Points
# that scatter by less than _EXACT leave less room for another form.
_SKEW = 0.12
_EXACT = 0.001


@dataclass(frozen=True)
class IntervalConstants:
    """The parts of the uncertainty in the progress that a law promises. benchmarks/tune.py chose them."""

    # One part is always there, and the next two are factors on the systematic misfit and the backtests'
    # misses.
    always: float = 0.11
    misfit: float = 0.076
    backtests: float = 0.21
    # These are factors on the disagreement with a rival fit. The default's rival is the plain coupled law,
    # and any other law's rival is the default.
    plain_gap: float = 0.085
    default_gap: float = 0.58


@dataclass(frozen=True)
class Reliability:
    """What a study shows of its law's reliability.

    `misfit` is the systematic share of the residuals. `backtests` and `gap` are the backtests' misses and the
    disagreement with a rival fit, each as a share of the progress that was forecast.
    """

    misfit: float
    backtests: float
    gap: float
    is_default: bool
    # The log loss scatters by `scatter` at the frontier, and by `growth` times `misfit_growth` more above it.
    scatter: float
    growth: float
    frontier: float

    @classmethod
    def of(cls, fit: Regression, rival: Regression, backtests: pd.DataFrame, misfit: float) -> "Reliability":
        fitted = np.log(fit.sample.loss) + fit.errors
        scatter, growth = _scatter(fit, fitted - fitted.min())
        misses, progress, points = (
            backtests[name].to_numpy(float) for name in ("error", "progress", "fitted")
        )
        # A backtest on a small part of the points says less about a fit to all of them.
        weights = (points / len(fitted)) ** 2
        missed = (
            weights @ np.maximum(misses**2 - scatter**2, 0) / (weights @ progress**2 + _LEAST_PROGRESS**2)
        )
        gap = _gap(fit, rival, fitted)
        is_default = fit.form.law.name == "default"
        return cls(
            misfit, float(np.sqrt(missed)), gap, is_default, scatter, growth, float(np.exp(fitted.min()))
        )

    def spread(self, constants: IntervalConstants) -> float:
        """Give the standard deviation of the log of the progress that a run will really make."""
        gap = self.gap * (constants.plain_gap if self.is_default else constants.default_gap)
        return math.hypot(
            constants.always, constants.misfit * self.misfit**0.5, constants.backtests * self.backtests, gap
        )

    def perturbations(self, constants: IntervalConstants, count: int, random: np.random.Generator) -> Array:
        """Draw the perturbations for a surface with `count` draws."""
        skew = _SKEW * min(self.scatter / _EXACT, 1)
        spreads = np.array([[self.scatter], [self.spread(constants)], [self.growth], [skew]])
        # Each draw has its mirror image, so that chance does not tilt the interval.
        half = spreads * random.standard_t(_FREEDOM, size=(len(spreads), (count + 1) // 2))
        return np.asarray(np.hstack([0 * spreads, half, -half])[:, : count + 1].clip(-2, 2))


def _scatter(fit: Regression, above: Array) -> tuple[float, float]:
    errors = np.abs(fit.errors)
    # Outliers are clipped, so that they widen the interval without deciding it.
    squares = np.minimum(errors, 4 * max(fit.noise, np.quantile(errors, 0.8))) ** 2 * fit.inflation
    best_runs = np.argsort(above, kind="stable")[: max(12, len(above) // 3)]
    scatter = float(fit.shrink_noise(np.sqrt(squares[best_runs].mean())))
    far = misfit_growth(above)
    return scatter, math.sqrt(
        max((squares - scatter**2).sum(), 0) / max(float(far @ far), _LEAST_PROGRESS**2)
    )


def _gap(fit: Regression, rival: Regression, fitted: Array) -> float:
    """Measure how far the rival's forecast lies from this one's. It counts less if the rival fits worse."""
    own, theirs = (each.scaled_up(int(fitted.argmin()), _PROBE_REACH) for each in (fit, rival))
    return float(
        abs(own - theirs) * min(fit.noise / rival.noise, 1) / max(fitted.min() - own, _LEAST_PROGRESS)
    )
