"""Tells the settings of a sweep from repeated seeds, and finds the best setting at each (N, D)."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from sl_tracker.numerics import Array, group_close_values, number_groups
from sl_tracker.points.factors import levels_of
from sl_tracker.points.schema import GROUP_RATE, Kind, Role, table_columns
from sl_tracker.points.table import Arrays

# Values within 1% are the same. A budget is rounded to whole steps, and one rate may be written as 0.00195
# and as 0.001953.
_ROUNDING = 0.01


class Sweep(NamedTuple):
    """Each array has an entry for each row."""

    # Rows with the same N and D share a cell. Within it, the seeds of one setting share a setting number.
    cell: np.ndarray
    setting: np.ndarray
    # The mean loss over the seeds of the row's setting, and the lowest such mean in its cell.
    mean_loss: Array
    best_loss: Array


def compare_settings(table: Arrays, inputs: Collection[str] = (), further: Collection[str] = ()) -> Sweep:
    """Compare the settings at each (N, D). Seeds are averaged first, so that a lucky one cannot win.

    A column in `inputs` is an input of the law, so rows that differ in it do not compete. The columns
    in `further` are settings beyond those of the schema.
    """
    budget = group_close_values(np.nan_to_num(table["tokens"], nan=1), _ROUNDING)
    settings = {name: values for name, values in _settings(table, budget).items() if name not in inputs}
    levels = [levels_of(table[name]) for name in further]
    # A row that records no setting cannot be said to have lost, so such rows get cells of their own.
    is_known = np.any(
        [np.full(len(budget), bool(further)), *(values > 0 for values in settings.values())], axis=0
    )
    cell = number_groups(table["params"], budget, is_known, *(table[name] for name in inputs))
    rates = [name for name in settings if name.startswith(GROUP_RATE)]
    setting = number_groups(
        cell, *levels, *(_choices(settings[name]) for name in settings if name not in rates)
    )
    if rates:
        setting = number_groups(setting, *_group_choices([settings[name] for name in rates], setting))
    mean_loss = (np.bincount(setting, table["loss"]) / np.bincount(setting))[setting]
    best_loss = np.full(len(cell), np.inf)
    np.minimum.at(best_loss, cell, mean_loss)
    return Sweep(cell, setting, mean_loss, best_loss[cell])


def _settings(table: Arrays, budget: np.ndarray) -> dict[str, Array]:
    """Give each setting as numbers, which are positive where the setting is known."""
    settings = {
        column.name: pd.factorize(table[column.name])[0] + 1.0
        if column.kind is Kind.LABEL
        else table[column.name].astype(float)
        for column in table_columns(table)
        if column.role is Role.SETTING
    }
    if "lr" in settings:
        trunk = number_groups(table["run"], table["params"])
        settings["lr"] = np.where(_follows_schedule(trunk, budget, settings["lr"]), np.nan, settings["lr"])
    return settings


def _choices(values: Array) -> np.ndarray:
    """Number the distinct values of a setting. The unknown ones share a number."""
    return group_close_values(np.where(values > 0, values, 1e300), _ROUNDING)


def _group_choices(rates: list[Array], setting: np.ndarray) -> Iterator[np.ndarray]:
    """Number the distinct rates of each parameter group.

    A run that records no group's rate counts as a seed of the runs that match it otherwise, if those all
    agree.
    """
    is_recorded = np.any(np.array(rates) >= 0, axis=0)
    for values in rates:
        # A frozen group has the rate zero, which is a choice like any other.
        choices = pd.Series(np.where(values == 0, -1, _choices(values))).where(is_recorded)
        lowest, highest = (choices.groupby(setting).transform(end) for end in ("min", "max"))
        yield choices.fillna(lowest.where(lowest == highest)).to_numpy()


def _follows_schedule(trunk: np.ndarray, budget: np.ndarray, lr: np.ndarray) -> np.ndarray:
    """Find the rows whose `lr` is the rate at the time of logging, and not a setting.

    Such a rate changes along a trunk that has one row for each budget.
    """

    def distinct(values: np.ndarray) -> np.ndarray:
        firsts = np.unique(number_groups(trunk, values), return_index=True)[1]
        return np.bincount(trunk[firsts])

    return np.asarray(((distinct(lr) > 1) & (distinct(budget) == np.bincount(trunk)))[trunk])
