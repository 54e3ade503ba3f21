"""The public `compare`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.fitting.forecast import fit as fit_law
from sl_tracker.fitting.optimum import has_optimum
from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.settings import Settings
from sl_tracker.laws.forms import Array
from sl_tracker.planning.amounts import Amount, positives
from sl_tracker.planning.comparable import check_comparable, same_validation_set
from sl_tracker.planning.comparison import Comparison
from sl_tracker.planning.contest import CROSSING_COLUMNS, Contest
from sl_tracker.planning.frontier import ROWS, Frontier
from sl_tracker.planning.notes import on_metric
from sl_tracker.points.table import Source, read_points
from sl_tracker.progress import progress

# Frontiers are tabulated this many decades past the budgets, which bounds the multipliers that can be read.
_MARGIN, _PER_DECADE = 4, 5
# Recipes this far apart at a scale that was measured were more likely scored on different text.
_IMPLAUSIBLE = 30


def compare(
    source: Source | Mapping[str, Fit],
    *,
    studies: Sequence[str] | None = None,
    baseline: str | None = None,
    flops: Amount | Iterable[Amount] | None = None,
    columns: Mapping[str, str] | None = None,
    **settings: Any,
) -> Comparison:
    """How much compute each study's recipe saves against `baseline` (by default the first), by budget.

    `source` is a table with two or more studies, fitted with `settings`, or fits by name. The budgets
    `flops` default to those that all the studies cover, and two beyond.
    """
    fits = _fits(source, studies, columns, settings)
    baseline = next(iter(fits)) if baseline is None else baseline
    if baseline not in fits:
        raise InputError(f"the baseline must be one of {', '.join(map(repr, fits))}, not {baseline!r}")
    notes = [*check_comparable(fits), *on_metric(fits[baseline].settings)]
    budgets = _covered_budgets(fits) if flops is None else np.unique(positives("flops", flops))
    low, high = np.log10(budgets[0]) - _MARGIN, np.log10(budgets[-1]) + _MARGIN
    grid = np.union1d(budgets, np.logspace(low, high, int((high - low) * _PER_DECADE)))
    random = np.random.default_rng(fits[baseline].settings.seed)
    frontiers = {name: Frontier.of(fit, grid, ROWS, random) for name, fit in fits.items()}

    contests = {}
    for study in (name for name in fits if name != baseline):
        pair = {name: fits[name] for name in (study, baseline)}
        contests[study] = Contest.of(pair, frontiers, budgets)
        _refuse_implausible(pair, contests[study].table)
    notes += [f"Warning on {name}: {d}" for name, fit in fits.items() for d in fit.diagnostics if d.serious]
    return Comparison(
        baseline,
        {study: contest.verdict for study, contest in contests.items()},
        pd.concat([contest.table for contest in contests.values()], ignore_index=True),
        pd.DataFrame([row for one in contests.values() for row in one.crossings], columns=CROSSING_COLUMNS),
        fits[baseline].settings.count,
        tuple(notes),
    )


def _fits(
    source: Source | Mapping[str, Fit],
    studies: Sequence[str] | None,
    columns: Mapping[str, str] | None,
    settings: Mapping[str, Any],
) -> dict[str, Fit]:
    if isinstance(source, Mapping):
        if settings or columns or studies:
            raise InputError("studies, columns and settings apply to a table; these laws are already fitted")
        fits = dict(source)
    else:
        if "study" in settings or isinstance(studies, str):
            raise InputError("compare takes two or more studies: name them with --studies (studies=[…])")
        chosen = Settings.of(settings)
        points = read_points(
            source, columns=chosen.columns(columns), higher_is_better=chosen.higher_is_better
        )
        names = list(dict.fromkeys(studies or sorted(points["study"].unique())))
        fits = {name: _fit_study(points, name, settings) for name in progress(names, "fitting studies")}
    if len(fits) < 2:
        raise InputError(f"compare needs two or more studies, not {list(fits)}; name them in a study column")
    for name, fit in fits.items():
        if not isinstance(fit, Fit) or not len(fit.sample):
            raise InputError(f"{name!r} is not a law fitted to runs, so nothing says how sure its loss is")
        if not has_optimum(law := fit.surface.law) and law.variables != ("C",):
            raise InputError(f"the {law.name} law says nothing of compute; use a law in N and D, or in flops")
    return fits


def _fit_study(points: pd.DataFrame, name: str, settings: Mapping[str, Any]) -> Fit:
    try:
        return fit_law(points, study=name, **settings)
    except InputError as error:
        raise type(error)(f"study {name!r}: {error}") from None


def _covered_budgets(fits: Mapping[str, Fit]) -> Array:
    """A study's cheapest points are far from optimal, so its frontier is known only from above them."""
    low = max(np.quantile(fit.sample.flops, 0.25) for fit in fits.values())
    high = min(fit.sample.flops.max() for fit in fits.values())
    budgets = np.r_[
        np.geomspace(high, low, int(np.clip(1 + np.log2(high / low), 1, 4))), 10 * high, 100 * high
    ]
    return np.unique([float(f"{budget:.2g}") for budget in budgets])


def _refuse_implausible(pair: Mapping[str, Fit], table: pd.DataFrame) -> None:
    apart = (table["multiplier_low"] > _IMPLAUSIBLE) | (table["multiplier_high"] < 1 / _IMPLAUSIBLE)
    if (apart & ~table["bet"]).any() and not same_validation_set(pair):
        raise InputError(
            f"{' and '.join(map(repr, pair))} are over {_IMPLAUSIBLE}× apart in compute, which usually "
            "means that their losses were measured on different text and do not compare. If they share a "
            "validation set, name it in a validation_set column"
        )
