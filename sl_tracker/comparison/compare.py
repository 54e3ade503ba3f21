"""`compare`: how much compute each recipe saves against a baseline."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sl_tracker.comparison.frontiers import (
    CROSSING_COLUMNS,
    VERDICT_MARGIN,
    Frontier,
    compare_pair,
    overall_verdict,
)
from sl_tracker.errors import InputError
from sl_tracker.fitting.estimate import fit_study
from sl_tracker.fitting.fit_settings import COUNTS, FitSettings
from sl_tracker.fitting.intervals import read_level
from sl_tracker.fitting.result import Fit
from sl_tracker.laws.forms import FLOPS
from sl_tracker.limits import DEFAULT_LEVEL
from sl_tracker.numerics import Array
from sl_tracker.planning.plan_notes import metric_notes
from sl_tracker.planning.request import Amount, read_amounts
from sl_tracker.points.table import one_study, usable
from sl_tracker.progress import progress
from sl_tracker.sources.tables import TableSource, read_table
from sl_tracker.wording import format_flops, format_level

# Frontiers are tabulated this many decades past the budgets, which bounds the multipliers that can be read.
_MARGIN, _PER_DECADE = 4, 5
# Recipes this far apart at a scale that was measured were more likely scored on different text.
_IMPLAUSIBLE = 30

# Loss per token changes with either of these, whatever the recipe.
_LOSS_CONDITIONS = {"validation_set": "validation sets", "tokenizer": "tokenizers"}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Recipes against a baseline, from `sl_tracker.compare`. Printing it explains it.

    `table` has a row for each study and budget. Its `multiplier` is the baseline's compute over the compute
    that the study needs for the same loss. `verdicts` holds one answer for each study, and `crossings` says
    where the fitted curves cross.
    """

    baseline: str
    verdicts: dict[str, str]
    table: pd.DataFrame
    crossings: pd.DataFrame
    count: str
    notes: tuple[str, ...]
    level: float

    def __str__(self) -> str:
        parts = [self._describe(study) for study in self.verdicts]
        legend = [
            f"Multiplier: {self.baseline} needs this many times the compute for the same loss.",
            f"A verdict needs the whole interval to be over {VERDICT_MARGIN - 1:.0%} away from 1.",
            f"Optimal N: the best size on that budget, against {self.baseline}'s.",
            f"N counts {COUNTS[self.count]}.",
        ]
        return "\n\n".join([*parts, "\n".join([*legend, *self.notes])])

    __repr__ = __str__

    def _describe(self, study: str) -> str:
        rows = self.table[self.table["study"] == study]
        shown = {
            "FLOPs": rows["flops"].map(format_flops),
            "loss": rows["loss"].map("{:.4f}".format),
            "baseline": rows["baseline_loss"].map("{:.4f}".format),
            f"multiplier ({format_level(self.level)})": _factors(rows, "multiplier"),
            f"optimal N ({format_level(self.level)})": _factors(rows, "params_ratio"),
            "verdict": rows["verdict"] + rows["bet"].map({True: " (a bet)", False: ""}),
        }
        crossings = [
            f"The fitted curves cross at {format_flops(row['flops'])} FLOPs ({format_flops(row['low'])} to "
            f"{format_flops(row['high'])}, in the {row['chance']:.0%} of draws that cross), "
            f"with {row['better_above']} ahead above. "
            f"The data {'establishes' if row['established'] else 'does not establish'} this."
            for row in self.crossings[self.crossings["study"] == study].to_dict("records")
        ] or [f"The fitted curves do not cross up to {format_flops(self.table['flops'].max())} FLOPs."]
        heading = f"{study} against {self.baseline}: {self.verdicts[study]}"
        return "\n".join([heading, pd.DataFrame(shown).to_string(index=False), *crossings])


def _factors(rows: pd.DataFrame, name: str) -> list[str]:
    ends = rows[[name, f"{name}_low", f"{name}_high"]].to_numpy()
    return [
        "–" if math.isnan(value) else f"{value:.3g}× ({low:.3g} to {high:.3g})" for value, low, high in ends
    ]


