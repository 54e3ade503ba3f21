import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sl_tracker
from benchmarks.forecast import score_law
from benchmarks.studies import delphis_own_split, overall, splits
from sl_tracker import Fit, InputError
from tests.fitting.simulate import BESIROGLU, grid, law

FORECAST = ["loss", "low", "high"]


@pytest.fixture(scope="module")
def ladder(ladder_csv):
    return sl_tracker.fit(ladder_csv)


def test_the_benchmark_keeps_its_figures(published_data):
    near, far = overall(score_law(splits(published_data))).to_dict("records")
    # A tenth above the figures in docs/benchmarks.md. Fits are seeded, so only a change of method moves them.
    assert near["error"] < 1.1 * 0.0075 and far["error"] < 1.1 * 0.019
    assert near["width"] < 1.1 * 0.068 and far["width"] < 1.1 * 0.111
    for scores in (near, far):
        assert scores["inside 95%"] >= 0.9
        assert (scores["inside 50%"], scores["inside 80%"]) == pytest.approx((0.5, 0.8), abs=0.15)
    assert score_law([delphis_own_split(published_data)])["error"][0] < 0.005


@pytest.mark.parametrize("name", ["default", "chinchilla"])
def test_intervals_hold_on_simulated_ladders(name):
    truth = law(np.array([1e8, 1e10]), np.array([1e10, 1e12]), **BESIROGLU)
    best = Fit.from_coefficients(**BESIROGLU).optimum(1e23).params
    hits, optimum_hits, widths = [], [], []
    for seed in range(25):
        fit = sl_tracker.fit(grid(noise=0.005, seed=seed), law=name, draws=200)
        forecast, optimum = fit.predict([1e8, 1e10], [1e10, 1e12]), fit.optimum(1e23)
        new_runs = truth * np.exp(np.random.default_rng(1000 + seed).normal(0, 0.005, 2))
        hits += list((forecast["low"] <= new_runs) & (new_runs <= forecast["high"]))
        optimum_hits.append(optimum.params_low <= best <= optimum.params_high)
        widths.append(forecast["high"][1] / forecast["low"][1])
    assert np.median(widths) < 1.2
    assert np.mean(hits) >= 0.9
    assert np.mean(optimum_hits) >= 0.85


def test_priors_do_not_drag_a_steep_noisy_law_from_another_domain():
    truth = {"E": 0.02, "A": 0.2 * 1e7**0.6, "B": 0.2 * 1e9**0.7, "alpha": 0.6, "beta": 0.7}
    fits = [sl_tracker.fit(grid(8, 6, noise=0.01, seed=seed, truth=truth), draws=20) for seed in range(8)]
    misses = [fit.predict(3e9, 3e11)["loss"][0] / law(3e9, 3e11, **truth) - 1 for fit in fits]
    assert np.abs(misses).mean() < 0.03


@pytest.mark.parametrize("factor", [0.7, 1.5])
def test_one_mistyped_loss_hardly_moves_the_forecast(factor):
    points = grid(noise=0.002)
    clean = sl_tracker.fit(points, draws=20).predict(1e10, 1e12)["loss"][0]
    points.loc[22, "loss"] *= factor
    assert sl_tracker.fit(points, draws=20).predict(1e10, 1e12)["loss"][0] == pytest.approx(clean, rel=0.005)


@settings(max_examples=8)
@given(st.integers(0, 1000), st.sampled_from(["default", "chinchilla"]))
def test_row_order_changes_nothing(seed, name):
    points = grid(noise=0.01, seed=seed)
    shuffled = points.sample(frac=1, random_state=seed)
    first, second = (
        sl_tracker.fit(rows, law=name, draws=50).predict(1e10, 1e12) for rows in (points, shuffled)
    )
    pd.testing.assert_frame_equal(first, second, check_exact=True)


@settings(max_examples=10)
@given(
    st.integers(0, 1000),
    *[st.sampled_from([1e-3, 0.6931, 1000.0])] * 3,
    st.sampled_from(["default", "chinchilla"]),
)
def test_units_change_nothing(seed, size_unit, token_unit, loss_unit, name):
    points = grid(noise=0.01, seed=seed)
    scaled = points.assign(
        **{n: points[n] * u for n, u in [("params", size_unit), ("tokens", token_unit), ("loss", loss_unit)]}
    )
    plain = sl_tracker.fit(points, law=name, draws=50).predict(1e10, 1e12)[FORECAST]
    other = sl_tracker.fit(scaled, law=name, draws=50).predict(1e10 * size_unit, 1e12 * token_unit)[FORECAST]
    assert other.to_numpy() / loss_unit == pytest.approx(plain.to_numpy(), rel=1e-3)


def test_the_seed_moves_the_interval_and_not_the_forecast():
    first, second = (
        sl_tracker.fit(grid(noise=0.01), seed=seed).predict(1e10, 1e12).iloc[0] for seed in (0, 1)
    )
    assert first["loss"] == second["loss"]
    assert first["high"] != second["high"]
    assert first["high"] == pytest.approx(second["high"], rel=0.01)


