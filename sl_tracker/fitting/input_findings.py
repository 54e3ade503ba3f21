"""The checks on a law with further inputs, and on the inputs of one run."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from sl_tracker.effects.effects import Effects
from sl_tracker.fitting.backtests import TOLERATED_ERROR
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.findings import BET
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.wording import format_change, listed, shorten

# A value may pass the range that was tried by this share of half that range before its run is a bet.
MOST_INPUT_REACH = 1.05
# These checks of the law in N and D name runs, and its rows are means over runs.
_ABOUT_RUNS = ("outlier", "seed_noise", "jump", "checkpoints", "backtest", "baseline")
# A run is an outlier if it misses by this many times its noise, and by enough to matter.
_OUTLIER, _NOTABLE_MISS, _NAMED = 8, 0.02, 3
# FLOPs that differ by this share at one N and D depend on an input.
_NOTABLE_COST = 0.03


def diagnose_inputs(fit: FittedLaw, base: FittedLaw) -> list[Diagnostic]:
    """Check a law with further inputs. `base` is its law in N and D."""
    assert fit.effects is not None
    found = [
        *_tied_to_scale(fit.effects),
        *_missed_size(fit),
        *_outliers(fit, fit.effects),
        *_costly(fit, fit.effects),
    ]
    for each in base.diagnostics:
        if each.name == "few_points" and each.serious and not base.law.has_optimum:
            # Comparing inputs at the sizes that were tried is sound, and a run beyond them is marked as a
            # bet.
            if any(other.name == f"few_{base.law.name}" for other in base.diagnostics):
                continue
            found.append(
                replace(
                    each,
                    name=f"few_{base.law.name}",
                    serious=False,
                    finding=f"Leaving the inputs aside, {each.finding}",
                    advice="Add a larger run before going far beyond them.",
                )
            )
        elif each.name not in _ABOUT_RUNS:
            found.append(each)
    return found


def _tied_to_scale(effects: Effects) -> Iterator[Diagnostic]:
    if names := effects.space.tied_to_scale:
        others = " or from the other settings" * (len(effects.space.settings) > 1)
        yield Diagnostic(
            "unidentified",
            True,
            f"These runs cannot separate {shorten(listed(names), 200)} from size and tokens{others}, "
            "since they change together. The effect and the best value are not determined.",
            "Try several values at one size and token budget, with all else the same.",
        )


def _missed_size(fit: FittedLaw) -> Iterator[Diagnostic]:
    if (miss := fit.holdout_error) > TOLERATED_ERROR:
        yield Diagnostic(
            "backtest",
            bool(miss > 2 * TOLERATED_ERROR),
            f"Fitted without the largest size, the law misses its runs by {miss:.1%}.",
            "Check whether they differ from the others in something that is not among the inputs.",
        )


def _outliers(fit: FittedLaw, effects: Effects) -> Iterator[Diagnostic]:
    rows = fit.residuals.iloc[fit.sample.rows]
    # What the runs of one N and D share is the error of the law in N and D, which has checks of its own.
    errors = (rows["error"] - rows["error"].groupby(effects.space.cell).transform("median")).abs()
    noise = effects.main.noise(effects.tried_excess - effects.tried_excess.min())
    far = rows.loc[
        errors[errors > np.maximum(_OUTLIER * noise, _NOTABLE_MISS)].sort_values(ascending=False).index
    ]
    if len(far):
        named = [
            f"{row['run']} by {format_change(row['error'])}" for row in far.head(_NAMED).to_dict("records")
        ]
        more = f", and {len(far) - _NAMED} more" * (len(far) > _NAMED)
        yield Diagnostic(
            "outlier",
            False,
            f"Far from the runs with similar inputs: the law misses {', '.join(named)}{more}.",
            "They count for little in the fit. Look for a loss spike, or for a setting that is not "
            "among the inputs.",
        )


def _costly(fit: FittedLaw, effects: Effects) -> Iterator[Diagnostic]:
    space, sample = effects.space, fit.sample
    costs = pd.Series(np.log(sample.flops / sample.tokens / sample.params)).groupby(space.cell)
    if space.settings and (spread := np.expm1((costs.max() - costs.min()).median())) > _NOTABLE_COST:
        yield Diagnostic(
            "input_cost",
            False,
            f"At one N and D the runs' FLOPs differ by {spread:.0%}, so an input changes the cost. "
            "Plans count the cost of a typical run, whatever its inputs.",
            "Hold that input with `at`, or fit with count='flops_per_token'.",
        )


def on_inputs(fit: FittedLaw, run: Mapping[str, Any]) -> Iterator[Diagnostic]:
    """Name the inputs that make a run a bet. The run holds them by name, and a plan's `inputs` too."""
    if (effects := fit.effects) is None or not effects.space.names or {*effects.space.names} - {*run}:
        return
    space = effects.space
    values = np.array([[run[name] for name in space.names]])
    logs = space.logs(run["params"], np.nan_to_num(run["tokens"], nan=1))[None]
    outside = [
        f"{name} {values[0, at]:.3g} (the runs had {space.tried[:, at].min():.3g} to "
        f"{space.tried[:, at].max():.3g})"
        for at, (name, reach) in enumerate(zip(space.names, effects.reach(values, logs)[0], strict=True))
        if reach > MOST_INPUT_REACH
    ]
    if outside:
        finding = (
            f"This is a bet: for its size, no run was tried as far out as {shorten(listed(outside), 300)}."
        )
        yield Diagnostic(BET, False, finding, "Try a small model there first.")
    given = np.where(np.isin(space.names, list(run.get("inputs", ()))), np.nan, values)
    settings, weights = space.split(space.is_guess(given, logs)[0])
    if guessed := [*compress(space.settings, settings), *["the mixture"] * bool(weights.any())]:
        yield Diagnostic(
            BET,
            False,
            f"This is a bet: {shorten(listed(guessed), 300)} varied at too few sizes and token counts to "
            "show how the effect and the best value move on the way to this run, so that is an assumption.",
            "Try several values at a larger size, and at another number of tokens per parameter.",
        )
