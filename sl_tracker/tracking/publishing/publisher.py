"""Writes analyses to MLflow, in an order that is safe to stop at any step.

reading/series.py explains the protocol.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import time_ns

from mlflow import MlflowClient
from mlflow.entities import Experiment, Run, RunTag
from mlflow.exceptions import MlflowException

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.ledger import write_ledger
from sl_tracker.analysis.outcomes import UNCHANGED, Outcome
from sl_tracker.analysis.study import MlflowUi
from sl_tracker.report.folder import FIT_FILE, REPORT_FILE, write_analysis
from sl_tracker.tracking import keys
from sl_tracker.tracking.client import end_run
from sl_tracker.tracking.credentials import public_uri
from sl_tracker.tracking.mlflow_internals import artifact_repository, local_path
from sl_tracker.tracking.publishing.analysis_run import fill_run, link_experiment
from sl_tracker.tracking.publishing.saved_model import save_model
from sl_tracker.tracking.reading.experiments import is_active
from sl_tracker.tracking.reading.series import ALIAS, ConcurrentPublication, Series
from sl_tracker.tracking.reading.tracked_study import LEDGER_FILE, TrackedStudy

_MODEL_FOLDER = "model"


class MlflowOutput:
    """The pipeline's output for MLflow.

    With `only_changed`, a study whose inputs are the same is not analyzed.
    """

    def __init__(self, studies: Iterable[TrackedStudy], only_changed: bool) -> None:
        self._studies, self._only_changed = {study.name: study for study in studies}, only_changed

    def unchanged(self, study: str) -> Outcome | None:
        """Finish what an earlier job left undone, and see whether its analysis is still current."""
        tracked = self._studies[study]
        series = tracked.series
        with tracked.experiments.connect() as client:
            finish_publication(client, series, tracked.experiments.found)
        run = series.latest
        if not self._only_changed or run is None or run.data.params[keys.FINGERPRINT] != tracked.fingerprint:
            return None
        # The job that published this run may have died before it could raise the alarm.
        tags = run.data.tags
        needs_a_look, statuses = run.info.status != "FINISHED" and keys.WARNINGS in tags, {}
        if tags.get(keys.WATCHED, "") != tracked.trunks_digest:
            # New evaluations of a running trunk call for a new analysis only if it left its band or came
            # back.
            news = _watch_tags(tracked)
            if tags.get(keys.OFF_TRACK, "") != news[keys.OFF_TRACK]:
                return None
            with tracked.experiments.connect() as client:
                client.log_batch(
                    run.info.run_id, tags=[RunTag(*tag) for tag in news.items()], synchronous=True
                )
            needs_a_look, statuses = needs_a_look or bool(tracked.watch.off_track), tracked.watch.statuses
        outcome = Outcome(study, UNCHANGED, watch=tuple(statuses.values()), needs_a_look=needs_a_look)
        return _located(outcome, tracked.ui, series, run)

    def write(self, analysis: Analysis, outcome: Outcome) -> Outcome:
        study = self._studies[outcome.study]
        with TemporaryDirectory() as scratch:
            # Whatever can fail for reasons of our own does so before MLflow sees anything.
            folder = Path(scratch, "analysis")
            write_analysis(analysis, folder)
            write_ledger(analysis.ledger, folder / LEDGER_FILE)
            save_model(folder / FIT_FILE, folder / _MODEL_FOLDER)
            with study.experiments.connect() as client:
                series, run = _publish(client, study, analysis, folder)
                finish_publication(client, series, study.experiments.found)
        return _located(outcome, study.ui, series, run)


def _publish(
    client: MlflowClient, study: TrackedStudy, analysis: Analysis, folder: Path
) -> tuple[Series, Run]:
    """Upload a draft and register it. Give the run, and the series with the run in it."""
    series = study.series
    tags = {
        **_watch_tags(study),
        **keys.marks(keys.ANALYSIS),
        keys.MODEL: series.model,
        keys.FOLLOWS: str(series.head),
        keys.CHECKS: keys.FAILED if any(d.serious for d in analysis.fit.diagnostics) else keys.PASSED,
        keys.WARNINGS: ", ".join(sorted({d.name for d in analysis.verdict.warnings if d.serious})),
    }
    run = client.create_run(
        study.experiments.found[0].experiment_id,
        tags={key: value for key, value in tags.items() if value},
        run_name=f"{series.model} #{series.next_number}",
    )
    try:
        fill_run(client, run, analysis, study)
        artifact_repository(client, run).log_artifacts(str(folder))
        _register(client, run)
    except BaseException as error:
        with suppress(MlflowException):
            client.delete_run(run.info.run_id)
        # The winner of a race deletes the loser's draft, and the loser's writes then fail.
        if isinstance(error, MlflowException) and Series.read(client, series.model, []).head > series.head:
            raise ConcurrentPublication from None
        raise
    run = client.get_run(run.info.run_id)
    series = Series.read(client, series.model, [*series.runs.values(), run])
    if not series.version_of(run):
        _delete_lost_drafts(client, series)
        raise ConcurrentPublication
    return series, run


def _watch_tags(study: TrackedStudy) -> dict[str, str]:
    words = " ".join(f"{found.name.capitalize()}: {found.finding}" for found in study.watch.statuses.values())
    return {
        keys.WATCH: words[: keys.LONGEST_VALUE],
        keys.OFF_TRACK: " ".join(study.watch.off_track),
        keys.WATCHED: study.trunks_digest,
    }


def _register(client: MlflowClient, run: Run) -> None:
    model = run.data.tags[keys.MODEL]
    try:
        about = "A scaling law: `params` and `tokens` in; `loss`, `low` and `high` (95%) out."
        client.create_registered_model(model, keys.marks(keys.ANALYSIS), about)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    tags = {name: run.data.tags[name] for name in (keys.FOLLOWS, keys.CHECKS)}
    # The client does not wait for the version to be ready, since it would say so on standard error.
    client.create_model_version(
        model, f"{run.info.artifact_uri}/{_MODEL_FOLDER}", run.info.run_id, tags, await_creation_for=0
    )


def finish_publication(client: MlflowClient, series: Series, experiments: Sequence[Experiment]) -> None:
    """Take the steps that follow registration, writing nothing if all is in place.

    Every job repeats them, so one finishes what another began.
    """
    # A database refuses all but one of the jobs that insert a tag or an alias at once; a retry updates it.
    inserts = 2 * len(experiments) + 1
    for refusals in range(inserts + 1):
        try:
            _finish(client, series, experiments)
            return
        except MlflowException as error:
            if error.error_code != "BAD_REQUEST" or refusals == inserts:
                raise


def _finish(client: MlflowClient, series: Series, experiments: Sequence[Experiment]) -> None:
    if (latest := series.latest) and latest.info.status != "FINISHED":
        end_run(client, latest.info.run_id, "FINISHED", time_ns() // 10**6)
    _delete_lost_drafts(client, series)
    if latest:
        for experiment in experiments:
            link_experiment(client, experiment, latest)
    if series.best not in (0, series.current):
        client.set_registered_model_alias(series.model, ALIAS, str(series.best))


def _delete_lost_drafts(client: MlflowClient, series: Series) -> None:
    """Delete the drafts that can no longer be published, whether their job is dead or still at work."""
    # Another job may get there first, or this user may not be allowed to delete. Neither does harm.
    for run in series.runs.values():
        is_draft = is_active(run) and run.info.status == "RUNNING" and not series.version_of(run)
        if is_draft and int(run.data.tags.get(keys.FOLLOWS, 0)) < series.head:
            with suppress(MlflowException):
                client.delete_run(run.info.run_id)
    for version in series.lost:
        with suppress(MlflowException):
            client.delete_model_version(series.model, version.version)


def _located(outcome: Outcome, ui: MlflowUi, series: Series, run: Run) -> Outcome:
    info, version = run.info, series.version_of(run)
    if ui.url:
        report = ui.run_url(info.experiment_id, info.run_id, REPORT_FILE)
    elif info.artifact_uri.startswith(("/", "file:")):
        report = str(Path(local_path(info.artifact_uri), REPORT_FILE))
    else:
        report = f"{public_uri(info.artifact_uri)}/{REPORT_FILE}"
    model_uri = f"models:/{series.model}/{version}"
    return replace(
        outcome, report=report, run_id=info.run_id, model_uri=model_uri, current=series.best == version
    )
