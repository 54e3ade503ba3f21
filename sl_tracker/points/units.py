"""Catching sizes that were written in millions or billions without saying so.

Each check asks for something that no real study has, so tiny models and small image sets pass.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from sl_tracker.points.headers import unit_of
from sl_tracker.points.sheet import Sheet

_USUAL_UNIT = {"params": ("millions", "M"), "tokens": ("billions", "B"), "flops": ("units of 1e18", "1e18")}
# Real studies stay far inside these: the ratios are medians over whole tables.
_LEAST_LARGEST = {"params": 2000, "tokens": 500}
_TOKENS_PER_PARAM = (1e-4, 5e5)
_FLOPS_OVER_6ND = (1e-3, 5e5)
_GAP = 1e4


def unit_doubt(sheet: Sheet, found: Mapping[str, str], table: Mapping[str, np.ndarray]) -> str:
    """A message about the first size that cannot be meant as written, or an empty string."""
    rows = np.flatnonzero(table["left_out"] == "")
    if not rows.size:
        return ""
    sizes = {name: table[name][rows] for name in _USUAL_UNIT}
    # Images may be far fewer than parameters, and FLOPs, where given, are the better check.
    # A bare "d" is checked too, since it may be the model's width.
    data = found.get("tokens", "").lower()
    is_text = ("token" in data or data == "d") and "flops" not in found
    for name, position, why in _doubts(sizes, is_text):
        # Tokens that were worked out from FLOPs are only as right as those.
        column = name if name in found else "flops"
        if column in found and unit_of(found[column]) is None:
            header, row, (words, unit) = found[column], rows[position], _USUAL_UNIT[column]
            value = f"{table[column][row]:.6g}"
            example = f"{value}{unit}" if unit.isalpha() else "2.5e18"
            return (
                f"{sheet.place(row, header)}: {value} looks like a size in {words} or another unit, "
                f"as {why}. Write it in full or like {example}, or head the column '{header} ({unit})'; "
                f"if it is right as it stands, head it '{header} (count)'"
            )
    return ""


def _doubts(sizes: Mapping[str, np.ndarray], is_text: bool) -> Iterator[tuple[str, int, str]]:
    params, tokens = sizes["params"], sizes["tokens"]
    for name, least in _LEAST_LARGEST.items():
        values = sizes[name]
        smallest = int(values.argmin())
        if values[smallest] < _GAP and values[smallest] * _GAP < values.max() and _stands_apart(values):
            yield name, smallest, f"other rows have up to {values.max():.3g}"
        if values[smallest] < 1000 and values[smallest] % 1:
            yield name, smallest, f"{name} come in whole numbers"
        if values.max() < least:
            yield name, smallest, f"no row has even {least:,} {name}"
    ratio = float(np.median(tokens / params))
    if ratio > _TOKENS_PER_PARAM[1] and params.max() < 1e6:
        yield "params", 0, f"it makes {ratio:.2g} tokens per parameter"
    if ratio < _TOKENS_PER_PARAM[0] and tokens.max() < 1e6 and is_text:
        yield "tokens", 0, f"it makes {ratio:.2g} tokens per parameter"
    excesses = sizes["flops"] / params / tokens / 6
    excess = float(np.median(excesses))
    if excess < _FLOPS_OVER_6ND[0]:
        yield "flops", 0, f"the FLOPs are {excess:.2g} times 6 × params × tokens"
    if excess > _FLOPS_OVER_6ND[1] and min(params.max(), tokens.max()) < 1e6:
        name = "params" if params.max() < 1e5 else "tokens"
        yield name, 0, f"the FLOPs are {excess:.2g} times 6 × params × tokens"
    for row in np.flatnonzero(excesses * _GAP < excess)[:1]:
        yield "flops", row, f"the FLOPs are {excesses[row]:.2g} times 6 × params × tokens, unlike other rows"


def _stands_apart(values: np.ndarray) -> bool:
    """Whether the small values are cut off from the rest, as they are not in a ladder that is merely wide."""
    distinct = np.unique(values)
    return bool(((distinct[1:] > 1000 * distinct[:-1]) & (distinct[:-1] < _GAP)).any())
