"""The format of a run's `state_dict`: plain values and tensors, as `torch.load` accepts by default."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sl_tracker.errors import InputError

VERSION = 2
_COUNTERS = ("steps", "tokens", "flops", "largest")


@dataclass(frozen=True)
class RunState:
    counters: dict[str, Any]  # the meter's steps, tokens, flops and largest
    log: dict[str, Any]  # the MLflow run, its facts and its finished points
    rates: dict[str, Any]
    history: dict[str, Any]
    branches: dict[str, Any]

    def packed(self) -> dict[str, Any]:
        # The tuples keep torch.distributed.checkpoint, which wants the same keys on loading, from looking
        # inside. For its sake these keys are also the same in every version.
        trunk = {"version": VERSION, "log": self.log, "rates": self.rates, "history": self.history}
        return {"version": VERSION, **self.counters, "trunk": (trunk,), "branches": (self.branches,)}


def counters_of(meter: Any) -> dict[str, Any]:
    return {name: getattr(meter, name) for name in _COUNTERS}


def of_a_branch() -> dict[str, Any]:
    """What a step gets that saves a checkpoint while it is being replayed. That file is thrown away."""
    return {"version": VERSION, **dict.fromkeys(_COUNTERS, 0), "trunk": (None,), "branches": (None,)}


@contextmanager
def unpacked(state: Mapping[str, Any]) -> Iterator[RunState]:
    """A context, so that damage which shows only on use gets the same message."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise InputError(f"this state has format {version}, newer than {VERSION}; upgrade sl-tracker")
    if version not in (1, VERSION):
        raise InputError("load_state_dict() takes what this callback's state_dict() gave")
    try:
        (trunk,), (branches,) = state["trunk"], state["branches"]
        if trunk is None:
            raise InputError("this state was saved inside a decay branch; resume from one of the trunk's")
        counters = {name: state[name] for name in _COUNTERS}
        if version == 1:
            trunk, branches = _from_version_1(trunk, branches)
        yield RunState(counters, trunk["log"], trunk["rates"], trunk["history"], branches)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"this state is damaged ({type(error).__name__}: {error})") from None


def _from_version_1(trunk: dict[str, Any], branches: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    rates = trunk["rates"]
    # Only the first group's peak was kept, and the others follow the same schedule.
    rise = rates["peak"] / first if (first := rates["latest"].get(0, [0])[0]) else 1
    peaks = {number: [rate * rise for rate in each] for number, each in rates["latest"].items()}
    fell_on = int(rates["fell"].rpartition(" ")[2] or 0)
    upgraded = {
        "log": {"identity": trunk["identity"], "facts": trunk["facts"], "points": [], "earlier_tokens": 0},
        "rates": rates
        | {"peaks": peaks, "fell_on": fell_on, "changed_on": max(fell_on, rates["steady_since"])},
        "history": {"count": None, "weights": None, "place": branches["place"], "problem": ""},
    }
    windows = [
        {name: window[name] for name in ("budget", "start", "end", "problem")}
        | {"saved_fork": window["fork"], "steps": list(map(_step_from_version_1, window["steps"]))}
        for window in branches["open"]
    ]
    # A window that was open with no fork is the trunk's own decay, or else was saved without its fork.
    return upgraded, branches | {"open": windows, "decaying": None}


def _step_from_version_1(step: dict[str, Any]) -> dict[str, Any]:
    def edits(call: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
        for path, key, value in call["settings"]:
            if key is None:
                yield "fill", path, value.flatten().repeat(2)
            else:
                yield "set", path, key, ("tuple", list(value)) if type(value) is tuple else value
        if call["cleared"]:
            yield "clear_gradients", None

    calls = [
        {"batch": call["batch"], "random": call["random"], "edits": list(edits(call)), "draws": []}
        for call in step["calls"]
    ]
    return step | {"calls": calls}
