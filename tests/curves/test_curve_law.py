import numpy as np
import pandas as pd
import pytest

import sl_tracker
from benchmarks import curve_studies
from benchmarks.curves import MPL_FITTED, constant_and_shortest_cooldown, misses
from sl_tracker import InputError, Schedule, TooFewPoints
from sl_tracker.curves.fitting import fit_split_curves
from sl_tracker.curves.form import Coefficients, Positions, _noise_left
from tests.curves.simulated import PEAK, evaluations, ladder, true_loss, wsd


@pytest.fixture(scope="module")
def law():
    return sl_tracker.fit_curves(*ladder())


@pytest.fixture(scope="module")
def one_size():
    return sl_tracker.fit_curves(*ladder((1e8,)))


def rates_of(schedule):
    return schedule.at(np.arange(1, schedule.length + 1))


UNSEEN = {
    "cosine": wsd(8000, 1, "cosine"),
    "linear": wsd(6000, 0.6, "linear"),
    "longer": wsd(24_000),
    "a step down": Schedule([0, 100, 4000, 4001, 8000], np.array([0, 1, 1, 0.3, 0.3]) * PEAK),
    "warmed up again": Schedule([0, 100, 3000, 4000, 4200, 8000], np.array([0, 1, 1, 0.1, 1, 1]) * PEAK),
}


@pytest.mark.parametrize("name", [name for name in UNSEEN if name != "warmed up again"])
def test_an_unseen_schedule_is_forecast_within_its_interval(one_size, name):
    steps = np.linspace(1000, UNSEEN[name].length, 8).astype(int)
    found, real = (
        one_size.predict(schedule=rates_of(UNSEEN[name]), steps=steps),
        true_loss(1e8, UNSEEN[name], steps),
    )
    assert list(found) == ["step", "tokens", "loss", "low", "high"]
    assert abs(found["loss"] / real - 1).mean() < 0.005
    assert ((found["low"] < real) & (real < found["high"])).all()


def test_the_loss_rises_again_when_the_rate_does(one_size):
    low, risen = one_size.predict(schedule=UNSEEN["warmed up again"], steps=[4000, 4400])["loss"]
    assert risen > 1.005 * low


def test_a_larger_size_is_forecast_with_an_interval_that_grows_with_its_reach(law):
    widths = []
    for params in (4e8, 2e9, 2e10):
        (found,) = law.predict(params=params, schedule=wsd(8000), steps=[8000]).to_dict("records")
        assert found["low"] < true_loss(params, wsd(8000), [8000])[0] < found["high"]
        widths.append(found["high"] / found["low"] - 1)
    assert widths[0] < 0.01 and widths[0] < widths[1] < widths[2] < 0.2


def test_a_curve_that_stops_flattening_past_the_fitted_steps_stays_in_its_interval(one_size):
    last, later = true_loss(1e8, wsd(24_000, 0), [8000, 24_000])
    found = one_size.predict(schedule=wsd(24_000, 0), steps=[24_000]).iloc[0]
    assert found["low"] < last - 1.3 * (last - later) < later < found["high"]


def test_every_step_of_a_long_schedule_can_be_asked_for_in_any_order(one_size):
    steps, schedule = np.arange(8000, 0, -1), UNSEEN["a step down"]
    every, some = (one_size.predict(schedule=schedule, steps=each) for each in (steps, steps[:7500:97]))
    assert np.isfinite(every[["loss", "low", "high"]]).all(axis=None)
    assert np.allclose(every[:7500:97], some, rtol=0.001)


def test_a_rate_that_never_settles_does_not_swell_the_fit():
    rates = PEAK * np.random.default_rng(0).uniform(0.5, 1, 4000)
    table = evaluations("jitter", 1e8, wsd(4000, 0), range(100, 4001))
    assert len(sl_tracker.fit_curves(table, {"jitter": rates}).groups[0].residuals) <= 600


def test_a_difference_is_surer_than_either_loss(law):
    change, low, high = law.difference(params=2e9, schedule=wsd(8000), baseline=wsd(8000, 0))
    real = true_loss(2e9, wsd(8000), [8000]) / true_loss(2e9, wsd(8000, 0), [8000]) - 1
    assert low < real[0] < high < 0 and low < change < high
    alone = law.predict(params=2e9, schedule=wsd(8000), steps=[8000]).iloc[0]
    assert high - low < (alone["high"] / alone["low"] - 1) / 2


