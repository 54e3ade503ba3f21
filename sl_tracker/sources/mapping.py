"""Turns run records into rows, by the user's mapping from our columns to the runs' keys."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.points.exclusions import NOT_ANNEALED
from sl_tracker.points.factors import may_split
from sl_tracker.points.schema import PARAM_COUNTS, REQUIRED, SCHEMA, Kind, Role, table_columns, words_of
from sl_tracker.sources.checkpoints import unfinished_schedules
from sl_tracker.sources.formulas import to_float
from sl_tracker.sources.headers import (
    as_choice,
    column_flag,
    data_unit_of,
    loss_rivals,
    match_header,
    unnamed_losses,
)
from sl_tracker.sources.missing_tokens import tokens_formulas
from sl_tracker.sources.records import Row, RunRecord, annealing_problem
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
# Params are copied into the points table, which is published, so those named like secrets are not.
_SECRET_WORDS = {"key", "apikey", "token", "secret", "password", "passwd", "pwd", "auth", "credentials"}
_LONGEST_SETTING = 200


def is_text_column(name: str) -> bool:
    return name in MAPPABLE and MAPPABLE[name].kind is Kind.TEXT


def mapped_rows(runs: Sequence[RunRecord], columns: Mapping[str, str]) -> tuple[list[Row], dict[str, str]]:
    """Make a row of each run, and give the whole mapping that was used.

    If `columns` lets none of the runs be read, the error names the likely keys.
    """
    available = _numeric_keys(runs)
    # A key that has one of our own names needs no mapping, unless another key could be the loss.
    plain: list[str] = [name for name in ("params", "tokens", "flops") if name in available]
    plain += ["loss"] if "loss" not in columns and _loss_keys(runs, available) == ["loss"] else []
    mapping = {name: name for name in plain} | dict(columns)
    if "flops" in plain and "flops" not in columns:
        # A count that was logged outranks one that is worked out from FLOPs that the user did not ask for.
        for size in {"params", "tokens"} - mapping.keys():
            if (likely := _likely_keys(available, size)) and _is_sole(available, size):
                mapping[size] = likely[0]
    _check_keys(runs, mapping, available)
    settings = _varying_params(runs, is_study_mapped="study" in mapping)
    rows = [setting | _mapped_row(run, mapping) for run, setting in zip(runs, settings, strict=True)]
    if "annealed" not in mapping:
        steps = pd.DataFrame(
            [{**run.params, **run.metrics} | row for run, row in zip(runs, rows, strict=True)]
        )
        for row, reason in zip(rows, unfinished_schedules(steps), strict=True):
            row |= {"left_out": row["left_out"] or reason, "annealed": False} if reason else {}
    _check_units(rows, mapping, available)
    return rows, mapping


def _varying_params(runs: Sequence[RunRecord], is_study_mapped: bool) -> list[Row]:
    """Give each run's values of the params in which runs differ, as a table would have them in columns."""
    rows: list[Row] = [{} for _ in runs]
    for key in dict.fromkeys(key for run in runs for key in run.params):
        texts = [run.params.get(key) for run in runs]
        distinct = {text for text in texts if text is not None}
        is_ours = (key in MAPPABLE or table_columns([key])) and key not in (
            "batch_size",
            "batch_tokens",
            "data",
        )
        if is_ours or len(set(texts)) < 2 or _SECRET_WORDS.intersection(words_of(key)):
            continue
        is_text = any(math.isnan(to_float(text)) for text in distinct)
        if is_text and (key.startswith("batch_") or max(map(len, distinct)) > _LONGEST_SETTING):
            continue
        if not (is_study_mapped and may_split(key, is_text)):
            for row, text in zip(rows, texts, strict=True):
                row[key] = (text or "") if is_text else to_float(text)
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
        row[ours] = run.text(formula) if is_text_column(ours) else run.evaluate(formula)
    # A metric that stands for the loss can also be asked for by its own name.
    row.setdefault(mapping["loss"], row["loss"])
    for size, other in (("params", "tokens"), ("tokens", "params")):
        if size not in mapping:
            row[size] = row.get("flops", math.nan) / (6 * row[other]) if row[other] else math.nan
    if "annealed" in row:
        problem = "" if row["annealed"] > 0 else NOT_ANNEALED
    elif problem := annealing_problem(run, mapping["loss"].removeprefix("metrics."), peak_rate):
        problem = f"{NOT_ANNEALED}: {problem} (--column annealed=1 takes such runs as they are)"
    needed = [mapping[ours] for ours in (*REQUIRED, "flops") if ours in mapping]
    absent = list(filter(None, map(run.missing_key, needed)))
    reason = run.unfinished or (f"it has no key {absent[0]!r}" if absent else problem)
    return row | unmapped_row(run, reason) | {"annealed": not problem}


@lru_cache(maxsize=4096)
def _is_result(metric: str) -> bool:
    """Tell whether a metric is kept as a column of its own.

    The schema's columns are filled by mapping only.
    """
    return not table_columns([metric]) and not metric.startswith("system/")


def _check_units(rows: Sequence[Row], mapping: Mapping[str, str], available: Mapping[str, float]) -> None:
    table = pd.DataFrame(rows, columns=["params", "tokens", "flops", "left_out"])
    table = table[(table["params"] > 0) & ((table["tokens"] > 0) | bool(table["tokens"].isna().all()))]
    table = table.assign(flops=table["flops"].fillna(6 * table["params"] * table["tokens"]))
    # A formula states its own unit.
    stated = [name for name, key in mapping.items() if not {key, key.partition(".")[2]} & available.keys()]
    arrays = {name: table[name].to_numpy() for name in table.columns}
    is_text = not data_unit_of(mapping.get("tokens", ""))
    if not (suspect := find_suspect_unit(arrays, mapping, stated, is_text)):
        return
    name, key = suspect.column, mapping[suspect.column]
    if suspect.units:
        advice = f"state it with {suspect.flags(mapping)}"
    elif name == "flops" and {"params", "tokens"} <= mapping.keys():
        advice = "leave it out with --ignore flops"
    else:
        advice = "leave out the runs that logged it in another unit"
    raise InputError(
        f"the {name} read from {key!r}, such as {arrays[name][suspect.row]:g}, look like another unit, as "
        f"{suspect.evidence}; {advice}. If the numbers are right, multiply the key by 1"
    )


