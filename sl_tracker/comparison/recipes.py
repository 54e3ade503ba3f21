"""A recipe's runs, with its own law if they are enough for one, and the checks that recipes compare."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError, TooFewPoints
from sl_tracker.fitting.estimate import fit_study
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.input_columns import resolve_columns
from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.sample import Sample, count_in_use, select_points
from sl_tracker.fitting.surface import TokenCost
from sl_tracker.laws.forms import FLOPS, law_named
from sl_tracker.numerics import Array
from sl_tracker.points.table import by_study, left_out_rows, one_study, usable
from sl_tracker.progress import progress
from sl_tracker.sources.missing_tokens import has_tokens

# Fewer runs than this cannot show both how large a gap is and how it scatters.
MIN_RUNS = 4

# Loss per token changes with either of these, whatever the recipe.
_LOSS_CONDITIONS = {"validation_set": "validation sets", "tokenizer": "tokenizers"}


@dataclass(frozen=True, eq=False)
class Recipe:
    """One study's points, as a law reads them. `fit` is None if they are too few for a law of their own."""

    points: pd.DataFrame
    settings: FitSettings
    fit: Fit | None = None

    @classmethod
    def of_fit(cls, fit: Fit) -> "Recipe":
        return cls(fit.points, fit.settings, fit)

    @classmethod
    def of_points(cls, points: pd.DataFrame, settings: FitSettings) -> "Recipe":
        try:
            fit = fit_study(points, settings)
        except TooFewPoints:
            return cls.without_law(points, settings)
        # A few runs at one value of each input do better with a borrowed shape than with a simpler law.
        is_few = fit.effects and not fit.effects.space.names and fit.settings.law != settings.law
        return cls.without_law(points, settings) if is_few else cls.of_fit(fit)

    @classmethod
    def without_law(cls, points: pd.DataFrame, settings: FitSettings) -> "Recipe":
        if settings.input_names or settings.losses:
            points, settings = resolve_columns(points, settings)
        table = select_points(points, settings)
        if (usable(table)[list(settings.input_names)].nunique() > 1).any():
            raise TooFewPoints("too few points: a recipe whose further inputs vary needs a law of its own")
        if (runs := len(usable(table)) if has_tokens(points) else 0) < MIN_RUNS:
            reasons = left_out_rows(table)["left_out"].value_counts().head(3)
            raise TooFewPoints(
                f"too few points: a recipe needs {MIN_RUNS} runs with their tokens to be compared, and it "
                f"has {runs}" + "".join(f"; {count} left out: {reason}" for reason, count in reasons.items())
            )
        return cls(table, replace(settings, count=count_in_use(usable(table), settings)))

    @cached_property
    def sample(self) -> Sample:
        return self.fit.sample if self.fit else Sample.of(usable(self.points))

    @cached_property
    def cost(self) -> TokenCost:
        return self.fit.cost if self.fit else TokenCost.of(self.sample)

    @cached_property
    def loss(self) -> Array:
        """The runs' losses. If its law has further inputs, each is moved to the values that the law holds."""
        sample = self.sample
        if self.fit is None or not self.fit.law.has_optimum:
            return sample.loss
        best = self.fit.surface.first(1)
        return np.asarray(sample.loss * best(sample.params, sample.tokens)[0] / best.fitted(sample))

    @cached_property
    def has_best_size(self) -> bool:
        """Whether it can trade N against D. A ladder along one path, such as D = 20N, cannot."""
        sample = self.sample
        is_one_path = sample.on_one_line and np.ptp(np.log(sample.flops)) > np.ptp(np.log(sample.params)) / 2
        return self.fit is not None and self.fit.law.has_optimum and not is_one_path

    def recorded(self, column: str) -> set[str]:
        rows = usable(self.points)
        return set(rows[column].dropna().astype(str)) - {""} if column in rows else set()


