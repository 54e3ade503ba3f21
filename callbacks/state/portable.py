"""A snapshot as plain values and tensors, so that a checkpoint can carry it to another process.

Objects are written as their paths. The other process has built the same program, so it has its own object
at each path, and gives that the saved contents.
"""

import weakref
from collections import defaultdict
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn

from sl_tracker.callbacks.state.checksums import has_values
from sl_tracker.callbacks.state.containers import ABSENT, BOUND_METHODS, SCALARS, Attributes, Entries, Items
from sl_tracker.callbacks.state.found import Found, label_of
from sl_tracker.callbacks.state.object_kinds import CONSTANTS
from sl_tracker.callbacks.state.snapshot import Copy, Snapshot
from sl_tracker.callbacks.state.tensor_store import take
from sl_tracker.callbacks.torch_internals import local, view_base

# A longer container is a data set or a history, which would only make every checkpoint larger.
_LONGEST_SAVED = 20_000


def to_portable(snapshot: Snapshot, now: Found) -> dict[str, Any]:
    """`now` is the same program's state today, which is what the other process will be given."""
    found = snapshot.found
    contents = {
        path: {label_of(key, found): _encode(value, found) for key, value in _as_dict(held).items()}
        for path in found.in_step(snapshot.contents)
        # Hooks are numbered by a counter of the process, so their keys mean nothing in another.
        if len(held := snapshot.contents[path]) <= _LONGEST_SAVED and "_hooks" not in path
    }
    values = {path: snapshot.copies[path].values for path in found.in_step(snapshot.copies)}
    grads = {path: grad for path, grad in snapshot.grads.items() if grad is not None and path in values}
    replaced = [
        path for path in found.in_step(found.objects) if now.objects.get(path) is not found.objects[path]
    ]
    # Pickles are left out because loading a checkpoint must not run code. Unchanged, they are not needed.
    unsaved = found.in_step([*snapshot.pickles, *(path for path in snapshot.contents if "_hooks" in path)])
    missing = [path for path in unsaved if snapshot.has_changed(path)]
    missing += [path for path in replaced if not _can_be_rebuilt(path, snapshot, now)]
    return {"contents": contents, "values": values, "grads": grads, "replaced": replaced, "missing": missing}


def _can_be_rebuilt(path: str, snapshot: Snapshot, now: Found) -> bool:
    """Whether an object that is no longer at its path can be had from what is saved."""
    then, today = snapshot.found.objects[path], now.objects.get(path)
    if type(then) is np.ndarray:
        return type(today) is np.ndarray and today.base is None and today.shape == then.shape
    if issubclass(type(then), Tensor):
        return path in snapshot.copies or path in snapshot.grads
    if type(then) is FunctionType:
        return getattr(today, "__code__", None) is then.__code__
    alike = type(today) is type(then) and (path in snapshot.contents or issubclass(type(then), BOUND_METHODS))
    return (
        alike
        or type(then) in (dict, list, tuple)
        or issubclass(type(then), np.generic)
        or _equal(then, today)
    )


def _equal(then: Any, today: Any) -> bool:
    return issubclass(type(then), (*CONSTANTS, weakref.ref)) and type(today) is type(then) and then == today


def from_portable(saved: dict[str, Any], found: Found) -> Snapshot:
    """A snapshot of the objects in `found`, with the contents that were saved."""
    snapshot = Snapshot(
        found, {}, {}, {}, missing=[path for path in saved.get("missing", ()) if path in found.objects]
    )
    # Version 1 did not say which tensors had been replaced, so there every view is taken to have been.
    views = (path for path, each in found.tensors.items() if view_base(each) is not each)
    replaced = set(saved.get("replaced", views))
    for path, values in saved["values"].items():
        tensor = found.tensors.get(path)
        # A tensor that has taken the saved one's place may be a view of data, which must not be written to.
        is_other = path in replaced and type(found.objects.get(path)) is Tensor
        if (
            tensor is not None
            and tensor.is_leaf
            and local(tensor).shape == take(values).shape
            and not is_other
        ):
            if has_values(local(tensor)):
                snapshot.copies[path] = Copy(values, tensor.device)
            if tensor.requires_grad or isinstance(tensor, nn.Parameter):
                snapshot.grads[path] = saved["grads"].get(path)
        elif isinstance(tensor, nn.Parameter):
            raise ValueError(f"{path} has changed shape since the fork")
    decoder = _Decoder(saved, snapshot)
    merged: dict[str, dict[Any, Any]] = defaultdict(dict)
    for path, contents in saved["contents"].items():
        merged[path if path in found.containers else found.shared_globals.get(path, path)] |= contents
    for path in merged.keys() & found.containers.keys():
        snapshot.contents[path] = decoder.contents(path, merged[path])
    return snapshot


