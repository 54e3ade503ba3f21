"""Translates MLflow's runs: ours into rows of the points table, and all others into neutral run records."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from mlflow.entities import Run

from sl_tracker.credentials import redact
from sl_tracker.errors import InputError
from sl_tracker.points.exclusions import DELETED, PENDING, unfinished_reason
from sl_tracker.points.origins import DERIVED
from sl_tracker.points.schema import CONDITIONS, column_of_fact
from sl_tracker.sources.formulas import to_float
from sl_tracker.sources.records import Logged, Row, RunRecord
from sl_tracker.sources.runs import ORIGINS_KEY, TRUNK_KEY, RunRows, point_rows
from sl_tracker.sources.tables import Columns
from sl_tracker.tracking import keys
from sl_tracker.tracking.mlflow_internals import latest_metric_entries
from sl_tracker.tracking.own_runs import merit

_BOOLEANS = {"True": True, "False": False}
_COMMIT = "mlflow.source.git.commit"
_NO = ("false", "no", "0")


def by_kind(runs: Iterable[Run]) -> dict[str, list[Run]]:
    """Group runs by their kind, oldest first, counting each of ours once. Other runs come under ""."""
    twins: dict[tuple[str, str, str], list[Run]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: (run.info.start_time or 0, run.info.run_id)):
        tags = run.data.tags
        kind = tags.get(keys.KIND, "")
        if kind and tags.get(keys.SCHEMA, "1") != str(keys.SCHEMA_VERSION):
            raise InputError(
                f"the run {run.info.run_name!r} has keys of version {tags[keys.SCHEMA]}, and this sl-tracker "
                f"reads version {keys.SCHEMA_VERSION}; upgrade sl-tracker"
            )
        twins[kind, run.info.experiment_id, tags.get(keys.ID) or run.info.run_id].append(run)
    kinds = defaultdict(list)
    for (kind, _, _), same in twins.items():
        kinds[kind].append(max(same, key=merit))
    return kinds


def read_rows(runs: Sequence[Run], columns: Columns | None, higher_is_better: bool) -> RunRows:
    """Give a row for each point, whether ours or mapped, and a row for each trunk."""
    kinds, by_id = by_kind(runs), {run.info.run_id: run for run in runs}

    def parent(run: Run) -> Run | None:
        return by_id.get(run.data.tags.get(keys.PARENT))

    own = [_point_row(run, parent(run)) for run in kinds[keys.POINT]]
    trunks = [_trunk_row(run) for run in kinds[keys.TRUNK]]
    others = [record_of(run, parent(run)) for run in kinds[""]]
    return point_rows(own, trunks, others, columns, higher_is_better)


def record_of(run: Run, parent: Run | None) -> RunRecord:
    # System metrics count their own steps, which say nothing about training.
    entries = [entry for entry in latest_metric_entries(run) if not entry.key.startswith("system/")]
    # The version of the code can explain losses, as a param can.
    commit = {_COMMIT: run.data.tags[_COMMIT]} if _COMMIT in run.data.tags else {}
    return RunRecord(
        metrics=run.data.metrics,
        params={key: _without_secrets(text) for key, text in (commit | run.data.params).items()},
        tags={key: _without_secrets(text) for key, text in run.data.tags.items()},
        logged={entry.key: Logged(entry.step, entry.timestamp) for entry in entries},
        known=_tagged_facts(run, parent) | _identity(run),
        excluded=exclusion_by_user(run, parent),
        unfinished=unfinished_reason(run.info.status),
    )


def _without_secrets(text: str) -> str:
    """A data set may be named by an address with a password in it, and these texts end up in the report."""
    return redact(text) if "://" in text else text


def _point_row(run: Run, trunk: Run | None) -> Row:
    tags = run.data.tags
    facts = _facts(run) | _tagged_facts(run, trunk)
    problem = tags.get(keys.PROBLEM, "")
    orphan = "its trunk was deleted" if keys.TRUNK_ID in tags and trunk is None else ""
    # Imported points have no trunk run, only a name.
    key = tags.get(keys.TRUNK_ID) or f"{run.info.experiment_id} {facts.get('run')}"
    if trunk and trunk.data.tags.get(keys.ID) == key:
        facts["run"] = trunk.info.run_name
    return {
        **_unprefixed(run.data.metrics, keys.POINT_METRIC),
        **facts,
        **_identity(run),
        TRUNK_KEY: key,
        ORIGINS_KEY: {} if keys.TRUNK_ID in tags else _imported_origins(run),
        "annealed": not problem,
        "left_out": exclusion_by_user(run, trunk) or orphan or problem or unfinished_reason(run.info.status),
    }


def _imported_origins(run: Run) -> dict[str, str]:
    """Give the columns that an imported row came from. With no record, FLOPs of exactly 6ND were derived."""
    with suppress(KeyError, ValueError, AttributeError):
        return {name: str(origin) for name, origin in json.loads(run.data.tags[keys.COLUMNS]).items()}
    size = {name: run.data.metrics.get(keys.POINT_METRIC + name, math.nan) for name in DERIVED}
    is_derived = math.isclose(size["flops"], 6 * size["params"] * size["tokens"])
    return {"flops": DERIVED["flops"]} if is_derived else {}


def _trunk_row(run: Run) -> Row:
    """Make a row of the trunk's latest evaluation, which is not annealed."""
    metrics = _unprefixed(run.data.metrics, keys.TRUNK_METRIC)
    waiting = PENDING if run.info.status == "RUNNING" else "no annealed point"
    return {
        **{name: metrics.get(name, math.nan) for name in ("tokens", "flops", "loss")},
        **{name: fact for name, fact in _facts(run).items() if column_of_fact(name)},
        **_tagged_facts(run, None),
        **_identity(run),
        "params": to_float(run.data.params.get(f"{keys.FACT}params")),
        "run": run.info.run_name,
        TRUNK_KEY: run.data.tags.get(keys.ID, run.info.run_id),
        "annealed": False,
        "left_out": exclusion_by_user(run, None) or waiting,
    }


