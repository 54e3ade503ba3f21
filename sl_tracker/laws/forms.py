"""The forms that a law can take, each with the inputs that it declares."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.numerics import Array

_FAMILY = ("E", "A", "B", "alpha", "beta", "k")

_ADDITIVE = "{E} + {A}/N^{alpha} + {B}/D^{beta}"
_COUPLED = "{E} + ({A}/N^{alpha} + {B}/D^{beta})^{k}"

# R_D* and R_N* of the repeated-data law: endless repeats add up to this many fresh copies.
TOKEN_REPEATS = 15.387756
PARAM_REPEATS = 5.309743


class Input(NamedTuple):
    """A quantity that a law depends on: its column, its symbol, and its name in a sentence."""

    column: str
    symbol: str
    noun: str


PARAMS = Input("params", "N", "model size")
TOKENS = Input("tokens", "D", "token budget")
FLOPS = Input("flops", "C", "compute budget")
# The inputs that say how large a run is. Any other is a further input, whose effect multiplies the law.
SCALES = (PARAMS, TOKENS, FLOPS)


@dataclass(frozen=True)
class Law:
    """A formula for the loss, before its coefficients are known.

    Attributes:
        scales: Those of N, D and C that it depends on.
        formula: The formula as text, with each coefficient's name in braces.
        coefficients: The names of the coefficients that a fit reports.
        free: How many coefficients a fit has to find.
    """

    name: str
    scales: tuple[Input, ...]
    formula: str
    coefficients: tuple[str, ...]
    free: int

    @property
    def has_optimum(self) -> bool:
        """Whether the law can trade model size against tokens."""
        return len(self.scales) > 1

    def loss(self, inputs: Mapping[str, Array], coefficients: Mapping[str, Array]) -> Array:
        """Evaluate the law. `inputs` is keyed by column, and all the arrays broadcast against each other."""
        raise NotImplementedError


@dataclass(frozen=True)
class FamilyLaw(Law):
    """E + (A/N^alpha + B/D^beta)^k, with some coefficients `fixed` at a number or at another coefficient.

    Every built-in law belongs to this family. A law in one input has only the first term.

    The default fit may add one of two things to that formula f.

    Attributes:
        chance_level: For a bounded metric, the loss U of a model that has learnt nothing. The loss is then
            U * (1 - exp(-f / U)), which for an error rate makes f the negative log of the accuracy.
        small_runs: N0 and D0 in the factor 1 + N0/N + D0/D, by which small and short runs fall behind f.
    """

    fixed: Mapping[str, float | str]
    chance_level: float | None = None
    small_runs: tuple[float, float] = (0.0, 0.0)

    def starting_at(self, chance_level: float | None) -> "FamilyLaw":
        """Give this law for a metric that starts at that loss, or the law itself if there is none."""
        if chance_level is None:
            return self
        formula = f"{chance_level:.4g}·(1 − exp(−({self.formula})/{chance_level:.4g}))"
        return replace(self, formula=formula, chance_level=chance_level)

    def with_small_runs(self, params: float, tokens: float) -> "FamilyLaw":
        terms = "".join(f" + {at:.3g}/{symbol}" for at, symbol in ((params, "N"), (tokens, "D")) if at)
        formula = f"({self.formula})·(1{terms})" if terms else self.formula
        return replace(self, formula=formula, small_runs=(params, tokens))

    def loss(self, inputs: Mapping[str, Array], coefficients: Mapping[str, Array]) -> Array:
        values: dict[str, Any] = {**self.fixed, **coefficients}
        E, A, B, alpha, beta, k = (values[name] for name in _FAMILY)
        N, D = inputs[self.scales[0].column], inputs[self.scales[-1].column]
        loss, top = E + (A * N**-alpha + B * D**-beta) ** k, self.chance_level
        if any(self.small_runs):
            loss = loss * (1 + self.small_runs[0] / N + self.small_runs[1] / D)
        return np.asarray(loss if top is None else -top * np.expm1(-loss / top))


@dataclass(frozen=True)
class CustomLaw(Law):
    """Any function of the inputs and the coefficients, with a rough `start` for each coefficient."""

    function: Callable[..., Array]
    start: Mapping[str, float]

    @classmethod
    def of(
        cls, name: str, inputs: tuple[Input, ...], function: Callable[..., Array], start: Mapping[str, float]
    ) -> "CustomLaw":
        symbols, values = ", ".join(each.symbol for each in inputs), ", ".join(f"{k}={{{k}}}" for k in start)
        return cls(name, inputs, f"{name}({symbols}; {values})", tuple(start), len(start), function, start)

    def loss(self, inputs: Mapping[str, Array], coefficients: Mapping[str, Array]) -> Array:
        arguments = {each.symbol: inputs[each.column] for each in self.scales}
        return np.asarray(self.function(**arguments, **coefficients))


def _family(name: str, formula: str, inputs: tuple[Input, ...], **fixed: float | str) -> FamilyLaw:
    reported = tuple(each for each in _FAMILY if not isinstance(fixed.get(each), float))
    return FamilyLaw(name, inputs, formula, reported, len(_FAMILY) - len(fixed), fixed)


LAWS: dict[str, Law] = {
    law.name: law
    for law in (
        _family("default", _COUPLED, (PARAMS, TOKENS)),
        _family("coupled", _COUPLED, (PARAMS, TOKENS)),
        _family("chinchilla", _ADDITIVE, (PARAMS, TOKENS), k=1.0),
        _family("tied", _ADDITIVE, (PARAMS, TOKENS), k=1.0, beta="alpha"),
        _family("kaplan", "{E} + ({A}/N^{alpha} + {B}/D)^{k}", (PARAMS, TOKENS), beta=1.0),
        *(
            _family(scale.column, "{E} + {A}/" + scale.symbol + "^{alpha}", (scale,), B=0.0, beta=0.0, k=1.0)
            for scale in SCALES
        ),
    )
}


def add_law(name: str, function: Callable[..., Array], **start: float) -> None:
    """Add a law of your own, which can then be fitted with `law=name`.

    Args:
        name: One word, which no built-in law has.
        function: Takes any of `N`, `D` and `C` as arrays, then its coefficients, and returns the loss. The
            loss must not rise with N or D, since plans rely on that.
        **start: A rough value for each coefficient. The fitted coefficient keeps its sign.

    Raises:
        InputError: The name is taken, the function has no input or no coefficient, or a start is missing or
            zero.

    Example:
        >>> sl_tracker.add_law("product", lambda N, D, E, A, a: E + A / (N * D) ** a, E=0.5, A=100, a=0.2)
        >>> fit = sl_tracker.fit("ladder.csv", law="product")
    """
    if not name.replace("-", "_").isidentifier() or isinstance(LAWS.get(name), FamilyLaw):
        raise InputError(f"a new law needs a one-word name that no built-in law has, not {name!r}")
    arguments = inspect.signature(function).parameters
    inputs = tuple(scale for scale in SCALES if scale.symbol in arguments)
    wanted = [argument for argument in arguments if argument not in {each.symbol for each in inputs}]
    if not inputs or not wanted:
        raise InputError(f"law {name!r} must take at least one of N, D and C, and at least one coefficient")
    if set(wanted) != set(start) or not all(np.isfinite(value) and value for value in start.values()):
        raise InputError(f"law {name!r} needs a non-zero start for each of {', '.join(wanted)}, not {start}")
    LAWS[name] = CustomLaw.of(name, inputs, function, start)


def law_named(name: str) -> Law:
    if name not in LAWS:
        raise InputError(f"there is no law {name!r}; choose from {', '.join(LAWS)}, or add it with add_law")
    return LAWS[name]


def discounted(amount: Array | float, unique: Array | float, repeats: Array | float) -> Array:
    """Give what `amount` of tokens or parameters is worth when only `unique` of it counts in full.

    This is the repeated-data law of Muennighoff et al. 2023, arXiv:2305.16264. Each further pass over the
    data is worth less than the last, and so is each parameter beyond the size that the unique tokens suit.
    The fresh-data law is then read at the discounted N and D.
    """
    fresh = np.minimum(amount, unique)
    return np.asarray(fresh * (1 - repeats * np.expm1((1 - amount / fresh) / repeats)))
