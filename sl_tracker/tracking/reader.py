"""MLflow experiments as the points table."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd
from mlflow.entities import Run

from sl_tracker.errors import InputError, TooFewPoints
from sl_tracker.limits import MAX_SIZE
from sl_tracker.points.columns import FIRST_COLUMNS
from sl_tracker.points.table import read_points
from sl_tracker.tracking import keys, mapping
from sl_tracker.tracking.client import connect
from sl_tracker.tracking.grouping import name_studies, name_trunks
from sl_tracker.tracking.rows import TRUNK_KEY, Row, by_kind, point_row, trunk_row
from sl_tracker.tracking.search import search

_UNMAPPED = "not logged by sl-tracker, and its keys are not mapped"


def read_experiments(
    experiments: str | Sequence[str],
    *,
    tracking_uri: str | None = None,
    columns: Mapping[str, str] | None = None,
    higher_is_better: bool = False,
) -> pd.DataFrame:
    """The points of one or several experiments, with a row for each run that is left out too.

    `columns` maps our names to the keys of runs that never used the callback, or to other columns of
    those that did.
    """
    with connect(tracking_uri) as client:
        return to_points(search(client, experiments), columns=columns, higher_is_better=higher_is_better)


def to_points(
    runs: Sequence[Run], *, columns: Mapping[str, str] | None = None, higher_is_better: bool = False
) -> pd.DataFrame:
    points, trunks = to_rows(runs, columns or {}, higher_is_better)
    fruitful = {run.data.tags.get(keys.PARENT) for run in runs if run.data.tags.get(keys.KIND) == keys.POINT}
    rows = points + [trunk for trunk in trunks if trunk["run_id"] not in fruitful]
    if not rows:
        raise TooFewPoints("the experiment has no training runs yet")
    name_studies(rows)
    return read_points(to_frame(rows), higher_is_better=higher_is_better)


def to_rows(
    runs: Sequence[Run], columns: Mapping[str, str], higher_is_better: bool = False
) -> tuple[list[Row], list[Row]]:
    """A row for each point, ours or mapped, and one for each trunk. Studies are not yet told apart."""
    if unknown := [name for name in columns if name not in (*mapping.NUMBERS, *mapping.TEXTS)]:
        known = ", ".join((*mapping.NUMBERS, *mapping.TEXTS))
        raise InputError(f"{unknown[0]!r} is not a column that can be chosen; those are {known}")
    kinds, by_id = by_kind(runs), {run.info.run_id: run for run in runs}
    parents = {run.info.run_id: by_id.get(run.data.tags.get(keys.PARENT)) for run in runs}
    points = [point_row(run, parents[run.info.run_id]) for run in kinds[keys.POINT]]
    trunks = [trunk_row(run) for run in kinds[keys.TRUNK]]
    unused = _choose_columns(points, columns)
    has_own = any(run.info.lifecycle_stage == "active" for run in kinds[keys.POINT] + kinds[keys.TRUNK])
    # Beside points of ours, other runs join the fit only when the user's mapping is meant for them.
    if kinds[""] and (not has_own or unused or {"params", "tokens"} <= columns.keys()):
        points += mapping.mapped_rows(kinds[""], parents, columns)
    elif unused and points:
        names = ", ".join(sorted({name for row in points for name in row} - {TRUNK_KEY}))
        raise InputError(f"no point has {columns[unused[0]]!r} to use as {unused[0]}; they have {names}")
    else:
        points += [mapping.unmapped_row(run, parents[run.info.run_id], _UNMAPPED) for run in kinds[""]]
    for row in points:
        row["left_out"] = row["left_out"] or _bad_number(row, higher_is_better)
    name_trunks(trunks + points)
    return points, trunks


def to_frame(rows: Sequence[Row]) -> pd.DataFrame:
    frame = pd.DataFrame(rows).drop(columns=TRUNK_KEY, errors="ignore")
    return frame.reindex(columns=list(dict.fromkeys([*FIRST_COLUMNS, *frame])))


def _choose_columns(points: Sequence[Row], columns: Mapping[str, str]) -> list[str]:
    """Apply `columns` to our own points; gives the names whose column none of them has."""
    usable = {ours: theirs for ours, theirs in columns.items() if any(theirs in row for row in points)}
    for row in points if usable else ():
        values = {ours: row.get(theirs) for ours, theirs in usable.items()}
        for ours, value in values.items():
            if ours in row and usable[ours] != ours:
                row[f"original_{ours}"] = row[ours]
            row[ours] = str(value or "") if ours in mapping.TEXTS else value
            if value is None and ours in mapping.CORE:
                row["left_out"] = row["left_out"] or f"it has no {usable[ours]!r}"
        if "run" in usable:
            row[TRUNK_KEY] = row["run"]
    return [ours for ours in columns if ours not in usable]


def _bad_number(row: Row, higher_is_better: bool) -> str:
    """One broken run is left out; in a table it would be an error, but runs cannot be edited."""
    loss = row.get("loss")
    if isinstance(loss, float) and not abs(loss) < MAX_SIZE:
        return "diverged: its loss is not finite"
    for name in (
        *mapping.CORE,
        "flops",
        "total_params",
        "active_params",
        "non_embedding_params",
        "unique_tokens",
    ):
        value = row.get(name, math.nan)
        least = -MAX_SIZE if name == "loss" and higher_is_better else 0
        if not isinstance(value, float) or value <= least or value > MAX_SIZE:
            if name in mapping.CORE:
                return f"its {name} is {value!r}, and must be a positive number"
            row[name] = math.nan
    return ""
