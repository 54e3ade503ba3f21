"""An axis with its range and its ticks, the same in a PNG and on the page."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray

from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.summary import data_unit, loss_name, size_unit
from sl_tracker.points.sizes import format_size
from sl_tracker.points.wording import clipped

_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_MOST_TICKS = 7


def plain(value: float) -> str:
    return f"{value:.6g}".replace("-", "−")


def percent(value: float) -> str:
    return plain(round(100 * value, 9) + 0.0) + "%"


def power_of_ten(value: float) -> str:
    digits, exponent = f"{value:.2e}".split("e")
    factor = "" if float(digits) == 1 else f"{float(digits):g}×"
    return f"{factor}10{str(int(exponent)).translate(_RAISED)}"


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    log: bool = True
    text: Callable[[float], str] = plain

    @classmethod
    def around(
        cls,
        label: str,
        *values: ArrayLike,
        log: bool = True,
        text: Callable[[float], str] = plain,
        margin: float = 0.05,
    ) -> "Axis":
        """An axis that holds all of `values` that it can show."""
        flat = np.concatenate([np.ravel(np.asarray(each, dtype=float)) for each in values])
        flat = flat[np.isfinite(flat)]
        flat = np.log(flat[flat > 0]) if log else flat
        low, high = flat.min(), flat.max()
        # Sizes are printed to three digits, so ticks on a narrower axis would read alike.
        least = 0.2 if log and text is not plain else 0.002
        room = max(margin * (high - low), (least - (high - low)) / 2)
        ends = np.array([low - room, high + room])
        low, high = (np.exp(ends) if log else ends).tolist()
        return cls(label, low, high, log, text)

    def position(self, values: ArrayLike) -> NDArray[np.float64]:
        """0 at the low end, 1 at the high end."""
        numbers = np.asarray(values, dtype=float)
        if self.log:
            return np.asarray(np.log(numbers / self.low) / math.log(self.high / self.low))
        return np.asarray((numbers - self.low) / (self.high - self.low))

    def grid(self, count: int) -> NDArray[np.float64]:
        return (np.geomspace if self.log else np.linspace)(self.low, self.high, count)

    def ticks(self) -> dict[float, str]:
        """Round values within the range, each with its text."""
        # Losses are read in finer steps than sizes are.
        if self.log and self.high > (12 if self.text is plain else 6) * self.low:
            values = self._log_ticks()
        else:
            values = list(MaxNLocator(_MOST_TICKS + 2, steps=[1, 2, 5, 10]).tick_values(self.low, self.high))
        return {float(value): self.text(value) for value in values if self.low <= value <= self.high}

    def _log_ticks(self) -> list[float]:
        exponents = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for factors in ((1, 2, 5), (1, 3), (1,)):
            values = [factor * 10.0**exponent for exponent in exponents for factor in factors]
            values = [value for value in values if self.low <= value <= self.high]
            # "3×10¹⁸" is twice as wide as "30M".
            if len(values) <= (5 if self.text is power_of_ten else _MOST_TICKS):
                break
        return values[:: math.ceil(len(values) / _MOST_TICKS)]


def axis_of(fit: Fit, column: str, *values: ArrayLike, margin: float = 0.05) -> Axis:
    """The axis for a column of the points table, under the name that the fit gives it."""
    label, text = {
        "params": (f"N, {size_unit(fit.settings.count)}", format_size),
        "tokens": (f"D, {data_unit(fit)}", format_size),
        "flops": ("C, training FLOPs", power_of_ten),
        "loss": (f"L, {clipped(loss_name(fit.settings), 40)}", plain),
    }[column]
    return Axis.around(label, *values, text=text, margin=margin)


def scale_of(fit: Fit, rows: pd.DataFrame, column: str) -> Axis | None:
    """The colour scale for a column, unless it is the same in every row."""
    values = rows[column]
    return axis_of(fit, column, values, margin=0) if values.max() > 1.01 * values.min() else None
