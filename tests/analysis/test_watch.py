import numpy as np
import pandas as pd
import pytest

from benchmarks.watch import cases, evaluations_until_caught
from sl_tracker.analysis.watch import MAX_EVALUATIONS, expected_band, trunk_status


def trunk(params, tokens=None):
    tokens = np.linspace(1e9, 4e10, 40) if tokens is None else tokens
    wobble = np.random.default_rng(int(params)).normal(0, 0.001, len(tokens))
    loss = (1.7 + 400 / params**0.34 + 410 / tokens**0.28) * (1 + wobble)
    return pd.DataFrame({"run": str(params), "name": "big", "params": params, "tokens": tokens, "loss": loss})


def scaled(rows, factor, at):
    return rows.assign(loss=rows["loss"].where(~rows.index.isin(at), rows["loss"] * factor))


SMALL = pd.concat([trunk(params) for params in (2e7, 5e7, 1e8, 2e8, 4e8)])
BIG = trunk(2e9)


def test_a_healthy_trunk_is_forecast_and_never_flagged():
    rows = expected_band(BIG, SMALL)
    assert np.allclose(rows["expected"], rows["loss"], rtol=0.01)
    assert not rows["off_track"].any()
    assert trunk_status(rows).name == "on track"


def test_a_lasting_excess_is_flagged_at_its_second_evaluation_and_stays_flagged():
    rows = expected_band(scaled(BIG, 1.03, range(10, 40)), SMALL)
    assert rows.index[rows["off_track"]].tolist() == list(range(11, 40))
    assert trunk_status(rows).serious


def test_a_run_that_was_wrong_from_the_start_is_flagged():
    assert expected_band(scaled(BIG, 1.05, range(40)), SMALL)["off_track"].iloc[1:].all()


def test_one_spike_is_not_an_alarm():
    assert not expected_band(scaled(BIG, 1.2, [20]), SMALL)["off_track"].any()


def test_a_trunk_far_below_the_band_is_noted_but_is_not_serious():
    verdict = trunk_status(expected_band(scaled(BIG, 0.9, range(40)), SMALL))
    assert (verdict.name, verdict.serious) == ("ahead of track", False)


@pytest.mark.parametrize("loss", [np.nan, np.inf])
def test_divergence_is_flagged_at_once_even_with_nothing_to_compare(loss):
    assert trunk_status(expected_band(scaled(BIG, loss, [39]), SMALL.iloc[:0])).name == "off track"


def test_past_the_smaller_trunks_nothing_is_forecast_but_a_climb_is_flagged():
    long = trunk(2e9, np.linspace(1e10, 4e11, 40))
    rows = expected_band(long, SMALL)
    assert rows["expected"].isna().tolist() == (long["tokens"] > 4e10).tolist()
    assert not rows["off_track"].any()
    assert trunk_status(expected_band(scaled(long, 1.05, [38, 39]), SMALL)).serious


def test_one_evaluation_with_too_few_smaller_trunks_is_not_judged():
    assert trunk_status(expected_band(BIG.iloc[:1], SMALL[SMALL["params"] < 1e8])).name == "not judged"


def test_a_long_history_is_thinned_but_keeps_its_end():
    long = trunk(2e9, np.linspace(1e9, 4e10, 20_000))
    rows = expected_band(long, SMALL)
    assert len(rows) <= MAX_EVALUATIONS + 1
    assert rows["tokens"].iloc[-2:].tolist() == long["tokens"].iloc[-2:].tolist()


def test_the_largest_gemstones_raise_no_false_alarm_and_a_3_percent_excess_is_caught(published_data):
    pairs = list(cases(pd.read_csv(published_data / "gemstones_curves.csv"), gap=16))
    assert len(pairs) >= 3
    for big, smaller in pairs:
        assert not expected_band(big, smaller)["off_track"].any()
        assert evaluations_until_caught(big, smaller, 100) <= 3


def test_a_trunk_past_the_smaller_trunks_tokens_is_not_judged():
    assert trunk_status(expected_band(BIG, SMALL[SMALL["tokens"] < 2e10])).name == "not judged"
