"""A fitted law with its uncertainty: the best fit, then equally likely draws."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from sl_tracker.fitting.cost import Cost
from sl_tracker.laws.forms import Array, Law

_TAIL = 0.025


def lagging(above: Array) -> Array:
    """How misfit grows with log loss above the frontier: hardly at first, then in proportion."""
    return above**2 / (above + 0.5)


@dataclass(frozen=True)
class Surface:
    """Row 0 is the best fit. Every row is a whole surface, so any question can be solved row by row.

    Resampling cannot show the error of a wrong form, so each draw also bends its log loss: by a `shift`, and
    by a factor on its distance from `frontier`, the lowest loss that the law was fitted to. That factor is
    `gain` below the frontier and `lag` above it. None of these can make the loss rise with N or D.
    """

    law: Law
    coefficients: Mapping[str, Array]
    cost: Cost = field(default_factory=Cost)
    shift: Array = field(default_factory=lambda: np.zeros(1))
    gain: Array = field(default_factory=lambda: np.ones(1))
    lag: Array = field(default_factory=lambda: np.ones(1))
    frontier: float = 1.0

    @property
    def size(self) -> int:
        return len(self.shift)

    def __call__(self, params: ArrayLike, tokens: ArrayLike) -> Array:
        """The loss, shaped (size, m). The arguments broadcast against that shape."""
        loss = self.law_loss(params, tokens)
        if self.size == 1:
            return loss
        with np.errstate(over="ignore", divide="ignore"):
            distance = np.log(loss / self.frontier)
            below, above = np.minimum(distance, 0), np.clip(distance, 0, 700)
            bent = self.gain[:, None] * below + above + (self.lag[:, None] - 1) * lagging(above)
            return np.asarray(self.frontier * np.exp(self.shift[:, None] + bent))

    def law_loss(self, params: ArrayLike, tokens: ArrayLike) -> Array:
        """The loss before shift and gain. It is cheaper, and ranks runs in the same order."""
        size, data = np.broadcast_arrays(np.asarray(params, dtype=float), np.asarray(tokens, dtype=float))
        variables = {"N": size, "D": data}
        if "C" in self.law.variables:
            variables["C"] = self.cost(size) * data
        with np.errstate(over="ignore", divide="ignore"):
            return self.law.loss(variables, {name: row[:, None] for name, row in self.coefficients.items()})

    def first(self, count: int) -> "Surface":
        coefficients = {name: values[:count] for name, values in self.coefficients.items()}
        shift, gain, lag = self.shift[:count], self.gain[:count], self.lag[:count]
        return replace(self, coefficients=coefficients, shift=shift, gain=gain, lag=lag)

    @staticmethod
    def interval(values: Array) -> tuple[Array, Array, Array]:
        """Row 0 and the 95% interval of the other rows, which is NaN if there are none."""
        best = values[0]
        if len(values) == 1:
            return best, best * np.nan, best * np.nan
        # Order statistics, because a draw that never reaches a goal gives infinity.
        ordered = np.sort(values[1:], axis=0)
        outside = int(_TAIL * len(values)) - 1
        low, high = ordered[max(outside, 0)], ordered[-1 - max(outside, 0)]
        return best, np.minimum(low, best), np.maximum(high, best)
