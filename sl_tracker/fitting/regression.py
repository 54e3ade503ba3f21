"""The plain fit of the literature: the least summed Huber loss, and its spread when trunks are resampled."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.fitting.coordinates import coordinates_for
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.solver import Problem, solve
from sl_tracker.laws.forms import law_named
from sl_tracker.numerics import Array
from sl_tracker.progress import progress

HUBER_DELTA = 1e-3
_KEPT_STARTS = 4
_NEGLIGIBLE_SHARE = 0.05
# A batch of draws holds this many residuals, which bounds memory however many points there are.
_BATCH = 1_000_000
# This is the seed noise of a typical run, in log loss. It is used where the points are too few to show their
# own.
USUAL_NOISE = 0.01

# A point this many standard deviations from the law is an outlier, by the usual rule of thumb.
OUTLIER = 6


class Regression:
    """One law fitted to one sample, with the same weight on every point."""

    def __init__(self, sample: Sample, settings: FitSettings) -> None:
        law = law_named(settings.law)
        self.sample, self.raw = sample, settings.residuals == "raw"
        self.form = coordinates_for(law, sample, settings.pin)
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
        # Least squares finds each basin in a few steps, whereas the sharp Huber loss converges slowly.
        basins, _ = self._solve(replace(self.problem, delta=np.inf), starts, 6, 1e-2)
        found, value = self._solve(self.problem, np.vstack([basins, starts[0]]), 3, 1e-2)
        if not np.isfinite(value.min()):
            raise InputError(f"the {self.form.law.name} law gives no positive loss near its starting values")
        return np.asarray(self._solve(self.problem, found[[value.argmin()]], 60, 2e-3)[0][0])

    def polish(self) -> None:
        """Go the rest of the way to the optimum, near which the search stopped."""
        self.best = self._solve(self.problem, self.best[None], 500, 1e-9)[0][0]

    def _solve(self, problem: Problem, starts: Array, steps: int, tolerance: float) -> tuple[Array, Array]:
        weights = np.broadcast_to(self.weights, (len(starts), len(self.weights)))
        return solve(problem, starts, weights, steps=steps, tolerance=tolerance)

    def draws(self, count: int, random: np.random.Generator) -> Array:
        """Refit `count` times with a random weight on each trunk, which is the Bayesian bootstrap.

        Unlike drawing trunks with replacement, it never loses a whole size.
        """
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
        """Draw noise to add to the residuals, in place of the share of it that the fit absorbed.

        That share is larger when there are few points or few trunks.
        """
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
            # On one line many laws fit equally well, and draws that all started from one of them would agree
            # falsely.
            start = random.choice(self.form.starts(), len(weights))
        # The best fit sits on a kink of the Huber loss. A first pass with a smoother loss lets each draw
        # leave it.
        rounder = replace(problem, delta=max(problem.delta, self.noise))
        start, _ = solve(rounder, start, weights, steps=40, tolerance=1.5e-3)
        return solve(problem, start, weights, steps=40, tolerance=3e-4)[0]

    def predict(self, inputs: Mapping[str, Array]) -> Array:
        return self.form.law.loss(inputs, self.form.coefficients(self.best[None]))

    def scaled_up(self, row: int, factor: float) -> float:
        """Give the log loss of a run with `factor` times that row's compute, split evenly between N and D."""
        growth = {"params": factor**0.5, "tokens": factor**0.5, "flops": factor}
        run = {name: values[[row]] * growth.get(name, 1) for name, values in self.sample.inputs.items()}
        return float(np.log(self.predict(run)[0]))

    @property
    def errors(self) -> Array:
        """The log of the fitted loss over the observed loss, for each point."""
        return np.asarray(self.form.curve(self.best[None])[0][0] - self.form.log_loss)

    @cached_property
    def noise(self) -> float:
        """The standard deviation of the errors, not inflated by outliers."""
        # This fit passes through about as many points as it has parameters, so their errors are skipped.
        spare = np.sort(np.abs(self.errors))[min(len(self.best), len(self.sample) - 1) :]
        return float(self.shrink_noise(1.48 * np.median(spare)))

    @property
    def freedom(self) -> int:
        return max(int(self.sample.cell.max()) + 1 - len(self.best), 0)

    @property
    def inflation(self) -> float:
        """The factor on squared errors that allows for the parameters fitted."""
        return (self.freedom + len(self.best)) / max(self.freedom, 1)

    def shrink_noise(self, measured: Array) -> Array:
        """Pull a measured noise towards the usual one, the more so the fewer points measured it."""
        freedom = self.freedom
        return np.asarray(
            (measured + 1e-12) ** (freedom / (freedom + 1)) * USUAL_NOISE ** (1 / (freedom + 1))
        )

    @property
    def objective(self) -> float:
        unit = np.exp(2 * np.log(self.sample.loss).mean()) if self.raw else 1
        return float(self._solve(self.problem, self.best[None], 0, 0)[1][0] * unit)


class Misfit(NamedTuple):
    """How much of the residuals is systematic, as a wrong form leaves them, and not noise."""

    # The share of the residual variance that a cubic in log N and log D explains beyond chance.
    share: float
    # The degrees of freedom that the cubic takes, and those that are left to measure the noise.
    used: int
    spare: int

    def shrunk_share(self, pseudo_count: float) -> Array:
        """Give the share, pulled towards 1 by a pseudo-count, since few points cannot show it to be low."""
        return np.asarray((self.share * self.spare + pseudo_count) / (self.spare + pseudo_count))


def outlier_weights(regression: Regression) -> Array:
    """Weigh each point, from 1 for an ordinary one down towards 0 for a far outlier."""
    return np.asarray(1 / (1 + (regression.errors / (OUTLIER * regression.noise)) ** 4))


def measure_misfit(regression: Regression) -> Misfit:
    sample, trust = regression.sample, outlier_weights(regression)
    residuals, jacobian = (part[0] for part in regression.residuals(regression.best[None]))
    logs = np.log([sample.params, sample.tokens])
    x, y = logs - logs.mean(axis=1, keepdims=True)
    cubic = [x**i * y**j for i in range(4) for j in range(4 - i)]
    # What a further step of the law itself could remove is not misfit, so it is taken out of both sums.
    (law_left, law_rank), (left, rank) = (
        _unexplained(residuals * np.sqrt(trust), columns * np.sqrt(trust))
        for columns in (jacobian, np.vstack([jacobian, cubic]))
    )
    spare = len(sample) - rank
    if spare < 1 or law_left <= 0:
        return Misfit(0.0, rank - law_rank, max(spare, 0))
    return Misfit(
        max(1 - (left / spare) / (law_left / (len(sample) - law_rank)), 0.0), rank - law_rank, spare
    )


def _unexplained(values: Array, columns: Array) -> tuple[float, int]:
    design = (columns / (np.linalg.norm(columns, axis=1, keepdims=True) + 1e-300)).T
    weights, _, rank, _ = np.linalg.lstsq(design, values, rcond=3e-4)
    return float(((values - design @ weights) ** 2).sum()), int(rank)
