"""Records go only to the store, the workspace and the run that they were meant for."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import mlflow
import pytest

from sl_tracker.tracking.client import all_runs, connect
from sl_tracker.tracking.spool import files as spool
from sl_tracker.tracking.spool.recorder import Recorder
from tests.flaky_proxy import FlakyProxy
from tests.spool.helpers import finish, point, recorder_for, synced
from tests.stores import Server, Store

FINISHED = ["FINISHED", "FINISHED"]
END = {"kind": "end", "time": 9, "failed": False}


def statuses(store, workspace=None):
    with connect(store.uri, workspace=workspace):
        return [run.info.status for run in store.runs()]


def left_behind(uri, trunk="abc123", **more):
    """The spool file of a trainer that could not reach `uri`."""
    header = spool.Header(trunk, uri, "ladder", "", "", "small", True, 1, **more)
    appender = spool.Appender(spool.new_file(spool.default_folder(), trunk), header)
    appender.append([{"kind": "metrics", "time": 1, "step": 1, "metrics": {"loss": 1.0}}, END])
    return appender.path


def test_sync_ignores_the_variable_and_says_where_it_sent(store, other_store, cli, monkeypatch, tmp_path):
    left_behind(store.uri, "first")
    left_behind(other_store.uri, "second")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/third.db")

    result = cli("sync")

    assert result.code == 0
    for each in (store, other_store):
        assert f"to {each.uri}: 2 records" in result.out
        assert statuses(each) == ["FINISHED"]
    assert not (tmp_path / "third.db").exists()


def test_a_file_of_version_1_is_sent_without_showing_the_password_that_it_holds(served_store, cli):
    leaked = served_store.uri.replace("//", "//lab.org:Pa55word@")
    header = {"spool": 1, "trunk": "abc123", "tracking_uri": leaked, "experiment": served_store.experiment}
    header |= {"experiment_id": "", "run_id": "", "name": "", "ends_run": True, "time": 1}
    path = spool.new_file(spool.default_folder(), "abc123")
    path.parent.mkdir()
    path.write_bytes(spool.encode(header) + spool.encode(END))
    path.with_suffix(".sent").write_text(json.dumps({"tracking_uri": leaked, "offset": 0, "ended": False}))

    [destination] = synced(cli)["destinations"]

    assert destination == {"tracking_uri": served_store.uri, "workspace": "", "records": 1, "points": 0}
    assert statuses(served_store) == ["FINISHED"]


@pytest.mark.parametrize("redirected", [False, True])
def test_a_trainer_takes_over_files_for_another_store_only_when_redirected(store, other_store, redirected):
    state = finish(recorder_for(store))
    path = left_behind(store.uri if redirected else other_store.uri, state["trunk"])

    finish(Recorder(resume=state, tracking_uri=other_store.uri if redirected else None))

    assert path.exists() != redirected
    assert [run.data.metrics for run in other_store.runs()] == [{"sl/trunk/loss": 1.0}] * redirected
    assert store.runs()[0].data.metrics == {}


def test_the_experiment_that_was_set_in_one_store_is_not_taken_for_another(store, other_store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    assert mlflow.set_experiment("mine").experiment_id == other_store.client.create_experiment("theirs")

    finish(Recorder(tracking_uri=other_store.uri))

    assert (len(other_store.runs(experiment="theirs")), len(other_store.runs(experiment="Default"))) == (0, 1)


def test_redirected_records_stay_out_of_an_experiment_that_only_shares_the_id(
    store, other_store, monkeypatch
):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", store.client.create_experiment("mine"))
    assert other_store.client.create_experiment("theirs") == os.environ["MLFLOW_EXPERIMENT_ID"]
    state = finish(Recorder(tracking_uri=store.uri))
    Path("alias.db").symlink_to(store.uri.removeprefix("sqlite:///"))

    for uri in (other_store.uri, "sqlite:///alias.db"):
        finish(Recorder(resume=state, tracking_uri=uri), point())

    assert [len(other_store.runs(experiment=name)) for name in ("theirs", "Default")] == [0, 2]
    assert len(store.runs(experiment="mine")) == 2


def without_filter(handler, body):
    if not handler.path.endswith("runs/search"):
        return body
    return json.dumps(json.loads(body) | {"filter": ""}).encode()


def test_a_server_that_ignores_filters_gets_no_record_in_somebody_elses_run(server, served_store):
    client = served_store.client
    experiment_id = client.create_experiment(served_store.experiment)
    theirs = client.create_run(experiment_id).info.run_id
    client.log_metric(theirs, "accuracy", 0.9)
    client.set_terminated(theirs)
    before = client.get_run(theirs).to_dictionary()

    with FlakyProxy(server.uri, rewrite=without_filter) as proxy:
        state = finish(recorder_for(served_store, tracking_uri=proxy.uri), point(1000), point(2000))
        finish(Recorder(resume=state), point(2000))
        finish(Recorder(parent=state), point(1000))
        with connect(proxy.uri) as careless:
            assert len(careless.search_runs([experiment_id], f"attributes.run_id = '{theirs}'")) == 6
            found = all_runs(careless, [experiment_id], f"attributes.run_id IN ('{theirs}')")

    assert [run.to_dictionary() for run in found] == [before]
    parent, fork = served_store.runs("trunk")
    assert fork.data.tags["sl.forked_from_run"] == parent.info.run_id
    assert [run.info.status for run in served_store.runs("point")] == ["FINISHED"] * 3


@pytest.fixture(scope="module")
def workspace_server(new_database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspaces")
    server = Server(folder, new_database(folder))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_ENABLE_WORKSPACES", "true")
        server.start()
    try:
        for name in ("team-a", "team-b"):
            Store(server.uri, "").client.create_workspace(name)
        yield server
    finally:
        server.kill()


@pytest.fixture
def shared_store(workspace_server):
    return Store(workspace_server.uri, f"ladder-{uuid.uuid4().hex[:8]}")


def test_records_of_an_outage_reach_their_own_workspaces(shared_store, cli, monkeypatch):
    with FlakyProxy(shared_store.uri, lambda handler, number: (401, False)) as proxy:
        for workspace in ("team-a", ""):
            monkeypatch.setenv("MLFLOW_WORKSPACE", workspace)
            finish(recorder_for(shared_store, tracking_uri=proxy.uri), *[point()] * bool(workspace))
        proxy.fault = lambda handler, number: None
        monkeypatch.setenv("MLFLOW_WORKSPACE", "team-b")
        result = cli("sync")

    assert f"to {proxy.uri}, workspace team-a: 3 records" in result.out
    assert os.environ["MLFLOW_WORKSPACE"] == "team-b"
    found = [statuses(shared_store, workspace) for workspace in ("team-a", "", "team-b")]
    assert found == [FINISHED, ["FINISHED"], []]


def test_resumed_and_forked_trunks_keep_their_workspace(shared_store, monkeypatch):
    with connect(shared_store.uri, workspace="team-a"):
        first = recorder_for(shared_store)
    monkeypatch.setenv("MLFLOW_WORKSPACE", "team-b")
    state = finish(first)

    finish(recorder_for(shared_store, resume=state), point())
    finish(Recorder(parent=state))

    found = [statuses(shared_store, workspace) for workspace in ("team-a", "", "team-b")]
    assert found == [["FINISHED"] * 3, [], []]


def test_sync_redirects_to_another_workspace_when_asked(shared_store, cli):
    shared_store.experiment = "ladder"
    left_behind(shared_store.uri, workspace="team-a")

    synced(cli, "--workspace", "team-b")

    assert [statuses(shared_store, name) for name in ("team-a", "team-b")] == [[], ["FINISHED"]]


def test_each_sagemaker_server_gets_requests_signed_for_it(server, served_store, cli, monkeypatch):
    prefix = "arn:aws:sagemaker:{}:123456789012:mlflow-tracking-server/ladder"
    arns = {region: prefix.format(region) for region in ("us-west-2", "eu-west-1")}
    seen = set()

    def note(handler, body):
        region = handler.headers["Authorization"].split("/")[2]
        seen.add((region, handler.headers["x-mlflow-sm-tracking-server-arn"]))
        assert all(region == other for other in arns if other.encode() in body)
        return body

    with FlakyProxy(server.uri, rewrite=note) as proxy:
        for name in [name for name in os.environ if name.startswith(("AWS_", "SAGEMAKER_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("SAGEMAKER_MLFLOW_CUSTOM_ENDPOINT", proxy.uri)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-id")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
        recorders = [recorder_for(served_store, tracking_uri=arn, name=name) for name, arn in arns.items()]
        monkeypatch.setattr("sl_tracker.tracking.spool.writer.CLOSE_SECONDS", 90)
        for recorder in recorders:
            finish(recorder, point())
        left_behind(arns["us-west-2"])
        assert synced(cli)["records"] == 2
        assert len(Store(arns["eu-west-1"], served_store.experiment).points()) == 2

    assert seen == set(arns.items())
    assert not mlflow.is_tracking_uri_set()


HOMELESS = """
import pwd
def unknown(uid):
    raise KeyError(uid)
pwd.getpwuid = unknown
"""


def test_a_user_without_a_home_spools_in_the_working_directory(store, monkeypatch, tmp_path):
    Path("sitecustomize.py").write_text(HOMELESS)
    for name in ("HOME", "USER", "LOGNAME", "XDG_STATE_HOME", "SL_TRACKER_SPOOL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    script = f"""
from sl_tracker.tracking.spool.recorder import Point, Recorder
Recorder(experiment="ladder", tracking_uri={store.uri!r}).point(Point(1000, 10, 1e6, 1000, 6e9, 2.5))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (0, "")
    assert statuses(store) == FINISHED
    assert Path(".local/state/sl-tracker/spool").is_dir()
    done = subprocess.run([sys.executable, "-m", "sl_tracker", "sync"], capture_output=True, text=True)
    assert done.stdout == f"Nothing to send in {tmp_path}/.local/state/sl-tracker/spool.\n"
