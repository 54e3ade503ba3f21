"""Beyond the loss: the recommended run's scores, and sampling against size. Empty where there is no data."""

from dataclasses import dataclass

import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.fitting.result import Fit
from sl_tracker.laws.forms import Array
from sl_tracker.scores.columns import score_names
from sl_tracker.scores.coverage import pass_columns
from sl_tracker.scores.curve import ScoreCurve, fit_score
from sl_tracker.scores.sampling import Duel, Sampling, fit_sampling

_MOST_SCORES = 20
_MOST_TASKS = 3
_COLUMNS = ["name", "score", "score_low", "score_high", "best_measured", "steps", "step_rate", "problem"]


@dataclass(frozen=True, eq=False)
class Scores:
    # One row a score. Where `problem` holds a sentence, the numbers are NaN.
    forecasts: pd.DataFrame
    # Of the scores that can be forecast.
    curves: list[ScoreCurve]
    # Each task's pass@k, with one sample of the largest model set against many of a smaller one.
    sampling: list[tuple[Sampling, Duel]]
    # What is not shown, and why.
    remarks: list[str]


def forecast_scores(fit: Fit, loss: Array) -> Scores:
    """`loss` is the recommended run's, in each draw. A bad column costs only its own forecast."""
    names, tasks = score_names(fit), list(pass_columns(fit))
    rows: list[dict[str, object]] = []
    curves, sampling, remarks = [], [], []
    for name in names[:_MOST_SCORES]:
        try:
            curve = fit_score(fit, name)
        except InputError as error:
            rows.append({"name": name, "problem": str(error)})
            continue
        best = curve.points["score"].max() if curve.best > curve.worst else curve.points["score"].min()
        row = {"name": name, "best_measured": best, "steps": curve.steps, "problem": curve.refusal}
        rows.append(row | {key: values.item() for key, values in curve.through(loss).items()})
        curves += [] if curve.refusal else [curve]
    for task in tasks[:_MOST_TASKS]:
        try:
            fitted = fit_sampling(fit, task)
            sampling.append((fitted, fitted.duel))
        except InputError as error:
            remarks.append(f"No forecast of pass@k: {error}.")
    if rest := names[_MOST_SCORES:] + tasks[_MOST_TASKS:]:
        remarks.append(
            f"{len(rest):,} more, from {rest[0]} on, are not shown; ask sl-tracker predict for them."
        )
    return Scores(pd.DataFrame(rows, columns=_COLUMNS), curves, sampling, remarks)
