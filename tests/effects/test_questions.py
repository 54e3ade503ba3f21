"""What a law with further inputs reads, holds, refuses, warns of and stores."""

import json

import numpy as np
import pandas as pd
import pytest

import sl_tracker
from sl_tracker import InputError
from tests.effects.planted import DOMAINS, Decay, Experts, Mixing, chinchilla, ladder, measured


@pytest.fixture(scope="module")
def decay():
    return sl_tracker.fit(Decay(0).runs, inputs=["weight_decay"], draws=50)


@pytest.fixture(scope="module")
def mixing():
    return sl_tracker.fit(Mixing(0).runs, mixture="weight_*", losses="loss_*", draws=50)


def names_of(answer):
    return [found.name for found in answer.findings]


def test_runs_that_differ_in_an_input_are_not_seeds_sweeps_or_studies():
    runs = ladder({"context": [512, 2048, 8192]})
    runs = measured(runs, chinchilla(runs["params"], runs["tokens"]) * runs["context"] ** -0.03, 0)
    split = sl_tracker.read_points(runs)
    assert split["study"].nunique() == 3
    for points in (runs, split):
        fit = sl_tracker.fit(points, inputs=["context"], draws=20)
        assert len(fit.sample) == len(runs)
        assert fit.residuals["error"].abs().max() < 0.01
    swept = sl_tracker.read_points(Decay(0).runs)
    assert (swept["left_out"] != "").any()
    assert len(sl_tracker.fit(swept, inputs=["weight_decay"], draws=20).sample) == len(swept)


def test_a_run_that_lost_a_sweep_comes_back_only_if_it_has_its_inputs():
    runs = Decay(0).runs.assign(dropout=lambda rows: np.where(rows.index == 0, np.nan, 0.1))
    swept = sl_tracker.read_points(runs)
    assert swept["left_out"][0].startswith("not the best")
    fit = sl_tracker.fit(swept, inputs=["weight_decay", "dropout"], draws=20)
    assert fit.points["left_out"].tolist() == ["no dropout"] + [""] * (len(runs) - 1)


def test_runs_that_repeat_data_feed_a_law_in_epochs():
    runs = ladder({"epochs": [1, 2, 4, 8, 16]}).assign(
        unique_tokens=lambda rows: rows.eval("tokens / epochs")
    )
    runs = measured(runs, chinchilla(runs["params"], runs["tokens"] / runs["epochs"] ** 0.2), 0)
    forecast = sl_tracker.fit(sl_tracker.read_points(runs), inputs="epochs", draws=20).predict(
        1e9, 2e10, at={"epochs": 8}
    )
    assert forecast["loss"][0] == pytest.approx(chinchilla(1e9, 2e10 / 8**0.2), rel=0.005)


@pytest.mark.parametrize("changed", ["top_k", "total_params"])
def test_an_ablation_at_a_few_sizes_does_not_bend_the_law(changed):
    world = Experts(0)
    usual = world.runs.assign(top_k=1)
    ablated = usual.query("params == 7e8 and experts >= 32")
    ablated = ablated.assign(**{changed: 2 * ablated[changed]}, loss=0.97 * ablated["loss"])
    fit = sl_tracker.fit(pd.concat([usual, ablated]), inputs="experts", draws=20)
    assert (len(fit.sample), fit.points["left_out"].iloc[-1]) == (
        len(usual),
        f"an ablation: not the usual {changed} for its params, tokens and inputs",
    )
    forecast = fit.predict(1e9, 2e10, at={"experts": 64})
    assert forecast["loss"][0] == pytest.approx(world.loss(1e9, 2e10, 64), rel=0.005)
    assert forecast["total_params"][0] == pytest.approx(world.total(1e9, 64), rel=0.001)


def test_a_domain_that_is_left_out_may_double_a_loss_without_counting_as_divergence():
    runs = Mixing(0).pooled
    runs["loss"] *= np.where(runs["weight_code"] == 0, 2, 1)
    assert len(sl_tracker.fit(runs, mixture=DOMAINS, draws=20).sample) == len(runs)


