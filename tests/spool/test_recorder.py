import json
import math
import subprocess
import sys

import mlflow
import pytest

from sl_tracker.errors import InputError
from sl_tracker.tracking.spool import files as spool
from sl_tracker.tracking.spool.recorder import Recorder
from tests.spool.helpers import point, recorder_for


def test_a_trunk_and_its_point_arrive_and_leave_the_spool_empty(store):
    recorder = recorder_for(store, name="small", study="c4")
    recorder.describe({"total_params": 1_000_000, "flops_formula": "6N", "seed": None})
    for step in range(1, 4):
        recorder.log(step, {"loss": 4.0 - step, "tokens": 10 * step})
    recorder.point(point(metrics={"pass@8": 0.25}))
    recorder.close()

    [trunk], [child] = store.runs("trunk"), store.runs("point")
    assert (trunk.info.run_name, trunk.info.status) == ("small", "FINISHED")
    assert trunk.data.params == {"sl.study": "c4", "sl.total_params": "1000000", "sl.flops_formula": "6N"}
    assert store.history(trunk, "loss") == [(1, 3.0), (2, 2.0), (3, 1.0)]
    assert (child.info.run_name, child.info.status) == ("small @ 1k", "FINISHED")
    assert child.data.tags["mlflow.parentRunId"] == trunk.info.run_id
    assert child.data.metrics == {
        "sl/point/params": 1e6,
        "sl/point/tokens": 1000,
        "sl/point/flops": 6e9,
        "sl/point/loss": 2.5,
        "sl/point/pass_x40_8": 0.25,
    }
    assert list(spool.default_folder().iterdir()) == []


@pytest.mark.parametrize("order", [(math.nan, 2.5), (2.5, math.inf), (2.5, 2.5)])
def test_a_budget_is_one_run_and_the_good_result_stands(store, order):
    recorder = recorder_for(store)
    for loss in order:
        recorder.point(point(loss=loss))
    recorder.close()

    [child] = store.runs("point")
    assert child.info.status == "FINISHED"
    assert not child.data.tags.get("sl.problem")
    assert [m.value for m in store.client.get_metric_history(child.info.run_id, "sl/point/loss")] == [2.5]


def test_a_resumed_recorder_goes_on_in_the_same_run(store):
    first = recorder_for(store, study="c4")
    first.describe({"ranks": 2})
    first.point(point(1000))
    state = json.loads(json.dumps(first.state_dict()))
    first.close(failed=True)
    assert store.runs("trunk")[0].info.status == "FAILED"

    second = recorder_for(store, resume=state)
    second.describe({"ranks": 4})
    second.point(point(1000))
    second.point(point(2000))
    second.close()

    [trunk] = store.runs("trunk")
    assert trunk.info.status == "FINISHED"
    assert (trunk.data.params["sl.ranks"], trunk.data.tags["sl.changed.ranks"]) == ("2", "4")
    assert [run.data.params["sl.study"] for run in store.runs("point")] == ["c4", "c4"]


def test_a_side_job_adds_its_point_without_ending_the_trunk(store):
    trunk = recorder_for(store)
    side = recorder_for(store, resume=trunk.state_dict() | {"ends_run": 0})
    side.point(point())
    side.close()

    assert [run.info.status for run in store.runs("trunk")] == ["RUNNING"]
    assert len(store.runs("point")) == 1
    trunk.close()


def test_the_active_run_is_joined_by_one_trunk_and_left_running(store, active_run):
    for loss in (3.0, 2.0):
        recorder = Recorder()
        recorder.log(1, {"loss": loss})
        recorder.point(point(loss=loss))
        recorder.close()

    trunks = {run.data.metrics["sl/trunk/loss"]: run.info for run in store.runs("trunk", "mine")}
    assert (trunks[3.0].run_id, trunks[3.0].status) == (active_run.info.run_id, "RUNNING")
    assert trunks[2.0].status == "FINISHED"
    points = store.points("mine")
    assert sorted(points["loss"]) == [2.0, 3.0]
    assert points["run"].nunique() == 2


def test_points_go_to_the_named_experiment_and_obey_a_trunk_in_another(store, active_run):
    recorder = recorder_for(store)
    recorder.point(point())
    recorder.close()
    mlflow.set_tag("sl.left_out", "wrong data order")

    assert store.points()["left_out"].tolist() == ["tagged sl.left_out: wrong data order"]


def test_an_active_run_in_another_store_is_not_joined(store, active_run, new_database, tmp_path):
    (tmp_path / "other").mkdir()
    recorder = Recorder(experiment="ladder", tracking_uri=new_database(tmp_path / "other"))
    recorder.close()

    assert recorder.state_dict()["run_id"] == ""


def test_what_is_not_a_number_is_named_once_and_the_rest_arrives(store, caplog):
    recorder = recorder_for(store)
    recorder.describe({"data": "caf\udce9\0"})
    for step in (1, 2):
        recorder.log(step, {"note": "text", "loss": math.inf, "a//b/../": 1, "x" * 400: 2, "": 3})
    recorder.close()

    [trunk] = store.runs("trunk")
    assert len(trunk.data.metrics) == 4
    assert trunk.data.params == {"sl.data": "caf??"}
    assert math.isnan(trunk.data.metrics["sl/trunk/loss"])
    assert caplog.text.count("'note' is not a number") == 1


def test_a_point_recorded_after_close_arrives(store):
    recorder = recorder_for(store)
    recorder.close()
    recorder.point(point())
    recorder.close()

    assert [run.info.status for run in store.runs()] == ["FINISHED", "FINISHED"]


@pytest.mark.parametrize(
    "options", [{"experiment": 3}, {"name": "x" * 300}, {"resume": {"step": 1}}, {"study": ["a"]}]
)
def test_bad_arguments_are_refused_at_construction(store, options):
    with pytest.raises(InputError):
        recorder_for(store, **options)


CRASH = """
import sys
from sl_tracker.tracking.spool.recorder import Point, Recorder

recorder = Recorder(experiment="ladder")
recorder.point(Point(1000, 10, 1e6, 1000, 6e9, 2.5))
print([name for name in ("mlflow", "pandas", "numpy") if name in sys.modules])
raise RuntimeError("out of memory")
"""


def test_a_crash_without_close_delivers_to_a_new_default_store_and_marks_the_run(store, tmp_path):
    done = subprocess.run([sys.executable, "-c", CRASH], capture_output=True, text=True)
    store.uri = f"sqlite:///{tmp_path}/mlflow.db"

    assert done.stdout == "[]\n"
    assert "sl-tracker" not in done.stderr
    assert store.runs("trunk")[0].info.status == "FAILED"
    assert store.points()["left_out"].tolist() == [""]
