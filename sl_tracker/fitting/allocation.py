"""Three estimates of the exponent a in N* ∝ C^a: from the surface, the envelope and IsoFLOP parabolas."""

import numpy as np
import pandas as pd

from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.surface import Surface
from sl_tracker.numerics import Array, LeastSquares, group_close_values, interval, t_multiplier

_COLUMNS = ("method", "exponent", "low", "high", "budgets")
_MIN_BUDGETS = 3
_MIN_SPAN = 4
# Runs whose compute agrees within this, in log, share an IsoFLOP budget.
_SAME_BUDGET = 0.1
# A parabola fits a valley only near its floor, so it is fitted to this many sizes on either side.
_NEIGHBOURS = 2


def allocation_exponents(sample: Sample, surface: Surface) -> pd.DataFrame:
    """Give a row for each method that the points allow."""
    if not surface.law.has_optimum or not len(sample):
        return pd.DataFrame(columns=list(_COLUMNS))
    ends = np.array([min(sample.flops.min(), sample.flops.max() / _MIN_SPAN), sample.flops.max()])
    sizes = np.log(surface.best_params(ends))
    exponent = interval(np.diff(sizes, axis=1) / np.diff(np.log(ends)))
    rows = [("surface", *(float(value[0]) for value in exponent), 0)]
    for method, minima in (("envelope", _envelope(sample)), ("isoflop", _parabolas(sample))):
        if len(minima) >= _MIN_BUDGETS and np.ptp(minima[:, 0]) >= np.log(_MIN_SPAN):
            line = LeastSquares(minima[:, :1], minima[:, 1])
            slope = float(line.coefficients[1])
            margin = t_multiplier(line.freedom) * float(line.slope_error())
            rows.append((method, slope, slope - margin, slope + margin, len(minima)))
    return pd.DataFrame(rows, columns=list(_COLUMNS))


def _parabolas(sample: Sample) -> Array:
    """Find (log C, log N*) for each budget whose runs bracket a minimum."""
    budget, minima = group_close_values(sample.flops, _SAME_BUDGET), []
    for level in np.flatnonzero(np.bincount(budget) >= 3):
        runs = sample.where(budget == level)
        counts = np.bincount(runs.size)
        size, loss = (np.bincount(runs.size, np.log(values)) / counts for values in (runs.params, runs.loss))
        best = int(loss.argmin())
        if 0 < best < len(size) - 1:
            near = slice(max(best - _NEIGHBOURS, 0), best + _NEIGHBOURS + 1)
            curvature, slope, _ = np.polyfit(size[near] - size[best], loss[near], 2)
            at = size[best] - slope / (2 * curvature) if curvature > 0 else np.nan
            if size[best - 1] < at < size[best + 1]:
                minima.append((np.log(runs.flops).mean(), at))
    return np.array(minima)


def _envelope(sample: Sample) -> Array:
    """Find (log C, log N) for each size that is the best over some budgets, with a rival on either side."""
    flops, loss = np.log(sample.flops), np.log(sample.loss)
    grid = np.linspace(flops.min(), flops.max(), 400)
    curves, sizes = [], []
    for level in np.flatnonzero(np.bincount(sample.size) >= 2):
        rows = sample.size == level
        at, position = np.unique(flops[rows], return_inverse=True)
        mean = np.bincount(position, loss[rows]) / np.bincount(position)
        curves.append(np.interp(grid, at, mean, left=np.inf, right=np.inf))
        sizes.append(np.log(sample.params[rows]).mean())
    if not curves:
        return np.empty((0, 2))
    best, present = np.argmin(curves, axis=0), np.isfinite(curves)
    index = np.arange(len(curves))[:, None]
    bracketed = (present & (index < best)).any(axis=0) & (present & (index > best)).any(axis=0)
    return np.array(
        [(grid[bracketed & (best == won)].mean(), sizes[won]) for won in np.unique(best[bracketed])]
    )
