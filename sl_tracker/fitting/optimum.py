"""The compute-optimal split of a budget between model size and tokens."""

from dataclasses import dataclass

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.fitting.search import minimize
from sl_tracker.fitting.surface import Surface
from sl_tracker.laws.forms import Array, Law


@dataclass(frozen=True)
class Optimum:
    flops: float
    params: float
    params_low: float
    params_high: float
    tokens: float
    tokens_low: float
    tokens_high: float
    loss: float
    low: float
    high: float
    reach_params: float
    reach_tokens: float
    reach_flops: float
    bet: bool


def has_optimum(law: Law) -> bool:
    return len(law.variables) > 1


def require_optimum(law: Law) -> None:
    if not has_optimum(law):
        raise InputError(
            f"the {law.name} law has one variable, so it cannot trade model size against tokens; "
            "use a law in both"
        )


def best_params(surface: Surface, flops: Array) -> Array:
    """The size with the least loss at each budget, for each row of the surface."""
    require_optimum(surface.law)
    # From one parameter to the size that can afford a single token.
    largest = np.maximum(flops / 6 / np.exp(surface.cost.lasting), 2)
    return minimize(lambda size: surface(size, flops / surface.cost(size)), 1 + 0 * flops, largest)
