"""The public `fit`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.fitting.estimate import Estimate
from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.selection import count_in_use, select_points
from sl_tracker.fitting.settings import Settings
from sl_tracker.laws.forms import Law, law_named
from sl_tracker.points.table import Source, usable

# In log loss for each unit of log scale; noise on a ladder at one budget stays under it.
_CLEAR_RISE = 0.05


def fit(
    points: Source, *, study: str | None = None, columns: Mapping[str, str] | None = None, **settings: Any
) -> Fit:
    """Fit a scaling law to a table (a DataFrame or a file) of params, tokens and loss.

    `study` picks one of several studies, and `columns` maps our column names to the table's. The
    settings are law, count, metric, ceiling, pin, residuals, draws and seed: see `Settings`.
    """
    chosen = Settings.of(settings)
    law = law_named(chosen.law)
    _check_pins(law, chosen.pin)
    table = select_points(points, study, columns, chosen)
    used = usable(table)
    sample, chosen = Sample.of(used), replace(chosen, count=count_in_use(used, chosen))
    reasons = table["left_out"][table["left_out"] != ""].value_counts().head(3)
    left_out = "".join(f"; {count} left out: {reason}" for reason, count in reasons.items())
    sample.require(law, len(chosen.pin), left_out)
    _check_direction(sample, chosen)
    estimate = Estimate(sample, chosen)
    return Fit(chosen, estimate.surface(), estimate.backtests, estimate.fit.objective, table)


def _check_pins(law: Law, pin: Mapping[str, float]) -> None:
    if unknown := [name for name in pin if name not in law.coefficients]:
        raise InputError(
            f"the {law.name} law has {', '.join(law.coefficients)}; it has no {unknown[0]!r} to pin"
        )
    if len(pin) >= law.free:
        raise InputError(
            "every coefficient is pinned, so nothing is left to fit; give them as --coefficients"
        )


def _check_direction(sample: Sample, settings: Settings) -> None:
    """No law here can rise with scale, so it would answer with a confident, flat line."""
    logs = np.log([sample.params, sample.tokens, sample.loss])
    logs -= logs.mean(axis=1, keepdims=True)
    slopes = np.linalg.lstsq(logs[:2].T, logs[2], rcond=1e-6)[0]
    if (slopes > -1e-9).all() or slopes.sum() > _CLEAR_RISE:
        hint = (
            "give its ceiling, such as 1" if settings.ceiling is None else "it does not, so give no ceiling"
        )
        raise InputError(
            f"{settings.metric} does not improve as runs grow, so no scaling law "
            "describes it. "
            f"If higher is better, {hint} (--ceiling, or ceiling= in Python)"
        )
