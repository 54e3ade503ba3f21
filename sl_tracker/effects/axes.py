"""The scale on which a numeric setting acts, such as the logarithm for a learning rate."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sl_tracker.numerics import Array, LeastSquares

Transform = Callable[[Array], Array]

# Each scale has its transform and the inverse. "tail" suits a value that nears 1, as a momentum does, and
# "asinh" is a logarithm that passes through zero.
_SCALES: dict[str, tuple[Transform, Transform]] = {
    "log": (np.log, np.exp),
    "tail": (lambda x: -np.log1p(-x), lambda z: -np.expm1(-z)),
    "asinh": (np.arcsinh, np.sinh),
    "linear": (np.asarray, np.asarray),
}
# Most settings act by their ratios, so the linear scale must be this much better than another to win.
_AGAINST_LINEAR = 2.5
# Below these, a misfit in log loss and an unevenness in position are no reason to prefer one scale.
_LEAST_MISFIT, _LEAST_UNEVENNESS = 0.001, 0.05


@dataclass(frozen=True)
class Axis:
    """Maps a setting's values to positions, which run from -1 to 1 over the values that were tried.

    Attributes:
        scale: The name of the transform, which is applied to the value divided by `unit`.
        lowest, highest: The range that was tried.
        is_whole: Whether every value tried was a whole number.
    """

    scale: str
    unit: float
    lowest: float
    highest: float
    is_whole: bool

    @classmethod
    def of(cls, values: Array, log_scales: Array, log_loss: Array) -> "Axis":
        """Choose the scale on which the loss is nearest to a parabola, and the values are most evenly spaced.

        The spacing shows how the values were chosen, and decides where they are too few to show a shape.
        """
        tried = np.unique(values)
        ends = float(tried[0]), float(tried[-1]), bool((tried % 1 == 0).all())
        axes = [cls("log", 1.0, *ends) if tried[0] > 0 else cls("asinh", _least_size(tried), *ends)]
        axes.append(cls("linear", 1.0, *ends))
        if tried[0] >= 0 and 0.5 < tried[-1] < 1:
            axes.append(cls("tail", 1.0, *ends))

        x, y = (log_scales - log_scales.mean(axis=0)).T

        def awkwardness(axis: Axis) -> float:
            gaps, z = axis.position(tried) - np.linspace(-1, 1, len(tried)), axis.position(values)
            columns = np.column_stack([x, y, x * x, x * y, y * y, z, z * z, z * x, z * y])
            misfit = LeastSquares(columns, log_loss).sum_of_squares / len(values) + _LEAST_MISFIT**2
            unevenness = np.sqrt(np.mean(gaps**2)) + _LEAST_UNEVENNESS
            return float(misfit**2 * unevenness * (_AGAINST_LINEAR if axis.scale == "linear" else 1))

        return min(axes, key=awkwardness)

    @property
    def is_switch(self) -> bool:
        return (self.lowest, self.highest, self.is_whole) == (0, 1, True)

    @property
    def half_range(self) -> float:
        return float(self._forward(self.highest) - self._forward(self.lowest)) / 2

    def position(self, values: Array) -> Array:
        """Give each value's position, which is not finite for a value that the scale does not have."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray((self._forward(values) - self._forward(self.lowest)) / self.half_range - 1)

    def value(self, positions: Array) -> Array:
        """Give the value at each position. A setting that was never negative does not become so."""
        transformed = (positions + 1) * self.half_range + self._forward(self.lowest)
        values = self.unit * _SCALES[self.scale][1](np.clip(transformed, -700, 700))
        return np.asarray(np.maximum(values, 0) if self.lowest >= 0 else values)

    def _forward(self, values: Array | float) -> Array:
        return _SCALES[self.scale][0](np.asarray(values) / self.unit)


def _least_size(values: Array) -> float:
    return float(np.abs(values[values != 0]).min())
