"""The budget lab: the planner's answers for every position of the report's sliders, solved all at once."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sl_tracker.fitting.result import Fit, reach_columns
from sl_tracker.numerics import Array
from sl_tracker.planning.cluster import Cluster
from sl_tracker.planning.planner import require_two_variables
from sl_tracker.planning.request import PlanRequest
from sl_tracker.planning.tradeoff import Tradeoff

_QUALITIES = (0.5, 0.75, 1, 1.5, 2)
# Served tokens are these multiples of the power of ten nearest the recommended run's tokens.
_SERVED = np.array([0, 0.3, 1, 3, 10, 30])
# Round sizes that are evenly spaced in the logarithm, and hold the usual 1.3B, 3B and 7B.
_SIZES = ("1", "1.3", "1.6", "2", "2.5", "3", "4", "5", "7", "8.5")
_MOST_SIZES = 100
# The budget slider goes this many steps to either side, in a table of budgets that has three steps a decade.
_STEPS_BELOW = 6

# The best loss is tabulated at this many budgets a decade, to read off what a given loss should cost.
_PER_DECADE = 12
_DECADES_BELOW = 6


@dataclass(frozen=True, eq=False)
class BudgetLab:
    """The positions of the sliders, and the best run and the run of each size at every one of them."""

    budgets: Array
    served_tokens: Array
    qualities: Array
    sizes: Array
    # The positions at which the sliders for budget, served tokens and quality start.
    start: tuple[int, ...]
    within: float
    cluster: Cluster
    # One row for each (budget, served tokens, quality), the last varying fastest.
    best: pd.DataFrame
    # This has the same rows, each repeated for every size.
    valleys: pd.DataFrame


def build_lab(fit: Fit, budgets: Array, tokens: float, request: PlanRequest, cluster: Cluster) -> BudgetLab:
    """Solve the lab.

    `budgets` include the request's own, and `tokens` are those of the run recommended for it.
    """
    at = int(np.flatnonzero(budgets == request.flops)[0])
    budgets = budgets[max(at - _STEPS_BELOW, 0) : at + _STEPS_BELOW + 1]
    served = np.union1d(_SERVED * 10.0 ** round(math.log10(tokens)), [request.served_tokens])
    qualities = np.union1d(_QUALITIES, [request.quality])
    axes, chosen = (budgets, served, qualities), (request.flops, request.served_tokens, request.quality)

    best = best_runs(fit, *np.ix_(*axes), within=request.within)
    possible = best.dropna(subset="tokens")
    best = best.join(
        fit.predict(possible["params"], possible["tokens"] * possible["quality"]).set_axis(possible.index)[
            ["low", "high"]
        ]
    )
    sizes = _round_sizes(possible["params"].min() / 3, possible["params"].max() * 10)
    budget, serving, quality, size = np.ix_(*axes, sizes)
    return BudgetLab(
        *axes,
        sizes,
        start=tuple(int(np.flatnonzero(axis == value)[0]) for axis, value in zip(axes, chosen, strict=True)),
        within=request.within,
        cluster=cluster,
        best=_priced(fit, best, cluster),
        valleys=_priced(fit, runs_by_size(fit, budget, size, serving, quality), cluster),
    )


def _round_sizes(low: float, high: float) -> Array:
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    sizes = np.array([float(f"{factor}e{exponent}") for exponent in exponents for factor in _SIZES])
    sizes = sizes[(sizes >= max(low, 1)) & (sizes <= high)]
    return sizes[:: math.ceil(len(sizes) / _MOST_SIZES)]


def _priced(fit: Fit, runs: pd.DataFrame, cluster: Cluster) -> pd.DataFrame:
    params, tokens, flops = (runs[name].to_numpy() for name in ("params", "tokens", "flops"))
    return runs.assign(
        gpu_hours=cluster.gpu_hours(flops),
        days=cluster.days(flops),
        dollars=cluster.dollars(flops),
        **reach_columns(fit, params, tokens, flops),
    )


def best_runs(
    fit: Fit, flops: ArrayLike, served_tokens: ArrayLike = 0, quality: ArrayLike = 1, *, within: float = 0.01
) -> pd.DataFrame:
    """Give the best run for each budget, as `plan` does, and the valley around it.

    Arguments broadcast, and each combination is one row.
    """
    budget, served, worth = _flat(fit, flops, served_tokens, quality)
    tradeoff = Tradeoff(fit.surface, served, worth)
    best = tradeoff.first(1)
    params, tokens = best.best(budget)
    table = _table(best, budget, params, tokens)
    table["valley_low"], table["valley_high"] = np.vstack(best.valley(budget, within))
    return table


def runs_by_size(
    fit: Fit, flops: ArrayLike, params: ArrayLike, served_tokens: ArrayLike = 0, quality: ArrayLike = 1
) -> pd.DataFrame:
    """Give each size on each budget, and its cost against the best size.

    It is NaN where serving takes the whole budget.
    """
    budget, sizes, served, worth = _flat(fit, flops, params, served_tokens, quality)
    surface = fit.surface.first(1)
    tradeoff = Tradeoff(surface, served, worth, sizes=sizes)
    table = _table(tradeoff, budget, *tradeoff.best(budget))

    decades = np.log10(budget.max() / budget.min()) + _DECADES_BELOW
    ruler = np.union1d(budget, budget.max() * np.logspace(-decades, 0, int(decades * _PER_DECADE)))
    group = table.groupby(["served_tokens", "quality"]).ngroup().to_numpy()
    firsts = np.unique(group, return_index=True)[1]
    free = Tradeoff(surface, served[firsts].repeat(len(ruler)), worth[firsts].repeat(len(ruler)))
    frontiers = free.loss(*free.best(np.tile(ruler, len(firsts)))).reshape(len(firsts), -1)

    loss, enough = table["loss"].to_numpy(), np.empty(len(table))
    for index, frontier in enumerate(frontiers):
        rows, known = group == index, np.isfinite(frontier)
        enough[rows] = (
            np.interp(-loss[rows], -frontier[known], np.log(ruler[known])) if known.any() else np.nan
        )
    return table.assign(
        extra_loss=np.maximum(loss - frontiers[group, np.searchsorted(ruler, budget)], 0),
        wasted=np.clip(1 - np.exp(enough) / budget, 0, 1),
    )


def _flat(fit: Fit, *arguments: ArrayLike) -> list[Array]:
    require_two_variables(fit)
    return [values.ravel().astype(float) for values in np.broadcast_arrays(*arguments)]


def _table(tradeoff: Tradeoff, budget: Array, params: Array, tokens: Array) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "budget": budget,
            "served_tokens": tradeoff.served_tokens,
            "quality": tradeoff.quality,
            "params": params[0],
            "tokens": tokens[0],
            "flops": tradeoff.surface.cost(params[0]) * tokens[0],
            "loss": tradeoff.loss(params, tokens)[0],
        }
    )
