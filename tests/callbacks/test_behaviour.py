"""The same promises, for the plain loop, Lightning and Transformers."""

import math
from pathlib import Path

import pytest
import torch

from tests.callbacks.fronts import FRONTS, Job, make_lm, tokens_after, true_loss, window_of
from tests.callbacks.toy import assert_same, schedule

pytestmark = pytest.mark.parametrize("front", FRONTS)

# With this decay the last two windows overlap, and all of them span epochs.
BUDGETS, DECAY, STEPS = [400, 650, 800], 0.3, 21


def kept_weights(budget):
    (path,) = Path("weights").glob(f"*-{budget}.pt")
    return torch.load(path)


def as_lm(weights, front):
    return (
        {name.removeprefix("model."): each for name, each in weights.items()}
        if front == "lightning"
        else weights
    )


@pytest.mark.parametrize("lm", ["gpt2", "llama"])
def test_trunk_and_branches_are_exact(front, lm, offline, caplog):
    scaling = {"budgets": BUDGETS, "decay": DECAY, "weights_dir": "weights", "evaluate_every": 5}
    job = Job(lm, STEPS, scaling).train(front)
    assert "sl-tracker:" not in caplog.text

    without = Job(lm, STEPS).train(front)
    assert_same([job.weights, job.random, job.logged], [without.weights, without.random, without.logged])

    assert [point.budget for point in job.points] == BUDGETS
    for point in job.points:
        start, end = window_of(point.budget, DECAY)
        scratch = Job(lm, end, share=schedule(window=(start, end))).train(front)
        assert_same(as_lm(kept_weights(point.budget), front), scratch.weights)
        assert (point.step, point.tokens, point.problem) == (end, tokens_after(end), "")
        assert point.loss == pytest.approx(true_loss(scratch.model), rel=1e-6)


def test_each_point_is_a_child_run_that_the_analyzer_reads(front, store):
    facts = {"study": "web", "data": "c4", "tokenizer": "bytes", "validation_set": "c4-val", "seed": 7}
    scaling = {"experiment": store.experiment, "tracking_uri": store.uri, "unique_tokens": "1k", **facts}
    job = Job("gpt2", STEPS, scaling | {"budgets": [400, 800], "log_every": 4}).train(front)

    (trunk,) = store.runs("trunk")
    assert trunk.info.status == "FINISHED"
    assert {run.data.tags["mlflow.parentRunId"] for run in store.runs("point")} == {trunk.info.run_id}
    assert dict(store.history(trunk, "tokens")) == {n: tokens_after(n) for n in (4, 8, 12, 16, 20, 21)}
    assert dict(store.history(trunk, "lr"))[8] == 0.01
    assert store.history(trunk, "loss") == [(STEPS, pytest.approx(true_loss(job.model), rel=1e-6))]
    assert all(speed > 0 for _, speed in store.history(trunk, "tokens_per_second"))
    assert trunk.data.params["sl.flops_formula"].startswith("counted")

    table = store.points().sort_values("tokens")
    assert list(table.left_out) == ["", ""]
    assert list(table.loss) == [point.loss for point in job.points]
    assert list(table.flops) == [point.flops for point in job.points]
    assert set(table.params) == {sum(param.numel() for param in job.model.parameters())}
    row = table.iloc[0]
    assert (row.lr, row.unique_tokens, row.seed, row.validation_set) == (0.01, 1000, 7, "c4-val")
    assert row.batch_tokens == round(row.tokens / job.points[0].step)
    assert 0 < row.mfu < 1


def test_flops_agree_with_pytorch(front, offline):
    from torch.utils.flop_counter import FlopCounterMode

    job = Job("llama", 4, {}).train(front)
    model = make_lm("llama")
    model.set_attn_implementation("eager")
    ids = torch.stack([row["input_ids"] for row in job.rows])
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    assert offline.logs[-1]["flops"] == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_last_budget_can_decay_in_the_trunk(front, offline):
    budget = tokens_after(20)
    job = Job("gpt2", 20, {"budgets": [400, budget], "decay_last": True}).train(front)
    assert [point.problem for point in job.points] == ["", ""]
    assert job.points[-1].loss == pytest.approx(true_loss(job.model), rel=1e-6)
    start, end = window_of(budget)
    assert_same(job.weights, Job("gpt2", 20, share=schedule(window=(start, end))).train(front).weights)


def test_resuming_inside_a_window_loses_nothing(front, store):
    scaling = {"experiment": store.experiment, "tracking_uri": store.uri, "budgets": [400, 750], "decay": 0.3}
    assert window_of(750, 0.3)[0] < 16 < window_of(750, 0.3)[1]
    Job("gpt2", 16, scaling, save_at=16).train(front)
    assert sorted(store.points().left_out)[1].startswith("training ended before it")

    (point,) = Job("gpt2", 20, scaling, resume=True).train(front).points
    assert (point.tokens, point.problem) == (tokens_after(window_of(750)[1]), "")
    assert list(store.points().left_out) == ["", ""]
    (trunk,) = store.runs("trunk")
    assert store.history(trunk, "tokens")[-1] == (20, tokens_after(20))


@pytest.mark.parametrize(
    ("evaluate", "problem"),
    [(lambda: 1 / 0, "evaluate raised ZeroDivisionError"), (lambda: math.nan, "diverged")],
)
def test_a_failing_evaluation_marks_the_point_and_spares_the_trunk(front, evaluate, problem, offline):
    job = Job("gpt2", 12, {"budgets": [400], "evaluate": evaluate}).train(front)
    assert job.points[0].problem.startswith(problem)
    assert_same(job.weights, Job("gpt2", 12).train(front).weights)


def test_a_decaying_trunk_gives_no_point(front, offline, caplog):
    job = Job("gpt2", 12, {"budgets": [400]}, share=lambda done: 1 - done / 100).train(front)
    assert "not constant (it fell from 0.0099 to 0.0098 on step 3)" in job.points[0].problem
    assert job.points[0].step == 3
    assert "not constant" in caplog.text


def test_budgets_inside_the_warm_up_or_past_the_end_give_no_point(front, offline, caplog):
    job = Job("gpt2", 16, {"budgets": [300, 600, 5000], "decay": 0.3}, share=schedule(warmup=8)).train(front)
    assert [point.problem[:33] for point in job.points] == [
        "its decay would start inside the ",
        "",
        "training ended before it, at 672 ",
    ]
    assert ("5k lies past the end" in caplog.text) == (front != "plain")  # a plain loop has no known end
