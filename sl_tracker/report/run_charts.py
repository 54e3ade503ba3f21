"""Charts of the runs themselves: their residuals, their trunks and branches, and those still running."""

import numpy as np
import pandas as pd

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.numerics import group_close_values
from sl_tracker.report.chart import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    Axis,
    Chart,
    Dots,
    Layer,
    Line,
    axis_of,
    band,
    join_lines,
    measured_dots,
    percent_tick,
    scale_of,
    shade_of,
    thin_rows,
)
from sl_tracker.report.law_charts import best_fit_loss
from sl_tracker.wording import pluralize, shorten

_MOST_TRUNKS = 24
_MOST_EVALUATIONS = 150
_MOST_SIZES = 10
_BINS = 10


def residuals_chart(fit: FittedLaw, column: str) -> Chart:
    rows = fit.residuals
    shade, words = ("tokens", "model size") if column == "params" else ("params", fit.data_unit)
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


def trunks_chart(analysis: Analysis) -> Chart:
    fit, rows = analysis.fit, analysis.fit.residuals
    curves, caption = _curves(analysis)
    if caption:
        rows = rows[rows["run"].isin(curves["run"])]
    x = axis_of(fit, "tokens", rows["tokens"], curves["tokens"])
    y = axis_of(fit, "loss", rows["loss"], curves["loss"])
    scale = axis_of(fit, "params", rows["params"], curves["params"], margin=0)
    layers = _trunk_lines(curves, rows, scale) if len(curves) else _law_lines(fit, x, scale)
    layers.append(measured_dots(rows, "tokens", rows["loss"], "params", "Annealed point"))
    title = "Trunks and their branches" if len(curves) else f"Loss against {fit.data_unit}, by model size"
    return Chart(title, x, y, layers, scale, caption)


def on_track_chart(fit: FittedLaw, rows: pd.DataFrame) -> Chart:
    """Chart one running trunk, from its rows of the watch table."""
    known, off = rows.dropna(subset=["low", "high"]), rows[rows["off_track"]]
    shown = rows[rows["tokens"] >= known["tokens"].min() / 2]
    layers: list[Layer] = [
        band(known["tokens"], known["low"], known["high"], "Expected from smaller trunks"),
        Line(rows["tokens"], rows["expected"], color=BLUE, width=1, dash="dash"),
        Line(rows["tokens"], rows["loss"], "This trunk", INK),
        Dots(rows["tokens"][-1:], rows["loss"][-1:], "", INK, rows=rows[-1:]),
    ]
    if len(off):
        layers.append(Dots(off["tokens"], off["loss"], "Off track", ORANGE, rows=off))
    x = axis_of(fit, "tokens", shown["tokens"])
    y = axis_of(fit, "loss", shown["loss"], known["low"], known["high"])
    return Chart(f"Is {shorten(str(rows['name'].iloc[-1]), 40)} on track?", x, y, layers)


def _curves(analysis: Analysis) -> tuple[pd.DataFrame, str]:
    """Choose the evaluations to draw, and give a caption if some trunks are not drawn."""
    fit, curves = analysis.fit, analysis.curves
    rows = fit.residuals
    if fit.settings.ceiling is not None or fit.settings.metric != "loss":
        # Curves hold the loss, which is not what this law was fitted to.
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
            best_fit_loss(fit, size, tokens),
            "" if index else "Law at one size",
            shade_of(size, scale),
            1.1,
        )
        for index, size in enumerate(sizes)
    ]
