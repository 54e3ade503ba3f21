"""Errors, changes and counts, as the verdict and the report give them."""

import math

from sl_tracker.fitting.settings import Settings


def in_metric(settings: Settings, loss: float, low: float, high: float) -> tuple[float, float, float]:
    """A forecast of L and its interval, as values of the user's own metric."""
    if (ceiling := settings.ceiling) is None:
        return loss, low, high
    return ceiling - loss, ceiling - high, ceiling - low


def share(fraction: float) -> str:
    return f"{fraction:.1%}" if math.isfinite(fraction) else "untested"


def change(fraction: float) -> str:
    return f"{fraction:+.1%}".replace("-", "−") if abs(fraction) >= 0.0005 else "0.0%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
