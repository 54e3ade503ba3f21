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
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.input_findings import diagnose_inputs
from sl_tracker.fitting.one_scale import OneScale
from sl_tracker.fitting.regression import Regression
from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.sample import Sample
from sl_tracker.laws.forms import SCALES, law_named
from sl_tracker.numerics import Array
from sl_tracker.points.exclusions import NOT_USUAL
from sl_tracker.points.table import usable

UNSEEN_INPUTS = "some inputs hidden"
# The scale that is left to vary when the first of these is held.
_LAW_WHEN_HELD = {"tokens": "params", "params": "tokens", "tokens_per_param": "flops"}
# A mixture is no more than a guess until there are this many runs beyond one for each weight.
_SPARE_RUNS = 2
# The plain fit in one variable is borne out if it has this many levels, and misses none by this share.
_TESTED_LEVELS, _BORNE_OUT = 5, 0.005

FitScales = Callable[[pd.DataFrame, FitSettings], Fit]
RegressScales = Callable[[Sample, FitSettings], Regression]


def fit_with_inputs(
    table: pd.DataFrame,
    settings: FitSettings,
    fit_scales: FitScales,
    regress_scales: RegressScales,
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
    if sparsity and (is_ablation := sparsity.is_ablation(space, totals)).any():
        reasons = table["left_out"].mask(
            table.index.isin(rows.index[is_ablation]), NOT_USUAL.format("total_params")
        )
        return fit_with_inputs(table.assign(left_out=reasons), settings, fit_scales, regress_scales)
    effects = Effects.fit(space, losses, weights, sparsity, settings.draws, settings.seed)
    checks = {name: cross_validate(space, loss) for name, loss in losses.items()}
    effects = replace(
        effects, responses={name: each.widened(checks[name][1]) for name, each in effects.responses.items()}
    )

    cells = _cells(sample, effects)
    plain = replace(settings, inputs=(), mixture=(), losses={}, metric="loss", ceiling=None, count="params")
    plain = _for_held_scales(plain, space)
    if law := _with_prior(cells, plain, regress_scales):
        base = Fit(plain, law.surface(plain.draws, plain.seed), cells, run_checks=law.diagnose)
        levels, misses = law.departures()
        sizes = space.logs(levels.params, levels.tokens)[:, :2].sum(axis=1)
        effects = replace(effects, departures=np.c_[sizes, misses])
    else:
        base = _fit_base(cells, plain, fit_scales)

    def forecast(known: Sample, hidden: Sample) -> Array:
        keep = np.isin(sample.rows, known.rows)
        own = Effects.fit(
            space.where(keep), {name: loss[keep] for name, loss in losses.items()}, weights, sparsity
        )
        scales = Sample.of(own_cells := _cells(known, own))
        if own.space.held_scales.keys() != space.held_scales.keys() or scales.lack(
            base.law, len(settings.pin)
        ):
            return np.full(len(hidden), np.nan)
        values = space.tried[np.isin(sample.rows, hidden.rows)]
        excess = own.excess(values, own.space.logs(hidden.params, hidden.tokens))[0]
        if law := _with_prior(own_cells, base.settings, regress_scales):
            return np.asarray(law.surface().fitted(hidden) * np.exp(excess))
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
    """Make a points table with a row for each N and D, its loss at the reference inputs, and its `error`."""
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
    means["error"] = np.bincount(cell, weights) ** -0.5
    if not sample.has_tokens:
        means |= dict.fromkeys(("tokens", "flops"), np.full(len(first), np.nan))
    return pd.DataFrame({"study": "", "run": sample.trunk[first].astype(str), **means, "left_out": ""})


def _for_held_scales(settings: FitSettings, space: InputSpace) -> FitSettings:
    """Choose the law in whichever of N and D vary."""
    held = next((name for name in _LAW_WHEN_HELD if name in space.held_scales), "")
    if not (held and law_named(settings.law).has_optimum):
        return settings
    if settings.law != "default":
        problem = "the runs have too few sizes" if len(space.path) else f"every run has the same {held}"
        raise InputError(f"{problem}, so the {settings.law} law cannot be fitted; leave law unset")
    return replace(settings, law=_LAW_WHEN_HELD[held])


def _fit_base(cells: pd.DataFrame, settings: FitSettings, fit_scales: FitScales) -> Fit:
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


def _with_prior(cells: pd.DataFrame, settings: FitSettings, regress_scales: RegressScales) -> OneScale | None:
    """Give a law in one variable a prior, unless it has pins or the runs bear out its plain fit."""
    if settings.law not in _LAW_WHEN_HELD.values() or settings.pin:
        return None
    sample = Sample.of(cells)
    law = OneScale(sample, cells["error"].to_numpy()[sample.rows], law_named(settings.law))
    if law.levels >= _TESTED_LEVELS and np.abs(regress_scales(sample, settings).errors).max() < _BORNE_OUT:
        return None
    return law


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
