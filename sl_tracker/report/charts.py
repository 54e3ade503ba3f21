"""Which charts an analysis has."""

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.report import law_charts, run_charts, score_charts
from sl_tracker.report.chart import Chart

# Of each kind that is numbered; the tables beside them list the rest.
_MOST = 4


def charts_of(analysis: Analysis) -> dict[str, Chart]:
    """By file name. Names of runs and scores are the user's, so those charts are numbered instead."""
    fit = analysis.fit
    charts = {"forecast": law_charts.forecast(analysis)}
    if analysis.optimum:
        charts |= {"surface": law_charts.surface(analysis), "isoflop": law_charts.isoflop(analysis)}
    charts |= {f"residuals_{column}": run_charts.residuals(fit, column) for column in ("params", "tokens")}
    if analysis.optimum:
        charts["trunks"] = run_charts.trunks(analysis)
    if len(analysis.watch):
        trunks = [rows for _, rows in analysis.watch.groupby("run") if (rows["low"] < rows["high"]).any()]
        trunks.sort(key=lambda rows: (rows["off_track"].iloc[-1], rows["params"].iloc[-1]), reverse=True)
        for number, rows in enumerate(trunks[:_MOST], start=1):
            charts[f"on_track_{number}"] = run_charts.on_track(fit, rows)
    return charts | _of_scores(analysis)


def _of_scores(analysis: Analysis) -> dict[str, Chart]:
    charts, scores = {}, analysis.scores
    for kind, stepped in (("score", False), ("emergence", True)):
        curves = [curve for curve in scores.curves if (curve.steps > 1) == stepped]
        for number, curve in enumerate(curves[:_MOST], start=1):
            charts[f"{kind}_{number}"] = score_charts.score(analysis, curve)
    for number, (sampling, _) in enumerate(scores.sampling, start=1):
        charts[f"sampling_{number}"] = score_charts.pass_at_k(analysis.fit, sampling)
    return charts
