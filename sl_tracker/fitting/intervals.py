"""The level of an interval, and what an interval on a loss is worth in compute."""

import math
from numbers import Real

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.fitting.surface import Surface
from sl_tracker.laws.forms import PARAMS, TOKENS
from sl_tracker.limits import MAX_DRAWS
from sl_tracker.numerics import Array
from sl_tracker.wording import format_level, format_ratio

# The best fit's loss is tabulated at these budgets. A loss beyond either end counts as out of its reach.
_BUDGETS = np.logspace(0, 60, 601)
_MOST_MULTIPLE = 1000


def read_level(level: object, draws: int = 0) -> float:
    """Check the share that an interval should hold, and that any `draws` are enough to place its ends."""
    if not isinstance(level, Real) or not 0 < (share := float(level)) < 1:
        meant = float(level) / 100 if isinstance(level, Real) and 1 < float(level) < 100 else 0.8
        raise InputError(
            f"level is a fraction above 0 and below 1, such as {meant:g} for {format_level(meant)}, "
            f"not {level!r}"
        )
    if 0 < draws < (needed := math.ceil(round(1 / (1 - share), 6))):
        remedy = f"fit it with draws={needed}, or better {min(10 * needed, MAX_DRAWS)}, or ask"
        raise InputError(
            f"a {format_level(share)} interval takes at least {needed:,} draws, and this law has {draws:,}; "
            f"{remedy if needed <= MAX_DRAWS else 'ask'} for a level of at most {1 - 1 / draws:g}"
        )
    return share


def in_compute(surface: Surface, loss: Array, low: Array, high: Array) -> dict[str, Array]:
    """State intervals on a loss as the columns `compute_low` and `compute_high`.

    They are the budgets at which the best fit's frontier reaches `high` and `low`, over the budget at which
    it reaches `loss`. So a run off the frontier is taken to keep its efficiency as it is scaled. The multiple
    is infinite for a loss under the law's floor, and zero for one that is worse than any run's.
    """
    # A law for one N and D has no frontier.
    if surface.size == 1 or not np.any(surface.coefficients.get("A", 1)):
        return {"compute_low": loss * np.nan, "compute_high": loss * np.nan}
    falling = -np.minimum.accumulate(_frontier(surface.first(1)))
    own, less, more = (
        np.interp(-each, falling, np.log(_BUDGETS), left=-np.inf, right=np.inf) for each in (loss, high, low)
    )
    with np.errstate(invalid="ignore"):
        return {"compute_low": np.exp(less - own), "compute_high": np.exp(more - own)}


def _frontier(best: Surface) -> Array:
    """Give the least loss at each budget. A law in N or D alone spends all further compute on that one."""
    if best.law.has_optimum:
        # The loss is flat about the best size, so a rough search finds it well.
        params = best.best_params(_BUDGETS, steps=22)[0]
    elif best.law.scales in ((PARAMS,), (TOKENS,)):
        return np.asarray(best(_BUDGETS, _BUDGETS)[0])
    else:
        params = np.sqrt(_BUDGETS)
    return np.asarray(best(params, _BUDGETS / best.cost(params))[0])


def describe_in_compute(least: float, most: float) -> str:
    """Word `compute_low` and `compute_high`. The text is empty if they are unknown."""
    if math.isnan(least) or math.isnan(most):
        return ""
    if math.isinf(most):
        worst = f"as if {format_ratio(least)} the compute at worst, and at best " if least else "at best "
        return f"{worst}beyond the law's floor"
    return f"as if {compute_range(least, most)} the compute"


def compute_range(least: float, most: float) -> str:
    # Near the floor a multiple grows without bound, and its digits then mean nothing.
    if most > _MOST_MULTIPLE:
        return f"{format_ratio(least)} to over {_MOST_MULTIPLE:,}×"
    if not least:
        return f"up to {format_ratio(most)}"
    # Two digits would show a narrow interval as 1× to 1×.
    digits = 3 if most < 1.2 else 2
    return f"{format_ratio(least, digits)} to {format_ratio(most, digits)}"
