"""Our columns of a sheet as arrays, with every number on a row that feeds the law checked."""

import re
from collections.abc import Mapping

import numpy as np

from sl_tracker.limits import MAX_SIZE
from sl_tracker.points import cells
from sl_tracker.points.headers import SIZES, unit_of
from sl_tracker.points.left_out import leave_out, missing_reasons, own_reasons
from sl_tracker.points.sheet import Sheet, as_text

_COUNTS = (*SIZES, "batch_tokens")
_MEASURES = ("loss", "lr", "mfu")
_LABELS = ("seed", "batch_size")
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|average|avg|mean|median|min)\W*", re.IGNORECASE)


def read_values(
    sheet: Sheet, found: Mapping[str, str], *, prefer_active: bool, is_score: bool
) -> dict[str, np.ndarray]:
    numbers = _read_numbers(sheet, found)
    table = {name: column.values for name, column in numbers.items()}
    for name, header in found.items():
        if name == "annealed":
            marks = cells.flags(sheet, header)
            # A column with ticks and blanks only marks the annealed rows; otherwise it marks the others.
            table[name] = marks == 1 if sheet.file and set(marks[marks >= 0]) == {1} else marks != 0
        elif name not in numbers:
            table[name] = cells.typed(sheet, header) if name in _LABELS else cells.names(sheet, header)
    reasons = table["left_out"] = _given_reasons(table.get("left_out"), len(sheet.cells))
    for rows, reason in own_reasons(table):
        leave_out(reasons, rows, reason)
    _leave_out_notes(sheet, table)
    for name, column in numbers.items():
        for position, problem in column.problems.items():
            if not reasons[position]:
                raise sheet.error(position, found[name], problem)
        if name in SIZES or (name == "loss" and not is_score):
            _check_range(sheet, found[name], name, np.where(reasons == "", column.values, np.nan))
    _complete(table, prefer_active)
    for rows, reason in missing_reasons(table):
        leave_out(reasons, rows, reason)
    return table


def _read_numbers(sheet: Sheet, found: Mapping[str, str]) -> dict[str, cells.Numbers]:
    columns = {name: sheet.cells[found[name]] for name in (*_COUNTS, *_MEASURES) if name in found}
    mark = cells.decimal_mark(*columns.values())
    numbers = {}
    for name, column in columns.items():
        numbers[name] = cells.sizes(column, mark) if name in _COUNTS else cells.measures(column)
        if name in _COUNTS:
            numbers[name].values[numbers[name].bare] *= unit_of(found[name]) or 1
    return numbers


def _given_reasons(given: np.ndarray | None, length: int) -> np.ndarray:
    reasons = np.full(length, "", dtype=object) if given is None else given
    for text in set(reasons):
        if (flag := cells.flag(text)) is not None:
            reasons[reasons == text] = "marked as left out" if flag == 1 else ""
    return reasons


def _leave_out_notes(sheet: Sheet, table: dict[str, np.ndarray]) -> None:
    """Units, footnotes and totals stand among the results in a spreadsheet."""
    core = [table[name] for name in ("params", "tokens", "flops", "loss") if name in table]
    notes = np.asarray(np.isnan(core).all(axis=0))
    totals = np.zeros_like(notes)
    if sheet.file:
        for position, row in enumerate(sheet.cells.iloc[:, :3].to_numpy(object).tolist()):
            totals[position] = bool(_SUMMARY.fullmatch(next(filter(None, map(as_text, row)), "")))
        # A whole study may be called "mean"; a summary is a row or a few.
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


def _complete(table: dict[str, np.ndarray], prefer_active: bool) -> None:
    """Settle what `params` counts, and work out tokens or FLOPs from the other."""
    if prefer_active and "active_params" in table:
        if not np.array_equal(table["params"], table["active_params"], equal_nan=True):
            table.setdefault("total_params", table["params"])
        table["params"] = _filled(table["active_params"], table["params"])
    blank = np.full(len(table["params"]), np.nan)
    with np.errstate(all="ignore"):
        per_token = 6 * _filled(table.get("active_params", blank), table["params"])
        table["tokens"] = _filled(table.get("tokens", blank), table.get("flops", blank) / per_token)
        table["flops"] = _filled(table.get("flops", blank), per_token * table["tokens"])


def _filled(values: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), otherwise, values)
