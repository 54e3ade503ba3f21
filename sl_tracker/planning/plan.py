"""The public `plan`."""

from dataclasses import replace
from typing import Any

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.fitting.result import Fit
from sl_tracker.laws.forms import Array
from sl_tracker.planning import nearest
from sl_tracker.planning.answer import answer
from sl_tracker.planning.choice import Choice
from sl_tracker.planning.cluster import Cluster, cluster_for
from sl_tracker.planning.constraints import tradeoff_for
from sl_tracker.planning.request import Request
from sl_tracker.planning.result import Impossible, Plan
from sl_tracker.planning.targets import Scale

# A share of the loss that nobody would double a budget to gain.
_NEGLIGIBLE = 1e-4


def plan(fit: Fit, **constraints: Any) -> Plan:
    """The run to launch: the lowest loss for a budget, or the fewest FLOPs for a goal.

    Budgets are `flops`, `gpus` with `hours`, and `dollars`; goals are `loss`, `score` and `match`. They
    combine with `params`, `max_params`, `tokens_per_param`, `served_tokens`, `unique_tokens`, `max_epochs`
    and `quality`; `gpu`, `mfu` and `price` describe the hardware. See `Request`.
    """
    request = Request.of(constraints)
    tradeoff, repetition = tradeoff_for(fit, request)
    cluster = cluster_for(fit, request.gpu, request.gpus, request.mfu, request.price)
    scale = Scale.of(fit, request)
    budget, goal = _budget(request, cluster), _goal(fit, request, scale)
    choice = Choice(tradeoff, budget) if goal is None else Choice(tradeoff, goal=goal)
    choice = _fresh_if_nothing_repeats(choice)
    obstacles = []
    if np.isnan(tradeoff.largest_run()[1]).all():
        reason, choice = nearest.too_few_tokens(choice)
        obstacles.append(reason)
    if not choice.possible:
        reason, choice = (
            nearest.below_smallest_run(choice) if goal is None else nearest.under_floor(choice, request)
        )
        obstacles.append(reason)
    if not choice.possible:
        raise InputError("; ".join(obstacles))
    if goal is not None and choice.spent(*choice.run) > budget:
        reason, choice = nearest.beyond_budget(choice, budget)
        obstacles = obstacles or [reason]
    choice, remarks = _without_idle_compute(choice)
    result = answer(fit, request, choice, cluster, repetition, scale, remarks)
    if obstacles:
        raise Impossible("; ".join(obstacles), result)
    return result


def _budget(request: Request, cluster: Cluster) -> float:
    gpu_hours = min((request.hours or np.inf) * cluster.gpus, (request.dollars or np.inf) / cluster.price)
    return min(request.flops or np.inf, gpu_hours * cluster.flops_per_gpu_hour)


def _goal(fit: Fit, request: Request, scale: Scale | None) -> Array | None:
    """A model to match has its own loss in each draw, so that errors which the two share cancel."""
    if request.match is not None:
        return fit.surface(*request.match)
    if request.score is not None and scale is not None:
        return scale.loss_for(request.score[scale.name])
    return None if request.loss is None else np.array([[request.loss]])


def _fresh_if_nothing_repeats(choice: Choice) -> Choice:
    """The repeated-data law discounts a large model even in its first epoch, which the fresh law covers."""
    if (corpus := choice.tradeoff.corpus) is None:
        return choice
    fresh = replace(choice, tradeoff=replace(choice.tradeoff, corpus=corpus.at_full_size()))
    trial = Choice(fresh.tradeoff.first(1), choice.budget, None if choice.goal is None else choice.goal[:1])
    return fresh if trial.run[1] < 0.999 * corpus.unique_tokens else choice


def _without_idle_compute(choice: Choice) -> tuple[Choice, tuple[str, ...]]:
    """Once limited data or size has run its course, more compute buys nothing and is better kept."""
    best = choice.tradeoff.first(1)
    if choice.goal is not None or (best.corpus is None and best.sizes is None and not best.caps_size):
        return choice, ()
    loss = best.loss(*choice.run) * (1 + _NEGLIGIBLE)
    half = Choice(best, choice.spent(*choice.run).item() / 2)
    if not half.possible or best.loss(*half.run) > loss:
        return choice, ()
    enough = Choice(best, goal=loss)
    remark = (
        "The limits on size or data bind, not the budget: more compute than this would not lower the loss."
    )
    return Choice(choice.tradeoff, enough.spent(*enough.run).item()), (remark,)
