"""The callback's side of a study: `job=`, and the job in the environment."""

import itertools
import os
import signal
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim.optimizer import register_optimizer_step_post_hook

import sl_tracker
from sl_tracker.callbacks import ScalingRun, warmup_constant
from sl_tracker.errors import InputError
from sl_tracker.running.launched_job import INTERRUPTED_EXIT, JOB_VARIABLE, LaunchedJob, Report
from tests.running import toy
from tests.running.toy import BATCH, job_of, train


@pytest.fixture
def launched(tmp_path, store):
    def launch(job, attempt=0):
        folder = str(tmp_path / job.id / f"attempt-{attempt}")
        place = {"experiment": store.experiment, "tracking_uri": store.uri, "folder": folder}
        return LaunchedJob(**vars(job), **place, trunk=job.id, attempt=attempt)

    return launch


def losses_of(run):
    return {point.budget: point.problem or point.loss for point in run.points}


def by_hand(job, /, schedule=lambda optimizer: warmup_constant(optimizer, 10), **keywords):
    """The same training with its own scheduler, which is the reference unless `keywords` name the job."""
    torch.manual_seed(job.seed)
    model, validation = toy.build(job.size), torch.randn(256, 8)
    optimizer = torch.optim.AdamW(model.parameters(), job.lr)
    scheduler = schedule(optimizer)

    def train_step(batch):
        toy.loss_of(model, batch + 0.01 * torch.randn_like(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    keywords = keywords or {"budgets": job.budgets, "tokens_per_step": BATCH, "decay_last": True}
    evaluate = torch.no_grad()(lambda: toy.loss_of(model, validation))
    with ScalingRun(model, optimizer, train_step, evaluate=evaluate, **keywords) as run:
        while not run.done:
            run.step(torch.randn(BATCH, 8))
    return run


def test_a_job_trains_as_its_own_warm_up_and_rate_would_whatever_the_script_sets(offline):
    job = job_of()
    expected = losses_of(by_hand(job))
    cosine = lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)  # noqa: E731

    assert list(expected) == list(job.budgets) and all(type(each) is float for each in expected.values())
    assert losses_of(train(job)) == expected
    assert losses_of(train(job, lr=0.5)) == pytest.approx(expected, rel=1e-6)
    assert losses_of(by_hand(job, job=job)) == expected
    assert losses_of(by_hand(job, cosine, job=job)) == expected


def test_parameter_groups_keep_their_ratio(offline):
    job, model, seen = job_of(lr=0.04), toy.build(16), []
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.001}]
    optimizer = torch.optim.SGD(groups, lr=0.01)
    optimizer.register_step_pre_hook(lambda *_: seen.append([each["lr"] for each in optimizer.param_groups]))

    def train_step(batch):
        toy.loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    with ScalingRun(model, optimizer, train_step, job=job, evaluate=lambda: 1.0, budgets=[BATCH * 40]) as run:
        for _ in range(12):
            run.step(torch.randn(BATCH, 8))

    assert seen[0] == pytest.approx([0.004, 0.0004])
    assert seen[-1] == pytest.approx([0.04, 0.004])


def test_the_job_in_the_environment_is_found_and_other_keywords_outrank_it(launched, store, monkeypatch):
    job = launched(job_of(margin=2, decay=0.3, seed=7))
    monkeypatch.setenv(JOB_VARIABLE, job.to_json())
    assert sl_tracker.current_job() == job

    by_hand(job, study="mine", budgets=[BATCH * 50], decay=0.2)

    (trunk,), points = store.runs("trunk"), store.points()
    assert points[["study", "tokens", "seed", "lr"]].to_numpy().tolist() == [["mine", BATCH * 50, 7, 0.01]]
    assert (trunk.data.params["sl.decay"], trunk.data.tags["sl.id"]) == ("0.2", job.trunk)


@pytest.mark.parametrize("text", ["3", "{", '{"version": 1}', '{"version": 99}'])
def test_a_damaged_job_in_the_environment_is_refused(text, monkeypatch):
    monkeypatch.setenv(JOB_VARIABLE, text)
    with pytest.raises(InputError, match=JOB_VARIABLE):
        sl_tracker.current_job()


