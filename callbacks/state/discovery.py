"""Find everything that a training step or an evaluation can change.

The walk starts at the model, the optimizers and the user's functions. In the user's code it follows the
closures, globals and attributes that are named there, so that the rest of the program is left alone. A
library's objects are taken whole.
"""

import contextvars
import ctypes
import gc
import sys
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.util import resolve_name
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from sl_tracker.callbacks.state.checksums import has_values
from sl_tracker.callbacks.state.containers import (
    SCALARS,
    Attributes,
    Container,
    ContextValue,
    Entries,
    FilePosition,
    Items,
    PartialArguments,
    TorchSwitches,
)
from sl_tracker.callbacks.state.found import Found, Scope, label_of
from sl_tracker.callbacks.state.object_kinds import (
    Kind,
    is_machinery,
    is_output,
    is_service,
    kind_of,
    slots_of,
)
from sl_tracker.callbacks.state.user_code import Author, author_of, names_in, package_of
from sl_tracker.callbacks.torch_internals import (
    LOADER_ITERATOR,
    STEP_HOOKS,
    inner_tensor_names,
    is_wrapper,
    local,
)

# Containers of up to this many objects are structure, such as a model's layers. Longer ones are rows of data.
_SHORT = 128
# The items of a longer one are not looked into, until one of them has been seen to change.
_LONGEST_WALKED = 1000
# Libraries call these methods of the user's classes, so no code of the user's needs to name them.
_CALLED_BY_LIBRARIES = frozenset({"forward", "backward"})
_NEVER_IN_A_STEP = frozenset({"__init__", "__post_init__", "__repr__", "__str__", "__eq__", "__hash__"})
_LOADER_PARTS = ("dataset", "sampler", "batch_sampler", "collate_fn", "base_dataloader")
_EVERY_NAME = "any attribute"
_SWITCHES = TorchSwitches()


def discover(
    state: Mapping[str, Any],
    step: Mapping[str, Any],
    evaluation: Mapping[str, Any],
    avoid: Iterable[Any] = (),
    loop: Collection[CodeType] = (),
    written: Collection[str] = (),
) -> Found:
    """All that `state` holds and the functions reach, without passing through `avoid`.

    `loop` is the code around the step, which a step does not call even if it uses the same name. `written`
    are the paths of long containers whose items have been seen to change.
    """
    packages = frozenset(map(package_of, [*step.values(), *evaluation.values()]))
    walk = _Walk(packages, state.values(), avoid, loop, written)
    walk.follow(state, step, Scope())
    walk.follow_evaluation(evaluation)
    return walk.found


@dataclass
class _NamedOwner:
    """An object, class or module that is opened only as far as the code names its attributes."""

    path: str
    owner: Any
    scope: Scope
    opened: set[str] = field(default_factory=set)