def pending_rows(trunk: Row, run: Run) -> list[Row]:
    """Give a row for each budget that a running trunk has still to reach."""
    budgets = run.data.tags.get(f"{keys.CHANGED_FACT}budgets", run.data.params.get(f"{keys.FACT}budgets", ""))
    ahead = [
        tokens for tokens in map(to_float, budgets.split()) if tokens > 0 and not tokens <= trunk["tokens"]
    ]
    unknown = {"flops": math.nan, "loss": math.nan}
    return [trunk | unknown | {"tokens": tokens} for tokens in ahead if trunk["left_out"] == PENDING]


def _identity(run: Run) -> Row:
    info = run.info
    return {
        "name": info.run_name,
        "run_id": info.run_id,
        "experiment_id": info.experiment_id,
        "logged_at": (info.end_time or info.start_time or 0) / 1000,
    }


def exclusion_by_user(run: Run, parent: Run | None) -> str:
    """Give the reason if a user has deleted or tagged the run or its parent, and "" otherwise."""
    if run.info.lifecycle_stage != "active":
        return DELETED
    if parent and parent.info.lifecycle_stage != "active":
        return "its trunk was deleted"
    tag = _tag_of(run, parent, keys.LEFT_OUT)
    if tag is None or tag.lower() in _NO:
        return ""
    return f"tagged {keys.LEFT_OUT}: {tag}" if tag else f"tagged {keys.LEFT_OUT}"


def _tag_of(run: Run, parent: Run | None, key: str) -> str | None:
    tag = run.data.tags.get(key, parent.data.tags.get(key) if parent else None)
    return None if tag is None else _without_secrets(str(tag).strip())


def _tagged_facts(run: Run, parent: Run | None) -> Row:
    """Give the facts that users have set as tags in the UI, which win over what was recorded."""
    tags = {
        name: _tag_of(run, parent, keys.FACT + name)
        for name in ("study", *(column.fact for column in CONDITIONS))
    }
    return {name: tag for name, tag in tags.items() if tag is not None}


def _facts(run: Run) -> Row:
    facts = _unprefixed(run.data.params, keys.FACT)
    for name, text in facts.items():
        if column := column_of_fact(name):
            facts[name] = to_float(text) if column.is_number else _without_secrets(text)
        else:
            facts[name] = _BOOLEANS.get(text, _without_secrets(text))
    return facts


def _unprefixed(values: Mapping[str, Any], prefix: str) -> Row:
    return {_bare(key, prefix): value for key, value in values.items() if key.startswith(prefix)}


@lru_cache(maxsize=4096)
def _bare(key: str, prefix: str) -> str:
    return keys.unescape(key.removeprefix(prefix))
