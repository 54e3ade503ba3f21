import time
from types import SimpleNamespace

import pytest

from sl_tracker.analysis.ledger import empty_ledger
from sl_tracker.design.policy import Decision
from sl_tracker.running.progress import Progress
from sl_tracker.running.study import run_study
from tests.running.toy import BATCH

NOTHING = SimpleNamespace(status="unchanged", analysis=SimpleNamespace(ledger=empty_ledger()))


@pytest.fixture
def run_jobs(store, monkeypatch):
    """Runs a study of just these jobs, with real launchers and a real store, and publishes nothing."""
    shown = Progress.show

    def run(train, jobs, **keywords):
        def decide(settings, results, pending, slots):
            known = {result.job.id for result in results} | {job.id for job in pending}
            new = tuple(job for job in jobs if job.id not in known)[:slots]
            return Decision(new, "" if new or pending else "done", "", {}, None, None)

        def show(progress, history):
            assert time.monotonic() < deadline, "the jobs have not ended in time"
            shown(progress, history)

        deadline = time.monotonic() + 600
        monkeypatch.setattr(Progress, "show", show)
        monkeypatch.setattr("sl_tracker.running.study.decide_with_inputs", decide)
        monkeypatch.setattr("sl_tracker.running.driver.decide_with_inputs", decide)
        monkeypatch.setattr(
            "sl_tracker.running.driver.publish_study",
            lambda *_: NOTHING,
        )
        sizes = {width: 1000 * width for width in (8, 16, 32)}
        place = {"experiment": store.experiment, "tracking_uri": store.uri}
        asked = {"sizes": sizes, "flops": 1e12, "tokens_per_step": BATCH, "lr": 0.01}
        return run_study(train, **asked | place | keywords)

    return run
