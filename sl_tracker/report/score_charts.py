"""Charts of scores against loss, and of pass@k against k."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.points.sizes import format_size
from sl_tracker.points.table import usable
from sl_tracker.report.chart import (
    BLUE,
    INK,
    ORANGE,
    Axis,
    Chart,
    Layer,
    Line,
    axis_of,
    band,
    measured_dots,
    percent_tick,
    scale_of,
    shade_of,
    star,
    thin_rows,
)
from sl_tracker.scores.pass_at_k import Sampling
from sl_tracker.scores.score_curve import ScoreCurve
from sl_tracker.wording import shorten

_MOST_MODELS = 8


def score_chart(analysis: Analysis, curve: ScoreCurve) -> Chart:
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


def pass_at_k_chart(fit: FittedLaw, sampling: Sampling) -> Chart:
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
