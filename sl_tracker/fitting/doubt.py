"""How much wider than resampling the interval must be: a wrong form, and a new run's own noise."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sl_tracker.fitting.constants import Doubts
from sl_tracker.fitting.regression import Regression
from sl_tracker.laws.forms import Array

# Rival forms are compared at this many times the best run's compute.
_PROBE_REACH = 30
# Progress smaller than this is lost in noise, so a miss is never measured against less.
_LEAST_PROGRESS = 0.05
# Misses have heavier tails than a normal distribution.
_FREEDOM = 5


@dataclass(frozen=True)
class Evidence:
    """What a study shows of its law's reliability. `backtests` and `rivals` are misses over progress."""

    pattern: float
    backtests: float
    rivals: float
    # The log loss scatters by `scatter` at the frontier, and by `growth` more for each unit above it.
    scatter: float
    growth: float
    frontier: float

    @classmethod
    def of(
        cls, fit: Regression, rivals: Sequence[Regression], backtests: pd.DataFrame, pattern: float
    ) -> "Evidence":
        errors = fit.errors
        fitted = np.log(fit.sample.loss) + errors
        above = fitted - fitted.min()
        near = above <= np.quantile(above, min(1.0, max(0.35, 12 / len(above))))
        # Outliers count, but no further than it takes to show that they exist.
        squares = np.minimum(errors**2, (4 * max(fit.noise, np.quantile(np.abs(errors), 0.8))) ** 2)
        cells = fit.sample.cell.max() + 1
        squares *= cells / max(cells - len(fit.best), 1)
        scatter = float(fit.credible(np.sqrt(squares[near].mean())))
        growth = np.sqrt(max((squares - scatter**2).sum(), 0) / max(above @ above, _LEAST_PROGRESS**2))
        misses, progress = (backtests[name].to_numpy(float) for name in ("error", "progress"))
        backtested = np.sqrt(
            np.maximum(misses**2 - scatter**2, 0).sum() / (progress @ progress + _LEAST_PROGRESS**2)
        )
        frontier = float(np.exp(fitted.min()))
        disagreement = _disagreement(fit, rivals, int(fitted.argmin()), frontier)
        return cls(pattern, float(backtested), disagreement, scatter, float(growth), frontier)

    def spread(self, doubts: Doubts) -> float:
        """The standard deviation of the log of the progress that a run will really make."""
        parts = (doubts.pattern**2 * self.pattern, (doubts.backtests * self.backtests) ** 2)
        return float(np.sqrt(doubts.always**2 + sum(parts) + (doubts.rivals * self.rivals) ** 2))

    def bends(self, doubts: Doubts, count: int, random: np.random.Generator) -> dict[str, Array]:
        """The `shift`, `gain` and `lag` of a surface with `count` draws."""
        # Each draw has its mirror image, so that chance does not tilt the interval.
        half = random.standard_t(_FREEDOM, size=(3, (count + 1) // 2))
        shift, gain, lag = np.hstack([np.zeros((3, 1)), half, -half])[:, : count + 1]
        return {
            "shift": doubts.scatter * self.scatter * shift,
            "gain": np.exp(np.clip(self.spread(doubts) * gain, -2, 2)),
            "lag": np.exp(np.clip(self.growth * lag, -2, 2)),
        }


def _disagreement(fit: Regression, rivals: Sequence[Regression], best_run: int, frontier: float) -> float:
    powers = {"N": 0.5, "D": 0.5, "C": 1.0}
    probe = {
        name: fit.sample.variables[name][[best_run]] * _PROBE_REACH**power for name, power in powers.items()
    }
    own = np.log(fit.predict(probe)[0])
    # A rival that fits the points much worse has been refuted by them.
    gaps = [abs(np.log(rival.predict(probe)[0]) - own) * min(fit.noise / rival.noise, 1) for rival in rivals]
    return float(max(gaps, default=0) / max(np.log(frontier) - own, _LEAST_PROGRESS))
