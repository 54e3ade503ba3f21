"""`Analysis`: all that is said about a fit, computed once for the report, MLflow and the command line."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sl_tracker.analysis.alternatives import PlanAlternatives
from sl_tracker.analysis.changes import Changes, changes_since
from sl_tracker.analysis.fixed_inputs import FixedInputs
from sl_tracker.analysis.forecasts import (
    ScoreForecasts,
    along_own_variable,
    can_plan,
    extrapolations,
    forecast_scores,
    has_scale,
    round_budgets,
    runs_by_budget,
    target_flops,
)
from sl_tracker.analysis.study import MlflowUi
from sl_tracker.analysis.verdict import Verdict, build_verdict
from sl_tracker.curves.law import CurveLaw
from sl_tracker.errors import InputError
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.result import Fit, Forecast, Optimum
from sl_tracker.fitting.run_findings import FRESH_DATA
from sl_tracker.fitting.summary import describe_inputs
from sl_tracker.numerics import Array
from sl_tracker.planning.expected_curve import with_curve
from sl_tracker.planning.planner import make_plan
from sl_tracker.planning.plans import Plan
from sl_tracker.planning.request import HARDWARE_KEYWORDS, INPUT_KEYWORDS, SCHEDULE_KEYWORDS, PlanRequest
from sl_tracker.points.table import in_metric, left_out_rows

_LEFT_OUT_COLUMNS = ["name", "run", "run_id", "params", "tokens", "loss", "left_out"]


@dataclass(frozen=True, eq=False, repr=False)
class Analysis:
    """A fit with its recommendation and the evidence for it. Printing it gives the verdict.

    Each part is worked out once, when it is first read.

    Attributes:
        budget: The FLOPs to plan for. The default is about ten times the largest run.
        request: The planner's constraints, which every forecast obeys. A budget or a goal in it
            outranks `budget`.
        previous: The fit before this one, if there was one.
        alerts: Findings from outside the fit, such as drift.
        curves, ledger, watch: The trunks' evaluations, the record of earlier forecasts, and the running
            trunks with their expected bands. Each is empty where there is no such data.
        watch_ahead: The running trunks' expected curves, from their latest evaluations to their ends.
        curve_law: The law of the study's whole curves, which gives the plan its expected curve.
    """

    fit: Fit
    budget: float | None = None
    request: PlanRequest = field(default_factory=PlanRequest)
    previous: Fit | None = None
    alerts: Sequence[Diagnostic] = ()
    curves: pd.DataFrame = field(default_factory=pd.DataFrame)
    ledger: pd.DataFrame = field(default_factory=pd.DataFrame)
    watch: pd.DataFrame = field(default_factory=pd.DataFrame)
    watch_ahead: pd.DataFrame = field(default_factory=pd.DataFrame)
    title: str = ""
    ui: MlflowUi = field(default_factory=MlflowUi)
    curve_law: CurveLaw | None = None

    def __post_init__(self) -> None:
        if not len(self.fit.sample):
            raise InputError("an analysis needs a law fitted to points; this one was published or typed in")

    @cached_property
    def flops(self) -> float:
        """The target budget."""
        return target_flops(self.fit, self.budget, self.request)

    @property
    def axes(self) -> tuple[str, ...]:
        """The columns that describe a run to this law. Forecasts say nothing of the others."""
        return tuple(scale.column for scale in self.fit.law.scales)

    @cached_property
    def verdict(self) -> Verdict:
        """The recommendation and the warnings, in words."""
        changed = self.changes.summary if self.changes else ""
        return build_verdict(self.fit, self.run, self.request, self.alerts, changed)

    @cached_property
    def run(self) -> Forecast:
        """The run that is recommended for the target budget."""
        return self.plan or Forecast.from_row(self._at_target)

    @cached_property
    def plan(self) -> Plan | None:
        """That run as a plan, or None for a law that ignores N or D."""
        if not can_plan(self.fit):
            return None
        request = self.request if self.request.has_question else self.request.at_budget(self.flops)
        return with_curve(make_plan(self.fit, request), self.fit, request, self.curve_law)

    @cached_property
    def inputs(self) -> FixedInputs | None:
        """The further inputs as the plan chose them, if the law has any."""
        if not (self.fit.effects and self.plan):
            return None
        return FixedInputs(self.fit, self.fit.effects, self.plan, bool(self.request.max_total_params))

    @cached_property
    def scale_fit(self) -> Fit:
        """The law in N and D alone, with any further inputs as the plan chose them."""
        return self.inputs.as_law() if self.inputs else self.fit

    @cached_property
    def optimum(self) -> Optimum | None:
        """The best run without the request's constraints on N and D, or None for a law in one variable."""
        return self.scale_fit.optimum(self.flops) if self.fit.law.has_optimum else None

    @cached_property
    def plans(self) -> PlanAlternatives | None:
        """The plan and its alternatives, or None for a law in one variable."""
        if not (self.plan and self.fit.law.has_optimum):
            return None
        return PlanAlternatives(self.scale_fit, self.plan, self._scale_request, self._budgets)

    @cached_property
    def _scale_request(self) -> PlanRequest:
        """The request for the target budget, with a cap on all parameters as one on the active ones."""
        kept = {
            name: value
            for name, value in self.request.at_budget(self.flops).given.items()
            if name not in INPUT_KEYWORDS
        }
        if self.request.domain_tokens and not self.request.unique_tokens:
            kept.pop("max_epochs", None)
        if (cap := self.request.max_total_params) and self.plan and self.plan.total_params:
            active = max(cap / self.plan.total_params, 1) * self.plan.params
            kept["max_params"] = min(active, self.request.max_params or np.inf)
        return PlanRequest(**kept)

    @cached_property
    def ridge(self) -> pd.DataFrame:
        """The best run without any constraint at each of a range of round budgets, the target among them."""
        runs = along_own_variable(self.scale_fit, runs_by_budget(self.scale_fit, self._budgets))
        return runs.assign(budget=self._budgets)

    @cached_property
    def by_budget(self) -> pd.DataFrame:
        """The run to train at each `budget` of the ridge, under the request's constraints."""
        if self.plans and self.plans.request.given.keys() - {
            "flops",
            "within",
            *HARDWARE_KEYWORDS,
            *SCHEDULE_KEYWORDS,
        }:
            return self.plans.by_budget
        return self.ridge

    @cached_property
    def extrapolations(self) -> pd.DataFrame:
        """Forecasts for a grid of runs beyond the data."""
        return extrapolations(
            self.scale_fit, self._scale_request, self.plans.data if self.plans else FRESH_DATA
        )

    @cached_property
    def changes(self) -> Changes | None:
        """What changed since the previous fit, if there was one."""
        return changes_since(self.previous, self.fit, self.flops) if self.previous else None

    @cached_property
    def scores(self) -> ScoreForecasts:
        """The scores that the recommended run is expected to reach."""
        if self.plans:
            return forecast_scores(self.fit, self.plans.loss)
        if self.plan:
            return forecast_scores(self.fit, self.scale_fit.surface(self.plan.params, self.plan.tokens))
        run = runs_by_budget(self.fit, np.array([self.flops]))
        return forecast_scores(self.fit, self.fit.surface(run["params"], run["tokens"]))

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables that have rows, by the name of their file."""
        fit, residuals = self.fit, self.fit.residuals
        points = in_metric(fit.points, fit.settings.metric, fit.settings.ceiling).assign(
            fitted=fit.in_metric(residuals)["fitted"], residual=residuals["error"]
        )
        by_budget, beyond = (
            fit.in_metric(runs).dropna(axis=1, how="all") for runs in (self.by_budget, self.extrapolations)
        )
        tables = {
            "points": points,
            "optimum_by_budget" if self.plans else "forecast_by_budget": by_budget
            if has_scale(fit)
            else by_budget[:0],
            "extrapolations": beyond if has_scale(fit) else beyond[:0],
            "domain_effects": fit.domain_effects,
            "backtests": self.fit.backtests,
            "scores": self.scores.forecasts,
            "ledger": self.ledger,
            "watch": self.watch,
            "watch_ahead": self.watch_ahead,
        }
        if self.plan:
            tables |= {"expected_curve": self.plan.curve, "decays": self.plan.decays}
        if self.plans and not isinstance(self.plans.next_runs, str):
            tables["next_runs"] = self.plans.next_runs.runs
        return {name: table for name, table in tables.items() if len(table)}

    def record(self) -> dict[str, Any]:
        """Give the analysis as `--json` prints it."""
        fit, verdict = self.fit, self.verdict
        return verdict.warnings.record() | {
            "headline": verdict.headline,
            "conditions": verdict.conditions,
            "plan": self.plan.record() if self.plan else None,
            "optimum": self.optimum,
            "law": fit.settings.law,
            "count": fit.settings.count,
            "metric": fit.settings.metric,
            "columns": fit.columns,
            "formula": fit.formula,
            "coefficients": fit.coefficients,
            "errors": fit.errors,
            "objective": fit.objective,
            "holdout_error": fit.holdout_error,
            "backtests": fit.backtests,
            "warnings": verdict.warnings,
            "points": len(fit.sample),
            "left_out": fit.in_metric(left_out_rows(fit.points).filter(_LEFT_OUT_COLUMNS)),
        }

    @property
    def _budgets(self) -> Array:
        return round_budgets(self.fit, self.flops)

    @property
    def _at_target(self) -> Mapping[Any, Any]:
        return dict(self.ridge[self._budgets == self.flops].to_dict("records")[0])

    def __str__(self) -> str:
        fit = self.fit
        law = [
            fit.formula,
            *describe_inputs(fit),
            f"Fitted to {len(fit.sample):,} of {len(fit.points):,} points.",
        ]
        return "\n".join([str(self.verdict), "", *law, *self.verdict.sources])

    def __repr__(self) -> str:
        return f"<Analysis: {self.verdict.headline}>"
