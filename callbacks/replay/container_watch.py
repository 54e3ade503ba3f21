"""Notices which variables, attributes, lists and dicts the loop has changed between two steps."""

import gc
import operator
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import accumulate, compress, islice, repeat
from typing import Any

import numpy as np
from torch import Tensor

from sl_tracker.callbacks.replay.loop_edits import LONGEST_RECORDED, Edit, Encoder
from sl_tracker.callbacks.state.checksums import checksum
from sl_tracker.callbacks.state.containers import ABSENT, SCALARS, Attributes, Entries, Items, same_items
from sl_tracker.callbacks.state.found import Found
from sl_tracker.callbacks.state.object_kinds import is_machinery, kind_of
from sl_tracker.callbacks.state.plain_objects import is_shared
from sl_tracker.callbacks.state.randomness import GENERATORS, read_states
from sl_tracker.callbacks.torch_internals import local

# Of a longer container only the length and the last item are looked at on each step.
LONGEST_WATCHED = 256
_SAMPLED = 4096  # the bytes of a new tensor, and the elements of a new array, that are looked at


def differing(before: list[Any], now: list[Any]) -> set[int]:
    return set(compress(range(len(now)), map(operator.ne, before, now)))


class ContainerWatch:
    """Finds the containers that have changed among thousands, in a few microseconds.

    The values of all that keep their length are compared as one long list. The few that grow and shrink are
    compared one by one.
    """

    def __init__(self, found: Found, encode: Encoder) -> None:
        self._found = found
        self._encode = encode
        self._containers = {
            path: container
            for path, container in found.containers.items()
            if found.scopes[path].in_step and not found.scopes[path].in_bulk and not _swaps_shards(container)
        }
        self._seen = {path: self._look(path) for path in self._containers}
        self._single = {path for path, seen in self._seen.items() if isinstance(seen, _End)}
        self._new_values: dict[tuple[str, Any], _NewValue] = {}
        self._arrange()

    def mark(self) -> None:
        for path in self._changed():
            self._look_again(path, by_step=True)

    def mark_new_values(self, by_step: bool) -> None:
        self._new_values = {place: new for place, new in self._new_values.items() if self._holds(place, new)}
        for new in self._new_values.values():
            new.by_step |= new.has_changed() and by_step

    def edits(self) -> list[Edit]:
        changed = [(path, self._look_again(path, by_step=False)) for path in self._changed()]
        return [edit for path, before in changed for edit in self._difference(path, before)]

    def edits_of_new_values(self) -> list[Edit]:
        edits: list[Edit] = []
        for (path, key), new in self._new_values.items():
            if not self._holds((path, key), new):
                continue
            before = new.entries
            if not new.has_changed():
                continue
            changes = new.changes_since(before)
            if changes is not None:
                encoded = [(self._encode(name), self._encode(now, old)) for name, now, old in changes]
                edits.append(("update", path, self._encode(key), encoded))
                continue
            # What the step has put in it is the trunk's, so only a reset can be made again.
            whole = self._encode(new.value, new.value)
            is_usable = whole[0] in ("tensor", "array", "emptied") or not new.by_step
            edits.append(("set", path, self._encode(key), whole if is_usable else ("withheld",)))
        return edits

    def _holds(self, place: tuple[str, Any], new: "_NewValue") -> bool:
        seen, key = self._seen[place[0]], place[1]
        if isinstance(seen, dict):
            return seen.get(key) is new.value
        return isinstance(seen, list) and key < len(seen) and seen[key] is new.value

    def _look_again(self, path: str, by_step: bool) -> Any:
        """Gives what was there before."""
        before, now = self._seen[path], self._look(path)
        self._seen[path] = now
        changed: Iterable[tuple[Any, Any]] = ()
        if isinstance(now, dict) and isinstance(before, dict):
            changed = ((key, each) for key, each in now.items() if before.get(key) is not each)
        elif type(self._containers[path].owner) is list and type(now) is type(before) is list:
            # The items of a list that grows are a history, and there are too many to watch.
            pairs = enumerate(zip(before, now, strict=True)) if len(now) == len(before) else ()
            changed = ((at, new) for at, (old, new) in pairs if old is not new)
        for key, value in changed:
            is_known = type(value) in SCALARS or id(value) in self._found.paths
            if not is_known and not is_shared(value, kind_of(value, self._found.packages)):
                self._new_values[path, key] = _NewValue(value, by_step)
        return before

    def _look(self, path: str) -> Any:
        container = self._containers[path]
        is_whole = isinstance(container, Items) or (
            isinstance(container, Entries) and container.names is None
        )
        return (
            _End(container.owner) if is_whole and len(container.owner) > LONGEST_WATCHED else container.read()
        )

    def _arrange(self) -> None:
        named = {path: each for path, each in self._containers.items() if isinstance(each, Attributes)}
        self._single |= {path for path, each in named.items() if len(each.read()) < len(each.names)}
        together = {path: each.owner for path, each in self._containers.items() if path not in self._single}
        # Most are empty, as a module's tables of hooks are.
        self._empty = {path: each for path, each in together.items() if path not in named and not each}
        self._filled = {path: each for path, each in together.items() if path not in named and each}
        self._lengths = list(map(len, self._filled.values()))
        self._owners = list(self._filled.values())
        places = [(path, name) for path in named.keys() & together.keys() for name in named[path].names]
        self._holders = [together[path] for path, _ in places]
        self._attributes = [name for _, name in places]
        self._in_order = [*self._filled, *(path for path, _ in places)]
        self._ends = list(
            accumulate([*(len(gc.get_referents(each)) for each in self._owners), *repeat(1, len(places))])
        )
        self._values = self._read_values()

    def _read_values(self) -> list[Any]:
        # The garbage collector lists what many containers hold far quicker than iterating over them does.
        values = gc.get_referents(*self._owners)
        values += map(getattr, self._holders, self._attributes)
        return values

    def _changed(self) -> list[str]:
        """Paths whose contents may have changed since the last call."""
        lengths = list(map(len, self._owners))
        try:
            values = None if lengths != self._lengths or any(self._empty.values()) else self._read_values()
        except (AttributeError, ValueError, OSError):  # a variable was deleted, or a file was closed
            values = None
        if values is None or len(values) != len(self._values):
            self._single.update(compress(self._filled, map(operator.ne, lengths, self._lengths)))
            self._single.update(compress(self._empty, self._empty.values()))
            self._arrange()
            return [path for path in self._containers if self._differs(path)]
        changed = [path for path in sorted(self._single) if self._differs(path)]
        if any(map(operator.is_not, values, self._values)):
            places = compress(range(len(values)), map(operator.is_not, values, self._values))
            changed += dict.fromkeys(self._in_order[bisect_right(self._ends, at)] for at in places)
            self._values = values
        return changed

    def _differs(self, path: str) -> bool:
        seen, now = self._seen[path], self._look(path)
        if isinstance(seen, _End) or isinstance(now, _End):
            return type(seen) is not type(now) or seen.length != now.length or seen.last is not now.last
        return not (
            same_items(seen, now) and (isinstance(now, list) or same_items(seen.values(), now.values()))
        )

    def _difference(self, path: str, before: Any) -> list[Edit]:
        now, encode = self._seen[path], self._encode
        if isinstance(before, _End) or isinstance(now, _End):
            return self._difference_of_long(path, before)
        if isinstance(now, dict):
            edits: list[Edit] = [("delete", path, encode(key)) for key in before if key not in now]
            changed = [(key, each) for key, each in now.items() if before.get(key, ABSENT) is not each]
            return edits + [
                ("set", path, encode(key), encode(each, before.get(key))) for key, each in changed
            ]
        if len(now) > len(before) and same_items(before, now[: len(before)]):
            return [("extend", path, [encode(each) for each in now[len(before) :]])]
        # An item that was only moved keeps the value that it has in the branch.
        places = (
            {}
            if isinstance(self._containers[path].owner, set)
            else {id(x): at for at, x in enumerate(before)}
        )
        items = [
            ("item", at if at < len(before) and before[at] is each else places[id(each)])
            if id(each) in places
            else encode(each)
            for at, each in enumerate(now)
        ]
        return [("replace", path, items)]

    def _difference_of_long(self, path: str, before: Any) -> list[Edit]:
        owner = self._containers[path].owner
        before = before if isinstance(before, _End) else _End(before)
        added = len(owner) - before.length
        newest = list(islice(_newest_first(owner), max(added, 0) + 1))[::-1]
        if added > 0 and newest[0][1] is before.last and not isinstance(owner, set):
            if isinstance(owner, dict):
                return [("set", path, self._encode(key), self._encode(each)) for key, each in newest[1:]]
            return [("extend", path, [self._encode(each) for _, each in newest[1:]])]
        if len(owner) > LONGEST_RECORDED:
            return [("withhold", path)]
        if isinstance(owner, dict):
            entries = [("set", path, self._encode(key), self._encode(each)) for key, each in owner.items()]
            return [("replace", path, []), *entries]
        return [("replace", path, [self._encode(each) for each in owner])]


