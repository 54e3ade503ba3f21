"""An analysis as version 0.1.0 stored it must go on opening. Never edit the samples in analysis-1."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from mlflow.entities import Metric, Param

import sl_tracker
from tests.publishing.ladders import SIZES, Trunk, current

SAMPLE = Path(__file__).with_name("analysis-1")
STORED = json.loads((SAMPLE / "run.json").read_text())


def publish_sample(store):
    client, tags = store.client, STORED["tags"] | {"sl.follows": "0"}
    run = client.create_run(client.get_experiment_by_name("ladder").experiment_id, tags=tags).info
    metrics = [Metric(key, value, 1, 2) for key, value in STORED["metrics"].items()]
    client.log_batch(run.run_id, metrics, [Param(*pair) for pair in STORED["params"].items()])
    client.log_artifacts(run.run_id, str(SAMPLE))
    # The sample was fitted to the four smallest trunks of this ladder, whose runs have other ids here.
    fit = json.loads((SAMPLE / "fit.json").read_text())
    ids = {
        (p.data.metrics["sl/point/params"], p.data.metrics["sl/point/tokens"]): p.info.run_id
        for p in store.runs("point")
    }
    fit["points"]["run_id"] = [
        ids[size] for size in zip(fit["points"]["params"], fit["points"]["tokens"], strict=True)
    ]
    Path(run.artifact_uri.removeprefix("file://"), "fit.json").write_text(json.dumps(fit))
    client.set_terminated(run.run_id)
    client.create_registered_model("ladder-law", {"sl.kind": "analysis", "sl.schema": "1"})
    on_version = {name: tags[name] for name in ("sl.follows", "sl.checks")}
    client.create_model_version("ladder-law", run.artifact_uri, run.run_id, on_version)
    return run.run_id


def test_its_series_its_ledger_and_its_chart_carry_on(ladder, quick):
    stored_id = publish_sample(ladder)
    Trunk(ladder, 2 * SIZES[-1]).branch().end()
    outcome = sl_tracker.analyze("ladder", tracking_uri=ladder.uri, draws=20).only
    assert (outcome.model_uri, current(ladder)) == ("models:/ladder-law/2", outcome.run_id)
    assert ladder.client.get_run(outcome.run_id).data.params["sl.number"] == "3"
    kept = json.loads((SAMPLE / "ledger.json").read_text())["entries"]
    ledger = outcome.analysis.ledger.to_dict("records")
    assert (len(kept), ledger[:4]) == (4, kept)
    assert [entry["analysis_id"] for entry in ledger[4:]] == [stored_id] * 4
    chart = ladder.client.get_metric_history(outcome.run_id, "sl/fit/holdout_error")
    assert {entry.step: entry.value for entry in chart} == {
        2: STORED["metrics"]["sl/fit/hidden_size_error"],
        3: outcome.analysis.fit.holdout_error,
    }


def test_its_model_answers_with_this_release_installed(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    loader = runpy.run_path(shutil.copy(SAMPLE / "loader.txt", tmp_path / "loader.py"))
    model = loader["_load_pyfunc"](str(SAMPLE))
    best = {
        name: STORED["metrics"][f"sl/fit/optimum/{name}"] for name in ("params", "tokens", "loss", "high")
    }
    assert model.predict([best]).iloc[0][list(best)].to_dict() == pytest.approx(best)
    assert model.fit.holdout_error == STORED["metrics"]["sl/fit/hidden_size_error"]
