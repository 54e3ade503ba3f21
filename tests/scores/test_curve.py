import numpy as np
import pandas as pd
import pytest

import sl_tracker
from sl_tracker import InputError, fit_score
from sl_tracker.scores.score_columns import score_names, steps_in_name

SCORE = ["score", "score_low", "score_high"]


def accuracy(loss):
    return 0.25 + 0.65 / (1 + np.exp(4 * (loss - 2.5)))


def noise(seed, spread=0.005):
    return np.random.default_rng(seed).normal(0, spread, 30)


@pytest.fixture(scope="module")
def scores(runs):
    return accuracy(runs["loss"]) + noise(1)


def test_clean_scores_give_back_chance_ceiling_and_curve(fit_with, runs):
    curve = fit_score(fit_with(acc=accuracy(runs["loss"])), "acc")
    assert (curve.chance, curve.ceiling) == pytest.approx((0.25, 0.9), abs=0.005)
    assert curve.at_loss(2.1)["score"][0] == pytest.approx(accuracy(2.1), abs=0.005)


def test_intervals_hold_the_truth(fit_with, runs, law):
    truth = accuracy(law(7e9, 3e11))
    curves = (fit_score(fit_with(acc=accuracy(runs["loss"]) + noise(seed)), "acc") for seed in range(10))
    found = pd.concat([curve.predict(7e9, 3e11) for curve in curves])
    assert ((found["score_low"] < truth) & (truth < found["score_high"])).sum() >= 9
    assert (found["score_high"] - found["score_low"]).max() < 0.3


def test_the_interval_carries_the_doubt_about_the_loss_too(fit_with, runs):
    curve = fit_score(fit_with(acc=accuracy(runs["loss"])), "acc")
    both = curve.predict(1e9, 4e10).iloc[0]
    alone = curve.at_loss(both["loss"]).iloc[0]
    assert both["score"] == pytest.approx(alone["score"])
    assert both["score_high"] - both["score_low"] > 3 * (alone["score_high"] - alone["score_low"])


def test_a_given_chance_and_ceiling_bound_every_forecast(fit_with, scores):
    curve = fit_score(fit_with(acc=scores), "acc", chance=0.25, ceiling=0.8)
    found = curve.predict([1e3, 1e8, 1e20], [1e3, 1e10, 1e20])
    assert found["score"].between(0.25, 0.8).all()
    assert found["score"].is_monotonic_increasing
    assert found["score_high"].max() <= 0.8


def test_percentages_and_error_rates_give_the_same_answer(fit_with, scores):
    fit = fit_with(acc=scores, percent=scores * 100, error=1 - scores)
    acc, percent, error = (
        fit_score(fit, name).predict("7B", "300B")[SCORE].to_numpy()[0]
        for name in ("acc", "percent", "error")
    )
    assert percent == pytest.approx(acc * 100, rel=1e-3)
    assert error == pytest.approx(1 - acc[[0, 2, 1]], rel=1e-3)


def test_the_loss_for_a_target(fit_with, scores):
    curve = fit_score(fit_with(acc=scores), "acc", chance=0.25, ceiling=0.9)
    assert curve.loss_for(accuracy(2.3)) == pytest.approx(2.3, abs=0.03)
    assert curve.at_loss(curve.loss_for(0.7))["score"][0] == pytest.approx(0.7)
    for target in (0.95, 0.1, 70):
        with pytest.raises(InputError, match=r"between chance, 0\.25, and 0\.9,"):
            curve.loss_for(target)


