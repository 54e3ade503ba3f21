"""Every answer reads one ranked list of findings, names what it was given, and obeys it."""

import numpy as np
import pandas as pd
import pytest

import sl_tracker
from sl_tracker import progress
from sl_tracker.analysis.analysis import Analysis
from sl_tracker.planning.request import PlanRequest

FAILURE = "This fit failed its checks"


def test_a_failed_fit_leads_every_answer_and_plan_exits_with_3(make_study, cli):
    points = make_study()
    points[points["tokens"] == 20 * points["params"]].to_csv("line.csv", index=False)
    fit = sl_tracker.fit("line.csv", draws=20)
    fit.save("fit.json")
    for source in (("--csv", "line.csv", "--draws", 20), ("--fit", "fit.json")):
        answer = cli("plan", "--flops", "1e21", *source)
        assert (answer.code, answer.out[: len(FAILURE)]) == (3, FAILURE)
    answer = cli("plan", "--flops", "1e21", "--fit", "fit.json", "--json")
    assert (answer.code, answer.json["failed_checks"]) == (3, True)
    assert answer.json["findings"][0]["name"] == "unidentified"
    texts = [fit, sl_tracker.plan(fit, flops=1e21), cli("fit", "--csv", "line.csv", "--draws", 20).out]
    texts += [cli("predict", "--fit", "fit.json", "--params", "1B", "--tokens", "1T").out]
    texts += [cli("suggest", "--fit", "fit.json").out]
    assert all(str(text).startswith(FAILURE) for text in texts)
    assert Analysis(fit).verdict.badges[0].level == "serious"


@pytest.mark.parametrize("name", ["ladder", "chinchilla", "gemstones"])
def test_good_studies_pass(published_data, name):
    assert sl_tracker.fit(published_data / f"{name}.csv", draws=100).findings.badge.level == "sound"


def test_a_failed_backtest_is_on_the_first_screen(published_data):
    # As published, the largest size is missed by just under the 5% that a backtest allows.
    points = pd.read_csv(published_data / "datablations.csv")
    points.loc[points["params"] == points["params"].max(), "loss"] *= 1.01
    verdict = Analysis(sl_tracker.fit(points, draws=50)).verdict
    assert verdict.badges[0].text == "A backtest failed"
    assert str(verdict).startswith("A backtest failed.\nNote: Fitted without the largest size")
    assert "4 of 5 backtests held" in str(verdict)


def test_each_backtest_counts_once(published_data):
    tests = sl_tracker.fit(published_data / "olmo_ladder.csv", draws=20).backtests
    assert list(tests["test"]) == ["largest size hidden", "longest runs hidden", "compute 100× beyond"]


def test_a_bet_blames_only_what_is_out_of_reach(cli, ladder_csv):
    text = cli("predict", "--csv", ladder_csv, "--params", "50M", "--tokens", "1B", "--draws", 20).out
    assert "the largest D" in text
    assert "the largest N" not in text


def test_constraints_are_named_and_obeyed_by_every_table(fitted):
    limits = {"max_params": 1e9, "unique_tokens": 2e10, "max_epochs": 8, "quality": 0.5}
    analysis = Analysis(fitted, budget=1e21, request=PlanRequest(**limits))
    assert all(words in analysis.verdict.given for words in ("1B parameters", "20B", "8 epochs", "0.5"))
    assert "1B to 1B" not in str(analysis)
    plans = analysis.plans
    for table in (analysis.by_budget, analysis.extrapolations, plans.serving, plans.other_sizes.candidates):
        assert table["params"].max() <= 1.0001e9
        assert table["tokens"].max() <= 1.6001e11
    assert plans.next_runs.runs["tokens"].max() <= 2e10
    assert plans.next_runs.runs["params"].max() <= 1e9
    row = analysis.by_budget.set_index("budget").loc[1e20]
    assert row["loss"] == pytest.approx(sl_tracker.plan(fitted, flops=1e20, **limits).loss)


@pytest.mark.parametrize(
    "flags",
    [
        ("--gpus", 8, "--hours", 24, "--max-params", "500M"),
        ("--loss", 2.4),
        ("--flops", "1e21", "--dollars", 50),
    ],
)
def test_fit_takes_the_planners_flags(make_study, cli, flags):
    make_study().to_csv("study.csv", index=False)
    fit, plan = (
        cli(name, "--csv", "study.csv", "--draws", 20, *flags, "--json").json for name in ("fit", "plan")
    )
    assert fit["plan"] == plan
    assert fit["conditions"] == plan["conditions"] != []


@pytest.mark.parametrize("unique", ["2B", "10T"])
def test_predict_gives_the_plans_loss_for_a_limited_corpus(make_study, cli, unique):
    fit = sl_tracker.fit(make_study(), law="chinchilla", draws=20)
    fit.save("fit.json")
    plan = sl_tracker.plan(fit, flops=1e21, unique_tokens=unique, quality=0.8)
    run = ("--params", plan.params, "--tokens", plan.tokens, "--unique-tokens", unique, "--quality", 0.8)
    row = fit.predict(plan.params, plan.tokens, unique_tokens=unique, quality=0.8).iloc[0]
    for answer in (row, cli("predict", "--fit", "fit.json", *run, "--json").json):
        for name in ("loss", "low", "high", "epochs", "bet"):
            assert answer[name] == pytest.approx(getattr(plan, name))


def test_a_law_in_flops_gives_no_sizes(make_study):
    tables = Analysis(sl_tracker.fit(make_study(), law="flops", draws=20)).tables
    for name in ("forecast_by_budget", "extrapolations"):
        assert not {"params", "tokens", "reach_params"} & set(tables[name])


def test_tables_hold_the_metric_itself(make_study):
    points = make_study().assign(accuracy=lambda rows: 1 - rows["loss"] / 8).drop(columns="loss")
    tables = Analysis(sl_tracker.fit(points, metric="accuracy", ceiling=1, draws=20)).tables
    np.testing.assert_allclose(tables["points"]["accuracy"], points["accuracy"])
    np.testing.assert_allclose(tables["points"]["fitted"], points["accuracy"], atol=0.02)
    assert tables["optimum_by_budget"]["accuracy"].is_monotonic_increasing


def test_every_answer_names_its_columns(make_study, cli):
    for study in ("a", "b"):
        points = make_study(study).rename(columns={"loss": "val_loss"})
        points.to_csv("two.csv", index=False, mode="a", header=study == "a")
    one = ("--study", "a")
    run = ("--params", "1B", "--tokens", "1T")
    commands = [("fit", *one), ("predict", *one, *run), ("plan", *one, "--flops", 1e21), ("suggest", *one)]
    for command in (*commands, ("compare",)):
        words = (*command, "--csv", "two.csv", "--draws", 20)
        assert "loss from 'val_loss'" in cli(*words).out
        assert cli(*words, "--json").json["columns"]["loss"] == "val_loss"


def test_a_flag_given_two_values_is_refused(cli, ladder_csv):
    answer = cli("fit", "--csv", ladder_csv, "--metric", "a", "--metric", "b")
    assert answer.code == 2
    assert "--metric takes one value, but was given 'a' and 'b'" in answer.err


def test_a_later_number_overrides_an_earlier_one(cli):
    run = ("predict", "--published", "hoffmann", "--params", "7B", "--tokens", "10B", "--tokens", "1B")
    assert cli(*run, "--json").json["tokens"] == 1e9


def test_progress_is_plain_lines_outside_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    assert list(progress.progress("abc", "Reading")) == ["a", "b", "c"]
    assert capsys.readouterr().err == "Reading: 1 of 3\n"
