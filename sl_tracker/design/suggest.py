"""`suggest`: a whole ladder for a new study, or the next runs for one that has points."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import numpy as np

from sl_tracker.design.candidates import Candidates
from sl_tracker.design.first_ladder import LadderDesign
from sl_tracker.design.input_runs import at_best_inputs, cells_of, target_with_inputs, trial_trunks
from sl_tracker.design.next_runs import choose_runs
from sl_tracker.design.suggestion import EXTEND, START, Suggestion, Trunk, runs_table
from sl_tracker.design.target import DEFAULT_REACH, Target
from sl_tracker.effects.effects import Effects
from sl_tracker.errors import InputError
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.summary import serious_warnings
from sl_tracker.fitting.surface import TokenCost
from sl_tracker.limits import MAX_SUGGESTED_RUNS
from sl_tracker.planning.held_scales import held_scales
from sl_tracker.planning.launch import Recipe
from sl_tracker.planning.planner import require_two_variables
from sl_tracker.planning.request import Amount, read_amount
from sl_tracker.planning.shapes import largest_vocabulary
from sl_tracker.wording import format_flops, format_ratio, format_rough, listed, pluralize

# With no budget given, the next runs may cost this share of the target, or the study's cost so far if less.
_DEFAULT_SHARE = 0.3
# No common tokenizer has more entries than this.
_LARGEST_VOCABULARY = 262_144


def suggest(
    fit: Fit | None = None,
    *,
    flops: Amount | None = None,
    target_flops: Amount | None = None,
    target_params: Amount | None = None,
    target_tokens: Amount | None = None,
    runs: int = 5,
    sizes: Iterable[Amount] | Mapping[Any, Amount] | None = None,
    decay: float = 0.2,
    vocabulary: Amount | None = None,
    context: Amount | None = None,
    tokens_per_step: Amount | None = None,
    warmup_steps: int | None = None,
    checkpoints: Mapping[str, str | os.PathLike[str]] | None = None,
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
        sizes: The model sizes that you can build, or a mapping from your name for each to its size.
        decay: The share of each budget that its branch spends decaying.
        vocabulary, context: With these, new sizes are shapes of the built-in transformer, and no size is
            suggested that would be mostly embedding.
        tokens_per_step, warmup_steps: The batch size and the warm-up. By default they follow the study's
            runs, or else rules of thumb.
        checkpoints: The path of each trunk's checkpoint, by its run. A trunk is extended only if that exists.

    Returns:
        The trunks to train, each with its shape, batch size, warm-up, learning rate, steps and budgets. For a
        law with further inputs each has their values too, and some try other values at an N and a D of the
        study.

    Raises:
        InputError: A value is wrong, or the compute buys no run.

    Example:
        >>> ladder = sl_tracker.suggest(flops=1e20, vocabulary=32_000, context=2048).runs
        >>> more = sl_tracker.suggest(fit, target_flops=1e19, flops=5e17).runs
    """
    if not isinstance(runs, Integral) or not 1 <= runs <= MAX_SUGGESTED_RUNS:
        raise InputError(f"runs must be a whole number from 1 to {MAX_SUGGESTED_RUNS}, not {runs!r}")
    if not isinstance(decay, Real) or not 0 < decay <= 1:
        raise InputError(
            f"decay is the share of a budget spent decaying, above 0 and at most 1, not {decay!r}"
        )
    if fit is not None and not (isinstance(fit, Fit) and held_scales(fit)):
        require_two_variables(fit)
    budget = None if flops is None else read_amount("flops", flops)
    shapes = {"sizes": sizes, "vocabulary": vocabulary, "context": context}
    recipe = Recipe.of(
        fit, shapes | {"tokens_per_step": tokens_per_step, "warmup_steps": warmup_steps}, decay
    )
    target = Target.parse(target_flops, target_params, target_tokens)
    cost, count = (TokenCost(), FitSettings.count) if fit is None else (fit.cost, fit.settings.count)
    aim: tuple[float, float] | tuple[None, None]
    if fit is not None and fit.effects:
        aim = target_with_inputs(fit, target)
        trunks, notes = _with_trials(
            Candidates(fit, recipe, aim, checkpoints or {}), fit.effects, budget, runs
        )
    elif fit is not None and len(fit.sample):
        aim = target.under(fit, DEFAULT_REACH * fit.sample.flops.max())
        trunks, notes = _next_runs(Candidates(fit, recipe, aim, checkpoints or {}), budget, runs)
    elif budget is None:
        raise InputError("with no runs yet, give flops: the compute to spend on the ladder")
    elif checkpoints:
        raise InputError("checkpoints belong to the trunks of a study, and this one has no runs yet")
    else:
        params, tokens = target.under(fit, budget)
        aim = (params, tokens) if target.is_given else (None, None)
        design = LadderDesign(recipe, cost, aim[0] or np.inf)
        if recipe.names:
            trunks = design.for_sizes(budget, list(recipe.names))
        else:
            trunks = design.for_ratio(budget, max(tokens / params, 1))
        notes = _ladder_notes(trunks, budget, cost(params).item() * tokens if target.is_given else None)
    table = runs_table(trunks)
    from_scratch = sum(trunk.flops_per_token * sum(trunk.launch.budgets) for trunk in trunks)
    spent, unit = float(table["flops"].sum()), "tokens" if fit is None else fit.data_unit
    notes = [*_recipe_notes(recipe, trunks, unit), *notes]
    inputs = tuple(dict.fromkeys(name for trunk in trunks for name in trunk.inputs))
    return Suggestion(
        table, spent, from_scratch - spent, decay, count, unit, aim[0], aim[1], tuple(notes), inputs
    )


