"""The planner's answers for the target budget."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from sl_tracker.analysis.lab import Lab, build_lab
from sl_tracker.errors import InputError
from sl_tracker.fitting.result import Fit
from sl_tracker.laws.forms import Array
from sl_tracker.planning.measured import corpus_size
from sl_tracker.planning.plan import plan
from sl_tracker.planning.request import BUDGETS, GOALS, Request
from sl_tracker.planning.result import Plan
from sl_tracker.planning.suggest import suggest
from sl_tracker.planning.trunks import Suggestion

T = TypeVar("T")

_OTHER_SIZES = (0.1, 0.3, 1, 3, 10)
# Multiples of the recommended run's own tokens.
_SERVED = (1, 10, 100)
_SHAPE = ("params", "max_params", "tokens_per_param")


@dataclass(frozen=True, eq=False)
class Answers:
    """Where a question has no answer, the planner's reason stands in its place."""

    plan: Plan
    lab: Lab
    next_runs: Suggestion | str
    # A plan whose candidates are smaller and larger models on the same budget.
    other_sizes: Plan | str
    # By served tokens, the cheapest way to the recommended run's loss.
    serving: dict[float, Plan | str]
    # None unless the runs recorded a corpus that the recommended run would exhaust.
    limited_data: Plan | str | None


def answer_all(fit: Fit, flops: float, budgets: Array, request: Mapping[str, Any]) -> Answers:
    if named := [name for name in (*BUDGETS, *GOALS) if request.get(name) is not None]:
        raise InputError(f"an analysis is made for one budget, given as flops; ask plan about {named[0]}")
    asked = {**request, "flops": flops}
    best = plan(fit, **asked)
    free = {name: value for name, value in asked.items() if name not in _SHAPE}
    sizes = [_round(factor * best.params) for factor in _OTHER_SIZES]
    same_loss = free | {"flops": None, "loss": best.loss}
    corpus = corpus_size(fit)
    exhausted = best.epochs is None and best.tokens > corpus > 0
    return Answers(
        plan=best,
        lab=build_lab(fit, budgets, best.tokens, Request.of(asked), best.hardware),
        next_runs=_or_reason(suggest, fit, {"target_params": best.params, "target_tokens": best.tokens}),
        other_sizes=_or_reason(plan, fit, free | {"params": sizes}),
        serving={
            served: _or_reason(plan, fit, same_loss | {"served_tokens": served})
            for served in (float(f"{factor * best.tokens:.0e}") for factor in _SERVED)
        },
        limited_data=_or_reason(plan, fit, asked | {"unique_tokens": corpus}) if exhausted else None,
    )


def _round(size: float) -> float:
    return float(f"{size:.3g}")


def _or_reason(question: Callable[..., T], fit: Fit, keywords: Mapping[str, Any]) -> T | str:
    try:
        return question(fit, **keywords)
    except InputError as error:
        return str(error)
