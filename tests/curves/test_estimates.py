"""Estimates of the annealed loss of runs that were never annealed."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sl_tracker
from sl_tracker.points.table import usable

# The trunks up to this size keep their branches.
ANNEALED_UP_TO = 1e6


@pytest.fixture(scope="module")
def rows(ladder_csv):
    rows = pd.read_csv(ladder_csv.with_name("ladder_curves.csv"))
    return rows[rows["phase"] != "cosine"]


def without_branches(rows, above=ANNEALED_UP_TO):
    return rows[(rows["params"] <= above) | (rows["phase"] == "trunk")]


def estimated(rows):
    points = sl_tracker.with_estimates(sl_tracker.read_points(rows), sl_tracker.load_curves(rows))
    return points, points[points["estimated"]] if "estimated" in points else points[:0]


def test_estimates_come_close_to_the_branches_that_were_taken_away_and_feed_the_law(rows):
    points, estimates = estimated(without_branches(rows))
    assert len(estimates) == 4 * rows.loc[rows["params"] > ANNEALED_UP_TO, "run"].nunique()
    for run, own in estimates.groupby("run"):
        real = rows[rows["annealed"] & (rows["run"] == run)].sort_values("tokens")
        between = np.interp(np.log(own["tokens"]), np.log(real["tokens"]), real["loss"])
        assert own["loss"].to_numpy() == pytest.approx(between, rel=0.06)
        assert own["loss_low"].iloc[0] < between[0] < own["loss_high"].iloc[0]
        assert (own["flops"] / own["tokens"]).tolist() == pytest.approx(
            [real.eval("flops / tokens").mean()] * 4
        )
    fed = len(usable(estimates))
    assert fed > 0 and sl_tracker.fit(points, draws=20).points["estimated"].sum() == len(estimates)
    assert f"{fed} of the {len(usable(points))} points are estimates" in str(
        sl_tracker.plan(sl_tracker.fit(points, draws=20), flops=1e17)
    )
    pd.testing.assert_frame_equal(
        sl_tracker.with_estimates(points, sl_tracker.load_curves(without_branches(rows))),
        points,
        check_like=True,
        check_dtype=False,
    )


def test_estimates_from_runs_of_another_kind_are_shown_but_not_used(rows):
    rows = without_branches(rows)
    _, estimates = estimated(
        rows.assign(loss=rows["loss"].where(rows["params"] <= ANNEALED_UP_TO, 0.8 * rows["loss"]))
    )
    assert len(estimates) and usable(estimates).empty
    assert estimates["left_out"].str.contains("a backtest with estimates missed by").any()


def test_decays_at_one_size_cannot_vouch_for_estimates_at_others(rows):
    _, estimates = estimated(without_branches(rows, above=rows["params"].min()))
    assert len(estimates) and usable(estimates).empty


def test_there_are_none_without_a_decay_to_learn_from_or_where_every_trunk_has_branches(rows):
    assert estimated(without_branches(rows, above=0))[1].empty
    assert estimated(rows)[1].empty


def test_the_commands_add_them_and_say_so(rows, cli, monkeypatch):
    monkeypatch.setattr("sl_tracker.report.png.write_png", lambda *_: None)
    without_branches(rows).to_csv("some.csv", index=False)
    source = "--csv", "some.csv", "--draws", 50
    assert "points are estimates" in cli("predict", *source, "--params", "30M", "--tokens", "300M").out
    assert "points are estimates" in cli("fit", *source, "--out", "out").out
    assert "Estimates for runs that were never annealed" in Path("out/report.html").read_text()
    assert pd.read_csv("out/tables/points.csv")["estimated"].sum() == len(
        estimated(without_branches(rows))[1]
    )
