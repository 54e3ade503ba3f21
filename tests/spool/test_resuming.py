"""Which run a resumed or forked trunk goes to, and who ends it."""

import json
import subprocess
import sys

import mlflow
import pytest

from sl_tracker.errors import InputError
from sl_tracker.tracking.spool.recorder import Recorder
from tests.spool.helpers import eventually, finish, point, recorder_for

VERSION_1_KEYS = ("trunk", "experiment", "experiment_id", "run_id", "name", "study", "ends_run")


def status(store, run_id):
    return store.client.get_run(run_id).info.status


def test_the_variable_does_not_redirect_a_resumed_trunk_and_an_address_does(store, other_store, monkeypatch):
    state = finish(recorder_for(store), point(1000))
    assert {type(value) for value in state.values()} == {str, int}
    monkeypatch.setenv("MLFLOW_TRACKING_URI", other_store.uri)

    finish(Recorder(resume=state), point(2000))
    assert (len(store.runs("point")), other_store.runs()) == (2, [])

    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    moved = finish(Recorder(resume=state, tracking_uri=other_store.uri), point(3000))
    finish(Recorder(resume=moved), point(4000))
    assert (len(store.runs("point")), len(other_store.runs("point"))) == (2, 2)


def test_a_state_of_version_1_resumes_in_the_current_store(store, monkeypatch):
    state = finish(recorder_for(store, study="c4"), point(1000))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)

    finish(Recorder(resume={key: state[key] for key in VERSION_1_KEYS}), point(2000))

    assert [run.info.status for run in store.runs("trunk")] == ["FINISHED"]
    assert [run.data.params["sl.study"] for run in store.runs("point")] == ["c4", "c4"]


def test_a_newer_state_and_both_kinds_of_state_at_once_are_refused(store):
    state = finish(recorder_for(store))
    with pytest.raises(InputError, match="upgrade"):
        Recorder(resume=state | {"version": 3})
    with pytest.raises(InputError, match="not both"):
        Recorder(resume=state, parent=state)


def test_a_joined_trunk_that_is_redirected_gets_a_run_of_its_own(store, other_store, active_run):
    state = finish(recorder_for(store))

    finish(Recorder(resume=state, tracking_uri=other_store.uri), point())

    assert [run.info.status for run in other_store.runs()] == ["FINISHED", "FINISHED"]


@pytest.mark.parametrize("experiment", [None, "ablations"])
def test_a_fork_names_its_parent_and_leaves_it_alone(store, other_store, monkeypatch, experiment):
    state = finish(recorder_for(store, name="warm", study="c4"), point())
    before = [run.to_dictionary() for run in store.runs()]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", other_store.uri)

    forked = finish(Recorder(parent=state, name="cosine", experiment=experiment), point(loss=2.0))

    trunk, child = (store.runs(kind, experiment)[-1] for kind in ("trunk", "point"))
    assert [run.to_dictionary() for run in store.runs()[:2]] == before
    assert trunk.data.tags["sl.id"] == forked["trunk"] != state["trunk"]
    assert trunk.data.tags["sl.forked_from"] == state["trunk"]
    assert trunk.data.tags["sl.forked_from_run"] == store.runs("trunk")[0].info.run_id
    assert "mlflow.parentRunId" not in trunk.data.tags
    assert (trunk.info.status, child.info.status, child.data.params["sl.study"]) == ("FINISHED",) * 2 + (
        "c4",
    )


def test_a_fork_in_another_store_names_its_parent_by_id_alone(store, other_store, active_run):
    state = finish(recorder_for(store))

    finish(Recorder(parent=state, tracking_uri=other_store.uri))

    [trunk] = other_store.runs()
    assert trunk.data.tags["sl.forked_from"] == state["trunk"]
    assert "sl.forked_from_run" not in trunk.data.tags


