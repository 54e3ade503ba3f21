"""Backtests hide the largest runs, fit the rest and measure the miss.

They say how far a forecast can be trusted.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from sl_tracker.fitting.sample import Sample
from sl_tracker.laws.forms import SCALES, Law
from sl_tracker.numerics import Array

REACHES = tuple(f"reach_{scale.column}" for scale in SCALES)

HOLDOUT_TEST = "largest size hidden"
BACKTEST_COLUMNS = ("test", "fitted", "hidden", *REACHES, "error", "bias", "baseline_error", "progress")
# A backtest that misses by more does not support a forecast at its reach.
TOLERATED_ERROR = 0.05

# A forecaster fits the first sample and predicts the loss of the second.
Forecaster = Callable[[Sample, Sample], Array]


class Backtest(NamedTuple):
    """One way to split a sample: the rows that are fitted, and those that are forecast."""

    name: str
    known: Sample
    hidden: Sample


def choose_backtests(sample: Sample, law: Law, pinned: int) -> list[Backtest]:
    # Where a ladder has gaps, several rules hide the same runs. That is one test, under the first name.
    splits = dict[bytes, tuple[str, np.ndarray, np.ndarray]]()
    for split in _splits(sample):
        splits.setdefault(np.array(split[1:]).tobytes(), split)
    return [
        Backtest(name, known, sample.where(hidden))
        for name, shown, hidden in splits.values()
        if shown.any() and not (known := sample.where(shown)).lack(law, pinned)
    ]


def score_backtests(tests: Sequence[Backtest], forecasts: Sequence[Array]) -> pd.DataFrame:
    rows = []
    for (name, known, target), forecast in zip(tests, forecasts, strict=True):
        errors = forecast / target.loss - 1
        progress = np.maximum(np.log(known.loss.min() / forecast), 0).mean()
        baseline = np.abs(_polynomial(known, target) / target.loss - 1).mean()
        reaches = [
            values.max()
            for values in reach_beyond(known, target.params, target.tokens, target.flops).values()
        ]
        misses = (np.abs(errors).mean(), errors.mean(), baseline)
        rows.append((name, len(known), len(target), *reaches, *misses, progress))
    return pd.DataFrame(rows, columns=list(BACKTEST_COLUMNS))


def run_backtests(sample: Sample, law: Law, pinned: int, forecaster: Forecaster) -> pd.DataFrame:
    tests = choose_backtests(sample, law, pinned)
    return score_backtests(tests, [forecaster(each.known, each.hidden) for each in tests])


def failed(backtests: pd.DataFrame) -> np.ndarray:
    return np.asarray(backtests["error"].to_numpy(float) > TOLERATED_ERROR)


def vouching(backtests: pd.DataFrame) -> np.ndarray:
    """Mark the backtests that held, with no failure at the same reach or nearer."""
    compute = backtests["reach_flops"].to_numpy(float)
    return np.asarray(compute < compute[failed(backtests)].min(initial=np.inf))


def supported_reach(backtests: pd.DataFrame) -> dict[str, float]:
    """Find the furthest reach in N, D and C that a backtest vouches for."""
    held = vouching(backtests)
    return {name: float(backtests[name].to_numpy(float)[held].max(initial=1.0)) for name in REACHES}


def holdout_error(backtests: pd.DataFrame) -> float:
    errors = backtests.loc[backtests["test"] == HOLDOUT_TEST, "error"]
    return float(errors.iloc[0]) if len(errors) else np.nan


def _splits(sample: Sample) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    largest = sample.size == sample.size.max()
    yield HOLDOUT_TEST, ~largest, largest
    longest = sample.tokens > sample.tokens.max() / 1.5
    yield "longest runs hidden", ~longest, longest
    top = sample.flops.max()
    for factor in (3, 10, 100):
        yield f"compute {factor}× beyond", sample.flops <= top / (3 * factor), sample.flops > top / 3


def _polynomial(known: Sample, target: Sample) -> Array:
    """Forecast by the baseline: log loss as a quadratic in log N and log D, or a plane if points are few."""
    centre = np.log([known.params, known.tokens]).mean(axis=1, keepdims=True)

    def design(sample: Sample) -> Array:
        x, y = np.log([sample.params, sample.tokens]) - centre
        return np.stack([x**0, x, y, x * x, x * y, y * y][: 6 if len(known) > 8 else 3], axis=1)

    weights = np.linalg.lstsq(design(known), np.log(known.loss), rcond=1e-6)[0]
    return np.asarray(np.exp(np.minimum(design(target) @ weights, 700)))


def reach_beyond(sample: Sample, params: Array, tokens: Array, flops: Array) -> dict[str, Array]:
    """Divide each quantity by the largest in the sample. A reach of 10 is ten times beyond the data."""
    largest = (sample.params.max(), sample.tokens.max(), sample.flops.max())
    return {
        name: np.asarray(values / top)
        for name, values, top in zip(REACHES, (params, tokens, flops), largest, strict=True)
    }
