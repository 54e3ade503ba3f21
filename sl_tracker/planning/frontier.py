"""Two recipes' best loss by compute, draw by draw, and what lies between them."""

from dataclasses import dataclass

import numpy as np

from sl_tracker.fitting.optimum import best_params, has_optimum
from sl_tracker.fitting.result import Fit
from sl_tracker.laws.forms import Array

ROWS = 500
_OUTSIDE = 0.05


@dataclass(frozen=True)
class Frontier:
    """The best size and its loss at each of `flops`. Row 0 is the best fit, and the rest are draws."""

    flops: Array
    params: Array
    loss: Array

    @classmethod
    def of(cls, fit: Fit, flops: Array, rows: int, random: np.random.Generator) -> "Frontier":
        """Without the error of the law's form: it is largely shared between recipes, and cancels."""
        surface = fit.surface.first(ROWS)
        sized = has_optimum(surface.law)
        params = best_params(surface, flops) if sized else np.sqrt(flops) + np.zeros((surface.size, 1))
        loss = surface.law_loss(params, flops / fit.cost(params))
        # Fits with one seed share their random numbers, which would hide the difference between their draws.
        order = np.r_[0, 1 + np.resize(random.permutation(surface.size - 1), rows - 1)]
        return cls(flops, params[order] if sized else np.nan * loss[order], loss[order])

    def flops_for(self, loss: Array) -> Array:
        """The compute at which each row reaches its row of `loss`: 0 or infinite off the ends of the table."""
        logs = [
            np.interp(-np.log(wanted), -np.log(own), np.log(self.flops), left=-np.inf, right=np.inf)
            for wanted, own in zip(loss, self.loss, strict=True)
        ]
        return np.asarray(np.exp(logs))


def joint_interval(values: Array) -> tuple[Array, Array, Array]:
    """Row 0, and a band that holds 95% of the other rows in all columns at once.

    With one 95% interval for each budget, some budget would often show a difference by chance.
    """
    draws = values[1:]
    ranks = draws.argsort(axis=0, kind="stable").argsort(axis=0)
    depth = np.minimum(ranks, len(draws) - 1 - ranks).min(axis=1)
    outside = int(np.quantile(depth, _OUTSIDE, method="lower"))
    ordered = np.sort(draws, axis=0)
    return values[0], np.minimum(ordered[outside], values[0]), np.maximum(ordered[-1 - outside], values[0])


def crossings(flops: Array, gap: Array) -> list[tuple[Array, bool]]:
    """Each sign change of row 0 of `gap`: where every row makes its nearest like one (NaN if it has none),
    and whether the gap turns positive there."""
    positive = gap > 0
    with np.errstate(divide="ignore", invalid="ignore"):
        place = np.log(flops[:-1]) + np.diff(np.log(flops)) * gap[:, :-1] / -np.diff(gap)
    changes = np.diff(positive)
    found = []
    for column in np.flatnonzero(changes[0]):
        rising = bool(positive[0, column + 1])
        alike = np.where(changes & (positive[:, 1:] == rising), place, np.inf)
        nearest = alike[np.arange(len(gap)), np.abs(alike - place[0, column]).argmin(axis=1)]
        found.append((np.where(np.isfinite(nearest), np.exp(nearest), np.nan), rising))
    return found
