"""What the user's loop changes between two steps, noticed on the trunk and made again in a branch.

A branch repeats only the step, so it has to be told of the rest: a step number, a momentum set by hand, a
sum that was reset. Numbers and constant tensors are recorded by value. Any other value may have been
computed from the trunk's weights, so a branch gets a stand-in for it, and gives no point if it uses that.
"""

import copy
import operator
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum
from itertools import accumulate, chain, compress, islice, repeat
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sl_tracker.callbacks.state.checksums import TensorChecksums, checksum, has_values
from sl_tracker.callbacks.state.containers import ABSENT, SCALARS, Attributes, Entries, Items, same_items
from sl_tracker.callbacks.state.discovery import LONGEST_WALKED, Found, readable
from sl_tracker.callbacks.state.snapshot import Snapshot
from sl_tracker.callbacks.state.tensor_store import InProcess, TensorStore, take
from sl_tracker.callbacks.state.withholding import WithheldError, Withholding
from sl_tracker.callbacks.torch_internals import local
from sl_tracker.callbacks.torch_state import norms_of, version_of

# The name of one of `LoopEdits`' methods, and its arguments.
Edit = tuple[Any, ...]

# Of a longer container only the length and the last item are looked at on each step.
_LONGEST_WATCHED = 256
_UNCHANGING = (Enum, type, FunctionType, BuiltinFunctionType, PurePath, range, torch.dtype, torch.device)
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}
# Switching a schedule-free optimizer to evaluation and back moves each weight by a rounding error.
_ROUNDING = 1e-6
_GRAD = operator.attrgetter("grad")


def changed_by_loop(path: str) -> str:
    return (
        f"the loop changed {readable(path)} between two steps, in a way that a branch cannot repeat, and the "
        "step or evaluate uses it; make that change inside the step"
    )


class LoopWatch:
    """`mark` notes how a call left things, and `edits` tells what has changed since."""

    def __init__(self, fork: Snapshot, store: TensorStore) -> None:
        self._store = store
        self._containers = _ContainerWatch(fork.found, _Encoder(fork.found, store))
        self._paths, tensors, whole = _watched_tensors(fork)
        self._rounds = any(hasattr(optimizer, "eval") for optimizer in fork.found.optimizers)
        self._checksums = TensorChecksums(tensors, whole, use_norms=self._rounds)
        self._tensors = tensors
        # One text for each group, which the edits of all steps share.
        self._names = ["\n".join(self._paths[at] for at in group) for group in self._checksums.normed]
        self._reading = self._checksums.read()
        self._trained = trained_tensors(fork.found)
        self._gradients = self._read_gradients()

    def mark(self, containers: bool = True, tensors: bool = True) -> None:
        if containers:
            self._containers.mark()
        if tensors:
            self._containers.mark_new_values(by_step=containers)
            self._reading, self._gradients = self._checksums.read(), self._read_gradients()

    def edits(self, tensors: bool = True) -> list[Edit]:
        edits = self._containers.edits()
        if tensors:
            edits += self._containers.edits_of_new_values() + self._tensor_edits() + self._gradient_edits()
        return edits

    def numbers(self) -> dict[tuple[str, str], Any]:
        """Every plain value by its place, for a checkpoint."""
        return self._containers.numbers()

    def edits_since(self, numbers: dict[tuple[str, str], Any]) -> list[Edit]:
        """What has changed across a restart, given the `numbers` from before it."""
        now = self.numbers().items()
        return [("set", *place, value) for place, value in now if numbers.get(place, ABSENT) != value]

    def _tensor_edits(self) -> list[Edit]:
        before, now = self._reading, self._checksums.read()
        self._reading = now
        edits: list[Edit] = []
        if before[:3] != now[:3]:
            hashes, versions, addresses = (
                _differing(*pair) for pair in zip(before[:3], now[:3], strict=True)
            )
            changed = hashes | ((versions | addresses) - self._checksums.decided_by_values)
            edits += [("fill", self._paths[at], _extremes(self._tensors[at], self._store)) for at in changed]
        else:
            versions = set()
        for group, names, old, new in zip(
            self._checksums.normed, self._names, before[3], now[3], strict=True
        ):
            # Whether the norms differ is looked at in the branch, since here it would make the host wait.
            differ = ~torch.isclose(old, new, rtol=_ROUNDING * self._rounds, atol=0, equal_nan=True)
            known = {at: _extremes(self._tensors[at], self._store) for at in versions.intersection(group)}
            values = {self._paths[at]: extremes for at, extremes in known.items()}
            edits.append(("fill_where", self._store.put(differ), names, values))
        return edits

    def _read_gradients(self) -> tuple[list[Any], Tensor | None] | None:
        """Which gradients there are, and the norms of the first and the last. None if there are none."""
        grads = list(map(_GRAD, self._trained.values()))
        if not any(map(operator.is_not, grads, repeat(None))):
            return None
        present = [local(grad) for grad in grads if grad is not None]
        ends = [
            each for each in (present[0], present[-1]) if each.layout is torch.strided and has_values(each)
        ]
        norms = norms_of([each.to(ends[0].device) for each in ends]) if ends else None
        return [grad if grad is None else (id(grad), version_of(grad)) for grad in grads], norms

    def _gradient_edits(self) -> list[Edit]:
        before, now = self._gradients, self._read_gradients()
        self._gradients = now
        if now is None:
            return [("clear_gradients", None)]
        missing = [path for path, each in zip(self._trained, now[0], strict=True) if each is None]
        edits: list[Edit] = [("clear_gradients", missing)] if missing else []
        if now[1] is not None:
            kept = before is not None and all(b in (None, a) for a, b in zip(before[0], now[0], strict=True))
            untouched = before is not None and before[1] is not None and kept
            earlier = self._store.put(before[1]) if untouched and before[0] == now[0] else None  # type: ignore[index, arg-type]
            if earlier is not None or not untouched:
                edits.append(("compare_gradients", earlier, self._store.put(now[1])))
        return edits


