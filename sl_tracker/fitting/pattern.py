"""Tells residuals that follow a pattern, as a wrong form leaves them, from those that are only noise."""

from typing import NamedTuple

import numpy as np

from sl_tracker.fitting.regression import Regression
from sl_tracker.laws.forms import Array

# A point this many standard deviations from the law is an outlier, by the usual rule of thumb.
OUTLIER = 6


class Pattern(NamedTuple):
    # The share of the residual variance that a cubic in log N and log D explains beyond chance.
    share: float
    # Degrees of freedom that the cubic takes, and those left to measure the noise.
    used: int
    spare: int

    def presumed(self, points: float) -> Array:
        """The share, if residuals count as pattern until `points` spare ones have shown otherwise."""
        return np.asarray((self.share * self.spare + points) / (self.spare + points))


def trust_in(regression: Regression) -> Array:
    """From 1 for an ordinary point down towards 0 for a far outlier."""
    return np.asarray(1 / (1 + (regression.errors / (OUTLIER * regression.noise)) ** 4))


def find_pattern(regression: Regression) -> Pattern:
    sample, trust = regression.sample, trust_in(regression)
    residuals, jacobian = (part[0] for part in regression.residuals(regression.best[None]))
    logs = np.log([sample.params, sample.tokens])
    x, y = logs - logs.mean(axis=1, keepdims=True)
    cubic = [x**i * y**j for i in range(4) for j in range(4 - i)]
    # What a further step of the law itself could remove is no pattern, so both sides lose it first.
    (law_left, law_rank), (left, rank) = (
        _unexplained(residuals * np.sqrt(trust), columns * np.sqrt(trust))
        for columns in (jacobian, np.vstack([jacobian, cubic]))
    )
    spare = len(sample) - rank
    if spare < 1 or law_left <= 0:
        return Pattern(0.0, rank - law_rank, max(spare, 0))
    return Pattern(
        max(1 - (left / spare) / (law_left / (len(sample) - law_rank)), 0.0), rank - law_rank, spare
    )


def _unexplained(values: Array, columns: Array) -> tuple[float, int]:
    design = (columns / (np.linalg.norm(columns, axis=1, keepdims=True) + 1e-300)).T
    weights, _, rank, _ = np.linalg.lstsq(design, values, rcond=3e-4)
    return float(((values - design @ weights) ** 2).sum()), int(rank)
