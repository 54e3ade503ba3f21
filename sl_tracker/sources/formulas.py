"""The formulas and constants that `--column` takes, which read alike for a table and for runs."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.limits import MAX_FORMULA_OPERATORS
from sl_tracker.points.sizes import parse_number

# Gives a key's number, or its column of numbers, and None if there is no such key.
LookUp = Callable[[str], Any]

# From the loosest binding to the tightest.
_OPERATORS: tuple[Mapping[str, np.ufunc], ...] = (
    {"+": np.add, "-": np.subtract},
    {"*": np.multiply, "/": np.divide},
    {"^": np.power},
)
_FUNCTIONS: Mapping[str, np.ufunc] = {"": np.positive, "log": np.log, "exp": np.exp}


def split_choices(columns: Mapping[str, str | None] | None) -> tuple[dict[str, str], list[str]]:
    """Split the user's `columns` into what each of our names is read from, and the columns to ignore."""
    given = dict(columns or {})
    chosen = {ours: str(theirs) for ours, theirs in given.items() if theirs not in (None, "")}
    return chosen, [name for name in given if name not in chosen]


def evaluate(formula: str, look_up: LookUp) -> Any:
    """Work out a key, a constant, or arithmetic on them such as "steps*batch_size*1024".

    Keys may hold slashes, dashes and brackets, so text is cut at an operator only if it is no key itself and
    both sides have a value. The result is None if a key is missing.
    """
    if (whole := look_up(formula)) is not None:
        return whole
    if len(re.findall(r"[-+*/^(]", formula)) > MAX_FORMULA_OPERATORS:
        raise InputError(f"a formula may have {MAX_FORMULA_OPERATORS} operators, unlike {formula[:60]!r}…")
    if formula.count(">=") == 1:
        key, _, least = map(str.strip, formula.partition(">="))
        left = evaluate(key, look_up)
        right = evaluate(least, look_up) if math.isnan(as_time(least)) else as_time(least)
        return None if left is None or right is None else np.heaviside(left - right, 1)

    @cache
    def value(text: str) -> Any:
        if (found := look_up(text)) is not None or (found := constant(text)) is not None:
            return found
        for operators in _OPERATORS:
            for at in (at for at in reversed(range(len(text))) if text[at] in operators):
                left = value(text[:at].strip())
                if left is not None and (right := value(text[at + 1 :].strip())) is not None:
                    return operators[text[at]](left, right)
        call = re.fullmatch(r"(log|exp|) ?\((.*)\)", text)
        return _FUNCTIONS[call[1]](inner) if call and (inner := value(call[2].strip())) is not None else None

    with np.errstate(all="ignore"):
        return value(formula.replace("**", "^").strip())


def missing_key(formula: str, look_up: LookUp) -> str:
    """Name the part of a formula that has no value, or give "" if all have one."""
    if quoted_text(formula) is not None or evaluate(formula, look_up) is not None:
        return ""
    parts = filter(
        None,
        map(
            str.strip,
            re.split(r"(?<!\de)[+]|>=|[*^()]|\b(?:log|exp)\(| [-/] |(?<=\))[-/]|[-/](?=[\d(])", formula),
        ),
    )
    return next((part for part in parts if evaluate(part, look_up) is None), formula)


def quoted_text(formula: str) -> str | None:
    """Give the text of a constant such as 'c4'. The quotes tell it from a mistyped key."""
    found = re.fullmatch(r"""(['"])(.*)\1""", formula)
    return found[2] if found else None


@lru_cache(maxsize=4096)
def constant(text: str) -> float | None:
    if text.lower() in ("true", "false"):
        return float(text.lower() == "true")
    with suppress(InputError):
        return parse_number(text)
    return None


def as_number(value: object) -> float | None:
    """Read a run's value for a formula. It is NaN if it holds no number, and None if it is absent."""
    if isinstance(value, str):
        parsed = constant(value) if math.isnan(as_time(value)) else as_time(value)
        return to_float(value) if parsed is None else parsed
    return None if value is None else float(value) if isinstance(value, int | float) else math.nan


@lru_cache(maxsize=4096)
def as_time(text: str) -> float:
    """Read a date, with or without a time of day, as seconds since 1970. Any other text gives NaN."""
    if re.match(r"\d{4}([-/])\d\d?\1\d|\d\d?([-/.])\d\d?\2\d{4}|(\w{3,9} \d\d?|\d\d? \w{3,9}),? \d{4}", text):
        with suppress(ValueError):
            return float(pd.to_datetime(text, format="mixed", utc=True).timestamp())
    return math.nan


def as_times(texts: Collection[str]) -> np.ndarray:
    """Read a column of dates. One such as 28/03/2026 shows that the day comes first in all of them."""
    date = re.compile(r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4})")
    if any(int(found[1]) > 12 for found in map(date.match, texts) if found):
        texts = [date.sub(r"\3-\2-\1", text) for text in texts]
    return np.array([as_time(text) for text in texts])


def to_float(text: str | None) -> float:
    try:
        return math.nan if text is None else float(text)
    except ValueError:
        return math.nan
