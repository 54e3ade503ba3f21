"""Turns a file or a DataFrame into the points table. The rows of every other source pass through here too."""

import os
import re
import shlex
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sl_tracker.credentials import redact
from sl_tracker.errors import InputError, TooFewPoints
from sl_tracker.limits import MAX_SIZE
from sl_tracker.points.exclusions import exclude_missing, exclude_unfinished, leave_out
from sl_tracker.points.factors import split_by_factors
from sl_tracker.points.origins import DERIVED, header_of, keep_headers, origins_of, with_origins
from sl_tracker.points.schema import CONDITIONS, FIRST_COLUMNS, SIZES, Kind, table_columns
from sl_tracker.points.sizes import format_size
from sl_tracker.points.table import Arrays, one_spelling, split_studies
from sl_tracker.sources import cells
from sl_tracker.sources.cells import Sheet
from sl_tracker.sources.checkpoints import checkpoint_reasons
from sl_tracker.sources.choices import apply_choices
from sl_tracker.sources.file_formats import check_shape, read_sheet
from sl_tracker.sources.formulas import split_choices
from sl_tracker.sources.headers import data_unit_of, find_columns, is_points_table, unit_of
from sl_tracker.sources.units import UNITS, find_suspect_unit

TableSource = pd.DataFrame | str | os.PathLike[str]
# Maps our names to headers, formulas or constants. A column that maps to None or "" is ignored.
Columns = Mapping[str, str | None]
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|average|avg|mean|median|min)\W*", re.IGNORECASE)

_USUAL_UNIT = {"params": "M", "tokens": "B", "flops": "1e18"}
_UNIT_WORDS = {"k": "thousands", "M": "millions", "B": "billions", "T": "trillions"}


def read_table(source: TableSource, columns: Columns | None, higher_is_better: bool) -> pd.DataFrame:
    """Make the points table, without the exclusions that depend on the law."""
    points = without_secrets(read_as_given(source, columns, higher_is_better))
    # Studies that the user has mapped, or that were told apart when the table was first read, stand.
    is_settled = isinstance(source, pd.DataFrame) and is_points_table(Sheet(source))
    return points if is_settled or (columns or {}).get("study") else split_by_factors(points)


def read_as_given(source: TableSource, columns: Columns | None, higher_is_better: bool) -> pd.DataFrame:
    """Make the points table with the source's own texts and studies, by which an import knows its rows."""
    chosen, ignored = split_choices(columns)
    given = sheet_of(source, list(chosen.values()))
    is_new = not is_points_table(given)
    sheet, picked, ignored = apply_choices(given, chosen, ignored)
    found = find_columns(sheet, picked, ignored)
    if sheet.cells.empty and sheet.file:
        raise TooFewPoints(f"{sheet.file} has no rows below its header")
    table = _read_columns(sheet, found, higher_is_better)
    uses_active = is_new and "params" not in chosen and "active_params" in table
    _complete_sizes(table, uses_active)
    exclude_missing(table)
    if is_new:
        _check_units(sheet, found, table)
    table["study"] = _study_names(table)
    table["run"] = _run_names(sheet, table)
    ours = {name: table[name] for name in (*FIRST_COLUMNS, *(column.name for column in table_columns(table)))}
    others = _other_columns(sheet, given.headers, found, picked, ours)
    if unit := data_unit_of(found.get("tokens", "")):
        others.setdefault("unit", unit)
    points = pd.DataFrame(ours | others)
    if is_new and "annealed" not in found:
        reasons = checkpoint_reasons(points, has_trunks="run" in found)
        points["left_out"] = points["left_out"].mask(points["left_out"] == "", pd.Series(reasons, dtype=str))
    keep_headers(points, {name: header_of(given.cells, header) for name, header in found.items()})
    origins = DERIVED | found | ({"params": found["active_params"]} if uses_active else {})
    origins |= {
        name: origin for name, origin in origins_of(given.cells).items() if name in found and not is_new
    }
    origins |= {
        name: chosen.get(name, header) if header not in given.cells else header
        for name, header in picked.items()
    }
    return with_origins(
        points, {name: x for name, x in origins.items() if name in ours and points[name].notna().any()}
    )


def without_secrets(points: pd.DataFrame) -> pd.DataFrame:
    """A data set may be named by an address with a password in it, and these texts end up in the report."""
    cleaned = {}
    for name in points.select_dtypes(["object", "string", "category"]):
        texts = points[name].tolist()
        if public := {text: redact(text) for text in set(map(str, texts)) if "://" in text}:
            cleaned[str(name)] = [public.get(str(text), text) for text in texts]
    return points.assign(**cleaned)


