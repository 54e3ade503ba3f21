"""Whole studies of real small GPTs: `run_study` against a fixed IsoFLOP grid.

    python -m benchmarks.study FOLDER [grid|study]

All that is trained is kept in FOLDER, so a second call only fits and scores again.
"""

import sys
from pathlib import Path

import pandas as pd

from benchmarks.small_gpts import GPT, TOKENS_PER_STEP, train_from_scratch
from sl_tracker.planning.schedule import warmup_for

SEEDS = (0, 1, 2)
# Each budget of the grid, in FLOPs, has four widths around its best size.
GRID = {7e10: (12, 16, 24, 32), 2.2e11: (16, 24, 32, 48), 7e11: (24, 32, 48, 64)}
GRID_RATES = (0.0025, 0.005, 0.01, 0.02, 0.04)


def params_of(width: int) -> int:
    return sum(parameter.numel() for parameter in GPT(width).parameters())


def scratch_run(folder: Path, width: int, lr: float, steps: int, seed: int) -> dict[str, float]:
    """Train one run from scratch, unless the folder has its loss already."""
    params, path = params_of(width), folder / f"{width}-{lr:g}-{steps}-{seed}.loss"
    if not path.exists():
        path.write_text(str(train_from_scratch(width, lr, steps, warmup_for(params, TOKENS_PER_STEP), seed)))
    loss = float(path.read_text())
    return {"width": width, "params": params, "tokens": steps * TOKENS_PER_STEP, "lr": lr, "loss": loss}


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


if __name__ == "__main__":
    for seed in SEEDS:
        print(grid(Path(sys.argv[1]), seed), flush=True)
