"""No secret reaches the terminal, the spool, a checkpoint, MLflow or a report."""

import base64
import logging
import uuid
from contextlib import closing
from pathlib import Path
from urllib.parse import quote, quote_plus, unquote

import psycopg2
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from psycopg2 import sql
from sqlalchemy.engine import make_url
from urllib3.util import parse_url

from sl_tracker.credentials import public_uri, redact
from sl_tracker.errors import InputError
from sl_tracker.tracking.address import resolve_uri
from sl_tracker.tracking.client import connect
from sl_tracker.tracking.spool import files as spool
from sl_tracker.tracking.spool.recorder import Point, Recorder
from tests.flaky_proxy import FlakyProxy
from tests.publishing.ladders import BUDGETS, SIZES, true_loss
from tests.spool.helpers import eventually, finish, point, recorder_for, synced
from tests.stores import Store, free_port


@pytest.mark.parametrize(
    ("uri", "public"),
    [
        ("https://ada:secret@host/mlflow", "https://host/mlflow"),
        ("https://ada@lab.org:secret@host", "https://host"),
        ("https://ada.king:123/4#5@host", "https://host"),
        ("https://a-token@host", "https://host"),
        ("postgresql+psycopg2://ada:p@ss/w:rd@host:5432/db", "postgresql+psycopg2://host:5432/db"),
        ("postgresql://ada:123/456@host/db", "postgresql://host/db"),
        ("postgresql://host/db?user=ada&password=a&x=1", "postgresql://host/db?user=ada&password=***&x=1"),
        ("postgresql://host:1/db?user=a@b&password=c@d&e", "postgresql://host:1/db?user=a@b&password=***"),
        (
            "mssql:///?odbc_connect=UID=a;PWD={b;c=d};X=1",
            "mssql:///?odbc_connect=UID%3Da%3BPWD%3D***%3BX%3D1",
        ),
    ],
)
def test_an_address_loses_its_credentials_and_nothing_else(uri, public):
    assert public_uri(uri) == public


@pytest.mark.parametrize(
    "uri",
    [
        "http://host:5000/team",
        "https://hub.org/user/ada@lab.org/proxy/5000",
        "http://127.0.0.1:8000/@ada/mlflow",
        "sqlite:////home/ada@lab/mlflow.db",
        "databricks://profile:prefix",
        "arn:aws:sagemaker:us-west-2:123456789012:mlflow-tracking-server/ladder",
        "hf://datasets/allenai/c4@main?tokenizer=gpt2&split=a%3Ab",
    ],
)
def test_an_address_without_credentials_stays_as_it_is(uri):
    assert public_uri(uri) == redact(uri) == resolve_uri(uri) == uri


MANY = settings(max_examples=400)
SECRETS = st.text(min_size=1, max_size=12) | st.text("aZ19@:/?#&=;%{}[]\\+. '\"", min_size=1, max_size=12)
USERS = st.sampled_from(["ada", "ada.king", "ada@lab.org", "ada%40lab.org", "LAB\\ada", ""])
SCHEMES = st.sampled_from(["http", "https", "postgresql+psycopg2", "mysql"])
PLACES = st.sampled_from(["host", "db.lab.org:5432/mlflow", "[::1]:80/a", "127.0.0.1:9/db?sslmode=require"])


@MANY
@given(SCHEMES, USERS, SECRETS, st.booleans(), PLACES)
def test_any_password_is_removed_whole(scheme, user, password, escaped, place):
    written = quote(password, safe="") if escaped else password
    # Unescaped, `1/b?c=` would make a well-formed address with another host, which has an @ in its query.
    assume(not set("/?=") <= set(written))
    uri, public = f"{scheme}://{user}:{written}@{place}", f"{scheme}://{place}"

    assert public_uri(uri) == public == public_uri(public)
    # In text, a password such as "mlflow" is also masked where it is a part of the path.
    assume(len(password) < 6 or unquote(password) not in public)
    assert redact(f"see {uri} now", uri) == f"see {public} now"
    if escaped:
        assert redact(f"see '{uri}', or {uri}") == f"see '{public}', or {public}"


