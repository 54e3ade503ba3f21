"""The plain fit of the literature: the least summed Huber loss, and its spread when trunks are resampled."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.fitting.cells import Cells
from sl_tracker.fitting.coordinates import Coordinates, coordinates_for
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.solver import Objective, Problem, solve
from sl_tracker.laws.forms import Law, law_named
from sl_tracker.numerics import Array

HUBER_DELTA = 1e-3
_KEPT_STARTS = 4
# This is the seed noise of a typical run, in log loss. It is used where the points are too few to show their
# own.
USUAL_NOISE = 0.01

# A point this many standard deviations from the law is an outlier, by the usual rule of thumb.
OUTLIER = 6
_TAIL_FREEDOM, _TAIL_SCALE = 4, 1.96 / 2.776


def plain_fits(
    sample: Sample, settings: FitSettings, parts: Sequence[Sample], chance_level: float | None = None
) -> list["Regression"]:
    """Fit the law to each of several parts of a sample, from scratch and in one batch."""
    form = coordinates_for(law_named(settings.law), sample, settings.pin, chance_level)
    raw, forms = settings.residuals == "raw", [form.on(part) for part in parts]
    problem = _problem(form, raw)
    included = np.array([np.isin(sample.rows, part.rows) for part in parts], float)

    def best_of(problem: Problem, starts: Array, steps: int, tolerance: float) -> tuple[Array, Array]:
        """`starts` is shaped (part, start, parameter), as the results are."""
        weights = np.repeat(included, starts.shape[1], axis=0)
        found, values = solve(problem, np.concatenate(starts), weights, steps=steps, tolerance=tolerance)
        return found.reshape(starts.shape), values.reshape(starts.shape[:2])

    starts = np.array([each.starts().take(range(_KEPT_STARTS), axis=0, mode="wrap") for each in forms])
    # Least squares finds each basin in a few steps, whereas the sharp Huber loss converges slowly.
    basins, _ = best_of(replace(problem, delta=np.inf), starts, 6, 1e-2)
    found, values = best_of(problem, np.hstack([basins, starts[:, :1]]), 3, 1e-2)
    if not np.isfinite(values.min(axis=1)).all():
        raise InputError(f"the {form.law.name} law gives no positive loss near its starting values")
    found, _ = best_of(problem, found[range(len(parts)), values.argmin(axis=1), None], 60, 2e-3)
    return [Regression(*each, raw) for each in zip(parts, forms, found[:, 0], strict=True)]


def plain_fit(sample: Sample, settings: FitSettings, chance_level: float | None = None) -> "Regression":
    return plain_fits(sample, settings, [sample], chance_level)[0]


def _problem(form: Coordinates, raw: bool) -> Problem:
    def residuals(parameters: Array) -> tuple[Array, Array]:
        fitted, jacobian = form.curve(parameters)
        observed = form.log_loss.astype(fitted.dtype)
        if not raw:
            return fitted - observed, jacobian
        return np.exp(fitted) - np.exp(observed), jacobian * np.exp(fitted)[:, None]

    return Problem(residuals, form.low, form.high, np.inf if raw else HUBER_DELTA)


class Regression:
    """One law fitted to one sample. `best` holds its parameters in the coordinates of `form`."""

    def __init__(self, sample: Sample, form: Coordinates, best: Array, raw: bool = False) -> None:
        self.sample, self.form, self.best, self.raw = sample, form, best, raw

    @cached_property
    def law(self) -> Law:
        return self.form.law

    def polished(self) -> "Regression":
        """Go the rest of the way to the optimum, near which the search stopped."""
        return Regression(self.sample, self.form, self._solve(steps=500)[0][0], self.raw)

    def _solve(self, steps: int) -> tuple[Array, Array]:
        weights = np.ones((1, len(self.sample)))
        return solve(_problem(self.form, self.raw), self.best[None], weights, steps=steps)

    def draws(self, count: int, random: np.random.Generator) -> Array:
        """Refit `count` times by the wild bootstrap, in which each trunk's residuals get a random factor.

        The factors are symmetric about zero, so the draws are centred on the best fit.
        """
        pull, stiffness = self._influence()
        cells, trunk = Cells.of(self.sample, stiffness), self.sample.trunk
        # The fit has absorbed a share of the noise, which is larger when points or trunks are few.
        by_point, by_trunk = (
            np.minimum([len(self.best) / len(trunk), 2 / (trunk.max() + 1)], 1) * self.noise**2
        )
        pulls, shares = (cells.sums_by(trunk, each) / cells.weights for each in (pull, stiffness))
        covariance = pulls.T @ pulls + by_trunk * shares.T @ shares
        covariance += np.diag(by_point * cells.mean(stiffness) / cells.weights)
        root = np.linalg.cholesky(covariance + 1e-9 * np.diag(covariance.diagonal()))

        form = self.form.on(cells.centres)
        form.log_loss = form.curve(self.best[None])[0][0]
        # The covariance is itself measured on few trunks, which makes the draws follow Student's t.
        normals = mirrored_normals(count, len(root), random)
        normals *= t_scales((count, 1), max(int(trunk.max()), _TAIL_FREEDOM), random)
        jitter = (normals @ root.T).astype(np.float32)
        problem = replace(_problem(form, raw=False), delta=np.inf, jitter=jitter)
        weights = np.broadcast_to(cells.weights.astype(np.float32), jitter.shape)
        return self.refit(problem, self.best, weights, random)

    def refit(self, problem: Objective, best: Array, weights: Array, random: np.random.Generator) -> Array:
        """Solve a batch of problems that are each a little different from the one that gave `best`."""
        start = np.tile(best, (len(weights), 1))
        if self.sample.on_one_line:
            # On one line many laws fit equally well, and draws that all started from one of them would agree
            # falsely.
            start = random.choice(self.form.starts(), len(weights))
        # The slowest draws are those in the tails, so stopping sooner would narrow the intervals.
        return solve(problem, start, weights, steps=60, tolerance=2e-3, is_rough=True)[0]

    def _influence(self) -> tuple[Array, Array]:
        """Give the first and second derivatives of each point's loss function in its log residual."""
        if self.raw:
            stiffness = np.exp(2 * self.form.log_loss)
            return stiffness * self.errors, stiffness
        # Resampling averages over the Huber loss's corner. Rounded to twice the noise, it gives about the
        # spread that refitting resampled trunks does.
        rounding = 1 + (self.errors / max(HUBER_DELTA, 2 * self.noise)) ** 2
        return self.errors / rounding**0.5, rounding**-1.5

    def predict(self, inputs: Mapping[str, Array]) -> Array:
        return self.law.loss(inputs, self.form.coefficients(self.best[None]))

    def scaled_up(self, row: int, factor: float, shifts: Array) -> Array:
        """Give the log losses of runs with `factor` times that row's compute.

        N and D grow alike, and then log N is raised by each of `shifts` and log D lowered.
        """
        half = factor**0.5
        growth = {
            "params": half * np.exp(shifts),
            "tokens": half / np.exp(shifts),
            "flops": factor + 0 * shifts,
        }
        return np.log(self.predict({name: self.sample.inputs[name][row] * by for name, by in growth.items()}))

    @cached_property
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
        return float(self._solve(steps=0)[1][0] * unit)


