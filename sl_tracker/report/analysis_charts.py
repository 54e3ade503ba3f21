"""The charts of an analysis: the law beside its points, the runs themselves, and the scores."""

from dataclasses import replace

import contourpy
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.forecasts import has_scale
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.numerics import Array, group_close_values
from sl_tracker.planning.held_scales import held_scales
from sl_tracker.points.sizes import format_size
from sl_tracker.points.table import usable, without_estimates
from sl_tracker.report.chart import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    Area,
    Axis,
    Chart,
    Dots,
    Layer,
    Line,
    Note,
    axis_of,
    band,
    join_lines,
    measured_dots,
    percent_tick,
    power_of_ten,
    scale_of,
    shade_of,
    star,
    thin_rows,
)
from sl_tracker.report.curve_charts import expected_curve_chart
from sl_tracker.report.input_charts import input_charts
from sl_tracker.scores.pass_at_k import Sampling
from sl_tracker.scores.score_curve import ScoreCurve
from sl_tracker.wording import format_number, pluralize, shorten

# This many charts of each numbered kind are drawn, and the tables beside them list the rest.
_MOST_OF_A_KIND = 4

# A run this close to a budget, in log FLOPs, is drawn with its IsoFLOP curve.
_NEAR = 0.1
_MOST_BUDGETS = 8

_MOST_TRUNKS = 24
_MOST_EVALUATIONS = 150
_MOST_SIZES = 10
_BINS = 10

_MOST_MODELS = 8


def charts_of(analysis: Analysis) -> dict[str, Chart]:
    """Give the charts by file name. Names of runs and scores are the user's, so those charts are numbered."""
    fit = analysis.scale_fit
    charts = input_charts(analysis.inputs) if analysis.inputs else {}
    if not has_scale(analysis.fit):
        return charts | _of_scores(analysis)
    charts = {"forecast": _forecast_chart(analysis)} | charts
    if analysis.optimum:
        charts |= {"surface": _surface_chart(analysis), "isoflop": _isoflop_chart(analysis)}
    if analysis.plan and analysis.plan.schedule:
        charts["expected_curve"] = expected_curve_chart(fit, analysis.plan)
    for column in ("flops",) if analysis.axes == ("flops",) else ("params", "tokens"):
        if fit.residuals[column].notna().any() and column not in held_scales(analysis.fit):
            charts[f"residuals_{column}"] = _residuals_chart(analysis.fit, column)
    if analysis.optimum:
        charts["trunks"] = _trunks_chart(analysis)
    if len(analysis.watch):
        trunks = [rows for _, rows in analysis.watch.groupby("run") if (rows["low"] < rows["high"]).any()]
        trunks.sort(key=lambda rows: (rows["off_track"].iloc[-1], rows["params"].iloc[-1]), reverse=True)
        for number, rows in enumerate(trunks[:_MOST_OF_A_KIND], start=1):
            charts[f"on_track_{number}"] = _on_track_chart(fit, rows, analysis.watch_ahead)
    return charts | _of_scores(analysis)


def _of_scores(analysis: Analysis) -> dict[str, Chart]:
    charts, scores = {}, analysis.scores
    for kind, stepped in (("score", False), ("emergence", True)):
        curves = [curve for curve in scores.curves if (curve.steps > 1) == stepped]
        for number, curve in enumerate(curves[:_MOST_OF_A_KIND], start=1):
            charts[f"{kind}_{number}"] = _score_chart(analysis, curve)
    for number, (sampling, _) in enumerate(scores.sampling, start=1):
        charts[f"sampling_{number}"] = _pass_at_k_chart(analysis.fit, sampling)
    return charts


