"""What the default's constants are chosen on: far more cases than the benchmarks score, in several kinds."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.best_size import SizeCase, isoflop_cases, known_law_case, known_laws, simulated_runs
from benchmarks.studies import Split, all_studies, is_a_ladder, read_file, split_at

# How much each kind of case counts. The simulated kinds keep the priors from harming other domains.
KINDS = {
    "real": 1.0,
    "few points": 0.3,
    "other counts and losses": 0.35,
    "error rates": 0.2,
    "real sizes": 0.25,
    "known sizes": 0.15,
    "simulated": 0.17,
    "simulated sizes": 0.02,
}
Case = tuple[str, Split | SizeCase]


def tuning_cases(folder: Path) -> list[Case]:
    """Each case's `file` is the file that it derives from, so it is left out along with that."""
    random = np.random.default_rng(0)
    return [
        *_real(folder, random),
        *_other_counts_and_losses(folder),
        *_error_rates(folder),
        *(("real sizes", case) for case in isoflop_cases(folder, budgets=3)),
        *(("known sizes", case) for case in known_laws(6, random)),
        *_simulated(random),
    ]


def _cuts(
    file: str, study: str, rows: pd.DataFrame, shrinks: tuple[float, ...], reaches: tuple[float, ...]
) -> Iterator[tuple[float, Split]]:
    """The distinct splits of a study that ended at each of `shrinks` times less compute."""
    seen = set()
    for shrink in shrinks:
        smaller = rows[rows["flops"] <= rows["flops"].max() / shrink]
        for split in split_at(file, study, smaller, reaches):
            if (shape := (len(split.known), len(smaller))) not in seen:
                seen.add(shape)
                yield shrink, split


def _real(folder: Path, random: np.random.Generator) -> Iterator[Case]:
    repeats = read_file(folder, "datablations")
    one_epoch = repeats[(repeats["epochs"] <= 1) & ~repeats["variant"].isin(["opt", "opt2"])]
    for study in (*all_studies(folder), ("datablations", "c4", one_epoch)):
        for shrink, split in _cuts(*study, (1, 3.1, 10.1, 31, 101, 310), (10, 100, 3, 30)):
            yield "real", split
            if shrink in (1, 10.1) and len(known := split.known) > 20:
                known = known[known["flops"] >= known["flops"].max() / random.choice([12, 40, 1000])]
                known = known.sample(min(len(known), random.integers(10, 20)), random_state=random)
                if is_a_ladder(known):
                    yield "few points", replace(split, known=known)


def _with_column(folder: Path, file: str, target: str, formula: str) -> tuple[str, pd.DataFrame]:
    table = read_file(folder, file)
    return file, table.assign(**{target: table.eval(formula).astype(float)})


def _other_counts_and_losses(folder: Path) -> Iterator[Case]:
    curves = read_file(folder, "gemstones_curves")
    tables = [
        *(
            _with_column(folder, "olmo_ladder", "loss", f"bpb_{task}")
            for task in ("mmlu", "hellaswag", "piqa")
        ),
        _with_column(folder, "loss_to_loss", "loss", "loss_c4"),
        *(
            _with_column(folder, f, "params", "non_embedding_params")
            for f in ("gadre", "ladder", "loss_to_loss")
        ),
        *(_with_column(folder, f, "params", "total_params") for f in ("olmo_ladder", "optimizers")),
        _with_column(folder, "misfitting", "params", "params_no_embed"),
        ("gemstones", curves[(curves["step"] // 477).isin([2, 4, 8, 16, 32, 64, 128, 174])]),
        ("porian", read_file(folder, "porian_curves")),
    ]
    for file, table in tables:
        for study, rows in table.groupby("study"):
            for _, split in _cuts(file, study, rows, (1, 10.1), (10, 100, 3)):
                yield "other counts and losses", split


def _error_rates(folder: Path) -> Iterator[Case]:
    formulas = {
        "clip": ("loss", "err_coco_image"),
        "gadre": ("1 - acc_lambada_openai", "1 - acc_mean17"),
        "olmo_ladder": ("1 - acc_arc_easy", "1 - acc_hellaswag"),
        "loss_to_loss": ("1 - acc_olmo_suite",),
    }
    for file in formulas:
        for formula in formulas[file]:
            table = _with_column(folder, file, "loss", formula)[1].dropna(subset="loss")
            for study, rows in table.groupby("study"):
                yield from (("error rates", split) for split in split_at(file, study, rows, (3, 10)))


def random_law(random: np.random.Generator) -> Callable:
    """A law of any domain, in N and D over the smallest run's."""
    alpha, beta = np.exp(random.uniform(np.log(0.12), np.log(0.8), 2))
    floor, k, balance = random.choice([0, 0.2, 1, 3]), random.choice([1, 1, 0.5]), random.lognormal(0, 0.5)
    return lambda n, d: floor + ((balance * n**-alpha) ** (1 / k) + d ** (-beta / k)) ** k


def _simulated(random: np.random.Generator) -> Iterator[Case]:
    def study(
        name: str, law: Callable, noise: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> Iterator[Case]:
        """`law` and `noise` take N and D in units of the smallest run's."""
        axis = np.geomspace(1, 40, random.integers(4, 8))
        n, d = (each.ravel() for each in np.meshgrid(axis, axis))
        known = simulated_runs(2e7 * n, 1e9 * d, law(n, d) * np.exp(noise(n, d)))
        n, d = 40 * 30 ** np.array([[0.5, 0.3], [0.5, 0.7]])
        yield "simulated", Split("simulated", name, 10, known, simulated_runs(2e7 * n, 1e9 * d, law(n, d)))
        yield "simulated sizes", known_law_case(name, lambda n, d: law(n / 2e7, d / 1e9), known)

    def even(size: float) -> Callable:
        return lambda n, d: random.normal(0, size, len(n))

    def by_trunk(n: np.ndarray, d: np.ndarray) -> np.ndarray:
        return random.normal(0, 0.006, len(n))[pd.factorize(n)[0]] + even(0.002)(n, d)

    def larger_when_short(n: np.ndarray, d: np.ndarray) -> np.ndarray:
        return random.normal(0, 0.002 + 0.02 * d**-0.7)

    for _ in range(8):
        for noise in (even(0.002), even(0.01), by_trunk, larger_when_short):
            yield from study("true form", random_law(random), noise)
    wrong_forms = (
        lambda n, d: 0.6 * n**-0.08 + 0.25 * n**-0.2 * d ** (-0.55 * n**-0.1),
        lambda n, d: 1.2 + 1.05 * n**-0.2 + 0.95 * d**-0.2 + 0.2 * d**-0.8 + 0.15 * n**-0.8,
        lambda n, d: 1.6 + 1.2 * n**-0.33 + d**-0.33 + 0.45 * (n * d) ** -0.12,
    )
    for law in wrong_forms:
        for size in (0.001, 0.002, 0.004, 0.008):
            yield from study("wrong form", law, even(size))
