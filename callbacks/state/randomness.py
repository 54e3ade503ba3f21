"""The states of random generators, as values that `torch.load` accepts by default."""

import ctypes
import json
import random
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from sl_tracker.callbacks.torch_internals import mps_generator
from sl_tracker.plain import to_plain

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_WORDS = struct.Struct("<625I")  # a Mersenne Twister's key and position

_RANDOM_BYTES = random.Random.__base__.__basicsize__ - object.__basicsize__  # type: ignore[union-attr]


class StateReader:
    """Reads the same generators on every step. One that has not moved gives the very same object again."""

    def __init__(self, generators: Mapping[str, Any]) -> None:
        self._generators = generators
        self._glances: dict[str, Any] = {}
        self._states: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        for name, generator in self._generators.items():
            now = _glance(generator, self._states.get(name))
            if now != self._glances.get(name):
                self._glances[name] = now
                state = now if type(generator) is torch.Generator else _read(generator)
                self._states = {**self._states, name: state}
        return self._states


def _glance(generator: Any, state: Any) -> Any:
    """Something that differs whenever the state does, and is many times quicker to get."""
    if isinstance(generator, random.Random):
        fields = ctypes.string_at(id(generator) + object.__basicsize__, _RANDOM_BYTES)
        return fields, generator.gauss_next  # type: ignore[attr-defined]
    # Unless a normal deviate is in store, which can be drawn without moving the key.
    if isinstance(generator, np.random.RandomState) and state is not None and not state[3]:
        return ctypes.string_at(generator._bit_generator.ctypes.state_address, _WORDS.size)
    return _read(generator)


def global_generators() -> dict[str, Any]:
    generators = {
        "python": random.random.__self__,  # type: ignore[attr-defined]
        "numpy": np.random.random.__self__,  # type: ignore[attr-defined]
        "torch": torch.default_generator,
    }
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        generators |= {f"cuda:{index}": each for index, each in enumerate(torch.cuda.default_generators)}
    if torch.backends.mps.is_available():
        generators["mps"] = mps_generator()
    return generators


def read_states(generators: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _read(generator) for name, generator in generators.items()}


def write_states(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name, state in states.items():
        if name in generators:
            _write(generators[name], state)


def _read(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return version, _WORDS.pack(*words), gauss
    if isinstance(generator, np.random.RandomState):
        legacy: Any = generator.get_state()
        return legacy[0], legacy[1].tobytes(), *legacy[2:]
    return json.dumps(to_plain(generator.bit_generator.state))


def _write(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], _WORDS.unpack(state[1]), state[2]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state((state[0], np.frombuffer(state[1], np.uint32), state[2], state[3], state[4]))
    else:
        generator.bit_generator.state = json.loads(state)
