"""Pools runs that lie close together, so that priors and draws cost the same however many runs there are."""

from dataclasses import dataclass

import numpy as np

from sl_tracker.fitting.sample import Sample
from sl_tracker.numerics import Array

MOST_CELLS = 48
# Runs whose N and D agree to within about this, in log, always share a cell.
_FINEST = 0.0317


@dataclass(frozen=True)
class Cells:
    """The cells of a grid in log N and log D that hold any runs.

    Attributes:
        of_point: The number of each point's cell.
        point_weights: How much each point counts.
        weights: Their sum in each cell.
        centres: A point at the weighted centre of each cell.
    """

    of_point: np.ndarray
    point_weights: Array
    weights: Array
    centres: Sample

    @classmethod
    def of(cls, sample: Sample, point_weights: Array) -> "Cells":
        cell = _places(np.log([sample.params, sample.tokens]))
        weights, first = (
            np.asarray(np.bincount(cell, point_weights), float),
            np.unique(cell, return_index=True)[1],
        )
        inputs = {
            name: np.exp(np.bincount(cell, point_weights * np.log(values)) / weights)
            for name, values in sample.inputs.items()
        }
        centres = Sample(inputs, sample.loss[first], np.arange(len(first)), sample.rows[first])
        return cls(cell, point_weights, weights, centres)

    def mean(self, values: Array) -> Array:
        return np.asarray(np.bincount(self.of_point, self.point_weights * values) / self.weights)

    def sums_by(self, group: np.ndarray, values: Array) -> Array:
        """Sum the points' values by `group`, in rows, and by cell, in columns."""
        shape = (int(group.max()) + 1, len(self.weights))
        sums = np.bincount(group * shape[1] + self.of_point, values, shape[0] * shape[1])
        return np.asarray(sums, float).reshape(shape)


def _places(logs: Array) -> np.ndarray:
    # The grid starts at the largest runs, so that units do not move it.
    distances, side = logs.max(axis=1, keepdims=True) - logs, _FINEST
    while True:
        column, row = np.rint(distances / side).astype(int)
        code = column * (row.max() + 1) + row
        if len(filled := np.unique(code)) <= MOST_CELLS:
            return np.asarray(np.searchsorted(filled, code))
        side *= max(1.1, (len(filled) / MOST_CELLS) ** 0.5)
