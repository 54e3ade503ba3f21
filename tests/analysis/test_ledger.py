import json
from pathlib import Path

import pandas as pd
import pytest

import sl_tracker
from sl_tracker.analysis import ledger as ledgers
from sl_tracker.analysis.ledger import (
    History,
    Publication,
    drift_of_optimum,
    drift_of_points,
    empty_ledger,
    new_entries,
)
from sl_tracker.sources.reading import read_points

EARLIER = [Publication("first", 100.0), Publication("second", 200.0)]


@pytest.fixture(scope="module")
def points(ladder_csv):
    """The largest size is logged after the second analysis, and the next largest after the first."""
    rows = read_points(ladder_csv)
    logged_at = rows["params"].map({17891328: 250.0, 6422528: 150.0}).fillna(50.0)
    ids = rows.index.astype(str)
    return rows.assign(logged_at=logged_at, run_id=ids, name=ids, experiment_id="1")


@pytest.fixture(scope="module")
def fits(points):
    return {name: sl_tracker.fit(points[points["logged_at"] < at], draws=50) for name, at, _ in EARLIER}


def test_each_point_is_scored_by_the_analysis_published_before_it_existed(points, fits):
    entries = new_entries(points, History(EARLIER, empty_ledger(), fits.get))
    assert list(entries) == list(empty_ledger())
    assert entries["analysis_id"].tolist() == ["first"] * 5 + ["second"] * 5
    for name, rows in entries.groupby("analysis_id"):
        forecast = fits[name].predict(rows["params"], rows["tokens"])
        assert rows["forecast"].tolist() == forecast["loss"].tolist()
    assert new_entries(points, History(EARLIER, entries, fits.get)).empty


def test_a_fit_gets_no_credit_for_points_that_it_saw_whatever_the_clocks_say(points, fits):
    entries = new_entries(points.assign(logged_at=999.0), History(EARLIER, empty_ledger(), fits.get))
    assert set(entries["params"]) == {17891328}


def test_the_ledger_survives_storage_exactly(points, fits, tmp_path):
    entries = new_entries(points, History(EARLIER, empty_ledger(), fits.get))
    ledgers.write_ledger(entries, tmp_path / "ledger.json")
    assert ledgers.read_ledger(tmp_path / "ledger.json").to_dict("records") == entries.to_dict("records")


def test_the_stored_sample_still_opens():
    ledger = ledgers.read_ledger(Path(__file__).with_name("ledger-1.json"))
    assert "1 of 2 held within the 95% interval, with a mean error of 3.0%" in ledgers.track_record(ledger)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 1, "entr', "damaged"),
        ("[]", "damaged"),
        (json.dumps({"format": 1, "entries": [{"loss": 1}]}), "damaged"),
        (json.dumps({"format": 2}), "upgrade"),
    ],
)
def test_a_damaged_or_newer_ledger_is_refused(tmp_path, text, message):
    (tmp_path / "ledger.json").write_text(text)
    with pytest.raises(sl_tracker.InputError, match=message):
        ledgers.read_ledger(tmp_path / "ledger.json")


@pytest.mark.parametrize(
    ("losses", "serious"),
    [
        ([2.0, 2.05], []),
        ([2.11], [True]),
        ([2.11] + [2.0] * 19, [False]),
        ([2.11, 1.89, 2.0, 2.0], [True]),
        ([1.7] + [2.0] * 19, [True]),
    ],
)
def test_misses_are_serious_when_chance_does_not_explain_them(losses, serious):
    entries = pd.DataFrame({"name": "run", "loss": losses, "forecast": 2.0, "low": 1.9, "high": 2.1})
    entries["inside"] = entries["loss"].between(1.9, 2.1)
    assert [alert.serious for alert in drift_of_points(entries)] == serious


def test_the_optimum_drifts_only_beyond_its_earlier_interval(points, fits):
    before = fits["second"].optimum(1e17)
    assert drift_of_optimum(before, sl_tracker.fit(points, draws=50).optimum(1e17)) == []
    moved = sl_tracker.Fit.published("hoffmann").optimum(1e22)
    assert [alert.serious for alert in drift_of_optimum(before, moved)] == [True]


def test_a_trunks_forecasts_are_scored_once_against_the_point_that_they_were_for(points, fits, tmp_path):
    last = points.iloc[-1]
    made = [
        ledgers.TrunkForecast(1.0, 1e6, last["tokens"] * 3, 0.5, 0.4, 0.6),
        ledgers.TrunkForecast(2.0, 2e6, last["tokens"], last["loss"] * 1.1, last["loss"] * 1.05, 9.0),
        ledgers.TrunkForecast(3.0, 4e6, last["tokens"] * 1.001, last["loss"], 0.1, 9.0),
    ]
    scored = ledgers.new_trunk_entries(points, {last["run"]: made}, empty_ledger())
    assert scored[["tokens_so_far", "inside"]].to_numpy().tolist() == [[2e6, False], [4e6, True]]
    assert scored["error"].tolist() == pytest.approx([0.1, 0])

    of_laws = new_entries(points, History(EARLIER, empty_ledger(), fits.get))
    ledgers.write_ledger(ledgers.join_ledgers(of_laws, scored), tmp_path / "ledger.json")
    assert len(json.loads((tmp_path / "ledger.json").read_text())["entries"]) == len(of_laws)
    stored = ledgers.read_ledger(tmp_path / "ledger.json")
    assert ledgers.new_trunk_entries(points, {last["run"]: made}, stored).empty
    assert "while its trunk ran: 1 of 2 held" in ledgers.track_record(stored)
