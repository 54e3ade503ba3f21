"""What a chart shows, apart from how it is drawn: png.py and traces.py both draw from this."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
import pandas as pd
from matplotlib.colors import LinearSegmentedColormap, to_hex
from numpy.typing import ArrayLike, NDArray

from sl_tracker.report.axis import Axis

Rows = TypeVar("Rows", pd.DataFrame, "pd.Series[float]")

INK = "#1f2933"
GREY = "#8a949e"
GRID = "#e9ecef"
BLUE = "#1d64c2"
ORANGE = "#d9480f"
# Viridis without its yellow end, which is lost on white.
SHADES = ("#440154", "#443983", "#31688e", "#21918c", "#35b779", "#a5db36")
COLORMAP = LinearSegmentedColormap.from_list("shades", SHADES)


@dataclass(frozen=True)
class Line:
    """NaN breaks the line."""

    x: ArrayLike
    y: ArrayLike
    label: str = ""
    color: str = INK
    width: float = 1.8
    dash: Literal["solid", "dash", "dot"] = "solid"


@dataclass(frozen=True)
class Area:
    """A filled outline."""

    x: ArrayLike
    y: ArrayLike
    label: str = ""
    color: str = BLUE
    opacity: float = 0.16


@dataclass(frozen=True)
class Dots:
    """`shade` colours each dot on the chart's scale; `rows` are the points that the dots stand for."""

    x: ArrayLike
    y: ArrayLike
    label: str = ""
    color: str = GREY
    marker: Literal["circle", "star", "diamond"] = "circle"
    size: float = 6
    shade: ArrayLike | None = None
    rows: pd.DataFrame | None = None


@dataclass(frozen=True)
class Note:
    """A few words at one place, on the given side of it."""

    x: float
    y: float
    text: str
    color: str = INK
    side: Literal["center", "left", "right"] = "center"


Layer = Line | Area | Dots | Note


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    layers: Sequence[Layer]
    scale: Axis | None = None
    caption: str = ""

    @property
    def legend(self) -> list[Line | Area | Dots]:
        return [layer for layer in self.layers if not isinstance(layer, Note) and layer.label]


def band(x: ArrayLike, low: ArrayLike, high: ArrayLike, label: str = "", color: str = BLUE) -> Area:
    """The area between two curves."""
    return Area(np.append(x, np.flip(x)), np.append(low, np.flip(high)), label, color)


def measured(rows: pd.DataFrame, x: str, y: ArrayLike, shade: str, label: str = "Measured") -> Dots:
    """Points that name their run, drawn smaller where there are many."""
    size = float(np.clip(14 / max(len(rows), 1) ** 0.2, 2.2, 6.5))
    return Dots(rows[x], y, label, size=size, shade=rows[shade], rows=rows)


def star(x: float, y: float, label: str = "Recommended") -> Dots:
    return Dots([x], [y], label, ORANGE, "star", 14)


def shade_of(value: float, scale: Axis) -> str:
    return to_hex(COLORMAP(float(scale.position(value))))


def joined(pieces: Iterable[ArrayLike]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Many (x, y) lines as one with breaks in it, which draws far faster."""
    x, y = np.hstack([np.column_stack([np.asarray(piece, float), [np.nan] * 2]) for piece in pieces])
    return x, y


def spread(rows: Rows, most: int) -> Rows:
    """At most `most` rows, evenly spaced, the first and the last among them."""
    return rows.iloc[np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(int)]
