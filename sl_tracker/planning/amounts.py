"""Numbers as the planner takes them in and prints them."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from sl_tracker.errors import InputError
from sl_tracker.limits import MAX_CANDIDATES, MAX_SIZE
from sl_tracker.points.sizes import format_size, parse_size

Amount = float | str


def positive(name: str, value: Any) -> float:
    try:
        number = parse_size(value)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if not 1 / MAX_SIZE <= number <= MAX_SIZE:
        raise InputError(f"{name} must lie between {1 / MAX_SIZE:g} and {MAX_SIZE:g}, not {value!r}")
    return number


def positives(name: str, values: Amount | Iterable[Amount]) -> tuple[float, ...]:
    """One amount or several, in the order given."""
    several = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not 0 < len(several) <= MAX_CANDIDATES:
        raise InputError(f"{name} takes 1 to {MAX_CANDIDATES:,} values, not {len(several):,}")
    return tuple(positive(name, value) for value in several)


def size(value: float) -> str:
    """A size, or "no limit" for the end of an interval that is open."""
    return format_size(value) if math.isfinite(value) else "no limit"


def compute(flops: float) -> str:
    return f"{flops:.3g}".replace("e+0", "e").replace("e+", "e") if math.isfinite(flops) else "no limit"


def ranged(show: Callable[[float], str], value: float, low: float, high: float) -> str:
    if math.isnan(low) or show(low) == show(high):
        return show(value)
    return f"{show(value)} (95%: {show(low)} to {show(high)})"


def number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}" if value < 1e6 else size(value)


def dollars(value: float) -> str:
    return f"${number(value)}" if math.isfinite(value) else size(value)
