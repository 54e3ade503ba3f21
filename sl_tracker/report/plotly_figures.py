"""Draws a chart for the page as Plotly's data and layout, with a card that links each point to its run."""

from collections.abc import Mapping
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from sl_tracker.analysis.study import MlflowUi
from sl_tracker.points.sizes import format_size
from sl_tracker.report.chart import (
    BLUE,
    GREY,
    INK,
    NOTE_ANCHORS,
    ORANGE,
    SHADES,
    Area,
    Axis,
    Chart,
    Dots,
    Line,
    Note,
    percent_tick,
    plain_tick,
    power_of_ten,
)
from sl_tracker.wording import format_change, format_number, shorten

# Browsers draw each dot as an element of its own, and slow down past a few thousand on a page.
MOST_DRAWN = 1000
_LONGEST_NAME = 120
# This is where `mlflow ui` serves a local store. Inside the artifact viewer the page links to that UI
# instead.
_LOCAL_UI = "http://127.0.0.1:5000"
# The style sheet has a light and a dark value for each of these.
_THEMED = {INK: "var(--ink)", GREY: "var(--grey)", BLUE: "var(--blue)", ORANGE: "var(--orange)"}
_PAPER = "var(--paper)"
_TICK_FORMATS: dict[object, str] = {
    plain_tick: "plain",
    percent_tick: "percent",
    format_size: "size",
    power_of_ten: "power",
}

TableRow = Mapping[Any, Any]

Json = dict[str, Any]


def page_color(color: str) -> str:
    return _THEMED.get(color, color)


def name_of(row: TableRow) -> str:
    name = row.get("name")
    return shorten(name if isinstance(name, str) and name else str(row["run"]), _LONGEST_NAME)


def link_to(ui: MlflowUi, row: TableRow, column: str = "run_id") -> str:
    """Give the address of a point's run, or "" for a point that did not come from MLflow."""
    if any(pd.isna(row.get(name)) or row[name] == "" for name in ("experiment_id", column)):
        return ""
    return ui._replace(url=ui.url or _LOCAL_UI).run_url(str(row["experiment_id"]), str(row[column]))


