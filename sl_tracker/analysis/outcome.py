"""What became of each study: analyzed, unchanged, short of points, or failed."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from sl_tracker.errors import InputError, SlTrackerError, TooFewPoints
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.summary import describe_left_out
from sl_tracker.points.table import one_study, studies

if TYPE_CHECKING:
    from sl_tracker.analysis.analysis import Analysis
    from sl_tracker.fitting.result import Fit

ANALYZED, UNCHANGED, WAITING, FAILED = "analyzed", "unchanged", "too few points", "failed"
_LEFT_OUT_COLUMNS = ["name", "run", "run_id", "params", "tokens", "loss", "left_out"]


@dataclass(frozen=True)
class Outcome:
    study: str
    status: str
    analysis: "Analysis | None" = None
    error: Exception | None = None
    # Where each running trunk stands.
    watch: tuple[Diagnostic, ...] = ()
    needs_a_look: bool = False
    # The report's file or address; in MLflow, also the run and the version of the model.
    report: str | None = None
    run_id: str | None = None
    model_uri: str | None = None
    # Whether the alias `current` is on this analysis.
    current: bool = False

    def record(self) -> dict[str, Any]:
        record = {name: value for name, value in vars(self).items() if name != "analysis"}
        if self.analysis is None:
            return record
        fit = self.analysis.fit
        left_out = fit.points[fit.points["left_out"] != ""]
        return record | {
            "law": fit.settings.law,
            "count": fit.settings.count,
            "metric": fit.settings.metric,
            "formula": fit.formula,
            "coefficients": fit.coefficients,
            "errors": fit.errors,
            "objective": fit.objective,
            "hidden_size_error": fit.hidden_size_error,
            "optimum": self.analysis.optimum,
            "backtests": fit.backtests,
            "warnings": self.analysis.verdict.warnings,
            "points": len(fit.sample),
            "left_out": left_out.filter(_LEFT_OUT_COLUMNS),
        }

    def __str__(self) -> str:
        parts = [self._findings(), "\n".join(self._places())]
        return "\n\n".join(filter(None, parts))

    def _findings(self) -> str:
        if self.analysis is None:
            known = isinstance(self.error, SlTrackerError | OSError)
            problem = str(self.error) if known else repr(self.error)
            state = {UNCHANGED: "Nothing changed since the last analysis.", ANALYZED: "Finished publishing."}
            return state.get(self.status, f"Not analyzed: {problem}")
        fit = self.analysis.fit
        lines = [fit.formula, f"Fitted to {len(fit.sample):,} of {len(fit.points):,} points."]
        return "\n".join([*lines, *describe_left_out(fit), "", str(self.analysis)])

    def _places(self) -> Iterator[str]:
        told = self.analysis.verdict.warnings if self.analysis else ()
        yield from (f"{found.name.capitalize()}: {found}" for found in self.watch if found not in told)
        if self.report:
            yield f"Report: {self.report}"
        if self.run_id:
            yield f"MLflow run: {self.run_id}"
            alias = "is @current" if self.current else "failed its checks, so @current has not moved"
            yield f"Model: {self.model_uri} {alias}"


@dataclass(frozen=True)
class Outcomes:
    """One outcome for each study, by its name. With one study, `fit`, `run_id` and `report` are its own."""

    studies: dict[str, Outcome]

    def __getitem__(self, study: str) -> Outcome:
        return self.studies[study]

    def __iter__(self) -> Iterator[Outcome]:
        return iter(self.studies.values())

    @property
    def _main(self) -> list[Outcome]:
        # A stray run in a study of its own should not change the shape of the answer.
        return [outcome for outcome in self if outcome.status != WAITING] or list(self)

    @property
    def only(self) -> Outcome:
        if len(self._main) != 1:
            raise InputError(f"there are several studies; index the result by one of {list(self.studies)}")
        return self._main[0]

    @property
    def fit(self) -> "Fit":
        if self.only.analysis is None:
            raise InputError(f"nothing was fitted: {self.only.status}")
        return self.only.analysis.fit

    @property
    def run_id(self) -> str | None:
        return self.only.run_id

    @property
    def report(self) -> str | None:
        return self.only.report

    def require_one(self) -> "Outcomes":
        """Raises if no study could be analyzed."""
        errors = {outcome.study: outcome.error for outcome in self if outcome.error}
        if len(errors) < len(self.studies):
            return self
        if len(errors) == 1:
            raise errors.popitem()[1]
        kind = TooFewPoints if all(outcome.status == WAITING for outcome in self) else SlTrackerError
        raise kind(
            "\n".join(["no study could be analyzed", *(f"{name!r}: {e}" for name, e in errors.items())])
        )

    def record(self) -> dict[str, Any]:
        only = self.only.record() if len(self._main) == 1 else {}
        return only | {"studies": [outcome.record() for outcome in self]}

    def __str__(self) -> str:
        named = len(self.studies) > 1 or any(self.studies)
        return "\n\n".join(f"== Study {o.study!r}\n{o}" if named else str(o) for o in self)


def chosen_studies(points: pd.DataFrame, study: str | None) -> dict[str, pd.DataFrame]:
    return studies(points if study is None else one_study(points, study))


def attempt(study: str, work: Callable[[], Outcome]) -> Outcome:
    """Whatever goes wrong with one study, the others are still analyzed."""
    try:
        return work()
    except TooFewPoints as error:
        return Outcome(study, WAITING, error=error)
    except Exception as error:
        if not isinstance(error, SlTrackerError | OSError):
            logging.getLogger("sl_tracker").exception("The analysis of study %r broke", study)
        return Outcome(study, FAILED, error=error, needs_a_look=True)