def test_loss_never_rises_with_size_or_tokens_in_any_draw(ladder):
    axis = np.geomspace(1e2, 1e16, 60)
    for losses in (ladder.surface(axis, 1e8), ladder.surface(1e6, axis)):
        assert (np.diff(losses, axis=1) <= 1e-12).all()


def test_intervals_widen_with_reach_and_far_runs_are_bets(ladder):
    factors = np.array([0.3, 1.4, 30, 1000])
    forecast = ladder.predict(17891328 * factors, 201326592 * factors)
    assert (forecast["high"] / forecast["low"])[forecast["reach_flops"] > 1].is_monotonic_increasing
    assert forecast["reach_params"].to_numpy() == pytest.approx(factors)
    assert list(forecast["bet"]) == [False, False, True, True]
    assert ladder.predict(100, 1e8)["bet"][0]


def test_the_optimum_is_the_least_prediction_at_its_budget_under_the_logged_cost(ladder):
    optimum = ladder.optimum("1e18")
    sizes = optimum.params * np.array([0.9, 1, 1.1])
    forecast = ladder.predict(sizes, 1e18 / ladder.cost(sizes))
    assert forecast["loss"].idxmin() == 1
    assert forecast.loc[1, FORECAST].tolist() == pytest.approx([optimum.loss, optimum.low, optimum.high])
    assert 1.03 < 1e18 / (6 * optimum.params * optimum.tokens) < 1.15
    assert optimum.params_low < optimum.params < optimum.params_high


def test_the_held_out_size_is_really_hidden(ladder, ladder_csv):
    points = pd.read_csv(ladder_csv)
    largest = points["params"] == points["params"].max()
    forecast = sl_tracker.fit(points[~largest], draws=20).predict(
        points["params"][largest], points["tokens"][largest]
    )
    misses = forecast["loss"].to_numpy() / points["loss"][largest] - 1
    assert ladder.holdout_error == pytest.approx(misses.abs().mean(), abs=1e-3)
    assert ladder.holdout_error < 0.024


def test_branches_of_a_trunk_are_resampled_together():
    points = grid(8, 12)
    points["loss"] *= np.exp(np.random.default_rng(0).normal(0, 0.01, 8))[pd.factorize(points["run"])[0]]
    together, apart = (
        sl_tracker.fit(rows, law="chinchilla") for rows in (points, points.drop(columns="run"))
    )
    assert together.errors["alpha"] > 1.5 * apart.errors["alpha"]


@pytest.mark.parametrize("study", ["porian_rw", "porian_owt2"])
def test_porians_exponent_is_reproduced(published_data, study):
    exponents = sl_tracker.fit(published_data / "porian.csv", study=study, draws=50).allocations
    assert list(exponents["method"]) == ["surface", "envelope", "isoflop"]
    assert exponents["exponent"].to_numpy() == pytest.approx(0.57, abs=0.03)


def test_a_law_that_was_given_claims_no_interval():
    forecast = Fit.published("hoffmann").predict("8B", "15T").iloc[0]
    assert forecast["loss"] == pytest.approx(1.949, abs=1e-3)
    assert np.isnan(forecast["low"]) and np.isnan(forecast["high"])


@pytest.mark.parametrize(
    ("params", "tokens", "message"),
    [
        (0, 1e9, "positive"),
        (np.nan, 1e9, "positive"),
        ("big", 1e9, "not a number"),
        ([], 1, "empty"),
        ([1, 2], [1, 2, 3], "2 params and 3 tokens"),
    ],
)
def test_bad_sizes_are_refused(ladder, params, tokens, message):
    with pytest.raises(InputError, match=message):
        ladder.predict(params, tokens)


def test_priors_let_go_of_a_real_vision_ladder():
    # Error rates from examples/vision_ladder.py, which fall eight times faster than a language model's loss.
    errors = {
        1690: [0.2194, 0.1725, 0.1376, 0.1155],
        3178: [0.1876, 0.1211, 0.0882, 0.0660],
        6220: [0.1258, 0.0863, 0.0603, 0.0430],
        11788: [0.1024, 0.0651, 0.0457, 0.0317],
        25690: [0.0814, 0.0534, 0.0361, 0.0253],
    }
    rows = [(size, size, 16_000 * 2**i, error) for size, row in errors.items() for i, error in enumerate(row)]
    fit = sl_tracker.fit(pd.DataFrame(rows, columns=["run", "params", "tokens", "loss"]))
    assert fit.holdout_error < 0.06
    larger = fit.predict(54_730, 256_000).iloc[0]
    assert larger["low"] < 0.0179 < larger["high"]


def test_a_named_law_that_flattens_far_too_soon_still_holds_the_truth(published_data):
    scores = score_law(splits(published_data, ["delphi"]), "chinchilla")
    assert (scores["error"] > 0.1).all() and (scores["inside 95%"] == 1).all()
