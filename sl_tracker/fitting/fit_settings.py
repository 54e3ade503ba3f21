"""The choices that shape a fit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real

from sl_tracker.errors import InputError
from sl_tracker.limits import MAX_DRAWS

COUNTS = {
    "params": "all parameters (the active ones, with experts)",
    "total_params": "all parameters, idle experts included",
    "non_embedding_params": "parameters outside the embeddings",
    "flops_per_token": "FLOPs per token",
}
_SIZE_UNITS = {
    "params": "parameters",
    "total_params": "total parameters",
    "non_embedding_params": "non-embedding parameters",
    "flops_per_token": "FLOPs per token",
}
RESIDUALS = ("log", "raw")
# Fewer draws than this cannot place the ends of a 95% interval.
MIN_DRAWS = 20


@dataclass(frozen=True)
class FitSettings:
    """The keywords of `sl_tracker.fit`, which describes them, passed inward as one object."""

    law: str = "default"
    count: str = "params"
    metric: str = "loss"
    # The ceiling is given when higher is better. The law is then fitted to the ceiling minus the metric.
    ceiling: float | None = None
    pin: Mapping[str, float] = field(default_factory=dict)
    residuals: str = "log"
    draws: int = 1000
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("law", "count", "metric"):
            if not isinstance(value := getattr(self, name), str):
                raise InputError(f"{name} must be text, not {value!r}")
        if self.count not in COUNTS:
            raise InputError(f"count must be one of {', '.join(COUNTS)}, not {self.count!r}")
        if self.residuals not in RESIDUALS:
            raise InputError(f"residuals must be {' or '.join(RESIDUALS)}, not {self.residuals!r}")
        if not isinstance(self.draws, Integral) or not MIN_DRAWS <= self.draws <= MAX_DRAWS:
            raise InputError(
                f"draws must be a whole number from {MIN_DRAWS} to {MAX_DRAWS:,}, not {self.draws!r}"
            )
        if not isinstance(self.seed, Integral) or self.seed < 0:
            raise InputError(f"seed must be a whole number, zero or more, not {self.seed!r}")
        if self.ceiling is not None and not _is_finite(self.ceiling):
            raise InputError(f"ceiling must be a finite number, not {self.ceiling!r}")
        if not isinstance(self.pin, Mapping) or not all(map(_is_finite, self.pin.values())):
            raise InputError(f"pin must give coefficients finite values, such as E=1.7, not {self.pin!r}")

    @property
    def size_unit(self) -> str:
        return size_unit(self.count)

    @property
    def higher_is_better(self) -> bool:
        return self.ceiling is not None

    @property
    def loss_name(self) -> str:
        """What the law's L stands for."""
        return self.metric if self.ceiling is None else f"{self.ceiling:g} − {self.metric}"

    def in_metric(self, loss: float, low: float, high: float) -> tuple[float, float, float]:
        """Convert a forecast of L and its interval to values of the user's own metric."""
        top = self.ceiling
        return (loss, low, high) if top is None else (top - loss, top - high, top - low)

    def columns(self, given: Mapping[str, str] | None) -> dict[str, str] | None:
        """Give the mapping for a reader, which puts the metric in the place of the loss."""
        if self.metric != "loss" and (given or {}).get("loss") not in (None, "", self.metric):
            raise InputError(
                f"both the metric {self.metric!r} and the column for loss say what to fit; give one"
            )
        return {**(given or {}), **({} if self.metric == "loss" else {"loss": self.metric})} or None


def size_unit(count: str) -> str:
    return _SIZE_UNITS[count]


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
