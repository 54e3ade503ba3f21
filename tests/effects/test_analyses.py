"""Further inputs in MLflow's analyses, the served model and the report."""

import runpy
import sys
from pathlib import Path

import mlflow
import pandas as pd
import pytest

import sl_tracker
from tests.effects.planted import DOMAINS, Decay, Experts, Mixing


def log_runs(store, runs):
    """Log runs as training code that never used the callback would: settings as params."""
    client = store.client
    found = client.get_experiment_by_name(store.experiment)
    experiment = found.experiment_id if found else client.create_experiment(store.experiment)
    for row in runs.to_dict("records"):
        run = client.create_run(experiment).info.run_id
        params = [mlflow.entities.Param(name, str(row[name])) for name in row if name != "loss"]
        client.log_batch(run, [mlflow.entities.Metric("loss", row["loss"], 0, 0)], params)
        client.set_terminated(run)


def test_refit_scores_new_inputs_and_the_model_takes_them(store, cli, monkeypatch):
    runs = (
        Decay(0)
        .runs.query("weight_decay < 1 and 3e7 < params")
        .rename(columns={"weight_decay": "optim.wd"})[::2]
    )
    is_new = runs["params"] == runs["params"].max()
    command = (
        "refit",
        "--experiment",
        store.experiment,
        "--tracking-uri",
        store.uri,
        "--draws",
        100,
        "--json",
    )
    command += ("--input", "weight_decay", "--column", "weight_decay=optim.wd")
    log_runs(store, runs[~is_new])
    assert cli(*command).code in (0, 3)
    log_runs(store, runs[is_new])
    options = {"inputs": ["weight_decay"], "columns": {"weight_decay": "optim.wd"}, "draws": 100}
    result = sl_tracker.analyze(store.experiment, tracking_uri=store.uri, **options)
    ledger = next(iter(result)).analysis.ledger
    assert len(ledger) == is_new.sum()
    assert ledger["error"].abs().max() < 0.02
    assert cli(*command).json["studies"][0]["status"] == "unchanged"

    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    model = mlflow.pyfunc.load_model(f"runs:/{result.run_id}/model")
    asked = pd.DataFrame({"params": [2e9, 2e9], "tokens": [4e10, 4e10], "weight_decay": [0.02, 0.5]})
    expected = result.fit.predict(2e9, 4e10, at=asked)
    assert model.predict(asked)["loss"].tolist() == pytest.approx(expected["loss"].tolist())
    assert model.predict(asked[["params", "tokens"]])["loss"][0] < expected["loss"].min()


@pytest.mark.parametrize(
    ("runs", "flags", "present", "absent"),
    [
        (
            Experts(0).runs,
            ["--input", "experts", "--max-total-params", "20B"],
            ["Dense equal", 'id="isoflop"'],
            ["helps and harms", "What to try next", 'id="lab"'],
        ),
        (
            Mixing(0, sizes=[1e8], ratios=[20]).runs,
            ["--mixture", *DOMAINS, "--losses", "loss_*"],
            ["helps and harms", "What to try next"],
            ['id="surface"', 'id="scores"'],
        ),
    ],
)
def test_the_report_has_only_the_sections_that_have_data(runs, flags, present, absent, cli, tmp_path):
    runs.to_csv("runs.csv", index=False)
    assert cli("fit", "--csv", "runs.csv", *flags, "--draws", 50, "--out", "analysis").code == 0
    page = (tmp_path / "analysis/report.html").read_text()
    assert all(text in page for text in ['id="inputs"', *present])
    assert not any(text in page for text in absent)
    assert (tmp_path / "analysis/figures/input_1.png").exists()


def test_the_example_trains_on_two_texts_and_finds_their_mixture(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    monkeypatch.setattr(sys, "argv", ["two_texts.py", "--steps", "200"])
    plan, point = runpy.run_path(str(Path(__file__).parents[2] / "examples/two_texts.py"))["main"]()
    points = store.points("two-texts")
    assert sorted(set(points["weight_code"])) == [0, 0.05, 0.2, 0.4, 0.6, 0.8, 1]
    assert store.runs("trunk", "two-texts")[2].data.params["sl.input.weight_code"] == "0.2"
    # Prose counts double, so the best mixture has some code, but less than half.
    assert 0.1 < plan.inputs["weight_code"] < 0.5
    assert plan.low < point.loss < plan.high


@pytest.mark.parametrize(
    "inputs",
    [[0.1], {"weight_decay": "0.1"}, {"weight_decay": float("nan")}, {"tokens": 5}, {"lr": 0.1}, {"a/b": 1}],
)
def test_the_callback_refuses_inputs_that_it_cannot_record(inputs):
    from sl_tracker.callbacks.settings import Settings

    with pytest.raises(sl_tracker.InputError, match="input"):
        Settings(inputs=inputs)
