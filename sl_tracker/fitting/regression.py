"""The literature's fit: the least summed Huber loss, and its spread when whole trunks are resampled."""

from dataclasses import replace
from functools import cached_property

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
_KEPT_STARTS = 4
_NEGLIGIBLE_SHARE = 0.05
# Residuals in one batch of draws, which bounds memory however many points there are.
_BATCH = 1_000_000
# Seed noise of a typical run, in log loss. It stands in where the points are too few to show their own.
USUAL_NOISE = 0.01


class Regression:
    """One law fitted to one sample, every point alike."""

    def __init__(self, sample: Sample, settings: Settings) -> None:
        law = law_named(settings.law)
        self.sample, self.raw = sample, settings.residuals == "raw"
        self.form = (
            Family(law, sample, settings.pin)
            if isinstance(law, FamilyLaw)
            else Custom(law, sample, settings.pin)
        )
        self.weights: Array = np.ones(len(sample))
        self.problem = Problem(
            self.residuals, self.form.low, self.form.high, np.inf if self.raw else HUBER_DELTA
        )
        self.best = self._search()

    def residuals(self, parameters: Array) -> tuple[Array, Array]:
        fitted, jacobian = self.form.curve(parameters)
        observed = self.form.log_loss.astype(fitted.dtype)
        if not self.raw:
            return fitted - observed, jacobian
        return np.exp(fitted) - np.exp(observed), jacobian * np.exp(fitted)[:, None]

    def _search(self) -> Array:
        starts = self.form.starts()[:_KEPT_STARTS]
        # Least squares finds each valley in a few steps; the sharp Huber loss alone would creep.
        valleys, _ = self._solve(replace(self.problem, delta=np.inf), starts, 6, 1e-2)
        found, value = self._solve(self.problem, np.vstack([valleys, starts[0]]), 3, 1e-2)
        if not np.isfinite(value.min()):
            raise InputError(f"the {self.form.law.name} law gives no positive loss near its starting values")
        return np.asarray(self._solve(self.problem, found[[value.argmin()]], 60, 2e-3)[0][0])

    def polish(self, tolerance: float = 1e-9) -> None:
        """The search stops near the optimum; this goes the rest of the way."""
        self.best = self._solve(self.problem, self.best[None], 500, tolerance)[0][0]

    def _solve(self, problem: Problem, starts: Array, steps: int, tolerance: float) -> tuple[Array, Array]:
        weights = np.broadcast_to(self.weights, (len(starts), len(self.weights)))
        return solve(problem, starts, weights, steps=steps, tolerance=tolerance)

    def draws(self, count: int, random: np.random.Generator) -> Array:
        """Refits with a random weight on each trunk. Unlike drawing trunks, this never loses a whole size."""
        trunk = self.sample.trunk
        stride = max(1, _BATCH // len(trunk))
        batches = []
        for first in progress(range(0, count, stride), "resampling"):
            shape = (min(stride, count - first), int(trunk.max()) + 1)
            weights = random.standard_exponential(shape, dtype=np.float32).take(trunk, axis=1)
            problem = replace(self.problem, jitter=self._jitter(shape, random))
            batches.append(self.refit(problem, weights * self.weights.astype(np.float32), random))
        return np.vstack(batches)

    def _jitter(self, shape: tuple[int, int], random: np.random.Generator) -> Array | None:
        """A fit absorbs some of the noise, the more so with few points or trunks. This puts that back."""
        (size, trunks), trunk = shape, self.sample.trunk
        absorbed = np.minimum([len(self.best) / len(trunk), 2 / trunks], 1)
        if absorbed.sum() < _NEGLIGIBLE_SHARE:
            return None
        by_point, by_trunk = (self.noise * np.sqrt(absorbed)).astype(np.float32)
        shared = by_trunk * random.standard_normal(shape, dtype=np.float32).take(trunk, axis=1)
        return np.asarray(shared + by_point * random.standard_normal((size, len(trunk)), dtype=np.float32))

    def refit(self, problem: Problem, weights: Array, random: np.random.Generator) -> Array:
        start = np.tile(self.best, (len(weights), 1))
        if self.sample.on_one_line:
            # Many laws then fit alike, and draws that all started from one of them would agree falsely.
            start = random.choice(self.form.starts(), len(weights))
        # The best fit sits on a kink of the Huber loss; a rounder loss first lets each draw leave it.
        rounder = replace(problem, delta=max(problem.delta, self.noise))
        start, _ = solve(rounder, start, weights, steps=40, tolerance=1.5e-3)
        return solve(problem, start, weights, steps=40, tolerance=3e-4)[0]

    def predict(self, variables: dict[str, Array]) -> Array:
        return self.form.law.loss(variables, self.form.coefficients(self.best[None]))

    def beyond(self, row: int, factor: float) -> float:
        """The log loss of a run with `factor` times that row's compute, split evenly between N and D."""
        powers = {"N": 0.5, "D": 0.5, "C": 1.0}
        run = {name: values[[row]] * factor ** powers[name] for name, values in self.sample.variables.items()}
        return float(np.log(self.predict(run)[0]))

    @property
    def errors(self) -> Array:
        """Log of fitted over observed loss."""
        return np.asarray(self.form.curve(self.best[None])[0][0] - self.form.log_loss)

    @cached_property
    def noise(self) -> float:
        """The standard deviation of the errors, not inflated by outliers."""
        # This fit passes through about as many points as it has parameters, so those tell nothing.
        spare = np.sort(np.abs(self.errors))[min(len(self.best), len(self.sample) - 1) :]
        return float(self.credible(1.48 * np.median(spare)))

    @property
    def freedom(self) -> int:
        return max(int(self.sample.cell.max()) + 1 - len(self.best), 0)

    @property
    def inflation(self) -> float:
        """What squared errors are multiplied by to allow for the parameters fitted."""
        return (self.freedom + len(self.best)) / max(self.freedom, 1)

    def credible(self, measured: Array) -> Array:
        """A measured noise, drawn towards the usual one as the points leave less freedom to measure it."""
        freedom = self.freedom
        return np.asarray(
            (measured + 1e-12) ** (freedom / (freedom + 1)) * USUAL_NOISE ** (1 / (freedom + 1))
        )

    @property
    def objective(self) -> float:
        unit = np.exp(2 * np.log(self.sample.loss).mean()) if self.raw else 1
        return float(self._solve(self.problem, self.best[None], 0, 0)[1][0] * unit)
