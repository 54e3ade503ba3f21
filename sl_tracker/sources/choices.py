"""Applies the user's `--column` and `--ignore` to a table, before its other headers are matched."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.points.schema import FIRST_COLUMNS, SCHEMA, column_of_fact, table_columns
from sl_tracker.sources.cells import Sheet, cell_texts, decimal_mark, last_of_lists, read_counts
from sl_tracker.sources.formulas import as_times, evaluate, missing_key, quoted_text
from sl_tracker.sources.headers import header_called, is_points_table, list_headers, match_header


def apply_choices(
    sheet: Sheet, chosen: Mapping[str, str], ignored: Collection[str]
) -> tuple[Sheet, dict[str, str], list[str]]:
    """Add a column for each formula or constant, and remove the ignored ones.

    Returns:
        The new sheet, the header for each of our names that was chosen, and our names that must get none.
    """
    picked, computed = {}, {}
    for name, formula in chosen.items():
        if not table_columns([ours := _table_name(name)]):
            known = ", ".join(column.name for column in SCHEMA if column.headers)
            raise InputError(f"{ours!r} is not a column that can be chosen; those are {known}")
        # A formula gives a plain count, whatever unit its text seems to end in.
        picked[ours] = header_called(sheet, formula) or f"{formula} (count)"
        if picked[ours] not in sheet.cells:
            computed[picked[ours]] = _computed(sheet, ours, formula)
    dropped, unfilled = [], []
    for name in ignored:
        header = header_called(sheet, name)
        if header and not (is_points_table(sheet) and header in FIRST_COLUMNS):
            dropped.append(header)
        elif table_columns([ours := _table_name(name)]):
            unfilled.append(ours)
            if not is_points_table(sheet):
                dropped += [each for each in sheet.headers if (m := match_header(each)) and m.column == ours]
        elif not is_points_table(sheet):
            raise InputError(f"{sheet.origin} has no column {name!r} to ignore. {list_headers(sheet)}")
    cells = sheet.cells.drop(columns=list(set(dropped) - set(picked.values())))
    return Sheet(cells.assign(**computed), sheet.file), picked, unfilled


def _table_name(name: str) -> str:
    """Runs call the `dataset` column `data`, and either name serves for a table."""
    column = column_of_fact(name)
    return column.name if column else name


def _computed(sheet: Sheet, ours: str, formula: str) -> Any:
    def look_up(key: str) -> np.ndarray | None:
        if (header := header_called(sheet, key)) is None:
            call = re.fullmatch(r"last\((.*)\)", key)
            lists = header_called(sheet, call[1]) if call else None
            return last_of_lists(sheet.cells[lists]) if lists else None
        column = sheet.cells[header]
        numbers = read_counts(column, decimal_mark(column))
        # Notes and crashed runs may hold any text, and are left out for lacking a number.
        if 2 * len(numbers.problems) > len(column):
            if np.isfinite(times := as_times(cell_texts(column))).any():
                return times
            position, problem = next(iter(numbers.problems.items()))
            raise sheet.error(position, header, problem)
        return numbers.values

    if absent := missing_key(formula, look_up):
        raise InputError(f"{sheet.origin} has no column {absent!r} to use as {ours}. {list_headers(sheet)}")
    return quoted_text(formula) or evaluate(formula, look_up)
