"""Formats quantities as text, the same way in every command, table and figure."""

import math
from collections.abc import Callable, Sequence

from sl_tracker.limits import DEFAULT_LEVEL
from sl_tracker.points.sizes import format_size


def format_flops(flops: float) -> str:
    return f"{flops:.3g}".replace("e+0", "e").replace("e+", "e") if math.isfinite(flops) else "no limit"


def format_number(value: float) -> str:
    """Show four significant digits and keep trailing zeros, as suits a loss."""
    return f"{value:#.4g}".rstrip(".")


def format_rough(value: float, digits: int = 3) -> str:
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,g}" if rounded < 1e6 else format_size(rounded)


def format_ratio(ratio: float, digits: int = 2) -> str:
    return f"{format_rough(ratio, digits)}×"


def format_dollars(value: float) -> str:
    if not math.isfinite(value):
        return format_size(value)
    return f"${value:.2f}" if 0.01 <= value < 100 else f"${format_rough(value)}"


def format_level(level: float) -> str:
    return f"{100 * level:.10g}%"


def with_interval(
    show: Callable[[float], str], value: float, low: float, high: float, level: float = DEFAULT_LEVEL
) -> str:
    if math.isnan(low) or show(low) == show(high):
        return show(value)
    return f"{show(value)} ({format_level(level)}: {show(low)} to {show(high)})"


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def format_percent(fraction: float) -> str:
    return f"{fraction:.1%}" if math.isfinite(fraction) else "untested"


def format_change(fraction: float) -> str:
    return f"{fraction:+.1%}".replace("-", "−") if abs(fraction) >= 0.0005 else "0.0%"


def listed(items: Sequence[str], word: str = "and") -> str:
    """Join items as a sentence does: "a, b and c"."""
    return f" {word} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