def sheet_of(source: TableSource, chosen: Collection[str]) -> Sheet:
    if isinstance(source, str | os.PathLike):
        return read_sheet(Path(source), chosen)
    if not isinstance(source, pd.DataFrame):
        raise InputError(f"points must be a DataFrame or the path of a table, not a {type(source).__name__}")
    check_shape("the table", *source.shape)
    if named := [name for name in source.index.names if name is not None and name not in source]:
        source = source.reset_index(named)
    return Sheet.of(source)


def _read_columns(sheet: Sheet, found: Mapping[str, str], higher_is_better: bool) -> dict[str, np.ndarray]:
    """Read the schema's columns, and check every number on a row that feeds the law."""
    kinds = {column.name: column.kind for column in table_columns(found)}
    numeric = [name for kind in (Kind.COUNT, Kind.MEASURE) for name in kinds if kinds[name] is kind]
    mark = cells.decimal_mark(*(sheet.cells[found[name]] for name in numeric))
    numbers = {name: _read_numbers(sheet, found[name], kinds[name], mark) for name in numeric}
    table = {
        name: numbers[name].values if name in numbers else _READERS[kind](sheet, found[name])
        for name, kind in kinds.items()
    }
    reasons = table["left_out"] = _given_reasons(table.get("left_out"), len(sheet.cells))
    exclude_unfinished(table)
    _exclude_notes(sheet, table)
    for name, column in numbers.items():
        for position, problem in column.problems.items():
            if not reasons[position]:
                raise sheet.error(position, found[name], problem)
        if name in SIZES or (name == "loss" and not higher_is_better):
            _check_range(sheet, found[name], name, np.where(reasons == "", column.values, np.nan))
    return table


def _read_numbers(sheet: Sheet, header: str, kind: Kind, mark: str) -> cells.ParsedNumbers:
    if kind is Kind.MEASURE:
        return cells.read_measures(sheet.cells[header])
    counts = cells.read_counts(sheet.cells[header], mark)
    counts.values[counts.bare] *= unit_of(header) or 1
    return counts


def _read_ticks(sheet: Sheet, header: str) -> np.ndarray:
    """A blank means no in a file's column that holds only ticks and blanks. Anywhere else it means yes."""
    marks = cells.read_flags(sheet, header)
    return np.asarray(marks == 1 if sheet.file and set(marks[marks >= 0]) == {1} else marks != 0)


_READERS = {Kind.FLAG: _read_ticks, Kind.LABEL: cells.read_inferred, Kind.TEXT: cells.read_texts}


def _given_reasons(given: np.ndarray | None, length: int) -> np.ndarray:
    reasons = np.full(length, "", dtype=object) if given is None else given
    for text in set(reasons):
        if (flag := cells.parse_flag(text)) is not None:
            reasons[reasons == text] = "marked as left out" if flag == 1 else ""
    return reasons


def _exclude_notes(sheet: Sheet, table: dict[str, np.ndarray]) -> None:
    """Leave out the units, footnotes and totals that stand among the results in a spreadsheet."""
    core = [table[name] for name in ("params", "tokens", "flops", "loss") if name in table]
    notes = np.asarray(np.isnan(core).all(axis=0))
    totals = np.zeros_like(notes)
    if sheet.file:
        for position, row in enumerate(sheet.cells.iloc[:, :3].to_numpy(object).tolist()):
            totals[position] = bool(_SUMMARY.fullmatch(next(filter(None, map(cells.cell_text, row)), "")))
        # A whole study may be called "mean", whereas summaries are only a few rows.
        totals &= 4 * totals.sum() <= len(totals)
    if "study" in table:
        unnamed = (notes | totals) & (table["left_out"] == "")
        table["study"][unnamed & ~np.isin(table["study"], list(set(table["study"][~unnamed])))] = ""
    leave_out(table["left_out"], totals, "a summary of other rows")
    leave_out(table["left_out"], notes, "no number for params, tokens or loss")


def _check_range(sheet: Sheet, header: str, name: str, values: np.ndarray) -> None:
    if name == "loss":
        wrong = (values <= 0) & np.isfinite(values)
        advice = "a loss must be above zero; if the run has no result, leave the cell empty"
    else:
        wrong = (values <= 0) | (values > MAX_SIZE)
        advice = f"{name} must be above zero and below {MAX_SIZE:g}; correct the cell or leave it empty"
    for position in np.flatnonzero(wrong)[:1]:
        raise sheet.error(position, header, f"{values[position]:g} cannot be right: {advice}")


def _complete_sizes(table: dict[str, np.ndarray], prefer_active: bool) -> None:
    """Decide what `params` counts, and work out any one of N, D and C from the other two."""
    blank = np.full(len(table["loss"]), np.nan)
    if "params" not in table:
        table["params"] = table.get("flops", blank) / (6 * table.get("tokens", blank))
    if prefer_active:
        if not np.array_equal(table["params"], table["active_params"], equal_nan=True):
            table.setdefault("total_params", table["params"])
        table["params"] = _filled(table["active_params"], table["params"])
    with np.errstate(all="ignore"):
        per_token = 6 * _filled(table.get("active_params", blank), table["params"])
        table["tokens"] = _filled(table.get("tokens", blank), table.get("flops", blank) / per_token)
        table["flops"] = _filled(table.get("flops", blank), per_token * table["tokens"])


