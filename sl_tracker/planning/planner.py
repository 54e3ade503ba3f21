"""`plan`: the lowest loss for a budget, or the fewest FLOPs for a goal."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sl_tracker.curves.law import CurveLaw
from sl_tracker.curves.of_study import curve_law_beside
from sl_tracker.curves.schedules import Schedule
from sl_tracker.errors import InputError
from sl_tracker.fitting.at_inputs import At
from sl_tracker.fitting.findings import Findings
from sl_tracker.fitting.intervals import in_compute, read_level
from sl_tracker.fitting.repeated_data import TrainingData
from sl_tracker.fitting.result import Fit, require_fit
from sl_tracker.fitting.run_findings import findings_on, reach_columns
from sl_tracker.fitting.summary import describe_sources
from sl_tracker.fitting.surface import require_optimum
from sl_tracker.limits import DEFAULT_LEVEL
from sl_tracker.numerics import Array
from sl_tracker.planning.cluster import Cluster, cluster_for
from sl_tracker.planning.expected_curve import with_curve
from sl_tracker.planning.held_scales import FixedTokens, held_scales, within_held_scales
from sl_tracker.planning.hyperparameters import tune_settings
from sl_tracker.planning.input_choice import InputChoice
from sl_tracker.planning.nearest_plan import nearest_possible
from sl_tracker.planning.plan_launch import with_launch
from sl_tracker.planning.plan_notes import assumptions_of, conditions_of, idle_compute, sweep_edges
from sl_tracker.planning.plans import Impossible, MatchedModel, Plan
from sl_tracker.planning.request import INPUT_KEYWORDS, Amount, PlanRequest
from sl_tracker.planning.score_targets import ScoreTarget
from sl_tracker.planning.tradeoff import UNLIMITED, Solution, Tradeoff
from sl_tracker.sources.tables import TableSource

# Nobody would double a budget to gain this share of the loss.
NEGLIGIBLE = 1e-4


def plan(
    fit: Fit,
    *,
    flops: Amount | None = None,
    hours: Amount | None = None,
    dollars: Amount | None = None,
    loss: Amount | None = None,
    score: Mapping[str, float] | None = None,
    match: Sequence[Amount] | None = None,
    chance: float | None = None,
    score_ceiling: float | None = None,
    steps: int | None = None,
    params: Amount | Iterable[Amount] | None = None,
    max_params: Amount | None = None,
    tokens_per_param: Amount | None = None,
    served_tokens: Amount = 0.0,
    unique_tokens: Amount | None = None,
    max_epochs: Amount | None = None,
    repetition: str | None = None,
    quality: Amount = 1.0,
    within: Amount = 0.01,
    gpu: Amount | None = None,
    gpus: Amount | None = None,
    mfu: Amount | None = None,
    price: Amount | None = None,
    at: At | None = None,
    bounds: Mapping[str, Sequence[float | None]] | None = None,
    domain_tokens: Mapping[str, Amount] | None = None,
    max_total_params: Amount | None = None,
    extrapolate: bool = False,
    sizes: Iterable[Amount] | Mapping[Any, Amount] | None = None,
    vocabulary: Amount | None = None,
    context: Amount | None = None,
    tokens_per_step: Amount | None = None,
    warmup_steps: int | None = None,
    curves: CurveLaw | TableSource | None = None,
    schedule: str | Schedule | Sequence[float] | Array | None = None,
    decay: float | None = None,
    decay_shape: str | None = None,
    decay_floor: float | None = None,
    level: float = DEFAULT_LEVEL,
) -> Plan:
    """Choose the run to launch: the lowest loss for a budget, or the fewest FLOPs for a goal.

    Give a budget, a goal, or both. Of several budgets the tightest holds. Sizes may be text such as "7B".

    Args:
        fit: A law in both N and D, or one with further inputs. If that holds both N and D, no budget is
            needed.
        flops: A budget in FLOPs, for training and serving together.
        hours: A budget of wall-clock hours on `gpus`.
        dollars: A budget in money, at `price`.
        loss: A goal: the loss to reach.
        score: A goal: one score to reach, as in `{"mmlu": 0.6}`.
        match: A goal: the parameters and tokens of a model to equal.
        chance, score_ceiling, steps: What is known of the score, as for `fit_score`.
        params: The model size, or several sizes to choose among.
        max_params: The largest size allowed.
        tokens_per_param: A fixed ratio of tokens to parameters.
        served_tokens: The tokens to be served over the model's life.
        unique_tokens: The size of the corpus. Tokens beyond it are repeats.
        max_epochs: The most passes over that corpus.
        repetition: "fitted" or "published" constants for repeats. They are fitted if enough runs repeated
            data.
        quality: What one token is worth against those that the law was fitted on.
        within: The extra loss that bounds the valley of good sizes.
        gpu: An accelerator's name, or its peak FLOP/s. The default is the ladder's, or an H100.
        gpus: How many accelerators there are. The default is 8.
        mfu: The share of the peak that training reaches. The default is the ladder's, or 0.4.
        price: Dollars for a GPU-hour. The default is 2.
        at: The further inputs to hold, as in `{"experts": 64}`. The plan chooses the others.
        bounds: The least and the most of some inputs, as in `{"weight_code": (0.1, None)}`.
        domain_tokens: The unique tokens of some domains, by weight. Each is used at most `max_epochs` times,
            or once.
        max_total_params: The most parameters, idle experts included.
        extrapolate: Whether inputs may leave what was tried: weights anywhere, and settings up to their
            bounds.
        sizes: In place of `params`, a mapping from your name for each model that you can build to its size.
        vocabulary, context: With these, the run gets a shape of the built-in transformer.
        tokens_per_step, warmup_steps: The run's batch size and warm-up. By default they follow the study's
            runs, or else rules of thumb.
        curves: The whole curves of the study's runs, as `load_curves` gives them, or their law. With these
            the plan has the run's expected `curve`, and what other `decays` would gain.
        schedule: The schedule of that curve: "wsd", "cosine", "linear", the rate of every step, or a
            `Schedule`. The default is the study's own.
        decay, decay_shape, decay_floor: The share of the steps that a WSD schedule spends decaying, the
            shape of that decay, and the share of the peak at which a decay ends.
        level: The share that the intervals hold, such as 0.8.

    Returns:
        The run, its loss, their intervals, its cost and the settings to `launch` it with.
        Check its `failed_checks` before you act on it.

    Raises:
        Impossible: No run meets the request. The error holds the `nearest` plan.
        InputError: A value is wrong, or the keywords do not go together.

    Example:
        >>> plan = sl_tracker.plan(fit, gpus=8, hours=1, max_params="50M")
        >>> size, tokens, cost = plan.params, plan.tokens, plan.dollars
    """
    # Each other keyword is a field of the request. Listing them all again would only invite a slip.
    keywords = {name: value for name, value in locals().items() if name not in ("fit", "curves", "level")}
    request = PlanRequest.parse(keywords)
    planned = make_plan(fit, request, level)
    law = curves if isinstance(curves, CurveLaw | None) else curve_law_beside(curves, fit.points)
    return with_curve(planned, fit, request, law)


def make_plan(fit: Fit, request: PlanRequest, level: float = DEFAULT_LEVEL) -> Plan:
    """Plan for a request that has already been parsed."""
    require_fit(fit)
    cluster = cluster_for(fit.points, request)
    asked, request = request, within_held_scales(fit, request, budget_of(request, cluster))
    request.require_question()
    tradeoff, data = tradeoff_for(fit, request, level)
    target = ScoreTarget.of(fit, request)
    budget, goal = budget_of(request, cluster), _goal(fit, request, target)

    def solve(under: Tradeoff) -> tuple[list[str], Solution]:
        solution = (
            Solution(under, budget) if goal is None else Solution(under, goal=goal[: under.surface.size])
        )
        return nearest_possible(_fresh_if_nothing_repeats(solution), request, budget)

    choice = fit.effects and InputChoice(fit, fit.effects, request, tradeoff, lambda under: solve(under)[1])
    obstacles, affordable = solve(choice.chosen.tradeoff if choice else tradeoff)
    solution = _without_idle_compute(affordable)
    result = _fill_in(fit, request, solution, cluster, data, target)
    if choice:
        fields = choice.plan_fields(result.params, result.tokens, result.loss, result.level)
        fields["tuning"] |= result.tuning
        fields["bet"] |= result.bet
        result = replace(result, **fields)
    idle = [] if solution is affordable else [idle_compute(affordable.budget)]
    result = replace(
        result,
        conditions=tuple(conditions_of(result, asked, data)),
        findings=Findings(
            [*findings_on(fit, result.inputs | result.at | vars(result), data), *idle, *sweep_edges(result)]
        ),
        assumptions=tuple(assumptions_of(result, fit, request)),
        sources=describe_sources(fit),
        columns=fit.columns,
    )
    result = with_launch(result, fit, asked)
    if obstacles:
        raise Impossible("; ".join(obstacles), result)
    return result


def runs_for_budgets(fit: Fit, tradeoff: Tradeoff, data: TrainingData, budgets: Array) -> pd.DataFrame:
    """Give the run that `plan` chooses at each `budget`. A budget that buys no allowed run has no row."""
    rows = []
    for budget in budgets:
        solution = _fresh_if_nothing_repeats(Solution(tradeoff, budget))
        if solution.possible:
            rows.append({"budget": budget} | _run(fit, _without_idle_compute(solution), data))
    return pd.DataFrame(rows)


def require_two_variables(fit: Fit) -> None:
    require_fit(fit)
    require_optimum(fit.law)


def tradeoff_for(
    fit: Fit, request: PlanRequest, level: float = DEFAULT_LEVEL
) -> tuple[Tradeoff, TrainingData]:
    if not (held := held_scales(fit)):
        require_two_variables(fit)
    if not fit.effects and (unused := [name for name in INPUT_KEYWORDS if name in request.given]):
        raise InputError(
            f"{unused[0]} is for a law with further inputs; fit one with inputs= or mixture= "
            "(--input, --mixture)"
        )
    level = read_level(level, fit.surface.size - 1)
    data = TrainingData.of(fit, request.unique_tokens, request.repetition, request.quality, level)
    max_params = min(request.max_params or UNLIMITED, UNLIMITED)
    tradeoff = Tradeoff(
        fit.surface,
        served_tokens=request.served_tokens,
        quality=request.quality,
        corpus=data.corpus,
        max_tokens=min(request.max_tokens, UNLIMITED),
        max_params=max_params,
        tokens_per_param=request.tokens_per_param,
        sizes=None if request.params is None else np.unique([n for n in request.params if n <= max_params]),
        level=level,
    )
    if "tokens" in held:
        assert fit.effects is not None
        fit.effects.space.require_held("tokens", min(tradeoff.max_tokens, held["tokens"]))
        return replace(FixedTokens(**vars(tradeoff)), max_tokens=held["tokens"]), data
    return tradeoff, data


def budget_of(request: PlanRequest, cluster: Cluster) -> float:
    gpu_hours = min((request.hours or np.inf) * cluster.gpus, (request.dollars or np.inf) / cluster.price)
    return min(request.flops or np.inf, gpu_hours * cluster.flops_per_gpu_hour)


def _goal(fit: Fit, request: PlanRequest, target: ScoreTarget | None) -> Array | None:
    """Give the loss to reach.

    A model to match has its own loss in each draw, so that shared errors cancel.
    """
    if request.match is not None:
        return fit.surface(*request.match)
    if request.score is not None and target is not None:
        return target.loss_for(request.score[target.name])
    return None if request.loss is None else np.array([[request.loss]])


def _fresh_if_nothing_repeats(solution: Solution) -> Solution:
    """Use the fresh-data law for a run that stays within the corpus.

    The repeated-data law would discount a large model even in its first epoch.
    """
    if (corpus := solution.tradeoff.corpus) is None:
        return solution
    fresh = replace(solution, tradeoff=replace(solution.tradeoff, corpus=corpus.at_full_size()))
    trial = Solution(
        fresh.tradeoff.first(1), solution.budget, None if solution.goal is None else solution.goal[:1]
    )
    return fresh if corpus.outlasts(trial.run[1]) else solution


def _without_idle_compute(solution: Solution) -> Solution:
    """Spend less than the budget if the limits on data or size leave nothing for more compute to buy."""
    best = solution.tradeoff.first(1)
    if solution.goal is not None or (best.corpus is None and best.sizes is None and not best.caps_size):
        return solution
    loss = best.loss(*solution.run) * (1 + NEGLIGIBLE)
    half = Solution(best, solution.spent / 2)
    if not half.possible or best.loss(*half.run) > loss:
        return solution
    return Solution(solution.tradeoff, Solution(best, goal=loss).spent)


def _run(fit: Fit, solution: Solution, data: TrainingData) -> dict[str, Any]:
    """Give a solution's run with its intervals, its reach and its epochs."""
    run = solution.intervals()
    params, tokens, flops, *losses = (
        np.array([run[name]]) for name in ("params", "tokens", "flops", "loss", "low", "high")
    )
    # The frontier is that of the reference inputs, so the interval is moved there to be priced in compute.
    factor = solution.tradeoff.surface.first(1)(params, tokens) / fit.surface.first(1)(params, tokens)
    scaled = np.array(losses) / factor[0]
    columns = reach_columns(fit, params, tokens, flops, data) | in_compute(fit.surface, *scaled)
    run |= {name: value.item() for name, value in columns.items()} | {"level": solution.tradeoff.level}
    return run | ({"epochs": run["tokens"] / data.unique_tokens} if data.corpus else {})


