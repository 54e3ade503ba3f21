"""Real MLflow stores and servers for tests."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from dataclasses import dataclass

import pytest
from filelock import FileLock

import sl_tracker


@dataclass
class Store:
    """A place to log to: `uri`, and the name of an experiment that no other test uses."""

    uri: str
    experiment: str

    @property
    def client(self):
        from mlflow import MlflowClient

        return MlflowClient(self.uri, registry_uri=self.uri)

    def runs(self, kind=None, experiment=None):
        """The experiment's runs, oldest first; `kind` is "trunk", "point" or "analysis"."""
        found = self.client.get_experiment_by_name(experiment or self.experiment)
        runs = self.client.search_runs([found.experiment_id], max_results=50_000)[::-1] if found else []
        return [run for run in runs if kind in (None, run.data.tags.get("sl.kind"))]

    def history(self, run, name):
        """(step, value) of a trunk's metric, by its bare name."""
        history = self.client.get_metric_history(run.info.run_id, f"sl/trunk/{name}")
        return [(m.step, m.value) for m in sorted(history, key=lambda m: (m.step, m.timestamp))]

    def points(self, experiment=None, **options):
        return sl_tracker.load_points(experiment or self.experiment, tracking_uri=self.uri, **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    """MLflow's server on loopback, with proxied artifacts.

    It is the one worker that `mlflow server` would start, without the launcher and the job runner, which
    take three times as long to start.
    """

    def __init__(self, folder, backend_uri):
        self.folder, self.port = folder, free_port()
        self.uri = f"http://127.0.0.1:{self.port}"
        self.process = None
        self._environment = {
            "_MLFLOW_SERVER_FILE_STORE": backend_uri,
            "_MLFLOW_SERVER_REGISTRY_STORE": backend_uri,
            "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
            "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
            "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(folder / "artifacts"),
            "_MLFLOW_SGI_NAME": "uvicorn",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }

    def start(self):
        if self.process:
            return None
        app = ["mlflow.server.fastapi_app:app", "--host", "127.0.0.1", "--port", str(self.port)]
        with (self.folder / "server.log").open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "uvicorn", *app, "--no-access-log"],
                env=os.environ | self._environment,
                cwd=self.folder,
                stdout=log,
                stderr=log,
            )
        # The store opens at the first request that needs it.
        probe = f"{self.uri}/api/2.0/mlflow/experiments/get?experiment_id=0"
        deadline = time.monotonic() + 180
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                return urllib.request.urlopen(probe, timeout=90).close()
            except OSError:
                time.sleep(0.2)
        self.kill()
        raise RuntimeError(f"the server did not start:\n{(self.folder / 'server.log').read_text()}")

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def freeze(self):
        """Connections are accepted and never answered."""
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


@pytest.fixture(autouse=True)
def no_global_store():
    """The frameworks' own loggers set MLflow's global store and experiment, which must not outlive a test."""
    yield
    if mlflow := sys.modules.get("mlflow"):
        mlflow.tracking._tracking_service.utils._tracking_uri = None
        mlflow.tracking.fluent._active_experiment_id = None
        os.environ.pop("MLFLOW_EXPERIMENT_ID", None)


@pytest.fixture(scope="session")
def new_database(tmp_path_factory):
    """Makes an empty store in a folder and gives its URI. Copying takes 1 ms; migrating would take 2 s."""
    base = tmp_path_factory.getbasetemp()
    template = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "template.db"
    with FileLock(template.with_suffix(".lock")):
        if not template.exists():
            from mlflow import MlflowClient

            MlflowClient(f"sqlite:///{template}").search_registered_models()

    def make(folder):
        shutil.copy(template, folder / "store.db")
        return f"sqlite:///{folder / 'store.db'}"

    return make


@pytest.fixture
def store(new_database, tmp_path):
    """An empty SQLite store of this test's own."""
    return Store(new_database(tmp_path), "ladder")


@pytest.fixture(scope="session")
def shared_server(new_database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    running = Server(folder, new_database(folder))
    yield running
    running.kill()


@pytest.fixture
def server(shared_server):
    """The server that all tests of this process share. One that kills it need not start it again."""
    shared_server.start()
    yield shared_server
    if shared_server.process:
        shared_server.thaw()


@pytest.fixture
def served_store(server):
    """A new experiment name on the shared server."""
    return Store(server.uri, f"ladder-{uuid.uuid4().hex[:8]}")