def compare(
    source: TableSource | Mapping[str, Fit],
    *,
    studies: Sequence[str] | None = None,
    baseline: str | None = None,
    flops: Amount | Iterable[Amount] | None = None,
    level: float = DEFAULT_LEVEL,
    columns: Mapping[str, str] | None = None,
    law: str = "default",
    count: str = "params",
    metric: str = "loss",
    ceiling: float | None = None,
    pin: Mapping[str, float] | None = None,
    residuals: str = "log",
    draws: int = 1000,
    seed: int = 0,
) -> Comparison:
    """Measure how much compute each study's recipe saves against a baseline, at several budgets.

    Args:
        source: A table with two or more studies, or fits by name.
        studies: The table's studies to compare. The default is all of them.
        baseline: The study to measure against. The default is the first of `studies` or of the fits, or else
            the first in alphabetical order.
        flops: The budgets. The default is those that all the studies cover, and two beyond.
        level: The share that the intervals hold, such as 0.8.
        columns, law, count, metric, ceiling, pin, residuals, draws, seed: How to fit a table, as for `fit`.

    Returns:
        The compute multipliers with their intervals, and a verdict on each study.

    Raises:
        TooFewPoints: A study has too few points to be fitted.
        InputError: There are not two studies, or their losses do not mean the same thing.

    Example:
        >>> comparison = sl_tracker.compare("recipes.csv", baseline="old")
        >>> verdict = comparison.verdicts["new"]
    """
    settings = FitSettings(law, count, metric, ceiling, pin or {}, residuals, draws, seed)
    if isinstance(source, Fit | list | tuple):
        raise InputError('compare takes a table, or fits by name, as in {"old": old_fit, "new": new_fit}')
    if not isinstance(source, Mapping):
        points = read_table(source, settings.columns(columns), settings.higher_is_better)
        return compare_fits(fit_studies(points, settings, studies), baseline, flops, level)
    if settings != FitSettings() or columns or studies:
        raise InputError("studies, columns and settings apply to a table; these laws are already fitted")
    return compare_fits(source, baseline, flops, level)


def fit_studies(points: pd.DataFrame, settings: FitSettings, studies: Sequence[str] | None) -> dict[str, Fit]:
    if isinstance(studies, str):
        raise InputError("compare takes two or more studies: name them with --studies (studies=[…])")
    fits = {}
    for name in progress(list(dict.fromkeys(studies or sorted(points["study"].unique()))), "fitting studies"):
        try:
            fits[name] = fit_study(one_study(points, name), settings)
        except InputError as error:
            raise type(error)(f"study {name!r}: {error}") from None
    return fits


def compare_fits(
    fits: Mapping[str, Fit],
    baseline: str | None,
    flops: Amount | Iterable[Amount] | None,
    level: float = DEFAULT_LEVEL,
) -> Comparison:
    _check_laws(fits)
    level = read_level(level, min(fit.surface.size for fit in fits.values()) - 1)
    baseline = next(iter(fits)) if baseline is None else baseline
    if baseline not in fits:
        raise InputError(f"the baseline must be one of {', '.join(map(repr, fits))}, not {baseline!r}")
    settings = fits[baseline].settings
    notes = [*_check_comparable(fits), *metric_notes(settings)]
    budgets = _covered_budgets(fits) if flops is None else np.unique(read_amounts("flops", flops))
    low, high = np.log10(budgets[0]) - _MARGIN, np.log10(budgets[-1]) + _MARGIN
    grid = np.union1d(budgets, np.logspace(low, high, int((high - low) * _PER_DECADE)))
    random = np.random.default_rng(settings.seed)
    frontiers = {name: Frontier.of(fit, grid, random) for name, fit in fits.items()}
    tables, crossings = {}, []
    for study in (name for name in fits if name != baseline):
        pair = {name: fits[name] for name in (study, baseline)}
        tables[study], found = compare_pair(pair, frontiers, budgets, level)
        crossings += found
        _refuse_implausible(pair, tables[study])
    notes += [f"Warning on {name}: {d}" for name, fit in fits.items() for d in fit.diagnostics if d.serious]
    return Comparison(
        baseline,
        {study: overall_verdict(table) for study, table in tables.items()},
        pd.concat(tables.values(), ignore_index=True),
        pd.DataFrame(crossings, columns=CROSSING_COLUMNS),
        settings.count,
        tuple(notes),
        level,
    )


