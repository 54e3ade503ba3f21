import re

import numpy as np
import pandas as pd
import pytest

import sl_tracker
from sl_tracker import Fit
from tests.fitting.simulate import BESIROGLU, grid, law


def found(points, **options):
    return {each.name: each for each in sl_tracker.fit(points, draws=200, **options).diagnostics}


@pytest.mark.parametrize("seed", range(4))
def test_a_sound_ladder_raises_nothing(seed):
    assert found(grid(noise=0.001, seed=seed)) == {}


def test_the_example_ladder_passes_its_checks(ladder_csv):
    diagnostics = found(ladder_csv)
    assert not any(each.serious for each in diagnostics.values())
    assert {"arc", "seed_noise"} <= set(diagnostics)


def test_an_arc():
    points = grid(8, 6, noise=0.001)
    points["loss"] *= 1 + 0.02 * np.sin(1.5 * np.log(points["params"]))
    assert "arc" in found(points)


def test_an_outlier_is_named_with_its_direction():
    points = grid(noise=0.001)
    points.loc[14, ["run", "loss"]] = "spiked", points.loc[14, "loss"] * 1.08
    named = re.search(r"misses spiked at 10B tokens by [−-]([\d.]+)%", found(points)["outlier"].finding)
    assert float(named[1]) == pytest.approx(100 * (1 - 1 / 1.08), abs=0.3)


@pytest.mark.parametrize("name", ["default", "chinchilla"])
def test_one_ratio_cannot_place_the_optimum_but_forecasts_along_it(name):
    params = np.geomspace(1e7, 1e9, 12)
    loss = law(params, 20 * params, **BESIROGLU) * np.exp(np.random.default_rng(0).normal(0, 0.001, 12))
    fit = sl_tracker.fit(pd.DataFrame({"params": params, "tokens": 20 * params, "loss": loss}), law=name)
    assert fit.diagnostics[0].serious
    assert "about 20 tokens per parameter" in fit.diagnostics[0].finding
    along = fit.predict(1e10, 2e11).iloc[0]
    assert along["low"] < law(1e10, 2e11, **BESIROGLU) < along["high"]
    optimum = fit.optimum(1e22)
    assert optimum.params_low < Fit.from_coefficients(**BESIROGLU).optimum(1e22).params < optimum.params_high
    assert optimum.params_high > 4 * optimum.params_low


def test_a_variable_with_no_effect():
    diagnostic = found(grid(noise=0.003, truth=BESIROGLU | {"B": 1e-3}))["unidentified"]
    assert diagnostic.serious and "token budget has no clear effect" in diagnostic.finding


def test_few_sizes_and_budgets():
    diagnostics = found(grid(sizes=2, budgets=3, noise=0.001))
    assert diagnostics["few_params"].serious and diagnostics["few_points"].serious
    assert not diagnostics["few_tokens"].serious


def test_an_exact_fit_through_few_points_still_has_a_wide_interval():
    fit = sl_tracker.fit(grid(sizes=3, budgets=2, noise=0.005).iloc[1:], law="chinchilla")
    forecast, optimum = fit.predict(1e10, 1e12).iloc[0], fit.optimum(1e23)
    assert forecast["high"] / forecast["low"] > 1.1
    assert optimum.params_high / optimum.params_low > 3


def test_seed_noise_is_measured():
    points = pd.concat(
        [grid(noise=0.01, seed=seed).assign(run=lambda t, s=seed: t["run"] + f"s{s}") for seed in range(6)]
    )
    scatter = re.search(r"scatter by (.*?)%", found(points)["seed_noise"].finding)
    assert float(scatter[1]) == pytest.approx(1, abs=0.15)


def test_a_loose_floor():
    shallow = {"E": 0.5, "A": 5, "B": 6, "alpha": 0.08, "beta": 0.08}
    ladders = [grid(noise=0.005, seed=seed, truth=shallow) for seed in range(8)]
    assert sum("floor" in found(points, law="chinchilla") for points in ladders) >= 6
    assert "floor" not in found(grid(noise=0.001), law="chinchilla")


def test_two_validation_sets_mixed_up():
    points = grid(8, 6, noise=0.002)
    points["loss"] *= np.exp(np.random.default_rng(0).choice([-0.2, 0.2], len(points)))
    assert any(each.serious for each in found(points).values())


def test_a_largest_size_off_the_trend():
    points = grid(noise=0.001)
    points.loc[points["params"] > 9e8, "loss"] *= 1.15
    assert found(points)["backtest"].serious


def test_an_optimum_that_no_run_is_near():
    assert "optimum_outside" in found(grid(noise=0.001, truth=BESIROGLU | {"A": 10, "B": 20000}))


def test_reading_a_fit_fits_nothing_again(ladder_csv, monkeypatch):
    fit = sl_tracker.fit(ladder_csv, draws=20)
    monkeypatch.delattr("sl_tracker.fitting.regression.solve")
    assert fit.diagnostics
    assert all(str(found) in str(fit) for found in fit.diagnostics)


@pytest.mark.parametrize("column", ["params", "tokens"])
def test_levels_that_lie_close_together_fail_the_checks(column):
    points = grid(noise=0.002)
    close = points.assign(**{column: points[column].min() ** 0.9 * points[column] ** 0.1})
    assert found(close)[f"few_{column}"].serious
    assert f"few_{column}" not in found(points)
