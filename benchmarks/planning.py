"""The planner on real studies: tuned settings, repeated data, and recipe against recipe.

python -m benchmarks.planning DATA_FOLDER
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import sl_tracker
from benchmarks.studies import GIVEN, all_studies, read_file
from benchmarks.timing import print_table
from sl_tracker.fitting.repeated_data import Corpus, repeated_points
from sl_tracker.progress import progress

SPLITS = 2
DRAWS = 500
SEED_NOISE = 0.003


def tuning(folder: Path) -> Iterator[tuple[object, ...]]:
    """With the largest size hidden: the measured run nearest to the suggested setting, against the best."""
    sweep = read_file(folder, "steplaw_sweep")
    hidden = sweep["params"] == sweep["params"].max()
    fit = sl_tracker.fit(sweep[~hidden], draws=DRAWS)
    for (params, tokens), runs in sweep[hidden].groupby(["params", "tokens"]):
        tuned = sl_tracker.plan(fit, params=params, flops=6 * params * tokens).tuning
        nearest = runs.loc[sum(np.log(runs[name] / tuned[name].value) ** 2 for name in tuned).idxmin()]
        suggested = f"{tuned['lr'].value:.3g}, {tuned['batch_tokens'].value:,.0f}"
        measured = f"{nearest['lr']:.3g}, {nearest['batch_tokens']:,.0f}"
        yield f"{tokens:.3g}", suggested, measured, nearest["loss"] / runs["loss"].min() - 1


def repeats(folder: Path) -> Iterator[tuple[object, ...]]:
    """Each corpus size in turn has its repeated runs hidden, and forecast from all the other rows."""
    table = read_file(folder, "datablations")
    fit = sl_tracker.fit(table[~table["variant"].isin(["opt", "opt2"])], draws=DRAWS)
    repeated, best = repeated_points(fit.points), fit.surface.first(1)
    published = Corpus.published(best, 1.0)
    forecasts = pd.DataFrame(index=repeated.index)
    forecasts["fresh"] = best(repeated["params"], repeated["tokens"])[0]
    forecasts["published"] = published.forecast(best, repeated)
    for _, hidden in repeated.groupby("unique_tokens"):
        corpus = published.fitted(best, repeated.drop(hidden.index), seed=0)
        forecasts.loc[hidden.index, "fitted"] = corpus.forecast(best, hidden)
    errors = (forecasts.div(repeated["loss"], axis=0) - 1).abs()
    bands = pd.cut(repeated["epochs"], [1, 4, 16, 64, np.inf], labels=["1–4", "4–16", "16–64", "over 64"])
    for band, rows in [*errors.groupby(bands, observed=True), ("all", errors)]:
        yield band, len(rows), *rows.median()


def corpora(folder: Path) -> Iterator[tuple[object, ...]]:
    table = sl_tracker.compare(
        read_file(folder, "gadre"), baseline="rpj", flops=[1e18, 1e19, 1e20, 1e21]
    ).table
    for row in table.itertuples():
        multiplier = f"{row.multiplier:.2f} ({row.multiplier_low:.2f} to {row.multiplier_high:.2f})"
        yield row.study, f"{row.flops:.0e}", multiplier, row.verdict


def pairs(rows: pd.DataFrame, random: np.random.Generator) -> dict[str, tuple[pd.DataFrame, pd.DataFrame]]:
    """Studies made from one real study, so that its misfit is real and the truth is known."""

    def reseeded(efficiency: float = 1.0) -> pd.DataFrame:
        noise = np.exp(SEED_NOISE * random.normal(size=len(rows)))
        scaled = {name: rows[name] / efficiency for name in ("tokens", "flops")}
        return rows.assign(loss=rows["loss"] * noise, **scaled)

    runs = random.permutation(rows["run"].unique())
    half = rows["run"].isin(runs[::2])
    lower = reseeded()
    return {
        "two halves of its runs": (rows[half], rows[~half]),
        "two seeds (0.3% noise added)": (reseeded(), reseeded()),
        "two seeds, one lacking a fifth of the runs": (
            reseeded(),
            reseeded()[rows["run"].isin(runs[len(runs) // 5 :])],
        ),
        "loss 1% lower": (reseeded(), lower.assign(loss=0.99 * lower["loss"])),
        "half the tokens for the same loss": (reseeded(), reseeded(2.0)),
    }


def verdicts(folder: Path) -> Iterator[tuple[object, ...]]:
    random, told = np.random.default_rng(0), defaultdict(Counter)
    studies = [rows[GIVEN] for _, _, rows in all_studies(folder)]
    for rows in progress(studies * SPLITS, "comparing"):
        for case, (first, second) in pairs(rows, random).items():
            both = pd.concat([first.assign(study="a"), second.assign(study="b")])
            told[case][sl_tracker.compare(both, draws=DRAWS).verdicts["b"]] += 1
    for case, answers in told.items():
        better, unsure = answers["better"], answers["cannot tell"]
        yield case, answers.total(), better, unsure, answers.total() - better - unsure


def main(folder: Path) -> None:
    for measure, title, header in (
        (
            tuning,
            "Learning rate and batch tokens for steplaw_sweep's hidden 1.07B size:",
            ["tokens", "suggested", "nearest run", "its loss above the best"],
        ),
        (
            repeats,
            "Median error on datablations' repeated runs:",
            ["epochs", "runs", "repeats taken as fresh", "published constants", "fitted, that corpus hidden"],
        ),
        (corpora, "gadre's corpora against RedPajama:", ["study", "FLOPs", "multiplier", "verdict"]),
        (
            verdicts,
            "Verdicts on pairs made from each real study; in the first three, the truth is no difference:",
            ["pair", "pairs", "better", "cannot tell", "worse or mixed"],
        ),
    ):
        rows = ([f"{x:.2%}" if isinstance(x, float) else x for x in row] for row in measure(folder))
        print_table(header, rows, title)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
