"""`plan`: the lowest loss for a budget, or the fewest FLOPs for a goal."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sl_tracker.errors import TooFewPoints
from sl_tracker.fitting.result import Fit, reach_columns, require_fit
from sl_tracker.fitting.surface import require_optimum
from sl_tracker.numerics import Array
from sl_tracker.planning.cluster import Cluster, cluster_for
from sl_tracker.planning.hyperparameters import tune_settings
from sl_tracker.planning.nearest_plan import nearest_possible
from sl_tracker.planning.plan_notes import plan_notes, safe_epochs
from sl_tracker.planning.plans import Impossible, MatchedModel, Plan
from sl_tracker.planning.repeated_data import MIN_REPEATED_POINTS, Corpus, Repetition, repeated_points
from sl_tracker.planning.request import Amount, PlanRequest
from sl_tracker.planning.score_targets import ScoreTarget
from sl_tracker.planning.tradeoff import UNLIMITED, Solution, Tradeoff

# Nobody would double a budget to gain this share of the loss.
_NEGLIGIBLE = 1e-4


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
) -> Plan:
    """Choose the run to launch: the lowest loss for a budget, or the fewest FLOPs for a goal.

    Give a budget, a goal, or both. Of several budgets the tightest holds. Sizes may be text such as "7B".

    Args:
        fit: A law in both N and D.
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

    Returns:
        The run, its loss, their intervals and its cost.

    Raises:
        Impossible: No run meets the request. The error holds the `nearest` plan.
        InputError: A value is wrong, or the keywords do not go together.

    Example:
        >>> plan = sl_tracker.plan(fit, gpus=8, hours=1, max_params="50M")
        >>> size, tokens, cost = plan.params, plan.tokens, plan.dollars
    """
    # Each keyword is a field of the request. Listing them all again would only invite a slip.
    keywords = {name: value for name, value in locals().items() if name != "fit"}
    return make_plan(fit, PlanRequest.parse(keywords))


def make_plan(fit: Fit, request: PlanRequest) -> Plan:
    """Plan for a request that has already been parsed."""
    request.require_question()
    tradeoff, repetition = tradeoff_for(fit, request)
    cluster, target = cluster_for(fit.points, request), ScoreTarget.of(fit, request)
    budget, goal = _budget(request, cluster), _goal(fit, request, target)
    solution = Solution(tradeoff, budget) if goal is None else Solution(tradeoff, goal=goal)
    obstacles, solution = nearest_possible(_fresh_if_nothing_repeats(solution), request, budget)
    solution, remarks = _without_idle_compute(solution)
    result = _fill_in(fit, request, solution, cluster, repetition, target)
    result = replace(result, notes=(*remarks, *plan_notes(result, fit, request)))
    if obstacles:
        raise Impossible("; ".join(obstacles), result)
    return result


def require_two_variables(fit: Fit) -> None:
    require_fit(fit)
    require_optimum(fit.law)


def tradeoff_for(fit: Fit, request: PlanRequest) -> tuple[Tradeoff, Repetition | None]:
    require_two_variables(fit)
    corpus, repetition = _corpus(fit, request)
    max_params = min(request.max_params or UNLIMITED, UNLIMITED)
    tradeoff = Tradeoff(
        fit.surface,
        served_tokens=request.served_tokens,
        quality=request.quality,
        corpus=corpus,
        max_tokens=min(request.max_tokens, UNLIMITED),
        max_params=max_params,
        tokens_per_param=request.tokens_per_param,
        sizes=None if request.params is None else np.unique([n for n in request.params if n <= max_params]),
    )
    return tradeoff, repetition


def _corpus(fit: Fit, request: PlanRequest) -> tuple[Corpus | None, Repetition | None]:
    if request.unique_tokens is None:
        return None, None
    repeated = repeated_points(fit.points)
    enough = len(repeated) >= MIN_REPEATED_POINTS
    source = request.repetition or ("fitted" if enough else "published")
    corpus = Corpus.published(fit.surface, request.unique_tokens, request.quality)
    if source == "fitted":
        if not enough:
            raise TooFewPoints(
                f"fitting the repeated-data law takes {MIN_REPEATED_POINTS} points with more tokens than "
                f"unique_tokens, and there are {len(repeated)}; use the published constants instead"
            )
        corpus = corpus.fitted(fit.surface, repeated, fit.settings.seed)
    return corpus, corpus.describe(source, fit.surface, repeated)


def _budget(request: PlanRequest, cluster: Cluster) -> float:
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
    return fresh if trial.run[1] < 0.999 * corpus.unique_tokens else solution


def _without_idle_compute(solution: Solution) -> tuple[Solution, tuple[str, ...]]:
    """Spend less than the budget if the limits on data or size leave nothing for more compute to buy."""
    best = solution.tradeoff.first(1)
    if solution.goal is not None or (best.corpus is None and best.sizes is None and not best.caps_size):
        return solution, ()
    loss = best.loss(*solution.run) * (1 + _NEGLIGIBLE)
    half = Solution(best, solution.spent / 2)
    if not half.possible or best.loss(*half.run) > loss:
        return solution, ()
    enough = Solution(best, goal=loss)
    remark = (
        "The limits on size or data bind, not the budget: more compute than this would not lower the loss."
    )
    return Solution(solution.tradeoff, enough.spent), (remark,)


def _fill_in(
    fit: Fit,
    request: PlanRequest,
    solution: Solution,
    cluster: Cluster,
    repetition: Repetition | None,
    target: ScoreTarget | None,
) -> Plan:
    run: dict[str, Any] = solution.intervals()
    params, tokens, flops = (run[name] for name in ("params", "tokens", "flops"))
    run |= {
        name: value.item()
        for name, value in reach_columns(fit, *np.array([[params], [tokens], [flops]])).items()
    }
    epochs = request.unique_tokens and tokens / request.unique_tokens
    if epochs and repetition:
        run["bet"] |= epochs > 1.001 * safe_epochs(repetition)
    tradeoff, gpu_hours = solution.tradeoff, request.hours and request.hours * cluster.gpus
    valley_low, valley_high = tradeoff.first(1).valley(tradeoff.total_flops(params, tokens), request.within)
    return Plan(
        **run,
        **_size_penalty(solution),
        serving_flops=tradeoff.serving_flops(params).item(),
        count=fit.settings.count,
        unit=fit.data_unit,
        hardware=cluster,
        needed_mfu=request.flops and gpu_hours and cluster.mfu * cluster.gpu_hours(request.flops) / gpu_hours,
        within=request.within,
        valley_low=valley_low.item(),
        valley_high=valley_high.item(),
        match=_match(fit, request, params, flops),
        score=target.score_at(tradeoff.loss(params, tokens)) if target else None,
        epochs=epochs,
        repetition=repetition,
        tuning=tune_settings(fit.points, run),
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
    return {str(name): float(value) for name, value in chosen.items()} | (
        {} if tradeoff.sizes is None else {"candidates": table}
    )


def _match(fit: Fit, request: PlanRequest, params: float, flops: float) -> MatchedModel | None:
    if request.match is None:
        return None
    their_params, their_tokens = request.match
    ours, theirs = fit.cost([params, their_params]).tolist()
    return MatchedModel(their_params, their_tokens, flops / (theirs * their_tokens), ours / theirs)
