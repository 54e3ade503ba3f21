"""A snapshot as plain values and tensors, so that a checkpoint can carry it to another process.

Objects are written as their paths. The other process has built the same program, so it has its own object
at each path, and gives that the saved contents.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from torch import Tensor, nn

from sl_tracker.callbacks.state.checksums import has_values
from sl_tracker.callbacks.state.containers import ABSENT, SCALARS, Attributes, Entries, Items
from sl_tracker.callbacks.state.discovery import LONGEST_WALKED
from sl_tracker.callbacks.state.found import Found, label_of
from sl_tracker.callbacks.state.snapshot import Copy, Snapshot
from sl_tracker.callbacks.state.tensor_store import take
from sl_tracker.callbacks.torch_internals import local


def to_portable(snapshot: Snapshot) -> dict[str, Any]:
    found = snapshot.found
    contents = {
        path: {label_of(key, found): _encode(value, found) for key, value in _as_dict(held).items()}
        for path in found.in_step(snapshot.contents)
        # Hooks are numbered by a counter of the process, so their keys mean nothing in another.
        if len(held := snapshot.contents[path]) <= LONGEST_WALKED and "_hooks" not in path
    }
    values = {path: snapshot.copies[path].values for path in found.in_step(snapshot.copies)}
    grads = {path: grad for path, grad in snapshot.grads.items() if grad is not None and path in values}
    return {"contents": contents, "values": values, "grads": grads}


def from_portable(saved: dict[str, Any], found: Found) -> Snapshot:
    """A snapshot of the objects in `found`, with the contents that were saved."""
    snapshot = Snapshot(found, {}, {}, {})
    for path, values in saved["values"].items():
        tensor = found.tensors.get(path)
        if tensor is not None and tensor.is_leaf and local(tensor).shape == take(values).shape:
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
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if type(value) is tuple:
        return ("tuple", tuple(_encode(item, found) for item in value))
    path = found.paths.get(id(value))
    if path and isinstance(value, Tensor):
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
            key = keys.get(label, label)
            value = self._value(encoded, live.get(key, ABSENT))
            if value is not ABSENT and not (isinstance(container, Entries) and _excludes(container, key)):
                contents[key] = value
        return list(contents.values()) if isinstance(container, Items) else contents

    def _value(self, encoded: Any, live: Any) -> Any:
        """What cannot be saved is taken to be the object that this process has in the same place."""
        match encoded:
            case ("tuple", saved):
                same_length = isinstance(live, tuple) and len(live) == len(saved)
                items = tuple(map(self._value, saved, live if same_length else [ABSENT] * len(saved)))
                return live if any(item is ABSENT for item in items) else items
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