def mirrored_normals(count: int, width: int, random: np.random.Generator) -> Array:
    """Draw rows of normal numbers, each followed by its mirror image, so that chance tilts no interval."""
    half = random.standard_normal(((count + 1) // 2, width))
    return np.stack([half, -half], axis=1).reshape(-1, width)[:count]


def student_scales(shape: tuple[int, int], random: np.random.Generator) -> Array:
    """Draw factors that give mirrored normal numbers the heavier tails of real misses.

    The products follow Student's t, scaled so that 95% of them lie where 95% of the normal ones do.
    """
    return _TAIL_SCALE * t_scales(shape, _TAIL_FREEDOM, random)


def t_scales(shape: tuple[int, int], freedom: int, random: np.random.Generator) -> Array:
    half = random.chisquare(freedom, ((shape[0] + 1) // 2, shape[1])) / freedom
    return np.asarray(np.repeat(half**-0.5, 2, axis=0)[: shape[0]])


class Misfit(NamedTuple):
    """How much of the residuals is systematic, as a wrong form leaves them, and not noise."""

    # The share of the residual variance that a cubic in log N and log D explains beyond chance.
    share: float
    # The degrees of freedom that the cubic takes, and those that are left to measure the noise.
    used: int
    spare: int


def outlier_weights(regression: Regression) -> Array:
    """Weigh each point, from 1 for an ordinary one down towards 0 for a far outlier."""
    return np.asarray(1 / (1 + (regression.errors / (OUTLIER * regression.noise)) ** 4))


def measure_misfit(regression: Regression) -> Misfit:
    sample, trust = regression.sample, outlier_weights(regression)
    residuals, jacobian = regression.errors, regression.form.curve(regression.best[None])[1][0]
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
