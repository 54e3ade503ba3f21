"""How much a run that has not been made yet would tell about the loss at a target.

Near the fit, the error of the log loss is linear in a few unknowns: the law's floor, amplitudes, exponents
and coupling, plus smooth bumps in (log N, log D) for what the law's form gets wrong. The bumps are why a
hundred tiny runs cannot stand in for one near the target. Which runs are made then fixes the variance
left at the target, whatever their losses turn out to be.
"""

from dataclasses import dataclass

import numpy as np

from sl_tracker.fitting.result import Fit
from sl_tracker.laws.forms import Array

# Wide prior standard deviations: floor (over the lowest loss), two amplitudes, two exponents, coupling.
_PRIOR = np.array([0.3, 1.0, 1.0, 0.3, 0.3, 1.0])
# The law's misfit is alike for runs within about this distance in log N and log D (a factor of 4.5).
_BUMP_WIDTH = 1.5
_MOST_BUMPS_A_SIDE = 16
# A law with few points fits them too well; no real study is steadier than this.
_LEAST_SCATTER = 0.005
_STEP = 1e-3


@dataclass
class Knowledge:
    """Features of the options and targets, each option's noise variance, and the unknowns' covariance."""

    options: Array
    targets: Array
    noise: Array
    covariance: Array

    @classmethod
    def of(cls, fit: Fit, options: tuple[Array, Array], targets: tuple[Array, Array]) -> "Knowledge":
        known = (fit.sample.params, fit.sample.tokens)
        params, tokens = (np.concatenate(parts) for parts in zip(known, options, targets, strict=True))
        features, noise = _features(fit, params, tokens)
        first, last = len(known[0]), len(params) - len(targets[0])
        precision = np.eye(features.shape[1]) + features[:first].T @ (features[:first] / noise[:first, None])
        return cls(features[first:last], features[last:], noise[first:last], np.linalg.inv(precision))

    def variance(self) -> float:
        return float(np.mean(np.sum(self.targets @ self.covariance * self.targets, axis=1)))

    def gains(self) -> Array:
        """The variance at the targets that each option would remove."""
        projected = self.options @ self.covariance
        shared = np.mean((projected @ self.targets.T) ** 2, axis=1)
        return np.asarray(shared / (np.sum(projected * self.options, axis=1) + self.noise))

    def observe(self, option: int) -> None:
        projected = self.covariance @ self.options[option]
        spread = projected @ self.options[option] + self.noise[option]
        self.covariance = self.covariance - np.outer(projected, projected) / spread


def _features(fit: Fit, params: Array, tokens: Array) -> tuple[Array, Array]:
    """Scaled so that every unknown has a standard normal prior. The fit's own points come first."""
    law, known = fit.surface.first(1).law_loss, slice(len(fit.sample))
    loss = law(params, tokens)[0]
    # The law's slopes stand for its two terms, so this serves any form, a user's too.
    by_size = np.log(loss / law(params * np.exp(_STEP), tokens)[0]) / _STEP
    by_data = np.log(loss / law(params, tokens * np.exp(_STEP))[0]) / _STEP
    slope = by_size + by_data + 1e-9
    x, y = (logs - logs[known].mean() for logs in np.log([params, tokens]))
    terms = [
        fit.sample.loss.min() / loss,
        by_size,
        by_data,
        by_size * x,
        by_data * y,
        by_size * by_data / slope,
    ]

    misses = np.log(loss[known] / fit.sample.loss)
    scatter = max(1.48 * np.median(np.abs(misses)), _LEAST_SCATTER)
    # Runs far from converged, where the loss is still steep, are noisier and further off the law.
    noise = scatter * np.maximum(slope / np.median(slope[known]), 1)
    bumps = (_bumps(x)[:, :, None] * _bumps(y)[:, None, :]).reshape(len(x), -1)
    return np.hstack([np.transpose(terms) * _PRIOR, bumps * noise[:, None]]), noise**2 / 2


def _bumps(logs: Array) -> Array:
    """A basis whose rows have unit length, and overlap less the further apart their points are."""
    width = max(_BUMP_WIDTH, float(np.ptp(logs)) / (_MOST_BUMPS_A_SIDE - 3))
    centres = np.arange(logs.min() - width, logs.max() + 2 * width, width)
    bumps = np.exp(-(((logs[:, None] - centres) / width) ** 2))
    return np.asarray(bumps / np.linalg.norm(bumps, axis=1, keepdims=True))
