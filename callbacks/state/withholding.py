"""Stand-ins for what a branch must not use, which report it when they are used.

Some things cannot be given to a branch: an iterator, whose items would be lost to the trunk, or a tensor
that the loop computed from the trunk's own weights. Most steps never touch them. So they are replaced by
stand-ins, and the branch's result counts as long as no stand-in is used.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sl_tracker.callbacks.state.checksums import position_of
from sl_tracker.callbacks.state.containers import replace_everywhere, replaced
from sl_tracker.callbacks.state.found import Found, readable
from sl_tracker.callbacks.state.scratch_files import works_for_a_branch
from sl_tracker.errors import SlTrackerError

# Asking these of a tensor reveals none of its values.
_DESCRIPTIONS = {"size", "dim", "numel", "stride", "element_size", "is_floating_point", "requires_grad_"}
_DESCRIPTIONS |= {"shape", "ndim", "dtype", "device", "layout", "grad", "requires_grad", "is_leaf", "__len__"}
_DESCRIPTIONS |= {"is_cuda", "is_cpu", "is_meta", "is_sparse", "is_complex", "_version", "__hash__"}
_ALIASES = {"data", "detach"}
_OVERWRITES = {"copy_", "zero_", "fill_"}
# What a step puts on a queue is for another thread to log or to save, and only the trunk's should be.
_DROPPED = ("put", "put_nowait", "join")
_HARMLESS = ("state_dict", "qsize", "empty", "full", "maxsize")


class WithheldError(SlTrackerError):
    """A stand-in was used, and has nothing to give."""


class Withholding:
    """The stand-ins of one branch or evaluation. Restoring the trunk's snapshot takes them out again."""

    def __init__(self, found: Found) -> None:
        self.used = ""  # the reason that goes with the first stand-in that was used
        self._found = found
        self._stand_ins: dict[int, Any] = {}  # by the id of the real object
        self._lifted = False
        self._bystanders = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
        self.latest = ""  # the reason that goes with the last stand-in that is no tensor or iterator

    def is_bystander(self) -> bool:
        """Whether this thread was running before, and is not doing a task that the branch gave it."""
        return threading.get_ident() in self._bystanders and not works_for_a_branch()

    def withhold(self, reasons: Mapping[str, str], found: Found | None = None) -> None:
        """Replace the objects at these paths, wherever they are held. Each path comes with its reason.

        The paths are those of `found`, if that is not the trunk's own walk.
        """
        found = found or self._found
        objects = ((found.objects[path], reason) for path, reason in reasons.items())
        new = {id(each): self.stand_in(reason, each) for each, reason in objects if not self.holds(each)}
        self._stand_ins |= new
        replace_everywhere(found.containers.values(), new)
        if found is not self._found:
            replace_everywhere(self._found.containers.values(), new)

    def release(self, paths: list[str]) -> None:
        objects = [each for path in paths if self.holds(each := self._found.objects[path])]
        back = {id(self._stand_ins.pop(id(each))): each for each in objects}
        replace_everywhere(self._found.containers.values(), back)

    def forget(self) -> None:
        """A rewind has put the real objects back."""
        self._stand_ins = {}

    def holds(self, real: Any) -> bool:
        return id(real) in self._stand_ins

    def visible(self, real: Any) -> Any:
        """The object as a branch is allowed to see it."""
        return replaced(real, self._stand_ins)

    def stand_in(self, reason: str, real: Any = None) -> Any:
        if isinstance(real, Tensor):
            return WithheldTensor.around(real, self, reason)
        self.latest = self.latest if isinstance(real, Iterator) else reason
        return Withheld(self, reason, real)

    def note_use(self, reason: str) -> None:
        if not self._lifted:
            self.used = self.used or reason

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """For work that has no bearing on the result, such as saving the weights."""
        self._lifted = True
        try:
            yield
        finally:
            self._lifted = False


class IteratorUse:
    """Tells the iterators that only the run's own evaluations take from, which are free to go on doing so."""

    def __init__(self) -> None:
        self._left: dict[str, tuple[int, Any]] | None = None
        self._shared: set[str] = set()

    def is_shared(self, path: str) -> bool:
        return path in self._shared or path.startswith("earlier ")

    def reasons(self, found: Found) -> dict[str, str]:
        """The iterators to withhold from an evaluation, each with the reason."""
        return {
            path: f"evaluate takes from the iterator {readable(path)}, which the loop takes from too; "
            "give it one of its own, for example by starting one on each call"
            for path in filter(self.is_shared, found.iterators)
        }

    def look(self, found: Found) -> None:
        """Any that has moved since `leave` was moved by the user's program."""
        if self._left is not None:
            self._shared |= {path for path, now in self._places(found).items() if self._left.get(path) != now}

    def leave(self, found: Found) -> None:
        self._left = self._places(found)

    @staticmethod
    def _places(found: Found) -> dict[str, tuple[int, Any]]:
        return {path: (id(each), position_of(each)) for path, each in found.iterators.items()}


class Withheld:
    """Raises when the branch uses it. To the program's other threads it is the real object."""

    def __init__(self, withholding: Withholding, reason: str, real: Any) -> None:
        vars(self).update(_withholding=withholding, _reason=reason, _real=real)

    def _use(self) -> Any:
        if self._real is None or not self._withholding.is_bystander():
            self._withholding.note_use(self._reason)
            raise WithheldError(self._reason)
        return self._real

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)  # libraries ask any object which protocols it has
        if hasattr(self._real, name) and not self._withholding.is_bystander():
            if name in _DROPPED and hasattr(self._real, "put"):
                return lambda *_, **__: None
            if name in _HARMLESS:
                return getattr(self._real, name)
        return getattr(self._use(), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` goes by. Where that is not known, the answer could send a step another way."""
        if self._real is None and not sys._getframe(1).f_globals["__name__"].startswith("sl_tracker."):
            self._withholding.note_use(self._reason)
        return Withheld if self._real is None else type(self._real)


def _using(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._use(), name)(*args, **kwargs)


for _name in (
    *("setattr", "call", "iter", "next", "getitem", "setitem", "contains", "len", "bool", "float", "int"),
    *(
        "index",
        "array",
        "eq",
        "hash",
        "format",
        "str",
        "add",
        "radd",
        "mul",
        "rmul",
        "sub",
        "rsub",
        "truediv",
    ),
):
    setattr(Withheld, f"__{_name}__", _using(f"__{_name}__"))


class WithheldTensor(Tensor):
    """Behaves as the real tensor does, because a rank that raised would leave the others waiting for it."""

    original: Tensor
    withholding: Withholding
    reason: str  # empty once it has been overwritten, since the values are then the branch's own

    @classmethod
    def around(cls, real: Tensor, withholding: Withholding, reason: str) -> "WithheldTensor":
        stand_in = torch.empty(0).as_subclass(cls)
        vars(stand_in).update(original=real, withholding=withholding, reason=reason)
        return stand_in

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name in ("__get__", "__set__") else name
        first = args[0] if args and isinstance(args[0], cls) else None
        if first is not None and name in _ALIASES and len(args) == 1:
            return first
        if first is not None and name in _OVERWRITES:
            first.reason = ""

        def real(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(real, value))
            if isinstance(value, cls) and name not in _DESCRIPTIONS:
                value.withholding.note_use(value.reason)
            return value.original if isinstance(value, cls) else value

        with torch.set_grad_enabled(torch.is_grad_enabled() and not name.endswith("_")):
            return func(*real(args), **{key: real(value) for key, value in (kwargs or {}).items()})
