"""Writes to the model registry. Each function raises `RegistryRefusal` if the registry will not do it."""

from tempfile import TemporaryDirectory

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from sl_tracker.tracking import keys
from sl_tracker.tracking.client import files_of
from sl_tracker.tracking.mlflow_internals import create_version_from_folder
from sl_tracker.tracking.publishing.descriptions import answer_of, describe_model, escape_markdown, marked
from sl_tracker.tracking.publishing.saved_model import MODEL_FOLDER
from sl_tracker.tracking.reading.registry import ALIAS, RegistryRefusal, is_unity_catalog, refusals, tag_key
from sl_tracker.tracking.reading.series import Series


def register(client: MlflowClient, series: Series, run: Run, experiments: str) -> None:
    """Make the run's law the version that follows the head of the series."""
    name = series.model.name
    if series.model.refusal:
        raise RegistryRefusal(series.model.refusal)
    with refusals(client):
        if not series.model.exists:
            _create_model(client, name, describe_model("", name, run, experiments))
        if run.data.tags[keys.FOLLOWS] != str(series.head):
            client.set_tag(run.info.run_id, keys.FOLLOWS, str(series.head), synchronous=True)
        tags = {keys.FOLLOWS: str(series.head), keys.CHECKS: run.data.tags[keys.CHECKS]}
        version = {
            "name": name,
            "source": f"{run.info.artifact_uri}/{MODEL_FOLDER}",
            "run_id": run.info.run_id,
            "description": escape_markdown(answer_of(run)),
        }
        tags = {tag_key(client, key): value for key, value in tags.items()}
        if is_unity_catalog(client):
            # It keeps a copy of the files. Left to fetch them itself, it deletes a `file:` source afterwards.
            with TemporaryDirectory() as scratch:
                with files_of(client, run) as files:
                    folder = files.download_artifacts(MODEL_FOLDER, scratch)
                create_version_from_folder(client, folder, tags=tags, **version)
        else:
            # The client does not wait for the version to be ready, since it would say so on standard error.
            client.create_model_version(tags=tags, await_creation_for=0, **version)


def _create_model(client: MlflowClient, name: str, description: str) -> None:
    tags = {tag_key(client, key): value for key, value in keys.marks(keys.ANALYSIS).items()}
    try:
        client.create_registered_model(name, tags, description)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise


def update_description(client: MlflowClient, series: Series, experiments: str) -> None:
    """Describe the model. It counts as withdrawn if its latest analysis or the one with the alias is."""
    model, latest = series.model, series.history[-1]
    withdrawn = latest.data.tags.get(keys.WITHDRAWN, "")
    if not withdrawn and series.best and (reason := series.best.data.tags.get(keys.WITHDRAWN)):
        withdrawn = f"the version with the alias {ALIAS}, because {reason}"
    description = marked(
        describe_model(marked(model.description, ""), model.name, latest, experiments), withdrawn
    )
    if description != model.description:
        with refusals(client):
            client.update_registered_model(model.name, description)


def move_alias(client: MlflowClient, series: Series) -> None:
    if series.best and (version := series.version_of(series.best)) != series.model.current:
        with refusals(client):
            client.set_registered_model_alias(series.model.name, ALIAS, str(version))


def mark_version(client: MlflowClient, series: Series, run: Run, withdrawn: str) -> None:
    if version := series.versions.get(run.info.run_id):
        name, number = series.model.name, str(version.version)
        with refusals(client):
            client.update_model_version(name, number, marked(version.description or "", withdrawn))
            client.set_model_version_tag(name, number, tag_key(client, keys.WITHDRAWN), withdrawn[:250])
