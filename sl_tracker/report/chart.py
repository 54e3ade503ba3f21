"""Describes what a chart shows, apart from how it is drawn.

The PNG files and the page both draw from this.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
import pandas as pd
from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray

from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.numerics import evenly_spaced
from sl_tracker.points.sizes import format_size
from sl_tracker.wording import shorten

_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_MOST_TICKS = 7

_Rows = TypeVar("_Rows", pd.DataFrame, "pd.Series[float]")

INK = "#1f2933"
GREY = "#8a949e"
GRID = "#e9ecef"
BLUE = "#1d64c2"
ORANGE = "#d9480f"
# These lighten as viridis does, but stop short of its ends, which are lost on a dark or a white page.
SHADES = ("#8450c0", "#566bd0", "#2b88b8", "#1fa58f", "#55bd5a", "#b3cc2e")
COLORMAP = LinearSegmentedColormap.from_list("shades", SHADES)
# For each side that a note can be on, how its text is anchored and how many points it is moved.
NOTE_ANCHORS = {"center": ("center", 0), "left": ("right", -9), "right": ("left", 9)}


def plain_tick(value: float) -> str:
    return f"{value:.6g}".replace("-", "−")


def percent_tick(value: float) -> str:
    return plain_tick(round(100 * value, 9) + 0.0) + "%"


def power_of_ten(value: float) -> str:
    digits, exponent = f"{value:.2e}".split("e")
    factor = "" if float(digits) == 1 else f"{float(digits):g}×"
    return f"{factor}10{str(int(exponent)).translate(_RAISED)}"


@dataclass(frozen=True)
class Axis:
    """An axis with its range and its ticks. The page chooses its own, since it can be zoomed and resized."""

    label: str
    low: float
    high: float
    log: bool = True
    text: Callable[[float], str] = plain_tick

    @classmethod
    def around(
        cls,
        label: str,
        *values: ArrayLike,
        log: bool = True,
        text: Callable[[float], str] = plain_tick,
        margin: float = 0.05,
    ) -> "Axis":
        """Make an axis that holds all of the `values` that it can show."""
        flat = np.concatenate([np.ravel(np.asarray(each, dtype=float)) for each in values])
        flat = flat[np.isfinite(flat)]
        flat = np.log(flat[flat > 0]) if log else flat
        low, high = flat.min(), flat.max()
        # Sizes are printed to three digits, so ticks on a narrower axis would read alike.
        least = 0.2 if log and text is not plain_tick else 0.002
        room = max(margin * (high - low), (least - (high - low)) / 2)
        ends = np.array([low - room, high + room])
        low, high = (np.exp(ends) if log else ends).tolist()
        return cls(label, low, high, log, text)

    def position(self, values: ArrayLike) -> NDArray[np.float64]:
        """Map values to 0 at the low end and 1 at the high end."""
        numbers = np.asarray(values, dtype=float)
        if self.log:
            return np.asarray(np.log(numbers / self.low) / math.log(self.high / self.low))
        return np.asarray((numbers - self.low) / (self.high - self.low))

    def grid(self, count: int) -> NDArray[np.float64]:
        return (np.geomspace if self.log else np.linspace)(self.low, self.high, count)

    def ticks(self) -> dict[float, str]:
        """Choose round values within the range, each with its text."""
        # Losses are read in finer steps than sizes are.
        if self.log and self.high > (12 if self.text is plain_tick else 6) * self.low:
            values = self._log_ticks()
        else:
            values = list(MaxNLocator(_MOST_TICKS + 2, steps=[1, 2, 5, 10]).tick_values(self.low, self.high))
        return {float(value): self.text(value) for value in values if self.low <= value <= self.high}

    def _log_ticks(self) -> list[float]:
        exponents = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for factors in ((1, 2, 5), (1, 3), (1,)):
            values = [factor * 10.0**exponent for exponent in exponents for factor in factors]
            values = [value for value in values if self.low <= value <= self.high]
            # Powers of ten get fewer ticks, since "3×10¹⁸" is twice as wide as "30M".
            if len(values) <= (5 if self.text is power_of_ten else _MOST_TICKS):
                break
        return values[:: math.ceil(len(values) / _MOST_TICKS)]


def axis_of(fit: FittedLaw, column: str, *values: ArrayLike, margin: float = 0.05) -> Axis:
    """Make the axis for a column of the points table, under the name that the fit gives it."""
    label, text = {
        "params": (f"N, {fit.settings.size_unit}", format_size),
        "tokens": (f"D, {fit.data_unit}", format_size),
        "flops": ("C, training FLOPs", power_of_ten),
        "loss": (f"L, {shorten(fit.settings.loss_name, 40)}", plain_tick),
    }[column]
    return Axis.around(label, *values, text=text, margin=margin)


def scale_of(fit: FittedLaw, rows: pd.DataFrame, column: str) -> Axis | None:
    """Make the colour scale for a column, unless it is the same in every row."""
    values = rows[column]
    return axis_of(fit, column, values, margin=0) if values.max() > 1.01 * values.min() else None


@dataclass(frozen=True)
class Line:
    """A line through points. A NaN breaks it."""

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
    """Markers. `shade` colours each on the chart's scale, and `rows` are the points that they stand for."""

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
    """Make the area between two curves."""
    return Area(np.append(x, np.flip(x)), np.append(low, np.flip(high)), label, color)


def measured_dots(rows: pd.DataFrame, x: str, y: ArrayLike, shade: str, label: str = "Measured") -> Dots:
    """Make dots that name their run, drawn smaller where there are many."""
    size = float(np.clip(14 / max(len(rows), 1) ** 0.2, 2.2, 6.5))
    return Dots(rows[x], y, label, size=size, shade=rows[shade], rows=rows)


def star(x: float, y: float, label: str = "Recommended") -> Dots:
    return Dots([x], [y], label, ORANGE, "star", 14)


def shade_of(value: float, scale: Axis) -> str:
    return to_hex(COLORMAP(float(scale.position(value))))


def join_lines(pieces: Iterable[ArrayLike]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Join many (x, y) lines into one with breaks in it, which draws far faster."""
    x, y = np.hstack([np.column_stack([np.asarray(piece, float), [np.nan] * 2]) for piece in pieces])
    return x, y


def thin_rows(rows: _Rows, most: int) -> _Rows:
    """Keep at most `most` rows, evenly spaced from the first to the last."""
    return rows.iloc[evenly_spaced(len(rows), most)]
