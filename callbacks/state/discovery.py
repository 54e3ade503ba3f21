"""Find everything that a training step can change, by following the names that its code uses.

The walk covers the model, the optimizers, registered state, and the closures, globals and attributes that
the user's own functions mention. It stays out of libraries' loggers, loaders and clients, which other
threads may be using.
"""

import io
import random
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, partial
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from sl_tracker.callbacks.state.batches import SCALARS
from sl_tracker.callbacks.state.containers import Attributes, Entries, Holder, Items, Variables
from sl_tracker.callbacks.state.randomness import GENERATORS, global_generators
from sl_tracker.callbacks.state.user_code import is_ours, is_users, names_in, package_of

# A longer container is a data set or a history: it is put back, but its items are not looked into.
LONGEST_WALKED = 20_000
_TRAINING = (Tensor, nn.Module, Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
IMPLICIT = frozenset({"forward", "__call__", "__next__", "__iter__", "__getitem__", "__enter__", "__exit__"})
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}


@dataclass
class Found:
    """Each thing under a path, such as "model._parameters.weight", that is the same after a restart."""

    holders: dict[str, Holder] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    generators: dict[str, Any] = field(default_factory=global_generators)
    modules: list[nn.Module] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    loaders: dict[str, DataLoader[Any]] = field(default_factory=dict)
    paths: dict[int, str] = field(default_factory=dict)  # by id

    def label(self, key: Any) -> Any:
        """A dict's key as a checkpoint can hold it; an optimizer's keys are parameters."""
        return key if type(key) in SCALARS else self.paths.get(id(key)) or repr(key)


def readable(path: str) -> str:
    return path.replace(".cell_contents", "")


def discover(state: Mapping[str, Any], functions: Mapping[str, Any], avoid: Iterable[Any] = ()) -> Found:
    """All that `state` holds and all that `functions` mention, without passing through `avoid`."""
    return Walk(state, functions, avoid).found


