"""A table for the page: text in every cell, and a bounded number of rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from sl_tracker.points.wording import clipped, number, size
from sl_tracker.report.cards import Row, link_to, name_of

MOST_ROWS = 100


@dataclass(frozen=True)
class Cell:
    text: str
    # Smaller, under the text: usually its interval.
    detail: str = ""
    url: str = ""
    # Words are set to the left, and numbers to the right.
    words: bool = False
    flagged: bool = False


Column = Callable[[Row], Cell]


@dataclass(frozen=True)
class Table:
    headers: list[str]
    rows: list[list[Cell]]
    omitted: int

    @classmethod
    def of(cls, frame: pd.DataFrame, columns: Mapping[str, Column], most: int = MOST_ROWS) -> "Table":
        rows = [[cell(row) for cell in columns.values()] for row in frame[:most].to_dict("records")]
        return cls(list(columns), rows, len(frame) - len(rows))

    def __len__(self) -> int:
        return len(self.rows)


def value(name: str, show: Callable[[Any], str] = size) -> Column:
    return lambda row: Cell(_shown(show, row[name]))


def ranged(name: str, show: Callable[[Any], str] = size, ends: str | None = None) -> Column:
    """A value over its interval: NAME_low to NAME_high, unless `ends` gives another prefix."""
    low, high = (f"{f'{name}_' if ends is None else ends}{end}" for end in ("low", "high"))

    def cell(row: Row) -> Cell:
        first, last = _shown(show, row[low]), _shown(show, row[high])
        return Cell(_shown(show, row[name]), "" if first == last else f"{first} to {last}")

    return cell


def loss(name: str = "loss") -> Column:
    return ranged(name, number, ends="")


def words(name: str) -> Column:
    return lambda row: Cell(clipped(str(row[name]), 300), words=True)


def run_name(ui_url: str) -> Column:
    return lambda row: Cell(name_of(row), url=link_to(ui_url, row), words=True)


def _shown(show: Callable[[Any], str], figure: Any) -> str:
    return "–" if pd.isna(figure) else show(figure)
