"""The default fit: the coupled law, weighted towards the best runs, with priors that yield to clean data."""

from dataclasses import replace

import numpy as np

from sl_tracker.fitting.constants import Beliefs
from sl_tracker.fitting.family import Family
from sl_tracker.fitting.pattern import find_pattern, trust_in
from sl_tracker.fitting.priors import Priors
from sl_tracker.fitting.regression import USUAL_NOISE, Regression
from sl_tracker.fitting.solver import Problem, solve
from sl_tracker.laws.forms import Array

# The tilt and the priors describe language models, whose log loss falls by 0.04 to 0.16 for each unit of log
# compute. At twice the steepest of those, the study is of another kind, and they keep half their force.
_FOREIGN_SLOPE = 0.3


class Informed(Regression):
    """Starts from the plain fit of the same law, whose residuals say how far the form can be believed."""

    def __init__(self, plain: Regression, beliefs: Beliefs) -> None:
        assert isinstance(plain.form, Family)
        self.sample, self.form, self.raw, self.best = plain.sample, plain.form, plain.raw, plain.best
        self.noise = plain.noise
        # Fitted losses, so that a lucky or mistyped run does not earn itself more weight.
        fitted = plain.errors + self.form.log_loss
        pattern = find_pattern(plain).presumed(beliefs.presumption)
        familiar = 1 / (1 + (_slope(plain, fitted) / _FOREIGN_SLOPE) ** 4)

        # Where the form is wrong, it should be right for the runs most like the large one: those with low
        # loss, many tokens and many parameters. Where it is right, all runs tell equally much.
        tilt = beliefs.size_tilt * self.form.x + beliefs.token_tilt * self.form.y - beliefs.loss_tilt * fitted
        tilt = np.atleast_2d(tilt * familiar * np.minimum(pattern / beliefs.full_tilt_at, 1))
        seeds = np.bincount(self.sample.cell)[self.sample.cell]
        shares = np.exp(tilt - tilt.max(axis=1, keepdims=True)) * trust_in(plain) / seeds
        shares /= shares.sum(axis=1, keepdims=True)

        squares = replace(plain.problem, delta=np.inf)
        start = np.tile(plain.best, (len(shares), 1))
        _, half_variance = solve(squares, start, shares, steps=15, tolerance=1e-3)
        misfit = self.credible(np.sqrt(2 * half_variance[:, None] * self.inflation))
        # Noise averages out over the points; a pattern does not, however many points trace it.
        wrong_form = USUAL_NOISE * (misfit / USUAL_NOISE) ** beliefs.pattern_power
        variance = misfit**2 * (shares**2).sum(axis=1, keepdims=True)
        variance = variance + wrong_form**2 * pattern / beliefs.pattern_worth

        self.priors = Priors.of(self.form, float(np.exp(fitted.min())), beliefs)
        self.problem = replace(squares, penalty=self.priors)
        weights = shares / variance / familiar
        # One row for each candidate of `beliefs`; outside the tuner there is one.
        self.candidates, _ = solve(self.problem, start, weights, steps=40, tolerance=1e-5)
        self.best, self.weights = self.candidates[0], weights[0]

    def refit(self, problem: Problem, weights: Array, random: np.random.Generator) -> Array:
        problem = replace(problem, penalty=self.priors.scattered(len(weights), random))
        return solve(problem, np.tile(self.best, (len(weights), 1)), weights, steps=25, tolerance=1e-3)[0]


def _slope(plain: Regression, fitted: Array) -> float:
    """How fast log loss falls with log compute at the best run, N and D growing alike."""
    here, doubled = (plain.beyond(int(fitted.argmin()), factor) for factor in (1, 2))
    return float((here - doubled) / np.log(2))
