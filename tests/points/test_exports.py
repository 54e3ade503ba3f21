"""Tables exported from trackers."""

import mlflow
import pandas as pd

from sl_tracker import read_points
from sl_tracker.points.table import usable
from sl_tracker.tracking.importer import import_points

CORE = ["params", "tokens", "loss"]


def test_weights_and_biases(read_text):
    points = read_text(
        '"Name","State","Notes","Sweep","n_params","_step","train/tokens","train/loss","val/loss"\n'
        '"calm-sky-1","finished","-","","124000000","99","2500000000","3.1","3.2"\n'
        '"warm-sun-2","crashed","-","","350000000","12","0","9.7","0"\n'
        '"cold-sea-3","running","-","","760000000","50","1200000000","3.3","3.4"\n'
        '"dry-hill-4","finished","-","","","","","",""\n'
    )
    assert usable(points)[["run", *CORE]].to_numpy().tolist() == [["calm-sky-1", 124e6, 2.5e9, 3.2]]
    assert [reason.split()[-1] for reason in points["left_out"][1:]] == ["crashed", "running", "loss"]


def test_nested_json(read_text):
    line = '{"name": "a", "state": "finished", "config": {"N": "1M"}, "summary": {"tokens": 1e9, "loss": 3}}'
    assert usable(read_text(line, "runs.jsonl"))[CORE].to_numpy().tolist() == [[1e6, 1e9, 3]]


def test_the_mlflow_ui_where_runs_share_a_name(read_text):
    points = read_text(
        "Start Time,Duration,Run ID,Name,Source Type,Source Name,User,Status,num_params,tokens,val_loss\n"
        "2026-03-01 10:00:00,2.1h,1e5,train,LOCAL,train.py,ann,FINISHED,1M,1e9,3.2\n"
        "2026-03-01 11:00:00,2.4h,007,train,LOCAL,train.py,ann,FINISHED,2M,1e9,3.1\n"
        "2026-03-01 12:00:00,1min,abc,train,LOCAL,train.py,ann,FAILED,4M,1e9,3.0\n"
    )
    assert usable(points)["run"].tolist() == ["1e5", "007"]


def test_search_runs_of_our_own_experiment(store, ladder, monkeypatch):
    table = ladder[::9].assign(study=list("aabbb"), left_out=["", "", "", "", "bad batch"])
    import_points(table, store.experiment, tracking_uri=store.uri)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    mlflow.search_runs(experiment_names=[store.experiment]).to_csv("runs.csv")
    names = ["study", "run", *CORE, "flops", "left_out"]
    found = read_points("runs.csv")[names].sort_values("params", ignore_index=True)
    pd.testing.assert_frame_equal(found, read_points(table)[names].sort_values("params", ignore_index=True))
