"""The curves table, and schedules as text."""

import numpy as np
import pandas as pd
import pytest

from sl_tracker.errors import InputError
from sl_tracker.points.curves import CURVE_COLUMNS, check_curves, corners_by_run, no_curves
from sl_tracker.points.schedules import DECAY_SHAPES, corners_of, schedule_text


def curve(**columns):
    rows = {"run": "a", "params": 1e6, "step": [10, 20, 40], "tokens": [1e4, 2e4, 4e4], "loss": [4, 3, 2.5]}
    return pd.DataFrame(rows | columns)


def as_text(rates):
    return schedule_text(range(1, len(rates) + 1), rates)


def every_rate(steps, rates):
    return np.interp(np.arange(1, steps[-1] + 1), steps, rates)


def rates_of(text):
    return every_rate(*corners_of(text))


def rates_by_run(curves, schedules=None):
    return {run: every_rate(*corners) for run, corners in corners_by_run(curves, schedules).items()}


@pytest.mark.parametrize("shape", DECAY_SHAPES.values())
def test_a_usual_schedule_is_kept_in_few_corners(shape):
    rates = 3e-4 * np.r_[np.linspace(0, 1, 500), np.ones(9000), [shape(i / 4000) for i in range(4000)]]
    assert len(as_text(rates).split()) < 60
    assert rates_of(as_text(rates)) == pytest.approx(rates, abs=5.1e-4 * 3e-4)


@pytest.mark.parametrize("seed", range(5))
def test_any_schedule_is_kept(seed):
    random = np.random.default_rng(seed)
    rates = np.repeat(random.uniform(0, 1, 30), random.integers(1, 40, 30))
    rates[:100] *= np.linspace(0, 1, 100) ** 2
    assert rates_of(as_text(rates)) == pytest.approx(rates, abs=5.1e-4)


def test_labelled_branches_become_runs_that_share_the_rates_of_their_trunk():
    trunk = curve(lr=[0.5, 1, 1])
    branch = curve(step=[25, 28, 30], lr=[0.5, 0.2, 0], end_step=30)
    curves = check_curves(pd.concat([branch, trunk, curve(run="cosine", lr=[1, 0.5, 0], end_step=40)]))
    runs = curves.groupby("run")[["trunk", "fork_step"]].first().fillna(0)
    assert runs.to_records().tolist() == [("a", "a", 0), ("a @ 30", "a", 20), ("cosine", "cosine", 0)]
    assert rates_by_run(curves)["a @ 30"][[9, 14, 19, 24, 29]].tolist() == [0.5, 0.75, 1, 0.5, 0]
    pd.testing.assert_frame_equal(check_curves(curves), curves)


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


def test_a_row_without_a_loss_gives_its_rate_and_one_before_training_is_dropped():
    curves = check_curves(curve(step=[40, 0, 20], tokens=[4e4, 0, None], loss=[2.5, 9, None], lr=[0, 0, 1]))
    assert curves["step"].tolist() == [20, 40]
    assert rates_by_run(curves)["a"][29] == 0.5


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
