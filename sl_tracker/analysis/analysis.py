"""`Analysis`: all that is said about a fit, computed once for the report, MLflow and the command line."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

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
from sl_tracker.numerics import Array
from sl_tracker.planning.request import PlanRequest


@dataclass(frozen=True, eq=False, repr=False)
class Analysis:
    """A fit with its recommendation and the evidence for it. Printing it gives the verdict.

    Each part is worked out once, when it is first read.

    Attributes:
        budget: The FLOPs to plan for. The default is about ten times the largest run.
        request: The planner's constraints for that budget.
        previous: The fit before this one, if there was one.
        alerts: Findings from outside the fit, such as drift.
        curves, ledger, watch: The trunks' evaluations, the record of earlier forecasts, and the running
            trunks with their expected bands. Each is empty where there is no such data.
    """

    fit: Fit
    budget: float | None = None
    request: PlanRequest = field(default_factory=PlanRequest)
    previous: Fit | None = None
    alerts: Sequence[Diagnostic] = ()
    curves: pd.DataFrame = field(default_factory=pd.DataFrame)
    ledger: pd.DataFrame = field(default_factory=pd.DataFrame)
    watch: pd.DataFrame = field(default_factory=pd.DataFrame)
    title: str = ""
    ui: MlflowUi = field(default_factory=MlflowUi)

    def __post_init__(self) -> None:
        if not len(self.fit.sample):
            raise InputError("an analysis needs a law fitted to points; this one was published or typed in")

    @property
    def flops(self) -> float:
        """The target budget."""
        return self.budget or default_target(self.fit)

    @cached_property
    def verdict(self) -> Verdict:
        """The recommendation and the warnings, in words."""
        return build_verdict(self.fit, self.run, self.alerts, self.changes.summary if self.changes else "")

    @cached_property
    def run(self) -> Forecast:
        """The run that is recommended for the target budget."""
        return self.plans.plan if self.plans else Forecast.from_row(self._at_target)

    @cached_property
    def optimum(self) -> Optimum | None:
        """The best run without the request's constraints, or None for a law in one variable."""
        return Optimum.from_row(self._at_target) if self.fit.law.has_optimum else None

    @cached_property
    def plans(self) -> PlanAlternatives | None:
        """The plan and its alternatives, or None for a law in one variable."""
        request = replace(self.request, flops=self.flops)
        return PlanAlternatives(self.fit, request, self._budgets) if self.fit.law.has_optimum else None

    @cached_property
    def by_budget(self) -> pd.DataFrame:
        """The run to train at each of a range of round budgets, the target among them."""
        return runs_by_budget(self.fit, self._budgets)

    @cached_property
    def extrapolations(self) -> pd.DataFrame:
        """Forecasts for a grid of runs beyond the data."""
        return extrapolations(self.fit)

    @cached_property
    def changes(self) -> Changes | None:
        """What changed since the previous fit, if there was one."""
        return changes_since(self.previous, self.fit, self.flops) if self.previous else None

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

    @property
    def _budgets(self) -> Array:
        return round_budgets(self.fit, self.flops)

    @property
    def _at_target(self) -> Mapping[Any, Any]:
        return dict(self.by_budget[self._budgets == self.flops].to_dict("records")[0])

    def __str__(self) -> str:
        return str(self.verdict)

    def __repr__(self) -> str:
        return f"<Analysis: {self.verdict.headline}>"
