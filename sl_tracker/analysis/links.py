"""Addresses in the MLflow UI."""

from urllib.parse import quote


def run_url(ui_url: str, experiment_id: str, run_id: str, artifact: str = "") -> str:
    """The page of a run, or of one of its artifacts. Without `ui_url` it is relative to the UI's own page."""
    path = f"experiments/{quote(experiment_id, safe='')}/runs/{quote(run_id, safe='')}"
    if artifact:
        path += f"/artifacts/{quote(artifact)}"
    base = ui_url.rstrip("/") + "/" if ui_url else ""
    # Without workflowType, MLflow 3 opens its GenAI view, which has no page for a training run.
    return f"{base}#/{path}?workflowType=machine_learning"
