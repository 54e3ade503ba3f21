import numpy as np
import pandas as pd
import pytest

import sl_tracker
from benchmarks.studies import all_studies
from benchmarks.suggest import Replay
from sl_tracker import Fit, InputError, suggest

LAW = Fit.published("besiroglu")


def as_points(runs):
    points = runs.drop(columns=["tokens", "flops"]).explode("budgets").rename(columns={"budgets": "tokens"})
    points = points[["action", "run", "params", "tokens"]].astype({"tokens": float}).reset_index(drop=True)
    return points.assign(loss=LAW.predict(points["params"], points["tokens"])["loss"])


@pytest.mark.parametrize("flops", [1e13, 3e17, 1e21])
def test_a_ladder_fills_its_budget_and_counts_what_branches_save(cli, flops):
    ladder = cli("suggest", "--flops", flops, "--json").json
    runs = ladder["runs"]
    trained = sum(6 * run["params"] * (0.8 * run["tokens"] + 0.2 * sum(run["budgets"])) for run in runs)
    from_scratch = sum(6 * run["params"] * sum(run["budgets"]) for run in runs)
    assert 0.95 * flops < trained <= flops
    assert (ladder["flops"], ladder["saved_flops"]) == pytest.approx((trained, from_scratch - trained))
    assert [run["action"] for run in runs] == ["start"] * 6 + ["hold out"]
    assert min(len(run["budgets"]) for run in runs[:-1]) >= 4


def test_a_designed_ladder_forecasts_its_held_out_run():
    points = as_points(suggest(flops=1e20).runs)
    points["loss"] *= np.exp(0.003 * np.random.default_rng(0).normal(size=len(points)))
    held_out = points[points["action"] == "hold out"]
    fit = sl_tracker.fit(points.drop(held_out.index), draws=50)
    forecast = fit.predict(held_out["params"], held_out["tokens"])["loss"].item()
    assert forecast == pytest.approx(held_out["loss"].item(), rel=0.015)
    assert not [found for found in fit.diagnostics if found.serious]


def test_a_ladder_follows_the_targets_ratio_or_the_sizes_given():
    aimed = suggest(flops=1e20, target_params="8B", target_tokens="1.6T").runs.iloc[-1]
    assert aimed["tokens"] / aimed["params"] == pytest.approx(200, rel=0.01)
    given = suggest(flops=1e20, sizes=["20M", "50M", "124M", "350M", "760M"])
    assert list(given.runs["params"]) == [20e6, 50e6, 124e6, 350e6, 760e6]
    assert 0.98e20 < given.flops <= 1e20


@pytest.mark.parametrize(("flops", "most"), [(1e18, 5), (1e20, 1), (1e21, 3)])
def test_next_runs_keep_to_the_budget_and_shrink_the_uncertainty(fitted, flops, most):
    runs = suggest(fitted, flops=flops, target_flops=1e23, runs=most).runs
    assert 1 <= len(runs) <= most
    assert runs["flops"].sum() <= flops
    assert (np.diff([1, *runs["uncertainty"]]) < 0).all()


def test_extending_a_trunk_is_charged_only_for_the_new_steps(fitted, tmp_path):
    checkpoints = dict.fromkeys(fitted.points["run"], tmp_path)
    runs = suggest(fitted, flops=1e21, target_params="640M", target_tokens="2T", checkpoints=checkpoints).runs
    run = runs[runs["action"] == "extend"].iloc[0]
    reached = fitted.points.loc[fitted.points["run"] == run["run"], "tokens"].max()
    assert min(run["budgets"]) > reached
    tokens = 0.8 * (run["tokens"] - reached) + 0.2 * sum(run["budgets"])
    assert run["flops"] == pytest.approx(6 * run["params"] * tokens)


def test_runs_without_branches_are_never_extended(make_study, tmp_path):
    fit = sl_tracker.fit(make_study().drop(columns="run"), draws=20)
    checkpoints = dict.fromkeys(fit.points["run"], tmp_path)
    runs = suggest(fit, flops=1e21, target_params="640M", target_tokens="2T", checkpoints=checkpoints).runs
    assert set(runs["action"]) == {"start"}


def test_a_trunk_is_extended_only_if_its_checkpoint_exists(fitted, tmp_path):
    asked, path = {"flops": 1e21, "target_params": "640M", "target_tokens": "2T"}, tmp_path / "last.pt"
    assert set(suggest(fitted, **asked).runs["action"]) == {"start"}
    every = suggest(fitted, **asked, checkpoints=dict.fromkeys(fitted.points["run"], tmp_path)).runs
    run = every.loc[every["action"] == "extend", "run"].iloc[0]
    missing = suggest(fitted, **asked, checkpoints={run: path})
    assert set(missing.runs["action"]) == {"start"}
    assert f"No checkpoint is at the path given for {run}" in str(missing)
    path.touch()
    runs = suggest(fitted, **asked, checkpoints={run: path}).runs
    assert runs.loc[runs["action"] == "extend", ["run", "checkpoint"]].to_numpy().tolist() == [
        [run, str(path)]
    ]
    with pytest.raises(InputError, match="no run of that name"):
        suggest(fitted, checkpoints={"typo": path})


