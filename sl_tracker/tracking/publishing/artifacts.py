"""Where a run's files are kept."""

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository

FIT_FILE = "fit.json"
LEDGER_FILE = "ledger.json"
REPORT_FILE = "report.html"
MODEL_FOLDER = "model"


def artifacts_of(client: MlflowClient, run: Run) -> ArtifactRepository:
    uri = run.info.artifact_uri
    # MLflow 2 would send proxied artifacts to the process's default store, whatever the client's is.
    if uri.startswith("mlflow-artifacts:"):
        uri = MlflowArtifactsRepository.resolve_uri(uri, client.tracking_uri)  # type: ignore[no-untyped-call]
    return get_artifact_repository(uri)
