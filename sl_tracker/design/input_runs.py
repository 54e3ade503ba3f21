"""The runs that `suggest` gives for a law with further inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from sl_tracker.design.next_inputs import WIDENING, Cell, TrialChoice, rounded
from sl_tracker.design.suggestion import START, Trunk
from sl_tracker.design.target import DEFAULT_REACH, Target
from sl_tracker.effects.effects import Effects
from sl_tracker.fitting.at_inputs import require_held_scales
from sl_tracker.fitting.result import Fit
from sl_tracker.numerics import Array
from sl_tracker.plain import stable_id
from sl_tracker.planning.held_scales import held_scales
from sl_tracker.planning.hyperparameters import InputSearch
from sl_tracker.planning.launch import SAME_SIZE, Recipe
from sl_tracker.planning.planner import make_plan
from sl_tracker.planning.request import PlanRequest

TRIAL = "trial"


def target_with_inputs(fit: Fit, target: Target) -> tuple[float, float]:
    """Give the N and the D of the target, within whatever the law holds."""
    if target.run:
        require_held_scales(fit, *target.run)
        return target.run
    usual = None if len(held_scales(fit)) == 2 else DEFAULT_REACH * fit.sample.flops.max()
    plan = make_plan(fit, PlanRequest(flops=target.flops or usual))
    return plan.params, plan.tokens


def cells_of(fit: Fit, effects: Effects, recipe: Recipe) -> list[Cell]:
    """List the study's N and D, less the sizes that are not among the user's."""
    runs = pd.DataFrame({"params": fit.sample.params, "tokens": fit.sample.tokens})
    cells = runs.groupby(effects.space.cell).median().to_numpy().tolist()
    return [
        Cell(params, tokens, fit.cost(params).item() * tokens)
        for params, tokens in cells
        if not recipe.names or any(abs(size / params - 1) <= SAME_SIZE for size in recipe.names)
    ]


def trial_trunks(
    effects: Effects,
    recipe: Recipe,
    cells: Sequence[Cell],
    target: tuple[float, float],
    flops: float,
    most: int,
) -> Iterator[Trunk]:
    """Give runs that repeat an N and a D of the study with other inputs."""
    if not effects.space.names:
        return
    choice = TrialChoice(InputSearch.unbounded(effects, *target).widened(WIDENING), cells, effects.main.seed)
    for number, (cell, values, uncertainty) in enumerate(choice.choose(flops, most), 1):
        rate = recipe.rate(cell.params, cell.tokens)
        launch = recipe.launch(cell.params, recipe.pace(cell.params, cell.tokens), rate, [round(cell.tokens)])
        trunk = Trunk(START, f"{TRIAL} {number}", launch, cell.flops, cell.flops / cell.tokens, uncertainty)
        yield _with_inputs(trunk, effects, values)


def at_best_inputs(trunk: Trunk, effects: Effects) -> Trunk:
    """Give a new run of the ladder the inputs that are best for its size."""
    best = InputSearch.unbounded(effects, trunk.launch.params, trunk.launch.budgets[-1]).best
    return _with_inputs(trunk, effects, rounded(effects.space, best[None].copy())[0])


def _with_inputs(trunk: Trunk, effects: Effects, values: Array) -> Trunk:
    inputs = dict(zip(effects.space.names, values.tolist(), strict=True)) | dict(effects.space.held)
    launch = trunk.launch
    batch = round(inputs.get("batch_tokens", launch.tokens_per_step))
    steps = np.maximum(np.array(launch.budgets) // batch, 1).tolist()
    launch = replace(
        launch,
        id=stable_id(launch.id, inputs),
        lr=inputs.get("lr", launch.lr),
        tokens_per_step=batch,
        steps=steps[-1],
        budgets=[batch * count for count in steps],
    )
    return replace(
        trunk, launch=launch, flops=trunk.flops * launch.budgets[-1] / trunk.launch.budgets[-1], inputs=inputs
    )
