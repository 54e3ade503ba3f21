"""A small real training, and a scripted policy, for the tests of a study's driver."""

import os
import time
from pathlib import Path

from sl_tracker.design.jobs import Job

BATCH = 32


def params_of(width):
    return 10 * width + 1


def job_of(width=16, lr=0.01, steps=(40, 80), margin=1.1, **others):
    budgets = tuple(BATCH * each for each in steps)
    flops = 6.0 * params_of(width) * (0.8 * budgets[-1] + 0.2 * sum(budgets) + 4 * BATCH)
    given = {"params": params_of(width), "flops": flops, "max_flops": margin * flops, "seed": 0} | others
    return Job(size=width, lr=lr, budgets=budgets, tokens_per_step=BATCH, warmup_steps=10, **given)


def loss_of(model, batch):
    return (model(batch).squeeze() - batch.sin().sum(1)).square().mean() + 1


def build(width):
    import torch

    return torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.GELU(), torch.nn.Linear(width, 1))


def train(job, in_loop=lambda run: None, in_step=lambda optimizer: None, lr=None, **keywords):
    """The README's function, with a hook in the loop and one in the step."""
    import torch

    from sl_tracker.callbacks import ScalingRun

    torch.manual_seed(job.seed)
    model, validation = build(job.size), torch.randn(256, 8)
    optimizer = torch.optim.AdamW(model.parameters(), lr or job.lr)
    batches = iter(lambda: torch.randn(BATCH, 8), None)

    def train_step(batch):
        # The noise shows whether a resumed job has the random state that it had.
        loss = loss_of(model, batch + 0.01 * torch.randn_like(batch))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        in_step(optimizer)
        return loss

    evaluate = torch.no_grad()(lambda: loss_of(model, validation))
    with ScalingRun(model, optimizer, train_step, job=job, evaluate=evaluate, **keywords) as run:
        while not run.done:
            assert run.step(next(batches)).item() is not None
            in_loop(run)
    return run


def note(name, text):
    """Append a line to a file, past the callback, which keeps a branch's files from the trunk's."""
    descriptor = os.open(name, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, f"{text}\n".encode())
    os.close(descriptor)


def notes(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return found
