"""The format of a run's `state_dict`: plain values and tensors, as `torch.load` accepts by default."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from sl_tracker.callbacks.counting.meter import Meter
from sl_tracker.errors import InputError

VERSION = 1
_COUNTERS = ("steps", "tokens", "flops", "largest")


class Saved(NamedTuple):
    identity: dict[str, Any]
    facts: dict[str, Any]
    rates: dict[str, Any]
    rehearsed: bool


def pack(meter: Meter, saved: Saved, branches: dict[str, Any]) -> dict[str, Any]:
    counters = {name: getattr(meter, name) for name in _COUNTERS}
    # The tuples keep torch.distributed.checkpoint, which wants the same keys on loading, from looking inside.
    return {"version": VERSION, **counters, "trunk": (saved._asdict(),), "branches": (branches,)}


@contextmanager
def unpacked(state: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], Saved, dict[str, Any]]]:
    """A context, so that damage which shows only on use gets the same message."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise InputError(f"this state has format {version}, newer than {VERSION}; upgrade sl-tracker")
    if version != VERSION:
        raise InputError("load_state_dict() takes what this callback's state_dict() gave")
    try:
        (saved,), (branches,) = state["trunk"], state["branches"]
        yield {name: state[name] for name in _COUNTERS}, Saved(**saved), branches
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"this state is damaged ({type(error).__name__}: {error})") from None
