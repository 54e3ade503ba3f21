"""Levenberg-Marquardt on a Huber objective, for a whole batch of small problems at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sl_tracker.numerics import Array

# Maps parameters (batch, p) to residuals (batch, n) and their Jacobian (batch, p, n).
Residuals = Callable[[Array], tuple[Array, Array]]
# Maps parameters (batch, p) and their rows in the batch to a penalty, its gradient and its Hessian.
Penalty = Callable[[Array, np.ndarray], tuple[Array, Array, Array]]
# Residuals are computed in blocks of this many, so that a block's arrays stay in the processor's cache.
_BLOCK = 8192
_FIRST_DAMPING, _DAMPED_SHARE = 1e-7, 0.05


class Objective(Protocol):
    """What `solve` minimises, between bounds."""

    @property
    def low(self) -> Array: ...

    @property
    def high(self) -> Array: ...

    def quadratic(self, theta: Array, weights: Array, rows: np.ndarray) -> tuple[Array, Array, Array]:
        """Compute its value, gradient and Gauss-Newton Hessian for those `rows` of the batch."""


@dataclass(frozen=True)
class Problem:
    """A bounded minimisation of sum(weights * huber(residuals)) + penalty.

    An infinite `delta` makes it least squares.
    """

    residuals: Residuals
    low: Array
    high: Array
    delta: float = np.inf
    penalty: Penalty | None = None
    # This is shaped like the weights and added to the residuals, so that each row can have data of its own.
    jitter: Array | None = None

    def quadratic(self, theta: Array, weights: Array, rows: np.ndarray) -> tuple[Array, Array, Array]:
        """Compute the objective, its gradient and its Gauss-Newton Hessian, in the precision of `weights`."""
        residual, jacobian = self.residuals(theta.astype(weights.dtype))
        weight = weights[rows]
        if self.jitter is not None:
            residual = residual + self.jitter[rows]
        distance = np.abs(residual)
        inner = np.minimum(distance, self.delta)
        value = np.einsum("sn,sn->s", weight * inner, distance - inner / 2)
        curvature = weight
        if self.delta < np.inf:
            discount = self.delta / np.maximum(distance, self.delta)
            weight = weight * discount
            # Beyond delta the Huber loss is straight. Plain reweighting would treat it as curved and
            # converge slowly, so some of that curvature is taken away.
            curvature = weight * (0.55 + 0.45 * discount)
        gradient = (jacobian @ (weight * residual)[:, :, None])[:, :, 0]
        hessian = (jacobian * curvature[:, None, :]) @ jacobian.transpose(0, 2, 1)
        if self.penalty is None:
            return value, gradient, hessian
        more_value, more_gradient, more_hessian = self.penalty(theta, rows)
        return value + more_value, gradient + more_gradient, hessian + more_hessian


def solve(
    problem: Objective,
    start: Array,
    weights: Array,
    *,
    steps: int = 200,
    tolerance: float = 1e-9,
    is_rough: bool = False,
) -> tuple[Array, Array]:
    """Find the minimiser and the minimum for each row of `start` (batch, p) and `weights` (batch, n).

    A rough solution takes its last, short step on trust, and does not wait for the slowest row in 300.
    """
    theta = np.clip(start, problem.low, problem.high).astype(float)
    active = np.arange(len(theta))
    damping = np.full(len(theta), _FIRST_DAMPING)
    # A trial step may overflow; its objective is then not lower, and the step is refused.
    with np.errstate(all="ignore"):
        value, gradient, hessian = _quadratic(problem, theta, weights, active)
        active = active[np.isfinite(value) & np.isfinite(hessian).all(axis=(1, 2))]
        for _ in range(steps):
            step = _step(problem, theta[active], gradient[active], hessian[active], damping[active])
            # A step that promises next to nothing is not worth evaluating. One that damping has shortened,
            # as in a curved valley, understates what is left.
            least = tolerance * np.where(damping[active] > _FIRST_DAMPING, _DAMPED_SHARE, 1)
            promising = -(step * gradient[active]).sum(axis=1) > least * value[active]
            trial = np.clip(theta[active] + step, problem.low, problem.high)
            if is_rough:
                theta[active[~promising]] = trial[~promising]
            active, trial = active[promising], trial[promising]
            if active.size <= is_rough * len(theta) // 300:
                break
            new_value, new_gradient, new_hessian = _quadratic(problem, trial, weights, active)
            better = (new_value < value[active]) & np.isfinite(new_hessian).all(axis=(1, 2))
            moved = active[better]
            theta[moved], value[moved] = trial[better], new_value[better]
            gradient[moved], hessian[moved] = new_gradient[better], new_hessian[better]
            damping[active] = np.maximum(damping[active] * np.where(better, 0.15, 20.0), 1e-12)
            active = active[damping[active] < 1e6]
    return theta, np.where(np.isfinite(value), value, np.inf)


def _quadratic(problem: Objective, theta: Array, weights: Array, rows: np.ndarray) -> list[Array]:
    stride = max(1, _BLOCK // weights.shape[1])
    blocks = [
        problem.quadratic(theta[first : first + stride], weights, rows[first : first + stride])
        for first in range(0, len(theta), stride)
    ]
    return [np.concatenate(parts, dtype=float) for parts in zip(*blocks, strict=True)]


def _step(problem: Objective, theta: Array, gradient: Array, hessian: Array, damping: Array) -> Array:
    # A parameter that presses on its bound is held there, so that the others move as if it were fixed.
    free = ~(((theta <= problem.low) & (gradient > 0)) | ((theta >= problem.high) & (gradient < 0)))
    matrix = hessian * (free[:, :, None] & free[:, None, :])
    diagonal = np.einsum("sii->si", hessian)
    scale = diagonal + 1e-6 * diagonal.max(axis=1, keepdims=True) + 1e-100
    np.einsum("sii->si", matrix)[...] += scale * (damping[:, None] + ~free)
    return -np.linalg.solve(matrix, (gradient * free)[:, :, None])[:, :, 0]
