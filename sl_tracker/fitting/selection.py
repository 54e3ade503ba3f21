"""Applies the settings to the points table: which metric, which count of N, which rows."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.fitting.sample import COLUMNS
from sl_tracker.fitting.settings import Settings
from sl_tracker.laws.forms import law_named
from sl_tracker.points.table import Source, one_study, read_points


def select_points(
    source: Source, study: str | None, columns: Mapping[str, str] | None, settings: Settings
) -> pd.DataFrame:
    """One study's table, with `params` and `loss` holding what the law is to be fitted on."""
    table = read_points(source, columns=settings.columns(columns), higher_is_better=settings.higher_is_better)
    points = one_study(table, study).reset_index(drop=True)
    if settings.count != "params":
        _use_count(points, settings.count)
    if settings.ceiling is not None:
        _use_ceiling(points, settings.metric, settings.ceiling)
    variables = law_named(settings.law).variables
    if len(variables) == 1:
        _keep_frontier(points, COLUMNS[variables[0]])
    return points


def count_in_use(points: pd.DataFrame, settings: Settings) -> str:
    """The count that outputs should name: the table's own `params` may be one of the others."""

    def is_params(column: str) -> bool:
        return column in points and bool((points[column] == points["params"]).all())

    if settings.count != "params" or is_params("active_params"):
        return settings.count
    if is_params("total_params"):
        return (
            "total_params"
            if "active_params" in points and points["active_params"].notna().all()
            else "params"
        )
    return "non_embedding_params" if is_params("non_embedding_params") else "params"


def _use_count(points: pd.DataFrame, count: str) -> None:
    if count == "flops_per_token":
        points["params"] = points["flops"] / points["tokens"]
        return
    if count not in points:
        raise InputError(f"count={count!r} needs a column of that name, and the points have none")
    points["params"] = points[count].astype(float)
    points.loc[(points["left_out"] == "") & ~(points["params"] > 0), "left_out"] = f"no {count}"


def _use_ceiling(points: pd.DataFrame, metric: str, ceiling: float) -> None:
    used = points["left_out"] == ""
    if (top := points.loc[used, "loss"].max()) >= ceiling:
        raise InputError(
            f"{metric} reaches {top:g}, but it must stay under its ceiling of {ceiling:g}; "
            "if it is a percentage, the ceiling is 100"
        )
    points["loss"] = ceiling - points["loss"]


def _keep_frontier(points: pd.DataFrame, column: str) -> None:
    """A law in one variable describes the best that each value of it can do."""
    used = points[points["left_out"] == ""]
    cells = used.groupby([column, *({"params", "tokens"} - {column})])["loss"].transform("mean")
    ordered = cells.iloc[np.lexsort([cells, used[column]])]
    beaten = ordered.index[ordered > ordered.cummin()]
    points.loc[beaten, "left_out"] = f"a run with no more {column} has a lower loss"
