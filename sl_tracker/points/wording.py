"""Quantities as text, the same in every command, table and figure."""

import math
from collections.abc import Callable

from sl_tracker.points.sizes import format_size


def size(value: float) -> str:
    """A size, or "no limit" for the end of an interval that is open."""
    return format_size(value) if math.isfinite(value) else "no limit"


def compute(flops: float) -> str:
    return f"{flops:.3g}".replace("e+0", "e").replace("e+", "e") if math.isfinite(flops) else "no limit"


def number(value: float) -> str:
    """Four significant digits, zeros kept, as a loss is shown."""
    return f"{value:#.4g}".rstrip(".")


def rough(value: float, digits: int = 3) -> str:
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,g}" if rounded < 1e6 else size(rounded)


def times(ratio: float, digits: int = 2) -> str:
    return f"{rough(ratio, digits)}×"


def dollars(value: float) -> str:
    if not math.isfinite(value):
        return size(value)
    return f"${value:.2f}" if 0.01 <= value < 100 else f"${rough(value)}"


def ranged(show: Callable[[float], str], value: float, low: float, high: float) -> str:
    if math.isnan(low) or show(low) == show(high):
        return show(value)
    return f"{show(value)} (95%: {show(low)} to {show(high)})"


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
