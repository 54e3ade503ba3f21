"""What the user's loop changes between two steps: how it is written down, and made again in a branch.

A branch repeats only the step, so it has to be told of the rest: a step number, a momentum set by hand, a
sum that was reset. Numbers, plain objects and constant tensors are recorded by value.
 Any other value may have been
computed from the trunk's weights, so a branch gets a stand-in for it, and gives no point if it uses that.
"""

import copy
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sl_tracker.callbacks.state.checksums import has_values
from sl_tracker.callbacks.state.containers import (
    ABSENT,
    SCALARS,
    Attributes,
    Entries,
    Items,
    replace_everywhere,
)
from sl_tracker.callbacks.state.found import Found, readable
from sl_tracker.callbacks.state.plain_objects import copy_if_plain
from sl_tracker.callbacks.state.tensor_store import InProcess, TensorStore, take
from sl_tracker.callbacks.state.withholding import Withheld, WithheldError, Withholding
from sl_tracker.callbacks.torch_internals import local

# The name of one of `LoopEdits`' methods, and its arguments.
Edit = tuple[Any, ...]

# A longer container that the loop rewrites is withheld rather than recorded.
LONGEST_RECORDED = 20_000
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}


def changed_by_loop(path: str) -> str:
    return (
        f"the loop changed {readable(path)} between two steps, in a way that a branch cannot repeat, and the "
        "step or evaluate uses it; make that change inside the step"
    )


def extremes_of(tensor: Tensor, store: TensorStore) -> Any:
    """The least and the greatest element. They are equal in a tensor that was filled with one number."""
    if not has_values(tensor) or tensor.layout is not torch.strided or tensor.is_complex():
        return None
    return store.put(torch.stack([tensor.detach().amin(), tensor.detach().amax()]))


class Encoder:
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
        if kind is Tensor and _is_detached(value, old):
            return ("detached",)
        if kind is Tensor:
            traits = list(value.shape), str(value.dtype).removeprefix("torch."), str(value.device)
            return ("tensor", extremes_of(value, self._store), *traits, value.requires_grad and value.is_leaf)
        if kind is np.ndarray and value.size and value.dtype.kind in "biuf" and value.min() == value.max():
            return ("array", value.flat[0].item(), list(value.shape), value.dtype.str)
        if isinstance(value, weakref.ref):
            return ("weak", self(value()))
        if isinstance(value, dict | list | set | deque) and kind is type(old) and not value:
            return ("emptied",)
        return self._collection(value, old, depth - 1) if depth else ("withheld",)

    def _collection(self, value: Any, old: Any, depth: int) -> Any:
        if type(value) is dict and len(value) <= LONGEST_RECORDED:
            return ("dict", [(self(key), self(item, depth=depth)) for key, item in value.items()])
        if type(value) in _COLLECTIONS.values() and len(value) <= LONGEST_RECORDED:
            pairs = zip(value, _old_items(old, len(value)), strict=True)
            return (type(value).__name__, [self(item, before, depth) for item, before in pairs])
        copied = copy_if_plain(value, self._found)
        return ("withheld",) if copied is ABSENT else ("plain", InProcess(copied))


def _is_detached(tensor: Tensor, old: Any) -> bool:
    """Whether this is the old tensor cut from its graph, as a carried state is between steps."""
    if (
        type(old) is not Tensor
        or old is tensor
        or tensor.requires_grad
        or not (has_values(old) and has_values(tensor))
    ):
        return False
    return tensor.is_set_to(old)


def _old_items(old: Any, count: int) -> list[Any]:
    return list(old) if type(old) in (tuple, list) and len(old) == count else [ABSENT] * count


