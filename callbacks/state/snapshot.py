"""A copy of everything that a step can change, which can be put back in place."""

import pickle
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from sl_tracker.callbacks.state.checksums import checksum, checksum_of_rows, has_values, pickled
from sl_tracker.callbacks.state.containers import (
    SCALARS,
    Entries,
    Items,
    replace_everywhere,
    same,
    same_items,
)
from sl_tracker.callbacks.state.found import Found
from sl_tracker.callbacks.state.randomness import read_states, write_states
from sl_tracker.callbacks.state.tensor_store import StoredTensor, TensorStore, take
from sl_tracker.callbacks.torch_internals import local

# Loose tensors are copied until they fill this room. Further ones are presumed to be data until they change.
_ROOM_BYTES = 64 << 20
_SMALL_BYTES = 16 << 10  # these are always copied
_SAMPLED_ROWS = 1000
# Hashing this much takes about 20 ms. Of larger data the rest is covered by its version or made read-only.
_HASHED_BYTES = 256 << 20


class Copy(NamedTuple):
    values: Tensor | StoredTensor
    device: torch.device
    memory: Tensor | None = None  # where the values lived, in case the tensor is given other memory


@dataclass
class Snapshot:
    """Restores the very same objects, so that optimizers, DDP and compiled graphs keep their references."""

    found: Found
    contents: dict[str, Any]
    copies: dict[str, Copy]
    grads: dict[str, Tensor | StoredTensor | None]
    random: dict[str, Any] = field(default_factory=dict)
    pickles: dict[str, bytes] = field(default_factory=dict)
    checksums: dict[str, Any] = field(default_factory=dict)  # of the tensors that were not copied
    rows: dict[str, tuple[list[Any], int]] = field(default_factory=dict)  # likewise, with the items summed
    added_keys: set[tuple[int, Any]] = field(default_factory=set)  # see `keeping_additions`
    missing: list[str] = field(default_factory=list)  # paths whose state a checkpoint could not hold
    _twins: dict[str, Any] = field(default_factory=dict)  # copies that stand in for objects written in C

    @classmethod
    def take(cls, found: Found, store: TensorStore, copied: Collection[str], grads: bool = True) -> Self:
        """Of the tensors that are not among the `copied`, only checksums are kept."""
        snapshot = cls(found, {path: each.read() for path, each in found.containers.items()}, {}, {})
        snapshot.random = read_states(found.generators)
        snapshot.pickles = {path: data for path, each in found.opaque.items() if (data := pickled(each))}
        for path, owner in found.rows.items():
            items = list(dict.values(owner) if isinstance(owner, dict) else owner)
            if not SCALARS.issuperset(map(type, items[:: 1 + len(items) // _SAMPLED_ROWS])):
                snapshot.rows[path] = items, checksum_of_rows(items)
        for path, tensor in found.tensors.items():
            own = local(tensor)
            if grads and tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, nn.Parameter)):
                # Only the values: holding the gradients would keep a second set on the GPU during a branch.
                grad = None if tensor.grad is None else local(tensor.grad)
                snapshot.grads[path] = store.put(grad) if grad is not None and has_values(grad) else None
            if not has_values(own):
                continue
            if path in copied:
                snapshot.copies[path] = Copy(store.put(own), own.device, own.data)
            else:
                snapshot.checksums[path] = checksum(own, _HASHED_BYTES)
        return snapshot

    def restore(self, only_step: bool = False) -> None:
        """With `only_step`, what only the evaluation or a data loader can reach is left as it is."""
        found = self.found
        chosen = found.in_step if only_step else list
        for path in chosen(self.contents):
            found.containers[path].write(self.contents[path])
        self._twins = {path: pickle.loads(self.pickles[path]) for path in self._changed_objects(chosen)}
        replacements = {id(found.opaque[path]): twin for path, twin in self._twins.items()}
        for path in chosen(self.copies):
            tensor, copy = found.tensors[path], self.copies[path]
            if not _put_back(local(tensor), copy):
                replacements[id(tensor)] = take(copy.values).to(copy.device, copy=True)
        for path in chosen(self.grads):
            _put_back_grad(found.tensors[path], self.grads[path])
        replace_everywhere(found.containers.values(), replacements)
        write_states(found.generators, self.random)

    def has_changed(self, path: str) -> bool:
        """Whether the tensor, container or object at this path now differs from the snapshot."""
        if path in self.pickles:
            return pickled(self._twins.get(path, self.found.opaque[path])) != self.pickles[path]
        if path in self.checksums:
            return bool(checksum(local(self.found.tensors[path]), _HASHED_BYTES) != self.checksums[path])
        if path in self.copies:
            live = local(self.found.tensors[path])
            return not has_values(live) or not _equal(live, take(self.copies[path].values))
        then, now = self.contents.get(path, ()), self.found.containers[path].read()
        then, now = (list(each.values()) if isinstance(each, dict) else each for each in (then, now))
        return not same_items(then, now) and not (len(then) == len(now) and all(map(same, then, now)))

    def changed_data(self) -> list[str]:
        """The tensors and rows that were not copied, and have been written to since."""
        rows = [path for path, (items, then) in self.rows.items() if checksum_of_rows(items) != then]
        return rows + [path for path in self.checksums if self.has_changed(path)]

    @contextmanager
    def keeping_additions(self) -> Iterator[None]:
        """What is added inside to the user's own lists and dicts, such as notes, outlives `restore`."""
        found = self.found
        own = {
            path: container
            for path, container in found.containers.items()
            if found.scopes[path].users_own and found.objects.get(path) is container.owner
        }
        before = {path: container.read() for path, container in own.items()}
        yield
        for path, container in own.items():
            if isinstance(container, Items) and not isinstance(container.owner, set):
                self.contents[path] += _appended(before[path], container.read())  # type: ignore[arg-type]
            elif isinstance(container, Entries):
                for key, value in container.read().items():
                    if key not in before[path] and key not in self.contents[path]:
                        self.added_keys.add((id(container.owner), key))
                    if (id(container.owner), key) in self.added_keys:
                        self.contents[path][key] = value

    def _changed_objects(self, chosen: Any) -> list[str]:
        return [
            path for path in chosen(self.pickles) if pickled(self.found.opaque[path]) != self.pickles[path]
        ]


def _appended(before: list[Any], after: list[Any]) -> list[Any]:
    return after[len(before) :] if all(map(same, before, after)) else []


def tensors_to_copy(found: Found, written: Collection[str], weights: bool = True) -> set[str]:
    """All but large data. `written` are the paths of large tensors that have been seen to change.

    Without `weights`, what is as large as the model is left out too.
    """
    buffers = found.buffer_ids()
    shapes = {each.shape for each in found.optimized()}
    # No trial shows beforehand whether an evaluation writes to its data, so more of that is copied.
    copied, room = set(), {True: _ROOM_BYTES, False: _HASHED_BYTES}
    for path, tensor in found.tensors.items():
        name, size = path.removeprefix("earlier "), tensor.numel() * tensor.element_size()
        is_named = (
            name in written or name.startswith("result") or (name.startswith("state[") and "." not in name)
        )
        if id(tensor) in buffers or is_named:
            copied.add(path)
        elif isinstance(tensor, nn.Parameter) or name.startswith("optimizer[") or tensor.shape in shapes:
            copied.update([path] if weights else [])
        elif size <= _SMALL_BYTES:
            copied.add(path)
        elif size <= room[in_step := found.scopes[path].in_step]:
            room[in_step] -= size
            copied.add(path)
    return copied


def _put_back(tensor: Tensor, copy: Copy) -> bool:
    """False if the tensor can no longer be written to, as an output of a CUDA graph that has run again."""
    saved, is_readable = take(copy.values), has_values(tensor)
    if not is_readable and not isinstance(tensor, nn.Parameter):
        return False
    if tensor.layout is not torch.strided or tensor.is_nested:
        with torch.no_grad():
            tensor.copy_(saved)
        return True
    # Writing through an alias leaves the tensor's version alone, so a graph that the user holds sees no edit.
    memory = tensor.data if copy.memory is None else copy.memory
    with torch.inference_mode() if tensor.is_inference() else nullcontext():
        if not is_readable or tensor.data_ptr() != memory.data_ptr() or tensor.shape != memory.shape:
            tensor.data = memory = memory if has_values(memory) else tensor.data
        # Memory that PyTorch does not own may be a read-only file, where even an idle write is a crash.
        if memory.is_contiguous() and memory.untyped_storage().resizable():
            memory.copy_(saved)
        elif not _equal(memory, saved):
            # An expanded tensor holds each element once, however often it shows it.
            once = tuple(slice(1 if stride == 0 else None) for stride in memory.stride())
            memory[once].copy_(saved[once])
    return True


def _put_back_grad(tensor: Tensor, saved: Tensor | StoredTensor | None) -> None:
    if saved is None:
        if tensor.grad is not None:
            tensor.grad = None
    elif take(saved).is_sparse:
        tensor.grad = take(saved).to(tensor.device, copy=True)
    else:
        if tensor.grad is None or not has_values(local(tensor.grad)):
            tensor.grad = torch.empty_like(tensor, dtype=take(saved).dtype)
        local(tensor.grad).data.copy_(take(saved))


def _equal(live: Tensor, saved: Tensor) -> bool:
    live, saved = live.detach().to_dense().cpu(), saved.to_dense()
    if live.shape != saved.shape or live.dtype != saved.dtype:
        return False
    return torch.equal(live, saved) or bool(((live == saved) | (live.isnan() & saved.isnan())).all())
