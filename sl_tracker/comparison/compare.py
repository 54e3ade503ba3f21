"""`compare`: how much compute each recipe saves against a baseline."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from sl_tracker.comparison.comparison import Comparison
from sl_tracker.comparison.pairs import Pair
from sl_tracker.comparison.recipes import (
    Recipe,
    check_comparable,
    check_laws,
    describe_inputs,
    recipes_of,
    same_validation_set,
)
from sl_tracker.comparison.verdicts import CROSSING_COLUMNS, PairAnswers
from sl_tracker.errors import InputError
from sl_tracker.fitting.fit_settings import FitSettings, Losses, Names
from sl_tracker.fitting.input_columns import with_inputs
from sl_tracker.fitting.intervals import read_level
from sl_tracker.fitting.result import Fit
from sl_tracker.limits import DEFAULT_LEVEL
from sl_tracker.numerics import Array
from sl_tracker.planning.plan_notes import metric_notes
from sl_tracker.planning.request import Amount, read_amounts
from sl_tracker.points.table import one_study
from sl_tracker.progress import progress
from sl_tracker.sources.reading import Reading
from sl_tracker.sources.tables import TableSource

# The gap is drawn at least this many times, and often enough that _ROWS_OUTSIDE fall outside an interval.
_ROWS, _ROWS_OUTSIDE = 1000, 2
# Recipes this far apart at a scale that was measured were more likely scored on different text.
_IMPLAUSIBLE = 30


def compare(
    source: TableSource | Mapping[str, Fit | TableSource],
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
    inputs: Names = (),
    mixture: Names = (),
    losses: Losses = None,
) -> Comparison:
    """Measure how much compute each study's recipe saves against a baseline, at several budgets.

    Each study is fitted together with the baseline, so that runs with the same N and D are compared as pairs.
    Four runs are enough for a study, which then borrows the shape of the baseline's law.

    Args:
        source: A table with two or more studies, or a fit or a table for each study, by name.
        studies: The table's studies to compare. The default is all of them.
        baseline: The study to measure against. The default is the first of `studies` or of the names, or else
            the first in alphabetical order, that has enough runs for a law.
        flops: The budgets. The default is those that the studies share with the baseline, and two beyond.
        level: The share that the intervals hold, such as 0.8.
        columns, law, count, metric, ceiling, pin, residuals, draws, seed: How to fit a table, as for `fit`.
        inputs, mixture, losses: Also as for `fit`. Each study is then taken at its `reference_inputs`.

    Returns:
        The compute multipliers with their intervals, and a verdict on each study.

    Raises:
        TooFewPoints: A study has under four runs, or neither it nor the baseline has enough for a law.
        InputError: There are not two studies, or their losses do not mean the same thing.

    Example:
        >>> comparison = sl_tracker.compare("recipes.csv", baseline="old")
        >>> verdict = comparison.verdicts["new"]
    """
    further = FitSettings.further(inputs, mixture, losses)
    settings = FitSettings(law, count, metric, ceiling, pin or {}, residuals, draws, seed, *further)
    if isinstance(source, Fit | list | tuple):
        raise InputError('compare takes a table, or fits by name, as in {"old": old_fit, "new": new_fit}')
    if not isinstance(source, Mapping):
        points = Reading(source, settings.columns(columns), settings.higher_is_better).points
        points = with_inputs(points, settings, columns)
        return JointFit(recipes_of(points, settings, studies), baseline, level).at(flops)
    fits = [each for each in source.values() if isinstance(each, Fit)]
    if studies or (fits and settings != FitSettings()) or (columns and len(fits) == len(source)):
        raise InputError("studies, columns and settings apply to a table; these laws are already fitted")
    # A table beside a fit is read and fitted as that fit was.
    settings = fits[0].settings if fits else settings
    recipes = {name: _named_recipe(name, each, settings, columns) for name, each in source.items()}
    return JointFit(recipes, baseline, level).at(flops)


def _named_recipe(
    name: str, source: Fit | TableSource, settings: FitSettings, columns: Mapping[str, str] | None
) -> Recipe:
    if isinstance(source, Fit):
        return Recipe.of_fit(source)
    points = Reading(source, settings.columns(columns), settings.higher_is_better).points
    points = one_study(with_inputs(points, settings, columns), None)
    return recipes_of(points.assign(study=name), settings, None)[name]


class JointFit:
    """Each of `recipes` fitted together with the baseline, which can then be compared at any budgets."""

    def __init__(
        self, recipes: Mapping[str, Recipe], baseline: str | None, level: float = DEFAULT_LEVEL
    ) -> None:
        self._name = check_laws(recipes, baseline)
        self._baseline = recipes[self._name]
        fits = {name: recipe.fit for name, recipe in recipes.items() if recipe.fit}
        self._level = read_level(level, min(fit.surface.size for fit in fits.values()) - 1)
        self._notes = (
            *check_comparable(recipes),
            *describe_inputs(recipes),
            *metric_notes(self._baseline.settings),
            *(f"Warning on {name}: {d}" for name, fit in fits.items() for d in fit.diagnostics if d.serious),
        )
        rows = max(_ROWS, round(_ROWS_OUTSIDE / (1 - self._level)))
        studies = progress([name for name in recipes if name != self._name], "comparing")
        self._pairs = {name: Pair.of(recipes[name], self._baseline, rows) for name in studies}

    def at(self, flops: Amount | Iterable[Amount] | None) -> Comparison:
        """Compare at these budgets, or with None at those that the runs cover."""
        if flops is None:
            budgets = _covered_budgets([pair.study for pair in self._pairs.values()], self._baseline)
        else:
            budgets = np.unique(read_amounts("flops", flops))
        answers = {}
        for name, pair in self._pairs.items():
            answers[name] = PairAnswers(pair, name, self._name, budgets, self._level)
            if not same_validation_set(pair.study, pair.baseline):
                _refuse_implausible(name, self._name, answers[name].table)
        crossings = [row for each in answers.values() for row in each.crossings()]
        return Comparison(
            self._name,
            {name: each.verdict() for name, each in answers.items()},
            pd.concat([each.table for each in answers.values()], ignore_index=True),
            pd.DataFrame(crossings, columns=CROSSING_COLUMNS),
            pd.DataFrame([each.evidence() for each in answers.values()]),
            self._baseline.settings.count,
            self._notes,
            self._level,
            self._pairs,
        )


def _covered_budgets(studies: Iterable[Recipe], baseline: Recipe) -> Array:
    """Choose budgets across those that the studies share with the baseline, some for each, and two beyond.

    A study's very cheapest points are far from optimal, so its range starts above them.
    """
    ranges = np.array([np.quantile(each.sample.flops, [0.1, 1]) for each in (baseline, *studies)])
    highs = np.minimum(ranges[1:, 1], ranges[0, 1])
    lows = np.minimum(np.maximum(ranges[1:, 0], ranges[0, 0]), highs)
    low, high = lows.min(), highs.max()
    budgets = [*np.geomspace(high, low, int(np.clip(1 + np.log2(high / low), 1, 4))), 10 * high, 100 * high]
    for start, end in zip(lows, highs, strict=True):
        if not any(start <= budget <= end for budget in budgets):
            budgets.append(np.sqrt(start * end))
    return np.unique([float(f"{budget:.2g}") for budget in budgets])


def _refuse_implausible(study: str, baseline: str, table: pd.DataFrame) -> None:
    apart = (table["multiplier_low"] > _IMPLAUSIBLE) | (table["multiplier_high"] < 1 / _IMPLAUSIBLE)
    if (apart & ~table["bet"]).any():
        raise InputError(
            f"{study!r} and {baseline!r} are over {_IMPLAUSIBLE}× apart in compute, which usually "
            "means that their losses were measured on different text and do not compare. If they share a "
            "validation set, name it in a validation_set column"
        )
