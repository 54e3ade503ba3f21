"""What a plan is asked for. Every number may be text such as "7B"."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.planning.amounts import Amount, plain_count, positive, positives

REPETITIONS = ("fitted", "published")
BUDGETS = ("flops", "hours", "dollars")
GOALS = ("loss", "score", "match")
_NUMBERS = (
    *BUDGETS,
    "loss",
    "max_params",
    "tokens_per_param",
    "unique_tokens",
    "max_epochs",
    "quality",
    "within",
)


@dataclass(frozen=True)
class Request:
    # Budgets; the tightest holds. `hours` is wall-clock time on `gpus`.
    flops: float | None = None
    hours: float | None = None
    dollars: float | None = None
    # Goals: a loss, {name: score}, or the (params, tokens) of a model to equal.
    loss: float | None = None
    score: Mapping[str, float] | None = None
    match: tuple[float, ...] | None = None
    # What is known of the score; see `fit_score`.
    chance: float | None = None
    score_ceiling: float | None = None
    steps: int | None = None
    # The model's shape. `params` holds the sizes to choose among.
    params: tuple[float, ...] | None = None
    max_params: float | None = None
    tokens_per_param: float | None = None
    served_tokens: float = 0.0
    # The data. `quality` is what one token is worth against those that the law was fitted on.
    unique_tokens: float | None = None
    max_epochs: float | None = None
    repetition: str | None = None
    quality: float = 1.0
    # The extra loss that bounds the valley.
    within: float = 0.01
    # The hardware: see `cluster_for`.
    gpu: Amount | None = None
    gpus: Amount | None = None
    mfu: Amount | None = None
    price: Amount | None = None

    @property
    def max_tokens(self) -> float:
        return (self.unique_tokens or np.inf) * (self.max_epochs or np.inf)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Request":
        values = {name: value for name, value in given.items() if value is not None}
        if unknown := [name for name in values if name not in cls.__dataclass_fields__]:
            raise InputError(f"plan has no {unknown[0]!r}; it takes {', '.join(cls.__dataclass_fields__)}")
        served = values.pop("served_tokens", 0)
        if (isinstance(served, Iterable) and not isinstance(served, str)) or served not in (0, "0"):
            values["served_tokens"] = positive("served_tokens", served)
        values |= {name: positive(name, values[name]) for name in _NUMBERS if name in values}
        values |= {name: positives(name, values[name]) for name in ("params", "match") if name in values}
        return cls(**values)

    def __post_init__(self) -> None:
        goals = [name for name in GOALS if getattr(self, name) is not None]
        if not goals and all(getattr(self, name) is None for name in BUDGETS):
            raise InputError(
                "a plan needs a budget (flops, gpus with hours, or dollars) or a goal (loss, score or match)"
            )
        if len(goals) > 1:
            raise InputError(f"a plan has one goal, not {' and '.join(goals)}")
        if self.score is None and (self.chance, self.score_ceiling, self.steps) != (None, None, None):
            raise InputError("chance, score_ceiling and steps describe a target score; give score too")
        if self.hours is not None and self.gpus is None:
            raise InputError("hours is wall-clock time, so it needs gpus; for GPU-hours give gpus=1")
        if self.match is not None and len(self.match) != 2:
            raise InputError("match is the params and the tokens of one model, such as 70B and 1.4T")
        if self.score is not None and (not isinstance(self.score, Mapping) or len(self.score) != 1):
            raise InputError(f"score is one name and its target, such as {{'mmlu': 0.6}}, not {self.score!r}")
        self._check_limits()

    def _check_limits(self) -> None:
        if self.repetition not in (None, *REPETITIONS):
            raise InputError(f"repetition must be {' or '.join(REPETITIONS)}, not {self.repetition!r}")
        if self.unique_tokens is None and (self.max_epochs or self.repetition):
            raise InputError(
                "max_epochs and repetition describe a limited corpus, so they need unique_tokens"
            )
        for name in ("params", "max_params", "unique_tokens", "match"):
            if (value := getattr(self, name)) is not None:
                plain_count(name, *np.ravel(value))
        if (self.tokens_per_param or 1) > self.max_tokens:
            raise InputError(f"{self.max_tokens:g} tokens in all are too few for any model at this ratio")
        if self.params and self.max_params and min(self.params) > self.max_params:
            raise InputError(f"every size in params is above max_params, which is {self.max_params:g}")
