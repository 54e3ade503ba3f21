"""Each kind of law in the coordinates that the solver works in.

The built-in family is written L = E + (exp((a - alpha x) / k) + exp((b - beta y) / k))^k, where x and y are
the centred logs of the two inputs and the loss is in units of its own geometric mean. In that form k only
rounds the corner between two power laws, so it hardly trades off against the rest, and pins and ties are all
linear.
"""

import copy
from collections.abc import Mapping
from typing import Self

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.fitting.sample import Sample
from sl_tracker.laws.forms import CustomLaw, FamilyLaw, Law
from sl_tracker.numerics import Array

_NAMES = ("E", "A", "alpha", "B", "beta", "k")
E, A, ALPHA, B, BETA, K = range(6)
_LOW = np.array([0.0, -30.0, 1e-3, -30.0, 1e-3, 0.1])
_HIGH = np.array([np.inf, 30.0, 2.0, 30.0, 2.0, 3.0])
_START_EXPONENTS = (0.05, 0.1, 0.2, 0.3, 0.45, 0.65, 1.0)
_START_FLOORS = (0.0, 0.5, 0.75, 0.9)

_DIFFERENCE = 1e-7


def coordinates_for(
    law: Law, sample: Sample, pin: Mapping[str, float], chance_level: float | None = None
) -> "Coordinates":
    if isinstance(law, CustomLaw):
        return CustomCoordinates(law, sample, pin)
    assert isinstance(law, FamilyLaw)
    return FamilyCoordinates(law.starting_at(chance_level), sample, pin)


