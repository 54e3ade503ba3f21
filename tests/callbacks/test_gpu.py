"""bf16, fused AdamW and the CUDA generator; GPU memory; waits for the device."""

import pytest
import torch

from sl_tracker.callbacks import ScalingRun
from tests.callbacks import toy
from tests.callbacks.toy import ROWS, assert_same, schedule, weights_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


class Job:
    def __init__(self, share=None):
        toy.seed_all()
        self.model = toy.make_model().cuda()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=toy.RATE, fused=True)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, share or schedule())
        self.evaluated = []

    def step(self, batch):
        with torch.autocast("cuda", torch.bfloat16):
            loss = toy.loss_of(self.model, batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def weights(self):
        return {name: tensor.cpu() for name, tensor in weights_of(self.model).items()}

    def run(self, **keywords):
        keywords |= {"evaluate": lambda: self.evaluated.append(self.weights()) or 1.0}
        # A count that lives on the GPU, as that of a mask does.
        count = lambda batch: batch[1].isfinite().sum()  # noqa: E731
        return ScalingRun(self.model, self.optimizer, self.step, tokens_per_step=count, **keywords)

    def train(self, steps, run=None):
        for _ in range(steps):
            (run.step if run else self.step)(torch.randn(ROWS, 5, device="cuda").split([4, 1], dim=1))
        return self


@pytest.mark.parametrize("snapshot_dir", [None, "snapshots"])
def test_trunk_and_branch_are_exact(snapshot_dir, offline):
    job = Job()
    job.train(22, job.run(budgets=[20 * ROWS], snapshot_dir=snapshot_dir))
    assert_same(job.weights(), Job().train(22).weights())
    assert_same(job.evaluated, [Job(schedule(window=(16, 20))).train(20).weights()])


def test_no_gpu_memory_is_held_in_a_window_or_after_it(offline):
    job = Job()
    run = job.run(budgets=[20 * ROWS], log_every=1)
    held = []
    for steps in (10, 9, 5):
        job.train(steps, run)
        held.append(torch.cuda.memory_allocated())
    assert held[2] == held[0]
    # In a window, only the latest norms of the weights stay on the GPU, in one block of its allocator.
    assert held[1] - held[0] <= 512


@pytest.mark.parametrize("through_data", [False, True])
def test_an_edit_by_the_loop_is_noticed(through_data, offline):
    job = Job()
    run = job.run(budgets=[20 * ROWS], log_every=100)
    weight = job.train(17, run).model[0].weight
    (weight.data if through_data else weight.detach()).mul_(0.9)
    job.train(3, run)
    assert "the loop changed model.0.weight" in run.points[0].problem


@pytest.mark.parametrize("done", [11, 161], ids=["before the window", "inside it"])
def test_ordinary_steps_never_wait_for_the_device(done, offline):
    job = Job()
    run = job.run(budgets=[200 * ROWS])
    job.train(done, run)
    torch.cuda.set_sync_debug_mode("error")
    try:
        job.train(8, run)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.tokens == (done + 8) * ROWS
