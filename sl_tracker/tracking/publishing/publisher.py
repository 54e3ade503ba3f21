"""Writes analyses to MLflow, in an order that is safe to stop at any step.

reading/series.py explains the protocol.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import time_ns
from typing import TypeVar

from mlflow import MlflowClient
from mlflow.entities import Run, RunTag
from mlflow.exceptions import MlflowException

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.ledger import write_ledger
from sl_tracker.analysis.outcomes import UNCHANGED, WITHDRAWN, Outcome, Outcomes
from sl_tracker.analysis.study import MlflowUi
from sl_tracker.credentials import public_uri
from sl_tracker.errors import TooFewPoints
from sl_tracker.report.folder import FIT_FILE, REPORT_FILE, write_analysis, write_drawings, write_results
from sl_tracker.report.overview import OVERVIEW_FILE
from sl_tracker.tracking import keys
from sl_tracker.tracking.client import end_run, files_of
from sl_tracker.tracking.mlflow_internals import local_path
from sl_tracker.tracking.publishing.analysis_run import create_draft, fill_run, watch_tags
from sl_tracker.tracking.publishing.descriptions import caveat_of
from sl_tracker.tracking.publishing.expected_curves import publish_expected_curves
from sl_tracker.tracking.publishing.front_page import link_experiments, publish_overview
from sl_tracker.tracking.publishing.registration import move_alias, register, update_description
from sl_tracker.tracking.publishing.saved_model import MODEL_FOLDER, save_model
from sl_tracker.tracking.publishing.withdrawal import laws_to_withdraw, withdraw
from sl_tracker.tracking.reading.experiments import is_active
from sl_tracker.tracking.reading.lineage import Lineage
from sl_tracker.tracking.reading.registry import RegistryRefusal, refusals
from sl_tracker.tracking.reading.series import ConcurrentPublication, Series
from sl_tracker.tracking.reading.tracked_study import LEDGER_FILE, TrackedStudy

T = TypeVar("T")


class MlflowOutput:
    """The pipeline's output for MLflow.

    With `only_changed`, a study whose inputs are the same is not analyzed. With `draw_later`, an analysis is
    published without its figures and report, which take most of the time, and `add_drawings` adds them.
    """

    def __init__(
        self, lineage: Lineage, studies: Iterable[TrackedStudy], only_changed: bool, draw_later: bool = False
    ) -> None:
        self._lineage, self._only_changed, self._draw_later = lineage, only_changed, draw_later
        self._studies = {study.name: study for study in studies}
        # The series that this job has written to, as they are now.
        self._written: dict[str, Series] = {}

    def unchanged(self, study: str) -> Outcome | None:
        """Finish what an earlier job left undone, and see whether its analysis is still current."""
        tracked = self._studies[study]
        run = tracked.series.latest
        is_same = self._only_changed and run is not None and _is_current(run, tracked, self._draw_later)
        with tracked.experiments.connect() as client:
            series = _register_late(client, tracked) if is_same else tracked.series
            series, refusal = self._finish(client, series)
            if run is None or not is_same:
                return None
            # The job that published this run may have died before it could raise the alarm.
            tags = run.data.tags
            needs_a_look, statuses = run.info.status != "FINISHED" and keys.WARNINGS in tags, {}
        if tags.get(keys.WATCHED, "") != tracked.trunks_digest:
            # New evaluations of a running trunk call for a new analysis only if it left its band or came
            # back.
            news = watch_tags(tracked)
            if tags.get(keys.OFF_TRACK, "") != news[keys.OFF_TRACK]:
                return None
            with tracked.experiments.connect() as client:
                client.log_batch(
                    run.info.run_id, tags=[RunTag(*tag) for tag in news.items()], synchronous=True
                )
            needs_a_look, statuses = needs_a_look or bool(tracked.watch.off_track), tracked.watch.statuses
        watch = tuple(statuses.values())
        outcome = Outcome(study, UNCHANGED, watch=watch, needs_a_look=needs_a_look, caveat=caveat_of(run))
        return _located(outcome, tracked.ui, series, refusal)

    def write(self, analysis: Analysis, outcome: Outcome) -> Outcome:
        study = self._studies[outcome.study]
        with TemporaryDirectory() as scratch:
            # Whatever can fail for reasons of our own does so before MLflow sees anything.
            folder = Path(scratch, "analysis")
            (write_results if self._draw_later else write_analysis)(analysis, folder)
            write_ledger(analysis.ledger, folder / LEDGER_FILE)
            save_model(folder / FIT_FILE, folder / MODEL_FOLDER)
            with study.experiments.connect() as client:
                series = _publish(client, study, analysis, folder, self._draw_later)
                series, refusal = self._finish(client, series)
        return _located(outcome, study.ui, series, refusal)

    def _finish(self, client: MlflowClient, series: Series) -> tuple[Series, str]:
        series, refusal = finish_publication(client, series, self._lineage)
        self._written[series.id] = series
        return series, refusal

    def finish(self, analyzed: Mapping[str, Outcome]) -> Outcomes:
        """Withdraw the laws that lost their points, and update what the experiments show."""
        lineage, outcomes = self._lineage, dict(analyzed)
        all_series = lineage.stored | self._written
        with lineage.experiments.connect() as client:
            for name in (name for name, outcome in analyzed.items() if outcome.watch):
                publish_expected_curves(client, self._studies[name])
            for key in lineage.stored:
                all_series[key] = self._review(client, all_series[key], analyzed, outcomes)
            every = list(all_series.values())
            try:
                overview, overviews = publish_overview(client, lineage, every, analyzed, lineage.ui)
            except BaseException:
                # Whatever befalls the overview, the description must not keep an older recommendation.
                link_experiments(client, lineage, every, [])
                raise
            _retrying(
                lambda: link_experiments(client, lineage, every, overviews), len(lineage.experiment_ids)
            )
        address = _address(lineage.ui, overview, OVERVIEW_FILE) if overview else None
        return Outcomes(dict(sorted(outcomes.items())), address)

    def _review(
        self, client: MlflowClient, series: Series, analyzed: Mapping[str, Outcome], told: dict[str, Outcome]
    ) -> Series:
        """Withdraw what a stored series shows without grounds, and say so in `told`."""
        lineage, stored = self._lineage, self._lineage.stored[series.id]
        study = lineage.study_now(stored)
        is_asked = lineage.options.study is None or study in (lineage.options.study, *self._studies)
        if not (series.history and is_asked and lineage.has_these_experiments(series)):
            return series
        outcome, is_ours = analyzed.get(study), lineage.is_of_this_job(stored)
        has_law = outcome is not None and (not outcome.error or self._studies[study].gives_a_law)
        if outcome and outcome.error and has_law:
            return series
        found, successor = list(laws_to_withdraw(lineage, series, study, has_law)), ""
        if is_ours and lineage.continued.get(study) != series.id and outcome:
            if has_law and lineage.whereabouts(series.history[-1]).feeding[study]:
                successor = self._studies[study].series.id
                reason = f"its points have joined those of {self._studies[study].series.model.name}."
                found = [(run, reason) for run in (series.best, series.history[-1]) if run]
            else:
                found = list(laws_to_withdraw(lineage, series, study, has_law=False))
            outcome, study = None, f"{study} ({series.model.name})"
        was_told = bool(successor and series.history[-1].data.tags.get(keys.SUCCESSOR))
        for run, reason in found:
            series = withdraw(client, series, series.runs[run.info.run_id], reason, successor)
        if found and series.model.exists:
            with suppress(RegistryRefusal):
                update_description(client, series, lineage.title)
        if found and is_ours and not was_told:
            told[study] = _withdrawn(outcome or Outcome(study, WITHDRAWN), lineage.ui, series, found[-1])
        return series


def add_drawings(client: MlflowClient, run_id: str, analysis: Analysis) -> None:
    with TemporaryDirectory() as folder:
        write_drawings(analysis, Path(folder))
        with files_of(client, client.get_run(run_id)) as files:
            files.log_artifacts(folder)
    client.delete_tag(run_id, keys.UNDRAWN)


def _is_current(run: Run, study: TrackedStudy, draw_later: bool) -> bool:
    """Whether the latest analysis has today's inputs, is not withdrawn, and has its model and its report."""
    tags, series = run.data.tags, study.series
    has_its_model = series.version_of(run) or keys.UNREGISTERED in tags or series.model.refusal
    is_whole = keys.SERIES in tags and keys.WITHDRAWN not in tags and (draw_later or keys.UNDRAWN not in tags)
    return bool(run.data.params[keys.FINGERPRINT] == study.fingerprint and has_its_model and is_whole)


