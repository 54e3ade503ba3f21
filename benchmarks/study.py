"""Whole studies of real small GPTs: `run_study` against a fixed IsoFLOP grid, as forecasts of one larger run.

    python -m benchmarks.study FOLDER [SEED...]

All that is trained is kept in FOLDER, so a second call only fits and scores again. The first takes about 35
minutes of one core.

The study starts from a rate three times off. The grid is given a sweep that holds every size's best rate.
Both are fitted by the default law, and the largest run of each has about a tenth of the target's compute.
The target is trained from scratch, at the rate that `plan` gives for it from the study's runs.
"""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

import sl_tracker
from benchmarks.small_gpts import TOKENS_PER_STEP, flops_per_token, params_of, train_from_scratch, train_job
from benchmarks.timing import print_table
from sl_tracker.planning.schedule import warmup_for

SEEDS = (0, 1, 2)
TARGET_WIDTH, TARGET_STEPS = 96, 9600
TARGET = {"params": params_of(TARGET_WIDTH), "tokens": TARGET_STEPS * TOKENS_PER_STEP}
TARGET_FLOPS = flops_per_token(TARGET_WIDTH) * TARGET["tokens"]

WIDTHS = (8, 12, 16, 24, 32, 48, 64)
STUDY_FLOPS = 1.35e12
# A sweep with another seed put the best rate of the smallest models near this.
BEST_RATE = 0.025

# Each budget of the grid, in FLOPs, has four widths around its best size.
GRID = {7e10: (12, 16, 24, 32), 2.2e11: (16, 24, 32, 48), 7e11: (24, 32, 48, 64)}
GRID_RATES = (0.0025, 0.005, 0.01, 0.02, 0.04)


def scratch_run(folder: Path, width: int, lr: float, steps: int, seed: int) -> dict[str, float]:
    """Train one run from scratch, unless the folder has its loss already."""
    params, path = params_of(width), folder / f"{width}-{lr:g}-{steps}-{seed}.loss"
    if not path.exists():
        path.write_text(str(train_from_scratch(width, lr, steps, warmup_for(params, TOKENS_PER_STEP), seed)))
    tokens = steps * TOKENS_PER_STEP
    run = {"params": params, "tokens": tokens, "flops": flops_per_token(width) * tokens}
    return run | {"lr": lr, "loss": float(path.read_text())}


def grid(folder: Path, seed: int) -> pd.DataFrame:
    """Sweep the rate at each width's cheapest budget, and use its best rate at the others."""
    rows, best = [], {}
    for flops, widths in GRID.items():
        for width in widths:
            steps = round(flops / (6 * params_of(width) * TOKENS_PER_STEP))
            rates = [best[width]] if width in best else GRID_RATES
            runs = [scratch_run(folder, width, lr, steps, seed) for lr in rates]
            best[width] = min(runs, key=lambda run: run["loss"])["lr"]
            rows += runs
    return pd.DataFrame(rows)


def study(folder: Path, seed: int) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Give the study's points, and its start, its cost and the rate that it gives the target."""
    store, summary = f"sqlite:///{folder}/study-{seed}.db", folder / f"study-{seed}.json"
    if not summary.exists():
        start = BEST_RATE * 3 if seed % 2 else BEST_RATE / 3
        result = sl_tracker.run_study(
            train_job,
            sizes={width: float(f"{params_of(width):.2g}") for width in WIDTHS},
            flops=STUDY_FLOPS,
            target_params=TARGET["params"],
            target_tokens=TARGET["tokens"],
            tokens_per_step=TOKENS_PER_STEP,
            lr=start,
            seed=seed,
            tracking_uri=store,
        )
        print(result.runs.drop(columns=["folder", "reason"]).to_string(), result, sep="\n", file=sys.stderr)
        launch = sl_tracker.plan(result.fit, flops=TARGET_FLOPS, params=TARGET["params"]).launch
        summary.write_text(json.dumps({"start": start, "spent": result.spent_flops, "lr": launch.lr}))
    return sl_tracker.load_points("study", tracking_uri=store), json.loads(summary.read_text())


def score(folder: Path, seed: int) -> Iterator[list[object]]:
    points, facts = study(folder, seed)
    loss = scratch_run(folder, TARGET_WIDTH, facts["lr"], TARGET_STEPS, seed)["loss"]
    fixed = grid(folder, seed)
    lower = fixed[fixed["flops"] < max(GRID) / 2]
    for name, runs, spent in (
        (f"`run_study` from {facts['start']:.2g}", points, facts["spent"]),
        ("grid", fixed, fixed["flops"].sum()),
        ("grid's lower two budgets", lower, lower["flops"].sum()),
    ):
        fit = sl_tracker.fit(runs)
        forecast = fit.predict(**TARGET).iloc[0]
        interval = f"{forecast['low'] / loss - 1:+.1%} to {forecast['high'] / loss - 1:+.1%}"
        reach = TARGET_FLOPS / fit.sample.flops.max()
        yield [
            seed,
            name,
            f"{spent:.2e}",
            f"{reach:.1f}×",
            f"{loss:.4f}",
            f"{forecast['loss'] / loss - 1:+.2%}",
            interval,
        ]


def main(folder: Path, seeds: list[int]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    rows = [row for seed in seeds for row in score(folder, seed)]
    header = ["seed", "method", "FLOPs", "reach", "target's loss", "error", "95% interval"]
    print_table(header, rows, f"Forecasts of a run of {TARGET_FLOPS:.2e} FLOPs")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), [int(seed) for seed in sys.argv[2:]] or list(SEEDS))
