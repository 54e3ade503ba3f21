"""Every use of MLflow's private APIs, each with a check that it still exists.

Importing this module does not import MLflow, so the trainer can use it.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from inspect import signature
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import uuid4

from sl_tracker.errors import SlTrackerError
from sl_tracker.tracking import keys

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment, Run


_SQL_STORES = ("mlflow.store.tracking.sqlalchemy_store", "mlflow.store.tracking.sqlalchemy_workspace_store")
_RUN_DEFAULTS = {
    "user_id": "unknown",
    "lifecycle_stage": "active",
    "deleted_time": None,
    "source_type": "UNKNOWN",
    "source_name": "",
    "source_version": "",
    "entry_point_name": "",
}
_RUN_COLUMNS = ("run_uuid", "experiment_id", "name", "status", "start_time", "end_time", "artifact_uri")
_PAIR_COLUMNS = ("run_uuid", "key", "value")
_METRIC_COLUMNS = (*_PAIR_COLUMNS, "timestamp", "step", "is_nan")
# The columns of each table that holds a part of a run. The others refer to the first.
_RUN_TABLES = {
    "SqlRun": (*_RUN_COLUMNS, *_RUN_DEFAULTS),
    "SqlTag": _PAIR_COLUMNS,
    "SqlParam": _PAIR_COLUMNS,
    "SqlMetric": _METRIC_COLUMNS,
    "SqlLatestMetric": _METRIC_COLUMNS,
}


class WholeRun(NamedTuple):
    """A run that starts and ends at `time`, with one finite value of each metric, all at `step`."""

    name: str
    status: str
    time: int
    step: int
    metrics: Mapping[str, float]
    params: Mapping[str, str]
    tags: Mapping[str, str]


class MissingInMlflow(SlTrackerError):
    """The installed MLflow lacks something that sl-tracker relies on."""


def _attribute(owner: object, path: str) -> Any:
    try:
        return reduce(getattr, path.split("."), owner)
    except AttributeError:
        raise _missing(path) from None


def _imported(module: str, path: str) -> Any:
    try:
        return _attribute(import_module(module), path)
    except ImportError:
        raise _missing(f"{module}.{path}") from None


def _missing(name: str) -> MissingInMlflow:
    version = import_module("mlflow").__version__
    return MissingInMlflow(
        f"MLflow {version} has no {name}, which sl-tracker needs here; upgrade sl-tracker and MLflow"
    )


def set_run_status(client: "MlflowClient", run_id: str, status: str, end_time: int) -> None:
    """Set a run's status and end time directly in the store."""
    code = _imported("mlflow.entities", "RunStatus").from_string(status)
    _attribute(client, "_tracking_client.store.update_run_info")(run_id, code, end_time, None)


def inserts_runs(client: "MlflowClient") -> bool:
    """Whether `insert_runs` can write to this client's store.

    It must be MLflow's own store on SQLite or PostgreSQL, with the very columns that are known here. A
    plugin's store, or a later MLflow, may keep more about a run.
    """
    try:
        store = _attribute(client, "_tracking_client.store")
        return (
            type(store).__module__ in _SQL_STORES
            and _attribute(store, "engine.dialect.name") in ("sqlite", "postgresql")
            and all(set(_table(model).columns.keys()) == set(names) for model, names in _RUN_TABLES.items())
        )
    except MissingInMlflow:
        return False


def insert_runs(client: "MlflowClient", experiment: "Experiment", runs: Iterable[WholeRun]) -> None:
    """Write ended runs in one transaction, with the rows that three public calls for each would leave."""
    in_folder = _imported("mlflow.utils.uri", "append_to_uri_path")
    rows: dict[str, list[tuple[object, ...]]] = {model: [] for model in _RUN_TABLES}
    for run in runs:
        run_id = uuid4().hex
        files = in_folder(experiment.artifact_location, run_id, "artifacts")
        own = (run_id, int(experiment.experiment_id), run.name, run.status, run.time, run.time, files)
        rows["SqlRun"].append((*own, *_RUN_DEFAULTS.values()))
        rows["SqlTag"] += [(run_id, *tag) for tag in {**run.tags, keys.RUN_NAME: run.name}.items()]
        rows["SqlParam"] += [(run_id, *param) for param in run.params.items()]
        rows["SqlMetric"] += [(run_id, *metric, run.time, run.step, False) for metric in run.metrics.items()]
    rows["SqlLatestMetric"] = rows["SqlMetric"]
    with _attribute(client, "_tracking_client.store.engine").begin() as connection:
        for model, names in _RUN_TABLES.items():
            if values := [dict(zip(names, row, strict=True)) for row in rows[model]]:
                connection.execute(_table(model).insert(), values)


