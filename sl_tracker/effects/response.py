"""How one loss responds to the further inputs."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sl_tracker.effects.evidence import NOISE_FREEDOM, Group, Noise
from sl_tracker.effects.space import InputSpace
from sl_tracker.effects.terms import MixtureTerm, SettingsTerm
from sl_tracker.numerics import Array

# The prior spreads were estimated too, so the draws are Student's t with this freedom, and not normal.
_DRAW_FREEDOM = 6


@dataclass(frozen=True, eq=False)
class Response:
    """The change in one log loss when the inputs leave their reference, for the best fit and for its draws.

    The reference is the inputs of one run. A setting that drifts keeps that run's offset as N and D change.

    Attributes:
        best, root: The parameters of the settings' term and then the mixture's, and a square root of their
            covariance.
        reference: The number of the reference run.
        weights: How much each run counted, as a precision.
    """

    space: InputSpace
    settings: SettingsTerm
    best: Array
    root: Array
    noise: Noise
    reference: int
    weights: Array
    draws: int = 0
    seed: int = 0

    @cached_property
    def _terms(self) -> "Terms":
        return Terms(self.space, self.settings)

    @cached_property
    def _random(self) -> tuple[Array, Array]:
        """The parameters of each row, and its run's own noise. Row 0 is the best fit."""
        # The fit file holds the seed in place of the draws, and only this generator promises a fixed stream.
        random, half = np.random.RandomState(self.seed % 2**32), (self.draws + 1) // 2
        noise = random.standard_t(NOISE_FREEDOM, (half, 1))
        tails = np.sqrt(_DRAW_FREEDOM / random.chisquare(_DRAW_FREEDOM, (half, 1)))
        steps = np.hstack([noise, tails * random.standard_normal((half, len(self.best))) @ self.root.T])
        # Each draw is followed by its mirror image, so that chance does not tilt an interval.
        mirrored = np.stack([steps, -steps], axis=1).reshape(2 * half, steps.shape[1])
        steps = np.vstack([np.zeros(steps.shape[1]), mirrored])[: self.draws + 1]
        return self.best + steps[:, 1:], steps[:, :1]

    def excess(self, values: Array, logs: Array, rows: int = 1) -> Array:
        """Give the log loss above that at the reference, for the first `rows` rows."""
        (settings, weights), (curves, mixing) = (
            self.space.split(values),
            self._terms.split(self._random[0][:rows]),
        )
        excess = np.zeros((len(curves), 1)) * logs[..., 0] * values.sum(axis=-1)
        if self.space.settings:
            fixed = self.settings.offsets(
                curves, self.space.split(self.space.tried[[self.reference]])[0], logs
            )
            offsets = np.where(self.settings.drifts, self._reference_offsets[:rows], fixed)
            at_reference = self.settings.at_offsets(curves, offsets, logs)
            excess = excess + self.settings(curves, settings, logs) - at_reference
        if mixture := self._terms.mixture:
            reference = self.space.split(self.space.tried[[self.reference]])[1]
            excess = excess + mixture(mixing, weights, logs) - mixture(mixing, reference, logs)
        return np.asarray(excess)

    def forecast(self, values: Array, logs: Array, rows: int = 1) -> Array:
        """Give the excess of a new run, with its own noise and the uncertainty of the reference."""
        excess = self.excess(values, logs, rows)
        if rows == 1:
            return excess
        # A smooth curve says little of what lies past its end, so the error there grows with the distance.
        beyond = np.maximum(self.reach(values, logs).max(axis=-1, initial=1) - 1, 0)
        scale = np.hypot(self.noise(excess[:1]), self._typical_excess * beyond)
        level = np.einsum("...i,...i->...", self._levels[:rows, None], self._powers(logs))
        return np.asarray(excess + level + self._random[1][:rows] * scale)

    @cached_property
    def _reference_offsets(self) -> Array:
        run, curves = [self.reference], self._terms.split(self._random[0])[0]
        return self.settings.offsets(
            curves, self.space.split(self.space.tried[run])[0], self.space.tried_logs[run]
        )

    @cached_property
    def _typical_excess(self) -> float:
        return float(
            np.sqrt(
                np.average(self.excess(self.space.tried, self.space.tried_logs)[0] ** 2, weights=self.weights)
            )
        )

    @cached_property
    def _levels(self) -> Array:
        """How far each draw moves the loss at the reference, as coefficients of `_powers`.

        The law in N and D is fitted to the runs less their excess, so a draw that finds more excess in them
        puts that law lower. Without this, the usual inputs of a ladder would seem as unsure as any others.
        """
        space = self.space
        weights = self.weights / np.bincount(space.cell, self.weights)[space.cell]
        runs = np.searchsorted(np.cumsum(weights) / weights.sum(), (np.arange(64) + 0.5) / 64)
        excess = self.excess(space.tried[runs], space.tried_logs[runs], self.draws + 1)
        powers = self._powers(space.tried_logs[runs])
        return np.asarray(np.linalg.lstsq(powers, (excess[0] - excess).T, rcond=1e-3)[0].T)

    def _powers(self, logs: Array) -> Array:
        """Give a constant, and if a ladder goes beyond the sweeps the other terms of a quadratic."""
        if self.space.informs.all():
            return np.ones((*logs.shape[:-1], 1))
        x, y = logs[..., 0], logs[..., 1]
        return np.stack([x**0, x, y, x * x, x * y, y * y], axis=-1)

    def drift(self, logs: Array, rows: int = 1) -> Array:
        """Give the position of the centre of each setting's curve, or zero for one that does not drift."""
        return self.settings.drift(self._terms.split(self._random[0][:rows])[0], logs) * self.settings.drifts

    def follow(self, values: Array, start: Array, end: Array) -> Array:
        """Move inputs from one N and D to another, each given by its logs.

        Only settings that drift change.
        """
        settings, weights = self.space.split(values)
        if not any(self.settings.drifts):
            return values
        moved = self.settings.positions(settings) + (self.drift(end) - self.drift(start))
        moved = np.where(self.settings.drifts, self.settings.values(moved), settings)
        return np.concatenate([moved, weights + 0 * moved[..., :1]], axis=-1)

    def widened(self, factor: float) -> "Response":
        noise = Noise(factor * self.noise.least, factor * self.noise.growth)
        return replace(self, root=factor * self.root, noise=noise)

    @cached_property
    def tried_offsets(self) -> Array:
        """The lowest and the highest offset of each setting among the runs."""
        offsets = self.settings.positions(self.space.tried) - self.drift(self.space.tried_logs)[0]
        return np.array([offsets.min(axis=0), offsets.max(axis=0)])

    def reach(self, values: Array, logs: Array) -> Array:
        """Give `InputSpace.reach`, but with each setting's range moved along by its drift."""
        reach = self.space.reach(values) + 0 * logs[..., :1]
        if count := len(self.space.settings):
            offsets, (low, high) = self.settings.positions(values) - self.drift(logs), self.tried_offsets
            moved = np.abs(2 * (offsets - low) / np.maximum(high - low, 1e-9) - 1)
            reach = np.concatenate([moved, (reach + 0 * moved[..., :1])[..., count:]], axis=-1)
        return np.asarray(reach)