def _check_keys(
    runs: Sequence[RunRecord], mapping: Mapping[str, str], available: Mapping[str, float]
) -> None:
    for ours, formula in mapping.items():
        if all(run.missing_key(formula) for run in runs):
            absent = Counter(run.missing_key(formula) for run in runs).most_common()[-1][0]
            raise InputError(
                f"no run has the key {absent!r} that {ours} is mapped to.\n"
                f"{_how_to_map(runs, available, [ours])}"
            )
    wanted = [name for name in REQUIRED if name not in mapping]
    if "flops" in mapping and len({"params", "tokens"} & set(wanted)) == 1:
        wanted = [name for name in wanted if name == "loss"]
    elif not _likely_keys(available, "tokens") and not _likely_keys(available, "flops"):
        # Sizes and losses alone give a law in N. The fit asks for D if it needs it.
        wanted = [] if wanted == ["tokens"] else wanted
    if wanted:
        raise InputError(
            "these runs were not logged by sl-tracker, so it needs to be told which keys hold "
            f"{', '.join(wanted)}.\n{_how_to_map(runs, available, wanted)}"
        )


def _numeric_keys(runs: Sequence[RunRecord]) -> dict[str, float]:
    """Give each key that holds a positive number, the most common first, with one of its values."""
    counts = Counter(key for run in runs for key in (*run.metrics, *run.params))
    example = {key: run for run in runs for key in (*run.metrics, *run.params)}
    values = {key: example[key].evaluate(key) for key, _ in counts.most_common()}
    return {key: value for key, value in values.items() if 0 < value < math.inf}


def _ranks(available: Mapping[str, float], ours: str) -> dict[str, tuple[int, int]]:
    columns = (ours, *PARAM_COUNTS) if ours == "params" else (ours,)
    meanings = {key: match_header(key) for key in available}
    return {
        key: (columns.index(m.column), m.rank) for key, m in meanings.items() if m and m.column in columns
    }


def _likely_keys(available: Mapping[str, float], ours: str) -> list[str]:
    """Give the keys whose names say that they hold our column, the surest first."""
    ranks = _ranks(available, ours)
    first = loss_rivals({key: rank for key, (_, rank) in ranks.items()}) if ranks and ours == "loss" else []
    # A single letter may be anything, such as "d" for the width.
    counts = [key for key in ranks if ours == "loss" or len(key) > 1 or available[key] >= 1e5]
    return list(dict.fromkeys(first + sorted(counts, key=ranks.__getitem__)))


def sole_key(run: RunRecord, ours: str) -> str:
    """Give the run's key whose name says most surely that it holds our column, or "" if there is doubt."""
    available = _numeric_keys([run])
    likely = _likely_keys(available, ours)
    ranks = _ranks(available, ours)
    return likely[0] if len({available[key] for key in likely if ranks[key] == ranks[likely[0]]}) == 1 else ""


def _loss_keys(runs: Sequence[RunRecord], available: Mapping[str, float]) -> list[str]:
    """Give the keys that could be the loss, by their names or by their values, the likeliest first."""
    if not (named := _likely_keys(available, "loss")):
        return []
    return (
        unnamed_losses(named[0], available, lambda key: np.array([run.evaluate(key) for run in runs])) + named
    )


def _is_sole(available: Mapping[str, float], ours: str) -> bool:
    ranks = sorted(_ranks(available, ours).values())
    return ranks.count(ranks[0]) == 1


def _how_to_map(runs: Sequence[RunRecord], available: Mapping[str, float], wanted: Sequence[str]) -> str:
    """List the candidates for each wanted column, and the flags that choose them."""
    lines, flags, flops = [], [], _likely_keys(available, "flops")[:1]
    for ours in wanted:
        likely = _loss_keys(runs, available) if ours == "loss" else _likely_keys(available, ours)
        related = [key for key in available if ours in _HINTS and _HINTS[ours].search(key)]
        shown = list(dict.fromkeys(likely + related)) or list(available)
        # A perplexity is offered as a formula, which is no key.
        examples = (f"{key} (such as {available[key]:.4g})" if key in available else key for key in shown)
        listed = ", ".join(list(examples)[:_MOST_LISTED]) or "none"
        lines.append(f"  {ours}: {'likely keys are' if likely else 'no key looks right; there are'} {listed}")
        formulas = tokens_formulas(available) if ours == "tokens" else {}
        formula = next(iter(formulas), "")
        if not likely and len(formulas) > 1:
            lines += [f"    The formula is tokens={each} {case}." for each, case in formulas.items()]
            formula = "FORMULA"
        elif not likely and ours in _FORMULAS:
            lines.append(f"    A formula works too, such as {ours}={formula or _FORMULAS[ours]}.")
        if flops and not (likely or formula or ours == "loss"):
            lines.append(f"    Or give flops={flops[0]} in its place, to work it out from C = 6ND.")
            flags.append(column_flag("flops", flops.pop()))
        else:
            flags.append(as_choice(ours, likely[0] if likely else formula or "KEY"))
    return "\n".join([*lines, f"Choose with {' '.join(flags)} (columns= in Python)"])