@pytest.mark.parametrize(
    ("column", "reason"),
    [
        (0.25 + noise(2), "at chance"),
        (0.0, "at chance"),
        (0.25 + noise(3, 0.08), "from noise"),
        ([0.3, 0.4, 0.5, *[np.nan] * 27], "there are 3"),
        (np.nan, "there are 0"),
    ],
)
def test_no_number_without_a_signal(fit_with, column, reason):
    curve = fit_score(fit_with(acc=column), "acc")
    assert "acc cannot be forecast yet" in curve.refusal
    assert reason in curve.refusal
    assert curve.predict("7B", "2T")[SCORE].isna().all(axis=None)
    with pytest.raises(InputError, match="cannot be forecast yet"):
        curve.loss_for(0.5)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda acc: acc.mask(acc.index % 2 == 0, acc * 100), {}, "mixes percentages with fractions"),
        (lambda acc: acc.mask(acc > 0.4, acc * 100), {}, "mixes percentages with fractions"),
        (lambda acc: acc.mask(acc.index == 0, acc / 100) * 100, {}, "mixes percentages with fractions"),
        (lambda acc: acc.mask(acc == acc.max(), 1.3), {}, "out of range.*'1B on 40B' has 1.3"),
        (lambda acc: acc.mask(acc == acc.max(), -0.2), {}, "out of range.*has -0.2"),
        (lambda acc: acc * 1000, {}, "out of range"),
        (lambda acc: acc.astype(object).mask(acc == acc.max(), "good"), {}, "'good' is not a number"),
        (lambda acc: acc, {"ceiling": 0.5}, "its ceiling is 0.5"),
        (lambda acc: acc, {"chance": 25}, "holds fractions"),
        (lambda acc: acc * 100, {"chance": 0.25}, "holds percentages"),
        (lambda acc: acc, {"chance": 0.5}, "worse than its chance"),
        (lambda acc: acc, {"chance": np.nan}, "chance must be"),
        (lambda acc: acc, {"steps": 0}, "steps must be"),
    ],
)
def test_scores_off_their_scale_are_refused(fit_with, scores, change, options, message):
    with pytest.raises(InputError, match=message):
        fit_score(fit_with(acc=change(scores)), "acc", **options)


def test_percentages_may_start_below_one(fit_with, runs):
    percent = 90 / (1 + np.exp(6 * (runs["loss"] - 2.4)))
    assert percent.min() < 0.1
    assert fit_score(fit_with(acc=percent), "acc").at_loss(2.4)["score"][0] == pytest.approx(45, abs=1)


def test_which_columns_are_scores(fit_with, scores):
    fit = fit_with(
        mmlu=scores, top1_acc=scores * 100, dropout=scores, bpb=scores, width=64, error_bars="none"
    )
    assert score_names(fit) == ["mmlu", "top1_acc"]
    with pytest.raises(InputError, match=r"no column or metric 'gsm8k'.*'mmlu'"):
        fit_score(fit, "gsm8k")
    with pytest.raises(InputError, match="this law has no points"):
        fit_score(sl_tracker.Fit.published("hoffmann"), "mmlu")


def test_a_jump_in_a_many_step_score_is_foreseen_from_the_rate_of_one_step(fit_with, runs):
    def rate(loss):
        return 1 / (1 + np.exp(2 * (loss - 2.9)))

    solved = np.random.default_rng(0).binomial(5000, rate(runs["loss"]) ** 10) / 5000
    assert (solved == 0).sum() > 10
    assert solved.max() < 0.05
    fit = fit_with(**{"exact_match@10": solved})
    assert fit_score(fit, "exact_match@10", steps=1).refusal
    found = fit_score(fit, "exact_match@10").at_loss(2.0).iloc[0]
    assert found["step_rate"] == pytest.approx(rate(2.0), abs=0.03)
    assert found["score"] == pytest.approx(found["step_rate"] ** 10)
    assert solved.max() < found["score_low"] < rate(2.0) ** 10 < found["score_high"]


def test_five_steps_turn_a_rise_of_half_into_one_of_six_times(fit_with, runs):
    ends = runs["loss"].agg(["max", "min"]).to_numpy()
    rate = np.interp(-runs["loss"], -ends, [0.268, 0.391])
    found = fit_score(fit_with(solved=rate**5), "solved", steps=5).at_loss(ends)
    assert found["step_rate"].tolist() == pytest.approx([0.268, 0.391], rel=0.02)
    assert found["score"][1] / found["score"][0] == pytest.approx(6.6, rel=0.02)


def test_steps_are_read_only_from_names_that_mean_them():
    names = {"em@4": 4, "add_12_steps": 12, "acc@5": 1, "problem@3": 1, "acc_after_1000_steps": 1}
    assert {name: steps_in_name(name) for name in names} == names


def test_published_accuracy(published_data):
    table = pd.read_csv(published_data / "gadre.csv")
    errors = []
    for _, rows in table.groupby("study"):
        target = rows.loc[rows["params"].idxmax()]
        curve = fit_score(sl_tracker.fit(rows.drop(target.name), draws=20), "acc_mean17")
        forecast = curve.predict(target["params"], target["tokens"])["score"][0]
        errors.append(abs((1 - forecast) / (1 - target["acc_mean17"]) - 1))
    assert np.mean(errors) < 0.03


def test_published_mmlu_at_chance_is_refused(published_data):
    fit = sl_tracker.fit(published_data / "loss_to_loss.csv", study="fineweb-100b", draws=20)
    assert fit_score(fit, "acc_mmlu").refusal
    assert not fit_score(fit, "acc_hellaswag").refusal
