"""The two kinds of term in a law's effect: one for all the numeric settings, and one for a data mixture.

A term gives a change in log loss. Its `values` have a last axis with an entry for each of its inputs, and
`logs` is what `InputSpace.logs` gives. `rows` is shaped (draws, parameters), and the other arguments
broadcast against (draws, runs).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from sl_tracker.effects.axes import Axis
from sl_tracker.effects.evidence import Group
from sl_tracker.numerics import Array

# An effect may fade away, but it can grow only to this many times its size in the middle of the runs.
_MOST_GROWTH = 4.0
# These are the prior spreads of the exponents in N and D: of an effect's strength, of its change from the
# middle of the runs to their end, and of a best value.
_FADING, _BEND, _DRIFT = 0.2, 0.15, 0.3
# A setting acts on the loss above the floor, whose share falls by about this power of N and of D.
_USUAL_FADING = -0.05
# Beyond the runs a best value's exponents may turn by this much. No run can show that, so only draws do.
_TURN = 0.06
# These entries of the logs move a curve: log N and log D, and their parts beyond the runs.
_MOVING = [0, 1, 4, 5]
# These are the first prior spreads, in log loss, of an input's main effect and of each refinement of it.
_MAIN, _DETAIL = 0.03, 0.005
_STRENGTH = tuple(Group(2, spread, is_fixed=True, is_linear=False) for spread in (_FADING, _BEND))
_WAVES = range(3, 11)
# With more domains than this, there are too many pairs for any study to measure.
_MOST_PAIRED = 8


def strength(exponents: Array, logs: Array, nudge: Array | float = 0.0) -> Array:
    """Give the factor on an effect: a power law in N and D, which levels off if it grows.

    `nudge` is added to the log of the power law, for a numerical derivative.
    """
    inverse = np.exp(np.minimum(-np.einsum("...i,...i->...", exponents, logs[..., :4]) - nudge, 50))
    return np.asarray(_MOST_GROWTH / (1 + (_MOST_GROWTH - 1) * inverse))


@dataclass(frozen=True)
class SettingsTerm:
    """A smooth curve for each setting, and a product for each pair of them.

    A curve is a parabola plus waves that shrink as they shorten. It is a function of the setting's offset:
    its position, less a drift that is linear in log N and log D. So the best value of a setting on a log
    scale is a power law.

    Attributes:
        shifts: Whether each setting's curve may move with scale.
        drifts: Whether its best value was also bracketed, so that the range of sound values moves along.
        centres: The position from which each offset is measured.
        spans: How far from the centre the offsets of the runs reach.
    """

    axes: tuple[Axis, ...]
    shifts: tuple[bool, ...]
    drifts: tuple[bool, ...]
    centres: tuple[float, ...]
    spans: tuple[float, ...]

    @cached_property
    def _pairs(self) -> np.ndarray:
        return np.array(list(combinations(range(len(self.axes)), 2)), dtype=int).reshape(-1, 2).T

    @property
    def groups(self) -> list[Group]:
        """The drifts and the exponents of the strengths, followed by the coefficients of `_columns`."""
        drifts = [
            Group(2, spread / max(axis.half_range if axis.scale != "linear" else 2, 0.5) if moves else 1e-9)
            for axis, moves in zip(self.axes, self.shifts, strict=True)
            for spread in (_DRIFT, _TURN)
        ]
        count, pairs = len(self.axes), self._pairs.shape[1]
        strengths = [_STRENGTH[0]._replace(centre=_USUAL_FADING), _STRENGTH[1]] * count
        fixed = [*(group._replace(is_fixed=True, is_linear=False) for group in drifts), *strengths]
        curves = [Group(2, _MAIN), Group(len(_WAVES), _DETAIL)] * count
        return [*fixed, *curves, Group(pairs, _DETAIL), Group(2 * pairs, _DETAIL)]

    def positions(self, values: Array) -> Array:
        return np.stack([axis.position(values[..., at]) for at, axis in enumerate(self.axes)], axis=-1)

    def values(self, positions: Array) -> Array:
        return np.stack([axis.value(positions[..., at]) for at, axis in enumerate(self.axes)], axis=-1)

    @property
    def slopes(self) -> range:
        """Where each setting's linear coefficient stands among the parameters."""
        count, stride = len(self.axes), 2 + len(_WAVES)
        return range(8 * count, (8 + stride) * count, stride)

    def drift(self, rows: Array, logs: Array) -> Array:
        """Give the position of each curve's centre."""
        rates = rows[:, : 4 * len(self.axes)].reshape(len(rows), -1, 4).transpose(0, 2, 1)
        return np.asarray(logs[..., _MOVING] @ rates + self.centres)

    def offsets(self, rows: Array, values: Array, logs: Array) -> Array:
        return self.positions(values) - self.drift(rows, logs)

    def at_offsets(self, rows: Array, offsets: Array, logs: Array) -> Array:
        return self._sum(rows, self._columns(rows, offsets, logs))

    def _sum(self, rows: Array, columns: Iterator[Array]) -> Array:
        coefficients = rows[:, 8 * len(self.axes) :].T[..., None]
        return np.asarray(sum(each * column for each, column in zip(coefficients, columns, strict=True)))

    def __call__(self, rows: Array, values: Array, logs: Array) -> Array:
        return self.at_offsets(rows, self.offsets(rows, values, logs), logs)

    def linearized(self, best: Array, values: Array, logs: Array) -> tuple[Array, Array]:
        """Give the term and its Jacobian for one row of parameters."""
        row, count, step = best[None], len(self.axes), 1e-6
        offsets = self.offsets(row, values, logs)
        columns = np.vstack(list(self._columns(row, offsets, logs))).T
        term = columns @ best[8 * count :]
        # A drift acts through its offset alone, and an exponent through its strength, so one difference
        # serves for both N and D.
        shifted = self.at_offsets(row, offsets - step * np.eye(count)[:, None], logs)
        scaled = self._sum(row, self._columns(row, offsets, logs, step * np.eye(count)[:, None]))
        by_drift = [(each - term)[:, None] / step * logs[:, _MOVING] for each in shifted]
        by_exponent = [(each - term)[:, None] / step * logs[:, :4] for each in scaled]
        return term, np.hstack([*by_drift, *by_exponent, columns])

    def _columns(
        self, rows: Array, offsets: Array, logs: Array, nudge: Array | float = 0.0
    ) -> Iterator[Array]:
        """Yield what each coefficient multiplies. A plan asks thousands of times, so none are stacked."""
        count = len(self.axes)
        exponents = rows[:, None, 4 * count : 8 * count].reshape(len(rows), 1, -1, 4)
        factors = np.moveaxis(strength(exponents, logs[..., None, :], nudge), -1, 0).copy()
        own = np.moveaxis(offsets, -1, 0).copy()
        for offset, factor, span in zip(own, factors, self.spans, strict=True):
            yield (slope := offset * factor)
            yield slope * offset
            # The waves vanish beyond one and a half spans, where only the parabola is left.
            angle = np.pi * np.clip(offset / span / 3 + 0.5, 0, 1)
            wave, twice_cosine = np.sin(angle) * factor, 2 * np.cos(angle)
            last, wave = wave, twice_cosine * wave
            for number in _WAVES:
                # Chebyshev's recurrence gives each sine from the two before it.
                last, wave = wave, twice_cosine * wave - last
                yield wave * (3 / number) ** 2
        if count > 1:
            rooted, bounded = [each * np.sqrt(x) for each, x in zip(own, factors, strict=True)], np.tanh(own)
            yield from (products := [rooted[first] * rooted[second] for first, second in self._pairs.T])
            for members in self._pairs:
                yield from (each * bounded[at] for each, at in zip(products, members, strict=True))


