import math
import subprocess
import sys

import numpy as np
import pytest

import sl_tracker
from sl_tracker import Fit, Impossible, InputError, plan

LAW = Fit.published("besiroglu")


def test_a_plain_budget_gives_the_fits_own_optimum_and_intervals(fitted):
    ours, theirs = vars(plan(fitted, flops=1e23)), vars(fitted.optimum(1e23))
    assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-5)
    assert ours["params_low"] < ours["params"] < ours["params_high"]


def test_a_goal_carries_the_uncertainty_of_its_cost(fitted):
    result = plan(fitted, loss=2.4)
    assert result.loss == pytest.approx(2.4)
    assert result.dollars_low < result.dollars < result.dollars_high
    # The compute at which the unlucky end of the forecast reaches the goal is the top of the interval.
    assert fitted.optimum(result.flops_high).high == pytest.approx(2.4, abs=0.01)


def test_a_goal_that_some_draws_never_reach_has_an_open_interval(fitted):
    result = plan(fitted, loss=fitted.coefficients["E"] + 0.005)
    assert result.flops_high == math.inf
    assert result.bet
    assert "no limit" in str(result)


def test_errors_shared_with_the_model_to_match_cancel(fitted):
    result = plan(fitted, params="10B", match=("10B", "200B"))
    assert (result.tokens_low, result.tokens_high) == pytest.approx((200e9, 200e9))


def test_the_valley_ends_where_the_extra_loss_is_reached():
    result = plan(LAW, flops=1e22, within=0.02)
    ends = plan(LAW, flops=1e22, params=[result.valley_low, result.valley_high]).candidates
    assert list(ends["extra_loss"]) == pytest.approx([0.02, 0.02])
    assert result.valley_low < result.params < result.valley_high


def test_wasted_compute_is_what_the_best_size_would_not_need():
    capped = plan(LAW, flops=1e23, max_params="3B")
    assert capped.params == pytest.approx(3e9)
    assert plan(LAW, flops=1e23 * (1 - capped.wasted)).loss == pytest.approx(capped.loss)
    assert plan(LAW, flops=1e23, max_params="1T").wasted == 0


def test_candidates_say_how_often_each_is_best(fitted):
    best = fitted.optimum(1e23).params
    table = plan(fitted, flops=1e23, params=[best / 100, best / 1.2, best * 1.2]).candidates
    assert table["chance_best"].sum() == pytest.approx(1)
    assert table["chance_best"][0] == 0 < table["chance_best"][1:].min()
    assert (table["wasted_low"] <= table["wasted"]).all()


def test_the_tightest_budget_holds():
    hardware = {"gpus": 10, "gpu": 1e15, "mfu": 0.5, "price": 4}
    assert plan(LAW, flops=1e25, hours=100, dollars=1e6, **hardware).gpu_hours == pytest.approx(1000)
    assert plan(LAW, flops=1e25, hours=100, dollars=400, **hardware).flops == pytest.approx(100 * 1.8e18)
    assert plan(LAW, flops=1e19, hours=100, dollars=400, **hardware).flops == pytest.approx(1e19)


def test_logged_flops_and_mfu_are_used(make_study):
    points = make_study()
    points["flops"] = 9 * points["params"] * points["tokens"]
    points["mfu"] = np.where(points["params"] == points["params"].max(), 0.25, 0.05)
    fit = sl_tracker.fit(points.assign(device="NVIDIA A100-SXM4-80GB"), draws=20)
    result = plan(fit, flops=1e21, served_tokens=1e9)
    assert result.flops == pytest.approx(9 * result.params * result.tokens)
    assert result.serving_flops == pytest.approx(3 * result.params * 1e9)
    assert result.gpu_hours == pytest.approx(result.flops / (312e12 * 0.25 * 3600))
    assert "from the ladder: mfu, gpu" in str(result)
    assert plan(fit, flops=1e21, mfu=0.5).hardware.mfu == 0.5


def test_compute_that_would_buy_nothing_is_not_spent():
    result = plan(LAW, flops=1e28, unique_tokens="1B")
    assert result.flops < 1e24
    assert "would not lower the loss" in result.notes[0]


def refusal(**constraints):
    with pytest.raises(Impossible) as caught:
        plan(LAW, **constraints)
    return str(caught.value), caught.value.nearest


def test_a_loss_under_the_floor():
    message, nearest = refusal(loss=1.5)
    assert "floor of 1.817" in message
    assert nearest.loss == pytest.approx(1.8272, abs=1e-4)


