"""A study as a user writes it, with no main guard. Its losses follow a known law, so that it is quick.

The sizes that it states are a third too small. While the file `hold` exists, jobs of the second size wait.
"""

import json
import math
import os
import sys
from pathlib import Path

import sl_tracker

SIZES = {size: 2e4 * size for size in (1, 2, 4, 8, 16)}
BATCH, TRUE_SHARE = 2048, 1.5


def law(params, tokens):
    return 1.5 + 40 / params**0.35 + 60 / tokens**0.3


def note(name, *facts):
    descriptor = os.open(name, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, json.dumps(facts).encode() + b"\n")
    os.close(descriptor)


def train(job):
    import sqlite3
    import time

    import torch

    from sl_tracker.callbacks import ScalingRun

    query = (
        "SELECT count(*) FROM tags JOIN runs USING (run_uuid) WHERE value='analysis' AND status='FINISHED'"
    )
    note("starts.txt", job.id, job.role, sqlite3.connect("store.db", timeout=60).execute(query).fetchone()[0])
    params, model = TRUE_SHARE * SIZES[job.size], torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), job.lr)

    def train_step(batch):
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def evaluate():
        off = math.log(job.lr / 0.01)
        return law(params, run.tokens) * (1 + 0.02 * off**2) if off < 1.2 else math.nan

    counts = {"active_params": params, "flops_per_token": 6 * params}
    with ScalingRun(model, optimizer, train_step, job=job, evaluate=evaluate, **counts) as run:
        while not run.done:
            run.step(torch.ones(1))
            if run.steps == 20 and job.size > 1 and Path("hold").exists():
                note("held.txt", job.id, os.getpid())
                while Path("hold").exists() and not run._trunk.job._was_signalled:
                    time.sleep(0.05)
    note("ends.txt", job.id)


study = sl_tracker.run_study(
    train,
    sizes=SIZES,
    flops=float(sys.argv[1]),
    target_flops=1e15,
    tokens_per_step=BATCH,
    # The first trial diverges, in whatever order the two workers end.
    lr=0.04,
    warmup_steps=20,
    experiment="ladder",
    tracking_uri="sqlite:///store.db",
    workers=2,
)
target = study.plan
forecast = study.fit.predict(params=[target.params], tokens=[target.tokens])["loss"].item()
summary = {"spent": study.spent_flops, "check": study.check, "runs": study.runs["status"].tolist()}
print(json.dumps(summary | {"error": forecast / law(target.params, target.tokens) - 1}))
