"""Loops that are built on other libraries: torchtitan, torchao, schedulefree and Accelerate."""

import os
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sl_tracker.callbacks import ScalingRun
from tests.callbacks import toy
from tests.callbacks.launch import torchrun
from tests.callbacks.toy import ROWS, assert_same, loss_of, make_batch, schedule, weights_of

WINDOW = (16, 20)
TORCHTITAN = Path(sys.prefix, "torchtitan")


def test_torchtitan_in_a_pipeline(store, tmp_path):
    if not (TORCHTITAN / "triton").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`make test` installs torchtitan, on Linux")
    finished = torchrun(tmp_path, "-m", "tests.callbacks.torchtitan_ranks", store.uri, packages=TORCHTITAN)
    assert finished.returncode == 0, finished.stderr[-5000:]
    (point,) = store.points("torchtitan").itertuples()
    assert (point.left_out, point.lr) == ("", 1e-3)


class Quantized(toy.Job):
    """torchao quantizes only the moments of tensors that have 4,096 elements or more."""

    def __init__(self, name, share=None):
        import torchao.optim

        toy.seed_all()
        self.model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 1))
        self.optimizer = getattr(torchao.optim, name)(self.model.parameters(), lr=toy.RATE)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, share or schedule())
        self.evaluated = []


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit"])
@torch.compiler.set_stance("force_eager")
def test_torchao_low_bit_optimizers(name, offline):
    keywords = {"budgets": [20 * ROWS], "snapshot_dir": "snapshots"}
    first = Quantized(name)
    with first.run(**keywords) as run:
        first.train(18, run)
    torch.save([first.state(), run.state_dict()], "saved.pt")
    state, run_state = torch.load("saved.pt")

    job = Quantized(name).load(state)
    run = job.run(**keywords)
    run.load_state_dict(run_state)
    job.train(4, run)
    assert "OptimState" in type(job.optimizer.state[job.model[2].weight]["exp_avg"]).__name__
    assert [point.problem for point in run.points] == [""]
    assert_same(weights_of(job.model), weights_of(Quantized(name).train(22).model))
    assert_same(job.evaluated, [weights_of(Quantized(name, schedule(window=WINDOW)).train(20).model)])


class ScheduleFree(toy.Job):
    def __init__(self, share=None):
        import schedulefree

        super().__init__()
        self.optimizer = schedulefree.AdamWScheduleFree(self.model.parameters(), lr=toy.RATE)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, share or schedule())

    def step(self, batch):
        self.optimizer.train()
        return super().step(batch)

    def evaluate(self):
        self.optimizer.eval()
        return super().evaluate()


@pytest.mark.parametrize("budgets", [[], [20 * ROWS]])
def test_a_schedule_free_evaluation_leaves_the_training_weights(budgets, offline):
    job = ScheduleFree()
    run = job.run(evaluate_every=5, budgets=budgets)
    assert_same(job.train(22, run).state(), ScheduleFree().train(22).state())
    scratch = ScheduleFree(schedule(window=WINDOW)).train(20)
    assert [point.loss for point in run.points] == [scratch.evaluate()] * len(budgets)


def test_a_schedule_free_loop_may_evaluate_inside_a_window(offline):
    def train(job, step):
        for done in range(1, 21):
            step(make_batch())
            if done == 18:
                job.optimizer.eval()
                job.optimizer.train()
        return job

    job, scratch = ScheduleFree(), ScheduleFree(schedule(window=WINDOW))
    run = job.run(budgets=[20 * ROWS])
    toy.seed_all()
    train(job, run.step)
    toy.seed_all()
    assert run.points[0].loss == pytest.approx(train(scratch, scratch.step).evaluate(), rel=1e-5)


@pytest.mark.parametrize("draws", [False, True], ids=["given its batches", "draws them"])
@pytest.mark.parametrize(("batches_in_epoch", "abandoned"), [(20, 0), (35, 0), (20, 200), (35, 1500)])
def test_accelerate_with_accumulation(batches_in_epoch, abandoned, draws, offline, monkeypatch):
    """The budget ends on an epoch's last batch, or the window spans the end of an epoch.

    Accelerate keeps, for the whole process, an entry for each loader that was not read to its end.
    """
    from accelerate import Accelerator
    from accelerate.state import GradientState

    monkeypatch.setattr(GradientState(), "dataloader_references", [None] * (1 + abandoned))

    def train(steps, share, **keywords):
        toy.seed_all()
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = toy.make_model()
        loader = DataLoader(TensorDataset(*make_batch(rows=batches_in_epoch * ROWS)), ROWS)
        model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)

        def step(micro_batches):
            for batch in micro_batches:
                with accelerator.accumulate(model):
                    accelerator.backward(loss_of(model, batch))
                    optimizer.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    return

        def evaluate():
            return toy.validation_loss(model)

        run = keywords and ScalingRun(
            model, optimizer, step, evaluate=evaluate, tokens_per_step=1, **keywords
        )
        batches = (batch for _ in range(3) for batch in loader)
        for done in range(steps):
            optimizer.param_groups[0]["lr"] = toy.RATE * share(done)
            (run.step if run else step)(batches if draws else [next(batches), next(batches)])
        return weights_of(model), evaluate(), run

    weights, _, run = train(22, schedule(), budgets=[20])
    assert_same(weights, train(22, schedule())[0])
    assert [(point.problem, point.loss) for point in run.points] == [
        ("", train(20, schedule(window=WINDOW))[1])
    ]
