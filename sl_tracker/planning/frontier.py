"""Two recipes' best loss by compute, draw by draw, and what lies between them."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from sl_tracker.fitting.optimum import best_params, has_optimum
from sl_tracker.fitting.result import Fit
from sl_tracker.laws.forms import Array
from sl_tracker.points.levels import levels

ROWS = 500
_OUTSIDE = 0.05
_MOST_SHARED = 0.95


@dataclass(frozen=True)
class Frontier:
    """The best size and its loss at each of `flops`. Row 0 is the best fit, and the rest are draws."""

    flops: Array
    params: Array
    loss: Array

    @classmethod
    def of(cls, fit: Fit, flops: Array, rows: int, random: np.random.Generator) -> "Frontier":
        """Without the widening for the law's form, an error that recipes largely share."""
        surface = fit.surface.first(ROWS)
        surface = replace(surface, bends=0 * surface.bends)
        sized = has_optimum(surface.law)
        params = best_params(surface, flops) if sized else np.sqrt(flops) + np.zeros((surface.size, 1))
        loss = surface.law_loss(params, flops / fit.cost(params))
        # Fits with one seed share their random numbers, which would hide the difference between their draws.
        order = np.r_[0, 1 + np.resize(random.permutation(surface.size - 1), rows - 1)]
        return cls(flops, params[order] if sized else np.nan * loss[order], loss[order])

    def narrowed(self, share: float) -> "Frontier":
        """With each draw's distance from the best fit cut to `share`."""
        params, loss = (values[0] * (values / values[0]) ** share for values in (self.params, self.loss))
        return Frontier(self.flops, params, loss)

    def with_local_misses(self, fit: Fit) -> "Frontier":
        """Every other draw is moved by the law's mean miss on runs of about that compute.

        Where two laws miss alike this cancels. Where one bends away from its runs and the other does not,
        as among the smallest, the interval must hold the gap that the runs themselves show.
        """
        rows = fit.residuals
        nearness = np.exp(-(np.subtract.outer(np.log(self.flops), np.log(rows["flops"].to_numpy())) ** 2) / 2)
        # The added weight fades the miss to nothing beyond the data.
        miss = nearness @ np.log1p(rows["error"].to_numpy()) / (nearness.sum(axis=1) + 1)
        loss = self.loss.copy()
        loss[1::2] = np.minimum.accumulate(loss[1::2] * np.exp(-miss), axis=1)
        return Frontier(self.flops, self.params, loss)

    def flops_for(self, loss: Array) -> Array:
        """The compute at which each row reaches its row of `loss`: 0 or infinite off the table."""
        logs = [
            np.interp(-np.log(wanted), -np.log(own), np.log(self.flops), left=-np.inf, right=np.inf)
            for wanted, own in zip(loss, self.loss, strict=True)
        ]
        return np.asarray(np.exp(logs))


def unshared_error(first: Fit, second: Fit) -> float:
    """The share of two fits' spread that does not cancel in their difference.

    Where two studies ran the same (N, D), the law misses both alike, and resampling each alone takes that
    misfit for noise. So the spread shrinks with the correlation of their residuals, as in a paired test.
    """
    rows = pd.concat([fit.residuals.assign(side=side) for side, fit in enumerate((first, second))])
    cell = levels(rows["params"].to_numpy()) * len(rows) + levels(rows["tokens"].to_numpy())
    rows = rows.assign(cell=cell)
    paired = rows.pivot_table("error", "cell", "side").dropna()
    freedom = len(paired) - len(first.coefficients) - 3
    if freedom < 1 or (paired.std() < 1e-9).any():
        return 1.0
    # Ranks, so that one shared outlier is not taken for agreement; and the low end of the estimate.
    correlation = min(paired.rank().corr().to_numpy()[0, 1], _MOST_SHARED)
    correlation = np.tanh(np.arctanh(max(correlation, 0)) - 1 / np.sqrt(freedom))
    # A large run that only one study made moves only that study's law.
    weights = rows.pivot_table("flops", "cell", "side") ** 0.5
    overlaps = weights.loc[paired.index].sum() / weights.sum()
    return float(np.sqrt(1 - max(correlation, 0) * np.sqrt(overlaps.to_numpy().prod())))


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
