"""The choices that shape a fit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from sl_tracker.errors import InputError
from sl_tracker.limits import MAX_DRAWS

COUNTS = {
    "params": "all parameters (the active ones, with experts)",
    "total_params": "all parameters, idle experts included",
    "non_embedding_params": "parameters outside the embeddings",
    "flops_per_token": "FLOPs per token",
}
RESIDUALS = ("log", "raw")
# Fewer cannot place the ends of a 95% interval.
MIN_DRAWS = 20


@dataclass(frozen=True)
class Settings:
    law: str = "default"
    count: str = "params"
    metric: str = "loss"
    # Given when higher is better: the law is then fitted to ceiling - metric.
    ceiling: float | None = None
    pin: Mapping[str, float] = field(default_factory=dict)
    residuals: str = "log"
    draws: int = 1000
    seed: int = 0

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Settings":
        names = [each.name for each in fields(cls)]
        if unknown := [name for name in given if name not in names]:
            raise InputError(f"there is no setting {unknown[0]!r}; the settings are {', '.join(names)}")
        return cls(**given)

    def __post_init__(self) -> None:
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
    def higher_is_better(self) -> bool:
        return self.ceiling is not None

    def columns(self, given: Mapping[str, str] | None) -> dict[str, str] | None:
        """The columns to read, with the metric in the place of the loss."""
        return {**(given or {}), **({} if self.metric == "loss" else {"loss": self.metric})} or None


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
