"""`Analysis`: all that is said about a fit, computed once for the report, MLflow and the command line."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from sl_tracker.analysis.alternatives import PlanAlternatives
from sl_tracker.analysis.changes import Changes, changes_since
from sl_tracker.analysis.forecasts import (
    ScoreForecasts,
    default_target,
    extrapolations,
    forecast_scores,
    round_budgets,
    runs_by_budget,
)
from sl_tracker.analysis.study import MlflowUi
from sl_tracker.analysis.verdict import Verdict, build_verdict
from sl_tracker.errors import InputError
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.result import Fit, Forecast, Optimum
from sl_tracker.planning.request import PlanRequest


@dataclass(frozen=True, eq=False, repr=False)
class Analysis:
    """A fit with its recommendation and the evidence for it. Printing it gives the verdict.

    Attributes:
        flops: The target budget.
        run: The run that is recommended for that budget.
        optimum: The best run without the request's constraints. It is None for a law in one variable.
        plans: The plan and its alternatives, or None for a law in one variable.
        verdict: The recommendation and the warnings, in words.
        changes: What changed since the previous fit, if there was one.
        curves, ledger, watch: The trunks' evaluations, the record of earlier forecasts, and the running
            trunks with their expected bands. Each is empty where there is no such data.
    """

    fit: Fit
    title: str
    ui: MlflowUi
    flops: float
    run: Forecast
    optimum: Optimum | None
    plans: PlanAlternatives | None
    verdict: Verdict
    by_budget: pd.DataFrame
    extrapolations: pd.DataFrame
    changes: Changes | None
    curves: pd.DataFrame
    ledger: pd.DataFrame
    watch: pd.DataFrame

    @cached_property
    def scores(self) -> ScoreForecasts:
        """The scores that the recommended run is expected to reach."""
        loss = self.plans.loss if self.plans else self.fit.surface(self.run.params, self.run.tokens)
        return forecast_scores(self.fit, loss)

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables that have rows, by the name of their file."""
        residuals = self.fit.residuals
        tables = {
            "points": self.fit.points.assign(fitted=residuals["fitted"], residual=residuals["error"]),
            "optimum_by_budget" if self.optimum else "forecast_by_budget": self.by_budget,
            "extrapolations": self.extrapolations,
            "backtests": self.fit.backtests,
            "scores": self.scores.forecasts,
            "ledger": self.ledger,
            "watch": self.watch,
        }
        if self.plans and not isinstance(self.plans.next_runs, str):
            tables["next_runs"] = self.plans.next_runs.runs
        return {name: table for name, table in tables.items() if len(table)}

    def __str__(self) -> str:
        return str(self.verdict)

    def __repr__(self) -> str:
        return f"<Analysis: {self.verdict.headline}>"


def build_analysis(
    fit: Fit,
    *,
    flops: float | None = None,
    request: PlanRequest | None = None,
    curves: pd.DataFrame | None = None,
    previous: Fit | None = None,
    ledger: pd.DataFrame | None = None,
    watch: pd.DataFrame | None = None,
    alerts: Sequence[Diagnostic] = (),
    title: str = "",
    ui: MlflowUi | None = None,
) -> Analysis:
    """Analyze `fit` for a budget of `flops`, which by default is about ten times its largest run.

    `request` holds the planner's constraints, `previous` is the fit before this one, and `alerts` are
    findings from outside the fit, such as drift.
    """
    if not len(fit.sample):
        raise InputError("an analysis needs a law fitted to points; this one was published or typed in")
    target = flops or default_target(fit)
    budgets = round_budgets(fit, target)
    by_budget = runs_by_budget(fit, budgets)
    row = by_budget[budgets == target].to_dict("records")[0]
    optimum = Optimum.from_row(row) if fit.law.has_optimum else None
    request = replace(request or PlanRequest(), flops=target)
    plans = PlanAlternatives(fit, request, budgets) if optimum else None
    run = plans.plan if plans else Forecast.from_row(row)
    changes = None if previous is None else changes_since(previous, fit, target)
    return Analysis(
        fit=fit,
        title=title,
        ui=ui or MlflowUi(),
        flops=target,
        run=run,
        optimum=optimum,
        plans=plans,
        verdict=build_verdict(fit, run, alerts, changes.summary if changes else ""),
        by_budget=by_budget,
        extrapolations=extrapolations(fit),
        changes=changes,
        curves=pd.DataFrame() if curves is None else curves,
        ledger=pd.DataFrame() if ledger is None else ledger,
        watch=pd.DataFrame() if watch is None else watch,
    )
