"""Whatever goes wrong in a branch, the trunk comes back and the point is either right or marked."""

import errno
import io
import math
import signal
from pathlib import Path

import pytest
import torch

from sl_tracker import InputError
from tests.callbacks.toy import ROWS, Job, alone, assert_same, make_batch, weights_of

BUDGETS = [20 * ROWS, 30 * ROWS]


def interfere(job, action, **keywords):
    """A run whose step does something on the third step of the first branch, the first time round."""
    plain_step, once = job.step, io.StringIO("x")  # a file, which no replay rewinds

    def step(batch):
        if run.in_branch and job.scheduler.last_epoch == 18 and once.read():
            action()
        return plain_step(batch)

    job.step = step
    run = job.run(budgets=BUDGETS, **keywords)
    return run


def out_of_memory():
    raise torch.OutOfMemoryError("no room")


@pytest.mark.parametrize("fault", ["diverged", "the step raised OutOfMemoryError: no room"])
def test_a_broken_branch_is_marked_and_the_next_is_exact(fault, offline):
    job = Job()
    run = interfere(
        job, (lambda: job.model[0].weight.data.fill_(math.nan)) if fault == "diverged" else out_of_memory
    )
    state = job.train(32, run).state()
    assert [point.problem[: len(fault)] for point in run.points] == [fault, ""]
    assert_same(state, alone(32).state())
    assert_same(job.evaluated[-1], weights_of(alone(30, window=(24, 30)).model))