@MANY
@given(SCHEMES, USERS, SECRETS, st.booleans(), PLACES)
def test_the_libraries_that_connect_read_the_same_password_and_host(scheme, user, password, escaped, place):
    written = quote(password, safe="") if escaped else password
    assume(not set("/?=") <= set(written))
    try:
        uri = resolve_uri(f"{scheme}://{user}:{written}@{place}")
    except InputError:
        assert scheme.startswith("http") and "/" in written
        return
    if scheme.startswith("http"):
        read, expected = parse_url(uri), parse_url(f"{scheme}://{place}")
        # urllib3 takes all percent signs literally if any of them is not an escape.
        assert unquote(read.auth.partition(":")[2]) == unquote(written) or ("%" in uri and not escaped)
    else:
        read, expected = make_url(uri), make_url(f"{scheme}://{place}")
        assert read.password == unquote(written)
    assert (read.host, read.port) == (expected.host, expected.port)


@MANY
@given(st.sampled_from(["password", "sslpassword", "access_token", "PWD", "X-Amz-Signature"]), SECRETS)
def test_any_secret_in_a_query_is_masked(name, secret):
    uri = "mysql://host/db?user=ada&{}={}&charset=utf8"
    assert public_uri(uri.format(name, quote_plus(secret))) == uri.format(name, "***")


@MANY
@given(SECRETS, st.sampled_from(["", ";", ";Encrypt=yes"]), st.sampled_from([quote, quote_plus]))
def test_any_password_in_an_odbc_string_is_masked(password, rest, encode):
    settings = "DRIVER={ODBC Driver 18};SERVER=db;UID=ada;Pwd="
    quoted = password if password.isalnum() else "{" + password.replace("}", "}}") + "}"
    uri = f"mssql+pyodbc:///?odbc_connect={encode(settings + quoted + rest)}"

    assert make_url(public_uri(uri)).query["odbc_connect"] == f"{settings}***{rest}"
    assert redact(uri) == public_uri(uri)


@given(st.text("abcXYZ0189_-.", min_size=20, max_size=40), st.sampled_from(["", ":", ":x-oauth-basic"]))
def test_a_token_in_place_of_the_user_name_is_a_secret(token, password):
    uri = f"https://{token}{password}@host"
    assert redact(f"{uri} refused {token}", uri) == "https://host refused ***"


def test_secrets_are_removed_from_any_text(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "tok-123456")
    basic = base64.b64encode(b"ada:open sesame").decode()
    text = f"sent Bearer tok-123456, {basic} and open sesame to http://ada:other@host with UID=a;PWD={{b c}}"
    expected = "sent Bearer ***, *** and *** to http://host with UID=a;PWD=***"
    assert redact(text, "http://ada:open%20sesame@host") == expected


def test_a_short_password_or_a_database_user_does_not_spoil_facts():
    uri = "postgresql://research:c4@host/db"
    assert redact("/research/c4 --password c4", uri) == "/research/c4 --password ***"
    assert redact("/research/c4", "postgresql://research@host/db") == "/research/c4"
    assert redact("'c4' was refused by c42", uri, short_words=True) == "'***' was refused by c42"


def test_mlflows_own_warnings_lose_the_password(capsys):
    uri = "http://ada:Pa55word@127.0.0.1:9"
    with connect(uri):
        logging.getLogger("mlflow.tracking").warning("%s is not valid", uri)
    assert "http://127.0.0.1:9 is not valid" in capsys.readouterr().err