def _recipe_notes(recipe: Recipe, trunks: list[Trunk], unit: str) -> list[str]:
    notes = recipe.sources()
    shapeless = [trunk.launch.params for trunk in trunks if trunk.launch.shape == ""]
    if shapeless and unit == "tokens":
        notes.append("For the shapes of new sizes, give vocabulary and context, or your own sizes.")
        if (most := largest_vocabulary(min(shapeless))) < _LARGEST_VOCABULARY:
            notes.append(
                f"With a vocabulary above {format_rough(most, 2)}, the smallest is mostly embedding."
            )
    if recipe.family and (
        small := [str(name) for n, name in recipe.names.items() if not recipe.buildable(n)]
    ):
        notes.append(f"These sizes would be mostly embedding, and are not used: {listed(small)}.")
    return notes


def _ladder_notes(trunks: list[Trunk], flops: float, target_flops: float | None) -> list[str]:
    held_out = trunks[-1]
    ratio = format_rough(held_out.launch.budgets[-1] / held_out.launch.params)
    notes = [
        f"The ladder is centred on {ratio} tokens per parameter.",
        "Train the held-out run last, and check it against the forecast of the others.",
    ]
    if target_flops:
        reach = format_ratio(target_flops / held_out.flops, 3)
        notes.append(f"The target takes {reach} the compute of the held-out run.")
        if sum(trunk.flops for trunk in trunks) < 0.9 * flops:
            notes.append("Compute is left over, since no model is larger than the target.")
    return notes


def _with_trials(
    candidates: Candidates, effects: Effects, flops: float | None, most: int
) -> tuple[list[Trunk], list[str]]:
    """Share the runs and their compute between trials of the inputs and, if N and D are free, the ladder."""
    fit, recipe, target = candidates.fit, candidates.recipe, candidates.target
    if not (cells := cells_of(fit, effects, recipe)):
        raise InputError("other inputs are tried at sizes that the study has, and none is among these sizes")
    least = min(cell.flops for cell in cells)
    notes = [
        "A trial's uncertainty left is that of which inputs are best at the target, after it and the "
        "trials above."
    ]
    if flops is None:
        flops = max(_usual_budget(candidates), most * least)
        notes.append(f"No budget was given, so these keep within {format_flops(flops)} FLOPs.")
    rungs: list[Trunk] = []
    if fit.law.has_optimum and most > 1:
        with suppress(InputError):
            rungs, more = _next_runs(candidates, min(flops / 2, flops - least), most // 2)
            notes += [note for note in more if note not in serious_warnings(fit)]
    rungs = [trunk if trunk.action == EXTEND else at_best_inputs(trunk, effects) for trunk in rungs]
    left = flops - sum(trunk.flops for trunk in rungs)
    if not (trunks := [*trial_trunks(effects, recipe, cells, target, left, most - len(rungs)), *rungs]):
        raise InputError(
            f"{format_flops(flops)} FLOPs buy no run; set flops to {format_flops(1.01 * least)} or more"
        )
    return trunks, [*notes, *serious_warnings(fit)]


def _usual_budget(candidates: Candidates) -> float:
    fit, (params, tokens) = candidates.fit, candidates.target
    return float(min(fit.sample.flops.sum(), _DEFAULT_SHARE * fit.cost(params).item() * tokens))


def _next_runs(candidates: Candidates, flops: float | None, most: int) -> tuple[list[Trunk], list[str]]:
    fit, recipe, (params, tokens) = candidates.fit, candidates.recipe, candidates.target
    notes = ["Uncertainty left is an estimate: the share of today's spread at the target, after each row."]
    if flops is None:
        flops = _usual_budget(candidates)
        notes.append(f"No budget was given, so these keep within {format_flops(flops)} FLOPs.")
    if (points := candidates.points).empty:
        raise InputError(
            "none of these sizes suits the study: a run must be no larger than the target, long enough for "
            "its warm-up, within the corpus and not done already; give other sizes or a larger target"
        )
    targets = np.array([params]), np.array([tokens])
    chosen = choose_runs(fit, points, targets, flops, most, recipe.decay, candidates.pending)
    if chosen.empty:
        least = 1.01 * (fit.cost(points["params"]) * points["tokens"]).min()
        raise InputError(
            f"{format_flops(flops)} FLOPs buy no run; set flops to {format_flops(least)} or more"
        )
    trunks = []
    for row in chosen.to_dict("records"):
        size, budgets, extended = row["params"], row["budgets"], row["run"] if row["reached"] else ""
        launch = recipe.launch(
            size, candidates.pace(size, extended), recipe.rate(size, budgets[-1], extended), budgets
        )
        checkpoint = candidates.checkpoints.get(extended)
        trunks.append(
            Trunk(
                EXTEND if extended else START,
                row["run"],
                launch,
                row["flops"],
                fit.cost(size).item(),
                row["uncertainty"],
                checkpoint,
            )
        )
    if candidates.pending:
        notes.append(f"These allow for {pluralize(len(candidates.pending), 'point')} still being trained.")
    if any(trunk.action == EXTEND for trunk in trunks):
        notes.append("To extend a run, resume its trunk from its checkpoint with its own settings.")
    return trunks, [*notes, *candidates.notes, *serious_warnings(fit)]
