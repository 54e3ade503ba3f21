"""Numerical helpers that know nothing of scaling laws.

The searches are written here because SciPy's solve one problem at a time, and importing them would double the
start-up time of a command.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from sl_tracker.limits import DEFAULT_LEVEL

Array = NDArray[np.floating[Any]]

# Two values whose logs are this close count as one, such as a budget before and after rounding to whole
# steps.
_CLOSE_IN_LOG = 0.03

_GOLDEN = (np.sqrt(5) - 1) / 2
# This many steps narrow thirty decades to the precision of a float, or of a flat minimum.
SEARCH_STEPS = 52


def minimize(
    function: Callable[[Array], Array], low: ArrayLike, high: ArrayLike, steps: int = SEARCH_STEPS
) -> Array:
    """Find the minimum of a unimodal function between positive bounds, for a whole array of problems.

    This is a golden-section search in the logarithm.
    """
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


def find_root(
    function: Callable[[Array], Array], low: ArrayLike, high: ArrayLike, steps: int = SEARCH_STEPS
) -> Array:
    """Find the zero of a monotone function between positive bounds, for a whole array of problems.

    The result is NaN where the function has one sign throughout.
    """
    left, right = np.log(low), np.log(high)
    left_sign = np.sign(function(np.exp(left)))
    crosses = left_sign * np.sign(function(np.exp(right))) <= 0
    for _ in range(steps):
        middle = (left + right) / 2
        same = np.sign(function(np.exp(middle))) == left_sign
        left, right = np.where(same, middle, left), np.where(same, right, middle)
    return np.where(crosses, np.exp((left + right) / 2), np.nan)


def group_close_values(values: np.ndarray, tolerance: float = _CLOSE_IN_LOG) -> np.ndarray:
    """Number the distinct values from the smallest up.

    A group holds the values whose log is within `tolerance` of its smallest.
    """
    distinct, position = np.unique(np.log(values), return_inverse=True)
    following = np.searchsorted(distinct, distinct + tolerance, side="right").tolist()
    firsts, index = [], 0
    while index < len(distinct):
        firsts.append(index)
        index = following[index]
    return np.searchsorted(np.array(firsts), position, side="right") - 1


def number_groups(*columns: np.ndarray) -> np.ndarray:
    """Number the distinct combinations of the columns' values from zero, in order of appearance."""
    group = np.zeros(len(columns[0]), dtype=np.int64)
    for column in columns:
        group = pd.factorize(group * (len(group) + 1) + pd.factorize(column)[0] + 1)[0]
    return group


def evenly_spaced(length: int, most: int) -> np.ndarray:
    """Choose at most `most` of `length` positions, evenly spaced from the first to the last."""
    return np.unique(np.linspace(0, length - 1, most if length else 0).astype(int))


def interval(draws: Array, level: float = DEFAULT_LEVEL) -> tuple[Array, Array, Array]:
    """Give the best fit, which is row 0, and the middle `level` of the other rows (NaN if there are none)."""
    best = draws[0]
    if len(draws) == 1:
        return best, best * np.nan, best * np.nan
    # Quantiles cannot be interpolated, because a draw that never reaches a goal gives infinity.
    ordered = np.sort(draws[1:], axis=0)
    outside = max(int(round((1 - level) / 2 * len(draws), 6)) - 1, 0)
    return best, np.minimum(ordered[outside], best), np.maximum(ordered[-1 - outside], best)


def interval_columns(name: str, draws: Array, level: float = DEFAULT_LEVEL) -> dict[str, Array]:
    """Give `interval` as the columns NAME, NAME_low and NAME_high.

    For the loss they are loss, low and high.
    """
    prefix = "" if name == "loss" else f"{name}_"
    return dict(zip((name, f"{prefix}low", f"{prefix}high"), interval(draws, level), strict=True))


class LeastSquares:
    """A weighted linear regression of `values` on a constant and the columns of `x`.

    `x` is shaped (points, columns). Further leading axes hold separate regressions of the same values.
    """

    def __init__(self, x: Array, values: Array, weights: Array | float = 1.0) -> None:
        design, root = _with_constant(x), np.sqrt(weights) * np.ones(len(values))
        self._inverse = np.linalg.pinv(design * root[:, None])
        self.coefficients = self._inverse @ (values * root)
        residuals = (design @ self.coefficients[..., None])[..., 0] - values
        self.sum_of_squares = ((residuals * root) ** 2).sum(axis=-1)
        self.freedom = len(values) - design.shape[-1]

    def predict(self, x: Array) -> Array:
        return np.asarray((_with_constant(x) * self.coefficients).sum(axis=-1))

    def prediction_error(self, x: Array) -> Array:
        """The standard error with which a new point at `x`, of weight 1, is predicted."""
        leverage = ((_with_constant(x)[..., None, :] @ self._inverse) ** 2).sum(axis=(-2, -1))
        return np.asarray(np.sqrt(self.sum_of_squares / self.freedom * (1 + leverage)))

    def slope_error(self) -> Array:
        """The standard error of the first column's coefficient."""
        return np.asarray(
            np.sqrt(self.sum_of_squares / self.freedom * (self._inverse[..., 1, :] ** 2).sum(-1))
        )


def _with_constant(x: Array) -> Array:
    return np.concatenate([np.ones((*x.shape[:-1], 1)), x], axis=-1)


def t_multiplier(freedom: int, level: float = DEFAULT_LEVEL) -> float:
    """How many standard errors a two-sided Student's t interval extends on either side."""
    from scipy.special import stdtrit  # A saved law answers without SciPy, which is slow to import.

    return float(stdtrit(freedom, (1 + level) / 2))
