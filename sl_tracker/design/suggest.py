"""`suggest`: a whole ladder for a new study, or the next runs for one that has points."""

from collections.abc import Iterable
from numbers import Integral, Real

import numpy as np
import pandas as pd

from sl_tracker.design.first_ladder import design_ladder
from sl_tracker.design.next_runs import candidate_points, choose_runs
from sl_tracker.design.suggestion import EXTEND, Suggestion
from sl_tracker.errors import InputError
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.summary import serious_warnings
from sl_tracker.fitting.surface import TokenCost
from sl_tracker.limits import MAX_SUGGESTED_RUNS
from sl_tracker.planning.planner import require_two_variables
from sl_tracker.planning.request import Amount, check_count, read_amount, read_amounts
from sl_tracker.wording import format_flops, format_ratio, format_rough

_TOKENS_PER_PARAM = 20.0
# With no target given, the forecast is wanted this far beyond the largest run.
_DEFAULT_REACH = 10
# With no budget given, the next runs may cost this share of the target, or the study's cost so far if less.
_DEFAULT_SHARE = 0.3

_Target = tuple[float, float]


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
    """Choose the runs to spend compute on: a whole ladder if there are no runs yet, or else the next few.

    Args:
        fit: The study's law so far. With None or a published law, a first ladder is designed.
        flops: The compute to spend. For a study with runs, the default is what it has cost so far, or 30% of
            the target if that is less.
        target_flops: The run to be forecast is the optimum at this budget. For a study with runs, the default
            is ten times its largest.
        target_params, target_tokens: The run to be forecast, given directly.
        runs: The most trunks to start or extend in a study that has runs.
        sizes: The model sizes that you can build.
        decay: The share of each budget that its branch spends decaying.

    Returns:
        The trunks to train, with the budgets at which to branch.

    Raises:
        InputError: A value is wrong, or the compute buys no run.

    Example:
        >>> ladder = sl_tracker.suggest(flops=1e19).runs
        >>> more = sl_tracker.suggest(fit, target_flops=1e19, flops=5e17).runs
    """
    if not isinstance(runs, Integral) or not 1 <= runs <= MAX_SUGGESTED_RUNS:
        raise InputError(f"runs must be a whole number from 1 to {MAX_SUGGESTED_RUNS}, not {runs!r}")
    if not isinstance(decay, Real) or not 0 < decay <= 1:
        raise InputError(
            f"decay is the share of a budget spent decaying, above 0 and at most 1, not {decay!r}"
        )
    if fit is not None:
        require_two_variables(fit)
    budget = None if flops is None else read_amount("flops", flops)
    allowed = None if sizes is None else read_amounts("sizes", sizes)
    if allowed:
        check_count("sizes", *allowed)
    target = _target(fit, target_flops, target_params, target_tokens)
    cost, count = (TokenCost(), FitSettings.count) if fit is None else (fit.cost, fit.settings.count)
    if fit is not None and len(fit.sample):
        target = target or _optimum(fit, _DEFAULT_REACH * fit.sample.flops.max())
        unit, (table, notes) = fit.data_unit, _next_runs(fit, budget, target, allowed, decay, runs)
    elif budget is None:
        raise InputError("with no runs yet, give flops: the compute to spend on the ladder")
    else:
        params, tokens = target or _optimum(fit, budget)
        unit, table = "tokens", design_ladder(budget, max(tokens / params, 1), cost, decay, allowed)
        notes = _ladder_notes(table.iloc[-1], cost(params).item() * tokens if target else None)
    spent = float(table["flops"].sum())
    saved = float(cost(table["params"]) @ table["budgets"].map(sum).to_numpy(float)) - spent
    aim = target or (None, None)
    return Suggestion(table, spent, saved, decay, count, unit, aim[0], aim[1], tuple(notes))


def _target(
    fit: Fit | None, flops: Amount | None, params: Amount | None, tokens: Amount | None
) -> _Target | None:
    if (params is None) != (tokens is None) or (flops is not None and params is not None):
        raise InputError("give the target as target_flops, or as both target_params and target_tokens")
    if params is not None:
        target = read_amount("target_params", params), read_amount("target_tokens", tokens)
        check_count("each of target_params and target_tokens", *target)
        return target
    return None if flops is None else _optimum(fit, read_amount("target_flops", flops))


def _optimum(fit: Fit | None, flops: float) -> _Target:
    if fit is None:
        params = (flops / 6 / _TOKENS_PER_PARAM) ** 0.5
        return params, _TOKENS_PER_PARAM * params
    params = fit.surface.first(1).best_params(np.array([flops])).item()
    return params, flops / fit.cost(params).item()


def _ladder_notes(held_out: pd.Series, target_flops: float | None) -> list[str]:
    ratio = format_rough(held_out["tokens"] / held_out["params"])
    notes = [
        f"The ladder is centred on {ratio} tokens per parameter.",
        "Train the held-out run last, and check it against the forecast of the others.",
        "Every branch must start well after the warm-up.",
    ]
    if target_flops:
        reach = format_ratio(target_flops / held_out["flops"], 3)
        notes.append(f"The target takes {reach} the compute of the held-out run.")
    return notes


def _next_runs(
    fit: Fit, flops: float | None, target: _Target, sizes: tuple[float, ...] | None, decay: float, most: int
) -> tuple[pd.DataFrame, list[str]]:
    params, tokens = target
    notes = ["Uncertainty left is an estimate: the share of today's spread at the target, after each row."]
    if flops is None:
        flops = min(fit.sample.flops.sum(), _DEFAULT_SHARE * fit.cost(params).item() * tokens)
        notes.append(f"No budget was given, so these keep within {format_flops(flops)} FLOPs.")
    candidates = candidate_points(fit, params, tokens, sizes)
    if candidates.empty:
        raise InputError("none of these sizes suits the study's token budgets and corpus; give other sizes")
    runs = choose_runs(fit, candidates, (np.array([params]), np.array([tokens])), flops, most, decay)
    if runs.empty:
        least = (fit.cost(candidates["params"]) * candidates["tokens"]).min()
        raise InputError(
            f"{format_flops(flops)} FLOPs buy no run; set flops to {format_flops(least)} or more"
        )
    if (runs["action"] == EXTEND).any():
        notes.append("To extend a run, resume its trunk from a checkpoint and add the budgets.")
    return runs, [*notes, *serious_warnings(fit)]