class _NewValue:
    """A value that was made after the fork. It has no path, but the loop may change it in place too."""

    def __init__(self, value: Any, by_step: bool) -> None:
        self.value = value
        self.by_step = by_step
        self.entries: dict[Any, tuple[Any, Any]] = {}  # each item or attribute, with its signature
        self._signature: Any = None
        self.has_changed()

    def has_changed(self) -> bool:
        """Since the last call."""
        entries = islice(_entries_of(self.value), LONGEST_WATCHED + 1)
        self.entries = {key: (each, _signature(each)) for key, each in entries}
        inside = [(key, signature) for key, (_, signature) in self.entries.items()]
        before, self._signature = self._signature, (_signature(self.value, depth=0), inside)
        return bool(before != self._signature)

    def changes_since(self, before: dict[Any, tuple[Any, Any]]) -> list[tuple[Any, Any, Any]] | None:
        """Each entry that was given another value, with the new and the old one. None if more has changed."""
        is_settable = not isinstance(self.value, tuple | deque)
        if not (is_settable and 0 < len(before) <= LONGEST_WATCHED and before.keys() == self.entries.keys()):
            return None
        changed = [key for key, (_, signature) in self.entries.items() if signature != before[key][1]]
        if any(self.entries[key][0] is before[key][0] for key in changed):
            return None
        return [(key, self.entries[key][0], before[key][0]) for key in changed]


