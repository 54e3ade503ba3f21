"""Chooses the default's constants with one file left out at a time, and scores each file by its own fold.

    python -m benchmarks.tune DATA_FOLDER

It prints the folds' choices, and from them the constants that ship. It takes about five minutes.
"""

import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.studies import FILES, Split, by_file, overall, score, score_arrays, splits
from benchmarks.tuning_cases import KINDS, Case, tuning_cases
from sl_tracker.fitting.default_fit import FitConstants, WeightedRegression
from sl_tracker.fitting.estimate import Estimate
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.regression import Regression
from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.surface import Surface
from sl_tracker.fitting.uncertainty import IntervalConstants
from sl_tracker.numerics import interval_columns
from sl_tracker.progress import progress

FIT_RANGES = {
    "loss_tilt": (0, 14),
    "token_tilt": (0, 0.8),
    "size_tilt": (0, 0.8),
    "full_tilt_at": (0.1, 1),
    "misfit_points": (0.1, 3),
    "misfit_power": (0.5, 1),
    "pseudo_count": (0.3, 6),
    "coupling": (0.3, 1),
    "coupling_spread": (0.1, 1),
    "exponent": (0.06, 0.22),
    "exponent_spread": (0.1, 1),
    "floor": (0.3, 0.9),
    "floor_spread": (0.05, 0.4),
    "ratio": (0.6, 1.3),
    "ratio_spread": (0.05, 0.8),
}
INTERVAL_RANGES = {
    "always": (0, 0.25),
    "misfit": (0, 0.25),
    "backtests": (0, 0.6),
    "plain_gap": (0, 0.6),
    "default_gap": (0, 1.5),
}
# A forecast must not be bought by missing the known points, or by misplacing the optimum: a best size
# that is off by a factor of e counts as a miss of 2%.
MISFIT_WEIGHT = 0.2
OPTIMUM_WEIGHT = 0.02
# Three times the benchmark's price for a miss: an interval that is too narrow does more harm than one too
# wide, and the studies to come will differ from these more than these do from each other.
MISS_PENALTY = 120


def case_weights(cases: list[Case]) -> np.ndarray:
    """(fold, case): kinds count as KINDS says, files alike within a kind, the fold's own file not at all."""
    table = pd.DataFrame([(kind, split.file) for kind, split in cases], columns=["kind", "file"])
    within_file = 1 / table.groupby(["kind", "file"])["file"].transform("size")
    kept = [within_file * (table["file"] != left_out) for left_out in FILES]
    return np.array(
        [each / each.groupby(table["kind"]).transform("sum") * table["kind"].map(KINDS) for each in kept]
    )


