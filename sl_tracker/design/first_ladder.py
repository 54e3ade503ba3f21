"""The first runs of a study, laid out to fit a budget.

Sizes double, and so do the budgets on each trunk. Small models are cheap to train far past the central ratio
of tokens to parameters, and that is what separates the exponent of N from that of D. No point costs more than
the largest size does at that ratio. One run of twice that size is held out to test the law.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from sl_tracker.design.jobs import trunk_tokens
from sl_tracker.design.suggestion import HOLD_OUT, RUN_COLUMNS, START, round_down
from sl_tracker.errors import InputError
from sl_tracker.fitting.surface import TokenCost
from sl_tracker.numerics import find_root
from sl_tracker.points.sizes import format_size
from sl_tracker.wording import format_flops

_SIZES = 6
# Four sizes show whether the law bends, and one more is held out.
_MIN_SIZES = 5
_MULTIPLES = 2.0 ** np.arange(-3, 4)
_BRANCHES = 5
_SMALLEST_MODEL = 100


def design_ladder(
    flops: float, ratio: float, cost: TokenCost, decay: float, sizes: Sequence[float] | None
) -> pd.DataFrame:
    """Choose the sizes for `flops` at `ratio` tokens per parameter, or the ratio if `sizes` are given."""
    doubling = 2.0 ** np.arange(_SIZES + 1)

    def total(params: np.ndarray, centre: float) -> float:
        return sum(cost(n).item() * trunk_tokens(budgets, decay) for n, budgets in _trunks(params, centre))

    if sizes is None:
        if (least := total(_SMALLEST_MODEL * doubling, ratio)) > flops:
            raise InputError(
                f"a ladder takes at least {format_flops(1.01 * least)} FLOPs, not {format_flops(flops)}"
            )
        smallest = find_root(
            lambda n: np.array(total(n * doubling, ratio) - flops), _SMALLEST_MODEL / 2, 1e20
        )
        params = round_down(smallest) * doubling
    else:
        params = np.unique(sizes)
        if len(params) < _MIN_SIZES:
            raise InputError(f"a ladder needs {_MIN_SIZES} sizes, one of them to hold out, not {len(params)}")
        if (ratio := flops / total(params, 1)) < 1:
            raise InputError(
                f"these sizes need {format_flops(1.01 * total(params, 1))} FLOPs even at one token "
                f"per parameter, not {format_flops(flops)}; give smaller sizes or a larger budget"
            )
    rows = []
    for n, exact in _trunks(params, ratio):
        budgets = [int(tokens) for tokens in round_down(np.maximum(exact, 1))]
        spent = cost(n).item() * trunk_tokens(budgets, decay)
        rows.append(
            (HOLD_OUT if n == params[-1] else START, format_size(n), n, budgets, budgets[-1], spent, np.nan)
        )
    return pd.DataFrame(rows, columns=RUN_COLUMNS)


def _trunks(params: np.ndarray, ratio: float) -> list[tuple[float, list[float]]]:
    trunks = []
    for n in params[:-1]:
        affordable = _MULTIPLES[1.01 * (params[-2] / n) ** 2 >= _MULTIPLES]
        trunks.append((n, list(ratio * n * affordable[-_BRANCHES:])))
    return [*trunks, (params[-1], [ratio * params[-1]])]
