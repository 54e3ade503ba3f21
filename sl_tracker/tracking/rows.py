"""A run as a row of the points table, with the reason if it cannot feed a law."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from mlflow.entities import Run

from sl_tracker.errors import InputError
from sl_tracker.tracking import keys
from sl_tracker.tracking.own_runs import merit

Row = dict[str, Any]
# Identifies a row's trunk until the trunks are given distinct names.
TRUNK_KEY = "trunk key"

_BOOLEANS = {"True": True, "False": False}
_NO = ("false", "no", "0")


def by_kind(runs: Iterable[Run]) -> dict[str, list[Run]]:
    """Oldest first, each of ours once. Runs that are not ours come under ""."""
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


def point_row(run: Run, trunk: Run | None) -> Row:
    tags = run.data.tags
    facts = _facts(run) | tagged_facts(run, trunk)
    problem = tags.get(keys.PROBLEM, "")
    orphan = "its trunk was deleted" if keys.TRUNK_ID in tags and trunk is None else ""
    # Imported points have no trunk run, only a name.
    key = tags.get(keys.TRUNK_ID) or f"{run.info.experiment_id} {facts.get('run')}"
    if trunk and trunk.data.tags.get(keys.ID) == key:
        facts["run"] = trunk.info.run_name
    return {
        **_unprefixed(run.data.metrics, keys.POINT_METRIC),
        **facts,
        **identity(run),
        TRUNK_KEY: key,
        "annealed": not problem,
        "left_out": excluded(run, trunk) or orphan or problem or unfinished(run),
    }


def trunk_row(run: Run) -> Row:
    """The trunk's latest evaluation, which is not annealed."""
    metrics = _unprefixed(run.data.metrics, keys.TRUNK_METRIC)
    waiting = "unfinished: no annealed point yet" if run.info.status == "RUNNING" else "no annealed point"
    return {
        **{name: metrics.get(name, math.nan) for name in ("tokens", "flops", "loss")},
        **{name: fact for name, fact in _facts(run).items() if name in keys.POINT_FACTS},
        **tagged_facts(run, None),
        **identity(run),
        "params": number(run.data.params.get(f"{keys.FACT}params")),
        "run": run.info.run_name,
        TRUNK_KEY: run.data.tags.get(keys.ID, run.info.run_id),
        "annealed": False,
        "left_out": excluded(run, None) or waiting,
    }


def identity(run: Run) -> Row:
    info = run.info
    return {
        "name": info.run_name,
        "run_id": info.run_id,
        "experiment_id": info.experiment_id,
        "logged_at": (info.end_time or info.start_time or 0) / 1000,
    }


def excluded(run: Run, parent: Run | None) -> str:
    """The reason, if a user has deleted or tagged the run or its parent."""
    if run.info.lifecycle_stage != "active":
        return "deleted"
    if parent and parent.info.lifecycle_stage != "active":
        return "its trunk was deleted"
    tag = tag_of(run, parent, keys.LEFT_OUT)
    if tag is None or tag.lower() in _NO:
        return ""
    return f"tagged {keys.LEFT_OUT}: {tag}" if tag else f"tagged {keys.LEFT_OUT}"


def unfinished(run: Run) -> str:
    status = run.info.status
    return "" if status == "FINISHED" else f"unfinished: its status is {status.lower()}"


def tag_of(run: Run, parent: Run | None, key: str) -> str | None:
    tag = run.data.tags.get(key, parent.data.tags.get(key) if parent else None)
    return None if tag is None else str(tag).strip()


def tagged_facts(run: Run, parent: Run | None) -> Row:
    """What users have set in the UI, which wins over what was recorded."""
    tags = {name: tag_of(run, parent, keys.FACT + name) for name in ("study", *keys.STUDY_FACTS)}
    return {name: tag for name, tag in tags.items() if tag is not None}


def number(text: str | None) -> float:
    try:
        return math.nan if text is None else float(text)
    except ValueError:
        return math.nan


def _facts(run: Run) -> Row:
    facts = _unprefixed(run.data.params, keys.FACT)
    for name, text in facts.items():
        if name in keys.NUMERIC_FACTS:
            facts[name] = number(text)
        elif name not in keys.POINT_FACTS:
            facts[name] = _BOOLEANS.get(text, text)
    return facts


def _unprefixed(values: Mapping[str, Any], prefix: str) -> Row:
    return {_bare(key, prefix): value for key, value in values.items() if key.startswith(prefix)}


@lru_cache(maxsize=4096)
def _bare(key: str, prefix: str) -> str:
    return keys.unescape(key.removeprefix(prefix))
