"""Tabulates a law, so that the report's budget lab can answer for any budget as `plan` does.

The page holds no law. It interpolates in these tables, which works for a law of any form.
"""

from dataclasses import dataclass, replace

import numpy as np

from sl_tracker.fitting.result import Fit
from sl_tracker.numerics import Array, interval
from sl_tracker.planning.planner import tradeoff_for
from sl_tracker.planning.plans import Plan
from sl_tracker.planning.request import PlanRequest
from sl_tracker.planning.tradeoff import Tradeoff

# The lab answers for budgets in this range of FLOPs.
BUDGETS = (1e3, 1e30)
# Knots are powers of ten, from a little under one parameter or token to what the largest budget could buy.
_FIRST, _LAST = -1, 31
# The best fit is cheap to tabulate, and its knots are close, since the floor of a valley is very flat.
_LAW_KNOTS = np.linspace(_FIRST, _LAST, 6 * (_LAST - _FIRST) + 1)
# Intervals need every draw. Their knots are this close near the data, and spread out away from it.
_NEAR_STEP, _SPREADING, _FAR_STEP = 0.125, 1.07, 1.0
_NUDGE = 1.01
# This many losses are computed at a time, which bounds memory however many draws there are.
_BATCH = 50_000


@dataclass(frozen=True, eq=False)
class Tables:
    """Values by name, each with a row for every knot in N and a column for every knot in D.

    A value is NaN where no budget of the lab could come near.
    """

    params: Array
    tokens: Array
    values: dict[str, Array]


@dataclass(frozen=True, eq=False)
class BudgetLab:
    """The best fit's `log_loss` on fresh data, and the tables of the intervals.

    There is one regime unless the corpus is limited. Then the first is for runs that stay within it, and the
    second for those that repeat it. Each has its trade-off, and tables of how far the ends of two intervals
    lie from the best fit, in logs. `low` and `high` are for the loss. `gain_low` and `gain_high` are for what
    1% more parameters gain over what 1% more tokens gain, which is what decides the best size.
    """

    law: Tables
    regimes: list[tuple[Tradeoff, Tables]]


def build_lab(fit: Fit, request: PlanRequest, plan: Plan) -> BudgetLab:
    """Tabulate the law under a request's limits on data. The knots are closest from the data to `plan`."""
    with np.errstate(all="ignore"):
        log_loss = np.log(fit.surface.first(1)(10 ** _LAW_KNOTS[:, None], 10**_LAW_KNOTS))
        log_loss[~_reachable(_LAW_KNOTS, _LAW_KNOTS, 4)] = np.nan
        tradeoffs = [tradeoff_for(fit, request)[0]]
        if corpus := tradeoffs[0].corpus:
            tradeoffs.insert(0, replace(tradeoffs[0], corpus=corpus.at_full_size()))
        params = _knots(fit.sample.params, plan.params)
        tokens = _knots(fit.sample.tokens / request.quality, plan.tokens, request.unique_tokens)
        regimes = [(tradeoff, _intervals(tradeoff, params, tokens)) for tradeoff in tradeoffs]
    return BudgetLab(Tables(_LAW_KNOTS, _LAW_KNOTS, {"log_loss": log_loss}), regimes)


def _knots(measured: Array, planned: float, corpus: float | None = None) -> Array:
    ends = np.log10([measured.min(), measured.max(), planned, corpus or planned])
    low, high = ends.min(), ends.max() + 1
    knots = [float(_FIRST)]
    while knots[-1] < _LAST:
        away = max(low - knots[-1], knots[-1] - high, 0)
        step = min(_NEAR_STEP + (_SPREADING - 1) * away, _FAR_STEP)
        # Repeats lose their worth within two decades of the corpus's size.
        repeating = corpus and -0.25 < knots[-1] - np.log10(corpus) < 2.25
        knots.append(knots[-1] + (step / 2 if repeating else step))
    return np.round(knots, 3)


def _reachable(params: Array, tokens: Array, neighbours: int) -> np.ndarray:
    """Mark the cells that an affordable run is interpolated from, with so many knots on each side of it."""
    earlier = (knots[np.maximum(np.arange(len(knots)) - neighbours, 0)] for knots in (params, tokens))
    return np.asarray(np.add.outer(*earlier) <= _LAST + 1)


def _intervals(tradeoff: Tradeoff, params: Array, tokens: Array) -> Tables:
    rows, columns = np.nonzero(_reachable(params, tokens, 2))
    ends = np.full((4, len(params), len(tokens)), np.nan)
    stride = max(1, _BATCH // tradeoff.surface.size)
    for first in range(0, len(rows), stride):
        row, column = rows[first : first + stride], columns[first : first + stride]
        size, data = 10 ** params[row], 10 ** tokens[column]
        loss = tradeoff.loss(size, data)
        gains = loss - tradeoff.loss(size * _NUDGE, data), loss - tradeoff.loss(size, data * _NUDGE)
        # Far from any valley a gain is lost in rounding.
        from_size, from_data = (np.maximum(gain, 1e-16 * loss) for gain in gains)
        ends[:, row, column] = [
            np.log(end / best) for best, *both in map(interval, (loss, from_size / from_data)) for end in both
        ]
    return Tables(params, tokens, dict(zip(("low", "high", "gain_low", "gain_high"), ends, strict=True)))