def test_forks_of_a_joined_trunk_stay_in_its_experiment_and_out_of_its_run(store):
    run_id = store.client.create_run(store.client.create_experiment("mine")).info.run_id
    state = finish(Recorder(run_id=run_id, tracking_uri=store.uri))

    fork = finish(Recorder(parent=state, run_id=run_id))
    finish(Recorder(parent=fork, run_id=run_id))

    first, second, third = store.runs("trunk", "mine")
    assert (first.info.run_id, first.data.tags["sl.id"]) == (run_id, state["trunk"])
    assert [run.info.status for run in (first, second, third)] == ["RUNNING", "FINISHED", "FINISHED"]
    assert [run.data.tags["sl.forked_from_run"] for run in (second, third)] == [run_id, second.info.run_id]


OWNER = """
import json, sys, mlflow
from sl_tracker.tracking.spool.recorder import Recorder
mlflow.start_run()
print(json.dumps(Recorder().state_dict()), flush=True)
sys.stdin.read()
"""


def test_a_joined_run_is_ended_only_once_its_owner_is_gone(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OWNER], **pipes) as owner:
        state = json.loads(owner.stdout.readline())
        run_id = state["run_id"]
        eventually(lambda: store.runs("trunk", "Default"))
        finish(Recorder(resume=state))
        assert status(store, run_id) == "RUNNING"
        owner.kill()

    finish(Recorder(resume=state | {"ends_run": 0}))
    assert status(store, run_id) == "RUNNING"

    # Transformers opens a new run when it resumes.
    with mlflow.start_run() as new:
        finish(Recorder(resume=state), point())
        assert (status(store, run_id), status(store, new.info.run_id)) == ("FINISHED", "RUNNING")

    with mlflow.start_run(run_id), mlflow.start_run(nested=True):
        finish(Recorder(resume=state))
        assert status(store, run_id) == "RUNNING"


def test_a_run_that_failed_with_its_block_is_finished_by_a_retry_in_the_same_process(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    with pytest.raises(MemoryError), mlflow.start_run():
        state = finish(Recorder())
        finish(Recorder(resume=state))
        assert status(store, state["run_id"]) == "RUNNING"
        raise MemoryError

    finish(Recorder(resume=state))

    assert status(store, state["run_id"]) == "FINISHED"


@pytest.mark.parametrize(
    ("named", "expected"), [("same", "RUNNING"), ("none", "RUNNING"), ("new", "FINISHED")]
)
def test_a_run_named_by_its_id_is_ended_only_when_the_caller_has_moved_to_another(store, named, expected):
    ids = {name: store.client.create_run("0").info.run_id for name in ("same", "new")}
    script = f"""
import json
from sl_tracker.tracking.spool.recorder import Recorder
recorder = Recorder(run_id={ids["same"]!r}, tracking_uri={store.uri!r})
print(json.dumps(recorder.state_dict()), flush=True)
import os; os._exit(0)
"""
    state = json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True).stdout)

    finish(Recorder(resume=state, run_id=ids.get(named)))

    assert (status(store, ids["same"]), status(store, ids["new"])) == (expected, "RUNNING")


@pytest.mark.parametrize("case", ["resumed", "its name is reused", "joined", "forked"])
def test_a_trunk_follows_its_experiment_to_a_new_name(store, case):
    client, home = store.client, store.client.create_experiment("ladder")
    run_id = client.create_run("0").info.run_id if case == "joined" else None
    state = finish(recorder_for(store, run_id=run_id), point(1000))
    client.rename_experiment(home, "renamed")
    if case == "its name is reused":
        client.create_experiment("ladder")

    finish(Recorder(**{"parent" if case == "forked" else "resume": state}), point(2000))

    assert (len(store.runs("point", "renamed")), store.runs()) == (2, [])
    assert (client.get_experiment_by_name("ladder") is None) == (case != "its name is reused")


def test_a_trunk_without_a_name_is_called_by_its_size_and_settings(store):
    recorder = recorder_for(store)
    recorder.describe({"params": 124_000_000, "seed": 1})
    recorder.describe({"lr": 0.003})
    state = finish(recorder, point(1000))
    name = f"124M-{state['trunk'][:4]} lr=0.003 seed=1"
    assert sorted(run.info.run_name for run in store.runs()) == [name, f"{name} @ 1k"]