@dataclass(frozen=True)
class MixtureTerm:
    """A power law in the useful share of the data, plus a curve for each domain and a product for each pair.

    The useful share is ε + Σ tⱼ·wⱼ^pⱼ: each domain's weight has diminishing returns, and transfers to the
    loss at a rate of its own. It stays finite where a weight is zero.

    Attributes:
        average: The mean of the mixtures that were tried.
        ranges: Half the range of log N and of log D, which is zero for one that never varies.
    """

    average: tuple[float, ...]
    ranges: tuple[float, ...]

    @cached_property
    def _pairs(self) -> np.ndarray:
        count = len(self.average)
        pairs = list(combinations(range(count), 2)) if 2 < count <= _MOST_PAIRED else []
        return np.array(pairs, dtype=int).reshape(-1, 2).T

    @property
    def groups(self) -> list[Group]:
        """The strength's exponents, the parameters of `_shape`, and the coefficients of `_moves`."""
        count = len(self.average)
        # These are the logs of the rates and of ε, the mean logit of the powers, the law's exponent, and its
        # size.
        share = [(count + 1, 3.0, -3.0), (1, 1.5, 1.0), (1, 0.5, 0.0), (1, 0.3, 0.0)]
        fixed = [*_STRENGTH, *(Group(*each, is_fixed=True, is_linear=False) for each in share)]
        # Each domain has its departure from that mean, and a curve of three terms.
        curves = [
            Group(count, 0.5, is_linear=False),
            *(Group(count, each) for each in (_MAIN, _DETAIL, _DETAIL)),
        ]
        moves = [Group(count * (size > 0), _DETAIL) for size in self.ranges]
        return [*fixed, *curves, Group(self._pairs.shape[1], _DETAIL), *moves]

    def start(self, values: Array, log_loss: Array) -> Array:
        """Start with the domain that helps most as the main source of useful data."""
        start = np.concatenate([np.full(group.size, group.centre) for group in self.groups])
        roots = np.sqrt(values) - np.sqrt(values).mean(axis=0)
        slopes = np.linalg.solve(roots.T @ roots + 0.1 * np.eye(roots.shape[1]), roots.T @ log_loss)
        start[4 + slopes.argmin()], start[len(self.average) + 7] = 0.0, log_loss.std()
        return start

    def __call__(self, rows: Array, values: Array, logs: Array) -> Array:
        # The rates are too skewed for normal draws, so draws move the shape along its tangent.
        shape, jacobian = self._shape(rows[0], values)
        width = 4 + jacobian.shape[-1]
        shape = shape + (jacobian @ (rows - rows[0])[:, 4:width, None])[..., 0]
        moved = (self._moves(values, logs) @ rows[:, width:, None])[..., 0]
        return np.asarray(strength(rows[:, None, :4], logs) * (shape + moved))

    def linearized(self, best: Array, values: Array, logs: Array) -> tuple[Array, Array]:
        """Give the term and its Jacobian for one row of parameters."""
        (shape, jacobian), moves = self._shape(best, values), self._moves(values, logs)
        factor = strength(best[:4], logs)
        term = factor * (shape + moves @ best[4 + jacobian.shape[-1] :])
        fading = (term * (1 - factor / _MOST_GROWTH))[:, None] * logs[:, :4]
        return term, np.hstack([fading, factor[:, None] * jacobian, factor[:, None] * moves])

    def _shape(self, best: Array, values: Array) -> tuple[Array, Array]:
        count = len(self.average)
        rates, (floor, logit, exponent, size) = np.exp(best[4 : 4 + count]), best[4 + count : 8 + count]
        power = 1 / (1 + np.exp(-logit - best[8 + count : 8 + 2 * count]))
        log_weights = np.log(np.maximum(values, 1e-30))
        parts = rates * np.exp(power * log_weights)
        useful = parts.sum(axis=-1, keepdims=True) + np.exp(floor)
        log_useful, exponent = np.log(useful), exponent if abs(exponent) > 1e-6 else 1e-6
        decay = np.exp(-exponent * log_useful)
        law, slope = np.expm1(-exponent * log_useful) / exponent, -size * decay / useful
        by_power = slope * parts * log_weights * power * (1 - power)
        by_exponent = -size * (log_useful * decay + law) / exponent
        roots, (first, second) = np.sqrt(values), self._pairs
        curves = np.concatenate([roots, values, values**2, roots[..., first] * roots[..., second]], axis=-1)
        shape = size * law[..., 0] + curves @ best[8 + 2 * count :][: curves.shape[-1]]
        slopes = [slope * parts, slope * np.exp(floor), by_power.sum(axis=-1, keepdims=True)]
        return shape, np.concatenate([*slopes, by_exponent, law, by_power, curves], axis=-1)

    def _moves(self, values: Array, logs: Array) -> Array:
        """Let each domain's worth change with N and D, by at most a few times what the runs could show."""
        ranges = np.array(self.ranges)
        scales = 4 * np.tanh(logs[..., np.flatnonzero(ranges)] / (4 * ranges[ranges > 0]))
        moves = scales[..., None] * (np.sqrt(values) - np.sqrt(self.average))[..., None, :]
        return np.asarray(moves.reshape(*moves.shape[:-2], moves.shape[-2] * moves.shape[-1]))
