"""Turns a plan's N and D into the one run to launch."""

import math
from dataclasses import replace

from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.planning.launch import Recipe
from sl_tracker.planning.plans import Plan
from sl_tracker.planning.request import PlanRequest

# Sweeps have not found the rate for a run if its interval spans more than this factor.
_VAGUE = 8


def with_launch(plan: Plan, fit: FittedLaw, request: PlanRequest) -> Plan:
    """Add the run's shape and settings, and the sentences that say where they come from.

    The run takes no more FLOPs and no more tokens than the plan does.
    """
    recipe = Recipe.of(fit, request.given)
    tuned = {name: setting.value for name, setting in plan.tuning.items()} | plan.inputs | plan.at
    if "batch_tokens" in tuned and not recipe.tokens_per_step:
        recipe = replace(recipe, tokens_per_step=recipe.whole_batch(tuned["batch_tokens"]))
    if "warmup_steps" in tuned and recipe.warmup_steps is None:
        recipe = replace(recipe, warmup_steps=round(tuned["warmup_steps"]))
    offered = min(recipe.names, key=lambda params: abs(params - plan.params), default=plan.params)
    if (params := recipe.buildable(offered, request.max_params or math.inf)) is None:
        return _unlaunchable(plan, "no transformer near its size is at most half embedding")
    tokens = min(plan.tokens, plan.flops / fit.cost(params).item())
    pace = recipe.pace(params, tokens)
    if not (budgets := pace.budgets([tokens])):
        return _unlaunchable(
            plan,
            f"{tokens / pace.tokens_per_step:,.0f} steps of {pace.tokens_per_step:,} {plan.unit} are too few "
            f"for a warm-up of {pace.warmup_steps:,}; give a smaller tokens_per_step or warmup_steps",
        )
    lr = float(f"{tuned['lr']:.3g}") if "lr" in tuned else recipe.rate(params, tokens)
    notes = recipe.sources(tuned)
    # A rate that is too low costs a little, and one that is too high costs the run.
    if _is_rate_in_doubt(plan) and (followed := recipe.rate(params, tokens)) < lr:
        lr = followed
        notes.append(
            "The sweeps leave the best learning rate at this size in doubt, so the launch has the lower one "
            "that the study's own runs give, carried on by size. A sweep of a larger model would settle it."
        )
    launch = recipe.launch(params, pace, lr, budgets)
    return replace(plan, launch=launch, assumptions=(*plan.assumptions, *notes))


def _is_rate_in_doubt(plan: Plan) -> bool:
    """A rate that is an input of the law is never replaced, since the forecast holds only at that rate."""
    swept = None if "lr" in plan.inputs | plan.at else plan.tuning.get("lr")
    return swept is not None and (bool(swept.edge) or swept.high > _VAGUE * swept.low)


def _unlaunchable(plan: Plan, reason: str) -> Plan:
    return replace(
        plan, assumptions=(*plan.assumptions, f"This plan has no launch settings, since {reason}.")
    )
