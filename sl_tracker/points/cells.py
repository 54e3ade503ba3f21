"""Columns of cells as numbers, text or yes-and-no."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.points.export import unescape
from sl_tracker.points.sheet import Sheet, as_text
from sl_tracker.points.sizes import parse_number

_BLANKS = {"", "-", "–", "—", "?", "na", "n/a", "nan", "none", "null", "#n/a", "tbd"}
_FLAGS = dict.fromkeys(["true", "yes", "y", "x", "1", "✓", "wahr", "vrai"], 1.0)
_FLAGS |= dict.fromkeys(["false", "no", "n", "0", "falsch", "faux"], 0.0)

# Spellings that can be read in only one way, and so show how the numbers around them are meant.
_COMMA_GROUPS = re.compile(r"\d,\d{3}[,.]\d")
_POINT_GROUPS = re.compile(r"\d\.\d{3}[,.]\d")
_DECIMAL = r"(?m)^[-+]?(?:\d+{0}(?:\d\d?|\d{{4,}})(?![\d.,])|(?:0|\d{{4,}}){0}\d|\d+{0}\d+[eE][-+]?\d)"
_DECIMAL_COMMA, _DECIMAL_POINT = re.compile(_DECIMAL.format(",")), re.compile(_DECIMAL.format(r"\."))


@dataclass(frozen=True)
class Numbers:
    """`values` is NaN for blanks and for `problems`, which are by position; `bare` cells had no suffix."""

    values: np.ndarray
    bare: np.ndarray
    problems: dict[int, str]


def texts(column: pd.Series) -> np.ndarray:
    return np.array([as_text(cell) for cell in column.tolist()], dtype=object)


def names(sheet: Sheet, header: str) -> np.ndarray:
    """Text as it was before write_csv made it safe for spreadsheets."""
    found = texts(sheet.cells[header])
    return np.array([unescape(text) for text in found], dtype=object) if sheet.file else found


def is_blank(text: str) -> bool:
    return text.lower() in _BLANKS


def flag(text: str) -> float | None:
    """1 for yes, 0 for no, NaN for a blank and None for anything else."""
    return math.nan if is_blank(text) else _FLAGS.get(text.lower())


def flags(sheet: Sheet, header: str) -> np.ndarray:
    written = texts(sheet.cells[header])
    found = [flag(text) for text in written]
    if None in found:
        position = found.index(None)
        raise sheet.error(position, header, f"{written[position]!r} is neither true nor false; write one")
    return np.array(found, dtype=float)


def decimal_mark(*columns: pd.Series) -> str:
    """The decimal mark that settles "1,300" in these columns, or "" if they do not show one.

    A decimal point alone settles nothing: a stray "1,300" among "2.5" is as likely a slip for 1.3.
    """
    text = "\n".join(_written(column) for column in columns)
    comma = _DECIMAL_COMMA.search(text) or _POINT_GROUPS.search(text)
    if _COMMA_GROUPS.search(text):
        return "" if comma else "."
    return "," if comma and not _DECIMAL_POINT.search(text) else ""


def sizes(column: pd.Series, table_mark: str) -> Numbers:
    """A column of counts, which takes the table's decimal mark if it shows none of its own."""
    if table_mark == "," and _DECIMAL_POINT.search(_written(column)):
        table_mark = ""
    return _numbers(column, decimal_mark(column) or table_mark)


def measures(column: pd.Series) -> Numbers:
    """A column of losses, rates or scores. They are small, so "2,345" is a fraction and "2.345" too."""
    text = _written(column)
    if _COMMA_GROUPS.search(text) or _POINT_GROUPS.search(text):
        return _numbers(column, decimal_mark(column))
    has_hundreds = re.search(r"(?m)^\d{3}$", text) and not _DECIMAL_COMMA.search(text)
    return _numbers(column, "," if "," in text and "." not in text and not has_hundreds else "")


def typed(sheet: Sheet, header: str) -> np.ndarray:
    """A column that means nothing to us, as numbers or booleans if all of its cells are such."""
    column = sheet.cells[header]
    if column.dtype.kind in "fiubM":
        return column.to_numpy()
    found = names(sheet, header)
    if all(text.lower() in ("true", "false") for text in found):
        return np.array([text.lower() == "true" for text in found], dtype=bool)
    first = next((text for text in found if not is_blank(text)), "0")
    if re.fullmatch(r"[-+]?([\d.,\s]+(e[-+]?\d+)?%?|inf)", first.lower()):
        numbers = measures(column)
        if not numbers.problems and numbers.bare.all():
            is_whole = all(text.isdigit() and len(text) < 16 for text in found)
            return numbers.values.astype(np.int64) if is_whole else numbers.values
    return found


def _written(column: pd.Series) -> str:
    if column.dtype.kind in "fiub":
        return ""
    return "\n".join(cell.strip() for cell in column.tolist() if isinstance(cell, str))


def _numbers(column: pd.Series, mark: str) -> Numbers:
    bare = np.ones(len(column), dtype=bool)
    if column.dtype.kind in "fiu":
        return Numbers(column.to_numpy(float, copy=True, na_value=math.nan), bare, {})
    if mark != "," and column.dtype.kind == "O":
        # Most columns hold plain numbers, which NumPy reads ten times faster than the loop below.
        with suppress(ValueError, TypeError, OverflowError):
            return Numbers(column.to_numpy(object).astype(float), bare, {})
    values, problems = np.full(len(column), math.nan), {}
    for position, cell in enumerate(column.tolist()):
        text = as_text(cell)
        # A number that the file stored as a number has no decimal comma, whatever its neighbours have.
        own_mark = mark if isinstance(cell, str) else ""
        try:
            values[position] = _number(text, own_mark)
        except InputError as error:
            problems[position] = str(error)
        bare[position] = not text[-1:].isalpha() or not math.isfinite(values[position])
    return Numbers(values, bare, problems)


def _number(text: str, mark: str) -> float:
    if mark != "," or "." not in text:
        try:
            return float(text)
        except ValueError:
            pass
    # A spreadsheet's own errors, such as #DIV/0!, stand where a value is missing.
    if is_blank(text) or re.fullmatch(r"#[A-Z/0]+[!?]", text):
        return math.nan
    if text.lower() in ("diverged", "∞"):
        return math.inf
    return parse_number(text[:-1], mark) / 100 if text.endswith("%") else parse_number(text, mark)
