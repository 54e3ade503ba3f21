"""Replays real studies: how much compute does each way of choosing runs need to reach a forecast error?

    python -m benchmarks.suggest DATA_FOLDER

The targets are a study's rows above a third of its largest compute, and the other rows are the pool. Every
strategy starts from the same few cheapest rows, and sees a row's loss only after choosing it. A goal counts
if the whole pool meets it and the start does not; it is reached once the error stays under it for good.
"""

import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.studies import GIVEN, all_studies
from benchmarks.timing import print_table
from sl_tracker.design.next_runs import choose_runs
from sl_tracker.design.suggestion import added_tokens
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.forecaster import best_regression
from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.surface import Surface, TokenCost
from sl_tracker.progress import progress

GOALS = (0.05, 0.03, 0.02)
SHUFFLES = 9
DECAY = 0.2
RUNS_A_ROUND = 5
Chosen = frozenset[int]


class Replay:
    def __init__(self, rows: pd.DataFrame) -> None:
        large = rows["flops"] > rows["flops"].max() / 3
        self.targets = rows[large]
        self.pool = (
            rows.loc[~large, GIVEN].sort_values("flops", ignore_index=True).assign(study="", left_out="")
        )
        self.everything = frozenset(self.pool.index)
        count = 8
        while min(len(set(levels)) for levels in self._levels(count)) < 3:
            count += 1
        self.start = frozenset(range(count))
        self.fit = cache(self._fit)
        self._trunk = pd.factorize(self.pool["run"])[0]
        self._tokens, self._flops = self.pool[["tokens", "flops"]].to_numpy().T
        self.goals = [goal for goal in GOALS if self.error(self.everything) <= goal < self.error(self.start)]

    def _levels(self, count: int) -> np.ndarray:
        return np.round(4 * np.log(self.pool[["params", "tokens"]][:count].to_numpy().T))

    def _fit(self, chosen: Chosen) -> Fit:
        """The default law's best fit, without the draws and backtests that would take most of the time."""
        points = self.pool.loc[sorted(chosen)]
        sample = Sample.of(points)
        found = best_regression(sample, FitSettings())
        surface = Surface(found.law, found.form.coefficients(found.best[None]), TokenCost.of(sample))
        return Fit(FitSettings(), surface, points=points)

    def error(self, chosen: Chosen) -> float:
        forecast = self.fit(chosen).surface(self.targets["params"], self.targets["tokens"])[0]
        return float(np.mean(np.abs(forecast / self.targets["loss"] - 1)))

    def cost(self, chosen: Chosen) -> float:
        """Branches of one trunk share its steps, whichever strategy chose them."""
        reached, total = np.zeros(len(self.pool)), 0.0
        for row in sorted(chosen):
            tokens, trunk = self._tokens[row], self._trunk[row]
            total += self._flops[row] / tokens * added_tokens(tokens, reached[trunk], DECAY)
            reached[trunk] = tokens
        return float(total)

    def rounds(self, extend: Callable[[Chosen, float], Chosen]) -> list[Chosen]:
        """The cap on the compute spent doubles each round, until it covers the whole pool."""
        path, cap = [self.start], 2 * self.cost(self.start)
        while cap < self.cost(self.everything):
            path.append(extend(path[-1], cap))
            cap *= 2
        return [*path, self.everything]

    def suggested(self, chosen: Chosen, cap: float) -> Chosen:
        reached = self.pool.loc[sorted(chosen)].groupby("run")["tokens"].max()
        options = self.pool.drop(index=list(chosen))
        options["reached"] = options["run"].map(reached).fillna(0)
        targets = self.targets["params"].to_numpy(), self.targets["tokens"].to_numpy()
        runs = choose_runs(self.fit(chosen), options, targets, cap - self.cost(chosen), RUNS_A_ROUND, DECAY)
        named = {(run.run, tokens) for run in runs.itertuples() for tokens in run.budgets}
        return chosen | {row.Index for row in options.itertuples() if (row.run, int(row.tokens)) in named}

    def in_order(self, order: np.ndarray, *, skip: bool = False) -> list[Chosen]:
        """Takes rows in `order`; with `skip`, it passes over those that this round cannot afford."""

        def extend(chosen: Chosen, cap: float) -> Chosen:
            for row in order:
                if row in chosen:
                    continue
                if self._flops[row] * DECAY <= cap and self.cost(chosen | {row}) <= cap:
                    chosen |= {row}
                elif not skip:
                    break
            return chosen

        return self.rounds(extend)

    def needed(self, path: list[Chosen], goal: float) -> float:
        index = len(path) - 1
        while self.error(path[index - 1]) <= goal:
            index -= 1
        return self.cost(path[index])


def replay(rows: pd.DataFrame) -> Iterator[dict[str, float]]:
    """For each goal, the compute that `suggest` needs as a share of what each other strategy needs."""
    study = Replay(rows)
    if not study.goals:
        return
    orders = [np.random.default_rng(seed).permutation(len(study.pool)) for seed in range(SHUFFLES)]
    ours = study.rounds(study.suggested)
    others = {
        "random": [study.in_order(order) for order in orders],
        "random within each round's budget": [study.in_order(order, skip=True) for order in orders],
        "cheapest first": [study.in_order(np.arange(len(study.pool)))],
    }
    for goal in study.goals:
        needs = {
            name: np.median([study.needed(path, goal) for path in paths]) for name, paths in others.items()
        }
        yield {name: study.needed(ours, goal) / need for name, need in needs.items()}


def main(folder: Path) -> None:
    studies = progress(list(all_studies(folder)), "replaying")
    cases = [{"file": name} | shares for name, _, rows in studies for shares in replay(rows)]
    by_file = np.log(pd.DataFrame(cases).set_index("file")).groupby("file")
    table = by_file.mean()
    table.loc["geometric mean"] = table.mean()
    shown = np.exp(table).map("{:.2g}×".format)
    rows = zip(shown.index, [*by_file.size(), len(cases)], *shown.to_numpy().T, strict=True)
    title = "Compute that `suggest` needs to reach an error of 5%, 3% or 2%, as a share of:"
    print_table(["file", "goals", *table], rows, title)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
