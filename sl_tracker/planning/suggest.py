"""The public `suggest`."""

from collections.abc import Iterable
from numbers import Integral, Real

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.fitting.cost import Cost
from sl_tracker.fitting.optimum import best_params
from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.settings import Settings
from sl_tracker.fitting.summary import data_unit, warnings_on
from sl_tracker.limits import MAX_SUGGESTED_RUNS
from sl_tracker.planning.amounts import Amount, plain_count, positive, positives
from sl_tracker.planning.constraints import require_two_variables
from sl_tracker.planning.ladder import design_ladder
from sl_tracker.planning.next_runs import choose_runs, options_for
from sl_tracker.planning.trunks import EXTEND, Suggestion, totals
from sl_tracker.points.wording import compute, rough, times

RULE_OF_THUMB = 20.0
# With no target given, the forecast is wanted this far beyond the largest run.
_DEFAULT_REACH = 10
# With no budget given, the next runs may cost this share of the target, or what the study did if less.
_DEFAULT_SHARE = 0.3

Target = tuple[float, float]


def suggest(
    fit: Fit | None = None,
    *,
    flops: Amount | None = None,
    target_flops: Amount | None = None,
    target_params: Amount | None = None,
    target_tokens: Amount | None = None,
    runs: int = 5,
    sizes: Iterable[Amount] | None = None,
    decay: float = 0.2,
) -> Suggestion:
    """Which runs to spend `flops` on: a whole ladder if there are no runs yet, else at most `runs` more.

    The target is the run to be forecast: the optimum at `target_flops`, or `target_params` on
    `target_tokens`. `sizes` limits new runs to the models that you can build.
    """
    if not isinstance(runs, Integral) or not 1 <= runs <= MAX_SUGGESTED_RUNS:
        raise InputError(f"runs must be a whole number from 1 to {MAX_SUGGESTED_RUNS}, not {runs!r}")
    if not isinstance(decay, Real) or not 0 < decay <= 1:
        raise InputError(
            f"decay is the share of a budget spent decaying, above 0 and at most 1, not {decay!r}"
        )
    if fit is not None:
        require_two_variables(fit)
    budget = None if flops is None else positive("flops", flops)
    allowed = None if sizes is None else positives("sizes", sizes)
    if allowed:
        plain_count("sizes", *allowed)
    target = _target(fit, target_flops, target_params, target_tokens)
    if fit is None or not len(fit.sample):
        return _first_runs(fit, budget, target, allowed, decay)
    return _next_runs(
        fit, budget, target or _optimum(fit, _DEFAULT_REACH * fit.sample.flops.max()), allowed, decay, runs
    )


def _target(
    fit: Fit | None, flops: Amount | None, params: Amount | None, tokens: Amount | None
) -> Target | None:
    if (params is None) != (tokens is None) or (flops is not None and params is not None):
        raise InputError("give the target as target_flops, or as both target_params and target_tokens")
    if params is not None:
        target = positive("target_params", params), positive("target_tokens", tokens)
        plain_count("each of target_params and target_tokens", *target)
        return target
    return None if flops is None else _optimum(fit, positive("target_flops", flops))


def _optimum(fit: Fit | None, flops: float) -> Target:
    if fit is None:
        params = (flops / 6 / RULE_OF_THUMB) ** 0.5
        return params, RULE_OF_THUMB * params
    params = best_params(fit.surface.first(1), np.array([flops])).item()
    return params, flops / fit.cost(params).item()


def _first_runs(
    law: Fit | None, flops: float | None, target: Target | None, sizes: tuple[float, ...] | None, decay: float
) -> Suggestion:
    if flops is None:
        raise InputError("with no runs yet, give flops: the compute to spend on the ladder")
    cost, count = (Cost(), Settings.count) if law is None else (law.cost, law.settings.count)
    params, tokens = target or _optimum(law, flops)
    runs = design_ladder(flops, max(tokens / params, 1), cost, decay, sizes)
    held_out = runs.iloc[-1]
    notes = [
        f"The ladder is centred on {rough(held_out['tokens'] / held_out['params'])} tokens per parameter.",
        "Train the held-out run last, and check it against the forecast of the others.",
        "Every branch must start well after the warm-up.",
    ]
    if target:
        reach = cost(params).item() * tokens / held_out["flops"]
        notes.append(f"The target takes {times(reach, 3)} the compute of the held-out run.")
    aim = target or (None, None)
    return Suggestion(runs, *totals(runs, cost), decay, count, "tokens", aim[0], aim[1], tuple(notes))


def _next_runs(
    fit: Fit, flops: float | None, target: Target, sizes: tuple[float, ...] | None, decay: float, most: int
) -> Suggestion:
    params, tokens = target
    notes = ["Uncertainty left is an estimate: the share of today's spread at the target, after each row."]
    if flops is None:
        flops = min(fit.sample.flops.sum(), _DEFAULT_SHARE * fit.cost(params).item() * tokens)
        notes.append(f"No budget was given, so these keep within {compute(flops)} FLOPs.")
    options = options_for(fit, params, tokens, sizes)
    if options.empty:
        raise InputError("none of these sizes suits the study's token budgets and corpus; give other sizes")
    runs = choose_runs(fit, options, (np.array([params]), np.array([tokens])), flops, most, decay)
    if runs.empty:
        least = (fit.cost(options["params"]) * options["tokens"]).min()
        raise InputError(f"{compute(flops)} FLOPs buy no run; set flops to {compute(least)} or more")
    if (runs["action"] == EXTEND).any():
        notes.append("To extend a run, resume its trunk from a checkpoint and add the budgets.")
    count, unit = fit.settings.count, data_unit(fit)
    return Suggestion(runs, *totals(runs, fit.cost), decay, count, unit, *target, (*notes, *warnings_on(fit)))
