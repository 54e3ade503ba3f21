"""Whatever a job is made of, the trunk is as it would be alone, and the point is right or is left out."""

import contextlib
import tempfile
import types
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sl_tracker import InputError
from sl_tracker.callbacks import ScalingRun
from tests.callbacks import toy
from tests.callbacks.side_effects import COUNTED, DOUBTFUL
from tests.callbacks.toy import ROWS, assert_same, loss_of, make_batch, schedule, weights_of

STEPS, DECAY = 22, 0.4
WINDOWS = {15: (9, 15), 20: (12, 20)}  # they overlap
NOT_IN_A_CHECKPOINT = {
    "a_log_that_the_loop_reopens",
    "plain_objects_made_by_the_loop",
    "a_data_frame",
    "buffers_written_in_c",
    "a_hook_that_the_step_adds",
    "a_large_shard_that_is_replaced",
}


@pytest.fixture(autouse=True)
def little_room(monkeypatch):
    """An array of a few megabytes is then large, and is presumed to be data."""
    monkeypatch.setattr("sl_tracker.callbacks.state.snapshot._ROOM_BYTES", 1 << 20)


class Job:
    def __init__(self, traits, when, window=None, **keywords):
        toy.seed_all()
        self.model = self.scored = toy.make_model()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), toy.RATE)
        self.share = schedule(window=window)
        self.folder = Path(tempfile.mkdtemp(dir="."))
        self.done, self.last_loss, self.offset, self.fails, self.failing_step = 0, 1.0, 0.0, False, None
        self.shifts, self.early, self.late, self.preparing, self.finishing = [], [], [], [], []
        self.shift, self.before_update, self.in_step = self.shifts.append, self.early.append, self.late.append
        self.in_evaluation, self.after_scoring = self.preparing.append, self.finishing.append
        self.between, self.shown = [], []
        self.after, self.show = self.between.append, self.shown.append
        self.run = keywords and ScalingRun(
            self.model, self.optimizer, self.step, evaluate=self.evaluate, tokens_per_step=ROWS, **keywords
        )
        self.recorded = self.run.recorded if self.run else iter
        for name in traits:
            (COUNTED | DOUBTFUL)[name](self, when)

    def step(self, batch):
        self.optimizer.param_groups[0]["lr"] = toy.RATE * self.share(self.done)
        for action in self.early:
            action()
        loss = loss_of(self.model, (batch[0], batch[1] + sum(shift() for shift in self.shifts)))
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.last_loss = loss.tanh().item()
        for action in self.late:
            action()
        self.done += 1

    def evaluate(self):
        for action in self.preparing:
            action()
        loss = toy.validation_loss(self.scored)
        for action in self.finishing:
            action()
        return loss

    def take_step(self):
        inputs, targets = make_batch()
        (self.run.step if self.run else self.step)((inputs + self.offset, targets))

    def go_to(self, steps):
        for _ in range(steps):
            if self.done:
                for action in self.between:
                    action()
            if self.done == self.failing_step:
                self.fails = True
                with pytest.raises(ArithmeticError):
                    self.take_step()
                self.fails = False
            self.take_step()
        return self

    def outcome(self):
        files = {str(path.relative_to(self.folder)): path for path in sorted(self.folder.rglob("*"))}
        contents = {name: path.is_file() and path.read_bytes() for name, path in files.items()}
        shown = [show() for show in self.shown]
        return [
            weights_of(self.model),
            self.optimizer.state_dict(),
            shown,
            contents,
            toy.next_random_numbers(),
        ]


def check(traits, when, snapshot_dir=None):
    budgets = [end * ROWS for end in WINDOWS]
    job = Job(traits, when, budgets=budgets, decay=DECAY, evaluate_every=7, snapshot_dir=snapshot_dir)
    must_count = not DOUBTFUL.keys() & set(traits)
    with contextlib.nullcontext() if must_count else contextlib.suppress(InputError):
        job.go_to(STEPS)
    steps, outcome = job.run.steps, job.outcome()
    assert steps == STEPS or steps <= 5
    assert isinstance(open, types.BuiltinFunctionType)
    assert_same(outcome, Job(traits, when).go_to(steps).outcome())
    assert len(job.run.points) == len(WINDOWS) or steps < STEPS
    for point in job.run.points:
        assert not (must_count and point.problem)
        if not point.problem:
            assert point.loss == Job(traits, when, WINDOWS[point.step]).go_to(point.step).evaluate()
    return job.run.points


@pytest.mark.parametrize("trait", [*COUNTED, *DOUBTFUL])
def test_each_kind_alone(trait, offline):
    points = check([trait], when=16)
    # What happens once, in the second window, does not cost the first its point.
    if trait != "an_evaluation_that_takes_the_loops_data":
        assert points[0].problem == ""


@pytest.mark.parametrize("trait", [name for name in COUNTED if not name.startswith("checkpoints")])
@pytest.mark.parametrize("when", [14, 17], ids=["earlier", "just after the checkpoint"])
def test_each_kind_across_a_restart(trait, when, offline):
    """A new job stands for the new process. It gets to the checkpoint's step without the run."""
    keywords = {"budgets": [20 * ROWS], "decay": DECAY}
    torch.save(Job([trait], when, **keywords).go_to(17).run.state_dict(), "run.pt")
    job = Job([trait], when, **keywords)
    run, job.run = job.run, None
    job.go_to(17).run = run
    run.load_state_dict(torch.load("run.pt"))
    outcome = job.go_to(STEPS - 17).outcome()
    assert_same(outcome, Job([trait], when).go_to(STEPS).outcome())
    (point,) = run.points
    assert not point.problem or trait in NOT_IN_A_CHECKPOINT
    assert point.problem or point.loss == Job([trait], when, WINDOWS[20]).go_to(20).evaluate()


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    sure=st.lists(st.sampled_from(list(COUNTED)), min_size=1, max_size=5, unique=True),
    doubtful=st.lists(st.sampled_from(list(DOUBTFUL)), max_size=2, unique=True),
    when=st.integers(1, STEPS - 1),
    snapshot_dir=st.sampled_from([None, "snapshots"]),
)
def test_kinds_in_any_company(sure, doubtful, when, snapshot_dir, offline):
    check(sure + doubtful, when, snapshot_dir)
