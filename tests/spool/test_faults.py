"""Outages, against a real server. In each, every record must arrive exactly once."""

import inspect
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from sl_tracker.tracking.spool import files as spool
from sl_tracker.tracking.spool import sender_link
from sl_tracker.tracking.spool.recorder import Point, Recorder
from sl_tracker.tracking.spool.sync import sync
from tests.flaky_proxy import FlakyProxy
from tests.real_stores import PASSWORD, USER
from tests.spool.helpers import eventually, synced
from tests.stores import free_port

WRONG = "tr0ub4dor-and-3"


def train(recorder, first=1, last=40):
    for step in range(first, last + 1):
        recorder.log(step, {"loss": 1 / step, "tokens": 100 * step})
        if step % 20 == 0:
            recorder.point(Point(100 * step, step, 1e6, 100 * step, 6e8 * step, 2 / step))


def assert_arrived_once(store, last=40, status="FINISHED"):
    [trunk] = store.runs("trunk")
    assert trunk.info.status == status
    assert store.history(trunk, "loss") == [(step, 1 / step) for step in range(1, last + 1)]
    points = [(run.info.status, run.data.metrics["sl/point/loss"]) for run in store.runs("point")]
    assert sorted(points, reverse=True) == [("FINISHED", 2 / step) for step in range(20, last + 1, 20)]


def test_a_server_killed_midway_and_down_for_another_run_from_its_start(server, served_store, cli, caplog):
    midway = Recorder(experiment=served_store.experiment, tracking_uri=server.uri)
    train(midway, last=20)
    eventually(lambda: [run.info.status for run in served_store.runs("point")] == ["FINISHED"])
    server.kill()
    from_start = Recorder(experiment=f"{served_store.experiment}-2", tracking_uri=server.uri)
    train(midway, first=21)
    train(from_start)
    from_start.close()
    assert caplog.text.count("`sl-tracker sync` sends it") == 1
    eventually(lambda: "cannot be reached" in caplog.text)

    refused = cli("sync")
    assert refused.code == 1
    assert refused.err.count("cannot be reached") == 1
    assert len(spool.files(spool.default_folder())) == 2

    server.start()
    synced(cli)
    midway.close()
    synced(cli)
    assert_arrived_once(served_store)
    served_store.experiment += "-2"
    assert_arrived_once(served_store)
    assert spool.files(spool.default_folder()) == []


