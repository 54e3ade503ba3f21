"""Catches sizes that were written in millions or billions without saying so, in any source.

Such sizes fit well, and then give a plan that is a million times too small. Each check looks for something
that no real study has, so tiny models and small sets of images pass.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np

from sl_tracker.points.table import Arrays
from sl_tracker.sources.headers import column_flag

# Real studies stay far inside these ranges, which apply to the median of a whole table.
_TOKENS_PER_PARAM = (1e-4, 5e5)
_FLOPS_OVER_6ND = (1e-3, 5e5)
# The largest model, and the longest run on text, have at least this many parameters or tokens.
_FEWEST = 2000
_FEWEST_SAMPLES = 500
# Values of one column that are this many times apart may be in different units.
_GAP = 1e4
# The units that each size may be in, and the value above which it surely is not in one.
UNITS = {
    "params": {1e3: "k", 1e6: "M", 1e9: "B"},
    "tokens": {1e3: "k", 1e6: "M", 1e9: "B", 1e12: "T"},
    "flops": {1e9: "1e9", 1e12: "1e12", 1e15: "1e15", 1e18: "1e18", 1e21: "1e21"},
}
_SURELY_WHOLE = {"params": 1e6, "tokens": 2e7, "flops": 1e14}
# The likeliest units are those that bring a study nearest to these.
_USUAL_PARAMS, _USUAL_RATIO = 3e8, 20


class SuspectUnit(NamedTuple):
    """A size that cannot be meant as written: its column, its row, and the evidence as a clause.

    `units` holds the likeliest unit of each whole column that needs one. It is empty if no units would do.
    """

    column: str
    row: int
    evidence: str
    units: Mapping[str, float]

    def flags(self, keys: Mapping[str, str]) -> str:
        """Give the flags that state those units, for sizes that were read from these keys."""
        formulas = {name: f"{keys[name]}*1e{np.log10(unit):.0f}" for name, unit in self.units.items()}
        return " ".join(column_flag(name, formula) for name, formula in formulas.items())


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
    sizes = {name: table[name][rows] for name in UNITS}
    open_to_doubt = [name for name in UNITS if name in given and name not in stated]
    # Where FLOPs are given, they are a better check on the tokens than the ratio to the parameters is.
    for name, position, evidence in _suspects(sizes, is_text and "flops" not in given):
        column = name if name in given or "flops" not in given else "flops"
        if column in open_to_doubt:
            units = _likeliest_units(sizes, given, open_to_doubt)
            return SuspectUnit(column, rows[position], evidence, units if column in units else {})
    return None


def _likeliest_units(
    sizes: Mapping[str, np.ndarray], given: Collection[str], open_to_doubt: Collection[str]
) -> dict[str, float]:
    names = [name for name in open_to_doubt if sizes[name].max() < _SURELY_WHOLE[name]]
    if _is_not_total(sizes) and "flops" in names:
        names.remove("flops")
    middle = {name: float(np.median(np.log(values))) for name, values in sizes.items() if name in given}

    def oddness(units: tuple[float, ...]) -> float:
        logs = middle | {name: middle[name] + np.log(unit) for name, unit in zip(names, units, strict=True)}
        work = logs.get("flops", np.nan) - np.log(6)
        size = logs.get("params", work - logs.get("tokens", np.nan))
        data = logs.get("tokens", work - size)
        excess = np.nan if _is_not_total(sizes) else work - size - data
        gaps = [size - np.log(_USUAL_PARAMS), data - size - np.log(_USUAL_RATIO), 3 * excess]
        return float(np.nansum(np.square(gaps)))

    best = min(product(*((1.0, *UNITS[name]) for name in names)), key=oddness)
    return {name: unit for name, unit in zip(names, best, strict=True) if unit > 1}


def _is_not_total(sizes: Mapping[str, np.ndarray]) -> bool:
    """Tell whether the FLOPs fail to grow with the tokens, as those of a step, a token or a second do."""
    data = np.log(sizes["tokens"])
    excess = np.log(sizes["flops"] / sizes["params"]) - data
    return bool(np.ptp(data) > 1 and np.cov(data, excess)[0, 1] < -0.6 * np.var(data, ddof=1))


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
    # Models of a few hundred parameters are not trained on text, and true counts are not round numbers.
    is_round = not (params % 10).any() and not (tokens % 100).any() and tokens.max() < 1e6
    is_tiny = (params.min() < 500 or is_round) and params.max() < 2e5
    if is_text and is_tiny and tokens.max() < _SURELY_WHOLE["tokens"]:
        yield "params", int(params.argmin()), f"no run has more than {tokens.max():,.0f} tokens either"
    ratio = float(np.median(tokens / params))
    if ratio > _TOKENS_PER_PARAM[1] and params.max() < 1e6:
        yield "params", 0, f"it makes {ratio:.2g} tokens per parameter"
    if ratio < _TOKENS_PER_PARAM[0] and tokens.max() < 1e6 and is_text:
        yield "tokens", 0, f"it makes {ratio:.2g} tokens per parameter"
    excesses = sizes["flops"] / params / tokens / 6
    excess = float(np.median(excesses))
    if excess < _FLOPS_OVER_6ND[0] or (excess < 0.2 and _is_not_total(sizes)):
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
