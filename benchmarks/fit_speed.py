"""Fitting time beside the peer's on the Chinchilla rows, and its growth with the number of points.

python -m benchmarks.fit_speed DATA_FOLDER
"""

import sys
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import sl_tracker
from benchmarks.peer import peer_forecasts
from benchmarks.studies import read_file
from benchmarks.timing import print_table, seconds

LAWS = ("chinchilla", "default")
DRAWS = 1000
ROUNDS = 5


def simulated_study(count: int) -> pd.DataFrame:
    """Trunks of five branches, from a published law with 1% noise."""
    random = np.random.default_rng(count)
    params = np.repeat(np.geomspace(1e7, 3e9, count // 5).round(), 5)
    tokens = (params**0.5 * np.tile(2e5 * 2.0 ** np.arange(5), count // 5)).round()
    loss = sl_tracker.Fit.published("besiroglu").predict(params, tokens)["loss"] * random.lognormal(
        0, 0.01, count
    )
    runs = [f"trunk-{index // 5}" for index in range(count)]
    return pd.DataFrame({"run": runs, "params": params, "tokens": tokens, "loss": loss})


def forecast(points: pd.DataFrame, law: str) -> None:
    sl_tracker.fit(points, law=law, draws=DRAWS).predict(7e10, 1.4e12)


def peak_megabytes(points: pd.DataFrame) -> float:
    tracemalloc.start()
    forecast(points, "default")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main(folder: Path) -> None:
    points = read_file(folder, "chinchilla")
    # The two sides take turns, so that a spell in which the machine is slow does not fall on one of them.
    rounds = [
        {"peer": min(answer["seconds"][0] for answer in peer_forecasts([(points, points[:1])] * 2, DRAWS))}
        | {law: seconds(partial(forecast, points, law), 7) for law in LAWS}
        for _ in range(ROUNDS)
    ]
    ours = pd.DataFrame(rounds).min().to_dict()
    peer = ours.pop("peer")
    rows = [(f"sl_tracker, {law}", f"{time:.3f} s", f"{peer / time:.1f}×") for law, time in ours.items()]
    print_table(
        ("240 points, 1,000 draws", "Time", "Faster than the peer"), [("peer", f"{peer:.2f} s", ""), *rows]
    )
    rows = []
    for count in (20, 200, 2000, 20_000):
        study = simulated_study(count)
        times = [f"{seconds(partial(forecast, study, law), 2):.2f} s" for law in LAWS]
        rows.append((f"{count:,}", *times, f"{peak_megabytes(study):.0f} MB"))
    print_table(("Points", *LAWS, "Peak memory"), rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
