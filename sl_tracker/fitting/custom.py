"""A user's law in the coordinates that the solver works in: the log of each coefficient over its start."""

from collections.abc import Mapping

import numpy as np

from sl_tracker.fitting.sample import Sample
from sl_tracker.laws.forms import Array, CustomLaw

_DIFFERENCE = 1e-7


class Custom:
    """Offers what `Family` offers, with the Jacobian by finite differences."""

    def __init__(self, law: CustomLaw, sample: Sample, pin: Mapping[str, float]) -> None:
        self.law, self.pin, self.variables = law, pin, sample.variables
        self.free = [name for name in law.coefficients if name not in pin]
        self.high = np.full(len(self.free), 60.0)
        self.low = -self.high
        self.unit = np.log(sample.loss).mean()
        self.log_loss = np.log(sample.loss) - self.unit

    def curve(self, parameters: Array) -> tuple[Array, Array]:
        width = len(self.free)
        nudged = parameters.astype(float)[:, None, :] + _DIFFERENCE * np.eye(width + 1, width, -1)
        columns = {name: value[..., None] for name, value in self.coefficients(nudged).items()}
        log_loss = np.log(self.law.loss(self.variables, columns)) - self.unit
        return log_loss[:, 0], (log_loss[:, 1:] - log_loss[:, :1]) / _DIFFERENCE

    def starts(self) -> Array:
        """The user's start, then the best of a fixed scatter around it."""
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