@pytest.mark.parametrize(
    "form",
    [
        "http://ada@lab.org:Pa55word@127.0.0.1:{}",
        "http://ada:Pa55/wo#rd?@127.0.0.1:{}",
        "http://ada:Pa55@127.0.0.1:{0}/word@127.0.0.1:{0}",
        "http://Pa55word@127.0.0.1:{}",
        "http://127.0.0.1:{}/?token=Pa55word",
        "htp://ada:Pa55word@127.0.0.1:{}",
        "ada:Pa55word@127.0.0.1:{}",
        "postgresql+nodriver://ada:Pa55word@127.0.0.1:{}/db",
        "postgresql+psycopg2://ada:x@Pa55word@127.0.0.1:{}/db",
        "postgresql+psycopg2://127.0.0.1:{}/db?password=Pa55word",
    ],
)
def test_a_command_that_cannot_reach_its_store_shows_no_secret(form, cli, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    monkeypatch.setattr("mlflow.store.db.utils.MAX_RETRY_COUNT", 2)
    result = cli("fit", "--experiment", "ladder", "--tracking-uri", form.format(free_port()))
    assert result.code == 1
    assert "Pa55" not in result.out + result.err + caplog.text


def demands(credentials):
    """Makes a proxy refuse the requests that lack the Authorization header which `credentials()` gives."""
    return lambda handler, _: None if handler.headers["Authorization"] == credentials() else (401, False)


def test_nothing_that_training_or_a_fit_leaves_behind_holds_the_password(server, served_store, cli, caplog):
    password = f"p@{uuid.uuid4().hex}"
    header = "Basic " + base64.b64encode(f"ada@lab.org:{password}".encode()).decode()
    with FlakyProxy(server.uri, demands(lambda: header)) as proxy:
        uri, texts = proxy.uri.replace("//", f"//ada@lab.org:{password}@"), []
        for params in SIZES[:4]:
            recorder = Recorder(experiment=served_store.experiment, tracking_uri=uri, name=f"{params} {uri}")
            recorder.describe({"data": f"{uri}/c4", "command": f"train --tracking-uri={uri}"})
            for tokens in BUDGETS:
                recorder.point(
                    Point(tokens, 1, params, tokens, 6 * params * tokens, true_loss(params, tokens))
                )
            recorder.point(point(problem=f"cannot read {uri}"))
            eventually(lambda: list(spool.default_folder().glob("*.sent")))
            texts += [path.read_text() for path in spool.default_folder().glob("*.[js]*")]
            texts.append(finish(recorder))
        result = cli("fit", "--experiment", served_store.experiment, "--tracking-uri", uri, "--draws", 100)

    files = [path for folder in (server.folder, Path()) for path in folder.rglob("*") if path.is_file()]
    assert any(proxy.uri in path.read_text() for path in files if path.name == "report.html"), result
    assert password[2:] not in str([texts, result, caplog.text])
    assert [path for path in files if password[2:].encode() in path.read_bytes()] == []


def test_a_refreshed_token_is_used_at_once(server, served_store, monkeypatch, caplog):
    valid = "first-token"
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", valid)
    with FlakyProxy(server.uri, demands(lambda: f"Bearer {valid}")) as proxy:
        recorder = recorder_for(served_store, tracking_uri=proxy.uri)
        eventually(lambda: served_store.runs("trunk"))
        valid = "second-token"
        recorder.point(point(1000))
        eventually(lambda: "refused the credentials" in caplog.text)
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", valid)
        eventually(lambda: [run.info.status for run in served_store.runs("point")] == ["FINISHED"])
        valid = "third-token"
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", valid)
        finish(recorder, point(2000))

    assert [run.info.status for run in served_store.runs()] == ["FINISHED"] * 3


def test_a_database_takes_an_unescaped_password_and_the_variable_lends_it(postgres_store, cli, monkeypatch):
    user, password = f"{uuid.uuid4().hex[:6]}@lab.org", "p@ss/w:rd #?"
    with closing(psycopg2.connect(postgres_store.uri.replace("+psycopg2", ""))) as admin, admin:
        statement = sql.SQL("CREATE ROLE {} SUPERUSER LOGIN PASSWORD %s").format(sql.Identifier(user))
        admin.cursor().execute(statement, [password])
    uri = public_uri(postgres_store.uri).replace("//", f"//{user}:{password}@")
    state = finish(recorder_for(Store(uri, postgres_store.experiment)), point(1000))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)

    finish(Recorder(resume=state), point(2000))

    synced(cli)
    assert state["tracking_uri"] == public_uri(postgres_store.uri)
    assert [run.info.status for run in postgres_store.runs()] == ["FINISHED"] * 3
