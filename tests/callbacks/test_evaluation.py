"""What `evaluate` may return, and how the results of ranks are combined."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sl_tracker import InputError
from sl_tracker.callbacks.core.evaluation import combine, read_metrics
from tests.callbacks.toy import ROWS, Job


def point_of(returned, **place):
    job = Job()
    with job.run(budgets=[20 * ROWS], evaluate=lambda: returned, **place) as run:
        job.train(20, run)
    return run.points[0]


def test_the_first_set_gives_the_loss_and_all_reach_the_store(store):
    returned = {"web": {"loss": 2.0, "tokens": 10, "bytes": 40}, "code": {"loss": 1.0, "pass@1": 0.25}}
    point = point_of(returned, experiment=store.experiment, tracking_uri=store.uri)
    assert (point.loss, point.problem) == (2.0, "")
    row = store.points().iloc[0]
    assert (row.loss, row.web_loss, row.code_loss, row["code_pass@1"]) == (2.0, 2.0, 1.0, 0.25)
    assert row.bits_per_byte == row.web_bits_per_byte == pytest.approx(0.5 / math.log(2))
    assert row.tokens == 20 * ROWS


def test_a_loss_beside_the_sets_is_the_points_loss():
    assert read_metrics({"web": {"loss": 2.0}, "loss": 3.0}) == {"web_loss": 2.0, "loss": 3.0}


@pytest.mark.parametrize("returned", [{}, {"web": {}}, {"web": {"accuracy": 1}, "code": {"loss": 1}}])
def test_a_first_set_without_a_loss_is_refused(returned):
    with pytest.raises(InputError, match="expected the loss"):
        read_metrics(returned)


def test_an_empty_first_set_does_not_pass_the_loss_on_to_the_second(offline):
    point = point_of({"web": {"loss": 0.0, "tokens": 0}, "code": {"loss": 1.0, "tokens": 5}})
    assert point.problem == "evaluate saw no tokens"


def test_bytes_without_tokens_give_no_bits_per_byte():
    assert read_metrics({"loss": 1.0, "bytes": 5}) == {"loss": 1.0, "bytes": 5}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(0.1, 10), st.integers(1, 1000), st.integers(1, 9000)), min_size=1))
def test_bits_per_byte_are_all_bits_over_all_bytes(ranks):
    parts = [{"loss": loss, "tokens": tokens, "bytes": size} for loss, tokens, size in ranks]
    bits = sum(loss * tokens for loss, tokens, _ in ranks) / math.log(2)
    expected = pytest.approx(bits / sum(size for _, _, size in ranks))
    assert read_metrics(combine([*parts, {"loss": math.nan, "tokens": 0}]))["bits_per_byte"] == expected
    # The same holds where each rank works out its own figure.
    assert combine([part | read_metrics(part) for part in parts])["bits_per_byte"] == expected