def test_no_job_spends_more_than_its_allowance_or_than_it_has_reported(launched, offline):
    attempts = itertools.count()

    @settings(max_examples=15)
    @given(
        steps=st.lists(st.integers(20, 90), min_size=1, max_size=3, unique=True).map(sorted),
        margin=st.sampled_from([0.001, 0.3, 0.8, 1.0, 1.5]),
    )
    def check(steps, margin):
        job, updates = launched(job_of(steps=steps, margin=margin), next(attempts)), []
        each = 6 * toy.params_of(16) * BATCH

        def count(*_):
            updates.append(Report.read(job.folder).flops)

        handle = register_optimizer_step_post_hook(count)
        try:
            run = train(job, flops_per_token=each / BATCH)
        finally:
            handle.remove()
        report = Report.read(job.folder)
        assert report.flops == pytest.approx(len(updates) * each) and report.flops <= job.max_flops
        assert all(number * each <= ahead * (1 + 1e-9) for number, ahead in enumerate(updates, 1))
        assert report.stopped == ("too costly" if margin < 1 else "")
        assert margin >= 1 or len(updates) <= 1
        assert (report.params, report.flops_per_token) == (toy.params_of(16), each / BATCH)
        assert all(bool(point.problem) == (margin < 1) for point in run.points)

    check()


def test_a_dearer_decay_of_the_scripts_own_is_reported_as_dearer_tokens(launched, offline):
    job = launched(job_of(steps=[200, 400, 800], margin=1.02))

    train(job, decay=0.5, flops_per_token=6 * job.params)

    report = Report.read(job.folder)
    assert report.stopped == "too costly"
    assert report.flops_per_token * job.trained_tokens == pytest.approx(6 * job.params * BATCH * 1100)


def test_a_job_whose_evaluation_is_broken_fails_on_its_first_step(offline):
    model = toy.build(16)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    run = ScalingRun(model, optimizer, job=job_of(steps=[30]), evaluate=lambda: 1 / 0)
    with pytest.raises(InputError, match="would give no point, since evaluate raised ZeroDivision"), run:
        toy.loss_of(model, torch.randn(BATCH, 8)).backward()
        optimizer.step()
        run.step()


def test_a_loop_that_ignores_done_is_ended_with_its_job(offline):
    job, model = job_of(steps=[30]), toy.build(16)
    optimizer = torch.optim.SGD(model.parameters(), job.lr)

    def train_step(batch):
        toy.loss_of(model, batch).backward()
        optimizer.step()

    with ScalingRun(model, optimizer, train_step, job=job, evaluate=lambda: 1.0) as run:
        for _ in range(1000):
            run.step(torch.randn(BATCH, 8))

    assert (run.steps, losses_of(run)) == (30, {30 * BATCH: 1.0})


@pytest.mark.parametrize("lr", [20, 1e30])
def test_a_diverged_job_is_stopped_early(lr, launched, offline):
    job = launched(job_of(lr=lr, steps=[1000, 2000]))

    run = train(job, in_step=lambda optimizer: optimizer.param_groups[0].update(weight_decay=0.2))

    assert run.steps <= 80
    assert [point.problem[:9] for point in run.points] == ["diverged:"] * 2
    assert Report.read(job.folder).stopped == "diverged"


def test_a_script_with_another_batch_size_is_refused(offline):
    model = torch.nn.Embedding(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train_step(batch):
        model(batch["input_ids"]).sum().backward()
        optimizer.step()

    run = ScalingRun(model, optimizer, train_step, job=job_of(), evaluate=lambda: 1.0)
    with pytest.raises(InputError, match="job is for 32 tokens a step, but this step had 64"), run:
        run.step({"input_ids": torch.zeros(8, 8, dtype=torch.long)})


# Inside the warm-up, inside a branch's window, between the budgets, and inside the trunk's own decay.
@pytest.mark.parametrize("step", [2, 35, 50, 70])
def test_a_job_that_is_asked_to_stop_resumes_to_the_same_points(step, launched, offline):
    whole = train(plain := job_of())
    first, second = launched(plain), launched(plain, attempt=1)
    stop = lambda run: run.steps == step and os.kill(os.getpid(), signal.SIGTERM)  # noqa: E731

    with pytest.raises(SystemExit) as left:
        train(first, stop)
    steps = []
    resumed = train(second, lambda run: steps.append(run.steps))

    assert left.value.code == INTERRUPTED_EXIT
    assert steps == list(range(1, 81))
    assert losses_of(resumed) == {key: loss for key, loss in losses_of(whole).items() if key > step * BATCH}
    before, after = Report.read(first.folder), Report.read(second.folder)
    assert before.flops + after.flops < 1.05 * plain.flops
    assert after.flops < 1.02 * plain.flops - before.kept_flops


def test_a_requeued_attempt_counts_what_it_had_spent(launched, offline):
    job = launched(job_of())
    Report(flops=0.5 * job.max_flops).write(job.folder)

    with pytest.raises(SystemExit) as left:
        train(job)

    assert left.value.code == INTERRUPTED_EXIT
    assert 0.5 < Report.read(job.folder).flops / job.max_flops < 0.52
    assert train(replace(job, max_flops=2 * job.max_flops)).points[-1].problem == ""
