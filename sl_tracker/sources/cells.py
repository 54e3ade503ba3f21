"""A table as it was given, and its columns of cells read as numbers, text or flags."""

import datetime
import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.points.sizes import parse_number
from sl_tracker.points.table import unescape_formula

_BLANKS = {"", "-", "–", "—", "?", "na", "n/a", "nan", "none", "null", "#n/a", "tbd", "--"}
_FLAGS = dict.fromkeys(["true", "yes", "y", "x", "1", "✓", "wahr", "vrai"], 1.0)
_FLAGS |= dict.fromkeys(["false", "no", "n", "0", "falsch", "faux"], 0.0)

# These spellings can be read in only one way, so they show how the numbers around them are meant.
_COMMA_GROUPS = re.compile(r"\d,\d{3}[,.]\d")
_POINT_GROUPS = re.compile(r"\d\.\d{3}[,.]\d")
_DECIMAL = r"(?m)^[-+]?(?:\d+{0}(?:\d\d?|\d{{4,}})(?![\d.,])|(?:0|\d{{4,}}){0}\d|\d+{0}\d+[eE][-+]?\d)"
_DECIMAL_COMMA, _DECIMAL_POINT = re.compile(_DECIMAL.format(",")), re.compile(_DECIMAL.format(r"\."))


@dataclass(frozen=True)
class Sheet:
    """A table that can say where each of its cells came from.

    The index of `cells` holds the row numbers that the user sees in an editor or a spreadsheet.
    """

    cells: pd.DataFrame
    file: str = ""

    @classmethod
    def of(cls, cells: pd.DataFrame, file: str = "") -> "Sheet":
        return cls(cells.set_axis(distinct_headers(list(cells)), axis=1), file)

    @property
    def origin(self) -> str:
        return self.file or "the table"

    @property
    def headers(self) -> list[str]:
        return self.cells.columns.tolist()

    def row(self, position: int) -> str:
        return f"row {self.cells.index[position]}"

    def place(self, position: int, header: str) -> str:
        return f"{self.origin}, {self.row(position)}, column {header!r}"

    def error(self, position: int, header: str, problem: str) -> InputError:
        return InputError(f"{self.place(position, header)}: {problem}")


def cell_text(cell: object) -> str:
    """Give a cell as text. A blank is "", and a whole number has no decimals, however it was stored."""
    if isinstance(cell, str):
        # macOS stores accents as separate characters, which would make two studies of one.
        return unicodedata.normalize("NFC", cell.strip())
    if cell is None or cell is pd.NA or (isinstance(cell, float | datetime.date) and cell != cell):
        return ""
    return str(cell).removesuffix(".0")


def distinct_headers(headers: Sequence[object]) -> list[str]:
    """Add its position to each blank or repeated header, so that every column can be named."""
    names: dict[str, None] = {}
    for number, header in enumerate(map(cell_text, headers), start=1):
        name = header or f"column {number}"
        while name in names:
            name = f"{name} #{number}"
        names[name] = None
    return list(names)


@dataclass(frozen=True)
class ParsedNumbers:
    """A column read as numbers.

    `values` is NaN for blank cells and for unreadable ones, whose messages are in `problems` by position.
    `bare` marks the cells that had no suffix such as M or B.
    """

    values: np.ndarray
    bare: np.ndarray
    problems: dict[int, str]


def cell_texts(column: pd.Series) -> np.ndarray:
    return np.array([cell_text(cell) for cell in column.tolist()], dtype=object)


def last_of_lists(column: pd.Series) -> np.ndarray:
    """Give the last number of each cell that holds a list, such as a loss curve, and NaN for other cells."""
    ends = (re.search(r"[\[,\s](\d+\.?\d*(e[-+]?\d+)?)\s*]$", text[-60:]) for text in cell_texts(column))
    return np.array([float(end[1]) if end else math.nan for end in ends])


def read_texts(sheet: Sheet, header: str) -> np.ndarray:
    """Read a column as text, undoing what `write_csv` did to make it safe for spreadsheets."""
    found = cell_texts(sheet.cells[header])
    return np.array([unescape_formula(text) for text in found], dtype=object) if sheet.file else found


def is_blank(text: str) -> bool:
    return text.lower() in _BLANKS


