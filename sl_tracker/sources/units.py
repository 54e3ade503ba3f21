"""Catches sizes that were written in millions or billions without saying so, in any source.

Such sizes fit well, and then give a plan that is a million times too small. Each check looks for something
that no real study has, so tiny models and small sets of images pass.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from sl_tracker.points.table import Arrays

# Real studies stay far inside these ranges, which apply to the median of a whole table.
_TOKENS_PER_PARAM = (1e-4, 5e5)
_FLOPS_OVER_6ND = (1e-3, 5e5)
# The largest model, and the longest run on text, have at least this many parameters or tokens.
_FEWEST = 2000
_FEWEST_SAMPLES = 500
# Values of one column that are this many times apart may be in different units.
_GAP = 1e4


class SuspectUnit(NamedTuple):
    """A size that cannot be meant as written: its column, its row, and the evidence as a clause."""

    column: str
    row: int
    evidence: str


def find_suspect_unit(
    table: Arrays, given: Collection[str], stated: Collection[str], is_text: bool
) -> SuspectUnit | None:
    """Find the first size among the usable rows that seems to be in another unit.

    Args:
        table: Holds params, tokens, flops and left_out.
        given: The sizes that the source supplied. The others were worked out from the FLOPs.
        stated: The sizes whose unit the user stated, which are taken as they are.
        is_text: Whether D is known to count tokens. Images may be far fewer than parameters.
    """
    rows = np.flatnonzero(table["left_out"] == "")
    if not rows.size:
        return None
    sizes = {name: table[name][rows] for name in ("params", "tokens", "flops")}
    # Where FLOPs are given, they are a better check on the tokens than the ratio to the parameters is.
    for name, position, evidence in _suspects(sizes, is_text and "flops" not in given):
        column = name if name in given else "flops"
        if column in given and column not in stated:
            return SuspectUnit(column, rows[position], evidence)
    return None


def _suspects(sizes: Mapping[str, np.ndarray], is_text: bool) -> Iterator[tuple[str, int, str]]:
    params, tokens = sizes["params"], sizes["tokens"]
    for name, least in (("params", _FEWEST), ("tokens", _FEWEST if is_text else _FEWEST_SAMPLES)):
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
    """Tell whether a wide gap separates the small values from the rest, unlike in a long ladder."""
    distinct = np.unique(values)
    return bool(((distinct[1:] > 1000 * distinct[:-1]) & (distinct[:-1] < _GAP)).any())
