"""Finds the runs in a JSON document, however a script chose to nest them."""

from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Any

from sl_tracker.points.schema import SIZES
from sl_tracker.sources.headers import match_header

Record = dict[str, Any]
# This many members of a list or an object show what kind of thing they all are.
_SAMPLED = 20


def find_runs(document: Any, chosen: Collection[str]) -> list[Record]:
    """Give a flat record for each run. `chosen` holds keys that the user named.

    A run's own key becomes its `name`, the keys above that become its `group`, and it inherits the plain
    values beside those keys.
    """
    # A run holds a loss and a size. Failing that, less will do, so that the error can name what is missing.
    for needed in (2, 1, 0):
        if found := list(_runs(document, needed, chosen, (), {})):
            paths = {path for path, _ in found}
            return [({"group": "/".join(path)} if len(paths) > 1 else {}) | run for path, run in found]
    return [flatten(document)] if isinstance(document, dict) else []


def flatten(record: Mapping[str, Any], prefix: str = "") -> Record:
    """Join nested keys with dots."""
    flat: Record = {}
    for key, value in record.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _runs(
    node: Any, needed: int, chosen: Collection[str], path: tuple[str, ...], shared: Record
) -> Iterator[tuple[tuple[str, ...], Record]]:
    node = _by_row(node, max(needed, 1), chosen) if isinstance(node, dict) else node
    if not isinstance(node, dict | list):
        return
    members = dict(node) if isinstance(node, dict) else dict(enumerate(node))
    if isinstance(node, dict):
        shared = shared | {key: value for key, value in node.items() if not isinstance(value, dict | list)}
    objects = {key: value for key, value in members.items() if isinstance(value, dict)}
    sampled = list(islice(objects.values(), _SAMPLED))
    if any(_is_run(each, needed, chosen) for each in sampled):
        # A run that crashed may lack its loss, but it has some of the others' keys, unlike a "config".
        usual = {key for each in sampled if _is_run(each, needed, chosen) for key in each}
        for key, run in objects.items():
            if needed and _holds_runs(run, chosen):
                yield from _runs(run, needed, chosen, (*path, str(key)), shared)
            elif isinstance(node, list) or usual & run.keys():
                name = {"key" if "name" in run else "name": key} if isinstance(node, dict) else {}
                yield path, shared | name | flatten(run)
        return
    for key, member in members.items():
        yield from _runs(member, needed, chosen, (*path, key) if isinstance(key, str) else path, shared)


def _holds_runs(node: Record, chosen: Collection[str]) -> bool:
    """Tell a group of runs from one run with parts, such as its config and its summary."""
    inner = islice((value for value in node.values() if isinstance(value, dict)), _SAMPLED)
    return sum(_score(flatten(value), chosen) >= 2 for value in inner) >= min(2, len(node) or 1)


def _is_run(node: Record, needed: int, chosen: Collection[str]) -> bool:
    if needed and _holds_runs(node, chosen):
        return False
    plain = [key for key, value in flatten(node).items() if not isinstance(value, list)]
    return _score(plain, chosen) >= needed


def _score(keys: Collection[str], chosen: Collection[str]) -> int:
    """Give 1 for keys that name a loss, and 2 if they name a size too."""
    named = {meaning.column for meaning in map(match_header, keys) if meaning}
    picked = sum(key in keys for key in chosen)
    return min(picked + ("loss" in named) + (bool(named & set(SIZES)) and bool(picked or "loss" in named)), 2)


def _by_row(node: Record, needed: int, chosen: Collection[str]) -> Any:
    """Turn an object of columns, in any of the shapes that pandas writes, into its rows."""
    if isinstance(node.get("columns"), list) and isinstance(node.get("data"), list):
        return [dict(zip(node["columns"], row, strict=True)) for row in node["data"]]
    columns = {
        key: dict(enumerate(value)) if isinstance(value, list) else value
        for key, value in node.items()
        if isinstance(value, dict | list)
    }
    columns = {
        key: cells
        for key, cells in columns.items()
        if cells and not any(isinstance(cell, dict | list) for cell in cells.values())
    }
    rows = max((cells.keys() for cells in columns.values()), key=len, default={}.keys())
    whole = {key: cells for key, cells in columns.items() if cells.keys() == rows}
    # Runs keyed by name have this shape too, but there it is the inner keys that are headers.
    if len(whole) < 2 or _score(list(islice(whole, _SAMPLED**2)), chosen) < needed:
        return node
    plain = {key: value for key, value in node.items() if not isinstance(value, dict | list)}
    return [plain | {key: cells[row] for key, cells in whole.items()} for row in rows]
