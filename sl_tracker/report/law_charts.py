"""Charts of the law beside its points: the forecast, the surface and the IsoFLOP curves."""

import contourpy
import numpy as np
from numpy.typing import ArrayLike

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.numerics import Array
from sl_tracker.report.chart import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    Area,
    Axis,
    Chart,
    Layer,
    Line,
    Note,
    axis_of,
    band,
    join_lines,
    measured_dots,
    power_of_ten,
    scale_of,
    shade_of,
    star,
)
from sl_tracker.wording import format_number

# A run this close to a budget, in log FLOPs, is drawn with its IsoFLOP curve.
_NEAR = 0.1
_MOST_BUDGETS = 8


def forecast_chart(analysis: Analysis) -> Chart:
    fit, run, rows = analysis.fit, vars(analysis.run), analysis.fit.residuals
    column = "flops" if analysis.optimum else fit.law.scales[0].column
    shade = "tokens" if column == "params" else "params"
    path, top = analysis.by_budget, rows[column].max()
    x = axis_of(fit, column, rows[column], 3 * run[column], run[column], margin=0.03)
    shown = path[path[column].between(x.low, x.high)]
    y = axis_of(fit, "loss", rows["loss"], shown["low"], run["low"], run["high"])
    law = "Best loss for the budget" if analysis.optimum else "Law"
    layers: list[Layer] = [
        Area([top, x.high, x.high, top], [y.low, y.low, y.high, y.high], "Beyond the data", GREY, 0.1),
        band(path[column], path["low"], path["high"], "95% interval"),
        Line(path[column], path["loss"], law, BLUE),
        measured_dots(rows, column, rows["loss"], shade),
        Line([run[column]] * 2, [run["low"], run["high"]], color=ORANGE),
        star(
            run[column],
            run["loss"],
            f"{'Recommended' if analysis.optimum else 'Forecast'}: {format_number(run['loss'])}",
        ),
    ]
    return Chart("Forecast", x, y, layers, scale_of(fit, rows, shade))


def surface_chart(analysis: Analysis) -> Chart:
    fit, run, rows, ridge = analysis.fit, vars(analysis.run), analysis.fit.residuals, analysis.by_budget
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
        star(run["params"], run["tokens"]),
    ]
    return Chart("Loss surface and its ridge", x, y, layers, scale)


def isoflop_chart(analysis: Analysis) -> Chart:
    fit, run, rows, ridge = analysis.fit, vars(analysis.run), analysis.fit.residuals, analysis.by_budget
    budgets = _busiest_budgets(fit.sample.flops)
    near = rows[np.abs(np.log(rows["flops"].to_numpy()[:, None] / budgets)).min(axis=1) <= _NEAR]
    x = axis_of(fit, "params", rows["params"], run["params"] / 4, run["params"] * 6, margin=0.03)
    best = analysis.optimum.loss if analysis.optimum else run["loss"]
    y = axis_of(fit, "loss", near["loss"], best, run["loss"], margin=0.07)
    scale = axis_of(fit, "flops", budgets, margin=0.02)
    sizes = x.grid(90)

    def valley(flops: float) -> Array:
        return best_fit_loss(fit, sizes, flops / fit.cost(sizes))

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
        star(run["params"], run["loss"]),
    ]
    return Chart("IsoFLOP curves", x, y, layers, scale)


def best_fit_loss(fit: FittedLaw, params: ArrayLike, tokens: ArrayLike) -> Array:
    return np.asarray(fit.surface.first(1)(params, tokens)[0])


def _contours(fit: FittedLaw, x: Axis, y: Axis, scale: Axis) -> tuple[list[Layer], list[Layer]]:
    """Make lines of equal loss, evenly spaced along the diagonal, and a label near the upper end of each."""
    params, tokens = np.meshgrid(x.grid(60), y.grid(60))
    losses = best_fit_loss(fit, params.ravel(), tokens.ravel()).reshape(params.shape)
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
