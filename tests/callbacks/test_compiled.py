"""torch.compile: exact, and with no compilation that the trunk alone would not need."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.callbacks.toy import ROWS, Job, assert_same, schedule, weights_of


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

    alone, alone_backend = compiled(how)
    assert_same(trunk, alone.train(22).state())
    assert 0 < backend.frame_count <= alone_backend.frame_count
    scratch = compiled(how, schedule(window=(16, 20)))[0].train(20)
    torch.testing.assert_close(
        job.evaluated[0], weights_of(scratch.model), rtol=0, atol=1e-6 * (how != "model")
    )
