"""How much wider than resampling the interval must be: a wrong form, and a new run's own noise."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sl_tracker.fitting.constants import Doubts
from sl_tracker.fitting.regression import Regression
from sl_tracker.fitting.surface import lagging
from sl_tracker.laws.forms import Array

# Rival forms are compared at this many times the best run's compute.
_PROBE_REACH = 30
# Progress smaller than this is lost in noise, so a miss is never measured against less.
_LEAST_PROGRESS = 0.05
# Misses have heavier tails than a normal distribution.
_FREEDOM = 5
# Forms that fit a real study alike still differ by about this log in the best size. Points that scatter by
# less than _EXACT leave less room for another form.
_SKEW = 0.12
_EXACT = 0.001


@dataclass(frozen=True)
class Evidence:
    """What a study shows of its law's reliability. `backtests` and `gap` are misses over progress."""

    pattern: float
    backtests: float
    gap: float
    is_default: bool
    # The log loss scatters by `scatter` at the frontier, and by `growth` times `lagging` more above it.
    scatter: float
    growth: float
    frontier: float

    @classmethod
    def of(cls, fit: Regression, rival: Regression, backtests: pd.DataFrame, pattern: float) -> "Evidence":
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
            pattern, float(np.sqrt(missed)), gap, is_default, scatter, growth, float(np.exp(fitted.min()))
        )

    def spread(self, doubts: Doubts) -> float:
        """The standard deviation of the log of the progress that a run will really make."""
        gap = self.gap * (doubts.plain_gap if self.is_default else doubts.default_gap)
        return math.hypot(
            doubts.always, doubts.pattern * self.pattern**0.5, doubts.backtests * self.backtests, gap
        )

    def bends(self, doubts: Doubts, count: int, random: np.random.Generator) -> Array:
        """For a surface with `count` draws."""
        skew = _SKEW * min(self.scatter / _EXACT, 1)
        spreads = np.array([[self.scatter], [self.spread(doubts)], [self.growth], [skew]])
        # Each draw has its mirror image, so that chance does not tilt the interval.
        half = spreads * random.standard_t(_FREEDOM, size=(len(spreads), (count + 1) // 2))
        return np.asarray(np.hstack([0 * spreads, half, -half])[:, : count + 1].clip(-2, 2))


def _scatter(fit: Regression, above: Array) -> tuple[float, float]:
    errors = np.abs(fit.errors)
    # Outliers count, but no further than it takes to show that they exist.
    squares = np.minimum(errors, 4 * max(fit.noise, np.quantile(errors, 0.8))) ** 2 * fit.inflation
    best_runs = np.argsort(above, kind="stable")[: max(12, len(above) // 3)]
    scatter = float(fit.credible(np.sqrt(squares[best_runs].mean())))
    far = lagging(above)
    return scatter, math.sqrt(
        max((squares - scatter**2).sum(), 0) / max(float(far @ far), _LEAST_PROGRESS**2)
    )


def _gap(fit: Regression, rival: Regression, fitted: Array) -> float:
    """How far the rival's forecast lies from this one's, less if the points fit the rival worse."""
    own, theirs = (each.beyond(int(fitted.argmin()), _PROBE_REACH) for each in (fit, rival))
    return float(
        abs(own - theirs) * min(fit.noise / rival.noise, 1) / max(fitted.min() - own, _LEAST_PROGRESS)
    )