def test_an_input_is_mapped_like_any_column_and_the_order_of_rows_changes_nothing(decay):
    runs = Decay(0).runs.sample(frac=1, random_state=0)
    runs["optim/wd_percent"] = 100 * runs.pop("weight_decay")
    fit = sl_tracker.fit(
        runs, inputs=["weight_decay"], columns={"weight_decay": "optim/wd_percent/100"}, draws=50
    )
    ours, theirs = (
        each.predict("2B", "50B", at={"weight_decay": 0.1})[["loss", "low", "high"]] for each in (fit, decay)
    )
    assert ours.to_numpy() == pytest.approx(theirs.to_numpy(), rel=1e-3)


def test_a_setting_may_be_written_with_a_suffix_or_be_a_switch():
    runs = ladder({"context": ["1k", "2k", "4k"]}).merge(pd.Series([False, True], name="tied"), how="cross")
    runs = measured(runs, chinchilla(runs["params"], runs["tokens"]) * (1 - 0.01 * runs["tied"]), 0)
    fit = sl_tracker.fit(runs, inputs=["context", "tied"], draws=20)
    assert sorted(set(fit.points["context"])) == [1000, 2000, 4000]
    tied = sl_tracker.plan(fit, flops=1e20).tuning["tied"]
    assert (tied.value, tied.low, tied.high, tied.missed, tied.edge) == (1, 1, 1, 0, "")


def test_zero_experts_are_a_dense_model_and_half_of_one_is_refused():
    fit = sl_tracker.fit(Experts(0).runs.replace({"experts": {1: 0}}), inputs="experts", draws=20)
    assert fit.predict(1e9, 2e10, at={"experts": [0, 1]})["total_params"].tolist() == [1e9, 1e9]
    with pytest.raises(InputError, match=r"cannot be 0\.5"):
        fit.predict(1e9, 2e10, at={"experts": 0.5})


def test_four_runs_at_one_value_borrow_the_shape_of_a_law_with_inputs():
    runs = Decay(0).runs
    few = runs[runs["weight_decay"] == runs["weight_decay"].max()].iloc[[0, 2, 6, 8]]
    text = str(sl_tracker.compare({"old": runs, "new": few}, inputs="weight_decay", draws=100))
    assert "borrows the shape of old's" in text
    assert "weight_decay=1.28" in text
    assert "cannot test" not in text


def test_a_pattern_of_weights_skips_the_weight_decay_and_blanks_are_zeros():
    runs = Mixing(0).pooled.replace(0, np.nan).assign(weight_decay=0.1)
    runs.loc[7, "weight_web"] += 0.3
    fit = sl_tracker.fit(runs, mixture="weight_*", draws=20)
    assert fit.settings.mixture == tuple(DOMAINS)
    assert fit.points["left_out"][fit.points["left_out"] != ""].tolist() == [
        "the weights of its mixture are not shares that sum to 1"
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": ["dropout"]}, "no column 'dropout'.*weight_web"),
        ({"inputs": ["tokens"]}, "meaning of its own"),
        ({"inputs": [3]}, "names of columns"),
        ({"inputs": ["note"]}, "must hold a number"),
        ({"mixture": DOMAINS[:2]}, "sum to 1"),
        ({"mixture": "weight_web"}, "two weights or more"),
        ({"mixture": DOMAINS, "inputs": DOMAINS[:1]}, "both an input and a weight"),
        ({"losses": {"loss": -1}}, "above zero"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        sl_tracker.fit(Mixing(0).pooled.assign(note="fine"), **options)


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ({"weight_webb": 1}, "no input 'weight_webb'"),
        (dict.fromkeys(DOMAINS, 0.5), "sum to 1.5"),
        (dict.fromkeys(DOMAINS, 0.2), "sum to 0.6"),
        ({"weight_web": -0.1}, "negative"),
        ({"weight_web": "lots"}, "finite numbers"),
        ({"weight_web": [0.1, 0.2], "weight_code": [0.1, 0.2, 0.3]}, "one for each run"),
        ([0.5, 0.5, 0], "maps each input"),
    ],
)
def test_bad_questions_are_refused(mixing, at, message):
    with pytest.raises(InputError, match=message):
        mixing.predict("1B", "20B", at=at)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"bounds": dict.fromkeys(DOMAINS, (0.4, 1))}, "no mixture keeps"),
        ({"bounds": {"weight_web": (0.6, 0.2)}}, "in order"),
        ({"bounds": {"dropout": (0, 1)}}, "no input 'dropout'"),
        ({"domain_tokens": {"code": "1B"}}, "weights that vary"),
        ({"at": {"weight_web": [0.1, 0.2]}}, "one value"),
        ({"max_total_params": "7B"}, "total_params"),
    ],
)
def test_bad_plans_are_refused(mixing, limits, message):
    with pytest.raises(InputError, match=message):
        sl_tracker.plan(mixing, flops=1e20, **limits)


