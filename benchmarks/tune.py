"""Chooses the default's constants with one file left out at a time, and scores each file by its own fold.

    python -m benchmarks.tune DATA_FOLDER

It prints the choices of the folds, those made with every file, which ship, and the left-out scores. It takes
about a quarter of an hour.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.best_size import SizeCase, isoflop_cases, print_isoflop_scores, score_size
from benchmarks.forecast import score_fit
from benchmarks.studies import (
    LEVELS,
    Split,
    by_file,
    clip_splits,
    delphis_own_split,
    overall,
    print_percent,
    splits,
)
from benchmarks.tuning_cases import KINDS, Case, tuning_cases
from sl_tracker import Fit
from sl_tracker.fitting.default_fit import DefaultRegression, FitConstants, default_fits
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.forecaster import Estimate
from sl_tracker.fitting.regression import plain_fit
from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.saturation import find_chance_level
from sl_tracker.fitting.surface import Surface, TokenCost
from sl_tracker.fitting.uncertainty import IntervalConstants
from sl_tracker.numerics import evenly_spaced, interval
from sl_tracker.progress import progress

EVERY_FILE = "all"

# The search starts each constant at a round value, and a normal prior with this spread in log holds it there.
FIT_GUESSES = {
    "length": (1.5, 0.7),
    "misfit_power": (3, 0.7),
    "inefficiency": (0.03, 1.5),
    "inefficiency_power": (0.5, 0.6),
    "floor": (0.6, 0.2),
    "floor_spread": (0.05, 1),
    "coupling": (0.7, 0.4),
    "coupling_spread": (0.5, 0.7),
    "ratio_spread": (0.5, 0.7),
    "exact_odds": (0.3, 2),
    "bounded_floor": (0.3, 0.7),
}
# Against those priors, all the cases together count as this many independent ones.
EVIDENCE = 60
# A miss is measured in these units: for a loss, a constant and a share of the progress that was really made.
LOSS_UNIT, PROGRESS_UNIT, SIZE_UNIT = 0.005, 0.05, 0.15
MOST_TARGETS = 4
# The widths are chosen from these grids: the default's first, then those of a named law. On these files
# backtests say little of the miss, but they are the only sign of a study unlike them, so they always count.
WIDTH_GRIDS = {
    "default": {
        "always": (0.02, 0.03, 0.04, 0.05, 0.06, 0.07, 0.09),
        "backtests": (0.1, 0.2, 0.3),
        "failed_backtests": (0.1, 0.2, 0.4),
        "bounded_scatter": (6, 10, 15),
    },
    "chinchilla": {"named": (0.05, 0.1, 0.15, 0.2), "rival": (0.6, 1, 1.3, 1.7, 2.2)},
}
# A run outside the 95% interval costs this many times what the proper score charges: an interval that is too
# narrow does more harm than one too wide, and studies to come will differ from these more than these do.
MISS_PRICE = 3


def settings_for(kind: str, law: str = "default") -> FitSettings:
    return FitSettings(law, ceiling=1.0 if kind == "error rates" else None, draws=200)


def describe_misses(cases: Sequence[Case]) -> pd.DataFrame:
    """A row for each target: its case and file, the unit of its miss, and its weight.

    Kinds count as KINDS says, files alike within a kind, and cases alike within a file.
    """
    rows = []
    for number, (kind, case) in enumerate(cases):
        units = [SIZE_UNIT]
        if isinstance(case, Split):
            made = np.log(case.known["loss"].min() / some_targets(case)["loss"]).clip(0)
            units = (LOSS_UNIT + PROGRESS_UNIT * made) * (3 if kind == "error rates" else 1)
        rows += [(number, kind, case.file, unit, 1 / len(units)) for unit in units]
    table = pd.DataFrame(rows, columns=["case", "kind", "file", "unit", "weight"])
    for group in (["kind", "file"], ["kind"]):
        table["weight"] /= table.groupby(group)["weight"].transform("sum")
    return table.assign(weight=table["weight"] * table["kind"].map(KINDS))


def some_targets(split: Split) -> pd.DataFrame:
    return split.targets.iloc[evenly_spaced(len(split.targets), MOST_TARGETS)]


def misses_of(case: Split | SizeCase) -> Callable[[Surface], np.ndarray]:
    """Makes a function that gives the log of forecast over truth, shaped (row of the surface, target)."""
    if isinstance(case, Split):
        params, tokens, loss = some_targets(case)[["params", "tokens", "loss"]].to_numpy().T
        return lambda surface: np.log(surface(params, tokens) / loss)
    offsets = np.linspace(-3, 3, 31)
    sizes = case.best_params * np.exp(offsets)
    tokens = case.budget / TokenCost.of(Sample.of(case.known))(sizes)

    def misplaced(surface: Surface) -> np.ndarray:
        losses = surface(sizes, tokens)
        at = losses.argmin(axis=1).clip(1, len(sizes) - 2)
        left, middle, right = (losses[range(len(at)), at + step] for step in (-1, 0, 1))
        vertex = ((left - right) / (2 * (left - 2 * middle + right) + 1e-14)).clip(-1, 1)
        return (offsets[at] + vertex * (offsets[1] - offsets[0]))[:, None]

    return misplaced


def constants_at(place: np.ndarray) -> FitConstants:
    guesses, spreads = np.array(list(FIT_GUESSES.values())).T
    return FitConstants(**dict(zip(FIT_GUESSES, map(float, guesses * np.exp(place * spreads)), strict=True)))


def miss_function(cases: Sequence[Case]) -> Callable[[FitConstants], np.ndarray]:
    """Makes a function that gives the default's miss of every target."""
    judges, plains, batches = [misses_of(case) for _, case in cases], [], {}
    for at, (kind, case) in enumerate(cases):
        sample, settings = Sample.of(case.known), settings_for(kind)
        level = find_chance_level(sample, settings).level
        plains.append(plain_fit(sample, settings, level))
        batches.setdefault(None if level is None else at, []).append(at)

    def expected_miss(fit: DefaultRegression, judge: Callable) -> np.ndarray:
        # The two accounts are averaged, since a choice between them would have no slope to follow.
        both = fit.form.coefficients(np.array([fit.exact.best, fit.inexact.best]))
        return [fit.exact_chance, 1 - fit.exact_chance] @ judge(Surface(fit.law, both))

    def misses(constants: FitConstants) -> np.ndarray:
        fits = {}
        for numbers in batches.values():
            fits |= zip(numbers, default_fits([plains[at] for at in numbers], constants), strict=True)
        return np.concatenate([expected_miss(fits[at], judge) for at, judge in enumerate(judges)])

    return misses


