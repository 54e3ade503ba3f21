"""Tells a table of size and loss alone, which gives a law in N, from one whose D was not recognised."""

import re
from collections.abc import Iterable

import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.points.schema import words_of
from sl_tracker.points.table import usable
from sl_tracker.sources.cells import Sheet
from sl_tracker.sources.headers import column_flag, likely_counts

# These patterns match the end of a header's words, joined by spaces.
_STEPS = (
    r"(^|(num|n|total|max|train|training|global) )(steps|iters|iterations|updates)",
    r"^((global|train global) )?(step|iter|iteration)",
)
_TOKENS_A_STEP = (r"batch tokens", r"tokens per (step|batch|iter)")
_BATCH = (r"^batch size", r"(global|total|effective) batch( size)?", r"batch size|^bs")
_CONTEXT = (r"(seq|sequence|context|ctx) ?(len|length)|block size|^context|^n ctx",)
_MULTIPLIERS = r"accum\w*( steps)?|world size|(num|n) (gpus|devices)"
_AMOUNTS = r"epochs?|(data|dataset) (fraction|frac|percent)|tokens per param\w*|multiplier"


def has_tokens(points: pd.DataFrame) -> bool:
    return bool(usable(points)["tokens"].notna().any()) or usable(points).empty


def require_tokens_if_implied(points: pd.DataFrame) -> None:
    """Refuse a table without D if its other columns show that the runs had different amounts of data."""
    if has_tokens(points):
        return
    rows = usable(points)
    numbers = [str(name) for name in rows.select_dtypes("number") if rows[name].notna().any()]
    varying = [name for name in numbers if rows[name].nunique() > 1]
    others = [str(name) for name in rows if name not in ("name", "run", "params")]
    counts = likely_counts(Sheet(rows), "tokens", others)
    if signs := counts or list(filter(None, (_first(varying, [each]) for each in (*_STEPS, _AMOUNTS)))):
        raise missing_tokens(points, f", though it has {signs[0]!r}")


def missing_tokens(points: pd.DataFrame, sign: str = "") -> InputError:
    """Give the error that says how to supply D."""
    numbers = [str(name) for name in points.select_dtypes("number")]
    counts = likely_counts(Sheet(points), "tokens", [str(name) for name in points])
    formula = counts[0] if counts else tokens_formula(numbers)
    example = column_flag("tokens", formula or "NAME")
    return InputError(
        f"the table has no column for tokens (such as tokens or D, or flops to work them out from){sign}. "
        f"Give them with {example} (columns= in Python), which takes a column, a formula or a constant. "
        "If the runs were all trained alike, --law params fits a law in N alone"
    )


def tokens_formula(keys: Iterable[str]) -> str:
    """Suggest the product of these keys that gives D, with a word in capitals for any part that is absent."""
    keys = list(keys)
    if not (steps := _first(keys, _STEPS)):
        return ""
    batch, context = _first(keys, _BATCH), _first(keys, _CONTEXT)
    if per_step := _first(keys, _TOKENS_A_STEP):
        return f"{steps}*{per_step}"
    if not batch:
        return f"{steps}*TOKENS_IN_A_STEP"
    is_whole = re.search("global|total|effective", batch.lower())
    multipliers = [] if is_whole else [key for key in keys if _first([key], [_MULTIPLIERS])]
    return "*".join([steps, batch, *multipliers, context or "CONTEXT"])


def _first(keys: Iterable[str], patterns: Iterable[str]) -> str:
    matches = (
        key for pattern in patterns for key in keys if re.search(rf"({pattern})$", " ".join(words_of(key)))
    )
    return next(matches, "")
