"""Times every command, start-up included, and every public call, on a study and on one ten times larger.

python -m benchmarks.commands
"""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import sl_tracker
from benchmarks.fit_speed import simulated_study
from benchmarks.timing import print_table, seconds

COUNTS = (60, 600)
RUN = "--params 7B --tokens 2T"
# Each runs once, in this order, since it changes the store.
WRITING = ("import one.csv --experiment x", "fit --experiment x", "refit --experiment x")
READING = (
    "--help",
    "sync",
    "fit --csv one.csv",
    "fit --csv one.csv --out analysis",
    f"predict {RUN} --published besiroglu",
    f"predict {RUN} --fit fit.json",
    f"predict {RUN} --fit fit.json --score accuracy",
    f"predict {RUN} --csv one.csv",
    f"predict {RUN} --experiment x",
    "plan --flops 1e23 --published besiroglu",
    "plan --flops 1e23 --fit fit.json",
    "plan --loss 2.1 --served-tokens 1T --fit fit.json",
    "suggest --fit fit.json",
    "compare --csv two.csv",
)


def write_studies(count: int) -> None:
    one = simulated_study(count)
    skill = 0.25 + 0.7 / (1 + np.exp(3 * (one["loss"] - 2.4)))
    one["accuracy"] = np.random.default_rng(0).binomial(5000, skill) / 5000
    one.to_csv("one.csv", index=False)
    pd.concat([one.assign(study="a"), one.assign(study="b", loss=0.98 * one["loss"])]).to_csv(
        "two.csv", index=False
    )


def calls() -> dict[str, Callable[[], object]]:
    fit = sl_tracker.fit("one.csv")
    fit.save("fit.json")
    return {
        "read_points": partial(sl_tracker.read_points, "one.csv"),
        "fit": partial(sl_tracker.fit, "one.csv"),
        "Fit.load": partial(sl_tracker.Fit.load, "fit.json"),
        "fit.predict, 1,000 runs": partial(fit.predict, np.geomspace(1e8, 1e11, 1000), 1e12),
        "fit.optimum": partial(fit.optimum, 1e23),
        "plan, for a budget": partial(sl_tracker.plan, fit, flops=1e23),
        "plan, for a loss": partial(sl_tracker.plan, fit, loss=2.1, served_tokens=1e12),
        "suggest": partial(sl_tracker.suggest, fit),
        "compare": partial(sl_tracker.compare, "two.csv"),
        "fit_score": partial(sl_tracker.fit_score, fit, "accuracy"),
    }


def time_study(count: int) -> dict[str, float]:
    write_studies(count)
    times = {name: seconds(call) for name, call in calls().items()}
    program = Path(sys.executable).with_name("sl-tracker")
    for line in (*WRITING, *READING):
        job = partial(subprocess.run, [program, *shlex.split(line)], check=True, capture_output=True)
        times[f"sl-tracker {line}"] = seconds(job, 1 if line in WRITING else 2)
    return times


def main() -> None:
    columns = []
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            os.environ |= {
                "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
                "SL_TRACKER_SPOOL": f"{folder}/spool",
            }
            columns.append(time_study(count))
    rows = [(f"`{name}`", *(f"{times[name]:.2f} s" for times in columns)) for name in columns[0]]
    print_table(("Call or command", *(f"{count} points" for count in COUNTS)), rows)


if __name__ == "__main__":
    main()
