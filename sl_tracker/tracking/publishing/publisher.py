"""Writes an analysis to MLflow, in an order that is safe to stop at any step."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import MlflowClient
from mlflow.entities import Param, Run, RunTag
from mlflow.exceptions import MlflowException

from sl_tracker import __version__
from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.ledger import write_ledger
from sl_tracker.report.bundle import write_analysis
from sl_tracker.tracking import keys
from sl_tracker.tracking.publishing.artifacts import FIT_FILE, LEDGER_FILE, MODEL_FOLDER, artifacts_of
from sl_tracker.tracking.publishing.description import describe
from sl_tracker.tracking.publishing.metrics import metrics_of
from sl_tracker.tracking.publishing.model import save_model
from sl_tracker.tracking.publishing.series import Overtaken, Series


def publish(
    client: MlflowClient,
    experiment_id: str,
    series: Series,
    analysis: Analysis,
    params: Mapping[str, str],
    tags: Mapping[str, str],
    history: Sequence[Run],
) -> tuple[Series, Run]:
    """Upload a draft and register it. Gives the series with it in; `settle` then does the rest."""
    tags = {
        **tags,
        **keys.marks(keys.ANALYSIS),
        keys.MODEL: series.model,
        keys.FOLLOWS: str(series.head),
        keys.CHECKS: keys.FAILED if any(d.serious for d in analysis.fit.diagnostics) else keys.PASSED,
        keys.WARNINGS: ", ".join(sorted({d.name for d in analysis.verdict.warnings if d.serious})),
    }
    tags = {key: value for key, value in tags.items() if value}
    with TemporaryDirectory() as scratch:
        # Whatever can fail for reasons of ours does so before MLflow sees anything.
        folder = Path(scratch, "analysis")
        write_analysis(analysis, folder)
        write_ledger(analysis.ledger, folder / LEDGER_FILE)
        save_model(folder / FIT_FILE, folder / MODEL_FOLDER)
        run = client.create_run(experiment_id, tags=tags, run_name=f"{series.model} #{series.next_number}")
        try:
            _fill(client, run, analysis, {**params, keys.NUMBER: str(series.next_number)}, history)
            artifacts_of(client, run).log_artifacts(str(folder))  # type: ignore[no-untyped-call]
            _register(client, run)
        except BaseException as error:
            with suppress(MlflowException):
                client.delete_run(run.info.run_id)
            # The winner of a race deletes the loser's draft, and the loser's writes then fail.
            if (
                isinstance(error, MlflowException)
                and Series.read(client, series.model, []).head > series.head
            ):
                raise Overtaken from None
            raise
    run = client.get_run(run.info.run_id)
    series = Series.read(client, series.model, [*series.runs.values(), run])
    if not series.version_of(run):
        series.clear_losers(client)
        raise Overtaken
    return series, run


def _fill(
    client: MlflowClient, run: Run, analysis: Analysis, own: Mapping[str, str], history: Sequence[Run]
) -> None:
    facts = {**asdict(analysis.fit.settings), "study": analysis.fit.study, "version": __version__}
    texts = {keys.FACT + name: str(value) for name, value in facts.items()}
    texts |= {**own, keys.HEADLINE: analysis.verdict.headline}
    client.log_batch(
        run.info.run_id,
        metrics_of(analysis, int(own[keys.NUMBER]), run.info.start_time, history),
        [Param(key, text[: keys.LONGEST_VALUE]) for key, text in texts.items()],
        [RunTag(keys.NOTE, describe(analysis, run, history[-1] if history else None))],
        synchronous=True,
    )


def _register(client: MlflowClient, run: Run) -> None:
    model = run.data.tags[keys.MODEL]
    try:
        about = "A scaling law: `params` and `tokens` in; `loss`, `low` and `high` (95%) out."
        client.create_registered_model(model, keys.marks(keys.ANALYSIS), about)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    tags = {name: run.data.tags[name] for name in (keys.FOLLOWS, keys.CHECKS)}
    # The client can wait for a version to be ready, but says so on standard error.
    client.create_model_version(
        model, f"{run.info.artifact_uri}/{MODEL_FOLDER}", run.info.run_id, tags, await_creation_for=0
    )
