"""What fitting recipes together gives: paired runs, a borrowed shape, and honest intervals."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sl_tracker
from benchmarks.recipes import Variants, compared, simulated_study
from sl_tracker import InputError, TooFewPoints

FOUR = [1, 3, 11, 13]


def compare(*studies, **choices):
    return sl_tracker.compare(pd.concat(studies), draws=100, **choices)


def widths(table, name="multiplier"):
    return np.log(table[f"{name}_high"] / table[f"{name}_low"]).to_numpy()


def test_muon_is_better_at_small_budgets_and_its_gain_fades(published_data):
    result = sl_tracker.compare(published_data / "optimizers.csv", studies=["adamw", "muon"], draws=200)
    table, (evidence,) = result.table, result.evidence.itertuples()
    assert result.verdicts == {"muon": "better"}
    assert (table["verdict"].iloc[0], table["verdict"].iloc[-1]) == ("better", "cannot tell")
    assert table["multiplier"].is_monotonic_decreasing
    assert (evidence.matched, evidence.wins) == (18, 18)
    assert evidence.trend_high < 1
    assert "ahead in 18 of 18. The gap fades with scale" in str(result)


@pytest.mark.parametrize("seed", range(2))
def test_equal_recipes_of_many_kinds_are_not_called_different(seed):
    random = np.random.default_rng(seed)
    calls = [
        verdict
        for recipes in Variants(simulated_study(random), random).equal().values()
        if (found := compared(recipes))
        for verdict in found.verdicts.values()
    ]
    assert len(calls) >= 12
    assert calls.count("cannot tell") >= len(calls) - 1


def test_the_nearer_the_runs_the_more_of_the_misfit_cancels(make_study):
    def study(name, seed, shift):
        runs = make_study(name, 0.001, seed)
        params, tokens = runs["params"] * np.exp(shift), runs["tokens"] * np.exp(-shift)
        exact = 1.8 + 480 / params**0.35 + 2100 / tokens**0.37
        misfit = 0.02 * np.sin(4 * np.log(params)) * np.cos(3 * np.log(tokens))
        noise = runs["loss"] / make_study(noise=0)["loss"]
        return runs.assign(params=params, tokens=tokens, loss=exact * noise * np.exp(misfit))

    matched, near, far = (
        widths(compare(study("a", 0, 0), study("b", 1, shift), flops=1e18).table, "loss_ratio")[0]
        for shift in (0, 0.1, 0.35)
    )
    assert matched < near < far
    assert matched < 0.005


def test_intervals_widen_beyond_the_data(make_study):
    table = compare(make_study("a"), make_study("b", seed=1), flops=[1e18, 1e20, 1e22, 1e24]).table
    assert (np.diff(widths(table)) > 0).all()
    assert widths(table)[-1] > 3 * widths(table)[0]


@settings(max_examples=6)
@given(st.floats(0.3, 5), st.integers(0, 100))
def test_four_runs_borrow_the_baselines_shape(make_study, efficiency, seed):
    new = make_study("a new one", 0.001, seed + 1, efficiency)
    result = compare(make_study("old", 0.001), new.iloc[FOUR], level=0.99)
    assert result.baseline == "old"
    assert "With 4 runs, a new one has no law of its own" in str(result)
    known = result.table[~result.table["bet"]]
    assert list(known["multiplier"]) == pytest.approx([efficiency] * len(known), rel=0.15)
    assert ((known["multiplier_low"] < efficiency) & (efficiency < known["multiplier_high"])).all()
    truth = make_study(noise=0, efficiency=efficiency).iloc[-1]
    (forecast,) = result.predict("a new one", truth["params"], truth["tokens"]).itertuples()
    assert forecast.low < truth["loss"] < forecast.high
    assert forecast.loss == pytest.approx(truth["loss"], rel=0.02)


def test_four_runs_of_one_size_or_of_the_baseline_will_do(make_study, fitted):
    new = make_study(seed=1, efficiency=3)[15:19]
    assert sl_tracker.compare({"old": fitted, "new": new}).verdicts == {"new": "better"}
    turned = sl_tracker.compare({"old": fitted, "new": new}, baseline="new")
    assert turned.verdicts == {"old": "worse"}
    assert turned.evidence["shape"].item() == "old"


def test_a_small_recipe_keeps_the_others_budgets_and_gets_its_own(make_study, cli):
    studies = [make_study("a"), make_study("b", seed=1), make_study("c", seed=2, efficiency=3)[:4]]
    pd.concat(studies).to_csv("runs.csv", index=False)
    answer = cli("compare", "--csv", "runs.csv", "--draws", 50, "--json").json
    assert answer["verdicts"] == {"b": "cannot tell", "c": "better"}
    covered = pd.DataFrame(answer["table"]).query("not bet").groupby("study")["flops"].max()
    assert covered["c"] < 3e16 < 1e19 < covered["b"]
    assert [row["matched"] for row in answer["evidence"]] == [35, 4]


@pytest.mark.parametrize("runs", [4, 7])
def test_ladders_at_one_ratio_are_compared_along_it(make_study, runs):
    result = compare(make_study("a")[2::5], make_study("b", seed=1, efficiency=1.5)[2::5][:runs])
    assert result.verdicts == {"b": "better"}
    assert ((result.table["multiplier_low"] < 1.5) & (result.table["multiplier_high"] > 1.5)).all()
    assert result.table["params_ratio"].isna().all()
    assert "compared along that path" in str(result)


def test_the_baseline_keeps_its_own_law(make_study, fitted):
    result = sl_tracker.compare({"a": fitted, "b": make_study(seed=1, efficiency=2)}, flops=[1e18, 1e22])
    ridge = fitted.ridge([1e18, 1e22])
    assert list(result.table["baseline_loss"]) == pytest.approx(list(ridge["loss"]), rel=1e-4)
    assert list(result.table["baseline_params"]) == pytest.approx(list(ridge["params"]), rel=0.02)


def test_the_order_of_the_rows_and_a_third_recipe_change_nothing(make_study):
    two = pd.concat([make_study("a"), make_study("b", seed=1, efficiency=1.5)])
    three = pd.concat([two, make_study("c", seed=2)]).sample(frac=1, random_state=0)
    alone, among = (compare(points, flops=1e18).table for points in (two, three))
    pd.testing.assert_frame_equal(alone, among[:1])


def test_one_wild_run_is_no_verdict(make_study):
    lucky = make_study("b", 0.001, seed=1)
    lucky.loc[34, "loss"] *= 0.95
    assert compare(make_study("a", 0.001), lucky).verdicts == {"b": "cannot tell"}


def test_many_seeds_are_thinned_and_stay_matched(make_study):
    seeds = [
        make_study(name, seed=seed, efficiency=gain)
        for name, gain, first in (("a", 1, 0), ("b", 1.3, 20))
        for seed in range(first, first + 20)
    ]
    (row,) = compare(*seeds, flops=1e18).table.itertuples()
    assert 1.2 < row.multiplier_low < 1.3 < row.multiplier_high < 1.4


def test_recipes_with_a_further_input_are_each_compared_at_their_best(make_study):
    def sweep(name, best, efficiency):
        for seed, decay in enumerate((0.01, 0.03, 0.1, 0.3)):
            runs = make_study(name, 0.001, seed + int(100 * best), efficiency)[::2]
            penalty = np.exp(0.005 * np.log(decay / best) ** 2)
            yield runs.assign(weight_decay=decay, loss=runs["loss"] * penalty, run=runs["run"] + f" {decay}")

    result = compare(*sweep("a", 0.03, 1), *sweep("b", 0.1, 1.5), inputs="weight_decay", flops=1e18)
    assert result.table["multiplier"].item() == pytest.approx(1.5, rel=0.05)
    assert "b is compared at the inputs that its forecasts take by default: weight_decay=0.1" in str(result)


def test_what_cannot_borrow_or_be_forecast_is_explained(make_study):
    with pytest.raises(TooFewPoints, match="neither 'b' nor the baseline 'a'"):
        compare(make_study("a")[:4], make_study("b")[:4])
    with pytest.raises(InputError, match="study must be one of 'b', not 'c'"):
        compare(make_study("a"), make_study("b")[:4]).predict("c", 1e9, 1e10)


@pytest.mark.parametrize("rows", [FOUR, slice(None)])
def test_a_recipe_whose_largest_run_turns_unstable_is_not_called_better_there(make_study, rows):
    old, new = make_study("old", 0.002, 0), make_study("new", 0.002, 1).iloc[rows]
    compute = 6 * new["params"] * new["tokens"]
    new = new.assign(loss=new["loss"] * np.where(compute == compute.max(), 1.12, 0.98))
    result = compare(old, new, baseline="old", flops=compute.max())
    assert result.table["verdict"][0] != "better"
    assert result.evidence["largest_ratio"][0] == pytest.approx(1.12, abs=0.01)
    assert "But in the largest its loss is 1" in str(result)


def test_a_recipes_forecast_of_an_accuracy_is_a_score_too(make_study):
    studies = (make_study(name, 0.002, seed) for seed, name in enumerate("ab"))
    scored = (each.assign(accuracy=1 - each["loss"] / 10).drop(columns="loss") for each in studies)
    run = compare(*scored, metric="accuracy", ceiling=1).predict("b", 1e9, 2e10).iloc[0]
    assert run[["score", "score_low", "score_high"]].tolist() == (1 - run[["loss", "high", "low"]]).tolist()
