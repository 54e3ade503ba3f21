"""ScalingRun's own options, and what it does with bad input."""

import gc
import math
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pytest
import torch

from sl_tracker import InputError
from sl_tracker.callbacks import ScalingRun, warmup_constant
from tests.callbacks.toy import (
    ROWS,
    Job,
    alone,
    assert_same,
    make_batch,
    schedule,
    validation_loss,
    weights_of,
)


@pytest.mark.parametrize(
    ("name", "shape"), [("linear", lambda p: 1 - p), ("cosine", lambda p: 0.5 * (1 + math.cos(math.pi * p)))]
)
def test_other_decay_shapes(name, shape, offline):
    job = Job()
    job.train(20, job.run(budgets=[160], decay=0.5, decay_shape=name))
    assert_same(job.evaluated[0], weights_of(Job(schedule(window=(10, 20), shape=shape)).train(20).model))


def test_step_returns_the_trunks_result_and_tells_a_branch_apart(offline):
    job, calls = Job(), []
    run = ScalingRun(
        job.model,
        job.optimizer,
        lambda batch: (print(run.in_branch), job.step(batch))[1],
        evaluate=lambda: calls.append(run.in_branch) or 1.0,
        tokens_per_step=ROWS,
        budgets=[160],
    )
    losses = [run.step(make_batch()) for _ in range(20)]
    run.close()
    assert calls == [True, False]
    plain = Job()
    assert_same(losses, [plain.step(make_batch()) for _ in range(20)])


def test_tokens_may_vary_by_step(offline):
    job, sizes = Job(), [2, 30, 7, 12] * 8
    with job.run(tokens_per_step=lambda batch: torch.tensor(len(batch[0])), budgets=[300]) as run:
        for rows in sizes:
            run.step(make_batch(rows=rows))
    (point,) = run.points
    assert (run.tokens, point.step, point.tokens) == (sum(sizes), 24, sum(sizes[:24]))
    assert point.flops == point.tokens * (4 * 4 * 16 + 6 * 16)  # the first layer's input needs no gradient

    scratch = Job(schedule(window=(19, 24)))
    for rows in sizes[:24]:
        scratch.step(make_batch(rows=rows))
    assert_same(job.evaluated[0], weights_of(scratch.model))


