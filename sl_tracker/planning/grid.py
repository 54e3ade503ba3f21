"""Many plans at once, for figures and sliders. Arguments broadcast, and each combination is one row."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sl_tracker.fitting.result import Fit
from sl_tracker.laws.forms import Array
from sl_tracker.planning.choice import GOAL_ROWS
from sl_tracker.planning.constraints import require_two_variables
from sl_tracker.planning.tradeoff import Tradeoff

# The best loss is tabulated at this many budgets a decade, to read off what a given loss should cost.
_PER_DECADE = 12
_DECADES_BELOW = 6


def optima(
    fit: Fit,
    flops: ArrayLike,
    served_tokens: ArrayLike = 0,
    quality: ArrayLike = 1,
    *,
    within: float = 0.01,
    intervals: bool = False,
) -> pd.DataFrame:
    """The best run for each budget, as `plan` gives it, and the valley around it."""
    budget, served, worth = _flat(fit, flops, served_tokens, quality)
    tradeoff = Tradeoff(fit.surface, served, worth)
    best = tradeoff.first(1)
    params, tokens = best.best(budget)
    table = _table(best, budget, params, tokens)
    table["valley_low"], table["valley_high"] = np.vstack(best.valley(budget, within))
    if intervals:
        _, table["low"], table["high"] = fit.surface.interval(tradeoff.loss(params, tokens))
        sizes = tradeoff.first(GOAL_ROWS).best(budget)[0]
        _, table["params_low"], table["params_high"] = fit.surface.interval(sizes)
    return table


def valleys(
    fit: Fit, flops: ArrayLike, params: ArrayLike, served_tokens: ArrayLike = 0, quality: ArrayLike = 1
) -> pd.DataFrame:
    """Each size on each budget, and its price against the best size. NaN where serving takes the budget."""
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