def test_too_little_data_says_how_much_is_needed():
    message, nearest = refusal(loss=2.0, unique_tokens="10B", max_epochs=1)
    assert nearest.tokens <= 10e9 * (1 + 1e-9)
    needed = sl_tracker.points.sizes.parse_size(message.split("needs more than ")[1].split()[0])
    assert plan(LAW, loss=2.0, unique_tokens=1.01 * needed, max_epochs=1).loss == pytest.approx(2.0)
    refusal(loss=2.0, unique_tokens=0.99 * needed, max_epochs=1)


def test_too_small_a_model_says_what_size_is_needed():
    # 482.01 / N^0.3478 = 2.0 - 1.8172 at N = 6.86B.
    assert "more than 6.86B parameters" in refusal(loss=2.0, max_params="1B")[0]


def test_a_goal_beyond_the_budget_offers_the_best_within_it():
    message, nearest = refusal(loss=2.0, flops=1e21)
    assert "× the budget" in message
    assert nearest.params == pytest.approx(LAW.optimum(1e21).params, rel=1e-5)


def test_a_budget_that_serving_alone_exceeds():
    message, nearest = refusal(flops=1e20, params="7B", served_tokens="1T")
    assert "serving alone takes 1.4e22" in message
    assert nearest.params == 7e9


def test_the_command_gives_the_nearest_plan_as_json(cli):
    result = cli("plan", "--published", "besiroglu", "--loss", 2, "--flops", 1e21, "--json")
    assert result.code == 1
    assert result.json["nearest"]["flops"] == pytest.approx(1e21)
    assert "nearest possible plan" in result.err


@pytest.mark.parametrize(
    ("constraints", "words"),
    [
        ({}, "needs a budget"),
        *(({"flops": bad}, "flops") for bad in (0, -1, math.nan, math.inf, 1e300, "lots", True, [1e20])),
        ({"flops": 1e20, "served_tokens": -1}, "served_tokens"),
        ({"flops": 1e20, "params": []}, "1 to 100"),
        ({"flops": 1e20, "params": 70}, "such as 7e9"),
        ({"flops": 1e20, "params": "7B", "max_params": "1B"}, "above max_params"),
        ({"flops": 1e20, "mfu": 40}, "fraction"),
        ({"flops": 1e20, "gpu": "H9000"}, "H100"),
        ({"flops": 1e20, "gpu": 989}, "FLOP/s"),
        ({"flops": 1e20, "gpus": 0.5}, "whole number"),
        ({"flops": 1e20, "max_epochs": 4}, "unique_tokens"),
        ({"flops": 1e20, "unique_tokens": "1B", "repetition": "fitted"}, "there are 0"),
        ({"hours": 10}, "needs gpus"),
        ({"loss": 2, "match": ("70B", "1T")}, "one goal"),
        ({"match": "70B"}, "params and the tokens"),
        ({"score": 0.5}, "one name"),
    ],
)
def test_a_wrong_request_is_explained(constraints, words):
    with pytest.raises(InputError, match=words):
        plan(LAW, **constraints)


def test_a_law_in_one_variable_cannot_plan():
    with pytest.raises(InputError, match="one variable"):
        plan(Fit.published("kaplan-params"), flops=1e20)


def test_the_text_names_the_count_the_reach_and_the_bet(make_study):
    points = make_study().assign(non_embedding_params=lambda rows: 0.9 * rows["params"])
    text = str(plan(sl_tracker.fit(points, count="non_embedding_params", draws=20), flops=1e26))
    assert "N counts parameters outside the embeddings" in text
    assert "in C: a bet" in text


def test_a_saved_law_is_planned_without_heavy_imports(fitted, tmp_path):
    fitted.save(tmp_path / "fit.json")
    code = (
        "import sys; from sl_tracker.cli.main import main;"
        "assert main(['plan', '--fit', 'fit.json', '--loss', '2.4', '--unique-tokens', '1T']) == 0;"
        "assert not {'scipy', 'mlflow', 'matplotlib', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize("given", [{"hours": "30m"}, {"hours": "24h"}, {"hours": 1, "mfu": "40%"}])
def test_a_unit_is_not_read_as_the_suffix_of_a_size(fitted, given):
    with pytest.raises(sl_tracker.InputError, match="is a number with no unit"):
        plan(fitted, gpus=8, **given)


def test_an_mfu_logged_as_a_percentage_is_used(make_study):
    fit = sl_tracker.fit(make_study().assign(mfu=35.0), draws=20)
    assert plan(fit, flops=1e21).hardware.mfu == 0.35