def test_a_law_without_inputs_refuses_them(ladder_csv):
    fit = sl_tracker.fit(ladder_csv, draws=20)
    with pytest.raises(InputError, match="no further inputs"):
        fit.predict("1B", "20B", at={"experts": 8})
    with pytest.raises(InputError, match="further inputs"):
        sl_tracker.plan(fit, flops=1e20, at={"experts": 8})


def test_an_input_that_never_varies_is_held():
    fit = sl_tracker.fit(Decay(0).runs.assign(experts=8), inputs=["weight_decay", "experts"], draws=20)
    assert fit.predict("1B", "20B", at={"experts": 8})["loss"][0] == fit.predict("1B", "20B")["loss"][0]
    assert sl_tracker.plan(fit, flops=1e20).inputs["experts"] == 8
    for ask in (
        lambda at: fit.predict("1B", "20B", at=at),
        lambda at: sl_tracker.plan(fit, flops=1e20, at=at),
    ):
        with pytest.raises(InputError, match="every run had experts 8"):
            ask({"experts": 64})


@pytest.mark.parametrize(
    ("cells", "allowed", "refused"),
    [
        ([(1e8, 2e9)], (1e8, 2e9), (2e8, 2e9)),
        ([(1e8, 2e9)], (1e8, 2e9), (1e8, 4e9)),
        ([(size, 2e9) for size in (3e7, 1e8)], (2e8, 2e9), (1e8, 4e9)),
        ([(size, 2e9) for size in (1e7, 3e7, 1e8, 3e8)], (6e8, 2e9), (1e8, 4e9)),
        ([(1e8, tokens) for tokens in (1e9, 3e9, 1e10)], (1e8, 2e10), (2e8, 3e9)),
        ([(size, 20 * size) for size in (1e7, 3e7, 1e8, 3e8)], (6e8, 1.2e10), (1e8, 1e10)),
        ([(1e7, 1e9), (1e8, 2e9)], (2e8, 4e9), (1e7, 2e8)),
        ([(1e7, 1e9), (4e7, 1e9), (1e8, 5e9)], (1e7, 1e9), (1e8, 1e9)),
    ],
)
def test_a_scale_that_never_varies_is_held(cells, allowed, refused):
    runs = pd.DataFrame(cells, columns=["params", "tokens"]).merge(
        pd.Series(np.geomspace(0.01, 1, 7), name="decay"), how="cross"
    )
    excess = 1 + 0.01 * np.log(runs["decay"] / 0.1) ** 2
    fit = sl_tracker.fit(
        measured(runs, chinchilla(runs["params"], runs["tokens"]) * excess, 0, 0.001),
        inputs="decay",
        draws=200,
    )
    plan = sl_tracker.plan(fit, flops=6 * allowed[0] * allowed[1])
    assert (plan.params, plan.tokens) == pytest.approx(allowed, rel=1e-6)
    assert plan.inputs["decay"] == pytest.approx(0.1, rel=0.15)
    assert plan.low < chinchilla(*allowed) < plan.high
    assert not plan.failed_checks
    with pytest.raises(InputError, match="the law holds"):
        fit.predict(*refused)
    with pytest.raises(InputError, match="the law holds"):
        sl_tracker.plan(
            fit,
            flops=6 * refused[0] * refused[1],
            params=refused[0],
            tokens_per_param=refused[1] / refused[0],
        )