def start_trainer(script, store, **options):
    prelude = f"""
import json, sys, time
from sl_tracker.tracking.spool.recorder import Point, Recorder
{inspect.getsource(train)}
recorder = Recorder(experiment={store.experiment!r}, tracking_uri={store.uri!r})
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", prelude + script], **pipes, **options)


def test_a_hung_server_holds_neither_training_nor_exit(server, served_store, cli):
    server.freeze()
    trainer = start_trainer("train(recorder); print(time.time()); recorder.close()", served_store)
    out, err = trainer.communicate(timeout=60)
    waited = time.time() - float(out)
    server.thaw()

    assert trainer.returncode == 0
    assert "sl-tracker sync" in err
    # The promise is ten seconds; the rest is for a busy test machine.
    assert waited < 15
    synced(cli)
    assert_arrived_once(served_store)


@pytest.mark.parametrize("fault", [(429, False), (500, False), (503, True), (504, True)])
def test_every_third_request_fails_before_or_after_it_is_served(server, served_store, cli, capsys, fault):
    states = random.getstate(), np.random.get_state()[1].tolist()
    with FlakyProxy(server.uri, lambda handler, number: fault if number % 3 == 0 else None) as proxy:
        recorder = Recorder(experiment=served_store.experiment, tracking_uri=proxy.uri)
        train(recorder)
        recorder.close()
        assert (random.getstate(), np.random.get_state()[1].tolist()) == states
        assert capsys.readouterr().out == ""
        synced(cli)

    assert_arrived_once(served_store)


def test_a_run_that_was_created_without_an_answer_is_not_created_again(server, served_store, cli):
    with FlakyProxy(
        server.uri, lambda h, _: (504, True) if h.path.endswith("runs/create") else None
    ) as proxy:
        recorder = Recorder(experiment=served_store.experiment, tracking_uri=proxy.uri)
        train(recorder)
        recorder.close()
        synced(cli)

    assert sum(path.endswith("runs/create") for path in proxy.paths) == 3
    assert_arrived_once(served_store)


@pytest.mark.parametrize("where", ["address", "variables"])
def test_wrong_credentials_are_reported_once_and_never_written(
    guarded_server, guarded_store, cli, caplog, monkeypatch, where
):
    with FlakyProxy(guarded_server) as proxy:
        uri = proxy.uri.replace("//", f"//{USER}:{WRONG}@") if where == "address" else proxy.uri
        if where == "variables":
            monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", USER)
            monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", WRONG)
        recorder = Recorder(experiment=guarded_store.experiment, tracking_uri=uri)
        recorder.describe({"data": f"s3://key:{WRONG}@bucket/c4", "command": f"train --password {WRONG}"})
        train(recorder)
        eventually(lambda: len(proxy.paths) >= 2)
        recorder.close()
        refused = cli("sync")

        assert caplog.text.count("refused the credentials") == 1
        assert (refused.code, refused.err.count("refused the credentials")) == (1, 1)
        written = [path.read_text() for path in spool.default_folder().iterdir()]
        assert "s3://bucket/c4" in "".join(written)
        assert WRONG not in str([written, caplog.text, refused, recorder.state_dict()])

        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", USER)
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
        synced(cli)
    assert_arrived_once(guarded_store)


def test_a_killed_trainer_with_a_torn_spool_is_completed_by_its_successor(served_store, cli):
    script = "train(recorder, last=20); print(json.dumps(recorder.state_dict()), flush=True); time.sleep(99)"
    trainer = start_trainer(script, served_store)
    state = json.loads(trainer.stdout.readline())
    trainer.kill()
    trainer.communicate()
    [path] = spool.files(spool.default_folder())
    with path.open("ab") as file:
        file.write(b'{"kind":"metrics","time":1,"step":21,"metr')

    successor = Recorder(tracking_uri=served_store.uri, resume=state)
    train(successor, first=21)
    successor.close()
    synced(cli)

    assert_arrived_once(served_store)


FULL_DISK = """
import resource
from sl_tracker.tracking.spool.sender_link import shared_link
shared_link()
# The kernel now refuses to let this process grow a file past the limit, and cuts a line in two.
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
train(recorder, last=20)
if sys.stdin.readline() == "free\\n":
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
train(recorder, first=21)
recorder.close()
"""


def test_with_a_full_disk_records_go_from_memory(store):
    trainer = start_trainer(FULL_DISK, store, stdin=subprocess.PIPE)
    # Sent while the disk is still full.
    eventually(lambda: [run.info.status for run in store.runs("point")] == ["FINISHED"])
    _, err = trainer.communicate("still full\n", timeout=60)

    assert (trainer.returncode, err.count("cannot write to the spool")) == (0, 1)
    assert_arrived_once(store)


def test_a_disk_that_is_freed_gets_what_it_refused(served_store, cli):
    real, served_store.uri = served_store.uri, f"http://127.0.0.1:{free_port()}"
    trainer = start_trainer(
        FULL_DISK.replace("recorder.close()", "recorder.state_dict(); import os; os._exit(0)"),
        served_store,
        stdin=subprocess.PIPE,
    )
    trainer.communicate("free\n", timeout=60)
    served_store.uri = real

    synced(cli, "--tracking-uri", real)
    assert_arrived_once(served_store, status="RUNNING")


def test_a_spool_folder_that_cannot_be_made_loses_nothing(store, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SL_TRACKER_SPOOL", str(tmp_path / "file" / "spool"))
    recorder = Recorder(experiment=store.experiment, tracking_uri=store.uri)
    train(recorder)
    recorder.close()

    assert caplog.text.count("cannot write to the spool") == 1
    assert_arrived_once(store)


def test_the_spool_of_a_node_with_no_network_is_sent_from_elsewhere_by_two_at_once(served_store, tmp_path):
    recorder = Recorder(experiment=served_store.experiment, tracking_uri=f"http://127.0.0.1:{free_port()}")
    train(recorder)
    recorder.close()
    carried = shutil.move(spool.default_folder(), tmp_path / "carried")

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(partial(sync, tracking_uri=served_store.uri), [carried, carried]))

    assert [result.problems for result in results] == [[], []]
    assert sorted(result.points for result in results) == [0, 2]
    assert_arrived_once(served_store)
    assert spool.files(carried) == []


def test_a_sender_that_dies_is_replaced(store):
    recorder = Recorder(experiment=store.experiment, tracking_uri=store.uri)
    train(recorder, last=20)
    eventually(lambda: store.runs("point"))
    os.kill(sender_link.shared_link().pid, signal.SIGKILL)
    train(recorder, first=21)
    recorder.close()

    eventually(lambda: not spool.files(spool.default_folder()))
    assert_arrived_once(store)


def test_records_of_a_deleted_run_wait_until_it_is_restored(store, cli, monkeypatch):
    monkeypatch.setattr("sl_tracker.tracking.spool.sync.PATIENCE_SECONDS", 0)
    monkeypatch.setattr("sl_tracker.tracking.spool.writer.CLOSE_SECONDS", 0)
    run_id = store.client.create_run(store.client.create_experiment(store.experiment)).info.run_id
    store.client.delete_run(run_id)
    recorder = Recorder(run_id=run_id, tracking_uri=store.uri)
    train(recorder)
    recorder.close()

    refused = cli("sync")
    assert refused.code == 1
    assert "deleted" in refused.err
    store.client.restore_run(run_id)
    synced(cli)
    assert_arrived_once(store, status="RUNNING")
