"""What became of each study: it was analyzed, was unchanged, had too few points, or failed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.errors import InputError, SlTrackerError, TooFewPoints
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.summary import describe_left_out
from sl_tracker.points.table import left_out_rows

ANALYZED, UNCHANGED, WAITING, FAILED = "analyzed", "unchanged", "too few points", "failed"
_LEFT_OUT_COLUMNS = ["name", "run", "run_id", "params", "tokens", "loss", "left_out"]


@dataclass(frozen=True)
class Outcome:
    """What became of one study.

    Attributes:
        status: "analyzed", "unchanged", "too few points" or "failed".
        analysis: The analysis, if one was made now.
        error: Why there is none, if the study had too few points or failed.
        watch: Where each running trunk stands.
        needs_a_look: Whether a check failed, the law drifted, or a trunk is off track.
        report: The report's file or address.
        run_id, model_uri: The analysis run and its model version, if it went to MLflow.
        current: Whether the alias `current` is on that version.
    """

    study: str
    status: str
    analysis: Analysis | None = None
    error: Exception | None = None
    watch: tuple[Diagnostic, ...] = ()
    needs_a_look: bool = False
    report: str | None = None
    run_id: str | None = None
    model_uri: str | None = None
    current: bool = False

    def record(self) -> dict[str, Any]:
        """Give the outcome as `--json` prints it."""
        record = {name: value for name, value in vars(self).items() if name != "analysis"}
        if self.analysis is None:
            return record
        fit = self.analysis.fit
        left_out = left_out_rows(fit.points)
        return record | {
            "law": fit.settings.law,
            "count": fit.settings.count,
            "metric": fit.settings.metric,
            "formula": fit.formula,
            "coefficients": fit.coefficients,
            "errors": fit.errors,
            "objective": fit.objective,
            "holdout_error": fit.holdout_error,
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
            return (
                "Nothing changed since the last analysis."
                if self.status == UNCHANGED
                else f"Not analyzed: {problem}"
            )
        fit = self.analysis.fit
        lines = [fit.formula, f"Fitted to {len(fit.sample):,} of {len(fit.points):,} points."]
        return "\n".join([*lines, *describe_left_out(fit.points), "", str(self.analysis)])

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
    """The result of `sl_tracker.analyze`: one `Outcome` for each study, by its name.

    With one study, `fit`, `run_id` and `report` are that study's.
    """

    studies: dict[str, Outcome]

    def __getitem__(self, study: str) -> Outcome:
        return self.studies[study]

    def __iter__(self) -> Iterator[Outcome]:
        return iter(self.studies.values())

    @property
    def _main(self) -> list[Outcome]:
        # A stray run forms a study with too few points, which must not make `fit` and `report` ambiguous.
        return [outcome for outcome in self if outcome.status != WAITING] or list(self)

    @property
    def only(self) -> Outcome:
        """The outcome of the only study. With several studies, this raises `InputError`."""
        if len(self._main) != 1:
            raise InputError(f"there are several studies; index the result by one of {list(self.studies)}")
        return self._main[0]

    @property
    def fit(self) -> Fit:
        """The law of the only study."""
        if self.only.analysis is None:
            raise InputError(f"nothing was fitted: {self.only.status}")
        return self.only.analysis.fit

    @property
    def run_id(self) -> str | None:
        """The MLflow run that holds the analysis of the only study."""
        return self.only.run_id

    @property
    def report(self) -> str | None:
        """The file or address of the only study's report."""
        return self.only.report

    def require_one(self) -> "Outcomes":
        """Raise the studies' errors if none of them could be analyzed."""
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
        """Give the outcomes as `--json` prints them."""
        only = self.only.record() if len(self._main) == 1 else {}
        return only | {"studies": [outcome.record() for outcome in self]}

    def __str__(self) -> str:
        named = len(self.studies) > 1 or any(self.studies)
        return "\n\n".join(f"== Study {o.study!r}\n{o}" if named else str(o) for o in self)
