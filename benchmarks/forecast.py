"""Forecast error, coverage and interval score on real studies, side by side with the peer.

python -m benchmarks.forecast DATA_FOLDER
"""

import sys
from pathlib import Path

import pandas as pd

import sl_tracker
from benchmarks.peer import peer_forecasts
from benchmarks.studies import by_file, overall, score, splits


def main(folder: Path) -> None:
    cases = list(splits(folder))
    forecasts = {
        f"sl_tracker, {law}": [
            sl_tracker.fit(case.known, law=law).predict(case.targets["params"], case.targets["tokens"])
            for case in cases
        ]
        for law in ("default", "chinchilla")
    }
    forecasts["peer"] = peer_forecasts([(case.known, case.targets) for case in cases])
    scores = {name: pd.DataFrame(map(score, cases, answers)) for name, answers in forecasts.items()}
    for summary in (by_file, overall):
        table = pd.concat({name: summary(rows) for name, rows in scores.items()}, axis=1)
        print((100 * table).round(2).to_string(), end="\n\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