def _forecast_chart(analysis: Analysis) -> Chart:
    fit, run, rows = analysis.scale_fit, vars(analysis.run), analysis.scale_fit.residuals
    column = "flops" if analysis.optimum else fit.law.scales[0].column
    shade = "tokens" if column == "params" else "params"
    path, top = analysis.by_budget, rows[column].max()
    x = axis_of(fit, column, rows[column], 3 * run[column], run[column], margin=0.03)
    shown = path[path[column].between(x.low, x.high)]
    y = axis_of(fit, "loss", rows["loss"], shown["low"], run["low"], run["high"])
    law = "Best loss for the budget" if analysis.optimum else "Law"
    law += "" if path is analysis.ridge else ", as constrained"
    layers: list[Layer] = [
        Area([top, x.high, x.high, top], [y.low, y.low, y.high, y.high], "Beyond the data", GREY, 0.1),
        band(path[column], path["low"], path["high"], "95% interval"),
        Line(path[column], path["loss"], law, BLUE),
        measured_dots(measured := without_estimates(rows), column, measured["loss"], shade),
        *_estimates(rows, column),
        Line([run[column]] * 2, [run["low"], run["high"]], color=ORANGE),
        star(
            run[column],
            run["loss"],
            f"{'Recommended' if analysis.plan else 'Forecast'}: {format_number(run['loss'])}",
        ),
    ]
    return Chart("Forecast", x, y, layers, scale_of(fit, rows, shade))


def _estimates(rows: pd.DataFrame, x: str) -> list[Layer]:
    rows = rows.drop(index=without_estimates(rows).index)
    return [Dots(rows[x], rows["loss"], "Estimate", GREY, "diamond", rows=rows)] if len(rows) else []


def _surface_chart(analysis: Analysis) -> Chart:
    fit, run, rows, ridge = (
        analysis.scale_fit,
        vars(analysis.run),
        analysis.scale_fit.residuals,
        analysis.ridge,
    )
    x, y = (
        axis_of(fit, name, rows[name], run[name], 1.6 * run[name], margin=0.07)
        for name in ("params", "tokens")
    )
    scale = axis_of(fit, "loss", rows["loss"], run["loss"], margin=0)
    outline = (
        np.append(ridge["params_low"], ridge["params_high"][::-1]),
        np.append(ridge["tokens_high"], ridge["tokens_low"][::-1]),
    )
    contours, labels = _contours(fit, x, y, scale)
    layers: list[Layer] = [
        Area(*outline, "95% interval"),
        *contours,
        measured_dots(rows, "params", rows["tokens"], "loss"),
        Line(ridge["params"], ridge["tokens"], "Compute-optimal ridge", BLUE, 2.2),
        *labels,
        *_cap(analysis, y),
        star(run["params"], run["tokens"]),
    ]
    return Chart("Loss surface and its ridge", x, y, layers, scale, _unconstrained(analysis))


def _isoflop_chart(analysis: Analysis) -> Chart:
    fit, run, rows, ridge = (
        analysis.scale_fit,
        vars(analysis.run),
        analysis.scale_fit.residuals,
        analysis.ridge,
    )
    budgets = _busiest_budgets(fit.sample.flops)
    near = rows[np.abs(np.log(rows["flops"].to_numpy()[:, None] / budgets)).min(axis=1) <= _NEAR]
    x = axis_of(fit, "params", rows["params"], run["params"] / 4, run["params"] * 6, margin=0.03)
    best = analysis.optimum.loss if analysis.optimum else run["loss"]
    y = axis_of(fit, "loss", near["loss"], best, run["loss"], margin=0.07)
    scale = axis_of(fit, "flops", budgets, margin=0.02)
    sizes = x.grid(90)

    def valley(flops: float) -> Array:
        return _best_fit_loss(fit, sizes, flops / fit.cost(sizes))

    layers: list[Layer] = [
        *(Line(sizes, valley(flops), color=shade_of(flops, scale), width=1.4) for flops in budgets),
        Line(
            sizes,
            valley(analysis.flops),
            f"Target, {power_of_ten(analysis.flops)} FLOPs",
            ORANGE,
            dash="dash",
        ),
        Line(ridge["params"], ridge["loss"], "Best size for each budget", INK, 1.2, "dot"),
        measured_dots(near, "params", near["loss"], "flops", f"Measured, within {_NEAR:.0%} of a budget"),
        *_cap(analysis, y),
        star(run["params"], run["loss"]),
    ]
    return Chart("IsoFLOP curves", x, y, layers, scale, _unconstrained(analysis))


def _cap(analysis: Analysis, y: Axis) -> list[Line]:
    cap = analysis.request.max_params
    return [Line([cap, cap], [y.low, y.high], "Cap on size", GREY, 1.2, "dash")] if cap else []


