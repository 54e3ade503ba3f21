"""The default fit: the coupled law, weighted towards the best runs, with priors that yield to clean data.

docs/method.md explains the method, and `python -m benchmarks.tune` chooses the constants.
"""

from dataclasses import dataclass, replace

import numpy as np

from sl_tracker.fitting.coordinates import ALPHA, BETA, A, B, E, FamilyCoordinates, K
from sl_tracker.fitting.regression import USUAL_NOISE, Regression, measure_misfit, outlier_weights
from sl_tracker.fitting.solver import Problem, solve
from sl_tracker.numerics import Array

# The priors are Student's t, whose pull weakens when the data contradict them.
_PRIOR_FREEDOM = 4
# At the centre of the data the logs of the law's two terms agree to within this. That is too wide to move a
# forecast, but it makes the draws scatter where the design cannot tell the terms apart.
_BALANCE_SPREAD = 3.0
# Draws take only half the spread of the priors that shape the forecast, because the perturbations already
# allow for the errors that those priors cause.
_DRAWN = np.array([0.5, 0.5, 0.5, 1, 1])

# The weights and the priors describe language models, whose log loss falls by 0.04 to 0.16 for each unit of
# log compute. At twice the steepest of those slopes the study is of another kind, and they keep half their
# strength.
_STEEP_SLOPE = 0.3


@dataclass(frozen=True)
class FitConstants:
    """The constants of the default fit.

    The tuner gives each field a column of candidates in place of a number.
    """

    # A point's weight is loss^-loss_tilt * tokens^token_tilt * params^size_tilt.
    loss_tilt: float = 7.9
    token_tilt: float = 0.49
    size_tilt: float = 0.26
    # The weights apply in full once this share of the residuals is systematic.
    full_tilt_at: float = 0.52
    # Residuals that are wholly systematic carry the evidence of this many independent points.
    misfit_points: float = 1.9
    # Even a faint misfit grows with extrapolation, so its size is raised to this power before it counts.
    misfit_power: float = 0.6
    # This pseudo-count pulls the systematic share of the residuals towards 1.
    pseudo_count: float = 3.0
    # These are the centres and spreads of the priors on k, on the exponent in compute, on E over the lowest
    # loss, and on alpha over beta. All spreads but the floor's are in logs.
    coupling: float = 0.58
    coupling_spread: float = 0.57
    exponent: float = 0.12
    exponent_spread: float = 0.74
    floor: float = 0.62
    floor_spread: float = 0.13
    ratio: float = 0.9
    ratio_spread: float = 0.51


@dataclass(frozen=True)
class Priors:
    """Weak, heavy-tailed priors on the shape of the coupled law, as a penalty for the solver.

    None depends on the units of N, D or the loss. There is a row of centres and spreads for each problem in
    the batch.
    """

    form: FamilyCoordinates
    lowest_loss: float
    centres: Array
    spreads: Array

    @classmethod
    def of(cls, form: FamilyCoordinates, lowest_loss: float, constants: FitConstants) -> "Priors":
        priors = (
            (np.log(constants.coupling), constants.coupling_spread),
            (np.log(constants.exponent), constants.exponent_spread),
            (constants.floor, constants.floor_spread),
            (np.log(constants.ratio), constants.ratio_spread),
            (0, _BALANCE_SPREAD),
        )
        centres, spreads = (np.column_stack(np.broadcast_arrays(*row)) for row in zip(*priors, strict=True))
        return cls(form, lowest_loss, centres, spreads)

    def scattered(self, count: int, random: np.random.Generator) -> "Priors":
        """Draw the centres from the priors themselves, so that draws differ wherever a prior decides."""
        centres = self.centres + self.spreads * _DRAWN * random.normal(size=(count, len(_DRAWN)))
        return replace(self, centres=centres, spreads=np.broadcast_to(self.spreads, centres.shape))

    def __call__(self, parameters: Array, rows: np.ndarray) -> tuple[Array, Array, Array]:
        features, jacobian = self._features(parameters)
        distance = (features - self.centres[rows]) / self.spreads[rows]
        jacobian /= self.spreads[rows][:, None, :]
        weighted = jacobian * ((_PRIOR_FREEDOM + 1) / (_PRIOR_FREEDOM + distance**2))[:, None, :]
        value = (_PRIOR_FREEDOM + 1) / 2 * np.log1p(distance**2 / _PRIOR_FREEDOM).sum(axis=1)
        return value, (weighted @ distance[:, :, None])[:, :, 0], weighted @ jacobian.transpose(0, 2, 1)

    def _features(self, parameters: Array) -> tuple[Array, Array]:
        floor, a, alpha, b, beta, k = self.form.coordinates(parameters).T
        both = alpha + beta
        features = [
            np.log(k),
            np.log(alpha * beta / both),
            floor / self.lowest_loss,
            np.log(alpha / beta),
            a - b,
        ]
        slopes = np.zeros((len(parameters), 6, len(features)))
        slopes[:, K, 0] = 1 / k
        slopes[:, ALPHA, 1], slopes[:, BETA, 1] = 1 / alpha - 1 / both, 1 / beta - 1 / both
        slopes[:, E, 2] = 1 / self.lowest_loss
        slopes[:, ALPHA, 3], slopes[:, BETA, 3] = 1 / alpha, -1 / beta
        slopes[:, A, 4], slopes[:, B, 4] = 1, -1
        return np.column_stack(features), self.form.basis @ slopes


