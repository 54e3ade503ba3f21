"""A recipe beside its baseline: their losses for any run and their best runs by budget, draw by draw."""

from dataclasses import dataclass

import numpy as np

from sl_tracker.comparison.gap import Gap, law_inputs
from sl_tracker.comparison.recipes import Recipe
from sl_tracker.fitting.result import Fit
from sl_tracker.numerics import Array, LeastSquares

# The best size is sought among these logs of multiples of the shared law's own, and then between them.
_SIZES = np.linspace(-4, 4, 17)


@dataclass(frozen=True)
class Frontier:
    """The best size and its loss at each of `flops`. Row 0 is the best estimate, and the rest are draws."""

    flops: Array
    params: Array
    loss: Array

    def flops_for(self, loss: Array) -> Array:
        """Find the compute at which each row reaches its row of `loss`. It is 0 or infinite off the table."""
        falling = -np.log(np.minimum.accumulate(self.loss, axis=1))
        logs = [
            np.interp(-np.log(wanted), own, np.log(self.flops), left=-np.inf, right=np.inf)
            for wanted, own in zip(loss, falling, strict=True)
        ]
        return np.asarray(np.exp(logs))


@dataclass(frozen=True, eq=False)
class Pair:
    """Two recipes that were fitted together.

    Attributes:
        shape: The law whose shape they share. It gives the loss of `anchor`, which is one of the two.
        gap: The log of the other's loss over that.
    """

    study: Recipe
    baseline: Recipe
    shape: Fit
    anchor: Recipe
    gap: Gap

    @classmethod
    def of(cls, study: Recipe, baseline: Recipe, rows: int) -> "Pair":
        """Fit two recipes, at least one of which has a law.

        The baseline's law gives the shape, unless the study's says more of the best size, or rests on over
        twice as many runs.
        """

        def merit(recipe: Recipe) -> tuple[bool, bool, int]:
            runs = (recipe.sample.cell.max() + 1) * (2 if recipe is baseline else 1)
            return recipe.fit is not None, recipe.has_best_size, runs

        anchor, other = sorted((baseline, study), key=merit, reverse=True)
        assert anchor.fit is not None
        gap = Gap.between(anchor, other, anchor.fit.surface, rows, anchor.settings.seed)
        return cls(study, baseline, anchor.fit, anchor, gap)

    def loss(self, recipe: Recipe, params: Array, tokens: Array) -> Array:
        """Give the loss of either recipe's runs, shaped (rows, runs)."""
        rows = len(self.gap.weights)
        law = self.shape.surface.first(rows)
        inputs = law_inputs(law, params, tokens, recipe.cost(params) * tokens)
        # A law with fewer draws than the gap has uses them in turn.
        loss = law(*inputs)[np.r_[0, np.resize(np.arange(1, law.size), rows - 1)]]
        return loss if recipe is self.anchor else np.asarray(loss * np.exp(self.gap(*inputs)))

    def frontier(self, recipe: Recipe, flops: Array) -> Frontier:
        """Give a recipe's best runs. Where the best size is unknown, the runs grow as the anchor's did."""
        if not self.anchor.has_best_size:
            runs = self.anchor.sample
            growth = LeastSquares(np.log(runs.flops)[:, None], np.log(runs.params))
            params = np.exp(growth.predict(np.log(flops)[:, None]))
            loss = self.loss(recipe, params, flops / recipe.cost(params))
            return Frontier(flops, np.nan * loss, loss)
        middles = self.shape.surface.first(1).best_params(flops)[0]
        best = []
        for budget, middle in zip(flops, middles, strict=True):
            sizes = middle * np.exp(_SIZES)
            best.append(_lowest(np.log(self.loss(recipe, sizes, budget / recipe.cost(sizes)))))
        offsets, losses = np.exp(np.transpose(best, (1, 2, 0)))
        return Frontier(flops, middles * offsets, losses)


def _lowest(values: Array) -> tuple[Array, Array]:
    """Place each row's minimum over `_SIZES` by a parabola through its lowest value and the two beside it."""
    at = np.clip(values.argmin(axis=1), 1, len(_SIZES) - 2)
    left, middle, right = (values[np.arange(len(values)), at + side] for side in (-1, 0, 1))
    slope, curvature = (right - left) / 2, left + right - 2 * middle
    shift = np.clip(-slope / np.maximum(curvature, 1e-15), -1, 1)
    return _SIZES[at] + shift * (_SIZES[1] - _SIZES[0]), middle + shift * (slope + shift * curvature / 2)