class _Walk:
    def __init__(
        self,
        packages: frozenset[str],
        state: Iterable[Any],
        avoid: Iterable[Any],
        loop: Collection[CodeType],
        written: Collection[str],
    ) -> None:
        self.found = Found(packages=packages)
        self._written = written
        self._packages = packages
        self._registered = set(map(id, state))
        self._loop = loop
        self._skipped = {id(each) for each in (*avoid, *self.found.generators.values())}
        self._names = set(_CALLED_BY_LIBRARIES)
        self._every_name = False
        self._in_step = True
        self._queue: deque[tuple[str, Any, Scope]] = deque()
        self._named_owners: list[_NamedOwner] = []
        self._namespaces: dict[int, tuple[str, set[str]]] = {}  # by the id of their dict
        self._loader_parts: dict[str, Any] = {}
        self._visit = {kind: getattr(self, f"_visit_{kind.name.lower()}") for kind in Kind}
        self._hold("torch", Attributes(_SWITCHES, ["settings"]), Scope())

    def follow(self, state: Mapping[str, Any], functions: Mapping[str, Any], scope: Scope) -> None:
        for path, root in (*state.items(), *functions.items()):
            self._add(path, root, scope._replace(users_own=path in functions))
            self._drain()
        # Each method that is found mentions more names, which may open more of an object seen earlier.
        while any([self._open(each) for each in self._named_owners]):  # noqa: C419
            self._drain()

    def follow_evaluation(self, functions: Mapping[str, Any]) -> None:
        self._in_step, self._namespaces = False, {}
        self.follow({}, functions, Scope(in_step=False))
        while parts := self._loader_parts:
            self._loader_parts = {}
            self.follow(parts, {}, Scope(in_step=False))

    def _add(self, path: str, value: Any, scope: Scope) -> None:
        found = self.found
        if type(value) not in SCALARS and id(value) not in found.paths and id(value) not in self._skipped:
            found.paths[id(value)], found.objects[path], found.scopes[path] = path, value, scope
            self._queue.append((path, value, scope))

    def _add_all(self, path: str, entries: Iterable[tuple[Any, Any]], scope: Scope) -> None:
        for key, value in entries:
            if type(value) not in SCALARS:
                self._add(f"{path}.{label_of(key, self.found)}", value, scope)

    def _hold(self, path: str, container: Container, scope: Scope) -> None:
        self.found.containers[path], self.found.scopes[path] = container, scope

    def _hold_attributes(self, path: str, owner: Any, names: Iterable[str], scope: Scope) -> None:
        if names := list(names):
            self._hold(path, container := Attributes(owner, names), scope)
            self._add_all(path, container.read().items(), scope)

    def _hold_names(self, path: str, namespace: dict[str, Any], names: Collection[str], scope: Scope) -> None:
        if id(namespace) not in self._namespaces:
            own_path = self._unused(path)
            self._namespaces[id(namespace)] = own_path, set()
            self._hold(own_path, Entries(namespace, self._namespaces[id(namespace)][1]), scope)
        self.found.shared_globals[path], held = self._namespaces[id(namespace)]
        held.update(names)
        self._add_all(path, ((name, namespace[name]) for name in sorted(namespace.keys() & names)), scope)

    def _unused(self, path: str) -> str:
        while path in self.found.containers:
            path += "'"
        return path

    def _drain(self) -> None:
        while self._queue:
            path, value, scope = self._queue.popleft()
            # An object that cannot be looked into must not stop the training. If a step depends on what is
            # in it, the check on the gradients shows that.
            try:
                self._visit[kind_of(value, self._packages)](path, value, scope)
            except Exception:
                continue

    def _author(self, module: str | None) -> Author:
        author = author_of(module, self._packages)
        return Author.FRAMEWORK if author is Author.LIBRARY and is_machinery(module) else author

    def _visit_constant(self, path: str, value: Any, scope: Scope) -> None:
        pass

    def _visit_machinery(self, path: str, value: Any, scope: Scope) -> None:
        inside = list(getattr(value, "__dict__", {}).items())
        self._add_all(path, (each for each in inside if isinstance(each[1], nn.Module | Optimizer)), scope)

    def _visit_tensor(self, path: str, tensor: Tensor, scope: Scope) -> None:
        if isinstance(tensor, nn.Parameter) or has_values(own := local(tensor)) or is_wrapper(own):
            self.found.tensors[path] = tensor
        if isinstance(tensor, nn.Parameter):
            self._hold(path, Attributes(tensor, ["requires_grad"]), scope)
        # A quantized tensor keeps its numbers in other tensors, and some optimizers keep notes on a weight.
        if attributes := inner_tensor_names(tensor):
            self._hold_attributes(f"{path}.parts", tensor, attributes, scope)

    def _visit_array(self, path: str, array: np.ndarray[Any, Any], scope: Scope) -> None:
        if not array.flags.writeable or not array.size:
            return
        try:
            plain = np.asarray(array)
            self.found.tensors[path] = torch.from_numpy(
                plain if plain.dtype.kind in "bif" else plain.view("u1")
            )
        except (TypeError, ValueError):  # it holds objects, or runs backwards
            self.found.opaque[path] = array

    def _visit_dict(self, path: str, value: dict[Any, Any], scope: Scope) -> None:
        self._hold(path, Entries(value), scope)
        if value:
            self._add_items(path, value, dict.items(value), scope)
        self._visit_subclass(path, value, scope)

    def _visit_items(self, path: str, value: Any, scope: Scope) -> None:
        self._hold(path, Items(value), scope)
        if not isinstance(value, set):
            self._visit_tuple(path, value, scope)
        self._visit_subclass(path, value, scope)

    def _visit_tuple(self, path: str, value: Any, scope: Scope) -> None:
        self._add_items(path, value, enumerate(value), scope)

    def _add_items(self, path: str, owner: Any, entries: Iterable[tuple[Any, Any]], scope: Scope) -> None:
        # A copy of the weights may be long too, but no longer than the list of tensors that came before it.
        short = len(owner) if path.endswith(("_modules", ".state")) else max(_SHORT, len(self.found.tensors))
        longest = len(owner) if path in self._written else max(short, _LONGEST_WALKED)
        # Only objects count: a registry that is long with the None of ended entries is still structure.
        objects = list(islice((each for each in entries if type(each[1]) not in SCALARS), longest + 1))
        if len(objects) <= short:
            self._add_all(path, objects, scope)
        elif scope.in_step and len(objects) <= longest:
            self._add_all(path, objects, scope._replace(in_bulk=True))
        elif scope.in_step:
            self.found.rows[path] = owner

    def _visit_subclass(self, path: str, container: Any, scope: Scope) -> None:
        cls: type = type(container)
        if _readable_bases(cls, self._packages):
            self._add_classes(cls, scope)
            self._add(f"{path}.__dict__", getattr(container, "__dict__", None), scope)

    def _visit_generator(self, path: str, value: Any, scope: Scope) -> None:
        self.found.generators[path] = value

    def _visit_function(self, path: str, function: FunctionType, scope: Scope) -> None:
        self._add(f"{path}.__wrapped__", getattr(function, "__wrapped__", None), scope)
        author = self._author(function.__globals__.get("__name__"))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if author is Author.FRAMEWORK:
            # It may be a decorator around the user's function.
            held = ((name, Attributes(cell, ["cell_contents"]).read()) for name, cell in cells.items())
            inner = ((name, value) for name, contents in held for value in contents.values())
            self._add_all(path, (each for each in inner if isinstance(each[1], FunctionType)), scope)
        if author not in (Author.USER, Author.LIBRARY):
            return
        names, namespace = names_in(function.__code__), function.__globals__
        if author is Author.USER:
            self._names |= names.mentioned
            self._every_name |= names.computes_names
            for name in sorted(names.imports):
                name = resolve_name(name, namespace.get("__package__"))
                for module in (name, name.partition(".")[0]):
                    self._add(f"import {module}", sys.modules.get(module), scope)
            variables = namespace.keys() if "globals" in names.variables else names.variables
        else:
            scope = scope._replace(users_own=False)
            variables = frozenset(name for name in names.variables if _is_own_variable(namespace, name))
        self._hold_names(path, namespace, {name for name in variables if not name.startswith("__")}, scope)
        for name, cell in cells.items():
            self._hold_attributes(f"{path}.{name}", cell, ["cell_contents"], scope)
        defaults = [name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)]
        self._hold_attributes(f"{path}.defaults", function, defaults, scope)
        self._add(f"{path}.__dict__", vars(function), scope)

    def _visit_wrapper(self, path: str, value: Any, scope: Scope) -> None:
        if type(value) in weakref.ProxyTypes:
            self._add(f"{path}()", value.__repr__.__self__, scope)
        elif isinstance(value, partial):
            self._add_all(path, [("func", value.func), ("keywords", value.keywords)], scope)
            self._hold_attributes(path, PartialArguments(value), ["args"], scope)
        elif isinstance(value, contextvars.ContextVar):
            self._hold_attributes(path, ContextValue(value), ["value"], scope)
        elif isinstance(value, weakref.ref):
            # What is weakly held belongs to someone else, so it is not a row of the list that refers to it.
            self._add(f"{path}()", value(), scope._replace(in_bulk=False))
        elif hasattr(value, "cache_info"):
            # A cached function may hand out the same object, with its state, on every call.
            results = [each for each in gc.get_referents(value) if each is not type(value)]
            self._add(f"{path}.__wrapped__", value.__wrapped__, scope)
            for index, result in enumerate(results if len(results) <= _SHORT else ()):
                for each in result.values() if type(result) is dict else [result]:
                    self._add(f"{path}.cache.{index}", each, scope)
        else:
            parts = ("__self__", "__func__")
            self._add_all(path, ((part, getattr(value, part, None)) for part in parts), scope)

    def _visit_namespace(self, path: str, value: Any, scope: Scope) -> None:
        author = self._author(value.__module__ if isinstance(value, type) else value.__name__)
        if author in (Author.USER, Author.LIBRARY):
            own = scope._replace(users_own=scope.users_own and author is Author.USER, in_bulk=False)
            self._named_owners.append(_NamedOwner(path, value, own))

    def _visit_iterator(self, path: str, value: Any, scope: Scope) -> None:
        self.found.iterators[path] = value

    def _visit_file(self, path: str, file: Any, scope: Scope) -> None:
        if is_output(file):
            self.found.outputs.append(file)
        elif not file.closed:
            position = Attributes(FilePosition(file), ["position"])
            if file.seekable() and position.read():
                self._hold(path, position, scope)
            else:
                self.found.iterators[path] = file

    def _visit_loader(self, path: str, loader: DataLoader[Any], scope: Scope) -> None:
        # The loop's reading changes what is inside a loader, but a branch does not read from it.
        self.found.loaders.append(loader)
        scope = scope._replace(in_bulk=False)
        self._hold(path, Entries(vars(loader)), scope)
        inside = {name: each for name, each in vars(loader).items() if name != LOADER_ITERATOR}
        self._add_all(
            path, ((name, each) for name, each in inside.items() if name not in _LOADER_PARTS), scope
        )
        self._loader_parts |= {f"{path}.{name}": inside[name] for name in _LOADER_PARTS if name in inside}

    def _visit_by_name(self, path: str, value: Any, scope: Scope) -> None:
        if id(value) in self._registered:
            self._visit_whole(path, value, scope)
        else:
            self._add_classes(type(value), scope)
            self._named_owners.append(_NamedOwner(path, value, scope))

    def _visit_whole(self, path: str, value: Any, scope: Scope) -> None:
        if id(value) not in self._registered and is_service(value):
            self._visit_machinery(path, value, scope)
            return
        scope = scope._replace(users_own=False)
        attributes = getattr(value, "__dict__", {})
        if isinstance(value, nn.Module):
            self.found.modules.append(value)
        elif isinstance(value, Optimizer):
            self.found.optimizers.append(value)
            # Its state is keyed by parameters, so those that are not the model's need their paths first.
            groups = attributes.get("param_groups", ())
            self._add_all(f"{path}.params", enumerate(p for each in groups for p in each["params"]), scope)
            # The run's own hooks are among these, and a rewind must not remove them.
            hooks = [hook for name in STEP_HOOKS for hook in attributes.get(name, {}).values()]
            self._add_all(f"{path}.hooks", enumerate(hooks), scope)
        self._add_classes(type(value), scope)
        self._hold_every_attribute(path, value, scope, hidden=STEP_HOOKS)

    def _visit_opaque(self, path: str, value: Any, scope: Scope) -> None:
        if hasattr(type(value), "from_buffer") and ctypes.sizeof(value):  # a value of ctypes, perhaps shared
            self.found.tensors[path] = torch.frombuffer(value, dtype=torch.uint8)
        elif not callable(value) and type(value) is not object:
            self.found.opaque[path] = value

    def _add_classes(self, cls: type, scope: Scope) -> None:
        for base in _readable_bases(cls, self._packages):
            if id(base) not in self.found.paths:
                self._add(f"class.{base.__qualname__}", base, scope._replace(users_own=True))

    def _open(self, named: _NamedOwner) -> bool:
        """Follow the attributes whose names have been mentioned since the last time, if there are any."""
        path, owner = named.path, named.owner
        scope = named.scope._replace(in_step=self._in_step)
        if isinstance(owner, type):
            wanted = {name for name in vars(owner) if name in self._names or _is_special_method(name)}
        elif self._every_name and not isinstance(owner, ModuleType):
            wanted = {_EVERY_NAME}
        else:
            wanted = self._names
        names = set() if _EVERY_NAME in named.opened else wanted - named.opened
        named.opened |= names
        if _EVERY_NAME in names:
            self._hold_every_attribute(self._unused(path), owner, scope)
        elif names and isinstance(owner, type):
            self._open_class(path, owner, names, scope)
        elif names:
            if hasattr(owner, "__dict__"):
                self._hold_names(path, vars(owner), names, scope)
            self._hold_attributes(
                self._unused(path), owner, sorted(names.intersection(slots_of(owner))), scope
            )
        return bool(names)

    def _hold_every_attribute(
        self, path: str, owner: Any, scope: Scope, hidden: Collection[str] = ()
    ) -> None:
        if hasattr(owner, "__dict__"):
            self._hold(path, Entries(vars(owner)), scope)
            self._add_all(path, [each for each in vars(owner).items() if each[0] not in hidden], scope)
        self._hold_attributes(f"{path}.__slots__", owner, slots_of(owner), scope)

    def _open_class(self, path: str, cls: type, names: set[str], scope: Scope) -> None:
        variables = []
        for name in sorted(names):
            member = vars(cls)[name]
            if not hasattr(type(member), "__get__"):
                variables += [name] * (not name.startswith("__"))
                continue
            for part in ("fget", "fset", "func", "__func__"):
                self._add(f"{path}.{name}.{part}", getattr(member, part, None), scope)
            if isinstance(member, FunctionType) and member.__code__ not in self._loop:
                self._add(f"{path}.{name}", member, scope)
        self._hold_attributes(self._unused(path), cls, variables, scope)


def _is_own_variable(namespace: dict[str, Any], name: str) -> bool:
    """Whether a library's global is data or a function of the same module, rather than something imported."""
    value = namespace.get(name)
    if isinstance(value, FunctionType):
        return value.__globals__ is namespace
    return not callable(value) and not hasattr(value, "__spec__")


def _is_special_method(name: str) -> bool:
    return name.startswith("__") and name not in _NEVER_IN_A_STEP


@cache
def _readable_bases(cls: type, packages: frozenset[str]) -> tuple[type, ...]:
    authors = (Author.USER, Author.LIBRARY)
    return tuple(base for base in cls.__mro__ if author_of(base.__module__, packages) in authors)
