"""Fits a law with further inputs: their effect, and a law in N and D for the runs less that effect."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from sl_tracker.effects.effects import Effects
from sl_tracker.effects.estimation import cross_validate
from sl_tracker.effects.experts import Sparsity
from sl_tracker.effects.space import InputSpace
from sl_tracker.errors import InputError, TooFewPoints
from sl_tracker.fitting.backtests import BACKTEST_COLUMNS, REACHES, run_backtests
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.input_findings import diagnose_inputs
from sl_tracker.fitting.regression import Regression
from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.surface import PERTURBATIONS, Surface, TokenCost
from sl_tracker.laws.forms import SCALES, law_named
from sl_tracker.numerics import Array, group_close_values
from sl_tracker.points.table import usable

UNSEEN_INPUTS = "some inputs hidden"
# The scale that is left to vary when the first of these is held.
_LAW_WHEN_HELD = {"tokens": "params", "params": "tokens", "tokens_per_param": "flops"}
# Two sizes cannot show a floor, so its share of the lower loss is drawn from this range.
_FLOORS = (0.2, 0.9)
# A mixture is no more than a guess until there are this many runs beyond one for each weight.
_SPARE_RUNS = 2


def fit_with_inputs(
    table: pd.DataFrame,
    settings: FitSettings,
    fit_scales: Callable[[pd.DataFrame, FitSettings], Fit],
    regress_scales: Callable[[Sample, FitSettings], Regression],
) -> Fit:
    """Fit a table that `select_points` has prepared.

    The last two arguments fit a law in N and D alone: in full, and without draws or backtests.
    """
    used = usable(table)
    sample = Sample.of(used, settings.input_names)
    rows = used.iloc[sample.rows]
    space = _space_of(sample, settings, table)
    losses = {name: rows[name].to_numpy(float) for name in settings.losses} or {settings.metric: sample.loss}
    weights = np.array(list(settings.losses.values()) or [1.0])
    totals = rows["total_params"].to_numpy(float) if "total_params" in rows else np.full(len(rows), np.nan)
    sparsity = Sparsity.of(space, totals)
    effects = Effects.fit(space, losses, weights, sparsity, settings.draws, settings.seed)
    checks = {name: cross_validate(space, loss) for name, loss in losses.items()}
    effects = replace(
        effects, responses={name: each.widened(checks[name][1]) for name, each in effects.responses.items()}
    )

    cells = _cells(sample, effects)
    plain = replace(settings, inputs=(), mixture=(), losses={}, metric="loss", ceiling=None, count="params")
    base = _fit_base(cells, plain, space, fit_scales)

    def forecast(known: Sample, hidden: Sample) -> Array:
        keep = np.isin(sample.rows, known.rows)
        own = Effects.fit(
            space.where(keep), {name: loss[keep] for name, loss in losses.items()}, weights, sparsity
        )
        scales = Sample.of(_cells(known, own))
        if own.space.held_scales.keys() != space.held_scales.keys() or scales.lack(
            base.law, len(settings.pin)
        ):
            return np.full(len(hidden), np.nan)
        values = space.tried[np.isin(sample.rows, hidden.rows)]
        excess = own.excess(values, own.space.logs(hidden.params, hidden.tokens))[0]
        return np.asarray(regress_scales(scales, base.settings).predict(hidden.inputs) * np.exp(excess))

    by_scale = run_backtests(sample, base.law, len(settings.pin), forecast).dropna(subset="error")
    unseen = _unseen_inputs(sample, space, weights @ [forecasts for forecasts, _ in checks.values()])
    backtests = pd.DataFrame([*unseen, *by_scale.to_dict("records")], columns=list(by_scale.columns))
    fit = Fit(
        replace(settings, law=base.settings.law),
        base.surface,
        table,
        backtests,
        base.objective,
        effects=effects,
    )
    return replace(fit, run_checks=partial(diagnose_inputs, fit, base))


def _space_of(sample: Sample, settings: FitSettings, table: pd.DataFrame) -> InputSpace:
    reasons = table.loc[table["left_out"] != "", "left_out"].value_counts().head(3)
    left_out = "".join(f"; {count} left out: {reason}" for reason, count in reasons.items())
    if len(sample) < 3:
        raise TooFewPoints(
            f"too few points: a law with further inputs needs at least 3 (there are {len(sample)}){left_out}"
        )
    space = InputSpace.of(sample.inputs, sample.loss, settings.inputs, settings.mixture)
    if (count := int(sample.cell.max()) + 1) < (needed := len(space.names) + _SPARE_RUNS):
        raise TooFewPoints(
            f"too few points: a law in {len(space.names)} further inputs needs at least {needed} "
            f"distinct runs (there are {count}){left_out}"
        )
    return space


def _cells(sample: Sample, effects: Effects) -> pd.DataFrame:
    """Make a points table with a row for each N and D, and its loss at the reference inputs."""
    cell, weights = effects.space.cell, effects.main.weights
    columns = {scale.column: sample.inputs[scale.column] for scale in SCALES}
    logs = {name: np.log(values) for name, values in columns.items()} | {
        "loss": np.log(sample.loss) - effects.tried_excess
    }
    means = {
        name: np.exp(np.bincount(cell, weights * values) / np.bincount(cell, weights))
        for name, values in logs.items()
    }
    first = np.unique(cell, return_index=True)[1]
    means["flops"] = pd.Series(sample.flops).groupby(cell).median().to_numpy()
    if not sample.has_tokens:
        means |= dict.fromkeys(("tokens", "flops"), np.full(len(first), np.nan))
    return pd.DataFrame({"study": "", "run": sample.trunk[first].astype(str), **means, "left_out": ""})


def _fit_base(
    cells: pd.DataFrame,
    settings: FitSettings,
    space: InputSpace,
    fit_scales: Callable[[pd.DataFrame, FitSettings], Fit],
) -> Fit:
    """Fit the law in whichever of N and D vary."""
    held = next((name for name in _LAW_WHEN_HELD if name in space.held_scales), "")
    if held and law_named(settings.law).has_optimum:
        if settings.law != "default":
            raise InputError(
                f"every run has the same {held}, so the {settings.law} law cannot be fitted; leave law unset"
            )
        settings = replace(settings, law=_LAW_WHEN_HELD[held])
        if group_close_values(Sample.of(cells).inputs[settings.law]).max() < 2:
            return _through_few_cells(cells, settings)
    try:
        return fit_scales(cells, settings)
    except TooFewPoints as error:
        if settings.law != "default":
            raise
        # A small grid of sizes and budgets still determines the law that has one exponent for both.
        try:
            return fit_scales(cells, replace(settings, law="tied"))
        except TooFewPoints:
            raise error from None


def _through_few_cells(cells: pd.DataFrame, settings: FitSettings) -> Fit:
    """Give a constant for one N and D, and for two a power law with a floor that is a guess."""
    if settings.pin:
        raise InputError("the runs have too few sizes for a law in scale, so it has no coefficients to pin")
    sample = Sample.of(cells)
    scale, level = sample.inputs[settings.law], group_close_values(sample.inputs[settings.law])
    (small, high), (large, low) = (
        (scale[level == at].mean(), sample.loss[level == at].mean()) for at in (0, level.max())
    )
    shares = np.r_[0.5, np.random.default_rng(settings.seed).permutation(np.linspace(0, 1, settings.draws))]
    if not level.max():
        coefficients = {"E": low + 0 * shares, "A": 0 * shares, "alpha": 0 * shares}
    elif low < high:
        floor = low * np.interp(shares, (0, 1), _FLOORS)
        alpha = np.log((high - floor) / (low - floor)) / np.log(large / small)
        coefficients = {"E": floor, "A": (low - floor) * large**alpha, "alpha": alpha}
    else:
        raise InputError(
            f"the loss does not fall between the two values of {settings.law}, so no scaling law describes it"
        )
    unperturbed = np.zeros((len(PERTURBATIONS), len(shares)))
    surface = Surface(law_named(settings.law), coefficients, TokenCost.of(sample), unperturbed, float(low))
    return Fit(
        settings, surface, cells, run_checks=partial(_two_levels, settings.law) if level.max() else list
    )


def _two_levels(column: str) -> list[Diagnostic]:
    noun = next(scale.noun for scale in SCALES if scale.column == column)
    finding = f"There are only 2 {noun}s, which cannot show how the gain fades, so the floor is a guess."
    return [Diagnostic("few_points", False, finding, f"Train a third {noun} before going beyond them.")]


def _unseen_inputs(sample: Sample, space: InputSpace, forecasts: Array) -> Iterator[dict[str, object]]:
    """Make the backtest of cross-validation.

    Its baseline ignores the inputs, and takes the mean at each N and D.
    """
    if not (hidden := np.isfinite(forecasts)).any():
        return
    errors = (forecasts / sample.loss - 1)[hidden]
    means = (np.bincount(space.cell, sample.loss) / np.bincount(space.cell))[space.cell]
    yield (
        dict.fromkeys(BACKTEST_COLUMNS, 0.0)
        | dict.fromkeys(REACHES, 1.0)
        | {
            "test": UNSEEN_INPUTS,
            "fitted": round(0.8 * len(sample)),
            "hidden": int(hidden.sum()),
            "error": np.abs(errors).mean(),
            "bias": errors.mean(),
            "baseline_error": np.abs(means / sample.loss - 1)[hidden].mean(),
        }
    )
