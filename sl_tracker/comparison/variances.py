"""A Gaussian process that is a sum of sources of variation, whose sizes are learnt from the observations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

from sl_tracker.numerics import Array

# No observation is taken to be more exact than this, which also keeps the covariance invertible.
_LEAST_NOISE = 1e-4
# An observation that is further than this many standard deviations from what the others imply is an outlier.
# Its variance is raised until it is no further.
_OUTLIER = 3.0
# The search for the mode takes at most this many steps. It ends at one this short, in the priors' spreads.
_MOST_STEPS, _TOLERANCE = 30, 0.05
# Each move of the chain replaces this share of the spread, and one state in _THINNING is kept.
_MOVE, _THINNING = 0.45, 8


@dataclass(frozen=True)
class Source:
    """One source of variation.

    Attributes:
        kernel: Its covariance between the observations, when its size is 1.
        log_size: The log of its size at each observation, as the factor on each named unknown in a sum.
    """

    kernel: Array
    log_size: Mapping[str, Array | float]


class Variances:
    """The sizes of the sources that make `observed`, with a normal prior (centre, spread) on each unknown.

    Only the observations that `may_be_outlier` marks can be taken for outliers.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        priors: Mapping[str, tuple[float, float]],
        observed: Array,
        may_be_outlier: np.ndarray,
    ) -> None:
        self._observed, self._may_be_outlier, ones = observed, may_be_outlier, np.ones(len(observed))
        self._centres, self._spreads = np.array(list(priors.values())).T
        self._kernels = np.array([source.kernel for source in sources])
        # This is shaped (sources, observations, unknowns).
        self._design = np.array(
            [np.column_stack([source.log_size.get(name, 0) * ones for name in priors]) for source in sources]
        )
        self._own_variance: Array = _LEAST_NOISE**2 * ones
        self._mode, self._precision = self._find_mode()

    def sizes(self, unknowns: Array) -> Array:
        """Give the size of each source at each observation."""
        return np.asarray(np.exp(self._design @ unknowns))

    def covariance(self, unknowns: Array, skip: int = 0) -> Array:
        """Give the covariance of the observations that is due to all the sources but the first `skip`."""
        sizes = self.sizes(unknowns)[skip:]
        total = np.einsum("si,sj,sij->ij", sizes, sizes, self._kernels[skip:])
        return np.asarray(total + np.diag(self._own_variance))

    def draws(self, count: int, random: np.random.Generator) -> Array:
        """Draw the unknowns from their posterior.

        The normal approximation at the mode would not do: it allows a source that the observations rule out
        to be large. So it only proposes the moves of a Markov chain (preconditioned Crank-Nicolson).
        """
        root = np.linalg.cholesky(np.linalg.inv(self._precision))
        state, value, kept = 0 * self._mode, self._log_posterior(self._mode), []
        for step in range((count + 2) * _THINNING):
            trial = np.sqrt(1 - _MOVE**2) * state + _MOVE * random.standard_normal(len(state))
            trial_value = self._log_posterior(self._mode + root @ trial) + trial @ trial / 2
            if random.standard_exponential() > value - trial_value:
                state, value = trial, trial_value
            if step % _THINNING == 0:
                kept.append(self._mode + root @ state)
        return np.array(kept[-count:])

    def _log_posterior(self, unknowns: Array) -> float:
        try:
            root = np.linalg.cholesky(self.covariance(unknowns))
        except np.linalg.LinAlgError:
            # Only sizes that are many orders of magnitude too large lose the least noise to rounding.
            return -np.inf
        misses = solve_triangular(root, self._observed, lower=True, check_finite=False)
        distance = (unknowns - self._centres) / self._spreads
        return float(-(misses @ misses + distance @ distance) / 2 - np.log(root.diagonal()).sum())

    def _find_mode(self) -> tuple[Array, Array]:
        """Find the most likely unknowns by Fisher scoring, and the precision of the posterior there."""
        mode, stride, last = self._centres, 1.0, 0 * self._centres
        for _ in range(_MOST_STEPS):
            gradient, information = self._score(mode)
            precision = information + np.diag(self._spreads**-2)
            step = np.linalg.solve(precision, gradient - (mode - self._centres) / self._spreads**2)
            # A step that turns back has overshot, so the following ones are shorter.
            stride *= 0.6 if step @ last < 0 else 1
            last = stride * step / max(np.abs(step / self._spreads).max(), 1)
            mode = mode + last
            if np.abs(last / self._spreads).max() < _TOLERANCE:
                break
        return mode, precision

    def _score(self, unknowns: Array) -> tuple[Array, Array]:
        """Give the gradient of the log likelihood, and its average information. Outliers are marked anew."""
        inverse = np.linalg.inv(self.covariance(unknowns))
        weights, precision = inverse @ self._observed, inverse.diagonal()
        # Leaving each observation out in turn gives its miss, and the variance that the sources allow it.
        misses, allowed = weights / precision, 1 / precision - self._own_variance
        excess = (misses / _OUTLIER) ** 2 - allowed
        self._own_variance = np.maximum(excess * self._may_be_outlier, _LEAST_NOISE**2)
        surprise = np.outer(weights, weights) - inverse
        gradient, moves = np.zeros(len(unknowns)), np.zeros(self._design.shape[1:])
        for size, kernel, design in zip(self.sizes(unknowns), self._kernels, self._design, strict=True):
            part = np.outer(size, size) * kernel
            gradient += (surprise * part).sum(axis=1) @ design
            moves += design * (part @ weights)[:, None] + part @ (design * weights[:, None])
        return gradient, moves.T @ inverse @ moves / 2
