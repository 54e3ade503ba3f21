"""Chooses the constants of sl_tracker/scores/link.py: python -m benchmarks.tune_scores DATA_FOLDER

Only the step from loss to score is tried, at the measured loss. Gadre's 6.9B runs and OLMo's 7B and 13B,
which benchmarks/scores.py scores, are never read here.
"""

import itertools
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from sl_tracker.numerics import interval
from sl_tracker.scores.link import LINK_CONSTANTS, LinkConstants, ScoreSample, fit_link

GRID = {"top": (0.6, 0.7, 0.8), "top_spread": (0.05, 0.1, 0.2), "power_spread": (0.1, 0.4)}
LARGEST_PARAMS = 5e9
REACHES = (10, 40)


def cases(folder: Path) -> Iterator[tuple[str, ScoreSample, pd.DataFrame]]:
    for file in ("gadre", "loss_to_loss", "olmo_ladder"):
        table = pd.read_csv(folder / f"{file}.csv").query(f"params < {LARGEST_PARAMS}")
        for (_, study), reach in itertools.product(table.groupby("study"), REACHES):
            known = study[study["flops"] <= study["flops"].max() / reach]
            targets = study[study["flops"] > study["flops"].max() / 2]
            for name in study.filter(regex="^acc_"):
                score = known[name].to_numpy()
                # Tasks still at chance are refused, not forecast.
                if np.sort(score)[-3] - np.quantile(score, 0.1) > 0.05:
                    count = len(known)
                    sample = ScoreSample(known["loss"].to_numpy(), score, np.arange(count), np.ones(count))
                    yield file, sample, targets[["loss", name]].set_axis(["loss", "score"], axis=1)


def try_constants(
    constants: LinkConstants, tried: list[tuple[str, ScoreSample, pd.DataFrame]]
) -> dict[str, float]:
    rows = []
    for file, sample, targets in tried:
        best, low, high = interval(fit_link(sample, 400, 0, constants)(targets["loss"].to_numpy()))
        truth = targets["score"].to_numpy()
        inside = (low <= truth) & (truth <= high)
        rows.append((file, np.abs(best / truth - 1).mean(), (best / truth - 1).mean(), inside.mean()))
    means = pd.DataFrame(rows, columns=["file", "error", "bias", "inside"]).groupby("file").mean()
    return vars(constants) | means.mean().to_dict() | means["error"].to_dict()


def main(folder: Path) -> None:
    tried = list(cases(folder))
    grid = [
        LinkConstants(**dict(zip(GRID, values, strict=True))) for values in itertools.product(*GRID.values())
    ]
    results = pd.DataFrame([try_constants(constants, tried) for constants in grid])
    print(results.sort_values("error").round(4).to_string(index=False))
    spreads = [
        try_constants(replace(LINK_CONSTANTS, pace_spread=spread), tried) for spread in (0.1, 0.15, 0.2, 0.25)
    ]
    print(pd.DataFrame(spreads).round(4).to_string(index=False))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
