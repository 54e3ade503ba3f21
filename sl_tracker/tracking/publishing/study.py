"""The work on one study: finish what is pending, see whether anything changed, analyze, publish."""

from dataclasses import asdict, replace
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run, RunTag
from mlflow.utils.file_utils import local_file_uri_to_path

from sl_tracker.analysis.analysis import Analysis, build_analysis
from sl_tracker.analysis.drift import drift_of_optimum, drift_of_points
from sl_tracker.analysis.forecasts import default_target
from sl_tracker.analysis.links import run_url
from sl_tracker.analysis.outcome import ANALYZED, UNCHANGED, WAITING, Outcome
from sl_tracker.errors import TooFewPoints
from sl_tracker.fitting.forecast import fit
from sl_tracker.fitting.optimum import has_optimum
from sl_tracker.fitting.result import Fit
from sl_tracker.report.folders import in_folder
from sl_tracker.tracking import keys
from sl_tracker.tracking.address import public_uri
from sl_tracker.tracking.publishing.artifacts import REPORT_FILE
from sl_tracker.tracking.publishing.history import recall
from sl_tracker.tracking.publishing.identity import fingerprint, meaning
from sl_tracker.tracking.publishing.reading import Reading
from sl_tracker.tracking.publishing.series import Series
from sl_tracker.tracking.publishing.settle import settle
from sl_tracker.tracking.publishing.trunks import Trunks


def analyze_study(reading: Reading, study: str, only_changed: bool) -> Outcome:
    options, points = reading.options, reading.studies[study]
    with reading.client() as client:
        series, trunks = reading.series(client, study), Trunks(client, reading, study)
        inputs = fingerprint(points, options, reading.running)
        if options.out is None:
            settle(client, series, reading.experiments)
        if only_changed and (outcome := _if_unchanged(client, series, trunks, inputs)):
            return outcome
        watch = tuple(trunks.standings.values())
        try:
            law = fit(points, **asdict(options.settings))
        except TooFewPoints as error:
            return Outcome(study, WAITING, error=error, watch=watch, needs_a_look=bool(trunks.off_track))
        history = [run for run in series.history if run.data.params[keys.MEANING] == meaning(options)]
        analysis = _analysis(client, law, history, trunks)
        if options.out is not None:
            return replace(in_folder(analysis, options, reading.studies), watch=watch)

        # Late, because an unchanged refit has no use for matplotlib.
        from sl_tracker.tracking.publishing.publisher import publish

        home = reading.experiments[0].experiment_id
        params = {keys.FINGERPRINT: inputs, keys.MEANING: meaning(options)}
        series, run = publish(client, home, series, analysis, params, trunks.tags, history)
        settle(client, series, reading.experiments)
        outcome = Outcome(study, ANALYZED, analysis, watch=watch, needs_a_look=keys.WARNINGS in run.data.tags)
        return _located(outcome, reading, series, run)


def _if_unchanged(client: MlflowClient, series: Series, trunks: Trunks, inputs: str) -> Outcome | None:
    """New evaluations of a running trunk call for a new analysis only if it left its band or came back."""
    run = series.latest
    if run is None or run.data.params[keys.FINGERPRINT] != inputs:
        return None
    tags, outcome = run.data.tags, Outcome(trunks.study, UNCHANGED)
    if tags.get(keys.WATCHED, "") != trunks.latest:
        if tags.get(keys.OFF_TRACK, "") != trunks.off_track:
            return None
        news = [RunTag(key, value) for key, value in trunks.tags.items()]
        client.log_batch(run.info.run_id, tags=news, synchronous=True)
        outcome = replace(
            outcome, watch=tuple(trunks.standings.values()), needs_a_look=bool(trunks.off_track)
        )
    if run.info.status != "FINISHED":
        # Its own job may have died before it could raise the alarm.
        outcome = replace(outcome, needs_a_look=outcome.needs_a_look or keys.WARNINGS in tags)
    return _located(outcome, trunks.reading, series, run)


def _analysis(client: MlflowClient, law: Fit, history: list[Run], trunks: Trunks) -> Analysis:
    reading = trunks.reading
    previous, ledger, entries = recall(client, history, law)
    flops = reading.options.flops or default_target(law)
    alerts = trunks.alerts + drift_of_points(entries)
    if previous and has_optimum(previous.surface.law) and has_optimum(law.surface.law):
        alerts += drift_of_optimum(previous.optimum(flops), law.optimum(flops))
    return build_analysis(
        law,
        flops=flops,
        request=reading.options.plan,
        curves=trunks.curves,
        previous=previous,
        ledger=ledger,
        watch=trunks.watch,
        alerts=alerts,
        title=", ".join(experiment.name for experiment in reading.experiments),
        ui_url=_ui_url(reading),
    )


def _ui_url(reading: Reading) -> str:
    return reading.options.ui_url or (public_uri(reading.uri) if reading.uri.startswith("http") else "")


def _located(outcome: Outcome, reading: Reading, series: Series, run: Run) -> Outcome:
    info, version = run.info, series.version_of(run)
    if ui_url := _ui_url(reading):
        report = run_url(ui_url, info.experiment_id, info.run_id, REPORT_FILE)
    elif info.artifact_uri.startswith(("/", "file:")):
        report = str(Path(local_file_uri_to_path(info.artifact_uri), REPORT_FILE))  # type: ignore[no-untyped-call]
    else:
        report = f"{public_uri(info.artifact_uri)}/{REPORT_FILE}"
    model_uri = f"models:/{series.model}/{version}"
    return replace(
        outcome, report=report, run_id=info.run_id, model_uri=model_uri, current=series.best == version
    )