def _as_dict(contents: Any) -> dict[Any, Any]:
    return contents if isinstance(contents, dict) else dict(enumerate(contents))


def _encode(value: Any, found: Found) -> Any:
    if type(value) in SCALARS:
        return value
    if issubclass(type(value), np.number | np.bool_):
        return ("number", value.item(), value.dtype.str)
    if type(value) is tuple:
        return ("tuple", tuple(_encode(item, found) for item in value))
    path = found.paths.get(id(value))
    if path and issubclass(type(value), Tensor):
        return ("tensor", path, str(value.device))
    if path and type(value) in (dict, list):
        return (type(value).__name__, path)
    return ("object",)


class _Decoder:
    def __init__(self, saved: dict[str, Any], snapshot: Snapshot) -> None:
        self._saved = saved
        self._snapshot = snapshot
        self._found = snapshot.found
        self._rebuilt: dict[str, Any] = {}

    def contents(self, path: str, saved: dict[Any, Any]) -> Any:
        container = self._found.containers[path]
        live = _as_dict(container.read())
        keys = {label_of(key, self._found): key for key in live}
        # An attribute that was not saved may belong to this process's own set-up, so it stays.
        is_namespace = (
            isinstance(container, Attributes) or self._found.objects.get(path) is not container.owner
        )
        contents = live.copy() if is_namespace else {}
        for label, encoded in saved.items():
            key = keys[label] if label in keys else self._found.tensors.get(label, label)
            value = self._value(encoded, live.get(key, ABSENT))
            if value is not ABSENT and not (isinstance(container, Entries) and _excludes(container, key)):
                contents[key] = value
        return list(contents.values()) if isinstance(container, Items) else contents

    def _value(self, encoded: Any, live: Any) -> Any:
        """What cannot be saved is taken to be the object that this process has in the same place."""
        match encoded:
            case ("tuple", saved):
                same_length = issubclass(type(live), tuple) and len(live) == len(saved)
                items = tuple(map(self._value, saved, live if same_length else [ABSENT] * len(saved)))
                return live if any(item is ABSENT for item in items) else items
            case ("number", value, dtype):
                return np.dtype(dtype).type(value)
            case ("tensor", path, device) if path in self._saved["values"]:
                if path in self._snapshot.copies:
                    return self._found.tensors[path]
                if path not in self._rebuilt:
                    self._rebuilt[path] = take(self._saved["values"][path]).to(device, copy=True)
                return self._rebuilt[path]
            case ("dict" | "list" as kind, path) if path in self._saved["contents"]:
                return self._container(kind, path)
            case tuple():
                return live
        return encoded

    def _container(self, kind: str, path: str) -> Any:
        if type(self._found.objects.get(path)).__name__ == kind:
            return self._found.objects[path]
        if path not in self._rebuilt:
            self._rebuilt[path] = ABSENT  # in case it holds itself
            items = {key: self._value(each, ABSENT) for key, each in self._saved["contents"][path].items()}
            items = {key: each for key, each in items.items() if each is not ABSENT}
            self._rebuilt[path] = items if kind == "dict" else list(items.values())
        return self._rebuilt[path]


def _excludes(container: Entries, key: Any) -> bool:
    return container.names is not None and key not in container.names
