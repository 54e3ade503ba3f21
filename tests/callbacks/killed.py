"""A training script that checkpoints and is killed, again and again, until it finishes.

Each life is a fork of this process, which saves loading PyTorch for each.
"""

import io
import os
import random
import signal
import sys
from pathlib import Path

import torch

from sl_tracker.callbacks.trunk.checkpoints import save_whole
from tests.callbacks.toy import ROWS, Job, weights_of

STEPS, BUDGETS = 42, [20 * ROWS, 30 * ROWS, 40 * ROWS]


def live(experiment, uri, fatal_call, only_in_branch):
    job, saved = Job(), Path("saved.pt")
    # Kept where no replay rewinds them, not even to an earlier life's values.
    plain_step, calls = job.step, io.StringIO()
    os.environ["DEATH"] = f"{fatal_call} {'in branch' * only_in_branch}"

    def step(batch):
        fatal, *in_branch = os.environ["DEATH"].split()
        counts = not in_branch or (run.in_branch and run.steps > 10)
        if counts and calls.write(".") and calls.tell() == int(fatal):
            os.kill(os.getpid(), signal.SIGKILL)
        return plain_step(batch)

    job.step = step
    with job.run(experiment=experiment, tracking_uri=uri, budgets=BUDGETS, log_every=1) as run:
        if saved.exists():
            state, run_state = torch.load(saved)
            job.load(state)
            run.load_state_dict(run_state)
        while run.steps < STEPS:
            job.train(1, run)
            if run.steps % 3 == 0:
                save_whole([job.state(), run.state_dict()], saved)
    torch.save(weights_of(job.model), "final.pt")


if __name__ == "__main__":
    Job().train(1)
    dice = random.Random(0)
    # In a branch; after its point but before the next checkpoint; at random; never.
    deaths = [(2, True), (7, False), *((dice.randint(1, 14), False) for _ in range(5)), (0, False)]
    for death in deaths:
        if not (child := os.fork()):
            live(*sys.argv[1:], *death)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        for file in Path(os.environ["SL_TRACKER_SPOOL"]).glob("*.jsonl") if death[1] else ():
            with file.open("ab") as spool:
                spool.write(b'{"kind": "metr')
