"""Why a request cannot be met, and the nearest one that can."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sl_tracker.fitting.search import solve
from sl_tracker.planning.choice import Choice
from sl_tracker.planning.corpus import Corpus
from sl_tracker.planning.request import Request
from sl_tracker.planning.tradeoff import VAST, Tradeoff
from sl_tracker.points.wording import compute, ranged, size


def beyond_budget(choice: Choice, budget: float) -> tuple[str, Choice]:
    """For a goal that can be reached, but not on `budget`."""
    assert choice.goal is not None
    needed = choice.spent(*choice.run).item()
    reason = (
        f"a loss of {choice.goal[0].item():.4g} takes {compute(needed)} FLOPs, "
        f"{needed / budget:.3g}× the budget of {compute(budget)}"
    )
    affordable = Choice(choice.tradeoff, budget)
    return reason, affordable if affordable.possible else choice


def below_smallest_run(choice: Choice) -> tuple[str, Choice]:
    """For a budget that no allowed run fits in."""
    tradeoff = choice.tradeoff
    params = 1.0 if tradeoff.sizes is None else float(tradeoff.sizes.min())
    # With the ratio free, the run offered spends on training what the budget was.
    tokens = params * (tradeoff.tokens_per_param or 0) or max(
        choice.budget / tradeoff.surface.cost(params).item(), 1
    )
    least = choice.spent(params, min(tokens, tradeoff.max_tokens)).item()
    serving = tradeoff.serving_flops(params).item()
    need = (
        f"serving alone takes {compute(serving)}" if serving > choice.budget else f"it takes {compute(least)}"
    )
    reason = (
        f"{compute(choice.budget)} FLOPs are too few for the smallest model allowed, {size(params)}: {need}"
    )
    return reason, replace(choice, budget=least * (1 + 1e-9))


def too_few_tokens(choice: Choice) -> tuple[str, Choice]:
    """For sizes whose fixed ratio asks for more tokens than the epochs allow."""
    tradeoff = choice.tradeoff
    reason = (
        f"at {tradeoff.tokens_per_param:g} tokens per parameter every size needs more than "
        f"the {size(tradeoff.max_tokens)} tokens allowed"
    )
    return reason, replace(choice, tradeoff=replace(tradeoff, sizes=None))


def under_floor(choice: Choice, request: Request) -> tuple[str, Choice]:
    """For a goal that no amount of compute reaches. The run offered comes `within` of what can be."""
    assert choice.goal is not None
    goal, limited = choice.goal[0].item(), choice.tradeoff.first(1)
    surface = choice.tradeoff.surface
    law_floor, *ends = np.ravel(surface.interval(surface(VAST, VAST))).tolist()
    floor = _floor(limited)
    if goal <= law_floor:
        reason = (
            f"a loss of {goal:.4g} is under the law's floor of {ranged('{:.4g}'.format, law_floor, *ends)}"
        )
        if floor > law_floor + request.within:
            reason += f", and these limits stop it at {floor:.4g}"
    else:
        reason = f"a loss of {goal:.4g} is out of reach: these limits stop it at {floor:.4g}"
        reason += f"; it needs {_needs(limited, request, goal)}"
    return reason, replace(choice, goal=np.array([[floor + request.within]]))


def _floor(tradeoff: Tradeoff) -> float:
    return float(np.nanmin(tradeoff.loss(*tradeoff.largest_run())))


def _needs(limited: Tradeoff, request: Request, goal: float) -> str:
    """Each limit that would be enough to lift alone; if none is, both."""

    def with_params(params: float) -> float:
        return _floor(replace(limited, sizes=None, max_params=params))

    def with_corpus(unique: float) -> float:
        assert limited.corpus is not None
        suited = Corpus.published(limited.surface, unique, request.quality).suited_params
        corpus = replace(limited.corpus, unique_tokens=unique, suited_params=suited)
        most = min(unique * (request.max_epochs or VAST), VAST)
        return _floor(replace(limited, corpus=corpus, max_tokens=most))

    def least(floor_with: Callable[[float], float], start: float) -> float:
        return float(solve(lambda amount: np.array(floor_with(float(amount)) - goal), start, VAST, steps=20))

    needs = {"parameters": least(with_params, 1)}
    if request.unique_tokens is not None:
        needs["unique tokens"] = least(with_corpus, request.unique_tokens)
    enough = [f"more than {size(amount)} {name}" for name, amount in needs.items() if np.isfinite(amount)]
    return " or ".join(enough) or "both a larger model and more unique tokens"
