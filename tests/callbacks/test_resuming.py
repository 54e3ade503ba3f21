"""A checkpoint continues its run or starts a new one, and a point's tokens are the model's whole history."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from sl_tracker import InputError
from sl_tracker.callbacks import ScalingRun
from tests.callbacks import toy
from tests.callbacks.toy import ROWS, Job, assert_same, make_batch, schedule, validation_loss

BUDGETS = [10 * ROWS, 20 * ROWS]


def checkpoint(steps, **keywords):
    job = Job()
    with job.run(**{"budgets": BUDGETS} | keywords) as run:
        job.train(steps, run)
        return copy.deepcopy([job.state(), run.state_dict()])


def resume(saved, steps, **keywords):
    state, run_state = copy.deepcopy(saved)
    job = Job().load(state)
    with job.run(**{"budgets": BUDGETS} | keywords) as run:
        run.load_state_dict(run_state)
        job.train(steps, run)
    return run


def scratch_loss(window, **options):
    return validation_loss(Job(schedule(window=window, **options)).train(window[1]).model)


def test_another_name_or_recipe_makes_a_run_that_names_its_parent(store):
    place = {"experiment": store.experiment, "tracking_uri": store.uri}
    saved = checkpoint(18, name="warm", data="web", **place)
    resume(saved, 2, **place)
    changes = [{"name": "other"}, {"study": "other"}, {"data": "code"}, {"decay_shape": "linear"}]
    for change in [*changes, {"decay_floor": 0.1}]:
        resume(saved, 2, **place | change)
    resume(saved, 2, experiment="elsewhere")

    parent, *children = store.runs("trunk")
    children += store.runs("trunk", "elsewhere")
    assert [run.data.tags.get("sl.forked_from_run") for run in children] == [parent.info.run_id] * 6
    assert [run.data.params["sl.data"] for run in children] == ["web", "web", "code", "web", "web", "web"]
    points = store.points().query("left_out == ''")
    assert sorted(points.tokens) == [BUDGETS[0], *[BUDGETS[1]] * 6]
    sqrt, linear = scratch_loss((16, 20)), scratch_loss((16, 20), shape=lambda p: 1 - p)
    floored = scratch_loss((16, 20), shape=lambda p: 0.1 + 0.9 * (1 - p**0.5))
    assert sorted(points.query("tokens > 100").loss) == sorted([sqrt] * 4 + [linear, floored])


@pytest.mark.parametrize(
    ("steps", "decay", "window"), [(12, 0.3, (14, 20)), (17, 0.1, (18, 20)), (17, 0.5, None)]
)
def test_another_length_of_decay_starts_where_it_should_or_gives_no_point(steps, decay, window, offline):
    (point,) = resume(checkpoint(steps), 20 - steps, decay=decay).points
    assert point.loss == scratch_loss(window) if window else "after the point where" in point.problem


def test_a_checkpoint_carries_its_points_to_a_store_that_never_got_them(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sl_tracker.tracking.spool.writer.CLOSE_SECONDS", 0)
        saved = checkpoint(11, experiment=store.experiment, tracking_uri="sqlite:///lost/mlflow.db")
    shutil.rmtree("spool")
    monkeypatch.setenv("SL_TRACKER_SPOOL", str(Path("new spool").absolute()))
    resume(saved, 9, tracking_uri=store.uri)
    assert sorted(store.points().loss) == sorted([scratch_loss((8, 10)), scratch_loss((16, 20))])


def test_a_checkpoint_holds_no_password(offline):
    address = "http://name:hunter2secret@127.0.0.1:9"
    saved = checkpoint(11, tracking_uri=address, data="s3://key:hunter2secret@bucket", evaluate=lambda: 1.0)
    assert "hunter2secret" not in repr(saved)


@pytest.mark.parametrize("stop", [15, 16, 18, 20])
def test_a_checkpoint_that_the_step_saves_resumes_exactly(stop, offline):
    class Saving(Job):
        def step(self, batch):
            super().step(batch)
            if self.scheduler.last_epoch == stop:
                torch.save([self.state(), run.state_dict()], "saved.pt")

    job = Saving()
    run = job.run(budgets=BUDGETS[1:])
    job.train(20, run)
    resumed = resume(torch.load("saved.pt"), 21 - stop, budgets=BUDGETS[1:])
    assert resumed.tokens == 21 * ROWS
    assert [(point.tokens, point.loss) for point in run.points + resumed.points] == [
        (BUDGETS[1], scratch_loss((16, 20)))
    ] * 2


def test_a_trunk_that_has_decayed_gives_no_more_points(offline):
    for steps in (18, 20):
        saved = checkpoint(steps, decay_last=True)
        run = resume(saved, 30 - steps, budgets=[*BUDGETS, 30 * ROWS], decay_last=True)
        assert run.points
        assert all("had begun to decay" in point.problem for point in run.points)


def test_the_trunks_own_decay_resumes(offline):
    run = resume(checkpoint(18, decay_last=True), 2, decay_last=True)
    assert [point.loss for point in run.points] == [scratch_loss((16, 20))]


@pytest.mark.parametrize(
    "make", [torch.optim.AdamW, torch.optim.SGD, lambda p: torch.optim.SGD(p, momentum=0.9)]
)
def test_an_optimizer_that_has_stepped_gives_no_point_without_its_history(make, offline, caplog):
    job = Job()
    job.optimizer = make(job.model.parameters())
    job.scheduler = torch.optim.lr_scheduler.LambdaLR(job.optimizer, schedule())
    job.train(5)
    run = job.run(budgets=BUDGETS)
    job.train(1, run)
    assert ["pass tokens_seen=" in point.problem for point in run.points] == [True, True]
    assert "has already taken 5 steps" in caplog.text


@pytest.mark.parametrize("earlier", [5, 16])
def test_tokens_seen_gives_the_history(earlier, offline):
    job = Job().train(earlier)
    with job.run(budgets=BUDGETS, tokens_seen=earlier * ROWS) as run:
        job.train(20 - earlier, run)
    assert bool(run.points[0].problem) == (earlier == 16)
    point = run.points[1]
    assert (point.tokens, point.flops, point.loss) == (BUDGETS[1], BUDGETS[1] * 352, scratch_loss((16, 20)))
    assert (offline.facts["batch_tokens"], offline.facts["tokens_seen"]) == (ROWS, earlier * ROWS)


def test_a_final_loss_needs_the_history_too(offline):
    job = Job().train(5)
    run = ScalingRun(job.model, job.optimizer, tokens_per_step=ROWS)
    job.train(1)
    run.step()
    run.log_point(2.0)
    run.log_point(2.0, tokens=6 * ROWS)
    assert [bool(point.problem) for point in run.points] == [True, False]


def test_an_optimizer_whose_state_was_only_made_has_no_history(offline):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    job = Job()
    get_optimizer_state_dict(job.model, job.optimizer)
    run = job.run(budgets=BUDGETS[:1])
    job.train(10, run)
    assert run.points[0].problem == ""


@pytest.mark.parametrize("model_from", [None, 6, 14])
def test_a_state_from_another_checkpoint_than_the_models_gives_no_point(model_from, offline):
    state = Job().state() if model_from is None else checkpoint(model_from)[0]
    if model_from is None:
        state[0] = {name: each * 2 for name, each in state[0].items()}
    (point,) = resume([state, checkpoint(12)[1]], 8).points
    assert "restore both" in point.problem


@pytest.mark.parametrize("what", ["steps", "rolls back"])
def test_a_loop_that_goes_behind_the_runs_back_gives_no_point(what, offline):
    job = Job()
    run = job.run(budgets=[40 * ROWS], log_every=5)
    saved = copy.deepcopy(job.train(12, run).state())
    job.train(8, run)
    job.train(3) if what == "steps" else job.load(saved)
    job.train(20, run)
    assert "behind the run's back" in run.points[0].problem


def test_a_state_saved_in_a_branch_cannot_be_resumed(offline):
    job, states = Job(), []
    run = job.run(budgets=BUDGETS[:1], evaluate=lambda: states.append(run.state_dict()) or 1.0)
    job.train(10, run)
    with pytest.raises(InputError, match="saved inside a decay branch"):
        Job().run().load_state_dict(states[0])


def test_a_number_that_the_step_keeps_stays_the_branchs_own_across_a_restart(offline):
    class Feedback(Job):
        feedback = 0.0

        def step(self, batch):
            self.feedback = super().step((batch[0], batch[1] + self.feedback / 10)).item()

    first = Feedback()
    run = first.run(budgets=BUDGETS[1:])
    saved = copy.deepcopy([first.train(19, run).state(), run.state_dict()])
    job = Feedback().load(saved[0])
    job.feedback, run = first.feedback, job.run(budgets=BUDGETS[1:])
    run.load_state_dict(saved[1])
    run.step(make_batch())
    assert_same(job.evaluated, [toy.weights_of(Feedback(schedule(window=(16, 20))).train(20).model)])


@pytest.mark.parametrize("odd", [b"", 10**700, np.longdouble(1) / 3], ids=["no bytes", "huge", "long double"])
def test_a_checkpoint_loads_safely_whatever_scalars_the_step_holds(odd, offline):
    class Odd(Job):
        def __init__(self, held):
            super().__init__()
            self.held, self.keyed = held, {odd: 1}

        def step(self, batch):
            self.held = None if self.keyed[odd] > 17 else self.held
            self.keyed[odd] += 1
            return super().step(batch)

    first = Odd(odd)
    run = first.run(budgets=BUDGETS[1:])
    torch.save([first.train(19, run).state(), run.state_dict()], "saved.pt")
    state, run_state = torch.load("saved.pt", weights_only=True)
    job = Odd(None).load(state)
    job.keyed[odd], run = first.keyed[odd], job.run(budgets=BUDGETS[1:])
    run.load_state_dict(run_state)
    run.step(make_batch())
    assert [point.problem for point in run.points] == [""]
    assert_same(job.evaluated, [toy.weights_of(toy.alone(20, window=(16, 20)).model)])
