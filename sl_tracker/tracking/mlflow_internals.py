"""Every use of MLflow's private APIs, each with a check that it still exists.

Importing this module does not import MLflow, so the trainer can use it.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from inspect import signature
from typing import TYPE_CHECKING, Any

from sl_tracker.errors import SlTrackerError

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run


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
