"""What the callback records is enough to rebuild the learning rate of every step, on trunks and branches."""

import math

import numpy as np
import pytest
import torch

from sl_tracker import load_curves
from sl_tracker.callbacks.trunk.run_log import RunLog
from sl_tracker.tracking import keys
from tests.callbacks.toy import RATE, ROWS, Job, make_batch, schedule
from tests.logs.written import rates_of

WARMUP = 23
SHAPES = {"sqrt": lambda p: 1 - math.sqrt(p), "cubic": lambda p: 1 - p**3}


def rates(steps, fork=None, shape="sqrt", floor=0.0):
    share = schedule(WARMUP, fork and (fork, steps), lambda p: floor + (1 - floor) * SHAPES[shape](p))
    return pytest.approx([RATE * share(done) for done in range(steps)], abs=0.002 * RATE)


def start(store, job, **keywords):
    usual = {
        "budgets": [100 * ROWS, 200 * ROWS],
        "evaluate_every": 20,
        "name": "a",
        "decay_last": "budgets" not in keywords,
    }
    return job.run(experiment=store.experiment, tracking_uri=store.uri, **usual | keywords)


def curves_of(store):
    return load_curves(store.experiment, tracking_uri=store.uri)


@pytest.mark.parametrize(("shape", "floor"), [("sqrt", 0.0), ("cubic", 0.1)])
def test_a_trunk_and_its_branch_have_every_rate_and_loss(store, shape, floor):
    job = Job(schedule(WARMUP))
    with start(store, job, decay_shape=shape if shape == "sqrt" else SHAPES[shape], decay_floor=floor) as run:
        job.train(200, run)

    curves = curves_of(store)

    assert rates_of(curves, "a") == rates(200, 160, shape, floor)
    assert rates_of(curves, "a @ 800") == rates(100, 80, shape, floor)
    assert curves["step"].tolist() == [*range(20, 201, 20), 100]
    assert (curves["tokens"] == ROWS * curves["step"]).all() and set(curves["trunk"]) == {"a"}
    assert curves.loc[curves["annealed"], "loss"].tolist() == [point.loss for point in run.points[::-1]]
    assert len(store.history(store.runs("trunk")[0], keys.SCHEDULE)) < 45


def test_a_branch_forks_on_the_right_step_though_the_batch_grows(store):
    job = Job(schedule(WARMUP))
    with start(
        store, job, tokens_per_step=lambda batch: len(batch[0]), budgets=[800], decay_last=False
    ) as run:
        while run.tokens < 800:
            run.step(make_batch(rows=4 if run.steps < 100 else 16))
    assert rates_of(curves_of(store), "a @ 800") == rates(125, 115)


def test_any_schedule_of_the_main_group_is_kept_and_ends_in_its_point(store):
    def share(done):
        return 0.55 + 0.45 * math.cos(done / 9) if done < 70 else 0.3 if done < 85 else 0.01

    job = Job()
    groups = [{"params": job.model[4].parameters(), "lr": 1e-4}, {"params": job.model[0].parameters()}]
    job.optimizer = torch.optim.AdamW(groups, lr=RATE)
    job.scheduler = torch.optim.lr_scheduler.LambdaLR(job.optimizer, share)
    with start(store, job, budgets=[]) as run:
        job.train(95, run)
        run.log_point(1.5)

    curves = curves_of(store)

    assert rates_of(curves, "a") == pytest.approx(
        [RATE * share(done) for done in range(95)], abs=0.001 * RATE
    )
    assert curves.loc[curves["annealed"], ["run", "step", "loss"]].to_numpy().tolist() == [["a", 95, 1.5]]


@pytest.mark.parametrize("name", ["a", "fork"])
def test_a_resumed_or_forked_trunk_has_the_rates_that_led_to_it(store, name):
    job = Job(lambda done: schedule(WARMUP)(done) * (0.5 if done >= 57 else 1))
    with start(store, job, budgets=[]) as run:
        job.train(50, run)
        saved, state = run.state_dict(), job.state()
        job.train(15, run)
    job = Job(lambda done: 0.2 if done >= 50 else 1).load(state)
    job.scheduler.last_epoch, job.optimizer.param_groups[0]["lr"] = 50, 0.2 * RATE
    with start(store, job, budgets=[], name=name) as run:
        run.load_state_dict(saved)
        job.train(30, run)
    expected = RATE * np.r_[np.minimum(np.arange(1, 51) / WARMUP, 1), [0.2] * 30]
    assert rates_of(curves_of(store), name) == pytest.approx(expected, abs=0.001 * RATE)


@pytest.mark.parametrize(("steps", "decay_last"), [(60, False), (185, False), (185, True)])
def test_a_running_trunk_has_its_plan_to_the_end_of_its_last_budget(store, steps, decay_last):
    job = Job(schedule(WARMUP))
    with start(store, job, decay_last=decay_last) as run:
        job.train(steps, run)
    store.client.update_run(store.runs("trunk")[0].info.run_id, "RUNNING")
    curves = curves_of(store)
    assert rates_of(curves.assign(schedule=curves["plan"].fillna("1:1")), "a") == rates(200, 160)
    assert rates_of(curves, "a")[-1] == pytest.approx(
        rates(200, 160).expected[184] if decay_last else RATE, rel=0.01
    )
    assert (curves["running"] == (curves["run"] == "a")).all()


@pytest.mark.parametrize("shape", SHAPES)
def test_a_run_of_the_first_release_has_its_rates_from_what_that_logged(store, monkeypatch, shape):
    monkeypatch.setattr("sl_tracker.callbacks.trunk.schedule_log.ScheduleLog._write", lambda *_: None)
    monkeypatch.setattr("sl_tracker.callbacks.trunk.run_log.RunLog.fork", lambda *_: None)
    monkeypatch.setattr("sl_tracker.callbacks.schedule.Decay.corners", None)
    first_facts = RunLog._first_facts
    monkeypatch.setattr(RunLog, "_first_facts", lambda log: first_facts(log) | {"budgets": None})
    job = Job(schedule(WARMUP))
    with start(store, job, decay_shape=shape if shape == "sqrt" else SHAPES[shape]) as run:
        job.train(200, run)
    curves = curves_of(store)
    # The rate was logged every ten steps, so it is known only roughly between those.
    for name, steps in {"a": 200, "a @ 800": 100}.items():
        found, expected = rates_of(curves, name), rates(steps, 0.8 * steps, shape).expected
        assert found[9::10] == pytest.approx(expected[9::10], abs=0.01 * RATE)
        assert found.sum() == pytest.approx(sum(expected), rel=0.01)
    assert curves["annealed"].sum() == 2
