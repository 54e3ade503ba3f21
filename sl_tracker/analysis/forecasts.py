"""The runs that an analysis forecasts: its target, one for each budget, and a grid beyond the data."""

import math

import numpy as np
import pandas as pd

from sl_tracker.fitting.optimum import has_optimum
from sl_tracker.fitting.result import Fit
from sl_tracker.laws.forms import Array
from sl_tracker.limits import MAX_SIZE

DEFAULT_REACH = 10
# How far past the target the table of budgets goes.
_HORIZON = 100
_EXTRAPOLATIONS = np.array([1, 3, 10, 30, 100])
# A law in one variable has no optimum, so its largest run is scaled along that variable instead.
_GROWTH_OF_SIZE = {"N": 1.0, "D": 0.0, "C": 0.5}


def default_target(fit: Fit) -> float:
    """A round budget near ten times the largest run."""
    return float(f"{DEFAULT_REACH * fit.sample.flops.max():.0e}")


def by_budget(fit: Fit, flops: Array) -> pd.DataFrame:
    """The run to train at each budget, with its forecast."""
    if has_optimum(fit.surface.law):
        return fit.ridge(flops)
    (variable,), sample = fit.surface.law.variables, fit.sample
    largest = sample.variables[variable].argmax()
    params = sample.params[largest] * (flops / sample.flops[largest]) ** _GROWTH_OF_SIZE[variable]
    return fit.predict(params, sample.tokens[largest] if variable == "N" else flops / fit.cost(params))


def round_budgets(fit: Fit, target: float) -> Array:
    """1, 2, 5, 10… from the smallest run to well past the target, and the target itself."""
    low = min(fit.sample.flops.min(), target) / 2.5
    high = min(max(fit.sample.flops.max(), target) * _HORIZON, MAX_SIZE)
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    budgets = np.array([float(f"{factor}e{exponent}") for exponent in exponents for factor in (1, 2, 5)])
    return np.union1d(budgets[(budgets >= low) & (budgets <= high)], [target])


def extrapolations(fit: Fit) -> pd.DataFrame:
    """The largest size and the longest budget, each up to a hundred times over."""
    flat = {"N": ("tokens",), "D": ("params",)}.get("".join(fit.surface.law.variables), ())
    params, tokens = (
        getattr(fit.sample, name).max() * (_EXTRAPOLATIONS[:1] if name in flat else _EXTRAPOLATIONS)
        for name in ("params", "tokens")
    )
    return fit.predict(np.repeat(params, len(tokens)), np.tile(tokens, len(params)))
