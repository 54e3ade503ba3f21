"""The planned run's expected curve, in Python, on the command line and in the report."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sl_tracker
from sl_tracker import InputError, Schedule

RUN = {"flops": 1e17, "tokens_per_step": 16_384, "warmup_steps": 128}


@pytest.fixture(scope="module")
def table(ladder_csv):
    return ladder_csv.with_name("ladder_curves.csv")


@pytest.fixture(scope="module")
def plan(table):
    fit, law = sl_tracker.fit(table, draws=200), sl_tracker.fit_curves(table)
    return lambda **keywords: sl_tracker.plan(fit, **RUN | {"curves": law} | keywords)


def test_the_curve_of_a_hidden_size_follows_the_run_that_was_trained(table):
    rows = pd.read_csv(table)
    real = rows[(rows["params"] == rows["params"].max()) & (rows["end_step"].fillna(12_288) == 12_288)]
    real = real[(real["step"] > 1200) & ((real["phase"] == "decay") | (real["step"] <= 9830))]
    known = rows[3 * rows["params"] < rows["params"].max()]
    fit, size = sl_tracker.fit(known, draws=200), real["params"].iloc[0]
    run = RUN | {"flops": fit.cost(size).item() * real["tokens"].max(), "params": size}

    curve = sl_tracker.plan(fit, curves=known, **run).curve

    loss, low, high = (
        np.interp(real["step"], curve["step"], curve[name]) for name in ("loss", "low", "high")
    )
    assert loss == pytest.approx(real["loss"].to_numpy(), rel=0.06)
    assert ((low < real["loss"]) & (real["loss"] < high)).all()


def test_the_studys_own_schedule_ends_on_the_plan(plan):
    planned = plan(level=0.8)
    end = planned.curve.iloc[-1]
    assert end[["loss", "low", "high"]].tolist() == pytest.approx([planned.loss, planned.low, planned.high])
    assert (end["step"], end["tokens"]) == (planned.launch.steps, planned.launch.budgets[-1])
    assert planned.curve["lr"].max() == planned.launch.lr == pytest.approx(0.0016, rel=0.2)
    assert "the study's own decay over the last 20% of the steps" in str(planned)


def test_another_decay_ends_where_the_table_of_decays_says(plan):
    decays = plan(schedule="wsd").decays.set_index("decay")
    assert decays.loc[0.2, "change"] == 0 < decays.loc[0.05, "change"]
    assert (decays["change_low"] <= decays["change"]).all() and decays.loc[0.5, "change_high"] > decays.loc[
        0.5, "change"
    ]
    assert plan(schedule="wsd", decay=0.5).curve["loss"].iloc[-1] == pytest.approx(decays.loc[0.5, "loss"])


@pytest.mark.parametrize("name", ["cosine", "linear"])
def test_a_list_of_rates_gives_the_curve_of_the_schedule_that_it_spells_out(plan, name):
    named = plan(schedule=name, decay_floor=0.1)
    steps, peak = named.launch.steps, named.launch.lr
    schedule = Schedule.standard(steps, peak=peak, warmup=128, decay=1, shape=name, floor=0.1)
    assert named.curve["lr"].iloc[-1] == pytest.approx(0.1 * peak, rel=0.01)
    for given in (schedule, schedule.at(np.arange(1, steps + 1))):
        assert plan(schedule=given).curve["loss"].tolist() == pytest.approx(
            named.curve["loss"].tolist(), rel=5e-4
        )


@pytest.mark.parametrize("warmup", [128, 1500])
def test_the_curve_begins_where_the_warm_up_ends(plan, warmup):
    planned = plan(tokens_per_step=65_536, warmup_steps=warmup)
    first, steps = planned.curve.iloc[0], planned.launch.steps
    assert 0.98 * warmup <= first["step"] <= warmup + steps / 200 + 1
    assert (planned.curve["high"] < 4 * planned.curve["low"]).all()
    assert f"at step {math.ceil(steps / 2):,}" in str(planned)


def test_a_constant_rate_ends_above_the_plan(plan):
    planned = plan(schedule=[0.0016] * 5000, tokens_per_step=None)
    assert planned.curve["tokens"].iloc[-1] == pytest.approx(planned.tokens, rel=0.001)
    assert planned.curve["loss"].iloc[-1] > 1.03 * planned.loss
    assert planned.decays["change_high"].max() < 0


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"schedule": "cosin"}, "one of wsd, cosine, linear"),
        ({"schedule": [0.1, -1]}, "0 or more"),
        ({"schedule": [0.0016] * 5000}, "cover 81.9M tokens, and the plan has"),
        ({"schedule": [0.0016] * 100_000}, "cover 1.64B tokens, and the plan has"),
        ({"schedule": [0.0016] * 19 + [0], "tokens_per_step": None}, "one rate for every step"),
        ({"schedule": [1.0] * 10_000, "tokens_per_step": None}, "cannot tell what so different a rate does"),
        ({"schedule": "cosine", "decay": 0.2}, "decay describes a WSD schedule"),
        ({"decay": 20}, "share between 0 and 1"),
        ({"decay_shape": "cubic"}, "there is no decay_shape"),
        ({"schedule": "wsd", "curves": None}, "needs the whole curves"),
        ({"schedule": "wsd", "unique_tokens": "100M"}, "nothing of repeated data"),
    ],
)
def test_a_curve_that_cannot_be_had_is_refused(plan, keywords, message):
    with pytest.raises(InputError, match=message):
        plan(**keywords)


def test_a_plan_does_without_a_curve_that_nobody_asked_for(plan):
    assert plan(curves=None).curve.empty
    assert "There is no expected curve" in str(plan(unique_tokens="100M"))


def test_the_commands_give_the_curve_as_a_table_and_in_the_report(table, cli, monkeypatch):
    monkeypatch.setattr("sl_tracker.report.png.write_png", lambda *_: None)
    assert (
        cli(
            "fit", "--csv", table, "--flops", 1e17, "--schedule", "linear", "--draws", 50, "--out", "out"
        ).code
        == 0
    )
    reported = pd.read_csv("out/tables/expected_curve.csv")
    assert "Its expected curve" in Path("out/report.html").read_text()
    assert len(pd.read_csv("out/tables/decays.csv")) == 7

    saved = "plan", "--fit", "out/fit.json", "--flops", 1e17, "--curves", table
    answer = cli(*saved, "--schedule", "linear", "--curve-out", "curve.csv", "--json").json
    pd.testing.assert_frame_equal(pd.read_csv("curve.csv"), reported)
    assert answer["curve"][-1]["loss"] == pytest.approx(reported["loss"].iloc[-1])

    np.savetxt("rates.txt", np.linspace(2e-3, 0, 3000))
    assert "your 3,000 rates" in cli(*saved, "--schedule", "rates.txt").out
    assert "holds only each step's rate" in cli(*saved, "--schedule", table).err
    assert "needs the whole curves" in cli(*saved[:-2], "--curve-out", "curve.csv").err
