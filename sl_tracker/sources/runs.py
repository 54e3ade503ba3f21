"""Turns a tracker's runs into the points table: names their trunks and studies, and checks their numbers."""

import math
from collections.abc import Collection, Mapping, Sequence
from hashlib import sha256
from typing import NamedTuple

import pandas as pd

from sl_tracker.errors import InputError, TooFewPoints
from sl_tracker.limits import MAX_SIZE
from sl_tracker.points.exclusions import DELETED
from sl_tracker.points.factors import split_by_factors
from sl_tracker.points.origins import DERIVED, with_origins
from sl_tracker.points.schema import CONDITIONS, FIRST_COLUMNS, REQUIRED, SIZES, column_of_fact
from sl_tracker.points.table import split_studies
from sl_tracker.sources.cells import cell_text
from sl_tracker.sources.checkpoints import CHECKPOINT
from sl_tracker.sources.formulas import as_number, evaluate, quoted_text, split_choices
from sl_tracker.sources.mapping import MAPPABLE, is_text_column, mapped_rows, unmapped_row
from sl_tracker.sources.records import Row, RunRecord
from sl_tracker.sources.tables import Columns, read_table

# This key of a row identifies its trunk until the trunks have been given distinct names.
TRUNK_KEY = "trunk key"
# This key of one of our own points holds the columns that it was imported from, until those are applied.
ORIGINS_KEY = "origins key"
_ALWAYS_KEPT = {"params", "loss", "left_out", "name", "run_id", "experiment_id", "annealed", TRUNK_KEY}
_UNMAPPED = "not logged by sl-tracker, and its keys are not mapped"


class RunRows(NamedTuple):
    """Runs as rows, before their studies are told apart.

    `mapping` gives the key or formula that each of our columns was read from, where that is not its own name.
    """

    points: list[Row]
    trunks: list[Row]
    mapping: dict[str, str]


def point_rows(
    own: list[Row],
    trunks: list[Row],
    others: Sequence[RunRecord],
    columns: Columns | None,
    higher_is_better: bool,
) -> RunRows:
    """Give a row for each point, and name the trunks of those rows and of `trunks`.

    Args:
        own: The points that the callback logged or that were imported.
        trunks: The callback's trunks.
        others: The runs that never used the callback.
        columns: Maps our names to the keys of `others`, or to other columns of `own`.
        higher_is_better: Whether the loss is a score, which may then be zero or negative.
    """
    chosen, ignored = split_choices(columns)
    chosen = {"data" if ours == "dataset" else ours: theirs for ours, theirs in chosen.items()}
    if unknown := [name for name in chosen if name not in MAPPABLE and not column_of_fact(name)]:
        raise InputError(
            f"{unknown[0]!r} is not a column that can be chosen; those are {', '.join(MAPPABLE)}"
        )
    _check_ignored(ignored, own + trunks, others)
    others = [run.without(set(ignored) - set(chosen.values())) for run in others] if ignored else others
    origins = [row.pop(ORIGINS_KEY, {}) for row in own]
    unused = _choose_columns(own, chosen, others)
    if changed := (chosen.keys() - unused) & set(SIZES):
        for row, origin in zip(own, origins, strict=True):
            _derive_again(
                row, [name for name in DERIVED.keys() - changed if origin.get(name) == DERIVED[name]]
            )
    imported = {name: x for name, x in _shared_origins(own, origins).items() if name not in ignored}
    has_own = any(row["left_out"] != DELETED for row in own + trunks)
    mapping = chosen
    # Beside points of our own, other runs join the fit only when the user's mapping is meant for them.
    if others and (not has_own or unused or {"params", "tokens"} <= chosen.keys()):
        foreign, mapping = mapped_rows(others, chosen)
        mapping = mapping if has_own else DERIVED | mapping
    elif unused and own:
        names = ", ".join(sorted({name for row in own for name in row} - {TRUNK_KEY}))
        raise InputError(f"no point has {chosen[unused[0]]!r} to use as {unused[0]}; they have {names}")
    else:
        foreign = [unmapped_row(run, _UNMAPPED) for run in others]
    for name in set(ignored) - _ALWAYS_KEPT:
        for row in own + trunks + foreign:
            row.pop(name, None)
    has_tokens = any(
        _is_positive(row.get("tokens")) or _is_positive(row.get("flops")) for row in own + foreign
    )
    for row in foreign:
        row[TRUNK_KEY] = f"{row['experiment_id']} {row['run']}" if row.get("run") else row["run_id"]
    for row in own + foreign:
        row["left_out"] = row["left_out"] or _bad_number(row, higher_is_better, has_tokens)
    _name_trunks(trunks + own + foreign)
    return RunRows(own + foreign, trunks, imported | mapping)


def _derive_again(row: Row, names: Collection[str]) -> None:
    """Work out anew the sizes that an import derived by C = 6ND, since the user has changed the others."""
    for name in filter(names.__contains__, DERIVED):
        params, tokens, flops = (as_number(row.get(each)) or math.nan for each in DERIVED)
        active = as_number(row.get("active_params")) or params
        worked_out = {
            "params": flops / 6 / tokens,
            "tokens": flops / (6 * active),
            "flops": 6 * active * tokens,
        }
        row[name] = worked_out[name]


