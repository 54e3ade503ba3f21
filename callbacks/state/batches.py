"""Batches of any shape: taken apart into values that a checkpoint can hold, and put together again."""

import copy
from collections.abc import Iterator, Mapping
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sl_tracker.callbacks.state.containers import SCALARS
from sl_tracker.callbacks.state.tensor_store import TensorStore, take
from sl_tracker.errors import InputError

_SHARED = (type, FunctionType, MethodType, ModuleType, Enum, torch.nn.Module)

# Checkpoints name classes but never import them: after a restart, the next live batch brings its own.
_CLASSES: dict[str, type] = {f"builtins.{kind.__name__}": kind for kind in (list, tuple, dict)}


def freeze(batch: Any, store: TensorStore) -> Any:
    """A copy that later edits of the batch do not reach."""
    if type(batch) in SCALARS:
        return batch
    if type(batch) is tuple and SCALARS.issuperset(map(type, batch)):
        return ("shared", batch)
    if isinstance(batch, Tensor):
        return ("tensor", store.put(batch), str(batch.device), batch.requires_grad)
    if isinstance(batch, np.ndarray | np.generic) and batch.dtype.kind in "biuf":
        return ("array", store.put(torch.from_numpy(np.array(batch))), isinstance(batch, np.generic))
    if isinstance(batch, Iterator):
        raise InputError(
            f"the batch holds an iterator ({type(batch).__name__}), which a branch cannot read twice; "
            "pass that iterator itself to run.step(), or a list of the micro-batches"
        )
    if isinstance(batch, list | tuple):
        return ("sequence", _name(batch), [freeze(item, store) for item in batch])
    if isinstance(batch, dict):
        return ("dict", _name(batch), {key: freeze(item, store) for key, item in batch.items()})
    if isinstance(batch, _SHARED):
        return ("shared", batch)
    if getattr(batch, "__dict__", None) and type(batch).__new__ is object.__new__:  # type: ignore[comparison-overlap]
        return ("object", _name(batch), {key: freeze(item, store) for key, item in vars(batch).items()})
    return ("other", copy.deepcopy(batch))


def thaw(frozen: Any) -> Any:
    """A fresh batch, on the devices where it was."""
    match frozen:
        case ("shared", value):
            return value
        case ("tensor", stored, device, needs_grad):
            return take(stored).to(device, copy=True, non_blocking=True).requires_grad_(needs_grad)
        case ("array", stored, is_scalar):
            array = take(stored).numpy().copy()
            return array[()] if is_scalar else array
        case ("sequence", name, items):
            return getattr(_CLASSES[name], "_make", _CLASSES[name])([thaw(item) for item in items])
        case ("dict", name, items):
            mapping: Any = dict.__new__(_CLASSES[name])
            for key, item in items.items():
                mapping[key] = thaw(item)
            return mapping
        case ("object", name, items):
            instance: Any = object.__new__(_CLASSES[name])
            vars(instance).update({key: thaw(item) for key, item in items.items()})
            return instance
        case ("other", value):
            return copy.deepcopy(value)
    return frozen


def tensors_in(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping):
        for item in batch.values():
            yield from tensors_in(item)
    elif isinstance(batch, list | tuple):
        for item in batch:
            yield from tensors_in(item)
    elif hasattr(batch, "__dataclass_fields__"):
        yield from tensors_in([getattr(batch, name) for name in batch.__dataclass_fields__])


def _name(instance: object) -> str:
    kind = type(instance)
    name = f"{kind.__module__}.{kind.__qualname__}"
    _CLASSES[name] = kind
    return name
