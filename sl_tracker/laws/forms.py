"""The named laws. N is parameters, D is tokens and C is FLOPs."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sl_tracker.errors import InputError

Array = NDArray[np.floating[Any]]
VARIABLES = ("N", "D", "C")
_FAMILY = ("E", "A", "B", "alpha", "beta", "k")


def coupled(N: Array, D: Array, E: Array, A: Array, B: Array, alpha: Array, beta: Array, k: Array) -> Array:
    """The family that holds every built-in law."""
    return np.asarray(E + (A * N**-alpha + B * D**-beta) ** k)


@dataclass(frozen=True)
class FamilyLaw:
    """The coupled law with some coefficients fixed, at a number or at another coefficient."""

    name: str
    formula: str
    fixed: Mapping[str, float | str] = field(default_factory=dict)
    variables: tuple[str, ...] = ("N", "D")

    @property
    def coefficients(self) -> tuple[str, ...]:
        return tuple(name for name in _FAMILY if not isinstance(self.fixed.get(name), float))

    @property
    def free(self) -> int:
        return len(_FAMILY) - len(self.fixed)

    def loss(self, variables: Mapping[str, Array], coefficients: Mapping[str, Array]) -> Array:
        values: dict[str, Any] = {**self.fixed, **coefficients}
        return coupled(variables[self.variables[0]], variables[self.variables[-1]], **values)


@dataclass(frozen=True)
class CustomLaw:
    name: str
    function: Callable[..., Array]
    start: Mapping[str, float]

    @property
    def coefficients(self) -> tuple[str, ...]:
        return tuple(self.start)

    @property
    def free(self) -> int:
        return len(self.start)

    @cached_property
    def variables(self) -> tuple[str, ...]:
        return tuple(name for name in VARIABLES if name in inspect.signature(self.function).parameters)

    @property
    def formula(self) -> str:
        values = ", ".join(f"{name}={{{name}}}" for name in self.start)
        return f"{self.name}({', '.join(self.variables)}; {values})"

    def loss(self, variables: Mapping[str, Array], coefficients: Mapping[str, Array]) -> Array:
        return np.asarray(self.function(**{name: variables[name] for name in self.variables}, **coefficients))


Law = FamilyLaw | CustomLaw

_ADDITIVE = "{E} + {A}/N^{alpha} + {B}/D^{beta}"
_COUPLED = "{E} + ({A}/N^{alpha} + {B}/D^{beta})^{k}"
_ONE_TERM = {"B": 0.0, "beta": 0.0, "k": 1.0}
LAWS: dict[str, Law] = {
    law.name: law
    for law in (
        FamilyLaw("default", _COUPLED),
        FamilyLaw("coupled", _COUPLED),
        FamilyLaw("chinchilla", _ADDITIVE, {"k": 1.0}),
        FamilyLaw("tied", _ADDITIVE, {"k": 1.0, "beta": "alpha"}),
        FamilyLaw("kaplan", "{E} + ({A}/N^{alpha} + {B}/D)^{k}", {"beta": 1.0}),
        FamilyLaw("params", "{E} + {A}/N^{alpha}", _ONE_TERM, ("N",)),
        FamilyLaw("tokens", "{E} + {A}/D^{alpha}", _ONE_TERM, ("D",)),
        FamilyLaw("flops", "{E} + {A}/C^{alpha}", _ONE_TERM, ("C",)),
    )
}


def add_law(name: str, function: Callable[..., Array], **start: float) -> None:
    """Offer `function` as `law=name`.

    It takes any of N, D and C as arrays, then its coefficients, and returns the loss. `start` gives a
    rough value for each coefficient, which keeps that sign.
    """
    if not name.replace("-", "_").isidentifier() or isinstance(LAWS.get(name), FamilyLaw):
        raise InputError(f"a new law needs a one-word name that no built-in law has, not {name!r}")
    law = CustomLaw(name, function, start)
    wanted = [argument for argument in inspect.signature(function).parameters if argument not in VARIABLES]
    if not law.variables or not wanted:
        raise InputError(f"law {name!r} must take at least one of N, D and C, and at least one coefficient")
    if set(wanted) != set(start) or not all(np.isfinite(value) and value for value in start.values()):
        raise InputError(f"law {name!r} needs a non-zero start for each of {', '.join(wanted)}, not {start}")
    LAWS[name] = law


def law_named(name: str) -> Law:
    if name not in LAWS:
        raise InputError(f"there is no law {name!r}; choose from {', '.join(LAWS)}, or add it with add_law")
    return LAWS[name]
