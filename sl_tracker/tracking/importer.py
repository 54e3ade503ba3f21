"""Brings a table or logs into MLflow with a run for each row. Importing them again adds nothing twice."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from time import time_ns
from typing import Any

import pandas as pd
from filelock import FileLock

from sl_tracker.credentials import public_uri, redact
from sl_tracker.errors import InputError
from sl_tracker.points.exclusions import NO_LOSS, REPEATED_DATA, depends_on_other_rows, exclude_for_law
from sl_tracker.points.factors import split_by_factors
from sl_tracker.points.origins import describe_origins, origins_of
from sl_tracker.points.schema import SCHEMA, Role
from sl_tracker.points.sizes import format_size
from sl_tracker.points.table import left_out_rows
from sl_tracker.sources.missing_tokens import require_tokens_if_implied
from sl_tracker.sources.reading import Reading
from sl_tracker.sources.tables import Columns, TableSource, without_secrets
from sl_tracker.tracking import keys
from sl_tracker.tracking.client import connect, find_experiment
from sl_tracker.tracking.earlier_imports import as_imported_before
from sl_tracker.tracking.many_points import add_curves, add_points, stored_points, update_points
from sl_tracker.tracking.own_runs import PointRun
from sl_tracker.tracking.reading.experiments import is_active
from sl_tracker.tracking.spool import files as spool

# These columns describe the run that a row was exported from, and not the one that is made here.
_NOT_KEPT = {column.name for column in SCHEMA if column.role is Role.BOOKKEEPING} - {"sl.problem"} | {
    "annealed"
}


@dataclass
class Imported:
    experiment: str
    tracking_uri: str
    rows: int
    added: int = 0
    updated: int = 0
    unchanged: int = 0
    left_out: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        counts = f"{self.added:,} added, {self.updated:,} updated, {self.unchanged:,} already there"
        lines = [f"{self.rows:,} rows for {self.experiment!r} at {self.tracking_uri}: {counts}."]
        lines.append(describe_origins(self.columns))
        lines += [f"Left out of fits ({count:,}): {reason}" for reason, count in self.left_out.items()]
        if any(reason.startswith("not the best") for reason in self.left_out):
            lines.append("A fit that names those settings with --input or --mixture uses these rows too.")
        return "\n".join(lines + self.notes)


def import_points(
    source: TableSource,
    experiment: str,
    *,
    tracking_uri: str | None = None,
    columns: Columns | None = None,
    study: str | None = None,
    runs: TableSource | None = None,
) -> Imported:
    """Import a table or logs, which are checked as a whole before anything is written.

    `study` is for rows that name none, and `runs` is the table of runs for logs.
    """
    reading = Reading(source, columns, runs=runs)
    table, curves = reading.points_as_given, reading.curves if reading.logs else None
    require_tokens_if_implied(table)
    table["study"] = table["study"].mask(table["study"] == "", study or "")
    points = _point_runs(table)
    judged = exclude_for_law(split_by_factors(without_secrets(table)))
    reasons = dict(Counter(left_out_rows(judged)["left_out"]))
    with connect(tracking_uri, create=True) as client:
        experiment_id = find_experiment(client, experiment, create=True).experiment_id
        result = Imported(
            experiment,
            public_uri(client.tracking_uri),
            len(table),
            left_out=reasons,
            columns=origins_of(table),
        )
        # Two machines can still both make a row's run; readers then count the two as one.
        with FileLock(spool.default_folder() / f"import-{_digest(result.tracking_uri, experiment)}.lock"):
            known = stored_points(client, experiment_id)
            points = as_imported_before(points, known)
            result.updated = update_points(client, experiment_id, points, known)
            new = [point for point in points if point.id not in known]
            add_points(client, experiment_id, new)
            if curves is not None:
                ids = {name: point.id for name, point in zip(table["name"], points, strict=True)}
                add_curves(client, experiment_id, ids, curves)
    result.added, result.unchanged = len(new), len(points) - len(new) - result.updated
    active = {key for key, run in known.items() if is_active(run)}
    if active - {point.id for point in points}:
        # Beside the experiment's other points, a comparison of losses may come out otherwise.
        result.left_out = {reason: n for reason, n in reasons.items() if not depends_on_other_rows(reason)}
    result.notes = _notes({point.id for point in points}, set(known), active)
    return result


def _notes(ids: set[str], known: set[str], active: set[str]) -> list[str]:
    notes = []
    if deleted := len(ids & (known - active)):
        notes.append(f"Rows whose runs were deleted stay out until you restore them in MLflow: {deleted:,}.")
    places = {key.partition("-")[0] for key in active - ids}
    if rivals := sum(key.partition("-")[0] in places for key in ids - known):
        notes.append(
            f"New rows with the run, params and tokens of an earlier import but another loss: {rivals:,}. "
            "Both count; if these are corrections, delete the earlier runs in MLflow."
        )
    return notes


def _point_runs(table: pd.DataFrame) -> list[PointRun]:
    for name in table.columns:
        if len(keys.escape(name)) > keys.LONGEST_NAME:
            raise InputError(
                f"the header {name[:60]!r}… is too long for MLflow, which takes {keys.LONGEST_NAME}"
            )
    time, seen, points = time_ns() // 10**6 - len(table), Counter[str](), []
    tags = {keys.COLUMNS: keys.value(json.dumps(origins_of(table)))}
    records: list[Any] = table.to_dict("records")
    # The runs start a millisecond apart, so that MLflow lists them in the order of the table.
    for position, row in enumerate(records):
        # A row's id comes from its content, so that sorting the table or adding rows to it changes no id.
        place = _digest(row["study"], row["run"], row["params"], row["tokens"])
        content = f"{place}-{_digest(row['loss'])}"
        seen[content] += 1
        metrics, facts = _split(row)
        name = row.get("name") or row["run"] + (
            f" @ {format_size(row['tokens'])}" if row["tokens"] > 0 else ""
        )
        # A reason is not stored if it depends on the other rows, or on the metric that is fitted.
        is_relative = row["left_out"] in (NO_LOSS, REPEATED_DATA) or depends_on_other_rows(row["left_out"])
        problem = "" if is_relative else redact(row["left_out"])
        name = keys.value(redact(str(name)))[: keys.LONGEST_NAME]
        points.append(
            PointRun(f"{content}-{seen[content]}", name, time + position, 0, metrics, facts, problem, tags)
        )
    return points


def _split(row: Mapping[str, Any]) -> tuple[dict[str, float], dict[str, str]]:
    """Split a row into its numbers, which become metrics, and the rest, which become facts."""
    metrics, facts = {}, {}
    for name, value in row.items():
        if name in _NOT_KEPT or pd.isna(value) is True or str(value) == "":
            continue
        if isinstance(value, int | float) and not isinstance(value, bool):
            metrics[name] = float(value)
        else:
            facts[name] = redact(str(value))
    return metrics, facts


def _digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:16]