def test_a_run_that_goes_on_keeps_its_own_luck():
    table, schedules = ladder((1e8,))
    lucky = evaluations("lucky", 1e8, wsd(4000, 0), range(200, 4001, 200))
    law = sl_tracker.fit_curves(
        pd.concat([table, lucky.assign(loss=lucky["loss"] * 0.99)]), schedules | {"lucky": wsd(4000, 0)}
    )
    found = law.predict(run="lucky", schedule=law.schedule_of("lucky").annealed(4000, 5000), steps=[5000])
    assert found["loss"][0] == pytest.approx(0.99 * true_loss(1e8, wsd(5000), [5000])[0], rel=0.003)


def test_units_and_the_order_of_rows_change_nothing(one_size):
    table, schedules = ladder((1e8,))
    table = table.sample(frac=1, random_state=0).assign(loss=lambda rows: rows["loss"] / 3, params=7.0e3)
    other = sl_tracker.fit_curves(table, {run: 50 * rates_of(each) for run, each in schedules.items()})
    found = other.predict(schedule=50 * rates_of(UNSEEN["cosine"]))
    assert np.allclose(3 * found["loss"], one_size.predict(schedule=UNSEEN["cosine"])["loss"], rtol=1e-4)


def test_logged_rates_serve_in_place_of_schedules(one_size):
    table, schedules = ladder((1e8,))
    rates = [schedules[run].at(step) for run, step in zip(table["run"], table["step"], strict=True)]
    found = sl_tracker.fit_curves(table.assign(lr=np.array(rates))).predict(schedule=wsd(8000), steps=[8000])
    assert found["loss"][0] == pytest.approx(true_loss(1e8, wsd(8000), [8000])[0], rel=0.003)


def test_spikes_and_failed_runs_do_not_bend_the_law(law):
    table, schedules = ladder()
    table, steps = table.copy(), np.arange(200, 8001, 200)
    table.loc[5::37, "loss"] *= 1.3
    blown, stuck = (evaluations(run, 4e8, wsd(8000), steps) for run in ("blown", "stuck"))
    blown.loc[20:, "loss"], stuck["loss"] = [6.0] * 10 + [np.inf] * 10, 7.0
    spoiled = sl_tracker.fit_curves(
        pd.concat([table, blown, stuck]), schedules | dict.fromkeys(["blown", "stuck"], wsd(8000))
    )
    assert spoiled.left_out == {
        "blown": "it diverged after step 4,000",
        "stuck": "its loss is far above that of the other runs",
    }
    before, after = (each.predict(params=4e8, schedule=wsd(8000))["loss"][20:] for each in (law, spoiled))
    assert np.allclose(before, after, rtol=0.004)


def test_a_study_that_is_split_into_groups_forecasts_as_well(monkeypatch):
    monkeypatch.setattr("sl_tracker.curves.fitting._GROUP_CELLS", 50)
    law = sl_tracker.fit_curves(*ladder())
    assert len(law.groups) > 2
    for params in (2e7, 4e8, 1e9):
        found = law.predict(params=params, schedule=wsd(8000), steps=[8000]).iloc[0]
        assert found["low"] < true_loss(params, wsd(8000), [8000])[0] < found["high"] < 1.05 * found["low"]


@pytest.mark.parametrize("name", UNSEEN)
def test_the_spans_give_the_sum_over_every_step(law, name):
    schedule, c = UNSEEN[name], Coefficients(*law.theta)
    steps, rates = np.linspace(150, schedule.length, 30).astype(int), rates_of(schedule) / PEAK
    share, exact = 1 / (1 + np.exp(-c.slow_share)), []
    for step in steps:
        own = rates[:step]
        lags = np.cumsum(own[::-1])[::-1]
        fast, slow = np.exp(c.fast_speed) * own**c.fast_speed_by_rate * lags, np.exp(c.slow_speed) * lags
        exact.append(
            (1 - share) * np.diff(own, prepend=0) @ (fast / (1 + fast))
            + share * np.diff(own ** np.exp(c.slow_power), prepend=0) @ (slow / (1 + slow))
        )
    at = Positions.of(schedule, steps, 1.0 * steps, run=0, size=0, peak=0)
    # The noise is a few percent of the loss, so this is a few hundredths of a percent.
    assert abs(_noise_left(c, at) - exact).max() < 0.01


