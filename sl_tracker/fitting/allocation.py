"""Three estimates of the exponent a in N* ∝ C^a: from the surface, the envelope and IsoFLOP parabolas."""

import numpy as np
import pandas as pd

from sl_tracker.fitting.optimum import best_params, has_optimum
from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.surface import Surface
from sl_tracker.laws.forms import Array
from sl_tracker.points.levels import levels

COLUMNS = ("method", "exponent", "low", "high", "budgets")
_MIN_BUDGETS = 3
_MIN_SPAN = 4
# Runs whose compute agrees within this, in log, share an IsoFLOP budget.
_SAME_BUDGET = 0.1
# A parabola suits a valley near its floor only.
_NEIGHBOURS = 2


def allocations(sample: Sample, surface: Surface) -> pd.DataFrame:
    """One row for each method that the points allow."""
    if not has_optimum(surface.law) or not len(sample):
        return pd.DataFrame(columns=list(COLUMNS))
    ends = sample.flops.max() * np.array([0.1, 10])
    sizes = np.log(best_params(surface, ends))
    exponent = surface.interval(np.diff(sizes, axis=1) / np.diff(np.log(ends)))
    rows = [("surface", *(float(value[0]) for value in exponent), 0)]
    for method, minima in (("envelope", _envelope(sample)), ("isoflop", _parabolas(sample))):
        if len(minima) >= _MIN_BUDGETS and np.ptp(minima[:, 0]) >= np.log(_MIN_SPAN):
            rows.append((method, *_slope(*minima.T), len(minima)))
    return pd.DataFrame(rows, columns=list(COLUMNS))


def _parabolas(sample: Sample) -> Array:
    """(log C, log N*) for each budget whose runs bracket a minimum."""
    budget, minima = levels(sample.flops, _SAME_BUDGET), []
    for level in np.flatnonzero(np.bincount(budget) >= 3):
        runs = sample.where(budget == level)
        counts = np.bincount(runs.size)
        size, loss = (np.bincount(runs.size, np.log(values)) / counts for values in (runs.params, runs.loss))
        best = int(loss.argmin())
        if 0 < best < len(size) - 1:
            near = slice(max(best - _NEIGHBOURS, 0), best + _NEIGHBOURS + 1)
            curvature, slope, _ = np.polyfit(size[near] - size[best], loss[near], 2)
            if (
                curvature > 0
                and size[best - 1] < (at := size[best] - slope / (2 * curvature)) < size[best + 1]
            ):
                minima.append((np.log(runs.flops).mean(), at))
    return np.array(minima)


def _envelope(sample: Sample) -> Array:
    """(log C, log N) for each size that is the best over some budgets, with a rival on either side."""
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


def _slope(x: Array, y: Array) -> tuple[float, float, float]:
    from scipy.special import stdtrit

    slope, intercept = np.polyfit(x, y, 1)
    freedom = len(x) - 2
    error = np.sqrt(((y - slope * x - intercept) ** 2).sum() / freedom / ((x - x.mean()) ** 2).sum())
    margin = stdtrit(freedom, 0.975) * error
    return float(slope), float(slope - margin), float(slope + margin)