def parse_flag(text: str) -> float | None:
    """Give 1 for yes, 0 for no, NaN for a blank and None for anything else."""
    return math.nan if is_blank(text) else _FLAGS.get(text.lower())


def read_flags(sheet: Sheet, header: str) -> np.ndarray:
    written = cell_texts(sheet.cells[header])
    found = [parse_flag(text) for text in written]
    if None in found:
        position = found.index(None)
        raise sheet.error(position, header, f"{written[position]!r} is neither true nor false; write one")
    return np.array(found, dtype=float)


def decimal_mark(*columns: pd.Series) -> str:
    """Find the decimal mark that says how to read "1,300" in these columns, or "" if they show none.

    A decimal point alone does not decide it, since a stray "1,300" among "2.5" is as likely a slip for 1.3.
    """
    text = "\n".join(_written(column) for column in columns)
    comma = _DECIMAL_COMMA.search(text) or _POINT_GROUPS.search(text)
    if _COMMA_GROUPS.search(text):
        return "" if comma else "."
    return "," if comma and not _DECIMAL_POINT.search(text) else ""


def read_counts(column: pd.Series, table_mark: str) -> ParsedNumbers:
    """Read a column of counts. It takes the table's decimal mark if it shows none of its own."""
    if table_mark == "," and _DECIMAL_POINT.search(_written(column)):
        table_mark = ""
    return _numbers(column, decimal_mark(column) or table_mark)


def read_measures(column: pd.Series) -> ParsedNumbers:
    """Read a column of losses, rates or scores. They are small, so "2,345" is a fraction, like "2.345"."""
    text = _written(column)
    if _COMMA_GROUPS.search(text) or _POINT_GROUPS.search(text):
        return _numbers(column, decimal_mark(column))
    has_hundreds = re.search(r"(?m)^\d{3}$", text) and not _DECIMAL_COMMA.search(text)
    return _numbers(column, "," if "," in text and "." not in text and not has_hundreds else "")


def read_inferred(sheet: Sheet, header: str) -> np.ndarray:
    """Read a column of unknown meaning as numbers or booleans if all its cells are such, else as text."""
    column = sheet.cells[header]
    if column.dtype.kind in "fiubM":
        return column.to_numpy()
    found = read_texts(sheet, header)
    if all(text.lower() in ("true", "false") for text in found):
        return np.array([text.lower() == "true" for text in found], dtype=bool)
    first = next((text for text in found if not is_blank(text)), "0")
    if re.fullmatch(r"[-+]?([\d.,\s]+(e[-+]?\d+)?%?|inf)", first.lower()):
        numbers = read_measures(column)
        if not numbers.problems and numbers.bare.all():
            is_whole = all(text.isdigit() and len(text) < 16 for text in found)
            return numbers.values.astype(np.int64) if is_whole else numbers.values
    return found


def _written(column: pd.Series) -> str:
    if column.dtype.kind in "fiub":
        return ""
    return "\n".join(cell.strip() for cell in column.tolist() if isinstance(cell, str))


def _numbers(column: pd.Series, mark: str) -> ParsedNumbers:
    bare = np.ones(len(column), dtype=bool)
    if column.dtype.kind in "fiu":
        return ParsedNumbers(column.to_numpy(float, copy=True, na_value=math.nan), bare, {})
    if mark != "," and column.dtype.kind == "O":
        # Most columns hold plain numbers, which NumPy reads ten times faster than the loop below.
        with suppress(ValueError, TypeError, OverflowError):
            return ParsedNumbers(column.to_numpy(object).astype(float), bare, {})
    values, problems = np.full(len(column), math.nan), {}
    for position, cell in enumerate(column.tolist()):
        text = cell_text(cell)
        # A number that the file stored as a number has no decimal comma, whatever its neighbours have.
        own_mark = mark if isinstance(cell, str) else ""
        try:
            values[position] = _number(text, own_mark)
        except InputError as error:
            problems[position] = str(error)
        bare[position] = not text[-1:].isalpha() or not math.isfinite(values[position])
    return ParsedNumbers(values, bare, problems)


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
    # Tables written for people say "~5B", or give a mean with its spread.
    if (plain := re.sub(r"^[~≈]\s*|\s*(±|\+/-)\s*[\d.,]+(?=%?$)", "", text)) != text:
        return _number(plain, mark)
    return parse_number(text[:-1], mark) / 100 if text.endswith("%") else parse_number(text, mark)