class Walk:
    _longest = LONGEST_WALKED

    def __init__(self, state: Mapping[str, Any], functions: Mapping[str, Any], avoid: Iterable[Any]) -> None:
        self.found = Found()
        self._registered = set(map(id, state.values()))
        self._packages = frozenset(map(package_of, functions.values()))
        self._seen = {id(each): each for each in (*avoid, *self.found.generators.values())}
        self._names = set(IMPLICIT)
        self._used: set[str] = set()  # those of the names that are more than text
        self._queue: deque[tuple[str, Any]] = deque()
        self._by_name: list[tuple[str, Any, set[str]]] = []
        self._iterators: list[str] = []
        for path, root in (*state.items(), *functions.items()):
            self._add(path, root)
            self._drain()
        # Each method found mentions more names, which may open more of an object seen earlier.
        while pending := [entry for entry in self._by_name if len(entry[2]) < len(self._names)]:
            for path, owner, tried in pending:
                names = self._names - tried
                tried |= names
                self._open(path, owner, names)
            self._drain()

    def _enters(self, name: str, value: Any) -> bool:
        """Whether to follow this attribute of a library's object."""
        return isinstance(value, _TRAINING)

    def _may_run(self, name: str, method: Any) -> bool:
        """Whether to follow this member of one of the user's classes, whose name the code has used."""
        return name != "__init__"

    def _add(self, path: str, value: Any) -> None:
        if type(value) not in SCALARS and id(value) not in self._seen:
            self._seen[id(value)] = value
            self.found.paths[id(value)] = path
            self._queue.append((path, value))

    def _add_all(self, path: str, entries: Iterable[tuple[Any, Any]]) -> None:
        for key, value in entries:
            if type(value) not in SCALARS:
                self._add(f"{path}.{self.found.label(key)}", value)

    def _hold(self, path: str, holder: Variables) -> None:
        self.found.holders[path] = holder
        self._add_all(path, holder.read().items())

    def _drain(self) -> None:
        while self._queue:
            path, value = self._queue.popleft()
            if isinstance(value, Tensor):
                self.found.tensors[path] = value
                if isinstance(value, nn.Parameter):
                    self._hold(path, Variables(Attributes(value), ["requires_grad"]))
            elif isinstance(value, dict | list | tuple | deque | set):
                self._container(path, value)
            elif isinstance(value, np.ndarray):
                self._array(path, value)
            elif isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
                self.found.generators[path] = value
            elif isinstance(value, FunctionType):
                self._function(path, value)
            elif isinstance(value, MethodType | BuiltinMethodType | MethodWrapperType | partial):
                parts = ("__self__", "__func__", "func", "args", "keywords")
                self._add_all(path, ((part, getattr(value, part, None)) for part in parts))
            else:
                self._object(path, value)

    def _container(self, path: str, value: Any) -> None:
        if not isinstance(value, tuple):
            self.found.holders[path] = Entries(value) if isinstance(value, dict) else Items(value)
        if len(value) <= self._longest and not isinstance(value, set):
            self._add_all(path, list(value.items() if isinstance(value, dict) else enumerate(value)))

    def _array(self, path: str, array: np.ndarray[Any, Any]) -> None:
        plain = type(array) is np.ndarray and array.dtype.kind in "biuf" and array.dtype.isnative
        if plain and array.flags.writeable and array.flags.forc and array.itemsize <= 8:
            self.found.tensors[path] = torch.from_numpy(array)

    def _function(self, path: str, function: FunctionType) -> None:
        self._add(f"{path}.__wrapped__", getattr(function, "__wrapped__", None))
        if not is_users(function.__globals__.get("__name__"), self._packages):
            return
        names = names_in(function.__code__)
        self._used |= names.used
        self._names |= names.used | names.texts
        self._hold(path, Variables(function.__globals__, names.variables))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._hold(f"{path}.{name}", Variables(Attributes(cell), ["cell_contents"]))
        extras = ("__defaults__", "__kwdefaults__", "__dict__")
        self._add_all(path, ((extra, getattr(function, extra) or None) for extra in extras))

    def _object(self, path: str, value: Any) -> None:
        kind: Any = type(value)
        if isinstance(value, type | ModuleType):
            if is_users(value.__module__ if isinstance(value, type) else value.__name__, self._packages):
                self._by_name.append((path, value, set()))
            return
        if isinstance(value, Enum | io.IOBase) or is_ours(kind.__module__):
            return
        users = is_users(kind.__module__, self._packages) or isinstance(value, SimpleNamespace | Namespace)
        if users:
            self._add_all("class", ((base.__qualname__, base) for base in kind.__mro__))
        if isinstance(value, DataLoader):
            self.found.loaders[path] = value
        if isinstance(value, Iterator) and not users:
            self._iterators.append(path)
        elif _is_stateful(kind, self._packages) or (id(value) in self._registered and users):
            self._whole(path, value)
        elif users:
            self._by_name.append((path, value, set()))
        else:
            inside = list(getattr(value, "__dict__", {}).items())
            self._add_all(path, (entry for entry in inside if self._enters(*entry)))

    def _whole(self, path: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self.found.modules.append(value)
        elif isinstance(value, Optimizer):
            self.found.optimizers.append(value)
            # Its state is keyed by them, so those that are not the model's need their paths first.
            owned = (param for group in value.param_groups for param in group["params"])
            self._add_all(f"{path}.params", enumerate(owned))
        if not hasattr(value, "__dict__"):
            self._by_name.append((path, value, set()))
            return
        self.found.holders[path] = Entries(vars(value), of_attributes=True)
        for name, item in list(vars(value).items()):
            if name in _BOOKKEEPING or name.endswith("_hooks"):
                # The tables of hooks are not state, but the user's hooks in them may have some.
                if item and isinstance(item, dict):
                    self._add_all(f"{path}.{name}", enumerate(item.values()))
            elif type(item) not in SCALARS:
                self._add(f"{path}.{name}", item)

    def _open(self, path: str, owner: Any, names: set[str]) -> None:
        """Follow the attributes of one of the user's objects, classes or modules that have these names."""
        if isinstance(owner, type):
            self._open_class(path, owner, names)
        elif hasattr(owner, "__dict__"):
            self._hold(path, Variables(vars(owner), self._names.intersection(vars(owner))))
        else:
            slots = [
                name for name in self._names if type(getattr(type(owner), name, 0)) is MemberDescriptorType
            ]
            self._hold(path, Variables(Attributes(owner), slots))

    def _open_class(self, path: str, kind: type, names: set[str]) -> None:
        members = vars(kind)
        for name in sorted(names.intersection(members)):
            member = getattr(members[name], "fget", getattr(members[name], "__func__", members[name]))
            if self._may_run(name, member):
                self._add(f"{path}.{name}", member)
        counters = [name for name in self._names.intersection(members) if type(members[name]) in (int, float)]
        if counters:
            self._hold(path, Variables(Attributes(kind), counters))


@cache
def _is_stateful(kind: type, packages: frozenset[str]) -> bool:
    """A library says so by giving the class a `state_dict`; loaders have one, but no step changes them."""
    if issubclass(kind, DataLoader | Dataset):
        return False
    return any(
        "state_dict" in vars(base) and not is_users(base.__module__, packages) for base in kind.__mro__
    )
