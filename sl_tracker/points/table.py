"""The points table: one row for each measured loss, with the reason for any that does not feed the law."""

import os
from collections.abc import Mapping

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError

Source = pd.DataFrame | str | os.PathLike[str]


def read_points(source: Source, *, columns: Mapping[str, str] | None = None) -> pd.DataFrame:
    """Read and check a table. `columns` maps our names to the table's, such as {"loss": "bpb"}."""
    frame = source if isinstance(source, pd.DataFrame) else pd.read_csv(source, float_precision="round_trip")
    points = frame.reset_index(drop=True)
    if "active_params" in points and "params" in points:
        points["params"] = points["active_params"].fillna(points["params"])
    for ours, theirs in (columns or {}).items():
        points[ours] = points[theirs]
    for name in ("params", "tokens", "loss"):
        if name not in points:
            raise InputError(f"the table has no column {name!r}")
        points[name] = points[name].astype(float)
    six_nd = 6 * points["params"] * points["tokens"]
    points["flops"] = points["flops"].astype(float).fillna(six_nd) if "flops" in points else six_nd
    if "run" not in points:
        points["run"] = [f"row {index + 1}" for index in range(len(points))]
    for name in ("study", "run", "left_out"):
        points[name] = points[name].fillna("").astype(str) if name in points else ""
    if "annealed" in points:
        points.loc[(points["left_out"] == "") & points["annealed"].eq(False), "left_out"] = "not annealed"
    points.loc[(points["left_out"] == "") & ~np.isfinite(points["loss"]), "left_out"] = "no finite loss"
    return points


def usable(points: pd.DataFrame) -> pd.DataFrame:
    """The rows that feed the law."""
    return points[points["left_out"] == ""]


def studies(points: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {str(name): rows for name, rows in points.groupby("study", sort=True)}


def one_study(points: pd.DataFrame, study: str | None) -> pd.DataFrame:
    """The rows of the named study, or of the only one. Studies are never pooled."""
    names = sorted(points["study"].unique())
    if study is None and len(names) <= 1:
        return points
    listed = ", ".join(map(repr, names))
    if study is None:
        raise InputError(
            f"the points come from {len(names)} studies, whose losses do not compare: {listed}. "
            "Choose one with --study (study= in Python)"
        )
    if study not in names:
        raise InputError(f"there is no study {study!r}; the points have {listed}")
    return points[points["study"] == study]
