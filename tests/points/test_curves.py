"""The curves table, and schedules as text."""

import numpy as np
import pandas as pd
import pytest

from sl_tracker.errors import InputError
from sl_tracker.points.curves import CURVE_COLUMNS, check_curves, no_curves, rates_by_run
from sl_tracker.points.schedules import SCHEDULES, named_rates, rates_of, schedule_text


def curve(**columns):
    rows = {"run": "a", "params": 1e6, "step": [10, 20, 40], "tokens": [1e4, 2e4, 4e4], "loss": [4, 3, 2.5]}
    return pd.DataFrame(rows | columns)


def as_text(rates):
    return schedule_text(range(1, len(rates) + 1), rates)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_usual_schedule_is_kept_in_few_corners(name):
    rates = named_rates(name, 20_000, 3e-4, 500, 0.2, 0.1)
    assert len(as_text(rates).split()) < 60
    assert rates_of(as_text(rates)) == pytest.approx(rates, abs=5.1e-4 * 3e-4)


@pytest.mark.parametrize("seed", range(5))
def test_any_schedule_is_kept(seed):
    random = np.random.default_rng(seed)
    rates = np.repeat(random.uniform(0, 1, 30), random.integers(1, 40, 30))
    rates[:100] *= np.linspace(0, 1, 100) ** 2
    assert rates_of(as_text(rates)) == pytest.approx(rates, abs=5.1e-4)


def test_wsd_warms_up_holds_and_decays_as_a_branch_does():
    rates = named_rates("wsd-linear", 10, 2.0, 2, 0.4, 0)
    assert rates.tolist() == [1, 2, 2, 2, 2, 2, 2, 1.5, 1, 0.5]


def test_given_rates_come_before_the_schedule_and_that_before_the_lr_column():
    logged = check_curves(curve(lr=[1.0, 1.0, 0.0]))
    assert rates_by_run(logged)["a"][[0, 19, 29, 39]].tolist() == [1, 1, 0.5, 0]
    written = check_curves(logged.assign(schedule="1:0.1 10:1"))
    assert rates_by_run(written)["a"][[0, 4, 39]].tolist() == [0.1, 0.5, 1]
    assert rates_by_run(written, {"a": [0.3] * 41})["a"].tolist() == [0.3] * 41


def test_a_table_keeps_its_rates_when_it_is_filtered_and_saved(tmp_path):
    curves = check_curves(curve(schedule="1:0.1 10:1 40:0"))
    curves[curves["step"] > 30].to_csv(tmp_path / "late.csv", index=False)
    late = check_curves(pd.read_csv(tmp_path / "late.csv"))
    assert list(late) == list(no_curves()) == list(CURVE_COLUMNS)
    assert rates_by_run(late)["a"].tolist() == rates_by_run(curves)["a"].tolist()


def test_rows_without_a_loss_or_before_training_are_passed_over():
    curves = check_curves(curve(step=[40, 0, 20], tokens=[4e4, 0, 2e4], loss=[2.5, 9, np.nan]))
    assert curves["step"].tolist() == [40]


@pytest.mark.parametrize(
    ("table", "schedules", "message"),
    [
        (curve().drop(columns="step"), None, "no column 'step'"),
        (curve(params="big"), None, "'params' must hold numbers"),
        (curve(params=np.nan), None, "'a' has params nan"),
        (curve(step=[1, 2, 1e12]), None, "has step 1e.12"),
        (curve(), None, "has no learning rates"),
        (curve(step=[10, 20, 20], lr=[1, 1, 0.1]), None, "two rates at one step"),
        (curve(schedule="cosine"), None, "a schedule is written like"),
        (curve(schedule="5:1 2:1"), None, "steps must rise"),
        (curve(), {"a": [1.0] * 39}, "has 39 rates, but the run goes on to step 40"),
        (curve(), {"a": [-1.0] * 40}, "finite rates of 0 or more"),
    ],
)
def test_bad_curves_are_refused(table, schedules, message):
    with pytest.raises(InputError, match=message):
        rates_by_run(check_curves(table), schedules)["a"]
