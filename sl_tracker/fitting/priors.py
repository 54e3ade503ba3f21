"""Weak, heavy-tailed priors on the shape of the coupled law. None depends on the units of N, D or loss."""

from dataclasses import dataclass, replace

import numpy as np

from sl_tracker.fitting.constants import Beliefs
from sl_tracker.fitting.family import ALPHA, BETA, A, B, E, Family, K
from sl_tracker.laws.forms import Array

# Student's t: a prior that the data contradict lets go.
FREEDOM = 4
# The two terms are alike at the centre of the data to within this log. That is too wide to move a
# forecast; it makes the draws scatter where the design cannot tell the terms apart.
_BALANCE_SPREAD = 3.0
# Draws take half the spread of the priors that shape the forecast, whose misses `doubt` accounts for.
_DRAWN = np.array([0.5, 0.5, 0.5, 1, 1])


@dataclass(frozen=True)
class Priors:
    """A penalty for the solver, with a row of centres and spreads for each problem in the batch."""

    form: Family
    lowest_loss: float
    centres: Array
    spreads: Array

    @classmethod
    def of(cls, form: Family, lowest_loss: float, beliefs: Beliefs) -> "Priors":
        centres = (
            np.log(beliefs.coupling),
            np.log(beliefs.exponent),
            beliefs.floor,
            np.log(beliefs.ratio),
            0,
        )
        spreads = (
            beliefs.coupling_spread,
            beliefs.exponent_spread,
            beliefs.floor_spread,
            beliefs.ratio_spread,
            _BALANCE_SPREAD,
        )
        return cls(
            form, lowest_loss, *(np.column_stack(np.broadcast_arrays(*row)) for row in (centres, spreads))
        )

    def scattered(self, count: int, random: np.random.Generator) -> "Priors":
        """Centres drawn from the priors themselves, so that draws differ wherever a prior decides."""
        centres = self.centres + self.spreads * _DRAWN * random.normal(size=(count, len(_DRAWN)))
        return replace(self, centres=centres, spreads=np.broadcast_to(self.spreads, centres.shape))

    def __call__(self, parameters: Array, rows: np.ndarray) -> tuple[Array, Array, Array]:
        features, jacobian = self._features(parameters)
        distance = (features - self.centres[rows]) / self.spreads[rows]
        jacobian /= self.spreads[rows][:, None, :]
        weighted = jacobian * ((FREEDOM + 1) / (FREEDOM + distance**2))[:, None, :]
        value = (FREEDOM + 1) / 2 * np.log1p(distance**2 / FREEDOM).sum(axis=1)
        return value, (weighted @ distance[:, :, None])[:, :, 0], weighted @ jacobian.transpose(0, 2, 1)

    def _features(self, parameters: Array) -> tuple[Array, Array]:
        floor, a, alpha, b, beta, k = self.form.coordinates(parameters).T
        both = alpha + beta
        features = [
            np.log(k),
            np.log(alpha * beta / both),
            floor / self.lowest_loss,
            np.log(alpha / beta),
            a - b,
        ]
        slopes = np.zeros((len(parameters), 6, len(features)))
        slopes[:, K, 0] = 1 / k
        slopes[:, ALPHA, 1], slopes[:, BETA, 1] = 1 / alpha - 1 / both, 1 / beta - 1 / both
        slopes[:, E, 2] = 1 / self.lowest_loss
        slopes[:, ALPHA, 3], slopes[:, BETA, 3] = 1 / alpha, -1 / beta
        slopes[:, A, 4], slopes[:, B, 4] = 1, -1
        return np.column_stack(features), self.form.basis @ slopes
