"""Quantities in words, the same in the verdict, the tables and the figures."""

import math

from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.settings import Settings

_UNITS = {
    "params": "parameters",
    "total_params": "total parameters",
    "non_embedding_params": "non-embedding parameters",
    "flops_per_token": "FLOPs per token",
}


def size_unit(settings: Settings) -> str:
    return _UNITS[settings.count]


def data_unit(fit: Fit) -> str:
    """What D counts: tokens, unless the runs say images or samples."""
    units = list(fit.residuals["unit"].dropna().unique()) if "unit" in fit.points else []
    return clipped(units[0], 20) if len(units) == 1 and isinstance(units[0], str) and units[0] else "tokens"


def loss_name(settings: Settings) -> str:
    """What the law's L stands for."""
    return settings.metric if settings.ceiling is None else f"{settings.ceiling:g} − {settings.metric}"


def in_metric(settings: Settings, loss: float, low: float, high: float) -> tuple[float, float, float]:
    """A forecast of L and its interval, as values of the user's own metric."""
    if (ceiling := settings.ceiling) is None:
        return loss, low, high
    return ceiling - loss, ceiling - high, ceiling - low


def number(value: float) -> str:
    return f"{value:#.4g}".rstrip(".")


def times(ratio: float, digits: int = 2) -> str:
    return f"{float(f'{ratio:.{digits}g}'):,g}×"


def share(fraction: float) -> str:
    return f"{fraction:.1%}" if math.isfinite(fraction) else "untested"


def change(fraction: float) -> str:
    return f"{fraction:+.1%}".replace("-", "−") if abs(fraction) >= 0.0005 else "0.0%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
