"""The driver's promises under kills, rivals and failures, on a simulated cluster that runs in no time.

The journal and the launcher are stand-ins here. test_journal.py and test_studies.py try the real ones.
"""

import itertools
import json
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sl_tracker.design.policy import Decision
from sl_tracker.design.study_settings import StudySettings
from sl_tracker.errors import InputError, SlTrackerError
from sl_tracker.running.driver import Driver, Place
from sl_tracker.running.launched_job import INTERRUPTED_EXIT, Report, write_whole
from sl_tracker.running.progress import Progress
from sl_tracker.tracking.study_journal import JobPoint
from tests.running.toy import BATCH, job_of

WIDTHS = (8, 16, 32)
JOBS = [job_of(width, lr) for width in WIDTHS for lr in (0.01, 0.02, 0.04)] + [job_of(32, 0.03, role="check")]
AMPLE = 4 * sum(job.max_flops for job in JOBS)


class Killed(BaseException):
    pass


def careless_policy(settings, results, pending, slots):
    """It asks for every job in turn and never looks at the budget, which the driver alone must then keep."""
    known = {result.job.id for result in results} | {job.id for job in pending}
    jobs = [job for job in JOBS if job.id not in known]
    jobs = [job for job in jobs if job.role != "check"] or ([] if pending else jobs)
    return Decision(tuple(jobs[:slots]), "" if jobs or pending else "done", "", {}, None, None)


class World:
    """MLflow and a cluster. Each request is a moment at which a driver may die, or a rival may act."""

    def __init__(self, monkeypatch, fate=lambda job, tries: "finishes", moments=None):
        shutil.rmtree("jobs", ignore_errors=True)
        self.entries, self.points, self.events, self.running = [], {}, [], {}
        self.spent, self.most_at_once, self.tries = 0.0, 0, Counter()
        self.fate, self.moments, self.clock, self.handles = fate, moments or {}, 0, itertools.count()
        self.flops, self.slots, self.is_rival = AMPLE, 2, False
        monkeypatch.setattr("sl_tracker.running.driver.decide_with_inputs", careless_policy)
        monkeypatch.setattr("sl_tracker.running.driver.publish_study", self.publish)
        monkeypatch.setattr("sl_tracker.running.driver.forecast_of", lambda *_: "forecast")
        monkeypatch.setattr("sl_tracker.running.driver.time.sleep", lambda _: self.end_a_job())

    def driver(self, **changes):
        asked = {"sizes": {width: 1000 * width for width in WIDTHS}, "tokens_per_step": BATCH, "lr": 0.01}
        asked = StudySettings.parse(**asked | {"flops": self.flops} | changes)
        place = Place("sqlite:///none.db", "ladder", None, Path("jobs").absolute())
        return Driver(asked, place, Journal(self), {"fake": self}, "fake", self.slots, Progress(self.flops))

    def run(self, **changes):
        while True:
            try:
                (driver := self.driver(**changes)).run()
            except Killed:
                continue
            return driver.history

    def moment(self):
        if self.is_rival:
            return
        self.clock += 1
        what = self.moments.get(self.clock)
        if what == "kill":
            self.starting = set()
            raise Killed
        if what == "job ends":
            self.end_a_job()
        elif what == "rival":
            self.is_rival = True
            try:
                self.driver()._advance()
            finally:
                self.is_rival = False

    starting = frozenset()

    def reserve(self, slot):
        self.moment()
        self.starting = {*self.starting, name := next(self.handles)}
        return {"launcher": "fake", "name": name}

    def start(self, job, attempt):
        self.moment()
        assert job.id not in {each.id for each in self.running.values()} and job.id not in self.points
        self.starting = self.starting - {attempt.handle["name"]}
        self.running[attempt.handle["name"]] = job
        self.events.append(job.role)
        self.tries[job.id] += 1
        self.most_at_once = max(self.most_at_once, len(self.running))
        self.moment()

    def is_running(self, attempt):
        return attempt.handle["name"] in {*self.running, *self.starting}

    def has_died(self, attempt):
        return False

    def stop(self, attempt, at_once):
        self.end(self.running.pop(attempt.handle["name"]), "is pre-empted")

    def close(self):
        pass

    def end_a_job(self):
        if self.running:
            job = self.running.pop(next(iter(self.running)))
            self.end(job, self.fate(job, self.tries[job.id]))

    def end(self, job, fate):
        share, code = {"finishes": (1, 0), "diverges": (0.2, 0), "crashes": (0.9, 1)}.get(
            fate, (0.5, INTERRUPTED_EXIT)
        )
        self.spent += share * job.max_flops
        Report(share * job.max_flops, stopped="diverged" if fate == "diverges" else "").write(job.folder)
        Path(job.folder, "log-0.txt").write_text("step 1\nValueError: the real cause\n")
        if fate == "finishes":
            self.points[job.id] = {budget: JobPoint("", 2.0, "") for budget in job.budgets}
        write_whole(Path(job.folder, "exit-0.txt"), str(code))

    def publish(self, *_):
        self.moment()
        self.events.append("published")
        return SimpleNamespace(status="unchanged", analysis=SimpleNamespace(fit=None))