class LoopEdits:
    """Makes a window's edits again, in a branch."""

    def __init__(self, found: Found, withholding: Withholding, find: Callable[[], Found]) -> None:
        self.poisoned = False  # whether gradients were made NaN, to see if the step uses them
        self.withheld: set[str] = set()
        self._withholding = withholding
        self._find = find
        self._address(found)

    def apply(self, edits: Iterable[Edit]) -> None:
        for name, *arguments in edits:
            getattr(self, f"_{name}")(*arguments)

    def _address(self, found: Found) -> None:
        self._found, self._trained = found, found.trained()
        self._optimized = {found.paths.get(id(each)) for each in found.optimized()}

    def _restart(self) -> None:
        """From here on, a path means the object that it led to when the trunk was resumed."""
        self._address(self._find())

    def _set(self, path: str, key: Any, encoded: Any) -> None:
        if (container := self._container(path)) is None:
            return
        key = self._decode(key, path)
        old = None if type(encoded) in SCALARS else _item(container.read(), key)
        value = self._decode(encoded, f"{path}.{key}" if type(key) is str else path, old)
        if not isinstance(container, Items):
            container.set(key, value)
        elif key < len(container.owner):
            container.owner[key] = value  # type: ignore[index]

    def _update(self, path: str, key: Any, changes: list[tuple[Any, Any]]) -> None:
        """Set entries or attributes of an object that was made after the fork."""
        container = self._container(path)
        owner = None if container is None else _item(container.read(), self._decode(key, path))
        if owner is not None and not isinstance(owner, Withheld):
            entries = owner if isinstance(owner, dict | list) else vars(owner)
            for name, encoded in changes:
                name = self._decode(name, path)
                entries[name] = self._decode(encoded, path, _item(entries, name))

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
            self._withholding.withhold({path: changed_by_loop(path)}, self._found)

    def _fill(self, path: str, extremes: Any) -> None:
        tensor = self._found.tensors.get(path)
        value = None if tensor is None or path in self.withheld else _constant(extremes)
        # A weight of one number is always constant, but what the loop made of it depends on what it was.
        if tensor is None or value is None or (path in self._optimized and tensor.numel() == 1):
            self._withhold(path)
        else:
            local(tensor).data.fill_(value)

    def _detach(self, path: str) -> None:
        if (tensor := self._found.tensors.get(path)) is not None and not tensor.is_leaf:
            replace_everywhere(self._found.containers.values(), {id(tensor): tensor.detach()})

    def _fill_where(self, differ: Any, paths: str, extremes: dict[str, Any]) -> None:
        if take(differ).any():
            for path in compress(paths.split("\n"), take(differ).tolist()):
                self._fill(path, extremes.get(path))

    def _clear_gradients(self, paths: list[str] | None) -> None:
        trained = self._trained
        for tensor in (
            trained.values() if paths is None else [trained[path] for path in trained.keys() & paths]
        ):
            if tensor.grad is not None:
                tensor.grad = None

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
            case ("detached",):
                return old.detach()
            case ("plain", InProcess(value)) if (copied := copy_if_plain(value, self._found)) is not ABSENT:
                return copied
        return self._decode_collection(encoded, path, old)

    def _decode_collection(self, encoded: Any, path: str, old: Any) -> Any:
        match encoded:
            case ("dict", entries):
                return {self._decode(key, path): self._decode(item, path) for key, item in entries}
            case (kind, items) if kind in _COLLECTIONS:
                pairs = zip(items, _old_items(old, len(items)), strict=True)
                return _COLLECTIONS[kind](self._decode(item, path, before) for item, before in pairs)
            case tuple():
                return self._stand_in(path)
        return encoded

    def _stand_in(self, path: str, tensor: Tensor | None = None) -> Any:
        return self._withholding.stand_in(changed_by_loop(path), tensor)


def _item(contents: Any, key: Any) -> Any:
    if isinstance(contents, dict):
        return contents.get(key)
    return contents[key] if key < len(contents) else None


def _constant(extremes: Any) -> Any:
    least, greatest = (0, 1) if extremes is None else take(extremes).tolist()
    return least if least == greatest else None
