import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric_name

from sl_tracker.errors import InputError
from sl_tracker.tracking import keys
from sl_tracker.tracking.address import public_uri, redact, resolve_uri
from sl_tracker.tracking.client import Unreachable, connect, find_experiment
from tests.stores import free_port


@pytest.mark.parametrize(
    ("uri", "public"),
    [
        ("https://ada:secret@host/mlflow", "https://host/mlflow"),
        ("https://a-token@host", "https://host"),
        ("postgresql+psycopg2://ada:p@ss/w:rd@host:5432/db", "postgresql+psycopg2://host:5432/db"),
        ("postgresql://ada:123/456@host/db", "postgresql://host/db"),
        (
            "postgresql://host/db?user=ada&password=secret&x=1",
            "postgresql://host/db?user=ada&password=***&x=1",
        ),
        ("http://host:5000/team", "http://host:5000/team"),
        ("sqlite:////home/ada@lab/mlflow.db", "sqlite:////home/ada@lab/mlflow.db"),
    ],
)
def test_an_address_loses_its_credentials_and_nothing_else(uri, public):
    assert public_uri(uri) == public


def test_secrets_are_removed_from_any_text(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "tok-123456")
    text = "sent Bearer tok-123456 and open sesame to http://ada:other@host"
    assert redact(text, "http://ada:open%20sesame@host") == "sent Bearer *** and *** to http://host"


def test_a_relative_database_is_named_from_any_folder(tmp_path):
    assert resolve_uri("sqlite:///runs/a.db") == f"sqlite:///{tmp_path}/runs/a.db"
    assert resolve_uri("file:./mlruns") == resolve_uri("mlruns") == (tmp_path / "mlruns").as_uri()
    for uri in ("databricks", "databricks://team", "file:///runs", "/runs", "http://host"):
        assert resolve_uri(uri) == uri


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
