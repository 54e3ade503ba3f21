"""Forecast error, width and coverage on real studies, side by side with the peer.

python -m benchmarks.forecast DATA_FOLDER
"""

import sys
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

import sl_tracker
from benchmarks.peer import peer_forecasts
from benchmarks.studies import (
    Split,
    by_file,
    clip_splits,
    delphis_own_split,
    overall,
    print_percent,
    score,
    splits,
)


def score_fit(split: Split, fit: sl_tracker.Fit) -> dict[str, object]:
    return score(
        split, lambda level: fit.predict(split.targets["params"], split.targets["tokens"], level=level)
    )


def score_law(cases: Iterable[Split], law: str = "default") -> pd.DataFrame:
    return pd.DataFrame(score_fit(case, sl_tracker.fit(case.known, law=law)) for case in cases)


def score_peer(cases: list[Split]) -> pd.DataFrame:
    answers = peer_forecasts([(case.known, case.targets) for case in cases])
    return pd.DataFrame(score(case, {0.95: answer}.get) for case, answer in zip(cases, answers, strict=True))


def main(folder: Path) -> None:
    cases = list(splits(folder))
    scores = {law: score_law(cases, law) for law in ("default", "chinchilla")} | {"peer": score_peer(cases)}
    for name, table in scores.items():
        print_percent(f"{name}, by file", by_file(table))
    print_percent("Overall", pd.concat({name: overall(table) for name, table in scores.items()}))
    print_percent("Delphi's own split", overall(score_law([delphis_own_split(folder)])))
    print_percent("CLIP's error rate", overall(score_law(clip_splits(folder))))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