def test_a_loop_that_stops_within_a_step_of_the_budget_gets_its_point(offline):
    job = Job()
    with job.run(budgets=[199]) as run:
        job.train(199 // ROWS, run)
    assert [(point.tokens, point.problem) for point in run.points] == [(192, "")]
    assert_same(job.evaluated[-1], weights_of(alone(24, window=(20, 24)).model))


def test_a_decay_of_one_step_is_no_decay(offline):
    job = Job()
    run = job.run(budgets=[80], decay=0.1)
    job.train(10, run)
    assert "under two steps" in run.points[0].problem


def test_after_the_last_decay_the_model_stays_annealed(offline, caplog):
    job = Job()
    with job.run(budgets=[160], decay_last=True, log_every=1, evaluate_every=6) as run:
        job.train(20, run)
        annealed = [param.clone() for param in job.model.parameters()]
        assert run.done
        assert not caplog.text
        job.train(2, run)
    assert_same(list(job.model.parameters()), annealed)
    assert [log["lr"] for log in offline.logs if "lr" in log][16:21] == [
        pytest.approx(0.01 * (1 - math.sqrt(p))) for p in (0, 0.25, 0.5, 0.75, 1)
    ]
    assert [[log["step"] for log in offline.logs if key in log] for key in ("loss", "decay_loss")] == [
        [6, 12],
        [18],
    ]
    assert caplog.text.count("learning rate is zero") == 1


def test_other_metrics_reach_the_point(store):
    job = Job()
    scores = {"accuracy": torch.tensor(0.25), "pass@8": 0.5, "note": "text", "per_class": torch.ones(3)}
    place = {"experiment": store.experiment, "tracking_uri": store.uri}
    with job.run(evaluate=lambda: {"loss": 2.0, **scores}, budgets=[160], unit="images", **place) as run:
        job.train(20, run)
    (point,) = store.points().to_dict("records")
    assert (point["accuracy"], point["pass@8"]) == (0.25, 0.5)
    (trunk,) = store.runs("trunk")
    assert (store.history(trunk, "accuracy"), trunk.data.params["sl.unit"]) == ([(20, 0.25)], "images")


def test_logging_only_joins_the_active_run_and_takes_a_final_loss(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    job = Job(lambda done: min((done + 1) / 4, 1 - (done - 3) / 30))
    with mlflow.start_run(experiment_id=store.client.create_experiment(store.experiment)) as active:
        with ScalingRun(job.model, job.optimizer, tokens_per_step=ROWS) as run:
            for _ in range(30):
                job.step(make_batch())
                run.step()
            run.log_point(validation_loss(job.model))
        assert store.client.get_run(active.info.run_id).info.status == "RUNNING"
    assert [trunk.info.run_id for trunk in store.runs("trunk")] == [active.info.run_id]
    (point,) = store.points().itertuples()
    assert (point.tokens, point.flops, point.lr, point.left_out) == (240, 240 * 352, 0.01, "")
    assert point.loss == validation_loss(job.model)


def test_log_point_needs_no_steps(offline):
    job = Job()
    run = ScalingRun(job.model, job.optimizer)
    with pytest.raises(InputError, match="needs tokens="):
        run.log_point(2.0)
    run.log_point({"loss": 2.0, "accuracy": 0.5}, tokens="2M")
    run.log_point(math.inf, tokens="3M", flops=1e9)
    good, diverged = run.points
    assert (good.flops, good.metrics) == (6 * run.params * 2e6, {"accuracy": 0.5})
    assert (diverged.flops, diverged.problem) == (1e9, "diverged: the loss is inf")


def test_a_known_warm_up_is_checked_on_the_first_step(offline, caplog):
    job = Job()
    job.scheduler = warmup_constant(job.optimizer, 50)
    run = job.run(budgets=[400, 490])
    job.train(1, run)
    assert caplog.messages == [
        "sl-tracker: budget 400 would decay inside the warm-up and give no point; budgets must be above 490"
    ]
    job.train(61, run)
    assert [bool(point.problem) for point in run.points] == [True, False]


def test_an_optimizer_that_sets_its_own_rate_gives_no_point(offline):
    from transformers import Adafactor

    job = Job()
    job.optimizer, job.scheduler = Adafactor(job.model.parameters()), SimpleNamespace(step=list)
    run = job.run(budgets=[160])
    job.train(21, run)
    assert "none to decay" in run.points[0].problem


def test_by_default_the_trunk_is_evaluated_ever_less_often(offline):
    job = Job()
    with ScalingRun(
        job.model, job.optimizer, tokens_per_step=1, flops_per_token=1, evaluate=lambda: 1
    ) as run:
        for _ in range(1100):
            run.step()
    assert [log["step"] for log in offline.logs if "loss" in log] == [256, 362, 512, 724, 1024, 1100]


def test_a_very_slow_decay_is_still_seen(offline):
    job = Job(lambda done: 1 - done / 5e6)
    run = job.run(budgets=[160])
    job.train(20, run)
    assert "not constant" in run.points[0].problem


def test_the_cost_is_stated_before_the_first_step(offline, capsys):
    model = torch.nn.Linear(1000, 1000, bias=False)
    optimizer = torch.optim.AdamW(model.parameters())
    run = ScalingRun(
        model, optimizer, lambda _: 1 / 0, evaluate=float, tokens_per_step=1, budgets=[100, 110, 400]
    )
    with pytest.raises(ZeroDivisionError):
        run.step()
    assert (
        "add 30% to the training and use host memory: up to 3 snapshots of about 16 MB"
        in capsys.readouterr().err
    )
    assert run.steps == 0


def test_snapshots_larger_than_memory_are_refused_at_the_start(offline):
    model = torch.nn.Linear(10**6, 10**6, device="meta")
    run = ScalingRun(model, torch.optim.AdamW(model.parameters()), print, evaluate=float, budgets=[100])
    with pytest.raises(InputError, match="more than this host's memory; pass snapshot_dir="):
        run.step()


def test_batches_larger_than_memory_cost_their_budget_after_one_step(offline):
    job = Job()
    run = job.run(budgets=[160, "10T"])
    job.train(1, run)
    assert [point.problem[:35] for point in run.points] == ["the batches of its decay need 40 TB"]
    job.train(19, run)
    assert run.points[0].problem == ""


def test_snapshots_on_disk_leave_no_file(offline):
    job = Job()
    job.train(18, job.run(budgets=[160], snapshot_dir="snapshots"))
    assert list(Path("snapshots").iterdir()) == []


def test_memory_is_released_after_a_branch_and_stays_flat(offline):
    job = Job()
    run = job.run(budgets=[800], log_every=10**6, evaluate=lambda: 1.0)

    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    job.train(70, run)
    tracemalloc.start()
    try:
        job.train(29, run)
        in_window = held()
        job.train(2, run)
        after = held()
        job.train(200, run)
        assert max(after, held()) < in_window / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"budgets": "100M"}, "budgets must be a list"),
        ({"budgets": 100}, "budgets must be a list"),
        ({"budgets": [0]}, "budgets: a size must be a positive"),
        ({"budgets": [math.nan]}, "budgets: a size must be a positive"),
        ({"budgets": ["lots"]}, "'lots' is not a number"),
        ({"budgets": [1e300]}, "budgets must be at most"),
        ({"budgets": range(1, 10**9)}, "at most 100 budgets"),
        ({"budgets": [100], "evaluate": None}, "pass evaluate="),
        ({"decay_floor": 1}, "decay_floor must be 0 or more, and below 1"),
        ({"decay_shape": lambda progress: progress}, "end lower than it starts"),
        ({"decay_shape": lambda: 1}, "must take a number from 0 to 1"),
        ({"on_decay": 3}, "on_decay must be a function"),
        ({"tokens_seen": -5}, "tokens_seen: a size must be"),
        ({"decay": 20}, "decay must be between 0 and 1, not 20"),
        ({"decay_shape": "cos"}, "one of sqrt, linear, cosine"),
        ({"decay_last": True}, "budgets must be given with decay_last"),
        ({"tokens_per_step": -1}, "tokens_per_step: a size must be"),
        ({"tokens_per_step": 0.5}, "a whole number"),
        ({"tokens_per_step": None}, "pass tokens_per_step="),
        ({"tokens_per_step": lambda _: math.nan}, "one finite number"),
        ({"tokens_per_step": lambda batch: batch[0]}, "one finite number"),
        ({"log_every": 0}, "log_every must be a whole number"),
        ({"evaluate": 2.5}, "evaluate must be a function"),
        ({"state": [3]}, "state must be a list of objects"),
        ({"seed": "abc"}, "seed must be a whole number"),
        ({"study": 3}, "study must be text"),
        ({"weights_dir": 3}, "weights_dir must be a path"),
        ({"fork": "nowhere"}, "not a whole fork"),
    ],
)
def test_bad_input_is_refused_before_any_training(keywords, message, offline):
    job = Job()
    before = weights_of(job.model)
    with pytest.raises(InputError, match=message):
        job.train(1, job.run(**keywords))
    assert_same(weights_of(job.model), before)


def test_wrong_objects_are_refused(offline):
    job = Job()
    with pytest.raises(InputError, match="model must be"):
        ScalingRun(job.optimizer, job.model)
    with pytest.raises(InputError, match="optimizer must be"):
        ScalingRun(job.model, job.step)
    with pytest.raises(InputError, match="need the step function"):
        ScalingRun(job.model, job.optimizer, evaluate=job.evaluate, budgets=[100])
