"""Copies of tensors, kept off the accelerator: in host memory or in a file."""

import mmap
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sl_tracker.callbacks.settings import Folder

_ALIGNMENT = 64
# A safe load refuses a few plain values, so they are spelled out: empty bytes, long doubles, and integers
# of 255 bytes or more.
_SPELLED, _MOST_BITS = "sl_tracker.spelled", 2000
_COPYING: set[torch.device] = set()  # GPUs that copies may still be on their way from


class TensorStore:
    """Its file has no name, so it goes when the last copy on it does, even after `kill -9`."""

    def __init__(self, folder: Folder | None = None, waits: bool = True) -> None:
        """Without `waits`, copies from a GPU go to pinned memory and are complete after `wait_for_copies`."""
        self._waits = waits
        self._folder = folder
        self._file: Any = None
        self._size = 0
        self._mapped: mmap.mmap | None = None

    def put(self, tensor: Tensor) -> "Tensor | StoredTensor":
        tensor = tensor.detach()
        if self._folder is None or tensor.layout != torch.strided or tensor.numel() == 0:
            if later := tensor.is_cuda and not self._waits:
                _COPYING.add(tensor.device)
            return tensor.to("cpu", copy=True, non_blocking=later)
        if self._file is None:
            Path(self._folder).mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        host = tensor.to("cpu", copy=True)  # dense, and still channels-last if it was
        offset = self._size
        self._size += self._file.write(host.as_strided([host.numel()], [1]).view(torch.uint8).numpy())
        self._size += self._file.write(bytes(-self._size % _ALIGNMENT))
        self._file.flush()
        return StoredTensor(self, offset, host.to("meta"))

    def read(self, offset: int, like: Tensor) -> Tensor:
        if self._mapped is None or len(self._mapped) < self._size:
            self._mapped = mmap.mmap(self._file.fileno(), self._size, access=mmap.ACCESS_COPY)
        flat = torch.frombuffer(self._mapped, dtype=like.dtype, count=like.numel(), offset=offset)
        return flat.as_strided(like.shape, like.stride())


@dataclass(frozen=True)
class StoredTensor:
    store: TensorStore
    offset: int
    like: Tensor


@dataclass(frozen=True)
class InProcess:
    """A value that a checkpoint cannot hold. It is saved as None."""

    value: Any


def take(copy: Tensor | StoredTensor) -> Tensor:
    return copy.store.read(copy.offset, copy.like) if isinstance(copy, StoredTensor) else copy


def for_checkpoint(tree: Any) -> Any:
    """Nested dicts, lists and tuples again, as `torch.save` can write and a safe `torch.load` can read."""
    kind = type(tree)
    if kind is InProcess:
        return None
    if kind is bytes and not tree:
        return (_SPELLED, "bytes", "")
    if kind is int and tree.bit_length() > _MOST_BITS:
        return (_SPELLED, "int", hex(tree))
    if kind is np.longdouble or kind is np.clongdouble:  # the NumPy numbers that `item()` leaves as they are
        return (_SPELLED, tree.dtype.str, tree.tobytes().hex())
    return _on_host(tree, for_checkpoint)


def from_checkpoint(tree: Any) -> Any:
    """What `for_checkpoint` was given."""
    if type(tree) is tuple and len(tree) == 3 and type(tree[0]) is str and tree[0] == _SPELLED:
        _, kind, digits = tree
        if kind == "int":
            return int(digits, 16)
        data = bytes.fromhex(digits)
        return data if kind == "bytes" else np.frombuffer(data, kind)[0]
    return _on_host(tree, from_checkpoint)


def _on_host(tree: Any, convert: Callable[[Any], Any]) -> Any:
    """Tensors go to the host even if they come from a checkpoint that was loaded straight onto a GPU."""
    if type(tree) is dict:
        return {convert(key): convert(value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(convert, tree))
    return take(tree).cpu() if isinstance(tree, Tensor | StoredTensor) else tree


def wait_for_copies() -> None:
    while _COPYING:
        torch.cuda.synchronize(_COPYING.pop())