def _check_laws(fits: Mapping[str, Fit]) -> None:
    if len(fits) < 2:
        raise InputError(f"compare needs two or more studies, not {list(fits)}; name them in a study column")
    for name, fit in fits.items():
        if not isinstance(fit, Fit) or not len(fit.sample):
            raise InputError(f"{name!r} is not a law fitted to runs, so nothing says how sure its loss is")
        if not fit.law.has_optimum and fit.law.scales != (FLOPS,):
            raise InputError(
                f"the {fit.law.name} law says nothing of compute; use a law in N and D, or in flops"
            )


def _covered_budgets(fits: Mapping[str, Fit]) -> Array:
    """Choose budgets that every study covers.

    A study's cheapest points are far from optimal, so its frontier is known only above them.
    """
    low = max(np.quantile(fit.sample.flops, 0.25) for fit in fits.values())
    high = min(fit.sample.flops.max() for fit in fits.values())
    budgets = np.r_[
        np.geomspace(high, low, int(np.clip(1 + np.log2(high / low), 1, 4))), 10 * high, 100 * high
    ]
    return np.unique([float(f"{budget:.2g}") for budget in budgets])


def _refuse_implausible(pair: Mapping[str, Fit], table: pd.DataFrame) -> None:
    apart = (table["multiplier_low"] > _IMPLAUSIBLE) | (table["multiplier_high"] < 1 / _IMPLAUSIBLE)
    if (apart & ~table["bet"]).any() and not _same_validation_set(pair):
        raise InputError(
            f"{' and '.join(map(repr, pair))} are over {_IMPLAUSIBLE}× apart in compute, which usually "
            "means that their losses were measured on different text and do not compare. If they share a "
            "validation set, name it in a validation_set column"
        )


def _check_comparable(fits: Mapping[str, Fit]) -> list[str]:
    """Refuse losses that are known to mean different things, and give a note on what could not be checked."""
    for setting in ("metric", "ceiling", "count"):
        values = {name: getattr(fit.settings, setting) for name, fit in fits.items()}
        if len(set(values.values())) > 1:
            raise InputError(f"the laws must be fitted with the same {setting}, not {_listed(values)}")
    notes = []
    metric = next(iter(fits.values())).settings.metric
    for column, plural in _LOSS_CONDITIONS.items():
        recorded = {name: found for name, fit in fits.items() if (found := _recorded(fit, column))}
        if len(set().union(*recorded.values())) <= 1:
            continue
        listed = _listed({name: ", ".join(sorted(values)) for name, values in recorded.items()})
        if metric == "loss":
            raise InputError(
                f"these losses do not compare, because they come from different {plural}: {listed}. "
                "Score every study the same way (in bits per byte, if tokenizers differ) and name that "
                "column with --metric"
            )
        notes.append(f"The studies have different {plural} ({listed}); {metric} must not depend on that.")
    if not _same_validation_set(fits) and not notes:
        notes.append(
            "Not every study records a validation_set. This holds only if all were scored on the same one."
        )
    return notes


def _same_validation_set(fits: Mapping[str, Fit]) -> bool:
    recorded = [_recorded(fit, "validation_set") for fit in fits.values()]
    return all(recorded) and len(set().union(*recorded)) == 1


def _recorded(fit: Fit, column: str) -> set[str]:
    return set(usable(fit.points)[column].dropna().astype(str)) - {""} if column in fit.points else set()


def _listed(values: Mapping[str, object]) -> str:
    return "; ".join(f"{value!r} in {name!r}" for name, value in values.items())