def _publish(
    client: MlflowClient, study: TrackedStudy, analysis: Analysis, folder: Path, is_undrawn: bool
) -> Series:
    """Upload a draft and register it. Give the series with the run in it."""
    before, experiment_ids = study.series, study.lineage.experiment_ids
    run = create_draft(client, analysis, study)
    try:
        fill_run(client, run, analysis, study)
        if is_undrawn:
            client.set_tag(run.info.run_id, keys.UNDRAWN, "true", synchronous=True)
        with files_of(client, run) as files:
            files.log_artifacts(str(folder))
        try:
            register(client, before, client.get_run(run.info.run_id), study.title)
        except RegistryRefusal as refusal:
            client.set_tag(run.info.run_id, keys.UNREGISTERED, str(refusal), synchronous=True)
            if before.read_again(client, experiment_ids).next_number > before.next_number:
                raise ConcurrentPublication from None
            end_run(client, run.info.run_id, "FINISHED", time_ns() // 10**6)
    except BaseException as error:
        with suppress(MlflowException):
            client.delete_run(run.info.run_id)
        # The winner of a race deletes the loser's draft, and the loser's writes then fail.
        is_refused = isinstance(error, MlflowException)
        if is_refused and before.read_again(client, experiment_ids).next_number > before.next_number:
            raise ConcurrentPublication from None
        raise
    series = before.read_again(client, experiment_ids).with_run(client.get_run(run.info.run_id))
    if series.model.refusal:
        # A registry that takes versions but cannot list them has no say in a race.
        end_run(client, run.info.run_id, "FINISHED", time_ns() // 10**6)
        series = series.with_run(client.get_run(run.info.run_id))
    if not series.latest or series.latest.info.run_id != run.info.run_id:
        _delete_lost_drafts(client, series)
        raise ConcurrentPublication
    return series


def _register_late(client: MlflowClient, study: TrackedStudy) -> Series:
    """Offer the registry an analysis that it refused earlier, since rights and settings change."""
    series = study.series
    if not series.latest or series.version_of(series.latest):
        return series
    try:
        register(client, series, series.latest, study.title)
    except RegistryRefusal as refusal:
        return replace(series, model=replace(series.model, refusal=str(refusal)))
    news = {keys.MODEL: series.model.name, keys.CHOSEN_MODEL: study.lineage.choice}
    run_id = series.latest.info.run_id
    client.log_batch(run_id, tags=[RunTag(*tag) for tag in news.items() if tag[1]], synchronous=True)
    with suppress(MlflowException):  # Another job may have done so already.
        client.delete_tag(run_id, keys.UNREGISTERED)
    return series.read_again(client, study.lineage.experiment_ids)


def finish_publication(client: MlflowClient, series: Series, lineage: Lineage) -> tuple[Series, str]:
    """Take the steps that follow registration, writing nothing if all is in place.

    Every job repeats them, so one finishes what another began. The result is the series as it is then, and
    what the registry refused, if anything.
    """
    if (latest := series.latest) and latest.info.status != "FINISHED":
        end_run(client, latest.info.run_id, "FINISHED", time_ns() // 10**6)
    _delete_lost_drafts(client, series)
    if not latest:
        return series, ""
    for experiment in lineage.experiments.found:
        tag = experiment.experiment_id, keys.LATEST + series.id, latest.info.run_id
        if experiment.tags.get(tag[1]) != tag[2]:
            _retrying(partial(client.set_experiment_tag, *tag))
    if not series.version_of(latest):
        return series, series.model.refusal or latest.data.tags.get(keys.UNREGISTERED, "")
    with suppress(RegistryRefusal):
        update_description(client, series, lineage.title)
    try:
        _retrying(lambda: move_alias(client, series))
    except RegistryRefusal as refusal:
        return series, str(refusal)
    current = series.version_of(series.best) if series.best else series.model.current
    return replace(series, model=replace(series.model, current=current)), ""


def _retrying(write: Callable[[], T], inserts: int = 1) -> T:
    """A database refuses all but one of the jobs that insert a tag or alias at once; a retry updates it."""
    for _ in range(inserts):
        try:
            return write()
        except MlflowException as error:
            if error.error_code != "BAD_REQUEST":
                raise
    return write()


def _delete_lost_drafts(client: MlflowClient, series: Series) -> None:
    """Delete the drafts that can no longer be published, whether their job is dead or still at work."""
    latest = series.latest
    # Without a version to follow, a draft has lost once one that began later is published.
    overtaken = latest.info.start_time if latest and not series.version_of(latest) else 0
    # Another job may get there first, or this user may not be allowed to delete. Neither does harm.
    for run in series.runs.values():
        is_draft = is_active(run) and run.info.status == "RUNNING" and not series.version_of(run)
        has_lost = int(run.data.tags.get(keys.FOLLOWS, 0)) < series.head or run.info.start_time < overtaken
        if is_draft and has_lost:
            with suppress(MlflowException):
                client.delete_run(run.info.run_id)
    for version in series.lost:
        with suppress(MlflowException, RegistryRefusal), refusals(client):
            client.delete_model_version(series.model.name, version.version)


def _withdrawn(outcome: Outcome, ui: MlflowUi, series: Series, last: tuple[Run, str]) -> Outcome:
    run, reason = last
    version = series.version_of(run)
    law = f"models:/{series.model.name}/{version}" if version else f"run {run.info.run_id}"
    notice = f"The law in {law} is withdrawn: {reason}"
    if outcome.analysis or outcome.status == UNCHANGED:
        return replace(outcome, caveat=f"{outcome.caveat} {notice}".strip())
    cause = f"\nNot analyzed again: {outcome.error}" if outcome.error else ""
    error = TooFewPoints(notice + cause)
    report = _address(ui, run, REPORT_FILE)
    return replace(outcome, status=WITHDRAWN, error=error, caveat=notice, needs_a_look=True, report=report)


def _located(outcome: Outcome, ui: MlflowUi, series: Series, refusal: str) -> Outcome:
    run = series.history[-1]
    version = series.version_of(run)
    return replace(
        outcome,
        report=_address(ui, run, REPORT_FILE),
        run_id=run.info.run_id,
        model_uri=f"models:/{series.model.name}/{version}" if version else f"runs:/{run.info.run_id}/model",
        current=0 < version == series.model.current,
        registry_refusal=refusal,
    )


def _address(ui: MlflowUi, run: Run, page: str) -> str:
    info = run.info
    if ui.url:
        return ui.run_url(info.experiment_id, info.run_id, page)
    if info.artifact_uri.startswith(("/", "file:")):
        return str(Path(local_path(info.artifact_uri), page))
    return f"{public_uri(info.artifact_uri)}/{page}"