def _shared_origins(points: Sequence[Row], origins: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Name the columns that the points were imported from. Several imports may have used several."""
    used = [origin for row, origin in zip(points, origins, strict=True) if not row["left_out"]]
    names = {name for origin in used for name in origin} & {*DERIVED, "loss"}
    return {name: " or ".join(sorted({origin.get(name, name) for origin in used})) for name in names}


def rows_to_points(rows: Sequence[Row], mapping: Mapping[str, str], higher_is_better: bool) -> pd.DataFrame:
    if not rows:
        raise TooFewPoints("the experiment has no training runs yet")
    frame = rows_to_frame(rows).assign(study=_study_names(rows, [not row["left_out"] for row in rows]))
    derived = {"flops": DERIVED["flops"]} if frame["flops"].isna().all() else {}
    points = read_table(with_origins(frame, derived | dict(mapping)), None, higher_is_better)
    return points if "study" in mapping else split_by_factors(points)


def study_of_trunks(trunks: Sequence[Row], points: Sequence[Row]) -> list[str]:
    """Name each trunk's study. A trunk whose conditions differ from those of all the points stands apart."""
    # One point for each combination of conditions is enough to tell which of them differ.
    distinct = {
        (row.get("study", ""), *_conditions(row).values()): row for row in points if not row["left_out"]
    }
    feeds = [True] * (len(distinct) + 1)
    return [_study_names([*distinct.values(), trunk], feeds)[-1] for trunk in trunks]


def _study_names(rows: Sequence[Row], feeds: Sequence[bool]) -> list[str]:
    def name(study: str, differing: dict[str, str]) -> str:
        parts = [f"{fact}={value or 'unknown'}" for fact, value in differing.items()]
        return " ".join(filter(None, [study, *parts]))

    by_row = [_conditions(row) for row in rows]
    conditions = {column.fact: [values[column.fact] for values in by_row] for column in CONDITIONS}
    return split_studies([row.get("study", "") for row in rows], conditions, feeds, name)


def _conditions(row: Row) -> dict[str, str]:
    """A number under such a name, as in a column of amounts of "data", is not a condition."""
    return {
        column.fact: value if isinstance(value := row.get(column.fact), str) else "" for column in CONDITIONS
    }


def rows_to_frame(rows: Sequence[Row]) -> pd.DataFrame:
    frame = pd.DataFrame(rows).drop(columns=TRUNK_KEY, errors="ignore")
    return frame.reindex(columns=list(dict.fromkeys([*FIRST_COLUMNS, *frame])))


def _check_ignored(ignored: Collection[str], own: Sequence[Row], others: Sequence[RunRecord]) -> None:
    for name in ignored:
        is_logged = any(name in row for row in own) or any(run.look_up(name) is not None for run in others)
        if not is_logged and name not in MAPPABLE and (own or others):
            raise InputError(f"no run has a key {name!r} to ignore")


def _choose_columns(
    points: Sequence[Row], columns: Mapping[str, str], others: Sequence[RunRecord]
) -> list[str]:
    """Apply `columns` to our own points, and give the names that are not meant for them.

    A formula or a constant that other runs can work out is meant for those.
    """
    present = {
        ours: theirs
        for ours, theirs in columns.items()
        if any(theirs in row for row in points)
        or (
            any(_value(row, theirs) is not None for row in points)
            and all(run.missing_key(theirs) for run in others)
        )
    }
    for row in points if present else ():
        values = {ours: _value(row, theirs) for ours, theirs in present.items()}
        for ours, value in values.items():
            if ours in row and present[ours] != ours:
                row[f"original_{ours}"] = row[ours]
            row[ours] = cell_text(value) if is_text_column(ours) else value
            if value is None and ours in REQUIRED:
                row["left_out"] = row["left_out"] or f"it has no {present[ours]!r}"
        if "run" in present:
            row[TRUNK_KEY] = row["run"]
        if values.get("annealed") and row["left_out"].startswith(CHECKPOINT):
            row["left_out"] = ""
    return [ours for ours in columns if ours not in present]


def _value(row: Row, formula: str) -> object:
    if formula in row:
        return row[formula]
    number = evaluate(formula, lambda key: as_number(row.get(key)))
    return quoted_text(formula) if number is None else float(number)


def _is_positive(value: object) -> bool:
    return isinstance(value, float) and value > 0


def _name_trunks(rows: Sequence[Row]) -> None:
    """Give distinct trunks distinct names, which runs need not have. The oldest keeps its name as it is."""
    first_with: dict[str, str] = {}
    for row in rows:
        name, key = row.get("run") or row["name"], row[TRUNK_KEY]
        is_first = first_with.setdefault(name, key) == key
        row["run"] = name if is_first else f"{name} ({sha256(key.encode()).hexdigest()[:6]})"


def _bad_number(row: Row, higher_is_better: bool, has_tokens: bool) -> str:
    """Give the reason to leave out a broken run.

    In a table it would be an error, but runs cannot be edited.
    """
    loss = row.get("loss")
    if isinstance(loss, float) and not abs(loss) < MAX_SIZE:
        return "diverged: its loss is not finite"
    for name in dict.fromkeys((*REQUIRED, *SIZES)):
        value = row.get(name, math.nan)
        least = -MAX_SIZE if name == "loss" and higher_is_better else 0
        if not isinstance(value, float) or value <= least or value > MAX_SIZE:
            if name in REQUIRED and (has_tokens or name != "tokens"):
                return f"its {name} is {value!r}, and must be a positive number"
            row[name] = math.nan
    return ""
