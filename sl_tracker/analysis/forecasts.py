"""What an analysis forecasts: a run for each budget, a grid beyond the data, and the scores."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.fitting.repeated_data import TrainingData
from sl_tracker.fitting.result import Fit, forecast_runs
from sl_tracker.fitting.run_findings import reach_columns
from sl_tracker.laws.forms import FLOPS, PARAMS, SCALES, TOKENS
from sl_tracker.limits import MAX_SIZE
from sl_tracker.numerics import Array
from sl_tracker.planning.cluster import cluster_for
from sl_tracker.planning.held_scales import held_scales
from sl_tracker.planning.planner import budget_of, make_plan
from sl_tracker.planning.request import PlanRequest
from sl_tracker.scores.pass_at_k import Sampling, SamplingComparison, fit_sampling, pass_columns
from sl_tracker.scores.score_columns import score_names
from sl_tracker.scores.score_curve import ScoreCurve, fit_score, scores_at

_DEFAULT_REACH = 10
# The table of budgets goes this many times past the target.
_HORIZON = 100
_EXTRAPOLATIONS = np.array([1, 3, 10, 30, 100])
# A law in one variable has no optimum, so its largest run is scaled along that variable instead.
_GROWTH_OF_SIZE = {PARAMS: 1.0, TOKENS: 0.0, FLOPS: 0.5}

_MOST_SCORES = 20
_MOST_TASKS = 3
_COLUMNS = ["name", "score", "score_low", "score_high", "best_measured", "steps", "step_rate", "problem"]


def has_scale(fit: Fit) -> bool:
    """Tell whether the law says anything of scale. It does not if it holds both N and D."""
    return len(held_scales(fit)) < 2


def can_plan(fit: Fit) -> bool:
    return fit.law.has_optimum or bool(held_scales(fit))


def default_target(fit: Fit) -> float:
    """Choose a round budget near ten times the largest run, or the only one that the law holds for."""
    if not has_scale(fit):
        return float(fit.cost(held_scales(fit)["params"]) * held_scales(fit)["tokens"])
    return float(f"{_DEFAULT_REACH * fit.sample.flops.max():.0e}")


def target_flops(fit: Fit, flops: float | None, request: PlanRequest) -> float:
    """Give an analysis's budget: what its goal takes, what its hours or money buy, or else `flops`."""
    if request.has_goal and can_plan(fit):
        plan = make_plan(fit, request)
        return plan.flops + plan.serving_flops
    budget = budget_of(request, cluster_for(fit.points, request))
    return budget if math.isfinite(budget) else flops or default_target(fit)


def runs_by_budget(fit: Fit, flops: Array) -> pd.DataFrame:
    """Give the run to train at each budget, with its forecast."""
    if fit.law.has_optimum:
        return fit.ridge(flops)
    (scale,), sample = fit.law.scales, fit.sample
    largest = sample.inputs[scale.column].argmax()
    params = sample.params[largest] * (flops / sample.flops[largest]) ** _GROWTH_OF_SIZE[scale]
    return fit.predict(params, sample.tokens[largest] if scale == PARAMS else flops / fit.cost(params))


def round_budgets(fit: Fit, target: float) -> Array:
    """List the target and round budgets (1, 2, 5, 10…) from the smallest run to well past the target."""
    low = min(fit.sample.flops.min(), target) / 2.5
    high = min(max(fit.sample.flops.max(), target) * _HORIZON, MAX_SIZE)
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    budgets = np.array([float(f"{factor}e{exponent}") for exponent in exponents for factor in (1, 2, 5)])
    return np.union1d(budgets[(budgets >= low) & (budgets <= high)], [target])


def along_own_variable(fit: Fit, runs: pd.DataFrame) -> pd.DataFrame:
    """Blank the quantities that a law in one variable does not know, which only served to evaluate it."""
    if fit.law.has_optimum:
        return runs
    unknown = {scale.column: np.nan for scale in SCALES if scale not in fit.law.scales}
    runs = runs.assign(**unknown)
    params, tokens, flops = (runs[scale.column].to_numpy() for scale in SCALES)
    return runs.assign(**reach_columns(fit, params, tokens, flops))


def extrapolations(fit: Fit, request: PlanRequest, data: TrainingData) -> pd.DataFrame:
    """Forecast up to a hundred times the largest size and the longest budget, within the constraints."""
    params, tokens = (fit.sample.inputs[scale.column].max() * _EXTRAPOLATIONS for scale in (PARAMS, TOKENS))
    if fit.law.scales == (FLOPS,):
        return along_own_variable(fit, runs_by_budget(fit, fit.sample.flops.max() * _EXTRAPOLATIONS))
    if not fit.law.has_optimum:
        return along_own_variable(fit, fit.predict(params, tokens))
    sizes = np.unique(np.minimum(request.params or params, request.max_params or np.inf))
    if ratio := request.tokens_per_param:
        sizes = np.unique(np.minimum(sizes, request.max_tokens / ratio))
        return forecast_runs(fit, sizes, ratio * sizes, data)
    tokens = np.unique(np.minimum(tokens, request.max_tokens))
    return forecast_runs(fit, np.repeat(sizes, len(tokens)), np.tile(tokens, len(sizes)), data)


@dataclass(frozen=True, eq=False)
class ScoreForecasts:
    """The recommended run's scores, and sampling set against size. Each part is empty without such data."""

    # There is a row for each score. Where `problem` holds a sentence, the numbers are NaN.
    forecasts: pd.DataFrame
    # Only the scores that can be forecast have a curve.
    curves: list[ScoreCurve]
    # Each task's pass@k, with one sample of the largest model set against many of a smaller one.
    sampling: list[tuple[Sampling, SamplingComparison]]
    # These sentences say what is not shown, and why.
    remarks: list[str]


def forecast_scores(fit: Fit, loss: Array) -> ScoreForecasts:
    """Forecast each score from the recommended run's `loss` in each draw. A bad column loses only its own."""
    names, tasks = score_names(fit), list(pass_columns(fit))
    rows: list[dict[str, object]] = []
    curves, sampling, remarks = [], [], []
    for name in names[:_MOST_SCORES]:
        try:
            curve = fit_score(fit, name)
        except InputError as error:
            rows.append({"name": name, "problem": str(error)})
            continue
        best = curve.points["score"].max() if curve.best > curve.worst else curve.points["score"].min()
        row = {"name": name, "best_measured": best, "steps": curve.steps, "problem": curve.refusal}
        rows.append(row | {key: values.item() for key, values in scores_at(curve, loss).items()})
        curves += [] if curve.refusal else [curve]
    for task in tasks[:_MOST_TASKS]:
        try:
            fitted = fit_sampling(fit, task)
            sampling.append((fitted, fitted.against_largest))
        except InputError as error:
            remarks.append(f"No forecast of pass@k: {error}.")
    if rest := names[_MOST_SCORES:] + tasks[_MOST_TASKS:]:
        remarks.append(
            f"{len(rest):,} more, from {rest[0]} on, are not shown; ask sl-tracker predict for them."
        )
    return ScoreForecasts(pd.DataFrame(rows, columns=_COLUMNS), curves, sampling, remarks)
