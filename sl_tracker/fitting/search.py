"""One-dimensional searches over positive values, many at once. SciPy's would double start-up time."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from sl_tracker.laws.forms import Array

_GOLDEN = (np.sqrt(5) - 1) / 2
# Enough to narrow thirty decades to the precision of a float, or of a flat minimum.
_STEPS = 52


def minimize(
    function: Callable[[Array], Array], low: ArrayLike, high: ArrayLike, steps: int = _STEPS
) -> Array:
    """Where `function`, which has one valley, is least between `low` and `high`; elementwise."""
    near, far = np.log(low), np.log(high)
    best = near + _GOLDEN * (far - near)
    least = function(np.exp(best))
    for _ in range(steps):
        # `best` lies nearer to `far`, so the trial goes in the larger part, towards `near`.
        trial = far + _GOLDEN * (near - far)
        value = function(np.exp(trial))
        better = value < least
        near, far = np.where(better, near, far), np.where(better, best, trial)
        best, least = np.where(better, trial, best), np.where(better, value, least)
    return np.asarray(np.exp(best))


def solve(function: Callable[[Array], Array], low: ArrayLike, high: ArrayLike, steps: int = _STEPS) -> Array:
    """Where monotone `function` is zero between `low` and `high`; NaN where it has one sign throughout."""
    left, right = np.log(low), np.log(high)
    left_sign = np.sign(function(np.exp(left)))
    crosses = left_sign * np.sign(function(np.exp(right))) <= 0
    for _ in range(steps):
        middle = (left + right) / 2
        same = np.sign(function(np.exp(middle))) == left_sign
        left, right = np.where(same, middle, left), np.where(same, right, middle)
    return np.where(crosses, np.exp((left + right) / 2), np.nan)
