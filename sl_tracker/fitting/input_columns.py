"""Finds a law's further inputs and its several losses among the columns of the points table."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from sl_tracker.effects.experts import with_dense_as_one
from sl_tracker.effects.space import SUM_TOLERANCE
from sl_tracker.errors import InputError
from sl_tracker.fitting.fit_settings import NO_LOSS_YET, FitSettings
from sl_tracker.numerics import Array, group_close_values, number_groups
from sl_tracker.points.exclusions import NOT_USUAL, REPEATED_DATA, depends_on_other_rows, leave_out
from sl_tracker.points.factors import factor_columns, is_setting, levels_of
from sl_tracker.points.origins import header_of, with_origins
from sl_tracker.points.schema import FIRST_COLUMNS, NOT_INPUTS
from sl_tracker.sources.cells import read_counts
from sl_tracker.sources.formulas import evaluate, missing_key
from sl_tracker.wording import listed, shorten

# A column has a usual value if this share of the distinct runs was tried with no other.
_UNTOUCHED = 2 / 3


def with_inputs(
    points: pd.DataFrame, settings: FitSettings, columns: Mapping[str, str] | None
) -> pd.DataFrame:
    """Add the inputs that `columns` maps, and join the studies that a reader told apart only by an input."""
    if not settings.input_names:
        return points

    def look_up(key: str) -> Array | None:
        return _numbers(points[found[0]]) if (found := _matching(points, key)) else None

    mapped = {name: (columns or {})[name] for name in settings.mapped_inputs(columns)}
    for name, formula in mapped.items():
        if absent := missing_key(formula, look_up):
            raise _no_column(points, absent, name)
    points = points.assign(**{name: evaluate(formula, look_up) for name, formula in mapped.items()})
    names = [found for each in (*settings.input_names, *mapped.values()) for found in _matching(points, each)]
    splits = rf"(^| )({'|'.join(map(re.escape, names))})=\S+"
    return (
        points.assign(study=points["study"].str.replace(splits, "", regex=True).str.strip())
        if names
        else points
    )


def resolve_columns(points: pd.DataFrame, settings: FitSettings) -> tuple[pd.DataFrame, FitSettings]:
    """Expand patterns such as "weight_*", make those columns numeric, and leave out rows that lack them."""
    points = points.reset_index(drop=True)
    reasons = points["left_out"].to_numpy(object, copy=True)
    # A reader judged these rows for a law in N and D alone. They are judged again, and may lack an input.
    reasons[np.isin(reasons, [REPEATED_DATA, *filter(depends_on_other_rows, set(reasons))])] = ""
    inputs = _expand(points, settings.inputs, "an input")
    # A pattern for the weights of a mixture is not meant to catch the weight decay.
    mixture = [
        name
        for name in _expand(points, settings.mixture, "a weight")
        if name in settings.mixture or not (name in inputs or is_setting(name))
    ]
    losses = {
        name: weight for each, weight in settings.losses.items() for name in _expand(points, [each], "a loss")
    }
    if reserved := [name for name in (*inputs, *mixture) if name in NOT_INPUTS]:
        raise InputError(f"{reserved[0]!r} has a meaning of its own here, so it cannot name a further input")
    if settings.mixture and len(mixture) < 2:
        raise InputError(
            f"a mixture needs two weights or more, and there is only {listed(mixture) or 'none'}"
        )
    numbers = {name: _numbers(points[_matching(points, name)[0]]) for name in (*inputs, *mixture, *losses)}
    numbers |= {name: with_dense_as_one(name, numbers[name]) for name in inputs}
    for name in (*inputs, *losses):
        is_missing = ~np.isfinite(numbers[name]) | ((numbers[name] <= 0) & (name in losses))
        if (reasons == "").any() and is_missing[reasons == ""].all():
            raise InputError(f"{name} must hold a number for each run, and it holds none")
        leave_out(reasons, is_missing, f"no {name}")
    if mixture:
        # A run seldom records the domains that it does not use.
        numbers |= {name: np.where(np.isnan(numbers[name]), 0, numbers[name]) for name in mixture}
        _check_weights(np.array([numbers[name] for name in mixture]), mixture, reasons)
    if losses:
        total = sum(losses.values())
        losses = {name: weight / total for name, weight in losses.items()}
        numbers["loss"] = np.array(list(losses.values())) @ [numbers[name] for name in losses]
        points = with_origins(
            points.drop(columns=NO_LOSS_YET, errors="ignore"), {"loss": ", ".join(settings.losses)}
        )
    # Columns are set one at a time, which is slow, so those that are right already are left alone.
    changed = {
        name: x for name, x in numbers.items() if name not in points or not np.array_equal(points[name], x)
    }
    points = points.assign(**changed)
    settings = replace(settings, inputs=inputs, mixture=mixture, losses=losses)
    if settings.input_names:
        _leave_out_ablations(points, settings.input_names, reasons)
    return points.assign(left_out=reasons), settings


def _leave_out_ablations(points: pd.DataFrame, inputs: Sequence[str], reasons: np.ndarray) -> None:
    """Leave out the runs that changed another column, if most N, D and inputs had only its usual value.

    The best run of such a sweep would make those few inputs look better than the others.
    """
    rows = np.flatnonzero(reasons == "")
    if not len(rows):
        return
    budget = group_close_values(np.nan_to_num(points["tokens"].to_numpy(float)[rows], nan=1))
    cell = number_groups(budget, *(points[name].to_numpy()[rows] for name in ("params", *inputs)))
    for name in factor_columns(points, inputs) if cell.max() + 1 < len(rows) else []:
        values = points[name].to_numpy()[rows]
        # Other text and flags are as likely to be bookkeeping, and a blank is no change.
        if values.dtype.kind not in "fiu" and not is_setting(name):
            continue
        level = levels_of(values)
        is_other = (level != np.bincount(level).argmax()) & pd.notna(values)
        others, usual = np.bincount(cell, is_other), np.bincount(cell, ~is_other)
        if (others == 0).mean() > _UNTOUCHED:
            is_ablation = np.isin(np.arange(len(points)), rows[is_other & (usual[cell] > 0)])
            leave_out(reasons, is_ablation, NOT_USUAL.format(name))


def _check_weights(weights: Array, names: list[str], reasons: np.ndarray) -> None:
    sums = weights.sum(axis=0)
    is_wrong = ~(np.abs(sums - 1) <= SUM_TOLERANCE) | (weights < 0).any(axis=0)
    # Runs from before the mixture was recorded have no weights at all, which says nothing against the names.
    recorded = (reasons == "") & weights.any(axis=0)
    if 2 * is_wrong[recorded].sum() > recorded.sum():
        row = np.flatnonzero(recorded & is_wrong)[0]
        problem = "one is negative" if weights[:, row].min() < 0 else f"they sum to {sums[row]:.4g}"
        raise InputError(
            "the weights of a mixture are shares that sum to 1, but in most runs "
            f"{shorten(listed(names), 300)} are not: in one, {problem}. Name every domain, and give "
            "percentages and counts as shares"
        )
    leave_out(reasons, is_wrong, "the weights of its mixture are not shares that sum to 1")


def _expand(points: pd.DataFrame, patterns: Iterable[str], role: str) -> list[str]:
    names = []
    for pattern in patterns:
        if not (found := _matching(points, pattern)):
            raise _no_column(points, pattern, role)
        names += found if any(mark in pattern for mark in "*?") else [pattern]
    return list(dict.fromkeys(names))


def _matching(points: pd.DataFrame, pattern: str) -> list[str]:
    """Give the columns of that name or pattern. A reader may have renamed one, as `learning_rate` to `lr`."""
    if pattern in points:
        return [pattern]
    return [
        name for name in map(str, points) if header_of(points, name) == pattern or fnmatchcase(name, pattern)
    ]


def _no_column(points: pd.DataFrame, name: str, role: str) -> InputError:
    others = [str(each) for each in points if each not in FIRST_COLUMNS]
    return InputError(
        f"the points have no column {name!r} to use as {role}; "
        f"beside N, D and the loss they have {shorten(', '.join(others), 400) or 'none'}"
    )


def _numbers(column: pd.Series) -> Array:
    """Read numbers, which text may write with a suffix, as in "4k". Anything else is NaN."""
    if column.dtype.kind in "fiub":
        return column.to_numpy(float, na_value=np.nan)
    return read_counts(column, ".").values
