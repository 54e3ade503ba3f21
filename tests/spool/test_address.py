import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric_name

from sl_tracker.errors import InputError
from sl_tracker.tracking import keys
from sl_tracker.tracking.address import resolve_uri, same_store, with_credentials
from sl_tracker.tracking.client import Unreachable, connect, find_experiment
from tests.stores import free_port


def test_a_relative_database_is_named_from_any_folder(tmp_path):
    assert resolve_uri("sqlite:///runs/a.db") == f"sqlite:///{tmp_path}/runs/a.db"
    assert resolve_uri("file:./mlruns") == resolve_uri("mlruns") == (tmp_path / "mlruns").as_uri()
    for uri in ("databricks", "databricks://team", "file:///runs", "/runs", "http://host"):
        assert resolve_uri(uri) == uri


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("https://ada:pw@Host:443/mlflow/", "https://host/mlflow", True),
        ("postgresql+psycopg2://ada:pw@host:5432/db", "postgresql://host/db?password=***", True),
        ("file:///my%20runs", "/my runs", True),
        ("http://host:5000", "http://host:5001", False),
        ("https://host/a", "https://host/b", False),
        ("https://host", "http://host", False),
        ("databricks://a", "databricks://b", False),
        ("mssql:///?odbc_connect=Server%3Da%3BPWD%3Dx", "mssql:///?odbc_connect=Server%3Da%3BPWD%3Dy", True),
        ("mssql:///?odbc_connect=PWD%3Dx%3BServer%3Da", "mssql:///?odbc_connect=PWD%3Dx%3BServer%3Db", False),
    ],
)
def test_stores_are_told_apart_by_all_but_credentials_and_spelling(first, second, same):
    assert same_store(first, second) == same


def test_the_variable_lends_credentials_only_to_its_own_store(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://ada:pw@host/db")
    assert with_credentials("postgresql://host/db") == "postgresql://ada:pw@host/db"
    assert with_credentials("postgresql://other/db?password=***&user=ada") == "postgresql://other/db?user=ada"


DEFAULTS = """
from sl_tracker.tracking.address import resolve_uri, same_store
before = resolve_uri(None)
import mlflow
assert before == resolve_uri(None) and same_store(before, mlflow.get_tracking_uri()), before
"""


@pytest.mark.parametrize("file", ["mlruns/1/abc/artifacts/meta.yaml", "mlruns/0/meta.yaml"])
def test_the_default_store_is_mlflows_own_whether_or_not_it_is_loaded(file):
    path = Path("my runs", file)
    path.parent.mkdir(parents=True)
    path.touch()
    subprocess.run([sys.executable, "-c", DEFAULTS], cwd="my runs", check=True)


def test_reading_never_creates_a_database(tmp_path):
    with pytest.raises(InputError, match="no MLflow store at"), connect("sqlite:///typo.db"):
        pass
    assert not (tmp_path / "typo.db").exists()


def test_a_server_that_is_down_gives_a_message_and_the_environment_is_put_back(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    before = dict(os.environ)
    with (
        pytest.raises(Unreachable) as caught,
        connect(f"http://ada:secret@127.0.0.1:{free_port()}") as client,
    ):
        find_experiment(client, "ladder")

    assert "Connection refused" in str(caught.value)
    assert "secret" not in str(caught.value)
    assert caught.value.__suppress_context__
    assert dict(os.environ) == before


@given(st.text(min_size=1, max_size=20) | st.text("_x40/. @\n", min_size=1, max_size=12))
def test_any_name_makes_a_key_that_mlflow_accepts_and_that_reads_back(name):
    key = keys.key(keys.POINT_METRIC, name)
    _validate_metric_name(key)
    assert keys.unescape(key.removeprefix(keys.POINT_METRIC)) == name
