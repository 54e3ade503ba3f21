"""The points table: one row for each measured loss, with the reason for any that does not feed the law."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from sl_tracker.errors import InputError, TooFewPoints
from sl_tracker.points.cells import typed
from sl_tracker.points.columns import FIRST_COLUMNS, find_columns, is_points_table
from sl_tracker.points.files import check_shape, read_sheet
from sl_tracker.points.headers import COLUMNS, counted_in
from sl_tracker.points.identity import run_names, study_names
from sl_tracker.points.left_out import compare_rows
from sl_tracker.points.sheet import Sheet
from sl_tracker.points.units import unit_doubt
from sl_tracker.points.values import read_values

Source = pd.DataFrame | str | os.PathLike[str]


def read_points(
    source: Source, *, columns: Mapping[str, str] | None = None, higher_is_better: bool = False
) -> pd.DataFrame:
    """Read and check a table. Reading the result again changes nothing.

    `columns` maps our names to the table's, such as {"loss": "bpb"}, where the headers do not settle it.
    `higher_is_better` says that `loss` holds a score.
    """
    chosen = dict(columns or {})
    sheet = _sheet_of(source, chosen)
    is_settled = is_points_table(sheet)
    found = find_columns(sheet, chosen)
    if sheet.cells.empty and sheet.file:
        raise TooFewPoints(f"{sheet.file} has no rows below its header")
    table = read_values(
        sheet, found, prefer_active=not is_settled and "params" not in chosen, is_score=higher_is_better
    )
    if not is_settled and (doubt := unit_doubt(sheet, found, table)):
        if sheet.file:
            raise InputError(doubt)
        # A DataFrame may have been rescaled on purpose, and the law holds in any units.
        warnings.warn(doubt, stacklevel=2)
    table["study"] = study_names(table)
    table["run"] = run_names(sheet, table)
    compare_rows(table, higher_is_better)
    ours = {name: table[name] for name in (*FIRST_COLUMNS, *COLUMNS) if name in table}
    others = _other_columns(sheet, found, chosen, ours)
    if unit := counted_in(found.get("tokens", "")):
        others.setdefault("unit", unit)
    return pd.DataFrame(ours | others)


def _sheet_of(source: Source, chosen: Mapping[str, str]) -> Sheet:
    if isinstance(source, str | os.PathLike):
        return read_sheet(Path(source), list(chosen.values()))
    if not isinstance(source, pd.DataFrame):
        raise InputError(f"points must be a DataFrame or the path of a table, not a {type(source).__name__}")
    check_shape("the table", *source.shape)
    if named := [name for name in source.index.names if name is not None and name not in source]:
        source = source.reset_index(named)
    return Sheet.of(source)


def _other_columns(
    sheet: Sheet, found: Mapping[str, str], chosen: Mapping[str, str], ours: Mapping[str, object]
) -> dict[str, Any]:
    """Scores and whatever else the table holds. One that bears a name of ours gives way, but is kept."""
    used = {header for name, header in found.items() if name not in chosen or name == header}
    others: dict[str, Any] = {}
    for header in sheet.headers:
        if header not in used and not (header in ours and header in found.values()):
            values = typed(sheet, header) if sheet.file else sheet.cells[header].array
            others[f"original_{header}" if header in ours else header] = values
    return others


def usable(points: pd.DataFrame) -> pd.DataFrame:
    """The rows that feed the law."""
    return points[points["left_out"] == ""]


def studies(points: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {str(name): rows for name, rows in points.groupby("study", sort=True)}


def one_study(points: pd.DataFrame, study: str | None) -> pd.DataFrame:
    """The rows of the named study, or of the only one. Studies are never pooled."""
    names = sorted(points["study"].unique())
    if study is None and len(names) <= 1:
        return points
    listed = ", ".join(map(repr, names))
    if study is None:
        raise InputError(
            f"the points come from {len(names)} studies, whose losses do not compare: {listed}. "
            "Choose one with --study (study= in Python)"
        )
    if study not in names:
        raise InputError(f"there is no study {study!r}; the points have {listed}")
    return points[points["study"] == study]
