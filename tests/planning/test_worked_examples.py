"""Published results, computed through the public interface. Their constants are rounded, so 1% is close."""

import math

import pytest

import sl_tracker
from sl_tracker import Fit

HOFFMANN, BESIROGLU = Fit.published("hoffmann"), Fit.published("besiroglu")
SMS = Fit.from_coefficients(E=0.107, A=4.55, B=5.44, alpha=0.286, beta=0.087)


def close(value, rel=0.01):
    return pytest.approx(value, rel=rel)


def test_hoffmann_best_of_four_sizes():
    plan = sl_tracker.plan(HOFFMANN, flops=5.88e23, params=["10B", "30B", "70B", "280B"])
    assert list(plan.candidates["loss"]) == pytest.approx([1.946, 1.930, 1.937, 1.983], abs=5e-4)
    assert plan.params == 30e9


def test_hoffmann_8b_on_15t():
    assert HOFFMANN.predict("8B", "15T")["loss"].item() == pytest.approx(1.949, abs=5e-4)


def test_hoffmann_tokens_for_8b_to_match_70b():
    plan = sl_tracker.plan(HOFFMANN, params="8B", match=("70B", "1.4T"))
    assert plan.tokens == close(26e12)
    assert plan.match.training_ratio == close(2.1)
    assert 1 / plan.match.serving_ratio == close(8.75)


def test_besiroglu_optimum(cli):
    plan = cli("plan", "--published", "besiroglu", "--flops", "5.76e23", "--json").json
    assert [plan[key] for key in ("params", "tokens", "flops")] == close([72.2e9, 1.33e12, 5.76e23], 0.003)
    assert plan["loss"] == pytest.approx(1.974, abs=5e-4)


@pytest.mark.parametrize(
    ("law", "flops", "ratio"),
    [(BESIROGLU, 1e21, 21.6), (BESIROGLU, 1e25, 17.1), (SMS, 1e8, 31.5), (SMS, 1e11, 1250)],
)
def test_tokens_per_parameter(law, flops, ratio):
    assert sl_tracker.plan(law, flops=flops).tokens_per_param == close(ratio)


def test_twenty_tokens_per_parameter():
    plan = sl_tracker.plan(Fit.published("kaplan"), flops=1.2e21, tokens_per_param=20)
    assert (plan.params, plan.tokens) == close((3.2e9, 63e9), 0.015)
    assert plan.count == "non_embedding_params"


def test_sms_allocation_exponents():
    small, large = (sl_tracker.plan(SMS, flops=flops) for flops in (1e9, 1e10))
    assert math.log10(large.params / small.params) == close(0.234)
    assert math.log10(large.tokens / small.tokens) == close(0.766)


def test_sms_optimum():
    plan = sl_tracker.plan(SMS, flops=1e9)
    assert (plan.params, plan.tokens, plan.loss) == close((1244, 134e3, 2.647))


@pytest.mark.parametrize(("factor", "extra_loss"), [(10, 0.146), (0.1, 0.199)])
def test_sms_price_of_a_wrong_size(factor, extra_loss):
    size = factor * sl_tracker.plan(SMS, flops=1e9).params
    assert sl_tracker.plan(SMS, flops=1e9, params=size).extra_loss == close(extra_loss)


def test_sms_tokens_worth_half():
    assert sl_tracker.plan(SMS, flops=1e9, quality=0.5).params == close(1058)


@pytest.mark.parametrize(("served", "params"), [(1e3, 1862), (1e5, 1612), (1e6, 939), (1e7, 415)])
def test_sms_cheapest_model_to_serve(cli, served, params):
    law = "E=0.107,A=4.55,B=5.44,alpha=0.286,beta=0.087"
    plan = cli("plan", "--coefficients", law, "--loss", 2.369, "--served-tokens", served, "--json").json
    assert plan["params"] == close(params)
    assert plan["loss"] == pytest.approx(2.369)


def test_time_and_money():
    plan = sl_tracker.plan(HOFFMANN, flops=5.88e23, gpu="H100", gpus=1000, mfu=0.4, price=2)
    assert (plan.gpu_hours, plan.dollars) == close((413e3, 0.83e6))
    assert round(plan.days) == 17


def test_one_rtx_4080_for_a_night():
    plan = sl_tracker.plan(HOFFMANN, gpu="RTX 4080", gpus=1, hours=8, mfu=0.3, tokens_per_param=20)
    assert (plan.flops, plan.params) == close((8.4e17, 84e6))
    assert round(plan.tokens, -8) == 1.7e9


def test_speed_that_a_run_must_have_had():
    plan = sl_tracker.plan(HOFFMANN, flops=3.3e24, gpus=1, hours=2.66e6, gpu="H100")
    assert plan.needed_mfu == close(0.35)
    assert plan.needed_mfu * plan.hardware.peak == close(343e12)


def test_repeated_data_check_value():
    law = Fit.published("muennighoff")
    plan = sl_tracker.plan(law, flops=6 * 6.34e9 * 242e9, params=6.34e9, unique_tokens=25e9)
    assert plan.loss == pytest.approx(2.22564, abs=1e-5)
    assert plan.epochs == pytest.approx(9.68)
