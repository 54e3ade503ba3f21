"""`compare`: how often it calls equal recipes different, what it can find, and its forecasts from four runs.

python -m benchmarks.recipes DATA_FOLDER [SEED]
"""

import sys
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd

import sl_tracker
from benchmarks.studies import GIVEN, read_file
from benchmarks.timing import print_table
from sl_tracker.progress import progress

FILES = (
    *("chinchilla", "clip", "delphi", "gadre", "gemstones", "ladder", "loss_to_loss", "misfitting"),
    *("olmo_ladder", "optimizers", "porian", "steplaw"),
)
LEAST_RUNS = 17
SIMULATED = 24
DRAWS = 200
SEED_NOISE = 0.003
# Each kind of pair is the baseline's runs, then those of one or more other recipes.
Pairs = dict[str, tuple[pd.DataFrame, ...]]


def real_studies(folder: Path) -> Iterator[pd.DataFrame]:
    for name in FILES:
        for _, rows in read_file(folder, name).groupby("study"):
            if len(rows) >= LEAST_RUNS:
                yield rows[GIVEN]


def simulated_study(random: np.random.Generator) -> pd.DataFrame:
    """A random law with a smooth misfit and some noise, on a grid, at fixed ratios or at fixed budgets."""
    sizes, lengths = random.integers(4, 8), random.integers(3, 7)
    params = np.repeat(np.geomspace(2e7, 2e7 * random.uniform(10, 100), sizes), lengths)
    steps = np.tile(np.geomspace(1, random.uniform(6, 40), lengths), sizes)
    tokens = steps * (5e8, 5 * params, 6e16 / params)[random.integers(3)]
    alpha, beta = random.uniform(0.2, 0.5, 2)
    terms = (
        random.uniform(0.5, 1.2) * (params / 1e8) ** -alpha
        + random.uniform(0.5, 1.2) * (tokens / 2e9) ** -beta
    )
    waves = np.log([params, tokens]).T @ random.normal(0, 0.7, (2, 4)) + random.uniform(0, 7, 4)
    errors = random.uniform(0, 0.005) * np.sin(waves).sum(axis=1)
    errors += random.choice([0.001, 0.003, 0.01]) * random.normal(size=len(params))
    rows = {"run": params.astype(str), "params": params, "tokens": tokens, "flops": 6 * params * tokens}
    return pd.DataFrame(rows).assign(loss=(random.uniform(1, 2.2) + terms) * np.exp(errors))