def search(ranges: dict, losses: Callable, weights: np.ndarray, rounds: int, each: int) -> list[dict]:
    """A cross-entropy search for each fold. `losses` maps (candidates, constants) to (cases, candidates)."""
    random = np.random.default_rng(0)
    low, high = np.array(list(ranges.values()), dtype=float).T
    mean, spread = (np.tile(start, (len(weights), 1, 1)) for start in ((low + high) / 2, (high - low) / 3))
    for _ in progress(range(rounds), "choosing constants"):
        tried = np.clip(mean + spread * random.normal(size=(len(weights), each, len(low))), low, high)
        table = losses(tried.reshape(-1, len(low))).reshape(-1, len(weights), each)
        ranks = np.einsum("fc,cfe->fe", weights, table).argsort(axis=1)[:, : each // 5, None]
        best = np.take_along_axis(tried, ranks, axis=1)
        mean, spread = best.mean(axis=1, keepdims=True), 0.6 * best.std(axis=1, keepdims=True) + 0.4 * spread
    return [dict(zip(ranges, map(float, fold[0]), strict=True)) for fold in mean]


def surface_of(fit: Regression, parameters: np.ndarray) -> Surface:
    return Surface(fit.form.law, fit.form.coefficients(parameters))


def judge(split: Split) -> Callable[[FitConstants], np.ndarray]:
    """Scores a column of candidates on one case."""
    plain = Regression(Sample.of(split.known), FitSettings())
    budget = np.array([6 * (split.targets["params"] * split.targets["tokens"]).min()])
    # The optimum at the targets' budget as the literature's fits place it once they have seen every run.
    hindsight = [
        Regression(Sample.of(split.everything), FitSettings(law=law)) for law in ("chinchilla", "coupled")
    ]
    optimum = np.mean([np.log(surface_of(fit, fit.best[None]).best_params(budget)) for fit in hindsight])

    def loss(constants: FitConstants) -> np.ndarray:
        surface = surface_of(plain, WeightedRegression(plain, constants).candidates)
        forecast, misfit = (
            np.abs(surface.law_loss(rows["params"], rows["tokens"]) / rows["loss"].to_numpy() - 1).mean(
                axis=1
            )
            for rows in (split.targets, split.known)
        )
        misplaced = np.minimum(np.abs(np.log(surface.best_params(budget)[:, 0]) - optimum), 2)
        return forecast + MISFIT_WEIGHT * misfit + OPTIMUM_WEIGHT * misplaced

    return loss


def choose_fit_constants(cases: list[Case], weights: np.ndarray) -> list[FitConstants]:
    judges = [judge(split) for _, split in cases]

    def losses(tried: np.ndarray) -> np.ndarray:
        constants = FitConstants(**dict(zip(FIT_RANGES, tried.T[:, :, None], strict=True)))
        return np.array([loss(constants) for loss in judges])

    return [FitConstants(**fold) for fold in search(FIT_RANGES, losses, weights, rounds=12, each=35)]


def forecast(estimate: Estimate, widths: IntervalConstants, targets: pd.DataFrame) -> dict[str, np.ndarray]:
    surface = estimate.surface(widths)
    return interval_columns("loss", surface(targets["params"].to_numpy(), targets["tokens"].to_numpy()))


def choose_interval_constants(
    cases: list[Case], weights: np.ndarray, constants: Callable[[Split], FitConstants]
) -> list[IntervalConstants]:
    """Widths are set on forecasts that were made without their own file."""

    def choose(law: str, names: list[str], fixed: dict, rounds: int, each: int) -> list[dict]:
        settings, studies = FitSettings(law=law, draws=200), []
        for _, split in progress(cases, f"fitting {law}"):
            targets = split.targets.iloc[:: len(split.targets) // 6 + 1]
            studies.append((Estimate(Sample.of(split.known), settings, constants(split)), targets))

        def losses(tried: np.ndarray) -> np.ndarray:
            candidates = [IntervalConstants(**fixed | dict(zip(names, row, strict=True))) for row in tried]
            return np.array([[interval_score(*study, widths) for widths in candidates] for study in studies])

        return search({name: INTERVAL_RANGES[name] for name in names}, losses, weights, rounds, each)

    def interval_score(estimate: Estimate, targets: pd.DataFrame, widths: IntervalConstants) -> float:
        columns = forecast(estimate, widths, targets)
        return score_arrays(targets["loss"].to_numpy(), **columns, penalty=MISS_PENALTY)["interval score"]

    own = [name for name in INTERVAL_RANGES if name != "default_gap"]
    folds = choose("default", own, {}, rounds=4, each=15)
    gaps = choose("chinchilla", ["default_gap"], mean_of(folds), rounds=2, each=10)
    return [IntervalConstants(**fold, **gap) for fold, gap in zip(folds, gaps, strict=True)]


def mean_of(folds: list[dict]) -> dict[str, float]:
    return {name: float(f"{np.mean([fold[name] for fold in folds]):.2g}") for name in folds[0]}


def main(folder: Path) -> None:
    cases = tuning_cases(folder)
    weights = case_weights(cases)
    constants = dict(zip(FILES, choose_fit_constants(cases, weights), strict=True))
    shipped = FitConstants(**mean_of([*map(asdict, constants.values())]))
    chosen = choose_interval_constants(cases, weights, lambda split: constants.get(split.file, shipped))
    widths = dict(zip(FILES, chosen, strict=True))
    scores = []
    for split in splits(folder):
        estimate = Estimate(Sample.of(split.known), FitSettings(), constants[split.file])
        scores.append(score(split, pd.DataFrame(forecast(estimate, widths[split.file], split.targets))))
    folds = pd.DataFrame({name: asdict(constants[name]) | asdict(widths[name]) for name in FILES})
    # `always` alone guards a study whose own points show nothing wrong, so it ships at its widest.
    shipped_widths = mean_of([*map(asdict, widths.values())]) | {
        "always": round(float(folds.loc["always"].max()), 2)
    }
    print(folds.round(2).to_string(), shipped, IntervalConstants(**shipped_widths), sep="\n\n")
    for table in (by_file, overall):
        print(
            "\nWith its own file left out, in percent:\n"
            + (100 * table(pd.DataFrame(scores))).round(2).to_string()
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
