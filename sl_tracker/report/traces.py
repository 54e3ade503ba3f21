"""Draws a chart for the page, as the data and layout that Plotly takes."""

from html import escape
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sl_tracker.report.axis import Axis
from sl_tracker.report.cards import Cards
from sl_tracker.report.chart import GRID, INK, SHADES, Area, Chart, Dots, Line, Note

Json = dict[str, Any]
_SIDES = {"center": ("center", 0), "left": ("right", -9), "right": ("left", 9)}


def figure(chart: Chart, cards: Cards) -> Json:
    layout = {
        "xaxis": _axis(chart.x),
        "yaxis": _axis(chart.y),
        "annotations": [_note(layer, chart) for layer in chart.layers if isinstance(layer, Note)],
    }
    if chart.scale:
        layout["coloraxis"] = _scale(chart.scale)
    data = [_trace(layer, chart, cards) for layer in chart.layers if not isinstance(layer, Note)]
    return {"data": data, "layout": layout}


def numbers(values: ArrayLike) -> list[float | None]:
    """Five digits are more than a screen can show, and keep the page small."""
    flat = np.ravel(np.asarray(values, dtype=float)).tolist()
    return [float(f"{value:.5g}") if abs(value) < np.inf else None for value in flat]


def _text(words: str) -> str:
    """Plotly reads some HTML tags in its labels."""
    return escape(words, quote=False)


def _trace(layer: Line | Area | Dots, chart: Chart, cards: Cards) -> Json:
    x, y = np.asarray(layer.x, dtype=float), np.asarray(layer.y, dtype=float)
    trace: Json = {"hoverinfo": "skip"}
    match layer:
        case Line(color=color, width=width, dash=dash):
            trace |= {"mode": "lines", "line": {"color": color, "width": width, "dash": dash}}
        case Area(color=color, opacity=opacity):
            trace |= {"mode": "none", "fill": "toself", "fillcolor": f"{color}{round(255 * opacity):02x}"}
        case Dots(color=color, marker=symbol, size=size, shade=shade, rows=rows):
            marker = {
                "color": color,
                "symbol": symbol,
                "size": size + 2,
                "line": {"color": "white", "width": 0.6},
            }
            keep = np.ones(len(x), dtype=bool) if rows is None else cards.drawn(rows)
            x, y = x[keep], y[keep]
            if shade is not None and chart.scale:
                marker |= {"color": numbers(chart.scale.position(shade)[keep]), "coloraxis": "coloraxis"}
            if rows is not None:
                trace |= {"hoverinfo": "text", "customdata": cards.add(rows[keep])}
            trace |= {"mode": "markers", "marker": marker}
    return trace | {"x": numbers(x), "y": numbers(y)}


def _place(axis: Axis, value: float) -> float:
    """Plotly takes ranges and notes on a log axis as exponents."""
    return float(np.log10(value) if axis.log else value)


def _axis(axis: Axis) -> Json:
    ticks = axis.ticks()
    return {
        "title": {"text": _text(axis.label), "standoff": 8},
        "type": "log" if axis.log else "linear",
        "range": [_place(axis, axis.low), _place(axis, axis.high)],
        "tickvals": list(ticks),
        "ticktext": list(ticks.values()),
        "gridcolor": GRID,
        "linecolor": INK,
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
            "tickvals": numbers(scale.position(list(ticks))),
            "ticktext": list(ticks.values()),
            "thickness": 8,
            "outlinewidth": 0,
            "xpad": 2,
            "ypad": 0,
        },
    }


def _note(note: Note, chart: Chart) -> Json:
    anchor, shift = _SIDES[note.side]
    return {
        "x": _place(chart.x, note.x),
        "y": _place(chart.y, note.y),
        "text": _text(note.text),
        "xanchor": anchor,
        "xshift": shift,
        "showarrow": False,
        "bgcolor": "#ffffffd0",
        "borderpad": 0,
        "font": {"color": note.color, "size": 10},
    }
