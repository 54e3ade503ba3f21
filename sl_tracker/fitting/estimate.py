"""`fit`: from a table of runs to a law with its uncertainty, its backtests and its diagnostics."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError, TooFewPoints
from sl_tracker.fitting.diagnostics import diagnose
from sl_tracker.fitting.fit_settings import FitSettings, Losses, Names
from sl_tracker.fitting.forecaster import Estimate, best_regression
from sl_tracker.fitting.input_columns import resolve_columns, with_inputs
from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.sample import Sample, count_in_use, select_points
from sl_tracker.fitting.with_inputs import fit_with_inputs
from sl_tracker.laws.forms import Law, law_named
from sl_tracker.points.table import left_out_rows, one_study, usable
from sl_tracker.sources.headers import column_flag
from sl_tracker.sources.missing_tokens import has_tokens, missing_tokens, require_tokens_if_implied
from sl_tracker.sources.reading import Reading
from sl_tracker.sources.tables import TableSource

# A loss that rises by this much for each unit of log scale is not noise, even on a ladder at one budget.
_CLEAR_RISE = 0.05


def fit(
    points: TableSource,
    *,
    study: str | None = None,
    columns: Mapping[str, str] | None = None,
    law: str = "default",
    count: str = "params",
    metric: str = "loss",
    ceiling: float | None = None,
    pin: Mapping[str, float] | None = None,
    residuals: str = "log",
    draws: int = 1000,
    seed: int = 0,
    inputs: Names = (),
    mixture: Names = (),
    losses: Losses = None,
) -> Fit:
    """Fit a scaling law to the final losses of a study.

    Args:
        points: A DataFrame, or the path of a table or of logs, with parameters, tokens (or FLOPs) and loss.
        study: The study to fit, if the table holds several. Studies are never pooled.
        columns: Maps our names to the table's headers, or to formulas or constants, as in `{"loss": "bpb",
            "tokens": "steps*4096"}`. A column that maps to None is ignored.
        law: default, chinchilla, tied, kaplan, coupled, params, tokens, flops, or a name given to `add_law`.
        count: What N counts: params, total_params, non_embedding_params or flops_per_token.
        metric: The column to fit in place of the loss.
        ceiling: The metric's upper bound, if higher is better.
        pin: Coefficients to hold, such as `{"E": 1.7}`.
        residuals: "log" for the Huber loss of the log residuals, or "raw" for the squares of the plain ones.
        draws: How many resampled fits carry the uncertainty.
        seed: The seed of those draws. The order of the rows changes nothing.
        inputs: Numeric columns that the loss depends on too, such as `["experts", "weight_decay"]`. With
            these or a mixture, whatever never varies, N and D included, is held at its value.
        mixture: The columns with the weights of a data mixture, which sum to 1, or a pattern: "weight_*".
        losses: Several columns whose mean is fitted in place of the loss: names, a pattern, or a mapping
            to their weights. With further inputs each is forecast too.

    Returns:
        The law, which can forecast runs and be passed to `plan` and `suggest`.

    Raises:
        TooFewPoints: The study does not yet have enough sizes or budgets.
        InputError: The table or a setting is wrong, or the metric does not improve with scale.

    Example:
        >>> fit = sl_tracker.fit("ladder.csv")
        >>> forecast = fit.predict(params="50M", tokens="1B")
    """
    further = FitSettings.further(inputs, mixture, losses)
    settings = FitSettings(law, count, metric, ceiling, pin or {}, residuals, draws, seed, *further)
    table = Reading(points, settings.columns(columns), settings.higher_is_better).points
    return fit_study(one_study(with_inputs(table, settings, columns), study), settings)


def fit_study(points: pd.DataFrame, settings: FitSettings) -> Fit:
    """Fit the points table of one study, which a source has already read and checked."""
    settings = settings if has_tokens(points) else _without_tokens(points, settings)
    law = law_named(settings.law)
    _check_pins(law, settings.pin)
    if settings.input_names or settings.losses:
        points, settings = resolve_columns(points, settings)
    table = select_points(points, settings)
    used = usable(table)
    sample, settings = Sample.of(used), replace(settings, count=count_in_use(used, settings))
    if settings.input_names:
        return fit_with_inputs(table, settings, fit_study, best_regression)
    if lack := sample.lack(law, len(settings.pin)):
        reasons = left_out_rows(table)["left_out"].value_counts().head(3)
        lack += "".join(f"; {count} left out: {reason}" for reason, count in reasons.items())
        if law.has_optimum and len(sample) and not sample.size.max():
            lack += _advice_for_one_size(used)
        raise TooFewPoints(f"too few points: the {law.name} law needs {lack}")
    _check_direction(sample, settings)
    estimate = Estimate(sample, settings)
    surface = estimate.surface()
    # The checks run when they are first read, since they load SciPy and many fits only forecast.
    checks = partial(
        diagnose, estimate.plain, surface, estimate.backtests, settings.pin, used.iloc[sample.rows]
    )
    return Fit(settings, surface, table, estimate.backtests, estimate.regression.objective, checks)


def _without_tokens(points: pd.DataFrame, settings: FitSettings) -> FitSettings:
    """Choose the law in N for a table of size and loss alone, unless the table or the user asks for more."""
    if settings.law == "default":
        require_tokens_if_implied(points)
        return replace(settings, law="params")
    if [scale.column for scale in law_named(settings.law).scales] != ["params"]:
        raise missing_tokens(points)
    return settings


def _advice_for_one_size(used: pd.DataFrame) -> str:
    """Point to a column that varies and could be N, as the active parameters of one total size do."""
    numbers = used.drop(columns=["tokens", "flops"]).select_dtypes("number")
    size = used["params"].max()
    for name, values in numbers.items():
        is_part = values.nunique() > 1 and values.between(max(size / 1000, 1e5), size).all()
        if is_part and not re.search("tok|batch|step", str(name).lower()):
            return f". If {name!r} holds the parameters that count, use {column_flag('params', str(name))}"
    return ". For a single size, use the law in tokens or in flops"


def _check_pins(law: Law, pin: Mapping[str, float]) -> None:
    if unknown := [name for name in pin if name not in law.coefficients]:
        raise InputError(
            f"the {law.name} law has {', '.join(law.coefficients)}; it has no {unknown[0]!r} to pin"
        )
    if len(pin) >= law.free:
        raise InputError(
            "every coefficient is pinned, so nothing is left to fit; give them as --coefficients"
        )


def _check_direction(sample: Sample, settings: FitSettings) -> None:
    """Refuse a metric that rises with scale. No law here can, so it would give a confident, flat line."""
    logs = np.log([sample.params, sample.tokens, sample.loss])
    logs -= logs.mean(axis=1, keepdims=True)
    slopes = np.linalg.lstsq(logs[:2].T, logs[2], rcond=1e-6)[0]
    if (slopes > -1e-9).all() or slopes.sum() > _CLEAR_RISE:
        hint = (
            "give its ceiling, such as 1" if settings.ceiling is None else "it does not, so give no ceiling"
        )
        raise InputError(
            f"{settings.metric} does not improve as runs grow, so no scaling law describes it. "
            f"If higher is better, {hint} (--ceiling, or ceiling= in Python)"
        )
