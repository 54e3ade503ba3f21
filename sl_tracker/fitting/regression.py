"""The literature's fit: the least summed Huber loss, and its spread when whole trunks are resampled."""

from dataclasses import replace

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.fitting.custom import Custom
from sl_tracker.fitting.family import Family
from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.settings import Settings
from sl_tracker.fitting.solver import Problem, solve
from sl_tracker.laws.forms import Array, FamilyLaw, law_named
from sl_tracker.progress import progress

HUBER_DELTA = 1e-3
_KEPT_STARTS = 6
# Residuals in one batch of draws, which bounds memory however many points there are.
_BATCH = 1_000_000


class Regression:
    """Solves for one law on one sample. Subclasses change the weights, the loss and the prior."""

    def __init__(self, sample: Sample, settings: Settings) -> None:
        law = law_named(settings.law)
        self.sample, self.raw = sample, settings.residuals == "raw"
        self.form = (Family if isinstance(law, FamilyLaw) else Custom)(law, sample, settings.pin)  # type: ignore[arg-type]
        self.weights = np.ones(len(sample))
        self.problem = Problem(
            self.residuals, self.form.low, self.form.high, np.inf if self.raw else HUBER_DELTA
        )
        self.best = self.find_best()

    def residuals(self, parameters: Array) -> tuple[Array, Array]:
        fitted, jacobian = self.form.curve(parameters)
        observed = self.form.log_loss.astype(fitted.dtype)
        if not self.raw:
            return fitted - observed, jacobian
        return np.exp(fitted) - np.exp(observed), jacobian * np.exp(fitted)[:, None]

    def find_best(self) -> Array:
        starts = self.promising_starts()
        # Least squares finds each valley in a few steps; the sharp Huber loss alone would creep.
        starts, _ = self.solve_from(
            replace(self.problem, delta=np.inf), starts[:_KEPT_STARTS], 25, 1e-4, starts[:2]
        )
        found, value = self.solve_from(self.problem, starts, 20, 1e-6)
        if not np.isfinite(value.min()):
            raise InputError(f"the {self.form.law.name} law gives no positive loss near its starting values")
        return self.solve_from(self.problem, found[[value.argmin()]], 500, 1e-10)[0][0]

    def promising_starts(self) -> Array:
        starts = self.form.starts()
        return starts[np.argsort(self.solve_from(self.problem, starts, 0, 0)[1], kind="stable")]

    def solve_from(
        self, problem: Problem, starts: Array, steps: int, tolerance: float, also: Array | None = None
    ) -> tuple[Array, Array]:
        weights = np.broadcast_to(self.weights, (len(starts), len(self.weights)))
        found, value = solve(problem, starts, weights, steps=steps, tolerance=tolerance)
        return (found if also is None else np.vstack([found, also])), value

    def draws(self, count: int, random: np.random.Generator) -> Array:
        """Refits with a random weight on each trunk. Unlike drawing trunks, this never loses a whole size."""
        stride = max(1, _BATCH // len(self.sample))
        batches = []
        for first in progress(range(0, count, stride), "resampling"):
            shape = (min(stride, count - first), self.sample.trunk.max() + 1)
            weights = random.standard_exponential(shape, dtype=np.float32)[:, self.sample.trunk]
            batches.append(self.refit(weights * self.weights.astype(np.float32), random))
        return np.vstack(batches)

    def refit(self, weights: Array, random: np.random.Generator) -> Array:
        start = np.tile(self.best, (len(weights), 1))
        # The best fit sits on a kink of the Huber loss; a rounder loss first lets each draw leave it.
        start, _ = solve(
            replace(self.problem, delta=max(self.problem.delta, self.scatter / 2)), start, weights, steps=3
        )
        return solve(self.problem, start, weights, steps=12, tolerance=2e-4)[0]

    @property
    def errors(self) -> Array:
        """Log of fitted over observed loss."""
        return np.asarray(self.form.curve(self.best[None])[0][0] - self.form.log_loss)

    @property
    def scatter(self) -> float:
        """A standard deviation of the errors that outliers do not inflate."""
        return float(1.48 * np.median(np.abs(self.errors)))

    @property
    def objective(self) -> float:
        unit = np.exp(2 * np.log(self.sample.loss).mean()) if self.raw else 1
        return float(self.solve_from(self.problem, self.best[None], 0, 0)[1][0] * unit)
