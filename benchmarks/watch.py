"""False alarms of the watch on healthy trunks, and how soon it catches a 3% excess.

python -m benchmarks.watch DATA_FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.timing import print_table
from sl_tracker.analysis.watch import MIN_SIZES, expected_band

EXCESS = 1.03
# The watched trunk is at least this many times larger than any that it is compared with.
GAPS = (1.5, 8)
ONSETS = (0.25, 0.5, 0.75)


def cases(curves, gap):
    for _, trunk in curves.groupby("run"):
        smaller = curves[curves["params"] * gap <= trunk["params"].iloc[0]]
        if smaller["params"].nunique() >= MIN_SIZES:
            yield trunk.sort_values("tokens"), smaller


def evaluations_until_caught(trunk, smaller, onset):
    """Counting the first spoiled evaluation as one; None if the run ends unnoticed."""
    spoiled = trunk.assign(loss=trunk["loss"] * np.where(np.arange(len(trunk)) >= onset, EXCESS, 1))
    rows = expected_band(spoiled, smaller).iloc[onset:]
    flagged = np.flatnonzero(rows["off_track"] & (rows["loss"] > rows["high"]))
    return int(flagged[0]) + 1 if flagged.size else None


def caught(delays):
    found = [delay for delay in delays if delay is not None]
    return f"{len(found)} of {len(delays)}" + (f", median {np.median(found):g}" if found else "")


def measure(curves, gap):
    pairs = list(cases(curves, gap))
    healthy = [expected_band(*pair) for pair in pairs]
    judged = pd.concat(healthy).dropna(subset="expected")
    midway = [evaluations_until_caught(*pair, int(at * len(pair[0]))) for pair in pairs for at in ONSETS]
    return [
        f"{sum(rows['off_track'].any() for rows in healthy)} of {len(pairs)}",
        f"{judged['off_track'].mean():.1%}",
        f"{(judged['high'] / judged['loss'] - 1).median():.1%}",
        caught(midway),
        caught([evaluations_until_caught(*pair, 0) for pair in pairs]),
    ]


def main(folder):
    rows = []
    for name in ("gemstones_curves", "ladder_curves"):
        curves = pd.read_csv(folder / f"{name}.csv")
        trunks = curves[curves["phase"] == "trunk"] if "phase" in curves else curves
        rows += [[name, f"{gap}×", *measure(trunks, gap)] for gap in GAPS]
    header = ["Curves", "Gap in size", "Healthy trunks ever flagged", "Their evaluations flagged"]
    header += ["Median headroom", "3% from midway: caught, evaluations taken", "3% from the start"]
    print_table(header, rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