def unwatched_paths(fork: Snapshot) -> list[str]:
    """What is too large to look at in full on every step. It is compared once, at the window's end."""
    found = fork.found
    _, tensors, whole = _watched_tensors(fork)
    moments = found.moment_paths()
    covered = {id(each) for each, in_full in zip(tensors, whole, strict=True) if in_full}
    return [
        *found.in_step(fork.pickles),
        *(
            path
            for path in found.in_step(fork.copies)
            if id(local(found.tensors[path])) not in covered and not path.startswith(moments)
        ),
        *(
            path
            for path in found.in_step(fork.contents)
            if found.scopes[path].in_bulk or len(fork.contents[path]) > _LONGEST_WATCHED
        ),
    ]


def trained_tensors(found: Found) -> dict[str, Tensor]:
    owned = set(map(id, found.optimized()))
    tensors = ((path, found.tensors[path]) for path in found.in_step(found.tensors))
    return {
        path: each for path, each in tensors if id(each) in owned or (each.requires_grad and each.is_leaf)
    }


def _watched_tensors(fork: Snapshot) -> tuple[list[str], list[Tensor], list[bool]]:
    """Their paths, this rank's parts of them, and whether each is checked in full."""
    found = fork.found
    buffers = {id(each) for module in found.modules for each in module.buffers(recurse=False)}
    paths = [path for path in found.in_step(fork.copies) if not found.scopes[path].in_bulk]
    tensors = [found.tensors[path] for path in paths]
    whole = [
        isinstance(each, nn.Parameter)
        or id(each) in buffers
        or (each.is_cpu and each.numel() * each.element_size() <= TensorChecksums.SAMPLE_BYTES)
        or (each.requires_grad and each.is_leaf)
        for each in tensors
    ]
    return paths, list(map(local, tensors)), whole


def _differing(before: list[Any], now: list[Any]) -> set[int]:
    return set(compress(range(len(now)), map(operator.ne, before, now)))