class _End:
    """The length and the last item of a long container."""

    def __init__(self, owner: Any) -> None:
        self.length = len(owner)
        self.last = next(_newest_first(owner), (None, None))[1]


def _newest_first(owner: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(owner, set):
        return iter([(None, None)])
    return reversed(owner.items()) if isinstance(owner, dict) else zip(repeat(None), reversed(owner))


def _swaps_shards(container: Any) -> bool:
    """FSDP2 exchanges a module's shards for whole weights and back, also when the loop evaluates."""
    values = (
        dict.values(container.owner) if isinstance(container, Entries) and len(container.owner) < 10 else ()
    )
    return any(issubclass(type(each), Tensor) and local(each) is not each for each in values)


def _entries_of(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    if isinstance(value, (Tensor, *GENERATORS)):
        return ()
    return (value if isinstance(value, dict) else getattr(value, "__dict__", {})).items()


def _signature(value: Any, depth: int = 2) -> Any:
    """A value that differs once this one has been changed in place."""
    if type(value) in SCALARS:
        return value if value == value else "NaN"
    if isinstance(value, Tensor):
        return id(value), checksum(local(value), _SAMPLED)
    if isinstance(value, np.ndarray):
        return value.flat[:_SAMPLED].tobytes()
    if isinstance(value, GENERATORS):
        return read_states({"": value})
    size = len(value) if isinstance(value, dict | list | deque | set) else 0
    looks_inside = depth and not callable(value) and not is_machinery(type(value).__module__)
    inside = islice(_entries_of(value), LONGEST_WATCHED) if looks_inside else ()
    return id(value), size, [_signature(each, depth - 1) for _, each in inside]
