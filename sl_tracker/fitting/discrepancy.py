"""How real runs depart from the law: a Gaussian process for the residuals of the default fit.

The residuals have three parts, and docs/method.md gives the reasons for each:

    noise         independent from run to run, of a size that the study shows
    misfit        smooth in log N and log D and larger at high losses, of a size that the study shows
    inefficiency  smooth changes in what a parameter and a token are worth, larger in small and short runs, of
                  a size that is learnt across studies, as one study cannot tell it from the law's curvature
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sl_tracker.fitting.cells import Cells
from sl_tracker.fitting.coordinates import FamilyCoordinates
from sl_tracker.fitting.regression import Regression, outlier_weights
from sl_tracker.numerics import Array

# These are the centres and the spreads, in log, of wide priors on the sizes of the noise and of the misfit.
_NOISE, _NOISE_SPREAD = 0.004, 1.0
_MISFIT, _MISFIT_SPREAD = 0.004, 1.5
# No table is more exact than this, and the limit keeps the covariance invertible.
_LEAST_NOISE = 1e-7
# The misfit is tried at these multiples of the noise. The first is a law with no misfit.
_RATIOS = np.append(0, np.exp(np.linspace(-4, 4, 11)))
# A point whose misfit is this many times that of the best run, in log, already counts for nothing.
_IGNORED = 7


@dataclass(frozen=True)
class PooledRuns:
    """A study's runs, pooled into cells.

    Attributes:
        form: The law at the cells' centres. A cell's loss is the plain fit's plus its runs' mean residual.
        plain: The plain fit's parameters. The law is taken to be linear about them.
        runs: The number of runs in each cell, less what outliers have lost of their weight.
        scatter, freedom: The summed squares of the residuals within cells, and their degrees of freedom.
    """

    form: FamilyCoordinates
    plain: Array
    runs: Array
    scatter: float
    freedom: int

    @classmethod
    def of(cls, plain: Regression) -> "PooledRuns":
        cells = Cells.of(plain.sample, outlier_weights(plain))
        form, mean = plain.form.on(cells.centres), cells.mean(plain.errors)
        assert isinstance(form, FamilyCoordinates)
        form.log_loss = form.curve(plain.best[None])[0][0] - mean
        scatter = float(cells.point_weights @ (plain.errors - mean[cells.of_point]) ** 2)
        return cls(form, plain.best, cells.weights, scatter, len(plain.sample) - len(mean))


class Covariance(NamedTuple):
    """One account of the residuals.

    Attributes:
        whiten: The matrix that turns the cells' residuals into independent ones of variance 1.
        log_density: The part of the log likelihood that does not depend on the law's coefficients.
    """

    whiten: Array
    log_density: float

    @classmethod
    def of(cls, cells: PooledRuns, noise: float, smooth: Array | None = None) -> "Covariance":
        variance = noise**2 / cells.runs
        if smooth is None:
            whiten = np.diag(variance**-0.5)
        else:
            whiten = np.linalg.inv(np.linalg.cholesky(smooth + np.diag(variance + 1e-10 * smooth.diagonal())))
        within = cells.freedom * np.log(noise) + cells.scatter / noise**2 / 2
        return cls(whiten, float(np.log(whiten.diagonal()).sum() - within))


@dataclass(frozen=True)
class DiscrepancyConstants:
    """The shape of the process. `python -m benchmarks.tune` chooses these."""

    # Residuals are alike over this distance in log N and log D.
    length: float = 1.02
    # The misfit is in proportion to the loss raised to this power.
    misfit_power: float = 4.63
    # Inefficiency moves log N and log D by this much in the largest runs, and by more in smaller ones: in
    # proportion to 1/N and 1/D raised to `inefficiency_power`.
    inefficiency: float = 0.0135
    inefficiency_power: float = 0.891


def covariances(cells: PooledRuns, constants: DiscrepancyConstants) -> tuple[Covariance, Covariance]:
    """Give the covariance of a law that is exact, and that of a law with misfit and inefficiency."""
    form = cells.form
    fitted, jacobian = (part[0] for part in form.curve(cells.plain[None]))
    unsaturated, passed_on, *slopes = form.local_shape(cells.plain)
    alike = [np.exp(-0.5 * ((axis[:, None] - axis) / constants.length) ** 2) for axis in (form.x, form.y)]

    above = constants.misfit_power * (unsaturated - unsaturated.min())
    growth = np.exp(np.minimum(above, _IGNORED)) * passed_on / passed_on.max()
    misfit_shape = np.outer(growth, growth) * alike[0] * alike[1]
    exact_noise, noise, misfit = _sizes(cells, misfit_shape, jacobian.T, form.log_loss - fitted)

    smooth = misfit**2 * misfit_shape
    for axis, slope, correlation in zip((form.x, form.y), slopes, alike, strict=True):
        distance = np.minimum(constants.inefficiency_power * (axis.max() - axis), 2 * _IGNORED)
        inefficiency = constants.inefficiency * np.exp(distance) * slope * passed_on
        smooth += np.outer(inefficiency, inefficiency) * correlation
    return Covariance.of(cells, exact_noise), Covariance.of(cells, noise, smooth)


def _sizes(
    cells: PooledRuns, misfit_shape: Array, jacobian: Array, residuals: Array
) -> tuple[float, float, float]:
    """Estimate the noise of an exact law, then the noise and the misfit of one that is not.

    This is restricted maximum likelihood with priors: what the law could absorb is integrated out.
    """
    root = np.sqrt(cells.runs)
    powers, directions = np.linalg.eigh(misfit_shape * np.outer(root, root))
    columns = (directions.T * root) @ np.column_stack([jacobian, residuals])
    precision = 1 / (1 + _RATIOS[:, None] ** 2 * powers.clip(0))
    gram = (columns.T * precision[:, None, :]) @ columns
    normal, right = gram[:, :-1, :-1] + 1e-6 * np.eye(jacobian.shape[1]), gram[:, :-1, -1:]
    absorbed = (right * np.linalg.solve(normal, right)).sum(axis=(1, 2))
    squares = (gram[:, -1, -1] - absorbed).clip(0) + cells.scatter
    spare = max(len(residuals) + cells.freedom - jacobian.shape[1], 0)
    # The likelihood of the log noise is nearly normal, with a precision of two for each spare point.
    measured, prior = np.log(squares / max(spare, 1) + _LEAST_NOISE**2) / 2, _NOISE_SPREAD**-2
    noise = (2 * spare * measured + prior * np.log(_NOISE)) / (2 * spare + prior)
    misfit = noise[1:] + np.log(_RATIOS[1:])
    score = (np.log(precision).sum(axis=1) - np.linalg.slogdet(normal)[1]) / 2 - spare * noise
    score -= squares / np.exp(2 * noise) / 2 + prior * (noise - np.log(_NOISE)) ** 2 / 2
    score = score[1:] - ((misfit - np.log(_MISFIT)) / _MISFIT_SPREAD) ** 2 / 2
    chances = np.exp(score - np.logaddexp.reduce(score))
    return float(np.exp(noise[0])), float(np.exp(chances @ noise[1:])), float(np.exp(chances @ misfit))
