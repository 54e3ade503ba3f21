"""All that is said about a fit, computed once for the report, MLflow and the command line."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import pandas as pd

from sl_tracker.analysis import forecasts
from sl_tracker.analysis.answers import Answers
from sl_tracker.analysis.changes import Changes, changes_since
from sl_tracker.analysis.scores import Scores, forecast_scores
from sl_tracker.analysis.verdict import Verdict, judge
from sl_tracker.errors import InputError
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.optimum import Optimum, has_optimum
from sl_tracker.fitting.result import Fit
from sl_tracker.planning.amounts import Amount, positive


@dataclass(frozen=True, eq=False, repr=False)
class Analysis:
    fit: Fit
    title: str
    ui_url: str
    # The target budget, and the run recommended for it.
    flops: float
    run: Mapping[str, Any]
    # Both are None for a law in one variable. The optimum is free of the request's constraints.
    optimum: Optimum | None
    answers: Answers | None
    verdict: Verdict
    by_budget: pd.DataFrame
    extrapolations: pd.DataFrame
    changes: Changes | None
    # Each of these is empty where there is no such data.
    curves: pd.DataFrame
    ledger: pd.DataFrame
    watch: pd.DataFrame

    @cached_property
    def scores(self) -> Scores:
        loss = self.answers.loss if self.answers else self.fit.surface(self.run["params"], self.run["tokens"])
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
        if self.answers and not isinstance(self.answers.next_runs, str):
            tables["next_runs"] = self.answers.next_runs.runs
        return {name: table for name, table in tables.items() if len(table)}

    def __str__(self) -> str:
        return str(self.verdict)

    def __repr__(self) -> str:
        return f"<Analysis: {self.verdict.headline}>"


def build_analysis(
    fit: Fit,
    *,
    flops: Amount | None = None,
    request: Mapping[str, Any] | None = None,
    curves: pd.DataFrame | None = None,
    previous: Fit | None = None,
    ledger: pd.DataFrame | None = None,
    watch: pd.DataFrame | None = None,
    alerts: Sequence[Diagnostic] = (),
    title: str = "",
    ui_url: str = "",
) -> Analysis:
    """Analyze `fit` for a budget of `flops`, by default about ten times its largest run.

    `request` holds further keywords of `plan`, such as the hardware or a cap on size. `curves` are the
    trunks' own evaluations, and `previous` is the fit before this one. `ui_url` is the address of the MLflow
    UI; without it the report links to the UI that shows it.
    """
    if not len(fit.sample):
        raise InputError("an analysis needs a law fitted to points; this one was published or typed in")
    target = forecasts.default_target(fit) if flops is None else positive("flops", flops)
    budgets = forecasts.round_budgets(fit, target)
    by_budget = forecasts.by_budget(fit, budgets)
    run = {str(name): value for name, value in by_budget[budgets == target].to_dict("records")[0].items()}
    optimum = answers = None
    if has_optimum(fit.surface.law):
        optimum = Optimum(**{field.name: run[field.name] for field in fields(Optimum)})
        answers = Answers(fit, target, budgets, request or {})
        run = vars(answers.plan)
    changes = None if previous is None else changes_since(previous, fit, target)
    return Analysis(
        fit=fit,
        title=title,
        ui_url=ui_url,
        flops=target,
        run=run,
        optimum=optimum,
        answers=answers,
        verdict=judge(fit, run, alerts, changes.summary if changes else ""),
        by_budget=by_budget,
        extrapolations=forecasts.extrapolations(fit),
        changes=changes,
        curves=pd.DataFrame() if curves is None else curves,
        ledger=pd.DataFrame() if ledger is None else ledger,
        watch=pd.DataFrame() if watch is None else watch,
    )