@pytest.fixture
def ctrl_c_is_heard():
    """A shell starts a job in the background with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_in_a_branch_shows_the_trunk_and_loses_no_point(offline, ctrl_c_is_heard):
    job = Job()
    run = interfere(job, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt), run:
        job.train(32, run)
    assert offline.failed
    torch.save([job.state(), run.state_dict()], "saved.pt")
    assert_same(torch.load("saved.pt")[0], alone(20).state())

    state, run_state = torch.load("saved.pt")
    job = Job().load(state)
    run = job.run(budgets=BUDGETS)
    run.load_state_dict(run_state)
    job.train(1, run)
    assert [(point.tokens, point.problem) for point in run.points] == [(BUDGETS[0], "")]
    assert_same(job.evaluated[0], weights_of(alone(20, window=(16, 20)).model))


def test_a_signal_handler_sees_the_trunk_and_the_branch_runs_later(offline):
    job, seen = Job(), []
    run = interfere(job, lambda: signal.raise_signal(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append((weights_of(job.model), run.state_dict())))
    try:
        job.train(21, run)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert_same([weights for weights, _ in seen], [weights_of(alone(20).model)])
    assert_same(job.evaluated, [weights_of(alone(20, window=(16, 20)).model)])


@pytest.mark.parametrize("full_on_step", [2, 17, 19, 20])
def test_a_full_disk_costs_only_that_branch(full_on_step, offline, monkeypatch):
    import tempfile

    job, make_file = Job(), tempfile.TemporaryFile
    run = job.run(budgets=BUDGETS, snapshot_dir="snapshots")

    class Filling:
        def __init__(self, **options):
            self.file = make_file(**options)
            self.flush, self.fileno = self.file.flush, self.file.fileno

        def write(self, data):
            if job.scheduler.last_epoch == full_on_step - (full_on_step != 20):
                raise OSError(errno.ENOSPC, "No space left on device")
            return self.file.write(data)

    monkeypatch.setattr(tempfile, "TemporaryFile", Filling)
    state = job.train(32, run).state()
    assert ["No space left" in point.problem for point in run.points] == [full_on_step > 2, False]
    assert_same(state, alone(32).state())
    assert_same(job.evaluated[-1], weights_of(alone(30, window=(24, 30)).model))


def test_weights_that_cannot_be_saved_do_not_cost_the_point(offline, caplog):
    Path("taken").touch()
    job = Job()
    run = job.run(budgets=BUDGETS[:1], weights_dir="taken")
    job.train(20, run)
    assert run.points[0].problem == ""
    assert "could not save" in caplog.text


def test_a_trunk_step_that_raises_does_not_count(offline):
    job = Job()
    run = job.run(budgets=BUDGETS[:1])
    for _ in range(20):
        with pytest.raises(TypeError):
            run.step(None)
        run.step(make_batch())
    assert run.tokens == BUDGETS[0]
    assert_same(job.evaluated, [weights_of(alone(20, window=(16, 20)).model)])


@pytest.mark.parametrize("snapshot_dir", [None, "snapshots"])
def test_a_break_on_any_step_sees_the_trunk_and_resumes_exactly(snapshot_dir, offline):
    keywords = {"budgets": [12 * ROWS, 15 * ROWS], "decay": 1 / 3, "snapshot_dir": snapshot_dir}
    branches = [weights_of(alone(end, window=(start, end)).model) for start, end in [(8, 12), (10, 15)]]
    for stop in range(17):
        first = Job()
        with first.run(**keywords) as run:
            first.train(stop, run)
        torch.save([first.state(), run.state_dict()], "saved.pt")
        state, run_state = torch.load("saved.pt")
        assert_same(state, alone(stop).state())
        finished = [point for point in run.points if not point.problem]

        second = Job().load(state)
        run = second.run(**keywords)
        run.load_state_dict(run_state)
        state = second.train(16 - stop, run).state()
        assert [point.tokens for point in finished + run.points] == keywords["budgets"]
        assert_same(first.evaluated[: len(finished)] + second.evaluated, branches)
        assert_same(state, alone(16).state())


def test_rolling_back_in_the_same_process(offline):
    job = Job()
    run = job.run(budgets=BUDGETS[:1])
    torch.save([job.train(17, run).state(), run.state_dict()], "saved.pt")
    job.train(2, run)
    state, run_state = torch.load("saved.pt")
    job.load(state)
    run.load_state_dict(run_state)
    job.train(3, run)
    assert_same(job.evaluated, [weights_of(alone(20, window=(16, 20)).model)])


def test_a_trunk_can_be_extended_with_budgets_that_are_still_ahead(offline):
    job = Job()
    with job.run(budgets=BUDGETS[:1]) as first:
        job.train(22, first)
    run = job.run(budgets=[*BUDGETS, 25 * ROWS])
    run.load_state_dict(first.state_dict())
    job.train(8, run)
    assert [(point.budget, point.problem[:28]) for point in run.points] == [
        (25 * ROWS, "the checkpoint was taken aft"),
        (30 * ROWS, ""),
    ]


def test_the_first_stored_format_still_resumes(offline):
    state, run_state = torch.load(Path(__file__).with_name("state-1.pt"))
    job = Job().load(state)
    run = job.run(budgets=BUDGETS[:1])
    run.load_state_dict(run_state)
    job.train(2, run)
    assert [(point.tokens, point.problem) for point in run.points] == [(BUDGETS[0], "")]
    torch.testing.assert_close(
        job.evaluated[0]["4.weight"], alone(20, (16, 20)).model[4].weight, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "upgrade sl-tracker"),
        ({"version": None}, "state_dict"),
        ({"branches": ({},)}, "damaged"),
    ],
)
def test_a_newer_or_damaged_state_is_refused(change, message, offline):
    run = Job().run()
    with pytest.raises(InputError, match=message):
        run.load_state_dict(run.state_dict() | change)


def test_a_separate_job_decays_a_fork_exactly(store):
    place = {"experiment": store.experiment, "tracking_uri": store.uri}
    job = Job()
    with job.run(budgets=BUDGETS, fork_dir="forks", decay_last=True, **place) as trunk:
        job.train(22, trunk)
        state = job.state()
        (fork,) = Path("forks").iterdir()

        other = Job()  # its scheduler starts a new warm-up, which the decay must not follow
        with other.run(fork=fork, **place) as decay:
            assert decay.steps == 16
            while not decay.done:
                decay.step(make_batch())
        assert [run.info.status for run in store.runs("trunk")] == ["RUNNING"]
        torch.set_rng_state(state[-1])
        job.train(8, trunk)

    assert_same(other.evaluated, [weights_of(alone(20, window=(16, 20)).model)])
    assert_same(weights_of(job.model), weights_of(alone(30, window=(24, 30)).model))
    points = store.points().sort_values("tokens")
    assert (list(points.tokens), list(points.left_out), points.run.nunique()) == (BUDGETS, ["", ""], 1)
    assert [step for step, _ in store.history(store.runs("trunk")[0], "tokens")] == [10, 20, 30]
