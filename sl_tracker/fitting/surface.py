"""A fitted law with its uncertainty: the best fit, then equally likely draws."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from sl_tracker.fitting.cost import Cost
from sl_tracker.laws.forms import Array, Law

BENDS = ("shift", "gain", "lag", "skew")
_TAIL = 0.025


def lagging(above: Array) -> Array:
    """How misfit grows with log loss above the frontier: hardly at first, then in proportion."""
    return above**2 / (above + 0.5)


@dataclass(frozen=True)
class Surface:
    """Row 0 is the best fit. Every row is a whole surface, so any question can be solved row by row.

    Resampling cannot show the error of a wrong form, so each draw is also bent in four ways, none of which
    can make the loss rise with N or D. `frontier` is the lowest loss that the law was fitted to.

    shift   moves the log loss, as a new run's own noise does
    gain    scales the progress promised below the frontier
    lag     scales the distance above the frontier, where the fit is looser
    skew    trades N against D at equal compute, which moves the optimum
    """

    law: Law
    coefficients: Mapping[str, Array]
    cost: Cost = field(default_factory=Cost)
    # Logs, a row for each of BENDS and a column for each row of the surface.
    bends: Array = field(default_factory=lambda: np.zeros((len(BENDS), 1)))
    frontier: float = 1.0

    @property
    def size(self) -> int:
        return int(self.bends.shape[1])

    def __call__(self, params: ArrayLike, tokens: ArrayLike) -> Array:
        """The loss, shaped (size, m). The arguments broadcast against that shape."""
        if self.size == 1:
            return self.law_loss(params, tokens)
        shift, gain, lag, skew = np.exp(self.bends[:, :, None])
        loss = self.law_loss(np.asarray(params) * skew, np.asarray(tokens) / skew)
        with np.errstate(over="ignore", divide="ignore"):
            distance = np.log(loss / self.frontier)
            below, above = np.minimum(distance, 0), np.clip(distance, 0, 700)
            return np.asarray(
                self.frontier * shift * np.exp(gain * below + above + (lag - 1) * lagging(above))
            )

    def law_loss(self, params: ArrayLike, tokens: ArrayLike) -> Array:
        """The loss before any bend: its draws show resampling alone."""
        size, data = np.broadcast_arrays(np.asarray(params, dtype=float), np.asarray(tokens, dtype=float))
        variables = {"N": size, "D": data}
        if "C" in self.law.variables:
            variables["C"] = self.cost(size) * data
        with np.errstate(over="ignore", divide="ignore"):
            return self.law.loss(variables, {name: row[:, None] for name, row in self.coefficients.items()})

    def first(self, count: int) -> "Surface":
        coefficients = {name: values[:count] for name, values in self.coefficients.items()}
        return replace(self, coefficients=coefficients, bends=self.bends[:, :count])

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