class WeightedRegression(Regression):
    """The default fit. It starts from the plain fit, whose residuals show how well the form holds."""

    def __init__(self, plain: Regression, constants: FitConstants) -> None:
        assert isinstance(plain.form, FamilyCoordinates)
        self.sample, self.form, self.raw, self.best = plain.sample, plain.form, plain.raw, plain.best
        self.noise = plain.noise
        # Weights follow the fitted loss, so that a lucky or mistyped run does not earn itself more weight.
        fitted = plain.errors + self.form.log_loss
        systematic = measure_misfit(plain).shrunk_share(constants.pseudo_count)
        prior_strength = 1 / (1 + (_slope(plain, fitted) / _STEEP_SLOPE) ** 4)

        # Where the form is wrong, it should at least be right for the runs most like the large one: those
        # with low loss, many tokens and many parameters. Where it is right, all runs are equally informative.
        tilt = (
            constants.size_tilt * self.form.x
            + constants.token_tilt * self.form.y
            - constants.loss_tilt * fitted
        )
        tilt = np.atleast_2d(tilt * prior_strength * np.minimum(systematic / constants.full_tilt_at, 1))
        seeds = np.bincount(self.sample.cell)[self.sample.cell]
        shares = np.exp(tilt - tilt.max(axis=1, keepdims=True)) * outlier_weights(plain) / seeds
        shares /= shares.sum(axis=1, keepdims=True)

        squares = replace(plain.problem, delta=np.inf)
        start = np.tile(plain.best, (len(shares), 1))
        _, half_variance = solve(squares, start, shares, steps=15, tolerance=1e-3)
        misfit = self.shrink_noise(np.sqrt(2 * half_variance[:, None] * self.inflation))
        # Noise averages out over the points. A systematic error does not, however many points show it.
        wrong_form = USUAL_NOISE * (misfit / USUAL_NOISE) ** constants.misfit_power
        variance = misfit**2 * (shares**2).sum(axis=1, keepdims=True)
        variance = variance + wrong_form**2 * systematic / constants.misfit_points

        self.priors = Priors.of(self.form, float(np.exp(fitted.min())), constants)
        self.problem = replace(squares, penalty=self.priors)
        weights = shares / variance / prior_strength
        # There is one row for each candidate set of constants, and so just one outside the tuner.
        self.candidates, _ = solve(self.problem, start, weights, steps=40, tolerance=1e-5)
        self.best, self.weights = self.candidates[0], weights[0]

    def refit(self, problem: Problem, weights: Array, random: np.random.Generator) -> Array:
        problem = replace(problem, penalty=self.priors.scattered(len(weights), random))
        return solve(problem, np.tile(self.best, (len(weights), 1)), weights, steps=25, tolerance=1e-3)[0]


def _slope(plain: Regression, fitted: Array) -> float:
    """Measure how fast log loss falls with log compute at the best run, when N and D grow alike."""
    here, doubled = (plain.scaled_up(int(fitted.argmin()), factor) for factor in (1, 2))
    return float((here - doubled) / np.log(2))
