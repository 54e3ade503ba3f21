"""Times what a study's driver adds between the end of one job and the start of the next.

python -m benchmarks.driver

A study of the demo's models runs on one worker, with a SQLite store. A gap lasts from the return of the
training function to its next call. The time inside the function that is not training is shown too.
"""

import os
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np

import sl_tracker
from benchmarks.timing import print_table
from sl_tracker.demo.corpus import load_corpus
from sl_tracker.demo.tiny_models import WIDTHS, params_of, train


def main() -> None:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    corpus = load_corpus(None)

    def timed(job: sl_tracker.Job) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        steps = [time.time()]
        register_optimizer_step_post_hook(lambda *_: steps.append(time.time()))
        train(corpus, job)
        with Path("times.txt").open("a") as file:
            print(job.role == "check", steps[0], steps[1], steps[-1], time.time(), file=file)

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        sizes = {width: params_of(width) for width in WIDTHS}
        called = time.time()
        sl_tracker.run_study(timed, sizes=sizes, flops=5e11, tokens_per_step=256, lr=0.015, workers=1)
        jobs = np.loadtxt("times.txt", converters={0: lambda text: text == "True"})
    is_check, start, first_step, last_step, end = jobs.T
    gaps = start[1:] - end[:-1]
    spans = {
        "From the call of run_study to the first job": start[:1] - called,
        "Between two jobs": gaps[is_check[1:] == 0],
        "Before the check, with its forecast's publication": gaps[is_check[1:] == 1],
        "In a job, until its first step is done": first_step - start,
        "In a job, after its last step": end - last_step,
    }
    rows = [[name, len(each), f"{np.median(each):.2f}", f"{each.max():.2f}"] for name, each in spans.items()]
    print_table(["Span", "Count", "Median, s", "Longest, s"], rows)


if __name__ == "__main__":
    main()