def _extremes(tensor: Tensor, store: TensorStore) -> Any:
    """The least and the greatest element. They are equal in a tensor that was filled with one number."""
    if not has_values(tensor) or tensor.layout is not torch.strided or tensor.is_complex():
        return None
    return store.put(torch.stack([tensor.detach().amin(), tensor.detach().amax()]))


class _Encoder:
    """Turns the values that the loop has set into ones that a checkpoint can hold."""

    def __init__(self, found: Found, store: TensorStore) -> None:
        self._found = found
        self._store = store

    def __call__(self, value: Any, old: Any = ABSENT, depth: int = 4) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if id(value) in self._found.paths:
            return ("known", self._found.paths[id(value)])
        if isinstance(value, np.number | np.bool_):
            return ("number", value.item(), value.dtype.str)
        if kind is Tensor:
            traits = list(value.shape), str(value.dtype).removeprefix("torch."), str(value.device)
            return ("tensor", _extremes(value, self._store), *traits, value.requires_grad and value.is_leaf)
        if kind is np.ndarray and value.size and value.dtype.kind in "biuf" and value.min() == value.max():
            return ("array", value.flat[0].item(), list(value.shape), value.dtype.str)
        if isinstance(value, weakref.ref):
            return ("weak", self(value()))
        if isinstance(value, dict | list | set | deque) and kind is type(old) and not value:
            return ("emptied",)
        return self._collection(value, depth - 1) if depth else ("withheld",)

    def _collection(self, value: Any, depth: int) -> Any:
        if isinstance(value, _UNCHANGING):
            return ("unchanging", InProcess(value))
        if type(value) is dict and len(value) <= LONGEST_WALKED:
            return ("dict", [(self(key), self(item, depth=depth)) for key, item in value.items()])
        if type(value) in _COLLECTIONS.values() and len(value) <= LONGEST_WALKED:
            return (type(value).__name__, [self(item, depth=depth) for item in value])
        return ("withheld",)


class _ContainerWatch:
    """Finds the containers that have changed among thousands, in a few microseconds.

    The values of all that keep their length are compared as one long list. The few that grow and shrink are
    compared one by one.
    """

    def __init__(self, found: Found, encode: _Encoder) -> None:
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
            if self._holds((path, key), new) and new.has_changed():
                encoded = self._encode(new.value, new.value)
                # What the step has put in it is the trunk's, so only a reset can be made again.
                is_reset = encoded[0] in ("tensor", "array", "emptied")
                edits.append(
                    (
                        "set",
                        path,
                        self._encode(key),
                        encoded if is_reset or not new.by_step else ("withheld",),
                    )
                )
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
            if type(value) not in SCALARS and id(value) not in self._found.paths:
                self._new_values[path, key] = _NewValue(value, by_step)
        return before

    def _look(self, path: str) -> Any:
        container = self._containers[path]
        is_whole = isinstance(container, Items) or (
            isinstance(container, Entries) and container.names is None
        )
        return (
            _End(container.owner)
            if is_whole and len(container.owner) > _LONGEST_WATCHED
            else container.read()
        )

    def _arrange(self) -> None:
        together = {path: each for path, each in self._containers.items() if path not in self._single}
        self._sized = [path for path, each in together.items() if not isinstance(each, Attributes)]
        self._owners = [together[path].owner for path in self._sized]
        self._lengths = list(map(len, self._owners))
        filled = [path for path in self._sized if together[path].owner]
        self._views = [
            each.values() if isinstance(each := together[path].owner, dict) else each for path in filled
        ]
        named = [(path, each) for path, each in together.items() if isinstance(each, Attributes)]
        self._single |= {path for path, each in named if len(each.read()) < len(each.names)}
        places = [
            (path, each.owner, name)
            for path, each in named
            if path not in self._single
            for name in each.names
        ]
        self._holders, self._attributes = [each[1] for each in places], [each[2] for each in places]
        self._in_order = filled + [each[0] for each in places]
        self._ends = list(accumulate([*map(len, self._views), *repeat(1, len(places))]))
        self._values = self._read_values()

    def _read_values(self) -> list[Any]:
        return [*chain.from_iterable(self._views), *map(getattr, self._holders, self._attributes)]

    def _changed(self) -> list[str]:
        """Paths whose contents may have changed since the last call."""
        lengths = list(map(len, self._owners))
        try:
            values = self._read_values() if lengths == self._lengths else None
        except (AttributeError, ValueError, OSError):  # a variable was deleted, or a file closed
            values = None
        if values is None:
            self._single |= {self._sized[at] for at in _differing(self._lengths, lengths)}
            self._arrange()
            return [path for path in self._containers if self._differs(path)]
        changed = [path for path in sorted(self._single) if self._differs(path)]
        if not same_items(values, self._values):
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
        if len(owner) > LONGEST_WALKED:
            return [("withhold", path)]
        if isinstance(owner, dict):
            entries = [("set", path, self._encode(key), self._encode(each)) for key, each in owner.items()]
            return [("replace", path, []), *entries]
        return [("replace", path, [self._encode(each) for each in owner])]

    def numbers(self) -> dict[tuple[str, str], Any]:
        return {
            (path, key): self._encode(value)
            for path, seen in self._seen.items()
            if isinstance(seen, dict)
            for key, value in seen.items()
            if type(key) is str and (type(value) in SCALARS or isinstance(value, np.number))
        }


