"""What the trunk's steps were given, recorded so that a branch can be given the same."""

import operator
from collections.abc import Callable
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor, nn

from sl_tracker.callbacks.state.batches import SCALARS, freeze, thaw
from sl_tracker.callbacks.state.containers import ABSENT, Items, Variables
from sl_tracker.callbacks.state.discovery import Found
from sl_tracker.callbacks.state.randomness import StateReader, write_states
from sl_tracker.callbacks.state.tensor_store import TensorStore, take

Call = dict[str, Any]  # one call of the step function, or one micro-batch of a framework
_LARGEST_WATCHED = 200


class Tape:
    """Besides its batch, a call is given random states and whatever the loop changed since the last one:
    a step number, a rate or momentum set by hand, gradients cleared."""

    def __init__(self, found: Found, store: TensorStore, resumed: bool = False) -> None:
        self._store = store
        self._random = StateReader(found.generators)
        self._params = _parameters(found)
        self._places: list[tuple[str, Any]] = []
        self._getters: list[Callable[[Any], Any]] = []
        for path, holder in found.holders.items():
            if not isinstance(holder, Items) and len(contents := holder.read()) <= _LARGEST_WATCHED:
                # A variable may hold a state now that the loop later resets to None.
                any_value = isinstance(holder, Variables)
                keys = [k for k, v in contents.items() if type(k) is str and (any_value or _is_setting(v))]
                self._places += [(path, key) for key in keys]
                self._getters += [holder.target.get] * len(keys)
        self._keys = [key for _, key in self._places]
        # What changed across a restart is unknown, so the first call then records every value.
        self._left = [ABSENT] * len(self._keys) if resumed else self._read()
        # Compiled models take their settings as tensors of one number, which the loop fills in place.
        self._dials = {path: each for path, each in found.tensors.items() if _is_dial(path, each)}
        self._versions = self._read_versions()

    def record(self, batch: Any) -> Call:
        now = self._read()
        changed = map(operator.is_not, now, self._left)
        settings = [
            (*self._places[index], _plain(now[index]))
            for index in compress(range(len(now)), changed)
            if _is_setting(now[index])
        ]
        settings += [
            (path, None, self._store.put(dial))
            for (path, dial), version in zip(self._dials.items(), self._versions, strict=True)
            if dial._version != version
        ]
        return {
            "batch": freeze(batch, self._store),
            "random": self._random.read(),
            "settings": settings,
            "cleared": all(param.grad is None for param in self._params),
        }

    def hand_back(self) -> None:
        """The call is over: changes from here to the next one are the loop's."""
        self._left, self._versions = self._read(), self._read_versions()

    def _read_versions(self) -> list[int]:
        return [dial._version for dial in self._dials.values()]

    def _read(self) -> list[Any]:
        return list(map(operator.call, self._getters, self._keys))


class Player:
    def __init__(self, found: Found) -> None:
        self._found = found
        self._params = _parameters(found)
        self._random: dict[str, Any] = {}

    def prepare(self, call: Call) -> Any:
        """Make things as they were when the trunk made this call; gives its batch."""
        for path, key, value in call["settings"]:
            holder = self._found.holders.get(path)
            if key is None and path in self._found.tensors:
                self._found.tensors[path].data.copy_(take(value))
            elif holder is not None and not isinstance(holder, Items):
                holder.target[key] = value
        if call["cleared"]:
            for param in self._params:
                param.grad = None
        moved = {name: state for name, state in call["random"].items() if self._random.get(name) is not state}
        write_states(self._found.generators, moved)
        self._random = call["random"]
        return thaw(call["batch"])


def _parameters(found: Found) -> list[Any]:
    tensors = found.tensors.values()
    return [
        each for each in tensors if isinstance(each, nn.Parameter) or (each.requires_grad and each.is_leaf)
    ]


def _is_dial(path: str, tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and not tensor.requires_grad and not tensor.is_inference()
    return plain and tensor.numel() == 1 and not path.startswith("optimizer[")


def _is_setting(value: Any) -> bool:
    if type(value) is tuple:
        return all(type(item) in SCALARS for item in value)
    return type(value) in SCALARS or isinstance(value, np.number)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.number) else value
