"""Copies of objects that hold only plain values, such as a settings object or a fresh average meter.

Like a number, such an object can be given to a branch as the trunk had it. One that holds a tensor or an
array with values in it cannot, since those may have been computed from the trunk's weights.
"""

import copy
from collections.abc import Iterable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from sl_tracker.callbacks.state.containers import ABSENT, BOUND_METHODS, SCALARS, Attributes
from sl_tracker.callbacks.state.found import Found
from sl_tracker.callbacks.state.object_kinds import Kind, is_output, is_service, kind_of, slots_of
from sl_tracker.callbacks.state.scratch_files import sink_for
from sl_tracker.callbacks.state.user_code import Author, author_of, names_in

_MOST_PARTS = 2000


def copy_if_plain(value: Any, found: Found) -> Any:
    """ABSENT if it is not plain. What `found` knows, and loggers, are shared with the copy and not copied."""
    shared: dict[int, Any] = {}
    seen: dict[int, Any] = {}
    waiting = [value]
    while waiting:
        each = waiting.pop()
        if type(each) in SCALARS or id(each) in seen:
            continue
        seen[id(each)] = each
        kind = kind_of(each, found.packages)
        if kind is Kind.ITERATOR or len(seen) > _MOST_PARTS:
            return ABSENT
        if kind is Kind.FILE and each.closed:  # a log that the loop has closed since it was recorded
            shared[id(each)] = sink_for(each)
        elif id(each) in found.paths or is_shared(each, kind):
            shared[id(each)] = each
        elif (parts := _parts(each, kind, found)) is None:
            return ABSENT
        else:
            waiting += parts
    return copy.deepcopy(value, shared)


def is_shared(value: Any, kind: Kind) -> bool:
    """Whether the trunk and a branch can use the very same object."""
    if kind is Kind.FILE:
        return is_output(value)
    return kind in (Kind.CONSTANT, Kind.MACHINERY, Kind.NAMESPACE) or (
        kind is Kind.WHOLE and is_service(value)
    )


def _parts(value: Any, kind: Kind, found: Found) -> Iterable[Any] | None:
    """What else has to be plain for this object to be. None if it is not."""
    attributes = list(getattr(value, "__dict__", {}).values())
    if kind is Kind.DICT:
        return [*value, *dict.values(value), *attributes]
    if kind in (Kind.ITEMS, Kind.TUPLE):
        return [*value, *attributes]
    if kind in (Kind.BY_NAME, Kind.WHOLE):
        return [*attributes, *Attributes(value, slots_of(value)).read().values()]
    if kind in (Kind.TENSOR, Kind.ARRAY):
        return [] if _is_filled(value) else None
    if kind is Kind.FUNCTION:
        return [] if _is_stateless(value, found) else None
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, BOUND_METHODS):
        return [value.__self__]
    return [] if kind is Kind.GENERATOR else None


def _is_filled(tensor: Any) -> bool:
    if not isinstance(tensor, np.ndarray) and (not tensor.is_cpu or tensor.requires_grad):
        return False
    return bool((tensor == tensor.reshape(-1)[:1]).all())


def _is_stateless(function: FunctionType, found: Found) -> bool:
    """A function is never copied, so all that it can change must be known to the fork."""
    if author_of(function.__globals__.get("__name__"), found.packages) is not Author.USER:
        return True
    names = names_in(function.__code__)
    cells = (Attributes(cell, ["cell_contents"]).read().values() for cell in function.__closure__ or ())
    held = [*(each for cell in cells for each in cell), *map(function.__globals__.get, names.variables)]
    return not names.assigns_outside and all(
        type(each) in SCALARS or id(each) in found.paths or isinstance(each, ModuleType | type)
        for each in [*held, *(function.__defaults__ or ())]
    )
