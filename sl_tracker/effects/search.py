"""Searches for the best settings and the best mixture, for every draw at once.

An objective maps values shaped (rows, candidates, inputs) to what is minimised, shaped (rows, candidates).
"""

from collections.abc import Callable, Sequence

import numpy as np

from sl_tracker.effects.axes import Axis
from sl_tracker.numerics import Array

Objective = Callable[[Array], Array]

_GRID, _ZOOMS, _SWEEPS = 17, 3, 6
_MIXTURE_STEPS = 80
# Each step tries these multiples of the last step's length.
_STRIDES = np.array([0.0, 0.25, 1.0, 3.0])


def best_settings(objective: Objective, start: Array, axes: Sequence[Axis], low: Array, high: Array) -> Array:
    """Minimise over one setting at a time, on ever finer grids, between the values `low` and `high`.

    All three arrays are shaped (rows, inputs), and the settings come first.
    """
    best = np.clip(start, low, high)
    free = [at for at in range(len(axes)) if (high[:, at] > low[:, at]).any()]
    rows = np.arange(len(best))
    for at in free * (_SWEEPS if len(free) > 1 else 1):
        axis, candidates = axes[at], np.repeat(best[:, None], _GRID, axis=1)
        left, right = axis.position(low[:, at]), axis.position(high[:, at])
        for _ in range(_ZOOMS):
            grid = np.linspace(left, right, _GRID).T
            values = axis.value(grid).round() if axis.is_whole else axis.value(grid)
            candidates[..., at] = np.clip(values, low[:, [at]], high[:, [at]])
            winner = objective(candidates).argmin(axis=1)
            left, right = grid[rows, np.maximum(winner - 1, 0)], grid[rows, np.minimum(winner + 1, _GRID - 1)]
        best = candidates[rows, winner]
    return np.asarray(best)


def best_mixture(objective: Objective, start: Array, low: Array, high: Array, total: float) -> Array:
    """Minimise over weights that sum to `total`, from `start`, which is shaped (rows, domains).

    This is exponentiated gradient descent, whose steps suit weights that matter in proportion to their size.
    """
    best, rows = within_bounds(start + 1e-4, low, high, total), np.arange(len(start))
    length, nudges = np.ones(len(start)), np.vstack([np.zeros(start.shape[1]), np.eye(start.shape[1])])
    for _ in range(_MIXTURE_STEPS):
        step = 1e-4 * best + 1e-9
        values = objective(best[:, None] + nudges * step[:, None])
        slopes = (values[:, 1:] - values[:, :1]) / step
        is_free = (best > low + 1e-9) & (best < high - 1e-9)
        shares = best * is_free + 1e-12
        slopes -= np.average(slopes, axis=1, weights=shares)[:, None]
        slopes /= np.sqrt(np.average(slopes**2, axis=1, weights=best + 1e-12))[:, None] + 1e-12
        moves = np.clip(slopes[:, None] * (length[:, None] * _STRIDES)[..., None], -3, 3)
        candidates = within_bounds(np.maximum(best, 1e-9)[:, None] * np.exp(-moves), low, high, total)
        winner = objective(candidates).argmin(axis=1)
        best, length = candidates[rows, winner], length * np.maximum(_STRIDES[winner], 0.1)
        if (length < 1e-4).all():
            break
    return np.asarray(best)


def within_bounds(weights: Array, low: Array, high: Array, total: float) -> Array:
    """Scale positive weights alike until, clipped to their bounds, they sum to `total`."""
    # The sum is piecewise linear in the factor, with a corner wherever a weight meets a bound.
    corners = np.sort(np.concatenate([low / weights, high / weights], axis=-1), axis=-1)
    first, last = (
        np.zeros((*weights.shape[:-1], 1), int),
        np.full((*weights.shape[:-1], 1), corners.shape[-1] - 1),
    )

    def at(corner: np.ndarray) -> Array:
        return np.asarray(np.clip(weights * np.take_along_axis(corners, corner, axis=-1), low, high))

    while (last - first > 1).any():
        middle = (first + last) // 2
        is_short = at(middle).sum(axis=-1, keepdims=True) < total
        first, last = (
            np.where(is_short, middle, first),
            np.where(is_short, last, np.maximum(middle, first + 1)),
        )
    below, above = at(first), at(last)
    missing, room = (each.sum(axis=-1, keepdims=True) for each in (below, above - below))
    return np.asarray(below + (above - below) * np.clip((total - missing) / np.maximum(room, 1e-300), 0, 1))