def _fill_in(
    fit: Fit,
    request: PlanRequest,
    solution: Solution,
    cluster: Cluster,
    data: TrainingData,
    target: ScoreTarget | None,
) -> Plan:
    run = _run(fit, solution, data)
    params, tokens, flops = (run[name] for name in ("params", "tokens", "flops"))
    tradeoff, gpu_hours = solution.tradeoff, request.hours and request.hours * cluster.gpus
    valley, has_choice = np.full(2, np.nan), fit.law.has_optimum
    if has_choice:
        valley = np.ravel(tradeoff.first(1).valley(tradeoff.total_flops(params, tokens), request.within))
    return Plan(
        **run,
        **(_size_penalty(solution) if has_choice else {}),
        serving_flops=tradeoff.serving_flops(params).item(),
        count=fit.settings.count,
        unit=fit.data_unit,
        hardware=cluster,
        needed_mfu=request.flops and gpu_hours and cluster.mfu * cluster.gpu_hours(request.flops) / gpu_hours,
        within=request.within,
        valley_low=valley[0].item(),
        valley_high=valley[1].item(),
        match=_match(fit, request, params, flops),
        score=target.score_at(tradeoff.loss(params, tokens), tradeoff.level) if target else None,
        repetition=data.repetition,
        tuning=tune_settings(fit, run),
    )


def _size_penalty(solution: Solution) -> dict[str, Any]:
    """Give the plan's fields for what the constraints on size cost, if any of them binds."""
    tradeoff = solution.tradeoff
    if (
        tradeoff.sizes is None
        and tradeoff.tokens_per_param is None
        and solution.run[0] < 0.9999 * tradeoff.max_params
    ):
        return {}
    table = solution.size_penalties()
    chosen = table.filter(regex="^(extra_loss|wasted)").iloc[solution.winners[0]]
    fields: dict[str, Any] = {str(name): float(value) for name, value in chosen.items()}
    return fields | {"size_is_constrained": True} | ({} if tradeoff.sizes is None else {"candidates": table})


def _match(fit: Fit, request: PlanRequest, params: float, flops: float) -> MatchedModel | None:
    if request.match is None:
        return None
    their_params, their_tokens = request.match
    ours, theirs = fit.cost([params, their_params]).tolist()
    return MatchedModel(their_params, their_tokens, flops / (theirs * their_tokens), ours / theirs)
