"""Cheap ways to tell whether a tensor, an iterator or an object written in C has changed."""

import ctypes
import gc
import io
import pickle
import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from types import GeneratorType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest

from sl_tracker.callbacks.state.containers import SCALARS
from sl_tracker.callbacks.torch_internals import is_wrapper, norms_of, version_of, versions_of

_LARGEST_PICKLE = 16 << 20
_DEEPEST_ITERATOR = 6
_DEEPEST_ROW = 4
_SAMPLED_ELEMENTS = 1024
_MOST_ROW_PARTS = 1_000_000  # of more, an even sample is taken
_READ_ONLY = 0x100
# `Tensor.numpy` would give the same view, but it also forbids resizing the tensor's memory from then on.
_view_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def has_values(tensor: Tensor) -> bool:
    """False if there is nothing to read: the memory was freed, or a CUDA graph has run again and owns it."""
    try:
        if tensor.is_meta or nn.parameter.is_lazy(tensor) or is_wrapper(tensor):
            return False
        if tensor.layout is not torch.strided or tensor.is_nested:
            return True
        storage = tensor.untyped_storage()
        return bool(storage.data_ptr()) and storage.nbytes() >= _span(tensor)
    except RuntimeError:
        return False


def _span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()


def _memory_of(tensor: Tensor, limit: int) -> Any:
    if has_values(tensor) and tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested:
        return _view_memory(tensor.data_ptr(), min(_span(tensor), limit), _READ_ONLY)
    return b""


def checksum(tensor: Tensor, limit: int = sys.maxsize) -> tuple[int, int]:
    """The tensor's version, and on the host a hash of its first `limit` bytes. Never waits for a GPU."""
    return version_of(tensor), xxh3_64_intdigest(_memory_of(tensor, limit))


class TensorChecksums:
    """Reads the same tensors twice on every step of a window, so all that can be is prepared once.

    Tensors on the host are hashed. On an accelerator their norms are taken, and stay there. Either covers
    the `whole` tensors; of the others only the version and, on the host, the first bytes are looked at.
    """

    SAMPLE_BYTES = 128

    def __init__(self, tensors: Sequence[Tensor], whole: Sequence[bool], use_norms: bool = False) -> None:
        self._tensors = tensors
        groups = defaultdict(list)
        for index, tensor in enumerate(tensors):
            dense = tensor.is_floating_point() and tensor.layout is torch.strided and tensor.itemsize > 1
            if whole[index] and dense and (use_norms or not tensor.is_cpu):
                groups[tensor.device, tensor.dtype].append(index)
        self.normed: list[list[int]] = list(groups.values())
        normed = {index for group in self.normed for index in group}
        self._limits = [
            0 if index in normed else sys.maxsize if each else self.SAMPLE_BYTES
            for index, each in enumerate(whole)
        ]
        # A weight that was swapped out and back has a new version, but has not changed.
        self.decided_by_values = {
            index
            for index, tensor in enumerate(tensors)
            if index in normed or (whole[index] and len(_memory_of(tensor, 1)))
        }
        self._addresses: list[int] = []
        self._views: list[Any] = []
        self._storages: list[Any] = []

    def read(self) -> tuple[list[int], list[int], list[int], list[Tensor]]:
        """Hashes, versions and addresses, one for each tensor, and the norms of each group in `normed`."""
        try:
            addresses, versions = list(map(Tensor.data_ptr, self._tensors)), versions_of(self._tensors)
        except RuntimeError:  # one of them is an inference tensor, or can no longer be read
            addresses, versions = list(map(_address_of, self._tensors)), list(map(version_of, self._tensors))
        if addresses != self._addresses:
            self._addresses = addresses
            self._views = list(map(_memory_of, self._tensors, self._limits))
            # Held so that the memory behind a view cannot be freed and given to another tensor.
            pairs = zip(self._tensors, self._views, strict=True)
            self._storages = [tensor.untyped_storage() for tensor, view in pairs if len(view)]
        hashes = list(map(xxh3_64_intdigest, self._views))
        return hashes, versions, addresses, [self._norms(group) for group in self.normed]

    def _norms(self, group: list[int]) -> Tensor:
        tensors = [self._tensors[index] for index in group]
        if not all(self._addresses[index] for index in group):
            tensors = [each if has_values(each) else each.new_zeros(1) for each in tensors]
        return norms_of(tensors)


def _address_of(tensor: Tensor) -> int:
    try:
        return tensor.data_ptr()
    except RuntimeError:
        return 0


def checksum_of_rows(rows: list[Any]) -> int:
    """Differs once one of many rows of data has been changed in place, to a depth of a few containers."""
    sums: list[Any] = []
    for _ in range(_DEEPEST_ROW):
        rows = rows[:: 1 + len(rows) // _MOST_ROW_PARTS]
        kinds = sorted(set(map(type, rows)), key=id)
        parts: list[Any] = []
        for kind in kinds:
            group: list[Any] = rows if len(kinds) == 1 else [each for each in rows if type(each) is kind]
            if kind in SCALARS:
                sums.append(tuple(group))
            elif issubclass(kind, Tensor):
                sums += [tuple(map(id, group)), tuple(map(version_of, group))]
            elif issubclass(kind, np.ndarray):
                sums.append(tuple(each.flat[:_SAMPLED_ELEMENTS].tobytes() for each in group))
            elif inside := _insides(kind, group):
                sums.append(tuple(map(len, inside)))
                parts += chain.from_iterable(inside)
        rows = parts
    return hash(tuple(sums))


def _insides(kind: type, group: list[Any]) -> list[Any]:
    if issubclass(kind, dict):
        return list(map(dict.values, group))
    if issubclass(kind, list | tuple | deque):
        return group
    return [vars(each).values() for each in group] if kind.__dictoffset__ and not callable(group[0]) else []


def position_of(iterator: Any, depth: int = _DEEPEST_ITERATOR) -> Any:
    """A value that is different once the iterator, or one that it reads from, has handed out an item."""
    if isinstance(iterator, io.IOBase):
        with suppress(OSError, ValueError):
            return iterator.tell()
    if hasattr(iterator, "unfinished_tasks"):  # a queue
        return iterator.unfinished_tasks, iterator.qsize()
    attributes = getattr(iterator, "__dict__", {})  # asked for first, since Python makes the dict only then
    # An iterator written in C keeps its index in its own fields, after the header that all objects have.
    fields = ctypes.string_at(id(iterator), type(iterator).__basicsize__)[object.__basicsize__ :]
    held = [*gc.get_referents(iterator), *attributes.values()]
    held += [item for each in held if type(each) is tuple and len(each) < 10 for item in each]  # as in `zip`
    inner = [position_of(each, depth - 1) for each in held if depth and isinstance(each, Iterator)]
    own = [each if type(each) in SCALARS else id(each) for each in held]
    return hash((b"" if isinstance(iterator, GeneratorType) else fields, *own, *inner))


class _Limited(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST_PICKLE:
            raise OverflowError
        return super().write(data)


def pickled(value: Any) -> bytes | None:
    """None for a handle to something outside the process, and for what is so large that it must be data."""
    file = _Limited()
    try:
        with warnings.catch_warnings(action="ignore"):
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
    except Exception:  # each class refuses in its own way
        return None
    return file.getvalue()
