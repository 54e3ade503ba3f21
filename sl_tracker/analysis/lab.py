"""The budget lab: the planner's answers for every position of the report's sliders."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sl_tracker.fitting.result import Fit
from sl_tracker.laws.forms import Array
from sl_tracker.planning.cluster import Cluster
from sl_tracker.planning.grid import optima, valleys
from sl_tracker.planning.request import Request

_QUALITIES = (0.5, 0.75, 1, 1.5, 2)
# Multiples of the power of ten nearest the recommended run's tokens.
_SERVED = np.array([0, 0.3, 1, 3, 10, 30])
# Round sizes that are evenly spaced in the logarithm, and hold the usual 1.3B, 3B and 7B.
_SIZES = ("1", "1.3", "1.6", "2", "2.5", "3", "4", "5", "7", "8.5")
_MOST_SIZES = 100
# In steps of the table of budgets, which has three a decade.
_STEPS_BELOW = 6


@dataclass(frozen=True, eq=False)
class Lab:
    budgets: Array
    served_tokens: Array
    qualities: Array
    sizes: Array
    # Where the budget, served tokens and quality start.
    start: tuple[int, ...]
    within: float
    cluster: Cluster
    # One row for each (budget, served tokens, quality), the last varying fastest.
    best: pd.DataFrame
    # The same, with one row for each size.
    valleys: pd.DataFrame


def build_lab(fit: Fit, budgets: Array, tokens: float, request: Request, cluster: Cluster) -> Lab:
    """`budgets` hold the request's own, and `tokens` are those of the run recommended for it."""
    at = int(np.flatnonzero(budgets == request.flops)[0])
    budgets = budgets[max(at - _STEPS_BELOW, 0) : at + _STEPS_BELOW + 1]
    served = np.union1d(_SERVED * 10.0 ** round(math.log10(tokens)), [request.served_tokens])
    qualities = np.union1d(_QUALITIES, [request.quality])
    axes, chosen = (budgets, served, qualities), (request.flops, request.served_tokens, request.quality)

    best = optima(fit, *np.ix_(*axes), within=request.within)
    possible = best.dropna(subset="tokens")
    best = best.join(
        fit.predict(possible["params"], possible["tokens"] * possible["quality"]).set_axis(possible.index)[
            ["low", "high"]
        ]
    )
    sizes = _round_sizes(possible["params"].min() / 3, possible["params"].max() * 10)
    budget, serving, quality, size = np.ix_(*axes, sizes)
    return Lab(
        *axes,
        sizes,
        start=tuple(int(np.flatnonzero(axis == value)[0]) for axis, value in zip(axes, chosen, strict=True)),
        within=request.within,
        cluster=cluster,
        best=_priced(fit, best, cluster),
        valleys=_priced(fit, valleys(fit, budget, size, serving, quality), cluster),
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
        **fit.reach(params, tokens, flops),
    )
