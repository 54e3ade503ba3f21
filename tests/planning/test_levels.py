"""Intervals at any level, and in compute."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sl_tracker
from sl_tracker.fitting.intervals import describe_in_compute, in_compute


@given(st.floats(0.05, 0.99))
def test_an_interval_holds_its_share_of_the_draws(fitted, level):
    run, draws = fitted.predict(7e9, 2e11, level=level).iloc[0], fitted.surface(7e9, 2e11)[1:]
    assert run["level"] == level
    assert level - 0.011 <= ((run["low"] <= draws) & (draws <= run["high"])).mean() <= level + 0.06


def test_every_answer_takes_the_level(fitted):
    wide, narrow = (fitted.optimum(1e22, level=level) for level in (0.95, 0.5))
    plan = sl_tracker.plan(fitted, flops=1e22, level=0.5)
    for name in ("", "params_", "tokens_", "compute_"):
        low, high = f"{name}low", f"{name}high"
        assert getattr(wide, low) < getattr(narrow, low) < getattr(narrow, high) < getattr(wide, high)
        assert [getattr(plan, low), getattr(plan, high)] == pytest.approx(
            [getattr(narrow, low), getattr(narrow, high)], rel=1e-4
        )
    goals = [sl_tracker.plan(fitted, loss=2.3, level=level).flops_high for level in (0.5, 0.9)]
    assert goals[0] < goals[1]


@pytest.mark.parametrize(
    "words",
    [
        ("predict", "--study", "a", "--params", "7B", "--tokens", "1T", "--score", "accuracy"),
        ("plan", "--study", "a", "--score", "accuracy=0.5", "--params", "1B", "3B"),
        ("compare",),
    ],
)
def test_commands_name_the_level_that_they_used(cli, make_study, words):
    for name, seed in (("a", 0), ("b", 1)):
        runs = make_study(name, seed=seed)
        runs.assign(accuracy=0.25 + 0.7 / (1 + (runs["loss"] / 2.6) ** 5)).to_csv(
            "runs.csv", mode="a", header=not seed, index=False
        )
    printed = cli(*words, "--csv", "runs.csv", "--draws", 50, "--level", 0.8).out
    assert set(re.findall(r"\((\d+%)[:)]", printed)) == {"80%"}


@pytest.mark.parametrize("level", [80, 0, 1, -0.5, np.nan, "high", None, True, [0.5]])
def test_a_level_that_is_no_fraction_is_refused(fitted, level):
    with pytest.raises(sl_tracker.InputError, match=r"level is a fraction .* such as 0\.8 for 80%"):
        fitted.predict(1e9, 1e10, level=level)
    with pytest.raises(sl_tracker.InputError, match="level is a fraction"):
        sl_tracker.plan(fitted, flops=1e22, level=level)


def test_a_level_needs_enough_draws(fitted):
    with pytest.raises(
        sl_tracker.InputError, match=r"99\.9% interval takes at least 1,000 .* at most 0\.99$"
    ):
        fitted.ridge(1e22, level=0.999)
    typed = sl_tracker.Fit.published("besiroglu").predict(1e9, 1e10, level=0.999)
    assert typed[["low", "compute_low", "compute_high"]].isna().all(axis=None)


@pytest.mark.parametrize("flops", [1e18, 1e21])
def test_the_ridge_reaches_the_ends_at_those_multiples_of_the_compute(fitted, flops):
    best = fitted.optimum(flops, level=0.8)
    losses = fitted.ridge([flops * best.compute_low, flops * best.compute_high])["loss"]
    assert best.compute_low < 1 < best.compute_high
    assert losses.tolist() == pytest.approx([best.high, best.low], rel=1e-3)


@pytest.mark.parametrize(("law", "growth"), [("tied", (0.5, 0.5)), ("params", (1, 0)), ("flops", (0, 1))])
def test_any_run_scaled_by_those_multiples_reaches_the_ends(make_study, law, growth):
    fit = sl_tracker.fit(make_study(), law=law, draws=50)
    run = fit.predict(3e8, 1e11, level=0.5).iloc[0]
    multiples = np.array([run["compute_low"], run["compute_high"]])
    scaled = fit.predict(3e8 * multiples ** growth[0], 1e11 * multiples ** growth[1])
    assert scaled["loss"].tolist() == pytest.approx([run["high"], run["low"]], rel=1e-3)


def test_an_end_under_the_floor_is_worth_any_compute(fitted):
    worth = in_compute(fitted.surface, np.array([2.5]), np.array([1e-9]), np.array([2.6]))
    assert worth["compute_high"].item() == np.inf
    assert (
        describe_in_compute(0.3, np.inf)
        == "as if 0.3× the compute at worst, and at best beyond the law's floor"
    )
    assert describe_in_compute(0.022, 8.6e7) == "as if 0.022× to over 1,000× the compute"
    assert describe_in_compute(0.7, 1.6) == "as if 0.7× to 1.6× the compute"
    assert describe_in_compute(0.996, 1.014) == "as if 0.996× to 1.01× the compute"