class Variants:
    """Recipes made from one study, so that its misfit is real and the truth is known."""

    def __init__(self, rows: pd.DataFrame, random: np.random.Generator) -> None:
        self.rows, self.random = rows.reset_index(drop=True), random
        self.trunk = random.permutation(rows["run"].nunique())[pd.factorize(rows["run"])[0]]
        self.rank = self.rows["flops"].rank(pct=True).to_numpy()
        self.four = self.rows.index.isin(random.choice(np.flatnonzero(self.rank <= 0.7), 4, replace=False))
        ratio = np.log(self.rows["tokens"] / self.rows["params"])
        # Each size keeps its run that is nearest to the study's usual tokens per parameter.
        self.path = self.rows.index.isin((ratio - ratio.median()).abs().groupby(self.rows["params"]).idxmin())

    def reseeded(self, noise: np.ndarray | float = SEED_NOISE, shift: np.ndarray | float = 0) -> pd.DataFrame:
        errors = noise * self.random.normal(size=len(self.rows)) + shift
        return self.rows.assign(loss=self.rows["loss"] * np.exp(errors))

    def by_trunk(self) -> pd.DataFrame:
        return self.reseeded(0.001, self.random.normal(0, 0.005, len(self.rows))[self.trunk])

    def noisy_when_short(self) -> pd.DataFrame:
        return self.reseeded(0.001 + 0.03 * (self.rows["tokens"] / self.rows["tokens"].min()) ** -0.75)

    def with_outliers(self) -> pd.DataFrame:
        spikes = self.random.exponential(0.03, len(self.rows)) * (self.random.random(len(self.rows)) < 0.08)
        return self.reseeded(0.002, spikes)

    def equal(self) -> Pairs:
        rows, seed, rank, half = self.rows, self.reseeded, self.rank, self.trunk % 2 == 0
        odd, mixed = rows["params"].rank(method="dense") % 2 == 1, self.random.random(len(rows)) < 0.5
        return {
            "two seeds (0.3% noise added)": (seed(), seed()),
            "two seeds, one ten times noisier": (seed(0.001), seed(0.01)),
            "noise shared along each trunk": (self.by_trunk(), self.by_trunk()),
            "noise of 3% at the shortest budget": (self.noisy_when_short(), self.noisy_when_short()),
            "a spike in one run of twelve": (self.with_outliers(), self.with_outliers()),
            "two halves of the trunks": (rows[half], rows[~half]),
            "every other size": (rows[odd], rows[~odd]),
            "two seeds, over other ranges": (seed()[rank <= 0.7], seed()[rank > 0.3]),
            "two halves, over other ranges": (
                rows[(rank < 0.25) | mixed & (rank < 0.75)],
                rows[(rank >= 0.75) | ~mixed & (rank >= 0.25)],
            ),
            "one run of each size": (seed()[self.path], seed()[self.path]),
            "four runs repeated": (seed(), seed()[self.four]),
            "four runs taken out": (rows[~self.four], rows[self.four]),
            "four recipes: any of three calls": (seed(), seed(), self.by_trunk(), seed()[half]),
        }

    def different(self) -> Pairs:
        rows, seed, half = self.rows, self.reseeded, self.trunk % 2 == 0
        return {
            "loss 0.5% lower, 0.1% noise": (seed(0.001), seed(0.001, -0.005)),
            "loss 1% lower": (seed(), seed(shift=-0.01)),
            "loss 2% lower, four runs": (seed(), seed(shift=-0.02)[self.four]),
            "1.5× the compute": (seed(), _scaled(seed(), 1.5**0.5, 1.5**0.5)),
            "1.5× the compute, one run of each size": (
                seed()[self.path],
                _scaled(seed(), 1.5**0.5, 1.5**0.5)[self.path],
            ),
            "2× the compute, two halves": (rows[half], _scaled(rows[~half], 2**0.5, 2**0.5)),
            "a crossover, from 2% worse to 2% better": (seed(), seed(shift=0.02 - 0.04 * self.rank)),
            "half the best size, at equal loss": (seed(), _scaled(seed(), 2, 0.5)),
        }


def _scaled(rows: pd.DataFrame, size: float, length: float) -> pd.DataFrame:
    """Make a recipe whose parameters and tokens are each worth this many of the baseline's."""
    factors = {"params": size, "tokens": length, "flops": size * length}
    return rows.assign(**{name: rows[name] / factor for name, factor in factors.items()})


def compared(recipes: tuple[pd.DataFrame, ...]) -> sl_tracker.Comparison | None:
    points = pd.concat(rows.assign(study=f"recipe {number}") for number, rows in enumerate(recipes))
    try:
        return sl_tracker.compare(points, draws=DRAWS)
    except sl_tracker.InputError:
        return None


def false_calls(studies: list[Variants]) -> Iterator[tuple[object, ...]]:
    rows = [
        {
            "kind": kind,
            "verdict": set(found.verdicts.values()) != {"cannot tell"},
            "any budget": (found.table["verdict"] != "cannot tell").any(),
            "excludes 1": ((found.table["multiplier_low"] > 1) | (found.table["multiplier_high"] < 1)).any(),
        }
        for study in progress(studies, "equal pairs")
        for kind, recipes in study.equal().items()
        if (found := compared(recipes))
    ]
    table = pd.DataFrame(rows)
    for kind, calls in [*table.groupby("kind", sort=False), ("all", table)]:
        yield kind, len(calls), *calls.drop(columns="kind").sum()


def is_found(kind: str, found: sl_tracker.Comparison) -> bool:
    if "best size" in kind:
        return bool((found.table["params_ratio_high"] < 1).any())
    return [*found.verdicts.values()] == ["depends on the budget" if "crossover" in kind else "better"]