def choose_fit_constants(cases: Sequence[Case]) -> FitConstants:
    """Minimise the weighted absolute misses, rounded near zero, by damped Gauss-Newton steps."""
    table, log_misses = describe_misses(cases), miss_function(cases)
    units, weights = table["unit"].to_numpy(), EVIDENCE * table["weight"].to_numpy()

    def misses(place: np.ndarray) -> np.ndarray:
        return log_misses(constants_at(place)) / units

    def cost(found: np.ndarray, place: np.ndarray) -> float:
        return weights @ np.hypot(found, 0.5) + place @ place / 2

    found = misses(place := np.zeros(len(FIT_GUESSES)))
    for _ in range(4):
        nudges = 0.1 * np.eye(len(place))
        slopes = np.array([(misses(place + each) - found) / 0.1 for each in nudges]).T.clip(-8, 8)
        for damping in (0.5, 4, 30):
            step = np.zeros(len(place))
            for _ in range(25):
                reweighted = slopes.T * weights / np.hypot(found + slopes @ step, 0.5)
                normal = reweighted @ slopes + (1 + damping) * np.eye(len(place))
                step = -np.linalg.solve(normal, reweighted @ found + place)
            if cost(tried := misses(place + step), place + step) < cost(found, place):
                place, found = place + step, tried
                break
    return constants_at(place)


def interval_score(misses: np.ndarray) -> np.ndarray:
    """The weighted interval score over LEVELS, for each target."""
    total = 0
    for level in LEVELS:
        _, low, high = interval(misses, level)
        outside = np.maximum(low, 0) + np.maximum(-high, 0)
        total += (1 - level) / 2 * (high - low) + outside * (MISS_PRICE if level == max(LEVELS) else 1)
    return total


def choose_widths(cases: Sequence[Case], constants: dict[str, FitConstants]) -> dict[str, IntervalConstants]:
    """Widths are set on forecasts that were made without their own file."""
    cases = [(kind, case) for kind, case in cases if isinstance(case, Split)]
    table, judges = describe_misses(cases), [misses_of(case) for _, case in cases]
    chosen = dict.fromkeys(constants, IntervalConstants())
    for law, grid in WIDTH_GRIDS.items():
        estimates = [
            Estimate(
                Sample.of(case.known),
                settings_for(kind, law),
                constants.get(case.file, constants[EVERY_FILE]),
            )
            for kind, case in progress(cases, f"fitting {law}")
        ]
        candidates, scores = [dict(zip(grid, each, strict=True)) for each in product(*grid.values())], []
        for values in candidates:
            widths = replace(chosen[EVERY_FILE], **values)
            misses = (judge(each.surface(widths)) for each, judge in zip(estimates, judges, strict=True))
            scores.append(interval_score(np.hstack(list(misses))))
        for fold, widths in chosen.items():
            weights = (table["weight"] / table["unit"] * (table["file"] != fold)).to_numpy()
            chosen[fold] = replace(widths, **candidates[(np.array(scores) @ weights).argmin()])
    return chosen


def print_left_out_scores(
    folder: Path, constants: dict[str, FitConstants], widths: dict[str, IntervalConstants]
) -> None:
    def fit(case: Split | SizeCase) -> Fit:
        surface = Estimate(Sample.of(case.known), FitSettings(), constants[case.file]).surface(
            widths[case.file]
        )
        return Fit(FitSettings(), surface)

    def scores(cases: Sequence[Split]) -> pd.DataFrame:
        return pd.DataFrame(score_fit(case, fit(case)) for case in cases)

    print_percent("With its own file left out", by_file(table := scores(list(splits(folder)))))
    print_percent("Overall", overall(table))
    print_percent("Delphi's own split", overall(scores([delphis_own_split(folder)])))
    print_percent("CLIP's error rate", overall(scores(list(clip_splits(folder)))))
    plans = ((case, fit(case).optimum(case.budget)) for case in isoflop_cases(folder))
    print_isoflop_scores("The best size", pd.DataFrame(score_size(*each) for each in plans))


def main(folder: Path) -> None:
    cases = tuning_cases(folder)
    folds = [EVERY_FILE, *sorted({case.file for _, case in cases} - {"simulated"})]
    constants = {
        fold: choose_fit_constants([(kind, case) for kind, case in cases if case.file != fold])
        for fold in progress(folds, "choosing constants")
    }
    widths = choose_widths(cases, constants)
    choices = pd.DataFrame({fold: asdict(constants[fold]) | asdict(widths[fold]) for fold in folds})
    print(choices.round(3).to_string(), end="\n\n")
    print_left_out_scores(folder, constants, widths)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
