"""A table as it was given, which can say where each of its cells came from."""

import datetime
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from sl_tracker.errors import InputError


@dataclass(frozen=True)
class Sheet:
    """The index of `cells` holds the row numbers that the user sees in an editor or a spreadsheet."""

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


def as_text(cell: object) -> str:
    """A blank is "", and a whole number has no decimals, however the table stored it."""
    if isinstance(cell, str):
        # macOS stores accents as separate characters, which would make two studies of one.
        return unicodedata.normalize("NFC", cell.strip())
    if cell is None or cell is pd.NA or (isinstance(cell, float | datetime.date) and cell != cell):
        return ""
    return str(cell).removesuffix(".0")


def distinct_headers(headers: Sequence[object]) -> list[str]:
    """Blank and repeated headers get their position, so that every column can be named."""
    names: dict[str, None] = {}
    for number, header in enumerate(map(as_text, headers), start=1):
        name = header or f"column {number}"
        while name in names:
            name = f"{name} #{number}"
        names[name] = None
    return list(names)
