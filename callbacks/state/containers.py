"""Places that hold Python values. Each can be read, and later be given the same contents again in place."""

import contextvars
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, MethodType, MethodWrapperType
from typing import IO, Any, ClassVar

import torch

from sl_tracker.callbacks.torch_internals import determinism_flags

ABSENT: Any = object()
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_LONGEST_SEARCHED = 20_000  # a longer container is a data set or a history
BOUND_METHODS = (MethodType, BuiltinMethodType, MethodWrapperType)


class Entries:
    """A dict. With `names`, only those keys are read and written, and the others are left alone."""

    def __init__(self, owner: dict[Any, Any], names: set[str] | None = None) -> None:
        self.owner = owner
        self.names = names
        # A subclass may compute its values or forbid changes, so its own methods are bypassed.
        self._base: Any = OrderedDict if isinstance(owner, OrderedDict) else dict

    def read(self) -> dict[Any, Any]:
        if not self.owner:  # as most of a module's are
            return {}
        if self.names is not None:
            return {name: self.owner[name] for name in sorted(self.names.intersection(self.owner))}
        return self.owner.copy() if type(self.owner) is dict else dict(self._base.items(self.owner))

    def write(self, contents: dict[Any, Any]) -> None:
        now = self.read()
        if not now and not contents:
            return
        if self.names is None and not same_items(now, contents):
            # The order of the keys matters, for example to the order in which hooks run.
            self._base.clear(self.owner)
            now = {}
        for key in now.keys() - contents.keys():
            self.set(key, ABSENT)
        for key, value in contents.items():
            if now.get(key, ABSENT) is not value:
                self.set(key, value)

    def set(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            self._base.pop(self.owner, key, None)
        else:
            self._base.__setitem__(self.owner, key, value)


class Attributes:
    """Attributes with no dict behind them: a closure's cell, `__slots__`, or those of a class."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self.owner = owner
        self.names = list(names)

    def read(self) -> dict[str, Any]:
        return {name: value for name in self.names if (value := self._get(name)) is not ABSENT}

    def write(self, contents: dict[str, Any]) -> None:
        for name in self.names:
            self.set(name, contents.get(name, ABSENT))

    def set(self, name: str, value: Any) -> None:
        if same(self._get(name), value):
            return
        if value is ABSENT:
            delattr(self.owner, name)
        elif isinstance(self.owner, type):
            setattr(self.owner, name, value)
        else:
            object.__setattr__(self.owner, name, value)  # a frozen dataclass refuses the ordinary way

    def _get(self, name: str) -> Any:
        try:
            return getattr(self.owner, name)
        except (AttributeError, ValueError, LookupError, OSError):  # an empty cell raises ValueError
            return ABSENT


class Items:
    """A list, a deque or a set."""

    def __init__(self, owner: list[Any] | deque[Any] | set[Any]) -> None:
        self.owner = owner

    def read(self) -> list[Any]:
        return list(self.owner)

    def write(self, contents: list[Any]) -> None:
        if not same_items(self.owner, contents):
            self.owner.clear()
            self.extend(contents)

    def extend(self, items: list[Any]) -> None:
        (self.owner.update if isinstance(self.owner, set) else self.owner.extend)(items)


Container = Entries | Attributes | Items


def same(left: Any, right: Any) -> bool:
    """Whether these are one object, or equal plain values."""
    return left is right or (type(left) is type(right) and type(left) in SCALARS and left == right)


def same_items(left: Collection[Any], right: Collection[Any]) -> bool:
    return len(left) == len(right) and all(map(operator.is_, left, right))


def replace_everywhere(containers: Iterable[Container], replacements: Mapping[int, Any]) -> None:
    """Put other objects in the place of those with the given ids."""
    for container in containers if replacements else ():
        if not isinstance(container, Attributes) and not 0 < len(container.owner) <= _LONGEST_SEARCHED:
            continue
        contents = container.read()
        values = list(contents.values()) if isinstance(contents, dict) else contents
        if SCALARS.issuperset(map(type, values)):
            continue
        changed = [replaced(value, replacements) for value in values]
        if not same_items(values, changed):
            container.write(dict(zip(contents, changed, strict=True)) if values is not contents else changed)  # type: ignore[arg-type]


def replaced(value: Any, replacements: Mapping[int, Any]) -> Any:
    """Tuples and bound methods cannot be changed, so those that hold a replaced object are built anew."""
    if id(value) in replacements:
        return replacements[id(value)]
    kind = type(value)  # `isinstance` would ask a proxy, which raises if its object is gone
    if issubclass(kind, tuple):
        items = [replaced(item, replacements) for item in value]
        return value if same_items(value, items) else getattr(kind, "_make", kind)(items)
    if issubclass(kind, BOUND_METHODS) and id(value.__self__) in replacements:
        owner, name = replacements[id(value.__self__)], value.__name__
        return lambda *args, **kwargs: getattr(owner, name)(*args, **kwargs)
    return value


# The classes below show state that is reached through calls as attributes, so that `Attributes` can hold it.


class FilePosition:
    def __init__(self, file: IO[Any]) -> None:
        self._file = file

    @property
    def position(self) -> int:
        return self._file.tell()

    @position.setter
    def position(self, position: int) -> None:
        with suppress(ValueError):  # the file has been closed since
            self._file.seek(position)


class PartialArguments:
    def __init__(self, function: partial[Any]) -> None:
        self._function: Any = function

    @property
    def args(self) -> tuple[Any, ...]:
        return self._function.args  # type: ignore[no-any-return]

    @args.setter
    def args(self, args: tuple[Any, ...]) -> None:
        function = self._function
        function.__setstate__((function.func, args, function.keywords, vars(function)))


class ContextValue:
    def __init__(self, variable: contextvars.ContextVar[Any]) -> None:
        self._variable = variable

    @property
    def value(self) -> Any:
        return self._variable.get(None)

    @value.setter
    def value(self, value: Any) -> None:
        self._variable.set(value)


class TorchSwitches:
    """PyTorch's settings for the whole process or thread that change what a step computes."""

    _known: ClassVar[dict[tuple[Any, ...], tuple[Any, ...]]] = {}

    @property
    def settings(self) -> tuple[Any, ...]:
        """Plain values. The same ones give the very same tuple, which is how a change is noticed."""
        try:
            precision = torch.get_float32_matmul_precision()
        except RuntimeError:  # the program sets it for each back end, which PyTorch cannot sum up in one word
            precision = ""
        now = (
            torch.get_default_dtype(),
            torch.get_num_threads(),
            *determinism_flags(),
            precision,
            torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        )
        if now not in self._known:
            self._known[now] = tuple(str(each) if isinstance(each, torch.dtype) else each for each in now)
        return self._known[now]

    @settings.setter
    def settings(self, settings: tuple[Any, ...]) -> None:
        cudnn = torch.backends.cudnn
        setters: list[Callable[[Any], Any]] = [
            lambda name: torch.set_default_dtype(_dtype(name)),
            torch.set_num_threads,
            lambda wanted: torch.use_deterministic_algorithms(wanted, warn_only=settings[3]),
            lambda wanted: torch.use_deterministic_algorithms(settings[2], warn_only=wanted),
            partial(setattr, cudnn, "benchmark"),
            partial(setattr, cudnn, "deterministic"),
            lambda precision: precision and torch.set_float32_matmul_precision(precision),  # type: ignore[func-returns-value]
            *(partial(_set_autocast, device) for device in ("cpu", "cuda")),
        ]
        for set_to, wanted, now in zip(setters, settings, self.settings, strict=True):
            if wanted != now:
                set_to(wanted)


def _dtype(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))  # type: ignore[no-any-return]


def _set_autocast(device: str, dtype: str) -> None:
    torch.set_autocast_enabled(device, bool(dtype))
    if dtype:
        torch.set_autocast_dtype(device, _dtype(dtype))
