"""The planner on real studies: tuned settings and repeated data.

python -m benchmarks.planning DATA_FOLDER
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import sl_tracker
from benchmarks.studies import read_file
from benchmarks.timing import print_table
from sl_tracker.fitting.repeated_data import Corpus, repeated_points

DRAWS = 500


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
    ):
        rows = ([f"{x:.2%}" if isinstance(x, float) else x for x in row] for row in measure(folder))
        print_table(header, rows, title)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