def test_small_sizes_off_the_law_are_forecast_as_measured_and_do_not_bend_it():
    runs = Mixing(0, sizes=[1e7, 3e7, 1e8, 3e8], ratios=[20]).pooled
    truth = Mixing(0).losses(1.2e9, 2.4e10, runs[DOMAINS].to_numpy()).mean(axis=1)
    runs.loc[runs["params"] == 1e7, "loss"] *= 1.03
    sl_tracker.fit(runs, mixture=DOMAINS, draws=20).save("fit.json")
    fit = sl_tracker.Fit.load("fit.json")
    known = fit.predict(runs["params"], runs["tokens"], at=runs)["loss"]
    assert (known / runs["loss"] - 1).groupby(runs["params"]).mean().abs().max() < 0.002
    assert fit.predict(1.2e9, 2.4e10, at=runs)["loss"].to_numpy() == pytest.approx(truth, rel=0.015)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_interval_of_a_best_value_at_the_edge_reaches_past_it_unless_bounded(seed):
    world = Decay(seed)
    fit = sl_tracker.fit(world.runs.query("weight_decay < 0.04"), inputs="weight_decay", draws=100)
    plan = sl_tracker.plan(fit, flops=1e20)
    tuned = plan.tuning["weight_decay"]
    assert tuned.low <= tuned.value < 0.04 < world.best(plan.params, plan.tokens) < tuned.high
    assert tuned.regret > 0.001
    bounded = sl_tracker.plan(fit, flops=1e20, bounds={"weight_decay": (None, 0.035)})
    assert bounded.tuning["weight_decay"].high <= 0.035


def test_a_best_value_at_the_edge_is_named_and_a_value_past_it_is_a_bet(decay):
    runs = Decay(0).runs.query("weight_decay < 0.04")
    fit = sl_tracker.fit(runs, inputs=["weight_decay"], draws=50)
    plan = sl_tracker.plan(fit, flops=1e19)
    assert plan.tuning["weight_decay"].edge == "highest"
    assert "edge of what was tried" in str(plan)
    assert "input_edge" not in names_of(sl_tracker.plan(decay, flops=1e19))
    forecast = fit.predict("100M", "2B", at={"weight_decay": [0.02, 5]})
    assert forecast["bet"].tolist() == [False, True]
    assert (forecast["high"] - forecast["low"]).diff()[1] > 0.05
    assert "no run was tried as far out as weight_decay 5" in str(
        sl_tracker.plan(fit, flops=1e19, at={"weight_decay": 5})
    )


@pytest.mark.parametrize(
    "rule", [lambda runs: 1e3 / runs["params"] ** 0.5, lambda runs: 0.1 + runs["params"] % 7 / 10]
)
def test_a_setting_that_follows_size_is_not_determined(rule, decay):
    runs = ladder({"seed": [0]})
    fit = sl_tracker.fit(
        measured(runs.assign(decay=rule), chinchilla(runs["params"], runs["tokens"]), 0),
        inputs="decay",
        draws=50,
    )
    plan = sl_tracker.plan(fit, flops=1e20)
    assert plan.failed_checks
    assert "cannot separate decay from size" in str(plan)
    assert not plan.tuning["decay"].is_separable
    assert "unidentified" not in names_of(decay)


def test_a_mixture_stays_near_what_was_tried_unless_told_otherwise():
    runs = Mixing(1, count=90).runs.query("weight_code < 0.3")
    fit = sl_tracker.fit(runs, mixture=DOMAINS, metric="loss_code", draws=50)
    near, free = (sl_tracker.plan(fit, flops=1e18, extrapolate=allowed) for allowed in (False, True))
    assert near.inputs["weight_code"] == pytest.approx(runs["weight_code"].max())
    assert near.tuning["weight_code"].edge == "highest"
    assert free.inputs["weight_code"] > 0.5
    assert (near.bet, free.bet) == (False, True)
    told = sl_tracker.plan(fit, flops=1e18, bounds={"weight_code": (0.6, 0.6)})
    assert told.inputs["weight_code"] == pytest.approx(0.6)


