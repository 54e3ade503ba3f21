"""torch.compile: exact, and with no compilation that the trunk alone would not need."""

import logging

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.callbacks.toy import ROWS, Job, alone, assert_same, make_batch, schedule, weights_of


def compiled(how, share=None):
    torch.compiler.reset()
    job, backend = Job(share), CompileCounterWithBackend("aot_eager")
    if how == "model":
        job.model = torch.compile(job.model, backend=backend, fullgraph=True)
    elif how == "optimizer":
        job.optimizer.param_groups[0]["lr"] = torch.tensor(job.optimizer.param_groups[0]["lr"])
        job.optimizer.step = torch.compile(job.optimizer.step, backend=backend)
    job.evaluate = lambda: job.evaluated.append(weights_of(job.model)) or 1.0
    return job, backend


@pytest.mark.parametrize("how", ["model", "optimizer"])
def test_compiled_training_is_exact(how, offline, caplog):
    job, backend = compiled(how)
    run = job.run(budgets=[20 * ROWS])
    trunk = job.train(22, run).state()
    assert run.flops == 22 * ROWS * 352
    assert "sl-tracker" not in caplog.text

    plain, plain_backend = compiled(how)
    assert_same(trunk, plain.train(22).state())
    assert 0 < backend.frame_count <= plain_backend.frame_count
    scratch = compiled(how, schedule(window=(16, 20)))[0].train(20)
    torch.testing.assert_close(
        job.evaluated[0], weights_of(scratch.model), rtol=0, atol=1e-6 * (how != "model")
    )


@pytest.mark.parametrize("reclaim", [lambda old: old.untyped_storage().resize_(0), lambda old: old.fill_(-1)])
def test_the_outputs_of_a_cuda_graph_outlive_a_branch(reclaim, offline):
    """With mode="reduce-overhead", each call takes back the memory of the last one's outputs."""
    graph = logging.Logger("a place that no snapshot reaches")
    graph.output = torch.zeros(())

    class Graphed(Job):
        def step(self, batch):
            reclaim(graph.output)
            self.kept = graph.output = super().step(batch).clone()
            return {"loss": self.kept}

    def losses(job, step):
        return [(step(make_batch())["loss"].item(), job.kept.item()) for _ in range(22)]

    job = Graphed()
    run = job.run(budgets=[20 * ROWS])
    seen = losses(job, run.step)
    assert_same(job.evaluated, [weights_of(alone(20, (16, 20)).model)])
    plain = Graphed()
    assert seen == losses(plain, plain.step)
