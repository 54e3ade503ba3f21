"""Copies of everything a step can change, and two ways of putting them back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sl_tracker.callbacks.state.batches import SCALARS
from sl_tracker.callbacks.state.containers import ABSENT, Entries, Holder, Items
from sl_tracker.callbacks.state.discovery import LONGEST_WALKED, Found
from sl_tracker.callbacks.state.randomness import read_states, write_states
from sl_tracker.callbacks.state.tensor_store import TensorStore, take
from sl_tracker.callbacks.torch_internals import local

# A loose tensor above this size, and larger than any parameter, is taken for data and not copied.
_DATA_ELEMENTS = 2**22
_ROOTS = ("model", "optimizer[", "state[")


class Snapshot:
    """Restores in place, so optimizers, DDP and compiled graphs keep their references."""

    def __init__(self, found: Found, store: TensorStore, weights: bool = True) -> None:
        """Without `weights`, leaves out what is as large as the model: parameters, gradients, moments."""
        self.found = found
        self._weights = weights
        self._contents = {path: holder.read() for path, holder in found.holders.items()}
        self._random = read_states(found.generators)
        self.values = {path: store.put(local(found.tensors[path])) for path in _to_copy(found, weights)}
        live = {path: found.tensors[path].grad for path in self.values} if weights else {}
        # Only their values: holding the tensors would keep a second set on the GPU during a branch.
        self._grads = {path: store.put(local(grad)) for path, grad in live.items() if grad is not None}
        rest = {path: each for path, each in found.tensors.items() if weights and path not in self.values}
        # Such as a sum of losses that were not detached, which a step adds to in place.
        self._results = {
            path: store.put(local(each))
            for path, each in rest.items()
            if not each.is_leaf and each.numel() <= _DATA_ELEMENTS and each.is_contiguous()
        }
        self._versions = {
            path: each._version
            for path, each in rest.items()
            if path not in self._results and not each.is_inference()
        }

    def restore(self) -> None:
        """Put back the very same objects."""
        for path, holder in self.found.holders.items():
            holder.write(self._contents[path])  # type: ignore[arg-type]
        for path, value in self.values.items():
            tensor = self.found.tensors[path]
            _overwrite(tensor, take(value))
            if self._weights:
                _rewind_grad(tensor, self._grads.get(path))
        for path, value in self._results.items():
            _overwrite(self.found.tensors[path], take(value))
        write_states(self.found.generators, self._random)

    @contextmanager
    def keeping_additions(self) -> Iterator[None]:
        """What is added inside to the user's own lists and dicts, as notes are, outlives `restore`."""
        loose = {path: holder for path, holder in self.found.holders.items() if not path.startswith(_ROOTS)}
        before = {path: holder.read() for path, holder in loose.items()}
        yield
        for path, holder in loose.items():
            kept: Any = self._contents[path]
            if isinstance(holder, Items) and not isinstance(holder.target, set):
                kept += holder.read()[len(before[path]) :]
            elif isinstance(holder, Entries):
                for key, value in holder.read().items():
                    if key not in before[path]:
                        kept.setdefault(key, value)

    def changed_data(self) -> list[str]:
        """Tensors that were not copied and have been written to since."""
        return [path for path, seen in self._versions.items() if self.found.tensors[path]._version != seen]

    def data(self) -> dict[str, Tensor]:
        """Shards and views of them. A step that moves on to others leaves these as they were."""
        return {
            path: each
            for path, each in self.found.tensors.items()
            if not each.requires_grad
            and (id(each._base) in self.found.paths or (each.is_cpu and path not in self.values))
        }

    def portable(self) -> dict[str, Any]:
        """Only values and paths: it keeps nothing alive on a GPU, and another process can `rewind` to it."""
        contents = {
            path: {self.found.label(key): self._encode(value) for key, value in _entries(held).items()}
            for path, held in self._contents.items()
            if len(held) <= LONGEST_WALKED
        }
        return {"contents": contents, "values": self.values, "grads": self._grads}

    def _encode(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return value
        if isinstance(value, np.number | np.bool_):
            return value.item()
        if type(value) is tuple and all(type(item) in SCALARS or isinstance(item, Tensor) for item in value):
            return ("tuple", tuple(map(self._encode, value)))
        if isinstance(value, Tensor) and (path := self.found.paths.get(id(value))):
            return ("tensor", path, str(value.device))
        return ("object",)


def rewind(found: Found, fork: dict[str, Any], data: dict[str, Tensor]) -> None:
    """Give what is alive now the values that it had in a portable snapshot, and its `data` back."""
    tensors = {path: each for path, each in data.items() if found.tensors.get(path) is not each}
    for path, value in fork["values"].items():
        if path in tensors:
            continue
        tensor, saved = found.tensors.get(path), take(value)
        if tensor is not None and tensor.is_leaf and local(tensor).shape == saved.shape:
            tensors[path] = tensor
            _overwrite(tensor, saved)
            _rewind_grad(tensor, fork["grads"].get(path))
        elif isinstance(tensor, nn.Parameter):
            raise ValueError(f"{path} has changed shape since the fork")
    for path, contents in fork["contents"].items():
        if path in found.holders:
            _rewind_holder(found, found.holders[path], contents, tensors, fork["values"])


def _rewind_holder(
    found: Found, holder: Holder, saved: dict[Any, Any], tensors: dict[str, Tensor], values: dict[str, Any]
) -> None:
    live = _entries(holder.read())
    keys = {found.label(key): key for key in live}
    # What an object has gained since the fork may be a library's own set-up, so it stays.
    contents = live.copy() if isinstance(holder, Entries) and holder.of_attributes else {}
    for label, value in saved.items():
        key = keys.get(label, label)
        if (decoded := _decode(value, tensors, values)) is not ABSENT:
            contents[key] = decoded
        elif key in live:
            contents[key] = live[key]
    holder.write(contents.values() if isinstance(holder, Items) else contents)  # type: ignore[arg-type]


def _decode(value: Any, tensors: dict[str, Tensor], values: dict[str, Any]) -> Any:
    """ABSENT for what a portable snapshot cannot hold."""
    match value:
        case ("tuple", encoded):
            items = tuple(_decode(item, tensors, values) for item in encoded)
            return ABSENT if any(item is ABSENT for item in items) else items
        case ("tensor", path, device):
            if path not in tensors and path in values:
                tensors[path] = take(values[path]).to(device, copy=True)
            return tensors.get(path, ABSENT)
        case ("object",):
            return ABSENT
    return value


def _rewind_grad(tensor: Tensor, saved: Any) -> None:
    if saved is None:
        if tensor.grad is not None:
            tensor.grad = None
    elif take(saved).is_sparse:
        tensor.grad = take(saved).to(tensor.device, copy=True)
    else:
        if tensor.grad is None:
            tensor.grad = torch.empty_like(tensor, dtype=take(saved).dtype)
        _overwrite(tensor.grad, take(saved))


def _entries(contents: Any) -> dict[Any, Any]:
    return contents if isinstance(contents, dict) else dict(enumerate(contents))


def _overwrite(tensor: Tensor, saved: Tensor) -> None:
    tensor = local(tensor)
    if tensor.is_sparse or tensor.is_inference():
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(saved)
    # Memory that PyTorch does not own may be a read-only file, where even an idle write is a crash.
    elif tensor.untyped_storage().resizable() or not _equal(tensor, saved):
        # Through `data`, so that a graph which the user still holds sees no edit.
        tensor.data.copy_(saved)


def _equal(tensor: Tensor, saved: Tensor) -> bool:
    return tensor.is_cpu and bool(((tensor == saved) | (tensor.isnan() & saved.isnan())).all())


def _to_copy(found: Found, weights: bool) -> list[str]:
    buffers = {id(buffer) for module in found.modules for buffer in module._buffers.values()}
    sizes = [tensor.numel() for tensor in found.tensors.values() if tensor.requires_grad]
    largest = max(_DATA_ELEMENTS, max(sizes, default=0))
    return [
        path
        for path, tensor in found.tensors.items()
        if _is_writable(tensor)
        and (
            id(tensor) in buffers
            or (
                path.startswith("model")
                and not isinstance(tensor, nn.Parameter)
                and tensor.numel() <= largest
            )
            or (weights and (isinstance(tensor, nn.Parameter) or tensor.numel() <= largest))
        )
    ]


def _is_writable(tensor: Tensor) -> bool:
    if not tensor.is_leaf or tensor.is_meta or nn.parameter.is_lazy(tensor):
        return False
    if tensor.is_sparse or tensor.is_contiguous():
        return True
    return not any(step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True))
