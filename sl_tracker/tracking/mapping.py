"""Runs that never used the callback, as rows: the user says which keys hold N, D and the loss."""

import math
from collections.abc import Mapping, Sequence

from mlflow.entities import Run

from sl_tracker.errors import InputError
from sl_tracker.points.headers import COLUMNS
from sl_tracker.tracking import keys
from sl_tracker.tracking.formula import evaluate, lookup, missing_keys, terms
from sl_tracker.tracking.likely_keys import how_to_map, likely_keys, numeric_keys
from sl_tracker.tracking.rows import TRUNK_KEY, Row, excluded, identity, number, tagged_facts, unfinished
from sl_tracker.tracking.schedule import PEAK_RATE_KEYS, schedule_problem

CORE = ("params", "tokens", "loss")
TEXTS = ("study", "run", "device", *keys.STUDY_FACTS)
NUMBERS = (*CORE, "flops", "annealed", "mfu", "batch_size", *keys.NUMERIC_FACTS)
# Params that say which runs compare, read unasked so that studies and sweeps are not pooled.
_USUAL_PARAMS = {
    "study": ("study",),
    "data": ("dataset", "dataset_name"),
    "tokenizer": ("tokenizer", "tokenizer_name"),
    "validation_set": ("validation_set",),
    "lr": PEAK_RATE_KEYS,
    "seed": ("seed",),
}
_FEWEST_PARAMS = 2000


def mapped_rows(
    runs: Sequence[Run], parents: Mapping[str, Run | None], columns: Mapping[str, str]
) -> list[Row]:
    """Raises, naming the likely keys, if `columns` does not let any of the runs be read."""
    mapping = _complete_mapping(runs, columns)
    _check_keys(runs, mapping)
    rows = [_mapped_row(run, parents[run.info.run_id], mapping) for run in runs]
    _check_units(rows, mapping)
    return rows


def _complete_mapping(runs: Sequence[Run], columns: Mapping[str, str]) -> dict[str, str]:
    """The user's mapping, and the keys that bear our own names where those leave no doubt."""
    available = numeric_keys(runs)
    plain: list[str] = [name for name in ("params", "tokens", "flops") if name in available]
    plain += ["loss"] if likely_keys(available, "loss") == ["loss"] else []
    return {name: name for name in plain} | dict(columns)


def _check_keys(runs: Sequence[Run], mapping: Mapping[str, str]) -> None:
    for ours, formula in mapping.items():
        if all(missing_keys(run, formula) for run in runs):
            absent = min((missing_keys(run, formula) for run in runs), key=len)[0]
            raise InputError(
                f"no run has the key {absent!r} that {ours} is mapped to.\n{how_to_map(runs, [ours])}"
            )
    wanted = [name for name in CORE if name not in mapping]
    if "flops" in mapping and len({"params", "tokens"} & set(wanted)) == 1:
        wanted = [name for name in wanted if name == "loss"]
    if wanted:
        raise InputError(
            "these runs were not logged by sl-tracker, so it needs to be told which keys hold "
            f"{', '.join(wanted)}.\n{how_to_map(runs, wanted)}"
        )


def unmapped_row(run: Run, parent: Run | None, reason: str) -> Row:
    return {
        **tagged_facts(run, parent),
        **identity(run),
        TRUNK_KEY: run.info.run_id,
        "annealed": False,
        "left_out": excluded(run, parent) or reason,
    }


def _mapped_row(run: Run, parent: Run | None, mapping: Mapping[str, str]) -> Row:
    row: Row = {k: v for k, v in run.data.metrics.items() if k not in COLUMNS and not k.startswith("system/")}
    row |= _usual_facts(run, studies="study" not in mapping)
    for ours, formula in mapping.items():
        row[ours] = _text(lookup(run, formula)) if ours in TEXTS else evaluate(run, formula)
    # The fit looks its metric up again by the name that it was given.
    row.setdefault(mapping["loss"], row["loss"])
    for size, other in (("params", "tokens"), ("tokens", "params")):
        if size not in mapping:
            row[size] = row["flops"] / (6 * row[other]) if row[other] else math.nan
    absent = [key for ours in (*CORE, "flops") if ours in mapping for key in missing_keys(run, mapping[ours])]
    problem = _annealing_problem(run, row, mapping["loss"])
    reason = unfinished(run) or (f"it has no key {absent[0]!r}" if absent else problem)
    row |= unmapped_row(run, parent, reason) | {"annealed": not problem}
    if row.get("run"):
        row[TRUNK_KEY] = f"{run.info.experiment_id} {row['run']}"
    return row


def _check_units(rows: Sequence[Row], mapping: Mapping[str, str]) -> None:
    """A size logged in millions fits well and then plans a run a million times too small."""
    for name in ("params", "tokens"):
        largest = max((row[name] for row in rows if not row["left_out"] and row[name] > 0), default=math.inf)
        if name in mapping and terms(mapping[name]) == ((mapping[name],),) and largest < _FEWEST_PARAMS:
            raise InputError(
                f"the largest {name} read from {mapping[name]!r} is {largest:g}, which looks like another "
                f"unit; state it, as in --column '{name}={mapping[name]}*1e6', or *1 if it is right"
            )


def _usual_facts(run: Run, studies: bool) -> Row:
    params, facts = run.data.params, {}
    for ours, usual in _USUAL_PARAMS.items():
        text = next((params[key] for key in usual if key in params), None)
        if text is not None and (studies or ours not in TEXTS):
            facts[ours] = text if ours in TEXTS else number(text)
    return facts


def _annealing_problem(run: Run, row: Row, loss_key: str) -> str:
    if "annealed" in row:
        return "" if row["annealed"] > 0 else "not annealed"
    problem = schedule_problem(run, loss_key.removeprefix("metrics."))
    return problem and f"not annealed: {problem} (--column annealed=1 takes such runs as they are)"


def _text(value: str | float | None) -> str:
    return f"{value:g}" if isinstance(value, float) else value or ""