def test_each_loss_is_forecast_and_each_domain_helps_its_own(mixing):
    weights = np.array([[0.0, 0.3, 0.7], [0.5, 0.25, 0.25]])
    forecast = mixing.predict("500M", "20B", at=pd.DataFrame(weights, columns=DOMAINS))
    names, truth = ["loss_web", "loss_code", "loss_books"], Mixing(0).losses(5e8, 2e10, weights)
    assert forecast[names].to_numpy() == pytest.approx(truth, rel=0.02)
    assert forecast[names].mean(axis=1).to_numpy() == pytest.approx(forecast["loss"].to_numpy())
    for at, name in enumerate(names):
        assert ((forecast[f"{name}_low"] < truth[:, at]) & (truth[:, at] < forecast[f"{name}_high"])).all()
    for row in mixing.domain_effects.itertuples():
        assert row.high < 0 if row.domain[7:] == row.loss[5:] else row.low > 0
    assert "helps" in str(mixing)


def test_backtests_hide_sizes_and_inputs(mixing):
    errors = mixing.backtests.set_index("test")["error"]
    assert errors["some inputs hidden"] < 0.005
    assert mixing.holdout_error < 0.01


def test_experts_for_a_goal_and_at_a_given_count():
    fit = sl_tracker.fit(Experts(0).runs, inputs=["experts"], draws=50)
    budgeted = sl_tracker.plan(fit, flops=1e21, max_total_params="10B")
    cheapest = sl_tracker.plan(fit, loss=budgeted.loss, max_total_params="10B")
    assert cheapest.flops == pytest.approx(1e21, rel=0.03)
    fixed = sl_tracker.plan(fit, flops=1e21, max_total_params="10B", at={"experts": 64})
    assert (fixed.inputs, fixed.total_params) == ({}, pytest.approx(1e10))
    assert fixed.loss > budgeted.loss
    with pytest.raises(InputError, match="more than 10B parameters in total"):
        sl_tracker.plan(fit, flops=1e21, max_total_params="10B", params="20B")


def test_a_saved_law_answers_alike_and_a_damaged_one_is_refused(mixing, decay, tmp_path):
    for fit, at in ((decay, {"weight_decay": 0.2}), (mixing, {"weight_web": 0.4})):
        fit.save("fit.json")
        loaded = sl_tracker.Fit.load("fit.json")
        pd.testing.assert_frame_equal(loaded.predict("2B", "40B", at=at), fit.predict("2B", "40B", at=at))
        assert str(sl_tracker.plan(loaded, flops=1e21)) == str(sl_tracker.plan(fit, flops=1e21))
    record = json.loads((tmp_path / "fit.json").read_text())
    record["effects"]["responses"]["loss_web"]["best"].pop()
    (tmp_path / "fit.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="damaged"):
        sl_tracker.Fit.load("fit.json")


def test_the_command_line_fits_predicts_and_plans(cli, mixing):
    Mixing(0).runs.to_csv("runs.csv", index=False)
    source = ("--csv", "runs.csv", "--mixture", "weight_*", "--losses", "loss_*", "--draws", 50, "--json")
    forecast = cli(
        "predict",
        *source,
        "--params",
        "1B",
        "--tokens",
        "20B",
        "--at",
        "weight_web=0.5",
        "--at",
        "weight_code=0.5",
    ).json
    assert forecast["weight_books"] == 0
    assert forecast["loss"] == pytest.approx(
        mixing.predict("1B", "20B", at={"weight_web": 0.5, "weight_code": 0.5})["loss"][0], rel=1e-4
    )
    plan = cli(
        "plan", *source, "--flops", 1e20, "--bounds", "weight_web=0.7:", "--domain-tokens", "weight_code=1B"
    ).json
    assert plan["inputs"]["weight_web"] >= 0.7
    assert plan["inputs"]["weight_code"] * plan["tokens"] <= 1.0001e9
    assert "each name once" in cli("plan", *source, "--flops", 1e20, "--at", "weight_web").err
