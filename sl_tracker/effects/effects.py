"""`Effects`: the factor by which the further inputs move a law's loss, for one loss or a weighted set."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from sl_tracker.effects.axes import Axis
from sl_tracker.effects.estimation import MIDDLE, fit_response
from sl_tracker.effects.evidence import Noise
from sl_tracker.effects.experts import Sparsity
from sl_tracker.effects.response import Response
from sl_tracker.effects.space import InputSpace
from sl_tracker.effects.terms import SettingsTerm
from sl_tracker.errors import InputError
from sl_tracker.numerics import Array

# One loss's share of a weighted set is uncertain by this part of the change that it makes beyond the runs.
_SHARE_DOUBT = 0.5


@dataclass(frozen=True, eq=False)
class Effects:
    """How far the inputs put the log loss above that of the reference inputs, at any N and D.

    `values` has a last axis in the order of `space.names`. Results are shaped (rows, runs): row 0 is the best
    fit, and the others are equally likely draws.

    Attributes:
        responses, weights: The response of each loss, and its weight in their mean.
        levels: For each loss, its log over that of the mean at its own reference, as a constant and the
            slopes in log N and log D, followed by the error of that.
        reference: The number of the run whose inputs the law in N and D describes.
        departures: Rows of log ND, from the middle of the runs, and of how far the log loss there lies above
            a law in one variable. They are part of the excess, so that tried sizes are forecast as measured.
    """

    space: InputSpace
    responses: Mapping[str, Response]
    weights: Array
    levels: Array
    reference: int
    sparsity: Sparsity | None = None
    departures: Array = field(default_factory=lambda: np.zeros((1, 2)))

    @classmethod
    def fit(
        cls,
        space: InputSpace,
        losses: Mapping[str, Array],
        weights: Array,
        sparsity: Sparsity | None = None,
        draws: int = 0,
        seed: int = 0,
    ) -> "Effects":
        """Fit each of the `losses`.

        The reference is the best run, or the usual dense one if there are experts.
        """
        responses = {name: fit_response(space, loss, draws, seed) for name, loss in losses.items()}
        logs = space.tried_logs
        adjusted = np.array(
            [np.log(losses[name]) - each.excess(space.tried, logs)[0] for name, each in responses.items()]
        )
        relative, design = adjusted - np.log(weights @ np.exp(adjusted)), np.c_[logs[:, 0] ** 0, logs[:, :2]]
        slopes = np.linalg.lstsq(design, relative.T, rcond=1e-3)[0]
        counts = np.bincount(space.cell)
        errors = [np.std(np.bincount(space.cell, left) / counts) for left in relative - (design @ slopes).T]
        effects = cls(space, responses, weights, np.c_[slopes.T, errors], 0, sparsity)
        excess = effects.excess(effects.follow(space.tried, logs, MIDDLE), MIDDLE)[0]
        reference = int(np.lexsort([excess, *effects._preferences()])[0])
        if len(responses) == 1:
            responses = {name: replace(each, reference=reference) for name, each in responses.items()}
        return replace(effects, responses=responses, reference=reference)

    def _preferences(self) -> list[Array]:
        """Rank the runs as references, by what matters more than their loss, with the weightiest key last.

        The law in N and D has its form from dense models, and the gain from experts fades on top of it.
        """
        if self.sparsity is None:
            return []
        space = self.space
        distance = np.abs(space.tried[:, space.names.index(self.sparsity.name)] - self.sparsity.dense)
        return (
            [distance]
            if any(self.main.settings.drifts)
            else [-np.bincount(space.recipe)[space.recipe], distance]
        )

    @cached_property
    def main(self) -> Response:
        """The response of the weightiest loss, whose rules say how the settings drift."""
        return list(self.responses.values())[int(self.weights.argmax())]

    def follow(self, values: Array, start: Array, end: Array) -> Array:
        return self.main.follow(values, start, end)

    def at_reference(self, logs: Array) -> Array:
        """Give the reference inputs at each N and D."""
        run = [self.reference]
        return self.follow(self.space.tried[run], self.space.tried_logs[run], logs)

    def arrange(self, given: Mapping[str, Array], count: int) -> Array:
        """Do as `InputSpace.arrange`, and refuse a sparsity that no model has."""
        if (sparsity := self.sparsity) and sparsity.name in given:
            values, (least, most) = given[sparsity.name], sparsity.domain
            if (wrong := values[(values < least) | (values > most)]).size:
                raise InputError(
                    f"{sparsity.name} lies between {least:g} and {most:g}, so it cannot be {wrong[0]:g}"
                )
        return self.space.arrange(given, count)

    def complete(self, values: Array, logs: Array) -> Array:
        """Give each input that is NaN its reference value. Free weights share what the others leave."""
        reference = np.broadcast_to(self.at_reference(logs), (1, *values.shape))[0]
        (settings, weights), (usual, mixture) = self.space.split(values), self.space.split(reference)
        free = np.where(np.isnan(weights), mixture + 1e-12, 0)
        left = self.space.varied_share - np.nansum(weights, axis=1, keepdims=True)
        shared = free * left / np.maximum(free.sum(axis=1, keepdims=True), 1e-300)
        return np.hstack(
            [np.where(np.isnan(settings), usual, settings), np.where(free > 0, shared.round(9), weights)]
        )

    def excess(self, values: Array, logs: Array, rows: int = 1) -> Array:
        """Give the excess that is expected, without a run's own noise."""
        return self._blend([each.excess(values, logs, rows) for each in self.responses.values()], logs)

    def forecast(self, values: Array, logs: Array, rows: int = 1) -> Array:
        """Give the excess of a new run."""
        return self._blend([each.forecast(values, logs, rows) for each in self.responses.values()], logs)

    def forecast_each(self, values: Array, logs: Array, rows: int = 1) -> dict[str, Array]:
        """Give the log of each loss in a new run, over the weighted loss at the reference."""
        levels, inside = self._levels(logs), logs[..., :2] - logs[..., 4:]
        errors = np.hypot(self.levels[:, 3], _SHARE_DOUBT * (levels - self._levels(inside)))
        normal, offset = (
            np.r_[0, np.random.RandomState(0).standard_normal(rows - 1)][:, None],
            self._offset(logs) - self._departure(logs),
        )
        return {
            name: each.forecast(values, logs, rows) + levels[..., at] + errors[..., at] * normal - offset
            for at, (name, each) in enumerate(self.responses.items())
        }

    def _levels(self, logs: Array) -> Array:
        levels = self.levels[:, 0] + logs[..., :2] @ self.levels[:, 1:3].T
        return np.asarray(levels - np.log(np.exp(levels) @ self.weights)[..., None])

    def _mean(self, excesses: list[Array], logs: Array) -> Array:
        return np.asarray(np.log(np.exp(np.stack(excesses, axis=-1) + self._levels(logs)) @ self.weights))

    def _offset(self, logs: Array) -> Array:
        """Give the weighted loss at the reference, over what it would be with each loss at its own."""
        return self._mean(
            [each.excess(self.at_reference(logs), logs) for each in self.responses.values()], logs
        )

    def _blend(self, excesses: list[Array], logs: Array) -> Array:
        mean = excesses[0] if len(excesses) == 1 else self._mean(excesses, logs) - self._offset(logs)
        return mean + self._departure(logs)

    def _departure(self, logs: Array) -> Array:
        return np.asarray(np.interp(logs[..., 0] + logs[..., 1], *self.departures.T))

    @cached_property
    def tried_excess(self) -> Array:
        """The best fit's excess for each run."""
        return np.asarray(self.excess(self.space.tried, self.space.tried_logs)[0])

    def reach(self, values: Array, logs: Array) -> Array:
        """Give each input's distance from the middle of its tried range, which moves along with a drift."""
        return self.main.reach(values, logs).reshape(values.shape)

    def record(self) -> dict[str, Any]:
        """Give the effects as the fit file holds them."""
        responses = {
            name: {key: getattr(each, key) for key in ("best", "reference", "weights", "draws", "seed")}
            | {"root": each.root[np.tril_indices(len(each.best))], "noise": asdict(each.noise)}
            | {
                "curves": {
                    key: getattr(each.settings, key) for key in ("shifts", "drifts", "centres", "spans")
                }
            }
            for name, each in self.responses.items()
        }
        own = {key: getattr(self, key) for key in ("weights", "levels", "reference", "departures")}
        return own | {
            "space": asdict(self.space),
            "responses": responses,
            "sparsity": self.sparsity and asdict(self.sparsity),
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Effects":
        """Read what `record` gave. A damaged one raises ValueError, KeyError, IndexError or TypeError."""
        given = record["space"]
        settings, domains, mixture = (
            tuple(map(str, given[key])) for key in ("settings", "domains", "mixture")
        )
        axes, held = tuple(Axis(**each) for each in given["axes"]), dict(given["held"])
        space = InputSpace(
            settings, domains, held, mixture, axes, _numbers(given["tried"]), _numbers(given["log_scales"])
        )
        responses = {}
        for name, each in record["responses"].items():
            best = _numbers(each["best"])
            root = np.zeros((len(best), len(best)))
            root[np.tril_indices(len(best))] = _numbers(each["root"])
            curves = SettingsTerm(axes, **{key: tuple(values) for key, values in each["curves"].items()})
            counts = int(each["draws"]), int(each["seed"])
            responses[name] = Response(
                space,
                curves,
                best,
                root,
                Noise(**each["noise"]),
                int(each["reference"]),
                _numbers(each["weights"]),
                *counts,
            )
        sparsity = record["sparsity"] and Sparsity(**record["sparsity"])
        effects = cls(
            space,
            responses,
            _numbers(record["weights"]),
            _numbers(record["levels"]),
            int(record["reference"]),
            sparsity,
            _numbers(record["departures"]),
        )
        _numbers(effects.tried_excess)
        return effects


def _numbers(given: Any) -> Array:
    if not np.isfinite(numbers := np.array(given, dtype=float)).all():
        raise ValueError("a number of the effects is missing")
    return numbers
