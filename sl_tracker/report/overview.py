"""Renders one small page for several studies: a link to each report, and their comparison on one budget."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from sl_tracker.analysis.forecasts import default_target, runs_by_budget
from sl_tracker.analysis.options import AnalysisOptions
from sl_tracker.analysis.outcomes import Outcome
from sl_tracker.comparison.compare import Comparison, compare_fits
from sl_tracker.errors import InputError
from sl_tracker.fitting.result import Fit
from sl_tracker.planning.planner import make_plan
from sl_tracker.report.templates import render

OVERVIEW_FILE = "overview.html"


@dataclass(frozen=True)
class ListedStudy:
    """A study as the overview lists it.

    Attributes:
        link: The address of its report, as a path from the overview or as a page of the MLflow UI.
        warnings: Its serious findings.
        problem: Why it has no fit, if it has none.
    """

    name: str
    fit: Fit | None
    link: str = ""
    warnings: Sequence[str] = ()
    problem: str = ""

    @classmethod
    def of(cls, outcome: Outcome, link: str) -> "ListedStudy":
        if (analysis := outcome.analysis) is None:
            return cls(outcome.study, None, problem=str(outcome.error or outcome.status))
        warnings = [found.finding for found in analysis.verdict.warnings if found.serious]
        return cls(outcome.study, analysis.fit, link, warnings)


def render_overview(studies: Sequence[ListedStudy], options: AnalysisOptions, title: str) -> str:
    """Give the page. At least one study must have a fit.

    The common budget is that of `options`, or else the lowest of the studies' own targets.
    """
    studies = sorted(studies, key=lambda study: study.name)
    fits = {study.name: study.fit for study in studies if study.fit is not None}
    flops = options.flops or min(map(default_target, fits.values()))
    comparison: Comparison | None
    try:
        comparison, refusal = compare_fits(fits, None, flops), ""
    except InputError as error:
        comparison, refusal = None, str(error)
    return render(
        "overview.html",
        title=title,
        studies=studies,
        flops=flops,
        settings=next(iter(fits.values())).settings,
        request=options.plan,
        runs={name: _run_for(fit, flops, options) for name, fit in fits.items()},
        comparison=comparison,
        refusal=refusal,
        rows=_with_bars(comparison.table) if comparison else [],
    )


def _run_for(fit: Fit, flops: float, options: AnalysisOptions) -> Mapping[Any, Any] | str | None:
    """Give the study's run for the budget, the reason why it has none, or None if its law ignores compute."""
    if not fit.law.has_optimum:
        by_compute = fit.law.scales[0].column == "flops"
        row = runs_by_budget(fit, pd.Series([flops]).to_numpy()).iloc[0]
        return dict(row[["loss", "low", "high", "bet"]]) if by_compute else None
    try:
        return vars(make_plan(fit, replace(options.plan, flops=flops)))
    except InputError as error:
        return str(error)


def _with_bars(table: pd.DataFrame) -> list[dict[Any, Any]]:
    """Add where each multiplier and its interval lie, in percent of a log scale that has 1 in its middle."""
    ends = table[["multiplier_low", "multiplier", "multiplier_high"]].clip(1 / 100, 100).map(math.log)
    places = 50 + 47 * ends / max(0.2, ends.abs().max().max())
    return table.assign(bar=places.round(1).to_numpy().tolist()).to_dict("records")
