"""Robust nonlinear regression whose priors and noise are chosen by the marginal likelihood.

Parameters come in groups that share a prior spread. Each step improves the parameters by Gauss-Newton, and
then sets each group's spread by MacKay's rule, so that a group for which the runs show no need shrinks away.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sl_tracker.numerics import Array

# The noise is Student's t with this many degrees of freedom, so that a run that went wrong counts for little.
NOISE_FREEDOM = 4
# With no runs to spare, the noise in log loss is taken to be this.
_USUAL_NOISE = 0.003
# A group's first spread counts as this many observed parameters, so it stands where the runs are silent.
_SPREAD_COUNT = 0.25
# The noise may have doubled by the time a run is this far above the best, in units of the noise itself.
_DOUBLING = np.array([np.inf, 100, 30, 10, 5, 2.5])
# A group that starts too narrow stays so, while others make up for it. So each starts this many times wider.
_WIDE_START = 30
# Until about this many repeats show otherwise, half their error is taken to be shared.
_REPEAT_COUNT = 5
_STEPS, _SETTLED, _MOST_DAMPING = 100, 0.002, 1e9


class Group(NamedTuple):
    """`size` parameters with one normal prior. The spread is learned, unless it `is_fixed`."""

    size: int
    spread: float
    centre: float = 0.0
    is_fixed: bool = False
    is_linear: bool = True


class Fitted(NamedTuple):
    """What a model gives for its parameters."""

    values: Array
    # This is shaped (runs, parameters).
    jacobian: Array
    # How far each run's inputs put its log loss above that of the best inputs.
    excess: Array


@dataclass(frozen=True)
class Noise:
    """The scale of a run's own noise. It may grow with the excess, since badly set runs are less regular."""

    least: float
    growth: float

    def __call__(self, excess: Array) -> Array:
        return np.asarray(np.hypot(self.least, self.growth * np.maximum(excess, 0)))


@dataclass(frozen=True)
class Posterior:
    """A normal approximation around the best parameters.

    Attributes:
        spreads, prior: The prior spread that each group ended with, and that of each parameter.
        weights: How much each run counted, as a precision.
    """

    best: Array
    spreads: Array
    prior: Array
    noise: Noise
    weights: Array

    def covariance(self, jacobian: Array) -> Array:
        inverse = np.linalg.inv(_information(jacobian * self.prior, self.weights))
        return np.asarray(inverse * np.outer(self.prior, self.prior))


def _information(design: Array, weights: Array) -> Array:
    return np.asarray((design.T * weights) @ design + np.eye(design.shape[1]))


def regress(
    model: Callable[[Array], Fitted],
    observed: Array,
    groups: Sequence[Group],
    start: Array,
    repeat: np.ndarray,
) -> Posterior:
    """Fit `model` to the observed log losses, from the parameters `start`.

    Runs with the same number in `repeat` differ only in their seed.
    """
    sizes, first_spreads, centres, is_fixed, is_linear = map(np.array, zip(*groups, strict=True))
    member = np.repeat(np.arange(len(groups)), sizes)
    centre, spreads = centres[member], first_spreads * np.where(is_fixed | ~is_linear, 1, _WIDE_START)
    best, fitted = start, model(start)
    noise = Noise(max(0.3 * float(np.std(observed - fitted.values)), _USUAL_NOISE), 0.0)
    weights, damping = _shares(repeat, observed - fitted.values) / noise.least**2, 0.0
    for step in range(_STEPS):
        prior = spreads[member]
        # The parameters are measured in prior spreads, which keeps the matrix well conditioned.
        design = fitted.jacobian * prior
        information = _information(design, weights)
        inverse = np.linalg.inv(information)
        gradient = design.T @ (weights * (observed - fitted.values)) - (best - centre) / prior
        before = weights @ (observed - fitted.values) ** 2 + (((best - centre) / prior) ** 2).sum()
        gain, damping = 0.0, damping / 10
        while damping < _MOST_DAMPING:
            # Only the nonlinear parameters are held back, so that the others always take their best values.
            held_back = np.diag(damping * ~is_linear[member])
            trial = best + prior * np.linalg.solve(information + held_back, gradient)
            with np.errstate(all="ignore"):
                tried = model(trial)
                after = weights @ (observed - tried.values) ** 2 + (((trial - centre) / prior) ** 2).sum()
            if after < before:
                best, fitted, gain = trial, tried, float(before - after)
                break
            damping = 10 * damping + 1

        determined = np.bincount(member, 1 - np.diag(inverse), len(groups))
        squares = np.bincount(member, (best - centre) ** 2, len(groups))
        # The pull of the first spread is on the log scale, so a group can shrink by orders of magnitude.
        measured = np.log(squares / np.maximum(determined, 1e-9) + 1e-14) / 2
        share = np.where(is_fixed, 0, determined / (determined + _SPREAD_COUNT))
        spreads = np.exp(share * measured + (1 - share) * np.log(first_spreads))

        errors, earlier = observed - fitted.values, noise.least
        noise = _measure_noise(errors, fitted.excess, noise, len(observed) - determined.sum())
        scale = noise(fitted.excess)
        weights = (NOISE_FREEDOM + 1) / (NOISE_FREEDOM * scale**2 + errors**2)
        weights *= _shares(repeat, np.clip(errors / scale, -3, 3))
        if step > 5 and gain < _SETTLED * len(groups) and abs(np.log(noise.least / earlier)) < _SETTLED:
            break
    return Posterior(best, spreads, prior, noise, weights)


def _shares(repeat: np.ndarray, errors: Array) -> Array:
    """Count repeats of one run for less, as far as their errors are misfit that they share."""
    counts = np.bincount(repeat)[repeat]
    spare = len(repeat) - repeat.max() - 1
    within = ((errors - np.bincount(repeat, errors)[repeat] / counts) ** 2).sum() / max(spare, 1)
    measured = 1 - within * (counts > 1).sum() / max((errors[counts > 1] ** 2).sum(), 1e-30)
    shared = (spare * max(measured, 0) + _REPEAT_COUNT / 2) / (spare + _REPEAT_COUNT)
    return np.asarray(1 / (1 + shared * (counts - 1)))


def _measure_noise(errors: Array, excess: Array, last: Noise, spare: float) -> Noise:
    """Take the likeliest of several rates of growth, each with the scale that suits it."""
    spare = max(spare, 0.01)
    squares = errors**2 * len(errors) / spare
    growth = 1 / _DOUBLING[:, None]
    shapes = 1 + (growth * np.maximum(excess, 0) / last.least) ** 2
    variance = np.full_like(growth, last.least**2)
    for _ in range(3):
        trust = (NOISE_FREEDOM + 1) / (NOISE_FREEDOM + squares / (variance * shapes))
        variance = (trust * squares / shapes).mean(axis=1, keepdims=True) + 1e-12
    # Growth is one more parameter, so it has to earn its place.
    misfit = _misfit(np.sqrt(squares), np.sqrt(variance * shapes)) + 2 * (growth[:, 0] > 0)
    choice = int(misfit.argmin())
    least = float(np.sqrt((spare * variance[choice, 0] + _USUAL_NOISE**2) / (spare + 1)))
    return Noise(least, float(growth[choice, 0] * np.sqrt(variance[choice, 0]) / last.least))


def _misfit(errors: Array, scale: Array) -> Array:
    """Give minus the log likelihood of the errors, summed over the last axis."""
    tails = (NOISE_FREEDOM + 1) / 2 * np.log1p((errors / scale) ** 2 / NOISE_FREEDOM)
    return np.asarray((np.log(scale) + tails).sum(axis=-1))
