"""Widens the draws, to allow for a new run's own noise and for a law that stops holding beyond the data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sl_tracker.fitting.backtests import failed
from sl_tracker.fitting.regression import Regression, mirrored_normals, student_scales
from sl_tracker.fitting.surface import PERTURBATIONS, misfit_growth
from sl_tracker.laws.forms import FamilyLaw
from sl_tracker.numerics import Array

# The progress that a law promises is measured at this many times the best run's compute.
_PROBE_REACH = 30
# There, the best size is sought among these shifts in log N.
_SPLITS = np.linspace(-4, 4, 201)
# Misses are divided by the progress that was forecast, but never by less than this, which is lost in noise.
_LEAST_PROGRESS = 0.05
# A new run scatters as the best runs do: this many of them, or a sixth of all.
_BEST_RUNS = 8
# Forms that fit a real study equally well still differ by about _SKEW in the log of the best size. Points
# that scatter by less than _EXACT leave less room for another form.
_SKEW = 0.08
_EXACT = 0.001
# No draw loses or gains more than this share of the progress that the law promises.
_MOST_GAIN = 0.95


@dataclass(frozen=True)
class IntervalConstants:
    """The parts of the uncertainty in the progress that a law promises. benchmarks/tune.py chooses them."""

    # One part is always there. The others are factors on the bias of the backtests, and of those that failed.
    always: float = 0.06
    backtests: float = 0.1
    failed_backtests: float = 0.1
    # A bounded metric may take off or stall, and its scatter can hide the first signs of that.
    bounded_scatter: float = 10.0
    # The draws of a named law know nothing of its form's error, so it has a further part.
    named: float = 0.05
    # This is a factor on the distance from a rival fit: for a named law the default, and for a loss that may
    # be an error rate the law that saturates.
    rival: float = 1.3


@dataclass(frozen=True)
class Reliability:
    """What a study shows of its law's reliability.

    Attributes:
        parts: What each of `IntervalConstants` multiplies, to give a share of the progress.
        promised: That progress, in log loss, at `_PROBE_REACH`.
        scatter, growth: The log loss scatters by `scatter` at the frontier, and by `growth` times
            `misfit_growth` more above it.
        skew: The doubt in the log of the best size, which includes the distance from a rival's.
    """

    parts: Mapping[str, float]
    promised: float
    scatter: float
    growth: float
    skew: float
    frontier: float

    @classmethod
    def of(cls, fit: Regression, rival: Regression | None, backtests: pd.DataFrame) -> "Reliability":
        """`rival` is another fit to the same points that may well be the better one."""
        fitted, law = np.log(fit.sample.loss) + fit.errors, fit.law
        best = int(fitted.argmin())
        own, other = (each.scaled_up(best, _PROBE_REACH, _SPLITS) for each in (fit, rival or fit))
        middle = len(_SPLITS) // 2
        promised = max(float(fitted.min() - own[middle]), _LEAST_PROGRESS)
        bias, progress, points = (backtests[name].to_numpy(float) for name in ("bias", "progress", "fitted"))
        # A backtest on a small part of the points says less about a fit to all of them.
        weights = progress * (points / len(fitted)) ** 2
        forecast = weights @ progress + _LEAST_PROGRESS**2
        scatter, growth = _scatter(fit, fitted - fitted.min())
        is_bounded = isinstance(law, FamilyLaw) and law.chance_level is not None
        parts = {
            "always": 1.0,
            "backtests": float(abs(weights @ bias) / forecast),
            "failed_backtests": float(weights @ (abs(bias) * failed(backtests)) / forecast),
            "bounded_scatter": is_bounded * scatter / promised,
            "named": float(law.name != "default"),
            "rival": float(abs(own - other)[middle]) / promised,
        }
        skew = math.hypot(_SKEW * min(scatter / _EXACT, 1), _SPLITS[own.argmin()] - _SPLITS[other.argmin()])
        return cls(parts, promised, scatter, growth, skew, float(np.exp(fitted.min())))

    def perturbations(self, constants: IntervalConstants, count: int, random: np.random.Generator) -> Array:
        """Draw the perturbations for a surface with `count` draws."""
        gain = math.hypot(*(getattr(constants, name) * part for name, part in self.parts.items()))
        # A law that promises little may be further from its rival than any gain could take it.
        beyond_gain = max(constants.rival * self.parts["rival"] - _MOST_GAIN / 2, 0) * self.promised / 2
        spreads = [math.hypot(self.scatter, beyond_gain), gain, self.growth, self.skew]
        shape = (count, len(PERTURBATIONS))
        drawn = (spreads * mirrored_normals(*shape, random) * student_scales(shape, random)).clip(-2, 2).T
        # The factor on the progress is symmetric about 1, so that intervals are centred on the forecast.
        drawn[1] = np.log1p(drawn[1].clip(-_MOST_GAIN, _MOST_GAIN))
        return np.hstack([np.zeros((len(drawn), 1)), drawn])


def _scatter(fit: Regression, above: Array) -> tuple[float, float]:
    errors = np.abs(fit.errors)
    # Outliers are clipped, so that they widen the interval without deciding it.
    squares = np.minimum(errors, 4 * max(fit.noise, np.quantile(errors, 0.8))) ** 2 * fit.inflation
    best_runs = np.argsort(above, kind="stable")[: max(_BEST_RUNS, len(above) // 6)]
    scatter = float(fit.shrink_noise(np.sqrt(squares[best_runs].mean())))
    far = misfit_growth(above)
    return scatter, math.sqrt(
        max((squares - scatter**2).sum(), 0) / max(float(far @ far), _LEAST_PROGRESS**2)
    )
