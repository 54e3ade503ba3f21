"""Finds the scores among a fit's points, and checks that each is on one scale."""

import re

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.points.schema import table_columns
from sl_tracker.points.table import usable
from sl_tracker.sources.cells import read_measures

PASS_AT_K = re.compile(r"(.*?)[\W_]*pass[ _-]?(?:@|at)[ _-]?([1-9]\d{0,8})", re.IGNORECASE)
_SCORE_WORDS = {"acc", "accuracy", "score", "f1", "em", "match", "err", "error", "auc", "recall", "precision"}
_LOSS_WORDS = {"loss", "bpb", "nll", "ppl", "perplexity"}
_OTHER_WORDS = _LOSS_WORDS | {"lr", "rate", "dropout", "decay", "warmup", "momentum", "beta", "eps"}
_OTHER_WORDS |= {"ratio", "fraction", "time", "runtime", "seconds", "epoch", "epochs", "grad", "original"}
# Fractions and percentages in one column are about a hundred times apart, so a jump this large shows a mix.
SCALE_JUMP = 20

# "recall@5" and "acc@5" do not match, since they count a hit among five guesses and not five steps.
_STEPS = re.compile(r"(?:(?:exact_?match|(?<![a-z])em|correct)@(\d{1,3})|(?<!\d)(\d{1,3})[ _-]?steps?)$")


def score_names(fit: FittedLaw) -> list[str]:
    """Find the columns that look like scores, by their name or by varying between 0 and 1."""
    rows, found = usable(fit.points), []
    taken = [fit.settings.metric, *fit.settings.input_names, *fit.settings.losses]
    taken += [column.name for column in table_columns(rows.columns)]
    for name in rows.select_dtypes("number").columns.difference(taken, sort=False):
        words, values = _words(name), rows[name].dropna()
        is_fraction = values.between(0, 1).all() and values.nunique() > 2 and not words & _OTHER_WORDS
        if len(values) and (words & _SCORE_WORDS or is_fraction) and not PASS_AT_K.fullmatch(name):
            found.append(name)
    return found


def read_score(fit: FittedLaw, name: str) -> pd.DataFrame:
    """Give `run`, `params`, `tokens`, `loss` and `score` for the usable points that have this score."""
    if not len(fit.points):
        raise InputError(f"this law has no points, so it cannot forecast {name!r}; fit one to your own runs")
    rows = usable(fit.points)
    if name not in rows:
        known = score_names(fit) + [other for other in rows.columns if PASS_AT_K.fullmatch(other)]
        others = f"their scores are {', '.join(map(repr, known))}" if known else "they have no scores at all"
        raise InputError(f"the points have no column or metric {name!r}; {others}")
    if _words(name) & _LOSS_WORDS and not _words(name) & _SCORE_WORDS:
        raise InputError(f"{name} is a loss, with no chance level or ceiling; fit it with --metric")
    numbers = read_measures(rows[name])
    points = rows[["run", "params", "tokens", "loss"]].assign(score=numbers.values)
    for position, problem in numbers.problems.items():
        raise InputError(f"{name} of run {points['run'].iloc[position]!r}: {problem}")
    return points.dropna().sort_values(["loss", "params", "tokens", "score"], ignore_index=True)


def full_scale(points: pd.DataFrame, name: str, stated: float = 0) -> float:
    """Give 1 for fractions and 100 for percentages.

    `stated` is the larger of chance and ceiling, if given.
    """
    score, loss = points["score"].to_numpy(), points["loss"].to_numpy()
    check_score_range(points, name, 0, 100, "a score is a fraction from 0 to 1 or a percentage from 0 to 100")
    small, large = (score > 0) & (score <= 1), score > 1
    if not large.any():
        if stated > 1 and score.max(initial=0) > 0.1:
            raise InputError(f"{name} holds fractions, so its chance and ceiling are too; not {stated:g}")
        return 100.0 if stated > 1 else 1.0
    # Percentages may start below 1, but then those are the runs at one end, and they lead up to the rest.
    is_mixed = small.any() and loss[small].min() < np.median(loss[large]) < loss[small].max()
    if small.any() and stated <= 1:
        is_mixed |= large.sum() < 3 or score[large].min() > SCALE_JUMP * score[small].max()
    if is_mixed:
        one, other = (_example(points, rows) for rows in (large, score == score[small].max()))
        raise InputError(
            f"{name} is out of range or mixes percentages with fractions: {one} but {other}. Put all rows on "
            "one scale; if all are percentages, give a ceiling of 100; if it is a loss, fit it with --metric"
        )
    return 100.0


def check_score_range(points: pd.DataFrame, name: str, low: float, high: float, rule: str) -> None:
    outside = ~points["score"].between(low, high).to_numpy()
    if outside.any():
        raise InputError(f"{name} is out of range: {_example(points, outside)}, but {rule}")


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+1?", name.lower()))


def _example(points: pd.DataFrame, rows: np.ndarray) -> str:
    first = points[rows].iloc[0]
    return f"run {first['run']!r} has {first['score']:g}"


def steps_in_name(name: str) -> int:
    """Give 5 for "exact_match@5" or "addition_5_steps", and 1 for a name that states no steps.

    A score that needs k correct steps in a row grows as p^k, so it seems to jump while p rises smoothly.
    """
    match = _STEPS.search(name.lower())
    return max(int(match[1] or match[2]), 1) if match else 1