@dataclass(frozen=True)
class Terms:
    """The terms of one response, over one vector of parameters."""

    space: InputSpace
    settings: SettingsTerm

    @cached_property
    def mixture(self) -> MixtureTerm | None:
        weights = self.space.split(self.space.tried)[1]
        return MixtureTerm(tuple(weights.mean(axis=0)), tuple(self.space.ranges)) if weights.size else None

    @cached_property
    def groups(self) -> list[Group]:
        return [*self.settings.groups, *(self.mixture.groups if self.mixture else [])]

    @cached_property
    def _settings_width(self) -> int:
        return sum(group.size for group in self.settings.groups)

    def split(self, parameters: Array) -> tuple[Array, Array]:
        return parameters[..., : self._settings_width], parameters[..., self._settings_width :]

    def start(self, drift_rates: Array, detrended: Array) -> Array:
        curves = np.zeros(self._settings_width)
        curves[: 2 * drift_rates.size] = np.c_[drift_rates, 0 * drift_rates].ravel()
        weights = self.space.split(self.space.tried[self.space.informs])[1]
        return np.asarray(np.r_[curves, self.mixture.start(weights, detrended) if self.mixture else []])

    def linearized(self, parameters: Array) -> tuple[Array, Array]:
        space = self.space
        terms = (self.settings if space.settings else None, self.mixture)
        parts = [
            term.linearized(own, values, space.tried_logs)
            for term, own, values in zip(terms, self.split(parameters), space.split(space.tried), strict=True)
            if term
        ]
        nothing = np.zeros((len(space.tried), 0))
        return sum((part[0] for part in parts), nothing.sum(axis=1)), np.hstack(
            [nothing, *(part[1] for part in parts)]
        )
