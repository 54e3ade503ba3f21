"""What the page says about a point: its name, its numbers and the link to its run."""

from collections.abc import Mapping
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sl_tracker.analysis.links import run_url
from sl_tracker.analysis.wording import change
from sl_tracker.points.sizes import format_size
from sl_tracker.points.wording import clipped, number

# Browsers draw each dot as an element of its own, and slow down past a few thousand on a page.
MOST_DRAWN = 1000
_LONGEST_NAME = 120
# Where `mlflow ui` serves a local store. Inside the artifact viewer the page links to that UI instead.
_LOCAL_UI = "http://127.0.0.1:5000"

Row = Mapping[Any, Any]


def name_of(row: Row) -> str:
    name = row.get("name")
    return clipped(name if isinstance(name, str) and name else str(row["run"]), _LONGEST_NAME)


def link_to(ui_url: str, row: Row, column: str = "run_id") -> str:
    """Empty for a point that did not come from MLflow."""
    if any(pd.isna(row.get(name)) or row[name] == "" for name in ("experiment_id", column)):
        return ""
    return run_url(ui_url or _LOCAL_UI, str(row["experiment_id"]), str(row[column]))


class Cards:
    """A point is in several charts, which all refer to its one card by number."""

    def __init__(self, ui_url: str) -> None:
        self._ui_url = ui_url
        self._numbers: dict[tuple[str, str, str], int] = {}

    @staticmethod
    def drawn(rows: pd.DataFrame) -> NDArray[np.bool_]:
        """All rows, or of too many: the largest, the worst fitted, and a seeded sample of the rest."""
        rank = np.random.default_rng(0).random(len(rows))
        for column in {"flops", "error"} & set(rows.columns):
            rank[np.argsort(-rows[column].abs().to_numpy(), kind="stable")[: MOST_DRAWN // 10]] = -1
        return np.isin(np.arange(len(rows)), np.argsort(rank, kind="stable")[:MOST_DRAWN])

    def add(self, rows: pd.DataFrame) -> list[int]:
        shown = rows.filter(["name", "run", "run_id", "experiment_id", "params", "tokens", "loss", "error"])
        cards = [
            (name_of(row), _numbers(row), link_to(self._ui_url, row)) for row in shown.to_dict("records")
        ]
        return [self._numbers.setdefault(card, len(self._numbers)) for card in cards]

    def as_json(self) -> list[dict[str, str]]:
        return [
            {"name": name, "detail": detail, "url": url, "hover": _hover(name, detail)}
            for name, detail, url in self._numbers
        ]


def _numbers(row: Row) -> str:
    text = f"N {format_size(row['params'])}, D {format_size(row['tokens'])}, L {number(row['loss'])}"
    return f"{text}; the law is {change(row['error'])} off" if "error" in row else text


def _hover(name: str, detail: str) -> str:
    """Plotly reads some HTML tags in its labels."""
    return f"<b>{escape(clipped(name, 40), quote=False)}</b><br>{detail.replace('; ', '<br>')}"
