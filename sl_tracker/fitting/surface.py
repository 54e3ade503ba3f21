"""A law with its uncertainty, as a function of N and D alone. The planner and the charts work on this."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sl_tracker.errors import InputError
from sl_tracker.fitting.sample import Sample
from sl_tracker.laws.forms import FLOPS, Law
from sl_tracker.numerics import SEARCH_STEPS, Array, minimize

PERTURBATIONS = ("shift", "gain", "lag", "skew")

# Token counts are often nominal; a gap this small from 6ND is rounding.
_ROUNDING = 0.01


@dataclass(frozen=True)
class TokenCost:
    """The FLOPs of training on one token, as a function of N, fitted to what the runs recorded.

    The cost is 6N * exp(lasting + fading * (N / smallest)^-rate). The second term stands for attention and
    embeddings, whose share fades as models grow.
    """

    lasting: float = 0.0
    fading: float = 0.0
    rate: float = 0.0
    smallest: float = 1.0

    def __call__(self, params: ArrayLike) -> Array:
        size = np.asarray(params, dtype=float)
        if not self.fading:
            return np.asarray(6 * np.exp(self.lasting) * size)
        remaining = np.maximum(size / self.smallest, 1) ** -self.rate
        return np.asarray(6 * size * np.exp(self.lasting + self.fading * remaining))

    @property
    def is_6nd(self) -> bool:
        return not self.lasting and not self.fading

    @classmethod
    def of(cls, sample: Sample) -> "TokenCost":
        rows = {"size": sample.params, "excess": np.log(sample.flops / (6 * sample.params * sample.tokens))}
        if np.abs(rows["excess"]).max() < _ROUNDING / 2:
            return cls()
        # Each size counts by its median, so that one mistyped row does not bend the curve.
        sizes, excess = pd.DataFrame(rows).groupby(sample.size).median().to_numpy().T
        if np.ptp(excess) < _ROUNDING:
            return cls(float(excess.mean()) if abs(excess.mean()) > _ROUNDING else 0.0)
        candidates = []
        for rate in np.linspace(0.02, 1, 50):
            remaining = (sizes / sizes[0]) ** -rate
            candidates.append((0.0, remaining @ excess / (remaining @ remaining), rate))
            fading, lasting = np.polyfit(remaining, excess, 1)
            # The lasting overhead may be zero, but it may not change sign or be over twice that of the
            # largest size.
            if len(sizes) > 2 and 0 <= lasting * np.sign(excess[-1]) <= 2 * abs(excess[-1]):
                candidates.append((lasting, fading, rate))
        candidates.append((excess.mean(), 0.0, 0.0))
        costs = [cls(*map(float, (*candidate, sizes[0]))) for candidate in candidates]
        # Plans lie beyond the largest size, so the fit leans towards it.
        weights = np.sqrt(np.arange(1, len(sizes) + 1))
        return min(costs, key=lambda cost: float(weights @ (np.log(cost(sizes) / (6 * sizes)) - excess) ** 2))


def misfit_growth(above: Array) -> Array:
    """Model how misfit grows with log loss above the frontier: hardly at first, then in proportion."""
    return above**2 / (above + 0.5)


@dataclass(frozen=True)
class Surface:
    """The best fit, in row 0, followed by equally likely draws. Any question can be solved row by row.

    Resampling cannot show the error of a wrong form, so each draw is also perturbed in four ways, none of
    which can make the loss rise with N or D:

        shift   moves the log loss, as a new run's own noise does
        gain    scales the progress promised below the frontier
        lag     scales the distance above the frontier, where the fit is looser
        skew    trades N against D at equal compute, which moves the optimum

    Attributes:
        perturbations: Their logs, with a row for each kind and a column for each row of the surface.
        frontier: The lowest loss that the law was fitted to.
    """

    law: Law
    coefficients: Mapping[str, Array]
    cost: TokenCost = field(default_factory=TokenCost)
    perturbations: Array = field(default_factory=lambda: np.zeros((len(PERTURBATIONS), 1)))
    frontier: float = 1.0

    @property
    def size(self) -> int:
        """The number of rows."""
        return int(self.perturbations.shape[1])

    def __call__(self, params: ArrayLike, tokens: ArrayLike) -> Array:
        """Give the loss, shaped (size, m). The arguments broadcast against that shape."""
        if self.size == 1:
            return self.law_loss(params, tokens)
        shift, gain, lag, skew = np.exp(self.perturbations[:, :, None])
        loss = self.law_loss(np.asarray(params) * skew, np.asarray(tokens) / skew)
        with np.errstate(over="ignore", divide="ignore"):
            distance = np.log(loss / self.frontier)
            below, above = np.minimum(distance, 0), np.clip(distance, 0, 700)
            return np.asarray(
                self.frontier * shift * np.exp(gain * below + above + (lag - 1) * misfit_growth(above))
            )

    def law_loss(self, params: ArrayLike, tokens: ArrayLike) -> Array:
        """Give the loss without the perturbations, so that the draws show resampling alone."""
        size, data = np.broadcast_arrays(np.asarray(params, dtype=float), np.asarray(tokens, dtype=float))
        inputs = {"params": size, "tokens": data}
        if FLOPS in self.law.scales:
            inputs["flops"] = self.cost(size) * data
        with np.errstate(over="ignore", divide="ignore"):
            return self.law.loss(inputs, {name: row[:, None] for name, row in self.coefficients.items()})

    def fitted(self, sample: Sample) -> Array:
        """Give the best fit's loss for each point of a sample, at the point's own inputs."""
        return self.law.loss(sample.inputs, self.first(1).coefficients)

    def first(self, count: int) -> "Surface":
        """Keep the first rows only. `first(1)` is the best fit."""
        coefficients = {name: values[:count] for name, values in self.coefficients.items()}
        return replace(self, coefficients=coefficients, perturbations=self.perturbations[:, :count])

    def best_params(self, flops: Array, steps: int = SEARCH_STEPS) -> Array:
        """Find the size with the least loss at each budget, for each row."""
        require_optimum(self.law)
        # The search runs from one parameter to the size that can afford a single token.
        largest = np.maximum(flops / 6 / np.exp(self.cost.lasting), 2)
        return minimize(lambda size: self(size, flops / self.cost(size)), 1 + 0 * flops, largest, steps)


def require_optimum(law: Law) -> None:
    if not law.has_optimum:
        raise InputError(
            f"the {law.name} law has one variable, so it cannot trade model size against tokens; "
            "use a law in both"
        )
