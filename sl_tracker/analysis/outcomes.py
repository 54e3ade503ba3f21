"""What became of each study: it was analyzed, was unchanged, had too few points, failed, or lost its law."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.errors import InputError, SlTrackerError, TooFewPoints
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.result import Fit

ANALYZED, UNCHANGED, WAITING, FAILED = "analyzed", "unchanged", "too few points", "failed"
WITHDRAWN = "withdrawn"


@dataclass(frozen=True)
class Outcome:
    """What became of one study.

    Attributes:
        status: "analyzed", "unchanged", "too few points", "failed" or "withdrawn". The last means that a
            law was published, and that its points have since gone and left none in its place.
        analysis: The analysis, if one was made now.
        error: Why there is none, if the study had too few points or failed.
        watch: Where each running trunk stands.
        needs_a_look: Whether a check failed, the law drifted or was withdrawn, or a trunk is off track.
        caveat: The warning that stands on an earlier analysis, which is still on show.
        report: The report's file or address.
        run_id, model_uri: The analysis run and its model version, if it went to MLflow.
        current: Whether the alias `current` is on that version.
        registry_refusal: Why the law has no version or no alias, if the registry is absent or limited.
    """

    study: str
    status: str
    analysis: Analysis | None = None
    error: Exception | None = None
    watch: tuple[Diagnostic, ...] = ()
    needs_a_look: bool = False
    caveat: str = ""
    report: str | None = None
    run_id: str | None = None
    model_uri: str | None = None
    current: bool = False
    registry_refusal: str = ""

    def record(self) -> dict[str, Any]:
        """Give the outcome as `--json` prints it."""
        record = {name: value for name, value in vars(self).items() if name != "analysis"}
        if self.analysis is None:
            return record
        answer = self.analysis.record()
        return record | answer | {"caveat": self.caveat or answer["caveat"]}

    def __str__(self) -> str:
        if self.status == WITHDRAWN:
            return "\n".join([str(self.error), *self._places()])
        parts = [self.caveat, self._findings(), "\n".join(self._places())]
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
        return str(self.analysis)

    def _places(self) -> Iterator[str]:
        told = self.analysis.verdict.warnings if self.analysis else ()
        yield from (f"{found.name.capitalize()}: {found}" for found in self.watch if found not in told)
        if self.report:
            yield f"Report: {self.report}"
        if self.run_id:
            yield f"MLflow run: {self.run_id}"
            alias = "is @current" if self.current else "failed its checks, so @current has not moved"
            if self.registry_refusal:
                alias = f"has no alias, as the model registry cannot give it one: {self.registry_refusal}"
            yield f"Model: {self.model_uri} {alias}"


@dataclass(frozen=True)
class Outcomes:
    """The result of `sl_tracker.analyze`: one `Outcome` for each study, by its name.

    With one study, `fit`, `run_id` and `report` are that study's. With several, `overview` is the file or
    address of the page that compares them.
    """

    studies: dict[str, Outcome]
    overview: str | None = None

    def __getitem__(self, study: str) -> Outcome:
        return self.studies[study]

    def __iter__(self) -> Iterator[Outcome]:
        return iter(self.studies.values())

    @property
    def _main(self) -> list[Outcome]:
        # A stray run forms a study with too few points, which must not make `fit` and `report` ambiguous.
        published = [outcome for outcome in self if outcome.status != WAITING]
        return [outcome for outcome in published if outcome.status != WITHDRAWN] or published or list(self)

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
        kind = (
            TooFewPoints
            if all(isinstance(error, TooFewPoints) for error in errors.values())
            else SlTrackerError
        )
        raise kind(
            "\n".join(["no study could be analyzed", *(f"{name!r}: {e}" for name, e in errors.items())])
        )

    def record(self) -> dict[str, Any]:
        """Give the outcomes as `--json` prints them."""
        only = self.only.record() if len(self._main) == 1 else {}
        return only | {"studies": [outcome.record() for outcome in self], "overview": self.overview}

    def __str__(self) -> str:
        named = len(self.studies) > 1 or any(self.studies)
        parts = [f"== Study {o.study!r}\n{o}" if named else str(o) for o in self]
        return "\n\n".join([*parts, f"Overview: {self.overview}"] if self.overview else parts)
