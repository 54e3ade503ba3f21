"""Places that hold Python values, each of which can be read and later put back in place."""

import operator
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

ABSENT = object()


class Attributes:
    """Attributes with no dict behind them, seen as one: a closure's cell, a class, `__slots__`."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return getattr(self._owner, name)
        except (AttributeError, ValueError):  # an empty cell raises ValueError
            return default

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        with suppress(AttributeError):
            delattr(self._owner, name)


class Variables:
    """Some names in a namespace; the others belong to someone else and are left alone."""

    def __init__(self, target: dict[str, Any] | Attributes, names: Collection[str]) -> None:
        self.target = target
        self.names = set(names)

    def read(self) -> dict[Any, Any]:
        values = ((name, self.target.get(name, ABSENT)) for name in sorted(self.names))
        return {name: value for name, value in values if value is not ABSENT}

    def write(self, contents: dict[Any, Any]) -> None:
        for name in self.names:
            wanted = contents.get(name, ABSENT)
            if self.target.get(name, ABSENT) is wanted:
                continue
            if wanted is ABSENT:
                del self.target[name]
            else:
                self.target[name] = wanted


class Entries:
    """A whole dict. `of_attributes` marks an object's `__dict__`."""

    def __init__(self, target: dict[Any, Any], of_attributes: bool = False) -> None:
        self.target = target
        self.of_attributes = of_attributes

    def read(self) -> dict[Any, Any]:
        return dict(self.target)

    def write(self, contents: dict[Any, Any]) -> None:
        if not (_same(self.target, contents) and _same(self.target.values(), contents.values())):
            self.target.clear()
            for key, value in contents.items():
                self.target[key] = value


class Items:
    """A list, deque or set."""

    def __init__(self, target: list[Any] | deque[Any] | set[Any]) -> None:
        self.target = target

    def read(self) -> list[Any]:
        return list(self.target)

    def write(self, contents: Collection[Any]) -> None:
        if not _same(self.target, contents):
            self.target.clear()
            _fill(self.target, contents)


Holder = Variables | Entries | Items


def _fill(target: Any, items: Iterable[Any]) -> None:
    (target.update if isinstance(target, set) else target.extend)(items)


def _same(left: Collection[Any], right: Collection[Any]) -> bool:
    return len(left) == len(right) and all(map(operator.is_, left, right))