@pytest.mark.parametrize("target", [5e6, 1e8, 7e8, 1.5e9, 3e9])
@pytest.mark.parametrize("family", [{}, {"vocabulary": 256, "context": 512}])
def test_no_suggested_run_is_larger_than_the_target(fitted, target, family):
    for fit in (fitted, None):
        runs = suggest(fit, flops=1e23, target_params=target, target_tokens=30 * target, **family).runs
        assert runs["params"].max() <= target
        assert (runs["params"] * runs["tokens"]).max() <= 30 * target**2


def test_runs_in_progress_count_as_pending(make_study):
    study, asked = make_study().assign(status="finished"), {"flops": 1e21, "target_flops": 1e23}
    first = suggest(sl_tracker.fit(study, draws=20), **asked).runs
    running = as_points(first).drop(columns="action").assign(study="", loss=np.nan, status="running")
    second = suggest(sl_tracker.fit(pd.concat([study, running]), draws=20), **asked)
    assert as_points(second.runs).merge(running, on=["params", "tokens"]).empty
    assert f"{len(running)} points still being trained" in str(second)
    assert second.runs["uncertainty"].min() > first["uncertainty"].min()


def test_the_runs_follow_the_target(fitted):
    def dearest(params, tokens):
        runs = suggest(fitted, flops=1e21, target_params=params, target_tokens=tokens).runs
        run = runs.loc[runs["flops"].idxmax()]
        return run["tokens"] / run["params"]

    assert dearest("300M", "3T") > 4 * dearest("30B", "150B")


def test_doing_the_runs_narrows_the_real_interval(fitted):
    done = as_points(suggest(fitted, flops=3e21, target_flops=1e23).runs).assign(study="")
    done["loss"] = 1.8 + 480 / done["params"] ** 0.35 + 2100 / done["tokens"] ** 0.37
    after = sl_tracker.fit(
        pd.concat([fitted.points[["study", "run", "params", "tokens", "loss"]], done]), draws=100
    )
    before, after = fitted.optimum(1e23), after.optimum(1e23)
    assert after.high - after.low < 0.8 * (before.high - before.low)


def test_over_the_published_studies_suggest_needs_less_compute_than_cheapest_first(published_data):
    shares = []
    for *_, rows in all_studies(published_data):
        study = Replay(rows)
        paths = study.goals and (study.rounds(study.suggested), study.in_order(np.arange(len(study.pool))))
        shares += [study.needed(paths[0], goal) / study.needed(paths[1], goal) for goal in study.goals]
    assert len(shares) >= 20
    assert np.exp(np.log(shares).mean()) < 0.9


def test_no_run_is_suggested_that_would_repeat_the_corpus(make_study):
    fit = sl_tracker.fit(make_study().assign(unique_tokens=6e10), draws=20)
    assert suggest(fit, flops=1e22, target_flops=1e24).runs["tokens"].max() <= 6e10


def test_the_command_names_next_runs_for_a_table(cli, ladder_csv):
    result = cli("suggest", "--csv", ladder_csv, "--draws", 20, "--sizes", "30M", "--flops", "3e17")
    assert "uncertainty left" in result.out
    assert "N counts all parameters" in result.out


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({}, "give flops"),
        ({"flops": 1000}, "at least"),
        ({"flops": "nan"}, "flops"),
        ({"flops": 1e20, "runs": 0}, "runs must"),
        ({"flops": 1e20, "decay": 20}, "decay"),
        ({"flops": 1e20, "sizes": ["1M", "2M"]}, "5 sizes"),
        ({"flops": 1e15, "sizes": ["1B", "2B", "3B", "4B", "5B"]}, "smaller sizes"),
        ({"flops": 1e20, "target_params": "7B"}, "both"),
    ],
)
def test_a_wrong_request_is_explained(request_, words):
    with pytest.raises(InputError, match=words):
        suggest(**request_)


def test_a_budget_too_small_for_any_run_is_explained(fitted):
    with pytest.raises(InputError, match="buy no run"):
        suggest(fitted, flops=1e9)


def test_fitting_flags_are_refused_where_nothing_is_fitted(cli):
    result = cli("suggest", "--flops", "1e19", "--count", "non_embedding_params")
    assert "--count applies when fitting" in result.err
