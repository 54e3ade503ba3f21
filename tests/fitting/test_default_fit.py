"""The default fit on simulated studies, whose right answers are known."""

import numpy as np
import pandas as pd
import pytest

import sl_tracker
from benchmarks.best_size import (
    EXPONENTS,
    additive_law,
    isoflop_cases,
    known_law_case,
    plan_sizes,
    simulated_runs,
    small_ladder,
)
from benchmarks.forecast import score_law
from benchmarks.studies import clip_splits, overall
from sl_tracker import Fit
from tests.fitting.simulate import BESIROGLU, grid, law


def noisy_ladders(truth, count, change=1.0):
    """Ladders of 24 points with 0.5% noise, in which the loss of the two largest sizes is times `change`."""
    (params, tokens), random = small_ladder(), np.random.default_rng(3)
    for _ in range(count):
        loss = truth(params, tokens) * random.lognormal(0, 0.005, 24) * np.where(params > 2e8, change, 1)
        yield simulated_runs(params, tokens, loss)


def error_rates(chance, noise=0.003):
    """Error rates that start at `chance`, and the function behind them."""

    def truth(params, tokens):
        return chance * -np.expm1(-(0.03 + 1.2 * (params / 1e7) ** -0.5 + 2 * (tokens / 1e9) ** -0.5))

    points = grid(7, 6)
    scatter = np.random.default_rng(0).lognormal(0, noise, len(points))
    return points.assign(loss=truth(points["params"], points["tokens"]) * scatter), truth


@pytest.mark.parametrize("exponents", [EXPONENTS[0], EXPONENTS[-1]])
def test_the_best_size_is_not_pulled_towards_equal_exponents(exponents):
    truth = additive_law(*exponents)
    scores = plan_sizes(known_law_case("", truth, known) for known in noisy_ladders(truth, 20))
    assert abs(scores["bias"].median()) < 0.2
    assert scores["inside"].mean() >= 0.9


def test_the_best_size_is_near_the_minimum_of_real_isoflop_studies(published_data):
    scores = plan_sizes(isoflop_cases(published_data)).groupby("file")[["error", "inside"]].mean().mean()
    assert scores["error"] < 0.15 and scores["inside"] >= 0.9


def test_a_clear_step_between_sizes_fails_the_checks():
    # The law bends to follow such a step, and its best size is then about four times too large.
    truth = additive_law(0.34, 0.28)

    def failures(change):
        fits = (sl_tracker.fit(known, draws=20) for known in noisy_ladders(truth, 10, change))
        return sum(any(each.serious for each in fit.diagnostics) for fit in fits)

    assert failures(0.95) >= 8
    assert failures(1) == 0


@pytest.mark.parametrize("name", ["chinchilla", "tied", "kaplan"])
def test_a_named_laws_interval_is_centred_on_its_own_answer(ladder_csv, name):
    run = sl_tracker.fit(ladder_csv, law=name).predict("100M", "2B").iloc[0]
    assert (run["loss"] - run["low"]) / (run["high"] - run["low"]) == pytest.approx(0.5, abs=0.1)


def test_a_noisy_ladder_gets_a_wider_interval_than_a_clean_one():
    clean, noisy = (sl_tracker.fit(grid(noise=noise)).predict(3e9, 3e11).iloc[0] for noise in (0.001, 0.015))
    assert noisy["high"] - noisy["low"] > 3 * (clean["high"] - clean["low"])


@pytest.mark.parametrize("chance", [1.0, 0.9, 0.75])
def test_an_accuracy_starts_at_chance_and_saturates(chance):
    points, truth = error_rates(chance)
    fit = sl_tracker.fit(
        points.assign(accuracy=1 - points["loss"]).drop(columns="loss"), metric="accuracy", ceiling=1
    )
    tiny, large = fit.predict([1e3, 3e9], [1e5, 3e11]).to_dict("records")
    assert tiny["score"] == pytest.approx(1 - chance, abs=0.04)
    assert large["loss"] == pytest.approx(truth(3e9, 3e11), rel=0.03)
    assert large["low"] < truth(3e9, 3e11) < large["high"]