def _filled(values: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), otherwise, values)


def _check_units(sheet: Sheet, found: Mapping[str, str], table: Arrays) -> None:
    # A bare "d" is checked like tokens, since it may really be the model's width.
    data = found.get("tokens", "").lower()
    stated = [name for name, header in found.items() if unit_of(header)]
    if not (suspect := find_suspect_unit(table, found, stated, is_text="token" in data or data == "d")):
        return
    name, header = suspect.column, found[suspect.column]
    value, place = f"{table[name][suspect.row]:.6g}", sheet.place(suspect.row, header)
    unit = UNITS[name][suspect.units[name]] if suspect.units else _USUAL_UNIT[name]
    problem = f"looks like a size in {_UNIT_WORDS.get(unit, f'units of {unit}')} or another unit"
    as_written = f"If it is right as it stands, head the column '{header} (count)'"
    if suspect.units:
        advice = f"If so, state it with {suspect.flags(found)}. {as_written}"
    elif name == "flops" and {"params", "tokens"} <= found.keys():
        problem = "cannot be the FLOPs of a whole run"
        advice = f"Correct it, or leave it out with --ignore {shlex.quote(header)}, and 6ND will be used"
    else:
        advice = f"Write it in full or like {value + unit if unit.isalpha() else '2.5e18'}. {as_written}"
    message = f"{place}: {value} {problem}, as {suspect.evidence}. {advice}"
    if sheet.file:
        raise InputError(message)
    # A DataFrame may have been rescaled on purpose, and the law holds in any units.
    warnings.warn(message, stacklevel=5)


def _study_names(table: Arrays) -> np.ndarray:
    """A `study` column is the user's own grouping. Without one, the conditions that vary name the studies."""
    feeds = table["left_out"] == ""
    names = table.get("study", np.full(len(feeds), "", dtype=object))
    # People often fill in a value that never changes on the first row only, so blanks alone split nothing.
    varying = {
        column.name: table[column.name].tolist()
        for column in CONDITIONS
        if column.name in table
        and sum(not cells.is_blank(value) for value in set(one_spelling(table[column.name][feeds]))) > 1
    }
    if varying and "study" not in table:
        names[:] = split_studies(
            names.tolist(),
            varying,
            feeds.tolist(),
            lambda _, values: ", ".join(filter(None, values.values())),
        )
    # A note, or a run that crashed before it logged its study, is listed with the rows around it.
    if (names == "").any() and feeds.any() and (names[feeds] != "").all():
        return pd.Series(names).mask(names == "").ffill().bfill().to_numpy(object)
    return names


def _run_names(sheet: Sheet, table: Arrays) -> np.ndarray:
    """Name each row's trunk.

    A row that names none gets a trunk of its own, called after its sizes so that sorting the table renames
    nothing.
    """
    names = table["run"].copy() if "run" in table else np.full(len(sheet.cells), "", dtype=object)
    for column in ("parent_run_id", "name", "run_id"):
        if column in table and (names == "").any():
            # A trunk has one size, so a name that several sizes share must be that of a sweep or a script.
            sizes = pd.Series(table["params"]).groupby(table[column]).transform("nunique").to_numpy()
            rows = (names == "") & (sizes <= 1)
            names[rows] = table[column][rows]
    rows = np.flatnonzero(names == "")
    seen: Counter[str] = Counter()
    has_no_tokens = np.isnan(table["tokens"]).all()
    for row in rows[np.lexsort([table[name][rows] for name in ("loss", "tokens", "params")])].tolist():
        params, tokens = float(table["params"][row]), float(table["tokens"][row])
        name = " on ".join(format_size(size) for size in (params, tokens) if size > 0)
        if not params > 0 or not (tokens > 0 or has_no_tokens):
            name = sheet.row(row)
        seen[name] += 1
        names[row] = name if seen[name] == 1 else f"{name} #{seen[name]}"
    return names


def _other_columns(
    sheet: Sheet,
    given: Collection[str],
    found: Mapping[str, str],
    chosen: Mapping[str, str],
    ours: Mapping[str, object],
) -> dict[str, Any]:
    """Keep the scores and whatever else the table holds.

    A column that has one of our names without being used for it is kept as original_NAME. Only the
    headers that were `given` are kept, and not the columns that formulas made.
    """
    used = {header for name, header in found.items() if name not in chosen or name == header}
    others: dict[str, Any] = {}
    for header in filter(set(given).__contains__, sheet.headers):
        if header not in used and not (header in ours and header in found.values()):
            values = cells.read_inferred(sheet, header) if sheet.file else sheet.cells[header].array
            others[f"original_{header}" if header in ours else header] = values
    return others
