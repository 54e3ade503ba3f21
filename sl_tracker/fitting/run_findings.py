"""How far one run lies from the data, and what may be wrong with a forecast of it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sl_tracker.fitting.backtests import REACHES, failed, reach_beyond
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.findings import BET, Findings
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.fitting.input_findings import on_inputs
from sl_tracker.fitting.repeated_data import TrainingData, corpus_size
from sl_tracker.laws.forms import SCALES
from sl_tracker.numerics import Array
from sl_tracker.points.sizes import format_size
from sl_tracker.wording import format_percent, format_ratio, format_rough, listed

FRESH_DATA = TrainingData()


def reach_columns(
    fit: FittedLaw, params: Array, tokens: Array, flops: Array, data: TrainingData = FRESH_DATA
) -> dict[str, np.ndarray]:
    """Say how far runs lie beyond the data, and whether each is a bet. A NaN makes no run a bet."""
    if not len(fit.sample):
        return dict.fromkeys(REACHES, params * np.nan) | {"bet": np.ones(params.shape, dtype=bool)}
    if fit.points["tokens"].isna().all():
        # A table of size and loss alone has no D or C to set a run against.
        tokens = flops = params * np.nan
    outside = [
        (values < low) | (values > high)
        for values, (low, high) in zip((params, tokens, flops), fit.trusted_range.values(), strict=True)
    ]
    bet = np.any([*outside, tokens > data.safe_tokens], axis=0)
    return reach_beyond(fit.sample, params, tokens, flops) | {"bet": bet}


def findings_on(fit: FittedLaw, run: Mapping[str, Any], data: TrainingData = FRESH_DATA) -> Findings:
    """Gather the law's findings and those on one run, which is a row of `Fit.predict`."""
    return Findings(
        [*fit.findings, *_on_reach(fit, run), *on_inputs(fit, run), *_on_data(fit, run["tokens"], data)]
    )


def _on_reach(fit: FittedLaw, run: Mapping[str, Any]) -> Iterator[Diagnostic]:
    if not len(fit.sample):
        finding = "This law was given, not fitted, so its answers carry no interval."
        yield Diagnostic("given_law", False, finding, "It holds only for its own data and recipe.")
        return
    ranges = fit.trusted_range
    known = [scale for scale in SCALES if not np.isnan(run[f"reach_{scale.column}"])]
    if above := [scale for scale in known if run[scale.column] > ranges[scale.column][1]]:
        reaches = {scale.symbol: f"reach_{scale.column}" for scale in above}
        limits = fit.supported_reach
        # A third digit is shown only where two would make a reach look the same as its limit.
        digits = 2 + any(format_ratio(run[name]) == format_ratio(limits[name]) for name in reaches.values())
        taken = listed(
            [f"{format_ratio(run[name], digits)} the largest {of}" for of, name in reaches.items()]
        )
        yield Diagnostic(
            BET,
            False,
            f"This is a bet: it takes {taken}, but {_support(fit, reaches, digits)}.",
            "Train a run part of the way there before paying for this one.",
        )
    if below := [scale.symbol for scale in known if run[scale.column] < ranges[scale.column][0]]:
        finding = f"This is a bet: no fitted run is like it. It has under half the smallest {listed(below)}."
        yield Diagnostic(BET, False, finding, "Add a run of that kind.")


def _support(fit: FittedLaw, reaches: Mapping[str, str], digits: int) -> str:
    """Say how far the backtests vouch for the law in these directions, and what stopped them."""
    if fit.backtests.empty:
        return "there are too few points for any backtest"
    limits, parts = fit.supported_reach, []
    if held := {symbol: limits[name] for symbol, name in reaches.items() if limits[name] > 1.01}:
        distances = [f"{format_ratio(limit, digits)} in {symbol}" for symbol, limit in held.items()]
        parts.append(f"backtests held only to {listed(distances)}")
    misses = fit.backtests[failed(fit.backtests)].sort_values("reach_flops").to_dict("records")
    # A failure far out in compute does not explain a run that is too large or too long for nearer tests.
    if misses and ("C" in reaches or max(limits.values()) <= 1):
        reach, error = format_ratio(misses[0]["reach_flops"]), format_percent(misses[0]["error"])
        parts.append(f"{'one' if held else 'a backtest'} at {reach} in C missed by {error}")
    elif untested := [symbol for symbol in reaches if symbol not in held]:
        parts.append(f"{'none' if held else 'no backtest'} vouches for more in {listed(untested, 'or')}")
    return ", and ".join(parts)


def _on_data(fit: FittedLaw, tokens: float, data: TrainingData) -> Iterator[Diagnostic]:
    if data.repetition is None:
        if tokens > (corpus := corpus_size(fit.points)):
            yield Diagnostic(
                "corpus",
                False,
                f"This takes every token to be fresh, but the largest corpus that the runs recorded has "
                f"{format_size(corpus)}.",
                "Give unique_tokens (--unique-tokens) to allow for repeats.",
            )
        return
    epochs = tokens / data.unique_tokens
    if tokens > data.safe_tokens:
        yield Diagnostic(
            BET,
            False,
            f"This is a bet: it takes {format_rough(epochs)} epochs, and the law of repeats is supported up "
            f"to {format_rough(data.repetition.safe_epochs)}. "
            "That law levels off where real loss rises again.",
            "Keep to fewer epochs (max_epochs, in a plan), or try as many on a small model.",
        )
    if epochs > 1 and data.repetition.source == "published":
        yield Diagnostic(
            "published_repeats",
            False,
            "The repeat constants are those published for C4, and their error is not in the intervals.",
            "Runs that repeat your own data would let them be fitted.",
        )