@pytest.mark.parametrize("unit", [1, 100])
def test_an_error_rate_is_recognised_without_a_ceiling(unit):
    points, truth = error_rates(1.0)
    forecast = sl_tracker.fit(points.assign(loss=unit * points["loss"]), draws=20).predict(3e9, 3e11)
    assert forecast["loss"][0] == pytest.approx(unit * truth(3e9, 3e11), rel=0.03)


def test_a_loss_that_happens_to_lie_under_one_does_not_saturate():
    points = grid(noise=0.003)
    fit = sl_tracker.fit(points.assign(loss=0.98 * points["loss"] / points["loss"].max()), draws=20)
    assert fit.predict(1e5, 1e7)["loss"][0] > 2


def test_clips_error_rate_is_missed_by_half_as_much_as_by_its_authors(published_data):
    near, far = overall(score_law(clip_splits(published_data)))["error"]
    assert near < 0.11 / 2 and far < 0.22 / 2


def test_the_law_follows_the_small_runs_that_it_looked_past(ladder_csv):
    points = pd.read_csv(ladder_csv)
    forecast = sl_tracker.fit(points, draws=20).predict(points["params"], points["tokens"])
    assert (forecast["loss"] / points["loss"] - 1).abs().mean() < 0.05


def test_many_runs_are_pooled_without_losing_what_they_show():
    few, many = (sl_tracker.fit(grid(*shape, noise=0.02)) for shape in ((6, 5), (60, 50)))
    assert many.predict(1e10, 1e12)["loss"][0] == pytest.approx(law(1e10, 1e12, **BESIROGLU), rel=0.005)
    assert many.errors["E"] < few.errors["E"] / 3


def test_the_level_of_chance_and_the_factor_for_small_runs_are_saved(ladder_csv):
    for points in (error_rates(1.0)[0], ladder_csv):
        fit = sl_tracker.fit(points, draws=40)
        assert fit.law.chance_level or any(fit.law.small_runs)
        fit.save("fit.json")
        runs = [1e4, 1e9], [1e6, 1e11]
        pd.testing.assert_frame_equal(Fit.load("fit.json").predict(*runs), fit.predict(*runs))


@pytest.mark.parametrize(("metric", "least"), [("top1_error", 8), ("loss", 7)])
def test_intervals_hold_on_a_hard_task_whose_error_has_only_begun_to_fall(metric, least):
    def truth(params, tokens):
        return 1 - 0.9 / (1 + 1000 / params**0.4 + 3000 / tokens**0.5)

    params, tokens = (
        axis.ravel() for axis in np.meshgrid(1e6 * 4.0 ** np.arange(4), 1e5 * 4.0 ** np.arange(4))
    )
    held = 0
    for seed in range(8):
        errors = np.random.default_rng(seed).binomial(10_000, truth(params, tokens)) / 10_000
        points = pd.DataFrame({"params": params, "tokens": tokens, metric: errors})
        run = sl_tracker.fit(points, metric=metric).predict(1.28e8, 1.28e7).iloc[0]
        held += run["low"] < truth(1.28e8, 1.28e7) < run["high"]
    assert held >= least


@pytest.mark.parametrize("seed", range(12))
def test_an_accuracy_that_stays_at_chance_over_the_smaller_runs_is_fitted(seed):
    random = np.random.default_rng(seed)
    params = np.repeat([1e7, 3e7, 1e8, 3e8], 3)
    tokens = params * np.tile([5, 20, 80], 4)
    skill = 1 / (1 + (10 ** random.uniform(18.5, 20) / (6 * params * tokens)) ** random.uniform(0.7, 2))
    accuracy = random.binomial(10_000, 0.25 + 0.7 * skill) / 10_000
    points = pd.DataFrame({"params": params, "tokens": tokens, "accuracy": accuracy})
    run = sl_tracker.fit(points, metric="accuracy", ceiling=1, draws=100).predict(1e9, 8e10).iloc[0]
    assert 0.25 < run["score"] <= run["score_high"] <= 1
