import numpy as np
import pandas as pd
import pytest

import sl_tracker
from benchmarks.curve_studies import evaluations_until_caught, laws_of_smaller_runs, part_way, studies
from sl_tracker.analysis.watch import Watch, watch_trunk
from sl_tracker.curves.constants import LEARNT
from sl_tracker.curves.running import MAX_EVALUATIONS, follow
from sl_tracker.points.curves import check_curves, no_curves
from sl_tracker.points.schedules import schedule_text
from tests.curves.simulated import evaluations, ladder, true_loss, wsd

# The big run is five times larger than any other, and three times longer.
SIZE, PLAN = 2e9, wsd(24_000)
FINAL = true_loss(SIZE, PLAN, [PLAN.length])[0]
NO_POINTS = sl_tracker.read_points(pd.DataFrame({"params": [1e6], "tokens": [1e9], "loss": [3.0]}))


@pytest.fixture(scope="module")
def law():
    return sl_tracker.fit_curves(*ladder())


def text_of(schedule):
    return schedule_text(schedule.steps.clip(1), schedule.rates)


def big(factor=1.0, at=slice(None), steps=range(400, 16_001, 400)):
    rows = evaluations("big", SIZE, PLAN, steps)
    rows.loc[rows.index[at], "loss"] *= factor
    known = {"schedule": text_of(wsd(steps[-1], 0)), "plan": text_of(PLAN)}
    return check_curves(rows.assign(name="big", run_id="big", running=True, **known))


def watched(law, rows):
    return watch_trunk(rows, no_curves(), law)


def test_a_healthy_trunk_past_the_others_tokens_has_a_forecast_that_narrows_and_holds(law):
    trunk = watched(law, big())
    rows = trunk.evaluations
    assert np.allclose(rows["expected"][2:], rows["loss"][2:], rtol=0.005)
    assert not rows["off_track"].any()
    assert ((rows["final_low"] < FINAL) & (rows["final_high"] > FINAL)).all()
    widths = rows["final_high"] / rows["final_low"] - 1
    assert widths.is_monotonic_decreasing and widths.iloc[-1] < widths[0] / 1.2
    assert trunk.status.name == "on track" and "annealed, after 24B tokens" in trunk.status.finding


def test_a_lasting_excess_is_flagged_stays_flagged_and_enters_the_forecast(law):
    trunk = watched(law, big(1.015, slice(15, None)))
    rows = trunk.evaluations
    assert rows.index[rows["off_track"]].tolist() == list(range(16, 40))
    assert trunk.status.serious
    last = rows.iloc[-1]
    assert last["final_low"] < FINAL < 1.015 * FINAL < last["final_high"]
    assert last["final"] == pytest.approx(1.015 * FINAL, rel=0.007)


def test_a_trunk_that_recovers_is_on_track_again(law):
    rows = watched(law, big(1.03, slice(15, 25))).evaluations
    assert rows.index[rows["off_track"]].tolist() == list(range(16, 25))


def test_a_slow_drift_is_flagged(law):
    assert watched(law, big(np.linspace(1, 1.04, 25), slice(15, None))).status.serious


def test_a_run_that_was_wrong_from_the_start_is_flagged(law):
    assert watched(law, big(1.1)).evaluations["off_track"].iloc[1:].all()


@pytest.mark.parametrize("factor", [0.9, 1.2])
def test_one_spike_is_not_an_alarm_and_is_not_learnt_from(law, factor):
    rows = watched(law, big(factor, slice(20, 21))).evaluations
    assert not rows["off_track"].any()
    without = watched(law, big().drop(20)).evaluations
    assert np.allclose(rows["final"].drop(20), without["final"], rtol=1e-5)
    assert watched(law, big(factor, slice(39, None))).status.name == "not judged"


def test_a_trunk_far_below_the_law_is_noted_but_is_not_serious(law):
    trunk = watched(law, big(0.85))
    assert (trunk.status.name, trunk.status.serious) == ("ahead of track", False)
    assert trunk.evaluations["final"].iloc[-1] == pytest.approx(0.85 * FINAL, rel=0.01)


@pytest.mark.parametrize("loss", [np.nan, np.inf])
@pytest.mark.parametrize("has_law", [True, False])
def test_divergence_is_flagged_at_once_and_has_no_forecast(law, loss, has_law):
    trunk = watched(law if has_law else None, big(loss, slice(39, None)))
    assert trunk.status.name == "off track" and "should end" not in trunk.status.finding


def test_with_no_law_for_its_size_only_a_climb_is_flagged():
    one_size = sl_tracker.fit_curves(*ladder((1e8,)))
    status = watched(one_size, big()).status
    assert status.name == "not judged" and "add curves of other sizes" in status.advice
    assert watched(one_size, big(1.05, slice(38, None))).status.serious


def test_with_no_decay_to_learn_from_a_trunk_is_judged_but_its_end_is_not_forecast():
    table, schedules = ladder()
    trunk = watched(sl_tracker.fit_curves(table[table["run"].str.startswith("constant")], schedules), big())
    assert trunk.status.name == "on track"
    assert trunk.evaluations["final"].isna().all() and trunk.future["step"].max() < 20_000


def test_a_trunks_own_branch_narrows_its_forecast(law):
    branch = evaluations("big @ 12B", SIZE, wsd(12_000), [12_000])
    branch = check_curves(branch.assign(trunk="big", schedule=text_of(wsd(12_000))))
    alone, helped = (watch_trunk(big(), each, law).evaluations.iloc[-1] for each in (no_curves(), branch))
    assert alone["final_low"] < helped["final_low"] < FINAL < helped["final_high"]
    assert helped["final_high"] - helped["final_low"] < alone["final_high"] - alone["final_low"]


def test_smaller_trunks_that_still_run_are_learnt_from_even_with_no_rates():
    table = ladder()[0].query("run.str.startswith('constant')")
    small = check_curves(table.assign(name=table["run"], run_id=table["run"], running=True))
    curves = pd.concat([small, big().assign(schedule="", plan="")], ignore_index=True)
    statuses = Watch.of(curves, NO_POINTS, None, set(curves["run_id"])).statuses
    assert (statuses["big"].name, statuses["constant 2e+07"].name) == ("on track", "not judged")


def test_a_long_history_is_thinned_but_keeps_its_end(law):
    rows = watched(law, big(steps=range(10, 16_001, 10))).evaluations
    assert len(rows) <= MAX_EVALUATIONS + 1
    assert rows["step"].iloc[-2:].tolist() == [15_990, 16_000]


def test_the_largest_gemstones_are_forecast_and_a_small_excess_is_caught(published_data):
    cases = laws_of_smaller_runs(studies(published_data, "gemstones")["gemstones"], 3, LEARNT)
    for _, (trunk, branches, law) in zip(range(3), cases, strict=False):
        final = follow(law, part_way(trunk, branches[-1], 0.25)).future.iloc[-1]
        assert final["low"] < branches[-1].loss[-1] < final["high"] < 1.03 * final["low"]
        assert not follow(law, trunk).evaluations["off_track"].any()
        assert evaluations_until_caught(law, trunk, 80, 0.015) <= 8