class Cards:
    """The cards that describe points.

    A point is in several charts, which all refer to its one card by number.
    """

    def __init__(self, ui: MlflowUi) -> None:
        self._ui = ui
        self._numbers: dict[tuple[str, str, str], int] = {}

    @staticmethod
    def drawn(rows: pd.DataFrame) -> NDArray[np.bool_]:
        """Choose the rows to draw.

        Of too many, those are the largest, the worst fitted and a seeded sample.
        """
        rank = np.random.default_rng(0).random(len(rows))
        for column in {"flops", "error"} & set(rows.columns):
            rank[np.argsort(-rows[column].abs().to_numpy(), kind="stable")[: MOST_DRAWN // 10]] = -1
        return np.isin(np.arange(len(rows)), np.argsort(rank, kind="stable")[:MOST_DRAWN])

    def add(self, rows: pd.DataFrame) -> list[int]:
        shown = rows.filter(["name", "run", "run_id", "experiment_id", "params", "tokens", "loss", "error"])
        cards = [(name_of(row), _numbers(row), link_to(self._ui, row)) for row in shown.to_dict("records")]
        return [self._numbers.setdefault(card, len(self._numbers)) for card in cards]

    def as_json(self) -> list[dict[str, str]]:
        return [
            {"name": name, "detail": detail, "url": url, "hover": _hover(name, detail)}
            for name, detail, url in self._numbers
        ]


def _numbers(row: TableRow) -> str:
    sizes = {"N": row["params"], "D": row["tokens"]}
    known = [f"{symbol} {format_size(size)}" for symbol, size in sizes.items() if pd.notna(size)]
    text = ", ".join([*known, f"L {format_number(row['loss'])}"])
    return f"{text}; the law is {format_change(row['error'])} off" if "error" in row else text


def _hover(name: str, detail: str) -> str:
    return f"<b>{_text(shorten(name, 40))}</b><br>{detail.replace('; ', '<br>')}"


def plotly_figure(chart: Chart, cards: Cards) -> Json:
    layout = {
        "xaxis": _axis(chart.x),
        "yaxis": _axis(chart.y),
        "annotations": [_note(layer, chart) for layer in chart.layers if isinstance(layer, Note)],
    }
    if chart.scale:
        layout["coloraxis"] = _scale(chart.scale)
    data = [_trace(layer, chart, cards) for layer in chart.layers if not isinstance(layer, Note)]
    return {"data": data, "layout": layout}


def _json_numbers(values: ArrayLike) -> list[float | None]:
    """Round to five digits, which is more than a screen can show and keeps the page small."""
    flat = np.ravel(np.asarray(values, dtype=float)).tolist()
    return [float(f"{value:.5g}") if abs(value) < np.inf else None for value in flat]


def _text(words: str) -> str:
    """Escape a label, since Plotly reads some HTML tags in it."""
    return escape(words, quote=False)


def _trace(layer: Line | Area | Dots, chart: Chart, cards: Cards) -> Json:
    x, y = np.asarray(layer.x, dtype=float), np.asarray(layer.y, dtype=float)
    color = page_color(layer.color)
    trace: Json = {"hoverinfo": "skip"}
    match layer:
        case Line(width=width, dash=dash):
            trace |= {"mode": "lines", "line": {"color": color, "width": width, "dash": dash}}
        case Area(opacity=opacity):
            trace |= {"mode": "none", "fill": "toself", "fillcolor": color, "opacity": opacity}
        case Dots(marker=symbol, size=size, shade=shade, rows=rows):
            marker = {
                "color": color,
                "symbol": symbol,
                "size": size + 2,
                "line": {"color": _PAPER, "width": 0.6},
            }
            keep = np.ones(len(x), dtype=bool) if rows is None else cards.drawn(rows)
            x, y = x[keep], y[keep]
            if shade is not None and chart.scale:
                marker |= {
                    "color": _json_numbers(chart.scale.position(shade)[keep]),
                    "coloraxis": "coloraxis",
                }
            if rows is not None:
                trace |= {"hoverinfo": "text", "customdata": cards.add(rows[keep])}
            trace |= {"mode": "markers", "marker": marker}
    return trace | {"x": _json_numbers(x), "y": _json_numbers(y)}


def _place(axis: Axis, value: float) -> float:
    """Plotly takes ranges and notes on a log axis as exponents."""
    return float(np.log10(value) if axis.log else value)


def _axis(axis: Axis) -> Json:
    return {
        "title": {"text": _text(axis.label), "standoff": 8},
        "type": "log" if axis.log else "linear",
        "range": [_place(axis, axis.low), _place(axis, axis.high)],
        "format": _TICK_FORMATS[axis.text],
        "gridcolor": "var(--grid)",
        "linecolor": "var(--grey)",
        "tickcolor": "var(--grey)",
        "tickangle": 0,
        "ticks": "outside",
        "ticklen": 3,
        "zeroline": False,
    }


def _scale(scale: Axis) -> Json:
    ticks = scale.ticks()
    return {
        "colorscale": [[index / (len(SHADES) - 1), color] for index, color in enumerate(SHADES)],
        "cmin": 0,
        "cmax": 1,
        "colorbar": {
            "title": {"text": _text(scale.label), "side": "right"},
            "tickvals": _json_numbers(scale.position(list(ticks))),
            "ticktext": list(ticks.values()),
            "thickness": 8,
            "outlinewidth": 0,
            "xpad": 2,
            "ypad": 0,
        },
    }


def _note(note: Note, chart: Chart) -> Json:
    anchor, shift = NOTE_ANCHORS[note.side]
    return {
        "x": _place(chart.x, note.x),
        "y": _place(chart.y, note.y),
        "text": _text(note.text),
        "xanchor": anchor,
        "xshift": shift,
        "showarrow": False,
        "bgcolor": _PAPER,
        "borderpad": 0,
        "font": {"color": page_color(note.color), "size": 10},
    }
