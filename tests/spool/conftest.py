import mlflow
import pytest

from tests.stores import Store


@pytest.fixture
def active_run(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    with mlflow.start_run(experiment_id=store.client.create_experiment("mine")) as run:
        yield run


@pytest.fixture
def other_store(new_database, tmp_path):
    (tmp_path / "other").mkdir()
    return Store(new_database(tmp_path / "other"), "ladder")