def power(studies: list[Variants]) -> Iterator[tuple[object, ...]]:
    rows = []
    for study in progress(studies, "different pairs"):
        for kind, recipes in study.different().items():
            if found := compared(recipes):
                truth = float(kind.partition("×")[0]) if "×" in kind else np.nan
                holds = (found.table["multiplier_low"] <= truth) & (truth <= found.table["multiplier_high"])
                rises = (found.evidence["trend_low"] > 1).all()
                rows.append((kind, is_found(kind, found), holds.all(), rises))
    table = pd.DataFrame(rows, columns=["kind", "found", "holds", "trend"])
    for kind, calls in table.groupby("kind", sort=False):
        holding = calls["holds"].sum() if "×" in str(kind) else ""
        trend = calls["trend"].sum() if "crossover" in str(kind) else ""
        yield kind, len(calls), calls["found"].sum(), holding, trend


def four_runs(folder: Path, random: np.random.Generator) -> Iterator[tuple[object, ...]]:
    """Each study keeps four runs of its cheaper half, and is forecast on its runs of over 3× their compute.

    The gap is scored where the baseline ran the same N and D, against taking no gap and the four runs' mean.
    """
    for name in ("optimizers", "gadre"):
        studies, scores = dict(list(read_file(folder, name).groupby("study"))), []
        for old, new in progress(list(permutations(studies, 2)) * (1 if len(studies) > 3 else 4), name):
            baseline, runs = studies[old][GIVEN], studies[new][GIVEN]
            runs = runs.merge(
                baseline[["params", "tokens", "loss"]], on=["params", "tokens"], suffixes=("", "_old")
            )
            known = runs[runs["flops"] <= runs["flops"].median()].sample(4, random_state=random)
            hidden = runs[runs["flops"] > 3 * known["flops"].max()]
            comparison = sl_tracker.compare({old: baseline, new: known[GIVEN]}, draws=DRAWS)
            forecast = comparison.predict(new, hidden["params"], hidden["tokens"]).set_index(hidden.index)
            ratio = hidden["loss"] / hidden["loss_old"]
            score = {
                "loss": forecast["loss"] / hidden["loss"] - 1,
                "inside": hidden["loss"].between(forecast["low"], forecast["high"]),
                "gap": forecast["loss_ratio"] - ratio,
                "no gap": 1 - ratio,
                "mean gap": (known["loss"] / known["loss_old"]).mean() - ratio,
                "gap inside": ratio.between(forecast["loss_ratio_low"], forecast["loss_ratio_high"]),
            }
            scores.append(pd.DataFrame(score).astype(float).abs().mean())
        yield name, len(scores), *(f"{value:.2%}" for value in pd.DataFrame(scores).mean())


def published(folder: Path) -> Iterator[tuple[object, ...]]:
    for name, baseline, studies in (
        ("optimizers", "adamw", ["muon"]),
        ("gadre", "rpj", ["c4", "refinedweb"]),
    ):
        table = sl_tracker.compare(read_file(folder, name), studies=[baseline, *studies]).table
        for row in table.itertuples():
            multiplier = f"{row.multiplier:.2f} ({row.multiplier_low:.2f} to {row.multiplier_high:.2f})"
            yield f"{row.study} against {baseline}", f"{row.flops:.1e}", multiplier, row.verdict


def main(folder: Path, seed: int) -> None:
    random = np.random.default_rng(seed)
    tables = [*real_studies(folder), *(simulated_study(random) for _ in range(SIMULATED))]
    studies = [Variants(rows, random) for rows in tables]
    calls = ["pair", "pairs", "a verdict", "a verdict at any budget", "an interval that excludes 1"]
    print_table(calls, false_calls(studies), "Recipes that are truly equal:")
    print_table(
        ["pair", "pairs", "found", "truth inside at every budget", "its trend found"],
        power(studies),
        "Recipes that differ:",
    )
    errors = ["error in loss", "inside", "error in the gap", "with no gap", "with the mean gap", "gap inside"]
    print_table(["file", "pairs", *errors], four_runs(folder, random), "Forecasts from four runs:")
    print_table(["recipe", "FLOPs", "multiplier", "verdict"], published(folder), "Published recipes:")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0)
