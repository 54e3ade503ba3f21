"""Renders one small page for several studies: a link to each report, and their comparison on one budget."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sl_tracker.analysis.forecasts import along_own_variable, runs_by_budget, target_flops
from sl_tracker.analysis.options import AnalysisOptions
from sl_tracker.analysis.outcomes import Outcome
from sl_tracker.comparison.compare import JointFit
from sl_tracker.comparison.comparison import Comparison
from sl_tracker.comparison.recipes import Recipe
from sl_tracker.errors import InputError
from sl_tracker.fitting.findings import NOTE, SERIOUS, Badge
from sl_tracker.fitting.result import Fit
from sl_tracker.laws.forms import FLOPS
from sl_tracker.planning.planner import make_plan
from sl_tracker.planning.request import PlanRequest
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

    @property
    def badge(self) -> Badge:
        if self.fit is None:
            return Badge("No law", NOTE)
        # Drift and running trunks raise warnings that the fit itself knows nothing of.
        from_outside = self.warnings and not self.fit.findings.failed
        return Badge("Needs a look", SERIOUS) if from_outside else self.fit.findings.badge

    @property
    def doubts(self) -> list[str]:
        own = [found.finding for found in self.fit.findings.doubts] if self.fit else []
        return list(dict.fromkeys([*self.warnings, *own]))


def render_overview(
    studies: Sequence[ListedStudy],
    options: AnalysisOptions,
    title: str,
    small: Mapping[str, Recipe] | None = None,
) -> str:
    """Give the page. At least one study must have a fit, and the `small` ones borrow the baseline's shape.

    The common budget is the lowest of the studies' own targets, which agree if `options` has a budget. So far
    out the data often cannot tell studies apart, so they are also compared where all of them have runs.
    """
    small = small or {}
    listed = {name: ListedStudy(name, None) for name in small} | {study.name: study for study in studies}
    studies = [listed[name] for name in sorted(listed)]
    fits = {study.name: study.fit for study in studies if study.fit is not None}
    flops = min(target_flops(fit, options.flops, options.plan) for fit in fits.values())
    recipes = {name: Recipe.of_fit(fit) for name, fit in fits.items()}
    comparisons: list[Comparison] = []
    refusal = ""
    # A few stray runs that do not compare must not keep the studies with a law from being ranked.
    for chosen in [{**recipes, **small}] + [recipes] * (bool(small) and len(recipes) > 1):
        try:
            comparisons = _comparisons(chosen, flops)
            break
        except InputError as error:
            refusal = str(error)
    return render(
        "overview.html",
        title=title,
        studies=studies,
        flops=flops,
        settings=next(iter(fits.values())).settings,
        runs={name: _run_for(fit, options.plan.at_budget(flops)) for name, fit in fits.items()},
        comparisons=[(each, _with_bars(each.table)) for each in comparisons[1:]],
        by_scale=comparisons[0] if comparisons else None,
        rows_by_scale={
            study: _with_bars(rows) for each in comparisons[:1] for study, rows in each.table.groupby("study")
        },
        refusal=refusal,
    )


def _comparisons(recipes: Mapping[str, Recipe], flops: float) -> list[Comparison]:
    """Compare across the budgets that the runs cover, then at `flops`, then at the most that all have run."""
    joint = JointFit(dict(sorted(recipes.items())), None)
    measured = float(f"{min(recipe.sample.flops.max() for recipe in recipes.values()):.2g}")
    # Each budget is asked for alone, so that the page and `compare --flops` agree to the last digit.
    return [joint.at(each) for each in (None, *sorted({flops, min(flops, measured)}, reverse=True))]


def _run_for(fit: Fit, request: PlanRequest) -> Mapping[Any, Any] | str | None:
    """Give the study's run for the budget, the reason why it has none, or None if its law ignores compute."""
    if fit.law.scales == (FLOPS,):
        return dict(along_own_variable(fit, runs_by_budget(fit, np.array([request.flops]))).iloc[0].dropna())
    try:
        return vars(make_plan(fit, request)) if fit.law.has_optimum else None
    except InputError as error:
        return str(error)


def _with_bars(table: pd.DataFrame) -> list[dict[Any, Any]]:
    """Add where each multiplier and its interval lie, in percent of a log scale that has 1 in its middle."""
    ends = table[["multiplier_low", "multiplier", "multiplier_high"]].clip(1 / 100, 100).apply(np.log)
    places = 50 + 47 * ends / max(0.2, ends.abs().max().max())
    return table.assign(bar=places.round(1).to_numpy().tolist()).to_dict("records")
