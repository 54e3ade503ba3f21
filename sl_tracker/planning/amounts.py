"""Numbers as the planner takes them in."""

import re
from collections.abc import Iterable
from typing import Any

from sl_tracker.errors import InputError
from sl_tracker.limits import MAX_CANDIDATES, MAX_SIZE
from sl_tracker.points.sizes import parse_size

Amount = float | str
# A smaller count of parameters or tokens was meant in millions or billions.
_SMALLEST_COUNT = 100
# Read as a size, "30m" would be thirty million hours.
_NOT_SIZES = {
    "hours": "0.5 or 72",
    "mfu": "0.4",
    "price": "2.5",
    "loss": "2.1",
    "within": "0.01",
    "quality": "0.5",
}
_BARE = re.compile(r"[-+\d.,eE\s]+")


def positive(name: str, value: Any) -> float:
    if name in _NOT_SIZES and isinstance(value, str) and not _BARE.fullmatch(value):
        raise InputError(f"{name} is a number with no unit, such as {_NOT_SIZES[name]}, not {value!r}")
    try:
        number = parse_size(value)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if not 1 / MAX_SIZE <= number <= MAX_SIZE:
        raise InputError(f"{name} must lie between {1 / MAX_SIZE:g} and {MAX_SIZE:g}, not {value!r}")
    return number


def plain_count(name: str, *values: float) -> None:
    if min(values) < _SMALLEST_COUNT:
        raise InputError(f"{name} is a plain count, such as 7e9 or 7B, not {min(values):g}")


def positives(name: str, values: Amount | Iterable[Amount]) -> tuple[float, ...]:
    """One amount or several, in the order given."""
    several = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not 0 < len(several) <= MAX_CANDIDATES:
        raise InputError(f"{name} takes 1 to {MAX_CANDIDATES:,} values, not {len(several):,}")
    return tuple(positive(name, value) for value in several)
