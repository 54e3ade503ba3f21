"""A Gaussian process that is a sum of sources of variation, whose sizes are learnt from the observations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sl_tracker.numerics import Array

# No observation is taken to be more exact than this, which also keeps the covariance invertible.
_LEAST_NOISE = 1e-4
# An observation that is further than this many standard deviations from what the others imply is an outlier.
# Its variance is raised until it is no further.
_OUTLIER = 3.0
_MOST_STEPS, _LONGEST_STEP, _TOLERANCE = 30, 1.0, 0.05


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

    The posterior of the unknowns is approximated by a normal distribution at its mode.
    """

    def __init__(
        self, sources: Sequence[Source], priors: Mapping[str, tuple[float, float]], observed: Array
    ) -> None:
        self._kernels, ones = [source.kernel for source in sources], np.ones(len(observed))
        # This is shaped (sources, observations, unknowns).
        self._design = np.array(
            [np.column_stack([source.log_size.get(name, 0) * ones for name in priors]) for source in sources]
        )
        self._own_variance: Array = _LEAST_NOISE**2 * ones
        centres, spreads = np.array(list(priors.values())).T
        self._mode, stride, last = centres, 1.0, 0 * centres
        for _ in range(_MOST_STEPS):
            gradient, information = self._score(observed)
            self._precision = information + np.diag(spreads**-2)
            step = np.linalg.solve(self._precision, gradient - (self._mode - centres) / spreads**2)
            # A step that turns back has overshot, so the following ones are shorter.
            stride *= 0.6 if step @ last < 0 else 1
            last = stride * step / max(np.abs(step / spreads).max() / _LONGEST_STEP, 1)
            self._mode = self._mode + last
            if np.abs(last / spreads).max() < _TOLERANCE:
                break

    def draws(self, pairs: int, random: np.random.Generator) -> Array:
        """Draw the unknowns, each time with the mirror image, so that chance does not tilt the result."""
        root = np.linalg.cholesky(np.linalg.inv(self._precision))
        half = random.standard_normal((pairs, len(self._mode))) @ root.T
        return np.asarray(self._mode + np.vstack([half, -half]))

    def sizes(self, unknowns: Array) -> Array:
        """Give the size of each source at each observation."""
        return np.asarray(np.exp(self._design @ unknowns))

    def covariance(self, unknowns: Array, skip: int = 0) -> Array:
        """Give the covariance of the observations that is due to all the sources but the first `skip`."""
        return np.asarray(sum(self._parts(unknowns)[skip:], np.diag(self._own_variance)))

    def _parts(self, unknowns: Array) -> list[Array]:
        sizes = self.sizes(unknowns)
        return [np.outer(size, size) * kernel for size, kernel in zip(sizes, self._kernels, strict=True)]

    def _score(self, observed: Array) -> tuple[Array, Array]:
        """Give the gradient of the log likelihood, and its average information. Outliers are marked anew."""
        parts = self._parts(self._mode)
        inverse = np.linalg.inv(sum(parts, np.diag(self._own_variance)))
        weights, precision = inverse @ observed, np.diag(inverse)
        # Leaving each observation out in turn gives its miss, and the variance that the sources allow it.
        misses, allowed = weights / precision, 1 / precision - self._own_variance
        self._own_variance = np.maximum((misses / _OUTLIER) ** 2 - allowed, _LEAST_NOISE**2)
        surprise = np.outer(weights, weights) - inverse
        gradient, moves = 0, 0
        for part, design in zip(parts, self._design, strict=True):
            gradient += (surprise * part).sum(axis=1) @ design
            moves += design * (part @ weights)[:, None] + part @ (design * weights[:, None])
        return np.asarray(gradient), np.asarray(np.transpose(moves) @ inverse @ moves / 2)
