"""Tells a table of size and loss alone, which gives a law in N, from one whose D was not recognised."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.points.factors import is_setting
from sl_tracker.points.origins import header_of, origins_of
from sl_tracker.points.schema import table_columns, words_of
from sl_tracker.points.table import usable
from sl_tracker.sources.cells import Sheet, read_counts
from sl_tracker.sources.headers import column_flag, likely_counts, match_header

# These patterns match the end of a header's words, joined by spaces.
_STEPS = (
    r"(^|\b(num|n|total|max|train|training|global) )(steps|iters|iterations|updates)",
    r"^((global|train global) )?(step|iter|iteration)",
)
_TOKENS_A_STEP = (r"batch tokens", r"tokens per (step|batch|iter)")
_BATCH = (
    r"(global|total|effective) (train )?batch( size)?",
    r"^batch size",
    r"batch size|^bs|^batch( seqs)?",
)
_CONTEXT = (r"(seq|sequence|context|ctx) ?(len|length)|block size|^context|^n ctx",)
_ACCUMULATION = r"accum\w*( steps| grad batches)?"
_DEVICES = r"world size|(^|(num|n) )(gpus|devices)|n gpu"
_RESULTS = r"acc|accuracy|score|reward|f1|em|pass \d+"
# A batch this large is counted in tokens.
_MOST_SEQUENCES = 2**15
_LEAST_TOKENS, _MOST_TOKENS = 1e5, 1e15
_AMOUNTS = r"epochs?|(data|dataset) (fraction|frac|percent)|tokens per param\w*|multiplier"


def has_tokens(points: pd.DataFrame) -> bool:
    return bool(usable(points)["tokens"].notna().any()) or usable(points).empty


def require_tokens_if_implied(points: pd.DataFrame) -> None:
    """Refuse a table without D if its other columns show that the runs had different amounts of data."""
    if has_tokens(points):
        return
    rows = usable(points)
    varying = [str(name) for name in rows.select_dtypes("number") if rows[name].nunique() > 1]
    others = [str(name) for name in rows if name not in ("name", "run", "params")]
    named = list(filter(None, (_first(varying, [each]) for each in (*_STEPS, _AMOUNTS))))
    if signs := likely_counts(Sheet(rows), "tokens", others) or named or list(_amounts_of_data(rows)):
        raise missing_tokens(points, f", though it has {signs[0]!r}")


def missing_tokens(points: pd.DataFrame, sign: str = "") -> InputError:
    """Give the error that says how to supply D."""
    numbers = points.select_dtypes("number").max().dropna()
    counts = likely_counts(Sheet(points), "tokens", [str(name) for name in points])
    formulas = dict.fromkeys(counts[:1], "") or tokens_formulas(
        {header_of(points, str(name)): value for name, value in numbers.items()}
    )
    for name, largest in list(_amounts_of_data(usable(points)).items())[: not formulas]:
        formulas = _amount_formulas(name, largest, origins_of(points).get("params", "params"))
    flags = [f"{column_flag('tokens', each)} {case}".strip() for each, case in formulas.items()]
    return InputError(
        f"the table has no column for tokens (such as tokens or D, or flops to work them out from){sign}. "
        f"Give them with {', or '.join(flags) or column_flag('tokens', 'NAME')} (columns= in Python). "
        "The flag takes a column, a formula or a constant. "
        "If the runs were all trained alike, --law params fits a law in N alone"
    )


def _amounts_of_data(rows: pd.DataFrame) -> dict[str, float]:
    """Find the unknown columns that act like D, with their largest values, the largest first.

    Such a column varies widely among the runs of one size, and their loss falls as it grows.
    """
    found = {}
    for name in map(str, rows):
        if table_columns([name]) or match_header(name) or is_setting(name) or _first([name], [_RESULTS]):
            continue
        values = read_counts(rows[name], "").values
        known = (values > 0) & np.isfinite(values) & (rows["loss"] > 0).to_numpy()
        logs = pd.DataFrame(np.log([values[known], rows["loss"].to_numpy(float)[known]]).T)
        amount, loss = (logs - logs.groupby(rows["params"].to_numpy()[known]).transform("mean")).to_numpy().T
        is_wide = known.sum() > 3 and np.ptp(amount) > np.log(1.9) and np.ptp(loss) > 0.01
        if is_wide and np.corrcoef(amount, loss)[0, 1] < -0.8:
            found[name] = float(values[known].max())
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def _amount_formulas(name: str, largest: float, params: str) -> dict[str, str]:
    if largest > _MOST_TOKENS:
        return {f"{name}/(6*{params})": "if it counts FLOPs"}
    if largest >= _LEAST_TOKENS:
        return {name: ""}
    formulas = {f"{name}*1e9": "if it counts billions", f"{name}*{params}": "if it is tokens per parameter"}
    if _first([name], [r"tpp|ratio|per param\w*|multiplier"]):
        return dict(list(formulas.items())[1:])
    return dict(list(formulas.items())[: 1 if "tok" in name.lower() else 2])


def tokens_formulas(values: Mapping[str, float]) -> dict[str, str]:
    """Suggest the products of these keys that could give D, each with the case in which it is right.

    `values` holds a value of each key. A word in capitals stands for any part that is absent.
    """
    keys = list(values)
    if not (steps := _first(keys, _STEPS)):
        return {}
    if per_step := _first(keys, _TOKENS_A_STEP):
        return {f"{steps}*{per_step}": ""}
    if not (batch := _first(keys, _BATCH)):
        return {f"{steps}*TOKENS_IN_A_STEP": ""}
    context = [_first(keys, _CONTEXT) or "CONTEXT"]
    if values[batch] >= _MOST_SEQUENCES:
        context = []
    accumulation, devices = _first(keys, [_ACCUMULATION]), _first(keys, [_DEVICES])
    whole = "*".join([steps, batch, *context])
    in_parts = "*".join(filter(None, [steps, batch, accumulation, devices, *context]))
    if re.search("global|total|effective", batch.lower()):
        return {whole: ""}
    if devices and not re.search("micro|device|gpu|local", batch.lower()):
        return {whole: f"if {batch!r} is the whole batch", in_parts: "if it is per device"}
    return {in_parts: ""}


def _first(keys: Iterable[str], patterns: Iterable[str]) -> str:
    matches = (
        key for pattern in patterns for key in keys if re.search(rf"({pattern})$", " ".join(words_of(key)))
    )
    return next(matches, "")