def recipes_of(
    points: pd.DataFrame, settings: FitSettings, studies: Sequence[str] | None
) -> dict[str, Recipe]:
    """Make a recipe of each of a table's `studies`, or of all of them."""
    if isinstance(studies, str):
        raise InputError("compare takes two or more studies: name them with --studies (studies=[…])")
    recipes = {}
    for name in progress(list(dict.fromkeys(studies or sorted(points["study"].unique()))), "fitting studies"):
        try:
            recipes[name] = Recipe.of_points(one_study(points, name), settings)
        except InputError as error:
            raise type(error)(f"study {name!r}: {error}") from None
    return recipes


def small_recipes(points: pd.DataFrame, settings: FitSettings) -> dict[str, Recipe]:
    """Find the studies that have enough runs to be compared, but too few for a law. Nothing is fitted."""
    recipes = {}
    for name, rows in by_study(points).items():
        with suppress(InputError):
            recipe = Recipe.without_law(rows, settings)
            if recipe.sample.lack(law_named(settings.law), len(settings.pin)):
                recipes[name] = recipe
    return recipes


def check_laws(recipes: Mapping[str, Recipe], baseline: str | None) -> str:
    """Check that each study has a law to share with the baseline, and give the baseline's name."""
    if len(recipes) < 2:
        raise InputError(
            f"compare needs two or more studies, not {list(recipes)}; name them in a study column"
        )
    if baseline is None:
        baseline = min(recipes, key=lambda name: recipes[name].fit is None)
    if baseline not in recipes:
        raise InputError(f"the baseline must be one of {', '.join(map(repr, recipes))}, not {baseline!r}")
    for name, recipe in recipes.items():
        if not len(recipe.sample):
            raise InputError(f"{name!r} is not a law fitted to runs, so nothing says how sure its loss is")
        if recipe.fit and not (law := recipe.fit.law).has_optimum and law.scales != (FLOPS,):
            raise InputError(f"the {law.name} law says nothing of compute; use a law in N and D, or in flops")
        if name != baseline and not (recipe.fit or recipes[baseline].fit):
            raise TooFewPoints(
                f"too few points: neither {name!r} nor the baseline {baseline!r} has the sizes and budgets "
                "for a law, whose shape the other could borrow. Choose a baseline that has, or use "
                "--law flops if each study has a single size"
            )
    return baseline


def check_comparable(recipes: Mapping[str, Recipe]) -> list[str]:
    """Refuse losses that are known to mean different things, and give a note on what could not be checked."""
    for setting in ("metric", "ceiling", "count"):
        values = {name: getattr(recipe.settings, setting) for name, recipe in recipes.items()}
        if len(set(values.values())) > 1:
            raise InputError(f"the laws must be fitted with the same {setting}, not {_listed(values)}")
    notes = []
    metric = next(iter(recipes.values())).settings.metric
    for column, plural in _LOSS_CONDITIONS.items():
        recorded = {name: found for name, recipe in recipes.items() if (found := recipe.recorded(column))}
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
    if not same_validation_set(*recipes.values()) and not notes:
        notes.append(
            "Not every study records a validation_set. This holds only if all were scored on the same one."
        )
    return notes


def describe_inputs(recipes: Mapping[str, Recipe]) -> Iterator[str]:
    """Name the values at which each law with further inputs is compared, since they may differ."""
    for name, recipe in recipes.items():
        held = {each: usable(recipe.points)[each].iloc[0] for each in recipe.settings.input_names}
        if inputs := recipe.fit.reference_inputs if recipe.fit else held:
            values = ", ".join(f"{input_name}={value:.3g}" for input_name, value in inputs.items())
            yield f"{name} is compared at the inputs that its forecasts take by default: {values}."


def same_validation_set(*recipes: Recipe) -> bool:
    recorded = [recipe.recorded("validation_set") for recipe in recipes]
    return all(recorded) and len(set().union(*recorded)) == 1


def _listed(values: Mapping[str, object]) -> str:
    return "; ".join(f"{value!r} in {name!r}" for name, value in values.items())
