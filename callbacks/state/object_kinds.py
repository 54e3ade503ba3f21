"""How each kind of Python object keeps its state, which decides how that state is saved and put back."""

import contextvars
import io
import multiprocessing.queues
import queue
import random
import socket
import struct
import subprocess
import threading
import weakref
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor
from enum import Enum, auto
from functools import cache, lru_cache, partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from sl_tracker.callbacks.state.containers import BOUND_METHODS
from sl_tracker.callbacks.state.randomness import GENERATORS
from sl_tracker.callbacks.state.user_code import Author, author_of


class Kind(Enum):
    CONSTANT = auto()  # has no state that matters to training
    MACHINERY = auto()  # serves other threads or processes, so rewinding it would do harm
    TENSOR = auto()
    ARRAY = auto()
    DICT = auto()
    ITEMS = auto()
    TUPLE = auto()
    GENERATOR = auto()  # of random numbers
    FUNCTION = auto()
    WRAPPER = auto()  # only passes calls on to what it holds, as a bound method or a weak reference does
    NAMESPACE = auto()  # a class or a module
    ITERATOR = auto()  # hands out data that cannot be put back
    FILE = auto()
    LOADER = auto()
    BY_NAME = auto()  # only the user's code touches it, and that code says which attributes
    WHOLE = auto()  # a library's code touches it, so all of its attributes count
    OPAQUE = auto()  # written in C, so its state shows only when it is pickled


CONSTANTS = (Number, str, bytes, range, slice, frozenset, Enum, PurePath, CodeType, random.SystemRandom)
_TENSOR_TRAITS = (np.generic, np.dtype, torch.dtype, torch.device, torch.layout, torch.memory_format)
_WRAPPERS = (
    *BOUND_METHODS,
    partial,
    weakref.ref,
    *weakref.ProxyTypes,
    contextvars.ContextVar,
    type(lru_cache(len)),
)
_QUEUES = (queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue)
_BY_BASE: list[tuple[Any, Kind]] = [
    (Tensor, Kind.TENSOR),
    (np.ndarray, Kind.ARRAY),
    ((*CONSTANTS, *_TENSOR_TRAITS), Kind.CONSTANT),
    (dict, Kind.DICT),
    ((list, deque, set), Kind.ITEMS),
    (tuple, Kind.TUPLE),
    (GENERATORS, Kind.GENERATOR),
    (FunctionType, Kind.FUNCTION),
    (_WRAPPERS, Kind.WRAPPER),
    ((type, ModuleType), Kind.NAMESPACE),
    (io.IOBase, Kind.FILE),
    (_QUEUES, Kind.ITERATOR),
    (DataLoader, Kind.LOADER),
    ((nn.Module, Optimizer, threading.local), Kind.WHOLE),
    ((SimpleNamespace, Namespace), Kind.BY_NAME),
]

_LOGGERS = "logging tqdm rich wandb mlflow tensorboard tensorboardX comet_ml neptune clearml aim loguru"
_READ_ONLY = "re datetime typing abc types tokenizers tiktoken sentencepiece pyarrow triton sympy"
_RUNTIME = "threading _thread asyncio concurrent socket ssl subprocess sqlite3 tempfile _pytest unittest"
_CLIENTS = "requests urllib3 httpx botocore boto3 fsspec sqlalchemy filelock matplotlib"
_TORCH = "distributed fx jit cuda autograd profiler backends nn.parallel utils.tensorboard utils.hooks"
_MACHINERY = (
    *(f"{name}." for name in f"{_LOGGERS} {_READ_ONLY} {_RUNTIME} {_CLIENTS}".split()),
    *(f"torch.{name}." for name in _TORCH.split()),
    "torch._",
    "multiprocessing.managers.",
    "multiprocessing.synchronize.",
    "accelerate.tracking.",
    "lightning.pytorch.loggers.",
)
# These hold training state, such as PowerSGD's error feedback, though their neighbours are machinery.
_NOT_MACHINERY = ("torch.distributed.algorithms.", "torch.cuda.amp.")
_WORKERS = (threading.Thread, Executor, socket.socket, subprocess.Popen)
# Base classes that bring no attributes of their own.
_PLAIN_BASES = ("builtins", "abc", "typing", "collections.abc", "contextlib", "torch.utils.data.dataset")


def kind_of(value: object, own_packages: frozenset[str]) -> Kind:
    cls: type = type(value)
    return _kind_of_class(cls, own_packages)


@cache
def _kind_of_class(cls: type, own_packages: frozenset[str]) -> Kind:
    author = author_of(cls.__module__, own_packages)
    if author is Author.SL_TRACKER:
        return Kind.CONSTANT
    for bases, kind in _BY_BASE:
        if issubclass(cls, bases):
            return kind
    if author is Author.USER:
        return _kind_of_users(cls, own_packages)
    if is_machinery(cls.__module__):
        return Kind.MACHINERY
    if _is_trainer(cls):
        return Kind.BY_NAME
    if issubclass(cls, Iterator):
        return Kind.ITERATOR
    # A class that is written in Python has room for its slots, its dict and its weak references only.
    slots = sum(len(vars(base).get("__slots__", ())) for base in cls.__mro__)
    has_c_fields = cls.__basicsize__ > object.__basicsize__ + (slots + 2) * struct.calcsize("P")
    return Kind.WHOLE if (cls.__dictoffset__ or slots) and not has_c_fields else Kind.OPAQUE


def is_machinery(module: str | None) -> bool:
    dotted = f"{module}."
    return dotted.startswith(_MACHINERY) and not dotted.startswith(_NOT_MACHINERY)


def is_service(value: Any) -> bool:
    """Whether a library's object works through a thread, a connection or a file, as loggers do."""
    return not isinstance(value, nn.Module | Optimizer) and any(
        isinstance(each, _WORKERS) or (isinstance(each, io.IOBase) and is_output(each))
        for each in getattr(value, "__dict__", {}).values()
    )


def is_output(file: io.IOBase) -> bool:
    try:
        return file.writable()
    except ValueError:  # it is closed
        return False


def slots_of(value: object) -> tuple[str, ...]:
    cls: type = type(value)
    return _declared_slots(cls)


@cache
def _declared_slots(cls: type) -> tuple[str, ...]:
    declared = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return tuple(name for each in declared for name in each if type(each[name]) is MemberDescriptorType)


def _kind_of_users(cls: type, own_packages: frozenset[str]) -> Kind:
    """A class of the user's that extends a library's class is changed by the library's code too."""
    bases = [
        base
        for base in cls.__mro__
        if author_of(base.__module__, own_packages) is not Author.USER and base.__module__ not in _PLAIN_BASES
    ]
    inherited = _kind_of_class(bases[0], own_packages) if bases else Kind.BY_NAME
    return Kind.WHOLE if inherited in (Kind.WHOLE, Kind.OPAQUE) else Kind.BY_NAME


def _is_trainer(cls: type) -> bool:
    """A framework's trainer holds the whole job, and the front ends set aside what is the framework's own."""
    return any(base.__name__ == "Trainer" for base in cls.__mro__)
