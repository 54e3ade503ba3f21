"""Forecast error, width and coverage on real studies, side by side with the peer.

python -m benchmarks.forecast DATA_FOLDER
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import sl_tracker
from benchmarks.best_size import simulated_runs
from benchmarks.peer import peer_forecasts
from benchmarks.studies import (
    REACHES,
    Split,
    by_file,
    clip_splits,
    delphis_own_split,
    overall,
    print_percent,
    score,
    splits,
)
from benchmarks.tuning_cases import random_law


def score_fit(split: Split, fit: sl_tracker.Fit) -> dict[str, object]:
    return score(
        split, lambda level: fit.predict(split.targets["params"], split.targets["tokens"], level=level)
    )


def score_law(cases: Iterable[Split], law: str = "default") -> pd.DataFrame:
    return pd.DataFrame(score_fit(case, sl_tracker.fit(case.known, law=law)) for case in cases)


def score_peer(cases: list[Split]) -> pd.DataFrame:
    answers = peer_forecasts([(case.known, case.targets) for case in cases])
    return pd.DataFrame(score(case, {0.95: answer}.get) for case, answer in zip(cases, answers, strict=True))


def other_domains(noise: float, count: int = 200) -> Iterator[Split]:
    """Ladders of 9 to 30 points from random laws, each with a new run at 10× and at 100×."""
    random = np.random.default_rng(2)

    def runs(law: Callable, n: np.ndarray, d: np.ndarray) -> pd.DataFrame:
        return simulated_runs(2e7 * n, 1e9 * d, 2 * law(n, d) * random.lognormal(0, noise, len(n)))

    for number in range(count):
        law, (sizes, budgets) = random_law(random), ((3, 3), (4, 3), (5, 4), (6, 5))[number % 4]
        grid = np.meshgrid(np.geomspace(1, 20, sizes), np.geomspace(1, 10, budgets))
        known = runs(law, *(axis.ravel() for axis in grid))
        for reach in REACHES:
            yield Split("simulated", "", reach, known, runs(law, *np.array([[20], [10]]) * reach**0.5))


def main(folder: Path) -> None:
    cases = list(splits(folder))
    scores = {law: score_law(cases, law) for law in ("default", "chinchilla")} | {"peer": score_peer(cases)}
    for name, table in scores.items():
        print_percent(f"{name}, by file", by_file(table))
    print_percent("Overall", pd.concat({name: overall(table) for name, table in scores.items()}))
    print_percent("Delphi's own split", overall(score_law([delphis_own_split(folder)])))
    print_percent("CLIP's error rate", overall(score_law(clip_splits(folder))))
    for noise in (0.003, 0.015):
        print_percent(f"Other domains, {noise:.1%} noise", overall(score_law(other_domains(noise))))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