def _unconstrained(analysis: Analysis) -> str:
    differs = analysis.by_budget is not analysis.ridge
    return "The lines are the law as fitted. Only the star keeps to the constraints." if differs else ""


def _best_fit_loss(fit: FittedLaw, params: ArrayLike, tokens: ArrayLike) -> Array:
    return np.asarray(fit.surface.first(1)(params, tokens)[0])


def _contours(fit: FittedLaw, x: Axis, y: Axis, scale: Axis) -> tuple[list[Layer], list[Layer]]:
    """Make lines of equal loss, evenly spaced along the diagonal, and a label near the upper end of each."""
    params, tokens = np.meshgrid(x.grid(60), y.grid(60))
    losses = _best_fit_loss(fit, params.ravel(), tokens.ravel()).reshape(params.shape)
    generator = contourpy.contour_generator(np.log(params), np.log(tokens), losses, line_type="Separate")
    lines: list[Layer] = []
    labels: list[Layer] = []
    for level in sorted({float(f"{loss:.3g}") for loss in losses.diagonal()[7:-2:7]}):
        if not (pieces := [np.exp(np.asarray(piece)) for piece in generator.lines(level)]):
            continue
        sizes, data = join_lines([piece.T for piece in pieces])
        color = shade_of(level, scale)
        lines.append(Line(sizes, data, "" if lines else "Equal loss, by the law", color, 1))
        at = np.nanargmin(np.abs(y.position(data) - 0.95))
        if y.position(data[at]) < 0.9:
            at = np.nanargmin(np.abs(x.position(sizes) - 0.95))
        if min(x.position(sizes[at]), y.position(data[at])) > 0.04:
            labels.append(Note(sizes[at], data[at], f"{level:g}", color))
    return lines, labels


