"""Turns run records into rows, by the user's mapping from our columns to the runs' keys."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache

import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.points.exclusions import NOT_ANNEALED
from sl_tracker.points.schema import PARAM_COUNTS, REQUIRED, SCHEMA, Kind, Role, table_columns
from sl_tracker.sources.headers import data_unit_of, match_header
from sl_tracker.sources.records import Row, RunRecord, annealing_problem, is_single_key, to_float
from sl_tracker.sources.units import find_suspect_unit

# The columns that a mapping can fill, by the name that runs have for them.
MAPPABLE = {column.fact or column.name: column for column in SCHEMA if column.role is not Role.BOOKKEEPING}

# Keys like these are suggested as parts of a formula.
_HINTS = {
    "params": re.compile(r"params?$|parameters|n_?embd|hidden_size|d_model|width|layers?$|vocab_size", re.I),
    "tokens": re.compile(r"tokens$|(max|num|total|train)_steps$|(^|train_)batch_size|context|seq_?len", re.I),
    "loss": re.compile(r"loss|nll|bpb|bpc", re.I),
}
_FORMULAS = {"params": "12*n_layer*n_embd*n_embd", "tokens": "max_steps*batch_size*1024"}
_MOST_LISTED = 8


def is_text_column(name: str) -> bool:
    return name in MAPPABLE and MAPPABLE[name].kind is Kind.TEXT


def mapped_rows(runs: Sequence[RunRecord], columns: Mapping[str, str]) -> list[Row]:
    """Make a row of each run. If `columns` lets none of them be read, the error names the likely keys."""
    available = _numeric_keys(runs)
    # A key that has one of our own names needs no mapping, unless another key could be the loss.
    plain: list[str] = [name for name in ("params", "tokens", "flops") if name in available]
    plain += ["loss"] if _likely_keys(available, "loss") == ["loss"] else []
    mapping = {name: name for name in plain} | dict(columns)
    _check_keys(runs, mapping, available)
    rows = [_mapped_row(run, mapping) for run in runs]
    _check_units(rows, mapping)
    return rows


def unmapped_row(run: RunRecord, reason: str) -> Row:
    return {**run.known, "annealed": False, "left_out": run.excluded or reason}


def _mapped_row(run: RunRecord, mapping: Mapping[str, str]) -> Row:
    row: Row = {key: value for key, value in run.metrics.items() if _is_result(key)}
    # The usual params are read without being mapped, so that studies and sweeps are not pooled by mistake.
    for name, column in MAPPABLE.items():
        text = run.usual_param(column)
        if text is not None and (column.is_number or "study" not in mapping):
            row[name] = to_float(text) if column.is_number else text
    peak_rate = row.get("lr", math.nan)
    for ours, formula in mapping.items():
        row[ours] = _text(run.look_up(formula)) if is_text_column(ours) else run.evaluate(formula)
    # A metric that stands for the loss can also be asked for by its own name.
    row.setdefault(mapping["loss"], row["loss"])
    for size, other in (("params", "tokens"), ("tokens", "params")):
        if size not in mapping:
            row[size] = row["flops"] / (6 * row[other]) if row[other] else math.nan
    if "annealed" in row:
        problem = "" if row["annealed"] > 0 else NOT_ANNEALED
    elif problem := annealing_problem(run, mapping["loss"].removeprefix("metrics."), peak_rate):
        problem = f"{NOT_ANNEALED}: {problem} (--column annealed=1 takes such runs as they are)"
    absent = [
        key for ours in (*REQUIRED, "flops") if ours in mapping for key in run.missing_keys(mapping[ours])
    ]
    reason = run.unfinished or (f"it has no key {absent[0]!r}" if absent else problem)
    return row | unmapped_row(run, reason) | {"annealed": not problem}


@lru_cache(maxsize=4096)
def _is_result(metric: str) -> bool:
    """Tell whether a metric is kept as a column of its own.

    The schema's columns are filled by mapping only.
    """
    return not table_columns([metric]) and not metric.startswith("system/")


def _text(value: str | float | None) -> str:
    return f"{value:g}" if isinstance(value, float) else value or ""


def _check_units(rows: Sequence[Row], mapping: Mapping[str, str]) -> None:
    table = pd.DataFrame(rows, columns=["params", "tokens", "flops", "left_out"])
    table = table[(table["params"] > 0) & (table["tokens"] > 0)]
    table = table.assign(flops=table["flops"].fillna(6 * table["params"] * table["tokens"]))
    stated = [name for name, formula in mapping.items() if not is_single_key(formula)]
    arrays = {name: table[name].to_numpy() for name in table.columns}
    if suspect := find_suspect_unit(
        arrays, mapping, stated, is_text=not data_unit_of(mapping.get("tokens", ""))
    ):
        name, key = suspect.column, mapping[suspect.column]
        raise InputError(
            f"the {name} read from {key!r}, such as {arrays[name][suspect.row]:g}, look like another "
            f"unit, as "
            f"{suspect.evidence}; state it, as in --column '{name}={key}*1e6', or *1 if it is right"
        )


def _check_keys(
    runs: Sequence[RunRecord], mapping: Mapping[str, str], available: Mapping[str, float]
) -> None:
    for ours, formula in mapping.items():
        if all(run.missing_keys(formula) for run in runs):
            absent = min((run.missing_keys(formula) for run in runs), key=len)[0]
            raise InputError(
                f"no run has the key {absent!r} that {ours} is mapped to.\n{_how_to_map(available, [ours])}"
            )
    wanted = [name for name in REQUIRED if name not in mapping]
    if "flops" in mapping and len({"params", "tokens"} & set(wanted)) == 1:
        wanted = [name for name in wanted if name == "loss"]
    if wanted:
        raise InputError(
            "these runs were not logged by sl-tracker, so it needs to be told which keys hold "
            f"{', '.join(wanted)}.\n{_how_to_map(available, wanted)}"
        )


def _numeric_keys(runs: Sequence[RunRecord]) -> dict[str, float]:
    """Give each key that holds a positive number, the most common first, with one of its values."""
    counts = Counter(key for run in runs for key in (*run.metrics, *run.params))
    example = {key: run for run in runs for key in (*run.metrics, *run.params)}
    values = {key: example[key].evaluate(key) for key, _ in counts.most_common()}
    return {key: value for key, value in values.items() if 0 < value < math.inf}


def _likely_keys(available: Mapping[str, float], ours: str) -> list[str]:
    """Give the keys whose names say that they hold our column, the surest first."""
    columns = (ours, *PARAM_COUNTS) if ours == "params" else (ours,)
    meanings = {key: match_header(key) for key in available}
    # A key called just "loss" is the training loss in Transformers.
    ranks = {key: m.rank + 2 * (key == "loss") for key, m in meanings.items() if m and m.column in columns}
    return sorted(ranks, key=ranks.__getitem__)


def _how_to_map(available: Mapping[str, float], wanted: Sequence[str]) -> str:
    """List the candidates for each wanted column, and the flags that choose them."""
    lines, flags = [], []
    for ours in wanted:
        likely = _likely_keys(available, ours)
        related = [key for key in available if ours in _HINTS and _HINTS[ours].search(key)]
        shown = list(dict.fromkeys(likely + related)) or list(available)
        listed = ", ".join(f"{key} (such as {available[key]:.4g})" for key in shown[:_MOST_LISTED]) or "none"
        lines.append(f"  {ours}: {'likely keys are' if likely else 'no key looks right; there are'} {listed}")
        if not likely and ours in _FORMULAS:
            lines.append(f"    A formula works too, such as {ours}={_FORMULAS[ours]}.")
            lines += [
                f"    Or give flops={key} in its place, to work it out from C = 6ND."
                for key in _likely_keys(available, "flops")[:1]
            ]
        flags.append("--column " + shlex.quote(f"{ours}={likely[0] if likely else 'KEY'}"))
    return "\n".join([*lines, f"Choose with {' '.join(flags)} (columns= in Python)"])