class _NewValue:
    """A value that was made after the fork. It has no path, but the loop may change it in place too."""

    def __init__(self, value: Any, by_step: bool) -> None:
        self.value = value
        self.by_step = by_step
        self._signature = _signature(value)

    def has_changed(self) -> bool:
        """Since the last call."""
        before, self._signature = self._signature, _signature(self.value)
        return bool(before != self._signature)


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
    values = container.owner.values() if isinstance(container, Entries) and len(container.owner) < 10 else ()
    return any(isinstance(each, nn.Parameter) and local(each) is not each for each in values)


def _signature(value: Any, depth: int = 3) -> Any:
    """A value that differs once this one has been changed in place."""
    if type(value) in SCALARS:
        return value if value == value else "NaN"
    if isinstance(value, Tensor):
        return id(value), checksum(local(value), TensorChecksums.SAMPLE_BYTES)
    if isinstance(value, np.ndarray):
        return value.flat[: TensorChecksums.SAMPLE_BYTES].tobytes()
    inside = value if isinstance(value, dict | list | tuple | deque) else getattr(value, "__dict__", ())
    if not depth or callable(value):
        return id(value)
    items = islice(inside.values() if isinstance(inside, dict) else inside, _LONGEST_WATCHED)
    return id(value), len(inside), [_signature(item, depth - 1) for item in items]


