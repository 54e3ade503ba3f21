"""The points table: a row for each measured loss, with the reason for any that does not feed the law."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import IO

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.points.origins import header_of
from sl_tracker.points.schema import CONDITIONS

# A table as one array for each column. Rules that run once for each study are much faster on these.
Arrays = Mapping[str, np.ndarray]

# A spreadsheet runs a cell that starts with one of these; a leading apostrophe makes it text.
_FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r\n])")


def usable(points: pd.DataFrame) -> pd.DataFrame:
    """Select the rows that feed the law."""
    used = points["left_out"].to_numpy() == ""
    return points.copy(deep=False) if used.all() else points[used]


def without_estimates(points: pd.DataFrame) -> pd.DataFrame:
    """Select the rows whose loss was measured, and not estimated from a curve that was never annealed."""
    return points[~points["estimated"].eq(True)] if "estimated" in points else points


def by_study(points: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {str(name): rows for name, rows in points.groupby("study", sort=True)}


def one_study(points: pd.DataFrame, study: str | None) -> pd.DataFrame:
    """Select the rows of the named study, or of the only one. Studies are never pooled."""
    names = sorted(points["study"].unique())
    if study is None and len(names) <= 1:
        return points
    listed = ", ".join(map(repr, names))
    if study is None:
        raise InputError(
            f"the points come from {len(names)} studies, whose losses do not compare: {listed}. "
            f"Choose one with --study (study= in Python){_how_to_pool(points, names)}"
        )
    if study not in names:
        raise InputError(f"there is no study {study!r}; the points have {listed}")
    return points[points["study"] == study]


def _how_to_pool(points: pd.DataFrame, studies: Sequence[str]) -> str:
    """Name the columns that split the studies. Their names or their values stand in the studies' names."""
    rows, conditions = usable(points), [column.name for column in CONDITIONS]
    columns = [
        header_of(points, name)
        for name in map(str, points)
        if any(f" {name}=" in f" {study}" for study in studies)
        or (
            name in conditions
            and rows[name].nunique() > 1
            and all(str(x).casefold() in y.casefold() for x, y in zip(rows[name], rows["study"], strict=True))
        )
    ]
    if not columns:
        return ""
    flags = " ".join(f"--ignore {shlex.quote(name)}" for name in columns)
    return (
        f". They were told apart by {' and '.join(map(repr, columns))}; if their losses do compare, pool "
        f"them with {flags}, which a table takes when it is read or imported"
    )


def one_spelling(texts: Iterable[str]) -> list[str]:
    """Write alike the labels that differ only in their capitals, such as "FineWeb" and "fineweb"."""
    texts = list(texts)
    spellings = {text.casefold(): text for text in sorted(set(texts), reverse=True)}
    return [spellings[text.casefold()] for text in texts]


def left_out_rows(points: pd.DataFrame) -> pd.DataFrame:
    return points[points["left_out"] != ""]


def measured_rows(points: pd.DataFrame, reasons: Collection[str]) -> pd.DataFrame:
    """Select the rows with one of these reasons that have a size and a loss. The planner learns from some."""
    # A row that was already left out has not been checked for the chosen count, or against the ceiling.
    return points[points["left_out"].isin(reasons) & (points["params"] > 0) & (points["loss"] > 0)]


def split_studies(
    studies: Sequence[str],
    conditions: Mapping[str, Sequence[str]],
    feeds: Sequence[bool],
    name: Callable[[str, dict[str, str]], str],
) -> list[str]:
    """Split each study whose usable rows differ in data, tokenizer or validation set.

    Args:
        studies: The study that each row was given.
        conditions: Each row's value of each condition.
        feeds: Whether each row feeds the law. A row that is left out never splits a study.
        name: Names a row's study, from the given one and the row's values of the conditions that differ.
    """
    conditions = {condition: one_spelling(values) for condition, values in conditions.items()}
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    for condition, values in conditions.items():
        for study, value, is_usable in zip(studies, values, feeds, strict=True):
            if is_usable:
                seen[study, condition].add(value)
    return [
        name(study, {key: values[row] for key, values in conditions.items() if len(seen[study, key]) > 1})
        for row, study in enumerate(studies)
    ]


def in_metric(points: pd.DataFrame, metric: str, ceiling: float | None) -> pd.DataFrame:
    """Give a fit's points as users should see them: a fitted metric stands under its own name, as measured.

    Inside a fit, `loss` holds the metric, or its distance from the ceiling.
    """
    values = points["loss"] if ceiling is None else (ceiling - points["loss"]).round(14)
    if metric == "loss":
        return points.assign(loss=values)
    measured = points.get(metric, values)
    shown = points.drop(columns=metric, errors="ignore").assign(loss=measured)
    return shown.rename(columns={"loss": metric, "original_loss": "loss"})


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str] | IO[str]) -> None:
    """Write a CSV file that a spreadsheet can open safely: no text in it becomes a formula."""
    safe = frame.rename(columns=_as_text)
    for name in safe.select_dtypes(exclude=["number", "bool"]):
        safe[name] = safe[name].map(_as_text)
    safe.to_csv(path, index=False, lineterminator="\r\n")


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescape_formula(text: str) -> str:
    """Give back the text that `write_csv` was given."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text
