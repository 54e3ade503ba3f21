"""What a plan is asked for, parsed and checked once. Every number may be text such as "7B"."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd

from sl_tracker.curves.schedules import Schedule
from sl_tracker.errors import InputError, refuse_unknown
from sl_tracker.fitting.at_inputs import read_values
from sl_tracker.fitting.repeated_data import check_repetition
from sl_tracker.limits import MAX_CANDIDATES, MAX_SIZE
from sl_tracker.planning.schedule import SCHEDULES
from sl_tracker.points.schedules import DECAY_SHAPES, corners_of, schedule_text
from sl_tracker.points.sizes import parse_size
from sl_tracker.sources.formulas import to_float

Amount = float | str
# A count of parameters or tokens below this must have been meant in millions or billions.
_SMALLEST_COUNT = 100
# These take no suffix, since "30m" would be read as thirty million hours. Each has an example.
_NOT_SIZES = {
    "hours": "0.5 or 72",
    "mfu": "0.4",
    "price": "2.5",
    "loss": "2.1",
    "within": "0.01",
    "quality": "0.5",
    "lr": "3e-3",
}
_BARE = re.compile(r"[-+\d.,eE\s]+")

BUDGET_KEYWORDS = ("flops", "hours", "dollars")
GOAL_KEYWORDS = ("loss", "score", "match")
INPUT_KEYWORDS = ("at", "bounds", "domain_tokens", "max_total_params", "extrapolate")
RECIPE_KEYWORDS = ("vocabulary", "context", "tokens_per_step", "warmup_steps")
SCHEDULE_KEYWORDS = ("schedule", "decay", "decay_shape", "decay_floor")
HARDWARE_KEYWORDS = ("gpu", "gpus", "mfu", "price")
_NUMBERS = (
    *BUDGET_KEYWORDS,
    "loss",
    "max_params",
    "max_total_params",
    "tokens_per_param",
    "unique_tokens",
    "max_epochs",
    "quality",
    "within",
)


def read_amount(name: str, value: Any) -> float:
    if name in _NOT_SIZES and isinstance(value, str) and not _BARE.fullmatch(value):
        raise InputError(f"{name} is a number with no unit, such as {_NOT_SIZES[name]}, not {value!r}")
    try:
        number = parse_size(value)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if not 1 / MAX_SIZE <= number <= MAX_SIZE:
        raise InputError(f"{name} must lie between {1 / MAX_SIZE:g} and {MAX_SIZE:g}, not {value!r}")
    return number


def check_count(name: str, *values: float) -> None:
    if min(values) < _SMALLEST_COUNT:
        raise InputError(f"{name} is a plain count, such as 7e9 or 7B, not {min(values):g}")


def read_amounts(name: str, values: Amount | Iterable[Amount]) -> tuple[float, ...]:
    """Read one amount or several, in the order given."""
    several = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not 0 < len(several) <= MAX_CANDIDATES:
        raise InputError(f"{name} takes 1 to {MAX_CANDIDATES:,} values, not {len(several):,}")
    return tuple(read_amount(name, value) for value in several)


def read_whole_number(name: str, value: Any, least: int = 1) -> int:
    is_zero = isinstance(value, int | str) and str(value) == "0"
    number = 0.0 if is_zero else read_amount(name, value)
    if not number.is_integer() or number < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(number)


def read_recipe_numbers(given: Mapping[str, Any]) -> dict[str, int]:
    """Read those of `RECIPE_KEYWORDS` that are given."""
    numbers = {
        name: read_whole_number(name, given[name], least=int(name != "warmup_steps"))
        for name in RECIPE_KEYWORDS
        if given.get(name) is not None
    }
    if ("vocabulary" in numbers) != ("context" in numbers):
        raise InputError("the built-in transformer needs both vocabulary and context")
    if numbers.get("tokens_per_step", 0) % numbers.get("context", 1):
        raise InputError(
            f"tokens_per_step must be a whole number of sequences of {numbers['context']:,} tokens, "
            f"not {numbers['tokens_per_step']:,}"
        )
    return numbers


def read_sizes(sizes: Amount | Iterable[Amount] | Mapping[Any, Amount]) -> dict[Any, float]:
    """Read the models that a user can build, by name. In a list, each is SIZE or NAME=SIZE."""
    if not isinstance(sizes, Mapping):
        several = sizes if isinstance(sizes, Iterable) and not isinstance(sizes, str) else [sizes]
        parts = [each.rpartition("=") if isinstance(each, str) else ("", "", each) for each in several]
        values = read_amounts("sizes", [size for *_, size in parts])
        pairs = {(name or f"{size:.0f}", size) for (name, *_), size in zip(parts, values, strict=True)}
    else:
        pairs = set(zip(sizes, read_amounts("sizes", sizes.values()), strict=True))
    counts = dict(sorted(pairs, key=lambda pair: pair[1]))
    check_count("sizes", *counts.values())
    if min(len(set(counts.values())), len(set(map(str, counts)))) < len(pairs):
        raise InputError("no two sizes may have the same name or the same number of parameters")
    return counts


def _read_schedule(given: Mapping[str, Any]) -> dict[str, Any]:
    """Read those of `SCHEDULE_KEYWORDS` that are given."""
    read = {name: given[name] for name in SCHEDULE_KEYWORDS if name in given}
    for name in read.keys() & {"decay", "decay_floor"}:
        share = read[name] = to_float(str(read[name]))
        if not (0 < share <= 1 if name == "decay" else 0 <= share < 1):
            raise InputError(f"{name} is a share between 0 and 1, such as 0.1, not {given[name]!r}")
    refuse_unknown([str(read.get("decay_shape", "sqrt"))], DECAY_SHAPES, "there is no decay_shape")
    schedule = read.get("schedule", "wsd")
    if not isinstance(schedule, str):
        rates = Schedule.of(schedule)
        steps = np.unique(np.r_[np.floor(rates.steps), np.ceil(rates.steps)].clip(1, rates.length))
        schedule = read["schedule"] = schedule_text(steps, rates.at(steps))
    elif schedule not in SCHEDULES and ":" not in schedule:
        raise InputError(f"schedule is one of {', '.join(SCHEDULES)} or a list of rates, not {schedule!r}")
    elif schedule not in SCHEDULES:
        Schedule(*corners_of(schedule))
    taken = {"wsd": SCHEDULE_KEYWORDS}.get(
        schedule, ("schedule", "decay_floor")[: 1 + (schedule in SCHEDULES)]
    )
    if unused := sorted(read.keys() - taken):
        raise InputError(f"{unused[0]} describes a WSD schedule, and this schedule has a decay of its own")
    return read


def _read_value(name: str, given: Any) -> float:
    if len(values := read_values(name, given)) > 1:
        raise InputError(f"a plan is for one run, so it takes one value of {name}, not {len(values)}")
    return float(values[0])


def read_bounds(name: str, given: Any) -> tuple[float, float]:
    """Read a least and a most value. Either may be None or empty, and text has a colon between them."""
    ends = given.split(":") if isinstance(given, str) else given
    if not isinstance(ends, list | tuple) or len(ends) != 2:
        raise InputError(
            f"the bounds of {name} are a least and a most value, such as (0, 0.3) or 0:0.3, not {given!r}"
        )
    low, high = (
        side if end in (None, "", side) else _read_value(name, end)
        for end, side in zip(ends, (-np.inf, np.inf), strict=True)
    )
    if low > high:
        raise InputError(f"the bounds of {name} must be in order, and {low:g} is above {high:g}")
    return low, high


@dataclass(frozen=True)
class PlanRequest:
    """The keywords of `sl_tracker.plan`, which describes them, passed inward as one object."""

    flops: float | None = None
    hours: float | None = None
    dollars: float | None = None
    loss: float | None = None
    score: Mapping[str, float] | None = None
    match: tuple[float, ...] | None = None
    chance: float | None = None
    score_ceiling: float | None = None
    steps: int | None = None
    params: tuple[float, ...] | None = None
    max_params: float | None = None
    tokens_per_param: float | None = None
    served_tokens: float = 0.0
    unique_tokens: float | None = None
    max_epochs: float | None = None
    repetition: str | None = None
    quality: float = 1.0
    within: float = 0.01
    gpu: Amount | None = None
    gpus: Amount | None = None
    mfu: Amount | None = None
    price: Amount | None = None
    at: Mapping[str, float] | None = None
    bounds: Mapping[str, tuple[float, float]] | None = None
    domain_tokens: Mapping[str, float] | None = None
    max_total_params: float | None = None
    extrapolate: bool = False
    sizes: Mapping[Any, float] | None = None
    vocabulary: int | None = None
    context: int | None = None
    tokens_per_step: int | None = None
    warmup_steps: int | None = None
    # One of SCHEDULES, or the corners of a list of rates.
    schedule: str | None = None
    decay: float | None = None
    decay_shape: str | None = None
    decay_floor: float | None = None

    @property
    def max_tokens(self) -> float:
        return (self.unique_tokens or np.inf) * (self.max_epochs or np.inf)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "PlanRequest":
        """Read keywords, flags or a settings file. None stands for the default."""
        values = {name: value for name, value in given.items() if value is not None}
        refuse_unknown(values, cls.__dataclass_fields__, "plan has no")
        served = values.pop("served_tokens", 0)
        if (isinstance(served, Iterable) and not isinstance(served, str)) or served not in (0, "0"):
            values["served_tokens"] = read_amount("served_tokens", served)
        values |= {name: read_amount(name, values[name]) for name in _NUMBERS if name in values}
        values |= {name: read_amounts(name, values[name]) for name in ("params", "match") if name in values}
        values |= read_recipe_numbers(values) | _read_schedule(values)
        if "sizes" in values:
            values["sizes"] = read_sizes(values["sizes"])
            offered = tuple(values["sizes"].values())
            if values.setdefault("params", offered) != offered:
                raise InputError("sizes and params both say which models you can build; give one of them")
        for name, read in (("at", _read_value), ("bounds", read_bounds), ("domain_tokens", read_amount)):
            if name in values:
                if not isinstance(values[name], Mapping | pd.DataFrame):
                    raise InputError(
                        f"{name} maps the names of inputs to values, and is not {values[name]!r}"
                    )
                values[name] = {str(key): read(str(key), each) for key, each in values[name].items()} or None
        return cls(**values)

    @property
    def given(self) -> dict[str, Any]:
        """The keywords that differ from their defaults."""
        return {
            each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default
        }

    @property
    def has_goal(self) -> bool:
        return not self.given.keys().isdisjoint(GOAL_KEYWORDS)

    @property
    def has_question(self) -> bool:
        """Whether there is a budget or a goal. An analysis adds its budget to a request that has neither."""
        return self.has_goal or not self.given.keys().isdisjoint(BUDGET_KEYWORDS)

    def at_budget(self, flops: float) -> "PlanRequest":
        """Keep the constraints, and put a budget in the place of the question."""
        question = (*BUDGET_KEYWORDS, *GOAL_KEYWORDS, "chance", "score_ceiling", "steps")
        kept = {name: value for name, value in self.given.items() if name not in question}
        return PlanRequest(flops=flops, **kept)

    def require_question(self) -> None:
        if not self.has_question:
            raise InputError(
                "a plan needs a budget (flops, gpus with hours, or dollars) or a goal (loss, score or match)"
            )

    def __post_init__(self) -> None:
        goals = [name for name in GOAL_KEYWORDS if getattr(self, name) is not None]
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
        check_repetition(self.repetition, self.unique_tokens)
        if self.max_epochs and self.unique_tokens is None and not self.domain_tokens:
            raise InputError(
                "max_epochs describes a limited corpus, so it needs unique_tokens or domain_tokens"
            )
        for name in ("params", "max_params", "max_total_params", "unique_tokens", "match"):
            if (value := getattr(self, name)) is not None:
                check_count(name, *np.ravel(value))
        if self.domain_tokens:
            check_count("domain_tokens", *self.domain_tokens.values())
        if not isinstance(self.extrapolate, bool):
            raise InputError(f"extrapolate is true or false, not {self.extrapolate!r}")
        if (self.tokens_per_param or 1) > self.max_tokens:
            raise InputError(f"{self.max_tokens:g} tokens in all are too few for any model at this ratio")
        if self.params and self.max_params and min(self.params) > self.max_params:
            raise InputError(f"every size in params is above max_params, which is {self.max_params:g}")