def _busiest_budgets(flops: Array) -> Array:
    """Choose well-spaced budgets with the most runs near them, which finds a study's own IsoFLOP budgets."""
    logs = np.sort(np.log(flops))
    first, last = np.searchsorted(logs, logs - _NEAR), np.searchsorted(logs, logs + _NEAR, side="right")
    gap = max(np.ptp(logs) / (1.5 * _MOST_BUDGETS), 3 * _NEAR)
    # The largest budget is always shown: the forecast leans on it most.
    chosen = [logs[(first[-1] + last[-1]) // 2]]
    for index in np.lexsort([-logs, first - last]):
        centre = logs[(first[index] + last[index]) // 2]
        if len(chosen) < _MOST_BUDGETS and all(abs(centre - other) > gap for other in chosen):
            chosen.append(centre)
    return np.exp(sorted(chosen))


def _residuals_chart(fit: FittedLaw, column: str) -> Chart:
    rows = fit.residuals
    shade = "tokens" if column == "params" else "params"
    words = {"params": "model size", "tokens": fit.data_unit, "flops": "compute"}[column]
    x = axis_of(fit, column, rows[column])
    room = max(rows["error"].abs().max() / 4, 0.001)
    y = Axis.around("Law / measured − 1", rows["error"], [-room, room], log=False, text=percent_tick)
    layers: list[Layer] = [
        Line([x.low, x.high], [0, 0], color=GREY, width=1),
        measured_dots(rows, column, rows["error"], shade),
    ]
    values = rows[column].to_numpy()
    groups = group_close_values(values, max(np.ptp(np.log(values)) / (1.5 * _BINS), 0.03))
    if 3 <= groups.max() + 1 <= len(rows) / 2:
        middle = rows.groupby(groups)[[column, "error"]].median()
        layers.append(Line(middle[column], middle["error"], "Median", ORANGE, 1.6))
    return Chart(f"Residuals against {words}", x, y, layers, scale_of(fit, rows, shade))


def _trunks_chart(analysis: Analysis) -> Chart:
    fit, rows = analysis.scale_fit, analysis.scale_fit.residuals
    curves, caption = _curves(analysis)
    if caption:
        rows = rows[rows["run"].isin(curves["run"])]
    x = axis_of(fit, "tokens", rows["tokens"], curves["tokens"])
    y = axis_of(fit, "loss", rows["loss"], curves["loss"])
    scale = axis_of(fit, "params", rows["params"], curves["params"], margin=0)
    layers = _trunk_lines(curves, rows, scale) if len(curves) else _law_lines(fit, x, scale)
    measured = without_estimates(rows)
    layers.append(measured_dots(measured, "tokens", measured["loss"], "params", "Annealed point"))
    layers += _estimates(rows, "tokens")
    title = "Trunks and their branches" if len(curves) else f"Loss against {fit.data_unit}, by model size"
    return Chart(title, x, y, layers, scale, caption)


def _on_track_chart(fit: FittedLaw, rows: pd.DataFrame, futures: pd.DataFrame) -> Chart:
    """Chart one running trunk, from its rows of the watch table and the curves that are still to come."""
    known, off = (
        rows.dropna(subset=["low", "high"]),
        rows[rows["off_track"] & ~(rows["loss"] <= rows["high"])],
    )
    ahead = (
        futures[futures["run"] == rows["run"].iloc[-1]].dropna(subset="loss") if len(futures) else known[:0]
    )
    # The first forecasts are so wide that they would flatten the rest.
    shown = known[known["tokens"] >= known["tokens"].max() / 20]
    layers: list[Layer] = [
        band(known["tokens"], known["low"], known["high"], "Expected"),
        Line(rows["tokens"], rows["expected"], color=BLUE, width=1, dash="dash"),
        Line(rows["tokens"], rows["loss"], "This trunk", INK),
        Dots(rows["tokens"][-1:], rows["loss"][-1:], "", INK, rows=rows[-1:]),
    ]
    if len(off):
        layers.append(Dots(off["tokens"], off["loss"], "Off track", ORANGE, rows=off))
    if len(ahead):
        layers.insert(0, band(ahead["tokens"], ahead["low"], ahead["high"]))
        layers.append(Line(ahead["tokens"], ahead["loss"], "Still to come", BLUE))
    x = axis_of(fit, "tokens", shown["tokens"], ahead["tokens"])
    y = axis_of(fit, "loss", shown["loss"], shown["low"], shown["expected"], ahead["low"])
    return Chart(f"Is {shorten(str(rows['name'].iloc[-1]), 40)} on track?", x, y, layers)


def _curves(analysis: Analysis) -> tuple[pd.DataFrame, str]:
    """Choose the evaluations to draw, and give a caption if some trunks are not drawn."""
    fit, curves = analysis.scale_fit, analysis.curves
    rows = fit.residuals
    if fit.settings.loss_name != "loss" or analysis.inputs:
        # Curves hold each trunk's own loss, which is not what this law's points hold.
        return rows[:0], ""
    if not len(curves):
        curves = fit.points
    curves = curves[curves["annealed"].eq(False)] if "annealed" in curves else rows[:0]
    # The steep start of training would squeeze the branches into a corner.
    curves = curves[
        (curves["tokens"] >= rows["tokens"].min() / 3) & curves["loss"].between(0, np.inf, "neither")
    ]
    # A trunk takes its size from its points, which are in the count that the fit uses.
    sizes = rows.groupby("run")["params"].first().sort_values()
    total = len(sizes)
    sizes = thin_rows(sizes[sizes.index.isin(curves["run"])], _MOST_TRUNKS)
    curves = curves[curves["run"].isin(sizes.index)].sort_values("tokens")
    caption = (
        f"{len(sizes)} of {pluralize(total, 'trunk')} are drawn."
        if total > _MOST_TRUNKS and len(sizes)
        else ""
    )
    return curves.assign(params=curves["run"].map(sizes)), caption


def _trunk_lines(curves: pd.DataFrame, points: pd.DataFrame, scale: Axis) -> list[Layer]:
    lines: list[Layer] = []
    gains = []
    for run, rows in curves.groupby("run"):
        if "lr" in rows:
            # Some tables also hold the evaluations made during a decay.
            rows = rows[~(rows["lr"] < 0.99 * rows["lr"].max())]
        rows = thin_rows(rows, _MOST_EVALUATIONS)
        color = shade_of(rows["params"].iloc[0], scale)
        lines.append(Line(rows["tokens"], rows["loss"], "" if lines else "Trunk, before decay", color, 1.2))
        own = points[(points["run"] == run) & (points["tokens"] >= rows["tokens"].min())]
        own = thin_rows(own, _MOST_EVALUATIONS)
        forks = np.minimum(own["tokens"], rows["tokens"].max())
        above = np.interp(np.log(forks), np.log(rows["tokens"]), rows["loss"])
        gains += list(np.transpose([[forks, own["tokens"]], [above, own["loss"]]], (2, 0, 1)))
    return [Line(*join_lines(gains), "Gain from the decay", GREY, 0.8), *lines] if gains else lines


def _law_lines(fit: FittedLaw, x: Axis, scale: Axis) -> list[Layer]:
    sizes = thin_rows(pd.Series(fit.sample.params).groupby(fit.sample.size).median(), _MOST_SIZES)
    tokens = x.grid(60)
    return [
        Line(
            tokens,
            _best_fit_loss(fit, size, tokens),
            "" if index else "Law at one size",
            shade_of(size, scale),
            1.1,
        )
        for index, size in enumerate(sizes)
    ]


def _score_chart(analysis: Analysis, curve: ScoreCurve) -> Chart:
    fit, run, name = analysis.fit, analysis.run, shorten(curve.name, 40)
    # The values are not taken from the residuals, whose own `error` column would hide a score of that name.
    values = usable(fit.points)[curve.name].dropna()
    rows = fit.residuals.loc[values.index]
    forecast = analysis.scores.forecasts.set_index("name").loc[[curve.name]].iloc[0]
    ends = [forecast["score_low"], forecast["score_high"]]
    x = replace(axis_of(fit, "loss", rows["loss"], run.loss), log=False)
    path = curve.at_loss(x.grid(60))
    law = "Fitted curve" if curve.steps == 1 else f"p^{curve.steps}"
    layers: list[Layer] = [
        band(path["loss"], path["score_low"], path["score_high"], "95% interval"),
        Line(path["loss"], path["score"], law, BLUE),
        measured_dots(rows, "loss", values, "params"),
        Line([run.loss] * 2, ends, color=ORANGE),
        star(run.loss, forecast["score"], f"Forecast: {forecast['score']:.3g}"),
    ]
    shown: list[ArrayLike] = [values, path["score"], ends]
    if curve.steps > 1:
        shown.append(rate := curve.worst + (curve.best - curve.worst) * path["step_rate"])
        layers.insert(2, Line(path["loss"], rate, "p, the rate of one step", INK, 1.4, "dash"))
    y = Axis.around(name, *shown, log=False)
    return Chart(f"{name} against loss", x, y, layers, scale_of(fit, rows, "params"))


def _pass_at_k_chart(fit: FittedLaw, sampling: Sampling) -> Chart:
    """Chart the longest-trained model of each size."""
    models = thin_rows(sampling.models.drop_duplicates("params", keep="last"), _MOST_MODELS)[
        ["params", "tokens"]
    ]
    runs = fit.residuals.drop_duplicates(["params", "tokens"]).drop(
        columns=["k", "coverage"], errors="ignore"
    )
    points = sampling.points.drop(columns="run").merge(models).merge(runs, on=["params", "tokens"])
    x = Axis.around("k, samples", points["k"], 4 * points["k"].max(), text=format_size, margin=0.03)
    scale = axis_of(fit, "params", models["params"], margin=0)
    curves = sampling.curve(np.geomspace(1, x.high, 40)).merge(models)
    layers: list[Layer] = []
    for size in models["params"]:
        rows, color = curves[curves["params"] == size], shade_of(size, scale)
        layers += [
            band(rows["k"], rows["low"], rows["high"], "" if layers else "95% interval", color),
            Line(rows["k"], rows["coverage"], "" if layers else "Fitted, for one model", color, 1.4),
        ]
    layers.append(measured_dots(points, "k", points["coverage"], "params"))
    y = Axis.around(
        "pass@k", 0, points["coverage"], curves["high"], log=False, text=percent_tick, margin=0.03
    )
    return Chart(f"{shorten(sampling.task, 40)} pass@k".strip(), x, y, layers, scale)
