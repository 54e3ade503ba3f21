"""The stores that teams run: a server behind basic auth, and PostgreSQL. Both listen on loopback only."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from werkzeug.security import generate_password_hash

from tests.requirements import unavailable
from tests.stores import Store, free_port

USER, PASSWORD = "admin", "a-password-for-tests"


@pytest.fixture(scope="session")
def guarded_server(new_database, tmp_path_factory):
    """The address, without credentials, of `mlflow server` with basic auth and proxied artifacts."""
    folder, port = tmp_path_factory.mktemp("guarded"), free_port()
    (folder / "auth.ini").write_text(
        "[mlflow]\ndefault_permission = READ\ndatabase_uri = sqlite:///auth.db\n"
        f"admin_username = {USER}\nadmin_password = {PASSWORD}\n"
    )
    environment = os.environ | {
        "MLFLOW_AUTH_CONFIG_PATH": str(folder / "auth.ini"),
        "MLFLOW_FLASK_SERVER_SECRET_KEY": uuid.uuid4().hex,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    command = [sys.executable, "-m", "mlflow", "server", "--app-name", "basic-auth", "--workers", "1"]
    command += ["--port", str(port), "--backend-store-uri", new_database(folder)]
    log, uri = folder / "server.log", f"http://127.0.0.1:{port}"
    with log.open("wb") as output:
        server = subprocess.Popen(
            command, env=environment, cwd=folder, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 180
        while not _answers(f"{uri}/health"):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        # The server checks the password at every request, and its own hash takes 0.3 s.
        with closing(sqlite3.connect(folder / "auth.db")) as users, users:
            users.execute(
                "UPDATE users SET password_hash = ?", [generate_password_hash(PASSWORD, "pbkdf2:sha256:1")]
            )
        yield uri
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _answers(url):
    with suppress(OSError), urllib.request.urlopen(url, timeout=60):
        return True
    return False


@pytest.fixture
def guarded_store(guarded_server):
    """The password is in the address, where it is most likely to leak."""
    return Store(guarded_server.replace("://", f"://{USER}:{PASSWORD}@"), f"ladder-{uuid.uuid4().hex[:8]}")


@contextmanager
def _postgres(programs):
    # PostgreSQL refuses to run as root, and its user cannot enter pytest's folders.
    user = "postgres" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *words):
            subprocess.run([programs / program, "-D", "data", *words], cwd=folder, user=user, check=True)

        port = free_port()
        Path(folder, "password").write_text(PASSWORD)
        run("initdb", "--no-sync", "-E", "UTF8", "-U", USER, "--pwfile", "password", "-A", "scram-sha-256")
        settings = f"-p {port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' -c fsync=off"
        run("pg_ctl", "-l", "log", "-o", settings, "--wait", "start")
        try:
            yield f"postgresql+psycopg2://{USER}:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


@pytest.fixture(scope="session")
def postgres_server():
    # Debian keeps the server's programs off the path.
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        unavailable("PostgreSQL's server is not installed; `make test` installs it where it can")
    with _postgres(Path(initdb).parent) as uri:
        yield uri


@pytest.fixture
def postgres_store(postgres_server, tmp_path):
    store = Store(postgres_server, f"ladder-{uuid.uuid4().hex[:8]}")
    store.client.create_experiment(store.experiment, str(tmp_path / "artifacts"))
    return store


@pytest.fixture(params=["store", "guarded_store", "postgres_store"], ids=["sqlite", "http", "postgresql"])
def any_store(request):
    return request.getfixturevalue(request.param)
