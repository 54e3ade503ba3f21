"""How near the planned size comes to the best one, on known laws and on real IsoFLOP studies.

python -m benchmarks.best_size DATA_FOLDER
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import sl_tracker
from benchmarks.studies import GIVEN, all_studies, print_percent
from sl_tracker.numerics import group_close_values

ISOFLOP_FILES = ("chinchilla", "delphi", "loss_to_loss", "porian")
# Chinchilla's file mixes IsoFLOP runs with others, so its larger budgets are taken from the paper.
CHINCHILLA_BUDGETS = (1e20, 3e20, 6e20, 1e21, 3e21)
EXPONENTS = ((0.15, 0.75), (0.2, 0.6), (0.25, 0.5), (0.35, 0.35), (0.34, 0.28), (0.5, 0.25), (0.6, 0.2))
SEEDS = 40


@dataclass(frozen=True)
class SizeCase:
    """Runs from which to plan a budget whose best size is known."""

    file: str
    study: str
    reach: float
    known: pd.DataFrame
    budget: float
    best_params: float


def additive_law(alpha: float, beta: float) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """A law whose best run at 100M parameters has 20 tokens for each, and a loss 1.5 above the floor."""
    by_size = beta / (alpha + beta)
    return lambda n, d: 1.7 + 1.5 * (by_size * (n / 1e8) ** -alpha + (1 - by_size) * (d / 2e9) ** -beta)


def simulated_runs(params: np.ndarray, tokens: np.ndarray, loss: np.ndarray) -> pd.DataFrame:
    runs = {"run": params.astype(str), "params": params, "tokens": tokens, "flops": 6 * params * tokens}
    return pd.DataFrame(runs | {"loss": loss})


def small_ladder() -> tuple[np.ndarray, np.ndarray]:
    """Six sizes from 18M to 570M, each at 7, 14, 28 and 56 tokens per parameter."""
    params = np.repeat(1e8 * 2 ** np.arange(-2.5, 3), 4)
    return params, params * np.tile(20 * 2 ** np.arange(-1.5, 2), 6)


def known_law_case(name: str, law: Callable, known: pd.DataFrame) -> SizeCase:
    budget, sizes = 10 * known["flops"].max(), np.geomspace(1e5, 1e13, 8000)
    return SizeCase("simulated", name, 10, known, budget, sizes[law(sizes, budget / 6 / sizes).argmin()])


def known_laws(seeds: int, random: np.random.Generator) -> Iterator[SizeCase]:
    runs = small_ladder()
    for alpha, beta in EXPONENTS:
        law = additive_law(alpha, beta)
        for _ in range(seeds):
            known = simulated_runs(*runs, law(*runs) * random.lognormal(0, 0.005, len(runs[0])))
            yield known_law_case(f"α/β = {alpha / beta:.2f}", law, known)


def measured_minimum(runs: pd.DataFrame) -> float | None:
    """The minimum of a parabola through the sizes within about 3× of the best, if they bracket it."""
    sizes = runs.groupby(group_close_values(runs["params"].to_numpy()))[["params", "loss"]].mean()
    x, y = np.log(sizes.to_numpy().T)
    near = np.abs(x - x[y.argmin()]) < np.log(3.2)
    if near.sum() < 4:
        return None
    curvature, slope, _ = np.polyfit(x[near] - x[near].mean(), y[near], 2)
    at = x[near].mean() - slope / (2 * curvature)
    return float(np.exp(at)) if curvature > 0 and x[near].min() < at < x[near].max() else None


def isoflop_cases(folder: Path, budgets: int = 1, reaches: Sequence[float] = (10, 30)) -> Iterator[SizeCase]:
    """The largest `budgets` of each study that have a measured minimum, from the runs a reach below them."""
    for file, study, rows in all_studies(folder, ISOFLOP_FILES):
        levels = rows.groupby(group_close_values(rows["flops"].to_numpy(), 0.1))["flops"].median()
        minima = {
            budget: best
            for budget in (CHINCHILLA_BUDGETS if file == "chinchilla" else levels)
            if (best := measured_minimum(rows[np.abs(np.log(rows["flops"] / budget)) < 0.12]))
        }
        for budget, best in list(minima.items())[-budgets:]:
            for reach in reaches:
                # Budgets are nominal, so one that is a tenth over the limit still counts.
                known = rows.loc[rows["flops"] <= 1.1 * budget / reach, GIVEN]
                if len(known) >= 9 and known["flops"].max() >= 2.5 * known["flops"].min():
                    yield SizeCase(file, study, reach, known, budget, best)


def score_size(case: SizeCase, run: sl_tracker.Optimum) -> dict[str, object]:
    error = run.params / case.best_params - 1
    return {
        **{"file": case.file, "study": case.study, "reach": case.reach, "bias": error, "error": abs(error)},
        "inside": float(run.params_low <= case.best_params <= run.params_high),
        "high over low": run.params_high / run.params_low,
    }


def plan_sizes(cases: Iterable[SizeCase], law: str = "default") -> pd.DataFrame:
    return pd.DataFrame(
        score_size(case, sl_tracker.fit(case.known, law=law).optimum(case.budget)) for case in cases
    )


def print_isoflop_scores(title: str, scores: pd.DataFrame) -> None:
    files = scores.drop(columns=["study", "reach"]).groupby("file").mean()
    print_percent(title, pd.concat([files, files.mean().to_frame("mean").T]))


def main(folder: Path) -> None:
    medians = dict.fromkeys(("bias", "error", "high over low"), "median")
    for law in ("default", "chinchilla"):
        scores = plan_sizes(known_laws(SEEDS, np.random.default_rng(1)), law)
        print_percent(
            f"{law}: medians on known laws", scores.groupby("study").agg(medians | {"inside": "mean"})
        )
        print_isoflop_scores(f"{law}: IsoFLOP studies", plan_sizes(isoflop_cases(folder), law))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
