"""Explains why a request cannot be met, and finds the nearest one that can."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.fitting.repeated_data import Corpus
from sl_tracker.numerics import find_root, interval
from sl_tracker.planning.request import PlanRequest
from sl_tracker.planning.tradeoff import UNLIMITED, Solution, Tradeoff
from sl_tracker.points.sizes import format_size
from sl_tracker.wording import format_flops, with_interval


def nearest_possible(solution: Solution, request: PlanRequest, budget: float) -> tuple[list[str], Solution]:
    """Give what stands in the way of the request, if anything does, and the nearest solution that exists."""
    obstacles, has_goal = [], solution.goal is not None
    if np.isnan(solution.tradeoff.largest_run()[1]).all():
        reason, solution = _too_few_tokens(solution)
        obstacles.append(reason)
    if not solution.possible:
        reason, solution = _under_floor(solution, request) if has_goal else _below_smallest_run(solution)
        obstacles.append(reason)
    if not solution.possible:
        raise InputError("; ".join(obstacles))
    if has_goal and solution.spent > budget:
        reason, solution = _beyond_budget(solution, budget)
        obstacles = obstacles or [reason]
    return obstacles, solution


def _beyond_budget(solution: Solution, budget: float) -> tuple[str, Solution]:
    """Handle a goal that can be reached, but not on `budget`."""
    assert solution.goal is not None
    needed = solution.spent
    reason = (
        f"a loss of {solution.goal[0].item():.4g} takes {format_flops(needed)} FLOPs, "
        f"{needed / budget:.3g}× the budget of {format_flops(budget)}"
    )
    affordable = Solution(solution.tradeoff, budget)
    return reason, affordable if affordable.possible else solution


def _below_smallest_run(solution: Solution) -> tuple[str, Solution]:
    """Handle a budget that no allowed run fits in."""
    tradeoff = solution.tradeoff
    params = 1.0 if tradeoff.sizes is None else float(tradeoff.sizes.min())
    # If the ratio is free, the run that is offered spends the whole of the given budget on training.
    tokens = params * (tradeoff.tokens_per_param or 0) or max(
        solution.budget / tradeoff.surface.cost(params).item(), 1
    )
    least = tradeoff.total_flops(params, min(tokens, tradeoff.max_tokens)).item()
    serving = tradeoff.serving_flops(params).item()
    need = (
        f"serving alone takes {format_flops(serving)}"
        if serving > solution.budget
        else f"it takes {format_flops(least)}"
    )
    reason = (
        f"{format_flops(solution.budget)} FLOPs are too few for the smallest model allowed, "
        f"{format_size(params)}: {need}"
    )
    return reason, replace(solution, budget=least * (1 + 1e-9))


def _too_few_tokens(solution: Solution) -> tuple[str, Solution]:
    """Handle sizes whose fixed ratio asks for more tokens than the epochs allow."""
    tradeoff = solution.tradeoff
    reason = (
        f"at {tradeoff.tokens_per_param:g} tokens per parameter every size needs more than "
        f"the {format_size(tradeoff.max_tokens)} tokens allowed"
    )
    return reason, replace(solution, tradeoff=replace(tradeoff, sizes=None))


def _under_floor(solution: Solution, request: PlanRequest) -> tuple[str, Solution]:
    """Handle a goal that no amount of compute reaches. The run offered comes `within` of the floor."""
    assert solution.goal is not None
    goal, limited = solution.goal[0].item(), solution.tradeoff.first(1)
    surface, level = solution.tradeoff.surface, solution.tradeoff.level
    law_floor, low, high = np.ravel(interval(surface(UNLIMITED, UNLIMITED), level)).tolist()
    floor = _floor(limited)
    if goal <= law_floor:
        reason = (
            f"a loss of {goal:.4g} is under the law's floor of "
            f"{with_interval('{:.4g}'.format, law_floor, low, high, level)}"
        )
        if floor > law_floor + request.within:
            reason += f", and these limits stop it at {floor:.4g}"
    else:
        reason = f"a loss of {goal:.4g} is out of reach: these limits stop it at {floor:.4g}"
        reason += f"; it needs {_needs(limited, request, goal)}"
    return reason, replace(solution, goal=np.array([[floor + request.within]]))


def _floor(tradeoff: Tradeoff) -> float:
    return float(np.nanmin(tradeoff.loss(*tradeoff.largest_run())))


def _needs(limited: Tradeoff, request: PlanRequest, goal: float) -> str:
    """Name each limit that it would be enough to lift, or both if neither is enough alone."""

    def with_params(params: float) -> float:
        return _floor(replace(limited, sizes=None, max_params=params))

    def with_corpus(unique: float) -> float:
        assert limited.corpus is not None
        suited = Corpus.published(limited.surface, unique, request.quality).suited_params
        corpus = replace(limited.corpus, unique_tokens=unique, suited_params=suited)
        most = min(unique * (request.max_epochs or UNLIMITED), UNLIMITED)
        return _floor(replace(limited, corpus=corpus, max_tokens=most))

    def least(floor_with: Callable[[float], float], start: float) -> float:
        return float(
            find_root(lambda amount: np.array(floor_with(float(amount)) - goal), start, UNLIMITED, steps=20)
        )

    needs = {"parameters": least(with_params, 1)}
    if request.unique_tokens is not None:
        needs["unique tokens"] = least(with_corpus, request.unique_tokens)
    enough = [
        f"more than {format_size(amount)} {name}" for name, amount in needs.items() if np.isfinite(amount)
    ]
    return " or ".join(enough) or "both a larger model and more unique tokens"