class Journal:
    run_id = "0" * 32

    def __init__(self, world):
        self.world, self.entries = world, list(world.entries)

    def read(self):
        self.world.moment()
        self.entries = list(self.world.entries)

    def append(self, entry):
        self.world.moment()
        if is_next := len(self.entries) == len(self.world.entries):
            self.world.entries.append(json.loads(json.dumps(entry)))
        self.entries = list(self.world.entries)
        self.world.moment()
        return is_next

    def points_of(self, job_id):
        self.world.moment()
        return self.world.points.get(job_id, {})

    def despite_outages(self, call):
        return call()

    def trunk_of(self, job_id):
        return job_id

    def __getattr__(self, name):
        return lambda *_: self.world.moment()


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    moments=st.dictionaries(st.integers(1, 150), st.sampled_from(["kill", "rival", "job ends"]), max_size=40),
    fates=st.lists(st.sampled_from(["finishes", "diverges", "crashes", "is pre-empted"]), max_size=12),
    share=st.sampled_from([0.05, 0.15, 0.26, 1]),
    slots=st.integers(1, 4),
)
def test_kills_and_rivals_repeat_nothing_and_overspend_nothing(moments, fates, share, slots, monkeypatch):
    # The first job works, and no job crashes twice, so that the study is never halted.
    fates = iter(fates)

    def fate(job, tries):
        return "finishes" if job.id == JOBS[0].id or tries > 1 else next(fates, "finishes")

    world = World(monkeypatch, fate, moments)
    world.flops, world.slots = share * AMPLE, slots

    history = world.run()

    assert not world.running and world.most_at_once <= slots
    assert history.spent == pytest.approx(world.spent) and world.spent <= world.flops
    assert share < 1 or len(history.results) == len(JOBS)
    assert world.events[-1] == "published"
    if "check" in world.events:
        before = world.events[: world.events.index("check")]
        assert before[-1] == "published"

    launches = world.tries.copy()
    world.run()
    assert world.tries == launches

    world.flops = 2 * AMPLE
    history = world.run()
    assert {result.status for result in history.results} <= {"finished", "diverged"}
    assert len(history.results) == len(JOBS) and max(world.tries.values()) <= 2


def test_a_crashed_job_is_retried_once_and_then_listed_with_its_log(monkeypatch):
    world = World(monkeypatch, lambda job, tries: "crashes" if job.id == JOBS[4].id else "finishes")

    history = world.run()

    assert world.tries == {job.id: 2 if job is JOBS[4] else 1 for job in JOBS}
    assert [result.job.id for result in history.results if result.status == "crashed"] == [JOBS[4].id]
    assert history.jobs[JOBS[4].id].endings[-1].reason.endswith("step 1\nValueError: the real cause")


def test_a_size_that_always_crashes_does_not_stop_the_study(monkeypatch):
    world = World(monkeypatch, lambda job, tries: "crashes" if job.size == 16 else "finishes")
    assert Counter(result.status for result in world.run().results) == {"finished": 7, "crashed": 3}


def test_a_size_that_was_mended_is_tried_anew_once_the_budget_is_raised(monkeypatch):
    world = World(monkeypatch, lambda job, tries: "crashes" if job.size == 16 else "finishes")
    world.run()
    world.fate = lambda job, tries: "finishes"
    assert Counter(result.status for result in world.run().results) == {"finished": 7, "crashed": 3}

    world.flops *= 2

    assert Counter(result.status for result in world.run().results) == {"finished": 10}


@pytest.mark.parametrize(("slots", "most"), [(1, 3), (2, 4)])
def test_training_that_always_fails_stops_the_study_which_goes_on_once_it_is_mended(slots, most, monkeypatch):
    world = World(monkeypatch, lambda job, tries: "crashes")
    world.slots = slots

    with pytest.raises(SlTrackerError, match=r"(?s)every job fails.*ValueError: the real cause"):
        world.run()
    assert world.tries.total() <= most and not world.running

    world.fate = lambda job, tries: "finishes"
    assert [result.status for result in world.run().results] == ["finished"] * len(JOBS)


def test_training_that_breaks_on_the_way_stops_the_study_too(monkeypatch):
    world = World(monkeypatch, lambda job, tries: "finishes" if job.id == JOBS[0].id else "crashes")
    world.slots = 1
    with pytest.raises(SlTrackerError, match="every job fails"):
        world.run()
    assert len(world.tries) == 4


def test_a_job_that_is_interrupted_for_ever_counts_as_crashed(monkeypatch):
    world = World(monkeypatch, lambda job, tries: "is pre-empted" if job.id == JOBS[1].id else "finishes")
    assert world.run().jobs[JOBS[1].id].last.status == "crashed"


def test_ctrl_c_stops_the_jobs_and_costs_them_no_retry(monkeypatch):
    world = World(monkeypatch, lambda job, tries: "crashes" if tries == 2 else "finishes")

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("sl_tracker.running.driver.time.sleep", interrupt)
        world.run()

    assert not world.running
    assert [entry.get("status") for entry in world.entries] == [None, None, "interrupted", "interrupted"]
    assert {result.status for result in world.run().results} == {"finished"}


def test_a_study_goes_on_without_a_size_but_not_with_another_batch_size(monkeypatch):
    world = World(monkeypatch)
    spent = world.run().spent

    with pytest.raises(InputError, match="has jobs with tokens_per_step 32, and now it is 64"):
        world.run(tokens_per_step=64)
    history = world.run(sizes={16: 16e3, 32: 32e3, 64: 64e3})

    assert history.spent == spent and {result.job.size for result in history.results} == {16, 32}
