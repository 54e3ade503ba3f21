"""Lightning and Transformers jobs that are killed and resumed until they finish.

Each life is a fork of this process, which saves loading the frameworks for each.
The set-ups run side by side.
"""

import importlib
import io
import os
import signal
import sys
from pathlib import Path

import torch
from lightning.pytorch.loggers import MLFlowLogger

from tests.callbacks import fronts

STEPS, BUDGETS, DECAY = 20, [400, 750], 0.3
# A life ends on an optimizer step, of a branch or of the trunk: inside the first branch, then after its point
# but before the next checkpoint, then inside the second window after a checkpoint, and at last never.
DEATHS = ((9, "branch"), (11, "trunk"), (17, "trunk"), None)
SET_UPS = {"lightning": DEATHS, "MLFlowLogger": DEATHS[2:], "transformers": DEATHS[2:], "report_to": DEATHS}


def make_job(set_up, steps=STEPS, **settings):
    job = fronts.Job("llama", steps, **settings)
    # Lightning restores no random state, so only a job without shuffling or dropout resumes exactly.
    job.rows = job.rows[:1] * len(job.rows)
    job.model.model.layers[0].self_attn.attention_dropout = 0.0
    return job, "lightning" if set_up in ("lightning", "MLFlowLogger") else "transformers"


def live(set_up, experiment, uri, death):
    scaling, options = {"budgets": BUDGETS, "decay": DECAY, "log_every": 1}, {}
    if set_up == "MLFlowLogger":
        options["logger"] = MLFlowLogger(experiment, tracking_uri=uri)
    elif set_up == "report_to":
        os.environ |= {"MLFLOW_TRACKING_URI": uri, "MLFLOW_EXPERIMENT_NAME": experiment}
        options["report_to"] = "mlflow"
    else:
        scaling |= {"experiment": experiment, "tracking_uri": uri}
    job, front = make_job(
        set_up, scaling=scaling, options=options, save_at=4, resume=bool(fronts.checkpoints())
    )

    taken = io.StringIO()  # A branch would take back what it added to a list.

    def die_when_due(optimizer, *_):
        step = int(next(iter(optimizer.state.values()))["step"])
        repeated = f"({step})" in taken.getvalue()
        taken.write(f"({step})")
        if death == (step, "branch" if repeated else "trunk"):
            os.kill(os.getpid(), signal.SIGKILL)

    job.optimizer.register_step_post_hook(die_when_due)
    torch.save(job.train(front).weights, "final.pt")


def live_all(number, experiment, uri):
    set_up = list(SET_UPS)[number]
    Path(set_up).mkdir()
    os.chdir(set_up)
    for death in SET_UPS[set_up]:
        if not (child := os.fork()):
            live(set_up, f"{experiment}-{set_up}", uri, death)
            os._exit(0)
        with Path("exits").open("a") as exits:
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=exits)


if __name__ == "__main__":
    for set_up in ("lightning", "transformers"):
        fronts.Job.train(*make_job(set_up, 1))  # This loads all that the frameworks import late.
    importlib.import_module("mlflow.tracking")
    torch.multiprocessing.start_processes(live_all, tuple(sys.argv[1:]), len(SET_UPS), start_method="fork")