class LoopEdits:
    """Makes a window's edits again, in a branch."""

    def __init__(self, found: Found, withholding: Withholding) -> None:
        self.poisoned = False  # whether gradients were made NaN, to see if the step uses them
        self.withheld: set[str] = set()
        self._found = found
        self._withholding = withholding
        self._trained = trained_tensors(found)
        self._optimized = {found.paths.get(id(each)) for each in found.optimized()}

    def apply(self, edits: Iterable[Edit]) -> None:
        for name, *arguments in edits:
            getattr(self, f"_{name}")(*arguments)

    def _set(self, path: str, key: Any, encoded: Any) -> None:
        if (container := self._container(path)) is None:
            return
        key = self._decode(key, path)
        old = container.read()[key] if encoded == ("emptied",) else None
        value = self._decode(encoded, f"{path}.{key}" if type(key) is str else path, old)
        if isinstance(container, Items):
            container.owner[key] = value  # type: ignore[index]
        else:
            container.set(key, value)

    def _delete(self, path: str, key: Any) -> None:
        if isinstance(container := self._container(path), Entries | Attributes):
            container.set(self._decode(key, path), ABSENT)

    def _extend(self, path: str, items: list[Any]) -> None:
        if isinstance(container := self._container(path), Items):
            container.extend([self._decode(item, path) for item in items])

    def _replace(self, path: str, items: list[Any]) -> None:
        if isinstance(container := self._container(path), Items):
            old = container.read()
            container.write([self._decode(item, path, old) for item in items])
        elif container is not None:
            container.write({})

    def _container(self, path: str) -> Entries | Attributes | Items | None:
        return self._found.containers.get(path) or self._found.containers.get(
            self._found.shared_globals.get(path, "")
        )

    def _withhold(self, path: str) -> None:
        if path in self._optimized:
            raise WithheldError(changed_by_loop(path))
        if path in self._found.objects and path not in self.withheld:
            self.withheld.add(path)
            self._withholding.withhold({path: changed_by_loop(path)})

    def _fill(self, path: str, extremes: Any) -> None:
        tensor = self._found.tensors.get(path)
        value = None if tensor is None or path in self.withheld else _constant(extremes)
        # A weight of one number is always constant, but what the loop made of it depends on what it was.
        if tensor is None or value is None or (path in self._optimized and tensor.numel() == 1):
            self._withhold(path)
        else:
            local(tensor).data.fill_(value)

    def _fill_where(self, differ: Any, paths: str, extremes: dict[str, Any]) -> None:
        if take(differ).any():
            for path in compress(paths.split("\n"), take(differ).tolist()):
                self._fill(path, extremes.get(path))

    def _clear_gradients(self, paths: list[str] | None) -> None:
        for path in self._trained.keys() if paths is None else self._trained.keys() & paths:
            if self._trained[path].grad is not None:
                self._trained[path].grad = None

    def _compare_gradients(self, before: Any, now: Any) -> None:
        if before is not None and torch.allclose(take(before), take(now), rtol=0, atol=0, equal_nan=True):
            return
        # Gradients have no place for a stand-in. If the step starts from these, its weights become NaN.
        zeroed = not take(now).any()
        self.poisoned |= not zeroed
        for tensor in self._trained.values():
            if tensor.grad is not None or (tensor.requires_grad and not zeroed):
                tensor.grad = torch.full_like(tensor, 0.0 if zeroed else torch.nan)

    def _decode(self, encoded: Any, path: str, old: Any = None) -> Any:
        match encoded:
            case ("known", known) if known in self._found.objects:
                return self._withholding.visible(self._found.objects[known])
            case ("item", at):
                return old[at]
            case ("number", value, dtype):
                return np.dtype(dtype).type(value)
            case ("array", value, shape, dtype):
                return np.full(shape, value, dtype)
            case ("tensor", extremes, shape, dtype, device, needs_grad):
                value = _constant(extremes) if all(shape) else 0
                tensor = torch.full(shape, value or 0, dtype=getattr(torch, dtype), device=device)
                known = value is not None
                return tensor.requires_grad_(needs_grad) if known else self._stand_in(path, tensor)
            case ("weak", target):
                return weakref.ref(self._decode(target, path))
            case ("emptied",):
                (emptied := copy.copy(old)).clear()
                return emptied
            case ("unchanging", InProcess(value)):
                return value
        return self._decode_collection(encoded, path)

    def _decode_collection(self, encoded: Any, path: str) -> Any:
        match encoded:
            case ("dict", entries):
                return {self._decode(key, path): self._decode(item, path) for key, item in entries}
            case (kind, items) if kind in _COLLECTIONS:
                return _COLLECTIONS[kind](self._decode(item, path) for item in items)
            case tuple():
                return self._stand_in(path)
        return encoded

    def _stand_in(self, path: str, tensor: Tensor | None = None) -> Any:
        return self._withholding.stand_in(changed_by_loop(path), tensor)


def _constant(extremes: Any) -> Any:
    least, greatest = (0, 1) if extremes is None else take(extremes).tolist()
    return least if least == greatest else None