class FamilyCoordinates:
    """A built-in law, with its pins, on one sample. The solver's parameters are the free coordinates."""

    def __init__(self, law: FamilyLaw, sample: Sample, pin: Mapping[str, float]) -> None:
        self.law = law
        self.fixed = _with_pins(law, pin)
        self.one_term = len(law.scales) == 1
        self.centre = self._logs(sample).mean(axis=1)
        self.x, self.y, self.log_loss = self._logs(sample) - self.centre[:, None]
        self._top = None if law.chance_level is None else float(law.chance_level / np.exp(self.centre[2]))
        self.free = [index for index, name in enumerate(_NAMES) if name not in self.fixed]
        self.low, self.high = _LOW[self.free], _HIGH[self.free]
        # Coordinates are `offset + parameters @ basis`.
        self.offset, self.basis = self._constraints()
        self._ties = [(column, index) for column, index in np.argwhere(self.basis) if index not in self.free]
        # Indexing by a slice makes no copy, so one is used where the free rows come first.
        self._free_rows = slice(len(self.free)) if self.free[-1] == len(self.free) - 1 else self.free

    def _logs(self, sample: Sample) -> Array:
        first, last = self.law.scales[0].column, self.law.scales[-1].column
        return np.asarray(np.log([sample.inputs[first], sample.inputs[last], sample.loss]))

    def on(self, sample: Sample) -> Self:
        """Give the same coordinates on other points."""
        moved = copy.copy(self)
        moved.x, moved.y, moved.log_loss = self._logs(sample) - self.centre[:, None]
        return moved

    def _constraints(self) -> tuple[Array, Array]:
        # Each row is a coordinate as a combination of (free parameters..., 1).
        rows = np.zeros((6, len(self.free) + 1))
        rows[self.free, range(len(self.free))] = 1
        one = np.eye(len(self.free) + 1)[-1]
        for index in (K, E, ALPHA, BETA, A, B):
            value = self.fixed.get(_NAMES[index])
            if isinstance(value, str):
                rows[index] = rows[_NAMES.index(value)]
            elif value is None:
                continue
            elif index in (K, E):
                rows[index] = one * value / (np.exp(self.centre[2]) if index == E else 1)
            elif index in (ALPHA, BETA):
                rows[index] = value * rows[K]
            elif value > 0:
                slope = rows[index + 1] * self.centre[index // 2]
                rows[index] = np.log(value) * rows[K] - slope - self.centre[2] * one
        return rows[:, -1], rows[:, :-1].T

    def coordinates(self, parameters: Array) -> Array:
        return (self.offset + parameters @ self.basis).astype(parameters.dtype)

    def curve(self, parameters: Array) -> tuple[Array, Array]:
        """Compute the centred log loss at each point (batch, n), and its Jacobian (batch, p, n)."""
        return self.curve_at(parameters, self.x, self.y)

    def curve_at(self, parameters: Array, x: Array, y: Array) -> tuple[Array, Array]:
        """Compute `curve` at other points, which may differ from row to row."""
        floor, a, alpha, b, beta, k = self.coordinates(parameters).T[:, :, None]
        x, y = x.astype(parameters.dtype), y.astype(parameters.dtype)
        u, v = a - alpha * x, b - beta * y
        # The slope for each coordinate is written in place, since copies would take a third of the time.
        slopes = np.empty((6, *u.shape), u.dtype)
        if self.fixed.get("k") == 1:
            first = np.exp(u, out=slopes[A])
            second = np.exp(v - np.inf if self.one_term else v, out=slopes[B])
            loss = floor + first + second
            np.reciprocal(loss, out=slopes[E])
        else:
            gap = (u - v) / k
            tail = np.exp(-np.abs(gap))
            rounding, minor = np.log1p(tail), tail / (1 + tail)
            reducible = np.exp(np.maximum(u, v) + k * rounding)
            np.multiply(reducible, np.where(gap > 0, 1 - minor, minor), out=slopes[A])
            np.subtract(reducible, slopes[A], out=slopes[B])
            loss = floor + reducible
            np.reciprocal(loss, out=slopes[E])
            np.multiply(reducible * slopes[E], rounding + np.abs(gap) * minor, out=slopes[K])
        for amplitude, exponent, logs in ((A, ALPHA, x), (B, BETA, y)):
            slopes[amplitude] *= slopes[E]
            np.multiply(slopes[amplitude], -logs, out=slopes[exponent])
        jacobian = slopes[self._free_rows]
        for column, index in self._ties:
            jacobian[column] += float(self.basis[column, index]) * slopes[index]
        if self._top is not None:
            loss, passed_on = _saturate(loss, self._top)
            jacobian *= passed_on
        return np.log(loss), jacobian.transpose(1, 0, 2)

    def local_shape(self, parameters: Array) -> tuple[Array, Array, Array, Array]:
        """Describe one law at each point, as it is before any saturation.

        Returns:
            Its log loss; the share of a change in that which the saturation passes on; and the rates at which
            it falls with log N and with log D.
        """
        floor, a, alpha, b, beta, k = self.coordinates(parameters)
        u, v = (a - alpha * self.x) / k, (b - beta * self.y) / k
        both = np.logaddexp(u, v)
        reducible = np.exp(k * both)
        loss = floor + reducible
        # Runs that are all at chance pass on nothing, and the share is later divided by.
        passed_on = np.ones_like(loss) if self._top is None else _saturate(loss, self._top)[1].clip(1e-9)
        slopes = (rate * np.exp(term - both) * reducible / loss for rate, term in ((alpha, u), (beta, v)))
        return np.log(loss), passed_on, next(slopes), next(slopes)

    def reshaped(self, parameters: Array, floor_share: float, k: float) -> Array:
        """Give the law with that floor and k, and equal exponents, that touches this one at its best."""
        log_loss, _, by_size, by_tokens = self.local_shape(parameters)
        at = log_loss.argmin()
        slope, loss = max(by_size[at] + by_tokens[at], 1e-3), np.exp(log_loss[at])
        # A fit that gives nearly all of the slope to one term is more often stuck than right.
        share, exponent = np.clip(by_size[at] / slope, 0.2, 0.8), slope / (1 - floor_share)
        a, b = (
            np.log(loss * (1 - floor_share)) + k * np.log(part) + exponent * axis[at]
            for part, axis in ((share, self.x), (1 - share, self.y))
        )
        return np.array([floor_share * loss, a, exponent, b, exponent, k])[self.free]

    def starts(self) -> Array:
        """Make starting points, best first, from a grid of floors and exponents.

        Given those, the law is linear in its amplitudes, so a linear fit supplies them.
        """
        grid = np.meshgrid(_START_FLOORS, _START_EXPONENTS, _START_EXPONENTS[: 1 if self.one_term else None])
        share, alpha, beta = (axis.ravel() for axis in grid)
        start: Array = np.ones((len(share), 6))
        unsaturated = self.log_loss
        if self._top is not None:
            unsaturated = np.log(-self._top * np.log1p(-np.minimum(np.exp(self.log_loss) / self._top, 0.99)))
        start[:, E], start[:, ALPHA], start[:, BETA] = share * np.exp(unsaturated.min()), alpha, beta
        if isinstance(pinned := self.fixed.get("beta"), float) and K in self.free:
            start[:, K] = np.clip(beta / pinned, _LOW[K], _HIGH[K])
        start = self.coordinates(start[:, self.free])
        # A few dozen points are plenty to place a start.
        x, y, log_loss = (values[:: len(self.x) // 40 + 1] for values in (self.x, self.y, unsaturated))
        floor, k = start[:, [E]], start[:, [K]]
        excess = np.maximum(np.exp(log_loss) - floor, 1e-3) ** (1 / k)
        first = np.exp(-start[:, [ALPHA]] * x / k)
        second = np.exp(-start[:, [BETA]] * y / k) * (not self.one_term)
        terms = np.stack([first, second], axis=1) / excess[:, None]
        normal = terms @ terms.transpose(0, 2, 1)
        normal += 1e-9 * np.eye(2) * normal.max(axis=(1, 2), keepdims=True)
        amplitudes = np.linalg.solve(normal, terms.sum(axis=2, keepdims=True))[:, :, 0]
        amplitudes = np.maximum(amplitudes, 0.02 * np.abs(amplitudes).sum(axis=1, keepdims=True))
        start[:, [A, B]] = k * np.log(amplitudes)
        fitted = floor + (amplitudes[:, [0]] * first + amplitudes[:, [1]] * second) ** k
        # Ties and pins make many starts identical. Their errors are then equal, so `unique` drops them.
        _, order = np.unique(np.abs(np.log(fitted) - log_loss).sum(axis=1), return_index=True)
        return np.asarray(np.clip(start[order][:, self.free], self.low, self.high))

    def coefficients(self, parameters: Array) -> dict[str, Array]:
        floor, a, alpha, b, beta, k = self.coordinates(parameters).T
        x, y, unit = self.centre
        values = {
            "E": floor * np.exp(unit),
            "A": np.exp((a + alpha * x + unit) / k),
            "B": np.exp((b + beta * y + unit) / k),
            "alpha": alpha / k,
            "beta": beta / k,
            "k": k,
        }
        pins = {name: np.full_like(k, at) for name, at in self.fixed.items() if not isinstance(at, str)}
        return {name: (values | pins)[name] for name in self.law.coefficients}


def _saturate(loss: Array, top: float) -> tuple[Array, Array]:
    """Give the loss of a metric that starts at `top`, and the slope of its log against the log of `loss`."""
    share = loss / top
    reached = -np.expm1(-share)
    return top * reached, share * (1 - reached) / reached


def _with_pins(law: FamilyLaw, pin: Mapping[str, float]) -> dict[str, float | str]:
    fixed = dict(law.fixed)
    for name, value in pin.items():
        if value < 0 or (value == 0 and name != "E"):
            raise InputError(
                f"{name} cannot be pinned at {value}: E is zero or more, and the rest are positive"
            )
        tied = law.fixed.get(name)
        if isinstance(tied, str) and pin.get(tied, value) != value:
            raise InputError(f"the {law.name} law has {name} = {tied}, so they cannot be pinned apart")
        fixed[tied if isinstance(tied, str) else name] = float(value)
    return fixed


class CustomCoordinates:
    """A user's law, whose parameters are the log of each coefficient over its start.

    It has the methods of `FamilyCoordinates`, and takes the Jacobian by finite differences.
    """

    def __init__(self, law: CustomLaw, sample: Sample, pin: Mapping[str, float]) -> None:
        self.law, self.pin, self.inputs = law, pin, sample.inputs
        self.free = [name for name in law.coefficients if name not in pin]
        self.high = np.full(len(self.free), 60.0)
        self.low = -self.high
        self.unit = np.log(sample.loss).mean()
        self.log_loss = np.log(sample.loss) - self.unit

    def on(self, sample: Sample) -> Self:
        moved = copy.copy(self)
        moved.inputs, moved.log_loss = sample.inputs, np.log(sample.loss) - self.unit
        return moved

    def curve(self, parameters: Array) -> tuple[Array, Array]:
        width = len(self.free)
        nudged = parameters.astype(float)[:, None, :] + _DIFFERENCE * np.eye(width + 1, width, -1)
        columns = {name: value[..., None] for name, value in self.coefficients(nudged).items()}
        log_loss = np.log(self.law.loss(self.inputs, columns)) - self.unit
        return log_loss[:, 0], (log_loss[:, 1:] - log_loss[:, :1]) / _DIFFERENCE

    def starts(self) -> Array:
        """Give the user's start, followed by a fixed scatter around it in order of merit."""
        scatter = np.random.default_rng(0).normal(size=(64, len(self.free))) * np.linspace(0, 1, 64)[:, None]
        with np.errstate(all="ignore"):
            misses = np.array([np.abs(self.curve(start[None])[0] - self.log_loss).sum() for start in scatter])
        misses[0] = 0
        return np.asarray(scatter[np.argsort(misses, kind="stable")])

    def coefficients(self, parameters: Array) -> dict[str, Array]:
        free = dict(zip(self.free, np.exp(np.moveaxis(parameters, -1, 0)), strict=True))
        return {
            name: start * free[name]
            if name in free
            else np.full(parameters.shape[:-1], float(self.pin[name]))
            for name, start in self.law.start.items()
        }


Coordinates = FamilyCoordinates | CustomCoordinates