@pytest.mark.parametrize(
    ("question", "complaint"),
    [
        ({"params": 1e9}, "has 100M parameters|have 100M parameters"),
        ({"params": -1}, "params must be one number"),
        ({"schedule": wsd(8000).rates * 100}, "cannot tell what so different a rate does"),
        ({"schedule": [1e-3, np.nan]}, "finite numbers"),
        ({"schedule": [0, 0]}, "not all 0"),
        ({"schedule": "cosine"}, "list of finite numbers"),
        ({"steps": [8001]}, "from 1 to 8,000"),
        ({"steps": [0]}, "from 1 to 8,000"),
        ({"steps": [1.5]}, "whole numbers"),
        ({"level": 95}, "between 0 and 1"),
        ({"run": "nobody"}, "no such curve"),
    ],
)
def test_what_the_curves_cannot_tell_is_refused(one_size, question, complaint):
    with pytest.raises(InputError, match=complaint):
        one_size.predict(**{"schedule": wsd(8000)} | question)


def test_a_decay_is_refused_until_a_curve_has_one():
    table, schedules = ladder((1e8,))
    law = sl_tracker.fit_curves(table[table["run"].str.startswith("constant")], schedules)
    assert len(law.predict(schedule=wsd(8000), steps=[6400])) == 1
    with pytest.raises(InputError, match="no curve has a decay"):
        law.predict(schedule=wsd(8000), steps=[8000])


def test_bad_curves_get_a_clear_error():
    table, schedules = ladder((1e8,))
    for rows, given, complaint in (
        (table, None, "no learning rates"),
        (table, [1e-3], "must map"),
        (table, dict.fromkeys(schedules, wsd(1000)), "has 1,000 rates, but the run goes on"),
        (pd.concat([table, table.assign(loss=3.0)]), schedules, "two losses at step 200"),
        (table.assign(params=table["step"]), schedules, "several sizes"),
        (table.assign(study=table["run"]), schedules, "3 studies"),
    ):
        with pytest.raises(InputError, match=complaint):
            sl_tracker.fit_curves(rows, given)
    for count in (0, 5):
        with pytest.raises(TooFewPoints):
            sl_tracker.fit_curves(table.head(count), schedules)


def test_the_ladders_cosine_run_is_forecast_from_its_trunks_and_branches(ladder_csv):
    table = pd.read_csv(ladder_csv.with_name("ladder_curves.csv"))
    law = sl_tracker.fit_curves(table[table["phase"] != "cosine"])
    real = table[table["run"] == "cosine-d128x4-s0-6144"].iloc[2:]
    cosine = Schedule.standard(6144, peak=0.004, warmup=128, decay=1, shape="cosine")
    found, real = law.predict(params=851_968, schedule=cosine, steps=real["step"]), real["loss"].to_numpy()
    assert abs(found["loss"] / real - 1).max() < 0.02
    assert ((found["low"] < real) & (real < found["high"])).all()


@pytest.mark.parametrize(
    ("file", "study", "most"), [("mpl", "mpl_100m", 0.001), ("schaipp", "rerun_124m at 0.001", 0.002)]
)
def test_published_schedules_are_forecast(published_data, file, study, most):
    curves = curve_studies.studies(published_data, file)[study]
    fitted = MPL_FITTED if file == "mpl" else constant_and_shortest_cooldown(curves)
    law = fit_split_curves([each for each in curves if each.run in fitted])
    error, _, _, held, _ = misses(law, [each for each in curves if each.run not in fitted]).mean(axis=0)
    assert error < most and held > 0.9


def test_mistakes_that_would_give_a_plausible_curve_are_refused(ladder_csv):
    curves = sl_tracker.load_curves(ladder_csv.with_name("ladder_curves.csv"))
    law = sl_tracker.fit_curves(curves)
    few = Schedule.standard(16, peak=law.peak_rate(1e7))
    with pytest.raises(InputError, match="so few, large steps"):
        law.predict(params="10M", schedule=few, tokens_per_step="12M")
    with pytest.raises(InputError, match="total seen so far"):
        sl_tracker.fit_curves(curves.assign(tokens=16_384))
    with pytest.raises(InputError, match="whole number of steps"):
        Schedule.standard(1000, warmup=0.05)
