"""Jobs that die, fail or are overtaken."""

import itertools
import signal

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

import sl_tracker
from sl_tracker.tracking.publishing import publisher
from sl_tracker.tracking.reading import experiments
from tests.publishing import jobs
from tests.publishing.ladders import SIZES, Trunk, analysis_ids, current, log_ladder


def is_whole(store, run_id):
    files = {file.path for file in store.client.list_artifacts(run_id)}
    return store.client.get_run(run_id).info.status == "FINISHED" and files >= {"fit.json", "model"}


def test_a_job_killed_after_any_write_leaves_a_good_analysis_current_and_blocks_nothing(
    ladder, refit, tmp_path
):
    trunk = ladder.runs("trunk")[0].info
    published = [refit(ladder).json["run_id"]]
    for writes in itertools.count(1):
        ladder.client.set_tag(trunk.run_id, "mlflow.runName", f"renamed {writes}")
        code = jobs.finish(jobs.start(ladder, tmp_path, die_after=writes))
        assert is_whole(ladder, current(ladder))
        if code == 0:
            break
        assert code == -signal.SIGKILL
        moved = current(ladder) != published[-1]
        result = refit(ladder)
        published.append(result.json["run_id"])
        assert (result.code, analysis_ids(ladder), current(ladder)) == (0, published, published[-1])
        assert is_whole(ladder, published[-1])
        assert published[-1] in ladder.client.get_experiment_by_name("ladder").tags["mlflow.note.content"]
        # The alias moves only once the analysis is whole, and the link follows it.
        assert moved == (writes >= 7)
    assert writes == 9


def test_the_alarm_of_a_job_that_died_is_raised_by_the_next(ladder, refit, tmp_path):
    refit(ladder)
    Trunk(ladder, 2e9).branch(factor=1.1).end()
    assert jobs.finish(jobs.start(ladder, tmp_path, die_after=4)) == -signal.SIGKILL
    assert [refit(ladder).code, refit(ladder).code, len(analysis_ids(ladder))] == [3, 0, 2]


def test_a_failed_upload_leaves_nothing_half_written(ladder, refit, monkeypatch):

    def refuse(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(LocalArtifactRepository, "log_artifacts", refuse)
        result = refit(ladder)
    assert (result.code, "No space left" in result.err) == (1, True)
    assert analysis_ids(ladder) == ladder.client.search_registered_models() == []
    assert refit(ladder).json["status"] == "analyzed"


@pytest.mark.parametrize(
    "step", [(experiments, "read_rows"), (publisher, "fill_run")], ids=["reading", "uploading"]
)
def test_a_slow_job_never_publishes_older_points_over_newer(store, refit, monkeypatch, step):
    log_ladder(store, SIZES[:4])
    slow = getattr(*step)

    def meanwhile(*args, **options):
        monkeypatch.setattr(*step, slow)
        Trunk(store, SIZES[4]).branch().end()
        sl_tracker.analyze("ladder", tracking_uri=store.uri, draws=100)
        return slow(*args, **options)

    monkeypatch.setattr(*step, meanwhile)
    result = refit(store)
    assert (result.code, result.json["status"]) == (0, "unchanged")
    assert [run.data.metrics["sl/fit/points"] for run in store.runs("analysis")] == [20]


def test_a_user_who_may_not_delete_can_still_publish_after_a_dead_job(ladder, refit, tmp_path, monkeypatch):
    jobs.finish(jobs.start(ladder, tmp_path, die_after=2))

    def deny(*_):
        raise MlflowException("Permission denied")

    monkeypatch.setattr(MlflowClient, "delete_run", deny)
    result = refit(ladder)
    assert (result.code, current(ladder), refit(ladder).json["status"]) == (
        0,
        result.json["run_id"],
        "unchanged",
    )
