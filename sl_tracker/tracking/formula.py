"""A number read from a run: one of its keys, or a sum of products such as "max_steps*batch_size*1024"."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

from mlflow.entities import Run

from sl_tracker.errors import InputError
from sl_tracker.points.sizes import parse_number
from sl_tracker.tracking.rows import number
from sl_tracker.tracking.schedule import last_step

LAST_STEP = "step"
_PLUS = re.compile(r"(?<!\d[eE])\+")


def lookup(run: Run, key: str) -> str | float | None:
    """Metrics come before params, and those before tags; "params.KEY" and the like choose one."""
    places: dict[str, Mapping[str, str | float]] = {
        "metrics": run.data.metrics,
        "params": run.data.params,
        "tags": run.data.tags,
    }
    place, _, bare = key.partition(".")
    for values in places.values():
        if key in values:
            return values[key]
    if bare in places.get(place, ()):
        return places[place][bare]
    return float(last_step(run)) if key == LAST_STEP else _constant(key)


@lru_cache(maxsize=256)
def terms(formula: str) -> tuple[tuple[str, ...], ...]:
    """MLflow allows neither + nor * in a key."""
    return tuple(tuple(factor.strip() for factor in term.split("*")) for term in _PLUS.split(formula))


def missing_keys(run: Run, formula: str) -> list[str]:
    return [key for term in terms(formula) for key in term if lookup(run, key) is None]


def evaluate(run: Run, formula: str) -> float:
    """NaN where a key is missing or holds no number."""
    return sum(math.prod(_as_number(lookup(run, key)) for key in term) for term in terms(formula))


def _as_number(value: str | float | None) -> float:
    if isinstance(value, str):
        parsed = _constant(value)
        return number(value) if parsed is None else parsed
    return math.nan if value is None else value


@lru_cache(maxsize=4096)
def _constant(text: str) -> float | None:
    if text.lower() in ("true", "false"):
        return float(text.lower() == "true")
    with suppress(InputError):
        return parse_number(text)
    return None
