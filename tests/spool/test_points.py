"""A finished point is never lost, doubled or replaced."""

import math
import uuid

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mlflow.exceptions import MlflowException

from sl_tracker.tracking.own_runs import SECOND_RESULT, PointRun, record_point
from tests.spool.helpers import finish, point, recorder_for


def everything_in(store, run):
    histories = {key: store.client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
    return run.to_dictionary(), {key: [dict(metric) for metric in found] for key, found in histories.items()}


def test_a_point_that_is_recorded_again_later_is_untouched_even_if_the_machine_was_faster(store):
    state = finish(recorder_for(store), point(metrics={"acc": 0.5, "mfu": 0.3, "eval_runtime": 2.0}))
    before = [everything_in(store, run) for run in store.runs("point")]

    resumed = recorder_for(store, resume=state)
    resumed.describe({"device": "another"})
    finish(resumed, point(metrics={"acc": 0.5, "mfu": 0.4, "eval_runtime": 1.0}))

    assert [everything_in(store, run) for run in store.runs("point")] == before


@pytest.mark.parametrize("second", [point(loss=2.4), point(metrics={"acc": 0.7})])
def test_another_result_for_a_finished_budget_is_kept_once_and_left_out(store, second):
    state = finish(recorder_for(store), point(metrics={"acc": 0.5}))
    before = everything_in(store, store.runs("point")[0])

    for _ in range(2):
        finish(recorder_for(store, resume=state), second, second)

    first, beside = store.runs("point")
    assert everything_in(store, first) == before
    assert (beside.info.status, beside.data.metrics["sl/point/loss"]) == ("FAILED", second.loss)
    assert store.points()["left_out"].tolist() == ["", SECOND_RESULT]


def test_a_point_that_replaces_a_marker_has_nothing_of_it(store):
    first = recorder_for(store)
    first.describe({"lr": 0.1, "device": "old"})
    state = finish(first, point(loss=9.0, metrics={"stale": 1.0}, problem="the branch ran out of memory"))
    second = recorder_for(store, resume=state)
    second.describe({"lr": 0.2, "lr_group_0": 0.2, "lr_group_11": 0.02, "lr_group_x": 1})
    finish(second, point())

    [run] = store.runs("point")
    assert (run.info.status, run.data.tags.get("sl.problem")) == ("FINISHED", None)
    assert set(run.data.metrics) == {f"sl/point/{name}" for name in ("params", "tokens", "flops", "loss")}
    run.data.params.pop("sl.run")
    assert run.data.params == {"sl.lr": "0.2", "sl.lr_group_0": "0.2", "sl.lr_group_11": "0.02"}
    assert store.points()["left_out"].tolist() == [""]


def test_a_deleted_marker_does_not_swallow_the_point_and_a_deleted_point_stays_deleted(store):
    state = finish(recorder_for(store), point(1000, math.nan), point(2000))
    for run in store.runs("point"):
        store.client.delete_run(run.info.run_id)

    finish(recorder_for(store, resume=state), point(1000, math.nan), point(1000), point(2000))

    assert [run.data.metrics["sl/point/tokens"] for run in store.runs("point")] == [1000]


class Interrupted:
    """A client whose connection breaks after some number of calls."""

    def __init__(self, client, calls):
        self._client, self._calls = client, calls

    def __getattr__(self, name):
        self._calls -= 1
        if self._calls < 0:
            raise ConnectionError
        return getattr(self._client, name)


ATTEMPTS = st.tuples(st.sampled_from([2.0, 3.0]), st.sampled_from(["", "", "a", "b"]), st.integers(1, 6))


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(ATTEMPTS, min_size=1, max_size=4))
def test_in_any_order_and_with_interruptions_the_first_result_counts_and_the_others_are_kept(store, attempts):
    client, experiment = store.client, uuid.uuid4().hex
    experiment_id = client.create_experiment(experiment)
    points = [
        PointRun("t-1", "t", time + 1, 1, {"loss": loss, f"only {loss}{problem}": 1}, {}, problem, {})
        for time, (loss, problem, _) in enumerate(attempts)
    ]
    for each, (*_, calls) in zip(points, attempts, strict=True):
        try:
            record_point(Interrupted(client, calls), experiment_id, each)
        except ConnectionError:
            record_point(client, experiment_id, each)
    for each in points:
        record_point(client, experiment_id, each)

    results = list(
        {each.metrics["loss"]: each.stored_metrics for each in points if not each.problem}.values()
    )
    expected = [("FAILED" if index else "FINISHED", result) for index, result in enumerate(results)]
    found = [(run.info.status, run.data.metrics) for run in store.runs("point", experiment)]
    assert found == (expected or [("FAILED", points[-1].stored_metrics)])


def test_a_marker_that_may_not_be_deleted_is_hidden_by_its_point(store, monkeypatch):
    def refuse(run_id):
        raise MlflowException("Permission denied")

    client = store.client
    monkeypatch.setattr(client, "delete_run", refuse)
    experiment_id = client.create_experiment(store.experiment)
    for time, problem in enumerate(["diverged", ""], 1):
        metrics = {"params": 1e6, "tokens": 1e3, "loss": 5.0 - time}
        record_point(client, experiment_id, PointRun("t-1", "t", time, 1, metrics, {}, problem, {}))

    assert store.points()[["loss", "left_out"]].to_numpy().tolist() == [[3.0, ""]]
