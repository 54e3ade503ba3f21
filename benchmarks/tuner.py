"""Replays Step Law's sweeps: how close does the tuner come to each cell's best loss, and on how many runs?

    python -m benchmarks.tuner DATA_FOLDER

A cell is one size and token budget, swept over learning rate and batch size. The tuner takes the cells from
the cheapest up, sees a run's loss only after asking for it, and gets the run nearest to what it asks for.
It may use a tenth of each cell's runs, and the last of them is the rule's own choice. A cell of the
sweep of expert models allows only four, which is too few to bracket two settings.
"""

import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.timing import print_table
from sl_tracker.design.tuner import Setting, Sweep, TuningRule
from sl_tracker.numerics import group_close_values

SETTINGS = ["lr", "batch_tokens"]
SHARE, GOAL = 0.1, 0.0025
# The data's own notes call a run with a higher loss diverged.
DIVERGED = 4
# Each start is this many times the best rate and the best batch size of the first cell.
STARTS = list(product((1 / 3, 1, 3), (1 / 2, 1, 2)))


def read_studies(path: Path) -> list[list[pd.DataFrame]]:
    """Give the cells of each study in a file."""
    runs = pd.read_csv(path)
    # One rate may be rounded in two ways.
    runs["lr"] = runs.groupby(group_close_values(runs["lr"].to_numpy()))["lr"].transform("max")
    return [[cell for _, cell in study.groupby("flops")] for _, study in runs.groupby("study")]


def tune_cell(cell: pd.DataFrame, rule: TuningRule) -> tuple[Sweep, Setting]:
    """Give the sweep that the tuner made, and the setting that it then chose."""
    run, most = tuple(cell[["params", "tokens"]].iloc[0]), int(SHARE * len(cell))
    losses = cell["loss"].where(cell["loss"] < DIVERGED, np.inf).groupby([cell[n] for n in SETTINGS]).min()

    def nearest(setting: Setting) -> Setting:
        return min(losses.index, key=lambda other: np.square(np.log(other) - np.log(setting)).sum())

    def sweep_of(tried: list[Setting]) -> Sweep:
        return Sweep(*run, {setting: losses[setting] for setting in tried})

    tried = [nearest(rule(*run))]
    while len(tried) < most - 1:
        if not (new := [each for each in map(nearest, sweep_of(tried).next_trials()) if each not in tried]):
            break
        tried.append(new[0])
    chosen = nearest(TuningRule(rule.start, rule.origin, [*rule.sweeps, sweep_of(tried)])(*run))
    return sweep_of([*tried, chosen]), chosen


def replay(cells: list[pd.DataFrame], offsets: Setting) -> Iterator[dict[str, float]]:
    first = cells[0].loc[cells[0]["loss"].idxmin()]
    rule = TuningRule(tuple(first[SETTINGS] * np.array(offsets)), (first["params"], first["tokens"]))
    for cell in cells:
        sweep, chosen = tune_cell(cell, rule)
        rule = TuningRule(rule.start, rule.origin, [*rule.sweeps, sweep])
        found, picked = (sweep.losses[setting] / cell["loss"].min() - 1 for setting in (sweep.best, chosen))
        yield {"runs": len(sweep.losses), "of": len(cell), "found": found, "chosen": picked}


def main(path: Path) -> None:
    studies, rows = read_studies(path), []
    for offsets in STARTS:
        table = pd.DataFrame([cell for cells in studies for cell in replay(cells, offsets)])
        used = f"{table['runs'].sum()} of {table['of'].sum()}", f"{(table['runs'] / table['of']).max():.1%}"
        met = f"{(table['found'] <= GOAL).sum()} of {len(table)}"
        excess = (f"{value:.2%}" for value in (table["found"].max(), *table["chosen"].agg(["mean", "max"])))
        rows.append([*(f"{offset:.2g}×" for offset in offsets), *used, met, *excess])
    header = ["rate", "batch", "runs", "most in a cell", "within 0.25%", "worst cell"]
    print_table([*header, "the rule's choice: mean", "worst"], rows, f"The tuner on {path.name}")


if __name__ == "__main__":
    for name in ("steplaw_sweep.csv", "moe_sweep.csv"):
        main(Path(sys.argv[1], name))