def _table(model: str) -> Any:
    return _imported("mlflow.store.tracking.dbmodels.models", f"{model}.__table__")


def matching_runs(runs: Sequence["Run"], where: str) -> list["Run"]:
    """Apply a search filter to runs in memory, by MLflow's own rules."""
    return list(_imported("mlflow.utils.search_utils", "SearchUtils.filter")(runs, where))


def open_run_ids() -> set[str]:
    """The runs that `mlflow.start_run` has opened in any thread of this process and has not yet ended."""
    if "mlflow" not in sys.modules:
        return set()
    stacks = _imported("mlflow.tracking.fluent", "_active_run_stack.get_all_thread_values")()
    return {run.info.run_id for stack in stacks.values() for run in stack}


def current_workspace() -> str:
    """The workspace that MLflow would use in this thread, or "" for the server's default."""
    if context := sys.modules.get("mlflow.utils.workspace_context"):
        return _attribute(context, "get_request_workspace")() or ""
    return os.environ.get("MLFLOW_WORKSPACE", "").strip()


@contextmanager
def in_workspace(workspace: str) -> Iterator[None]:
    """Use a workspace inside a block. "" is the server's default."""
    with _imported("mlflow.utils.workspace_context", "WorkspaceContext")(workspace or None):
        yield


@contextmanager
def global_tracking_uri(uri: str) -> Iterator[None]:
    """Make `uri` MLflow's global address inside a block.

    The public `set_tracking_uri` would also reset tracing, and cannot put back an address that was unset.
    """
    module = "mlflow.tracking._tracking_service.utils"
    before = _imported(module, "_tracking_uri")
    vars(sys.modules[module])["_tracking_uri"] = uri
    try:
        yield
    finally:
        vars(sys.modules[module])["_tracking_uri"] = before


def artifact_repository(client: "MlflowClient", run: "Run") -> Any:
    """The store of a run's files, which has `log_artifacts` and `download_artifacts`."""
    uri = _imported("mlflow.utils.uri", "add_databricks_profile_info_to_artifact_uri")(
        run.info.artifact_uri, client.tracking_uri
    )
    # MLflow 2 would send proxied artifacts to the process's default store, whatever the client's is.
    if uri.startswith("mlflow-artifacts:"):
        resolve = _imported(
            "mlflow.store.artifact.mlflow_artifacts_repo", "MlflowArtifactsRepository.resolve_uri"
        )
        uri = resolve(uri, client.tracking_uri)
    get = _imported("mlflow.store.artifact.artifact_repository_registry", "get_artifact_repository")
    return get(uri, client.tracking_uri) if "tracking_uri" in signature(get).parameters else get(uri)


def registry_uri(client: "MlflowClient") -> str:
    """The address of the client's model registry."""
    return str(_attribute(client, "_registry_uri"))


def create_version_from_folder(client: "MlflowClient", folder: str, **version: Any) -> None:
    """Do as `create_model_version` does, with the model's files already at hand."""
    _attribute(client, "_create_model_version")(local_model_path=folder, await_creation_for=0, **version)


def local_path(artifact_uri: str) -> str:
    """The folder that MLflow means by a local artifact address."""
    return str(_imported("mlflow.utils.file_utils", "local_file_uri_to_path")(artifact_uri))


def latest_metric_entries(run: "Run") -> Sequence[Any]:
    """The last entry of each metric, with the `step` and `timestamp` that `run.data.metrics` drops."""
    return list(_attribute(run, "data.to_proto")().metrics)
