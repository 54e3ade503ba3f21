"""Signs that the law has moved since the last analysis."""

import pandas as pd

from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.optimum import Optimum
from sl_tracker.points.sizes import format_size

# The share of points that a true 95% interval misses.
MISS_RATE = 0.05


def drift_of_points(entries: pd.DataFrame) -> list[Diagnostic]:
    """For the ledger's newest entries. Serious when chance does not explain the misses."""
    from scipy.special import bdtrc

    missed = entries[~entries["inside"].astype(bool)]
    if missed.empty:
        return []
    edge = missed["high"].where(missed["loss"] > missed["high"], missed["low"])
    half_widths = (missed["loss"] - missed["forecast"]) / (edge - missed["forecast"])
    # One miss out of one is on the line, and counts.
    too_many = bdtrc(len(missed) - 1, len(entries), MISS_RATE) < MISS_RATE * 1.001
    serious = bool(too_many or half_widths.max() > 2)
    worst = missed.to_dict("records")[half_widths.argmax()]
    finding = (
        f"{len(missed):,} of {len(entries):,} new points fell outside the interval forecast for them. "
        f"The furthest, {worst['name']}, reached {worst['loss']:.4g} "
        f"against {worst['low']:.4g} to {worst['high']:.4g}."
    )
    advice = (
        "Check whether data, code or hyperparameters changed; if so, give the new runs a study of their own."
        if serious
        else "Chance explains that many; look again if it recurs."
    )
    return [Diagnostic("drift of points", serious, finding, advice)]


def drift_of_optimum(before: Optimum, now: Optimum) -> list[Diagnostic]:
    """Both are for the same budget."""
    # Noise-free points give intervals of no width, and a move of 1% changes no plan.
    if before.params_low / 1.01 <= now.params <= before.params_high * 1.01:
        return []
    finding = (
        f"The best size for {now.flops:.3g} FLOPs moved from {format_size(before.params)} to "
        f"{format_size(now.params)}, outside its earlier interval of {format_size(before.params_low)} to "
        f"{format_size(before.params_high)}."
    )
    return [
        Diagnostic("drift of the optimum", True, finding, "Revisit any plan made on the earlier analysis.")
    ]
