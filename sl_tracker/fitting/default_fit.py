"""The default fit: the coupled law under two accounts of a study, weighed by their evidence.

In one the law is exact and the residuals are noise. In the other, which suits nearly all real studies, the
runs depart from it smoothly, and priors that were learnt across studies supply what that hides.
docs/method.md explains the method, and `python -m benchmarks.tune` chooses the constants.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sl_tracker.fitting.coordinates import ALPHA, BETA, A, B, E, FamilyCoordinates, K
from sl_tracker.fitting.discrepancy import Covariance, DiscrepancyConstants, PooledRuns, covariances
from sl_tracker.fitting.regression import Regression, mirrored_normals, student_scales, t_scales
from sl_tracker.fitting.solver import solve
from sl_tracker.laws.forms import FamilyLaw
from sl_tracker.numerics import Array

# The priors are Student's t, whose pull weakens when the data contradict them.
_PRIOR_FREEDOM = 4
# At the best run the logs of the law's two terms agree to within this. That is too wide to move a
# forecast, but it makes the draws scatter where the design cannot tell the terms apart.
_BALANCE = (0.0, 3.0)
# An exact law is most likely the additive one, and may have any floor and any exponents. These are the
# centres and spreads of its priors, in the order of `Account`.
_EXACT_PRIORS = ((0.45, 0.35), (0.0, 0.12), (0.0, 1.0), _BALANCE)
# The log loss of language models falls by 0.03 to 0.15 for each unit of log compute. A study that is steeper
# than this is of another kind, and their floors say less about it.
_STEEP_SLOPE = 0.2
# Runs whose log loss is within about this of the best run's count alike in fitting N0 and D0.
_NEAR_THE_BEST = 0.05


@dataclass(frozen=True)
class FitConstants(DiscrepancyConstants):
    """All that the default fit has learnt from other studies."""

    # These are the centres and spreads of the priors on E over the lowest loss, on k, and on alpha over beta,
    # whose centre is 1. The last two spreads are in logs.
    floor: float = 0.614
    floor_spread: float = 0.0272
    coupling: float = 0.549
    coupling_spread: float = 0.575
    ratio_spread: float = 0.261
    # These are the odds, before its points are seen, that a study follows the law exactly.
    exact_odds: float = 0.173
    # This is the centre of the prior on the floor for a bounded metric, whose spread is that of an exact law.
    bounded_floor: float = 0.229


class Account(NamedTuple):
    """One account of a study: how its residuals covary, and the priors on the law's shape.

    The priors are on E over the loss of the best run, log k, log alpha/beta, and the log ratio of the law's
    two terms at the best run. None of them depends on units. `best_run` holds that run's x, y and loss.
    """

    runs: PooledRuns
    covariance: Covariance
    best_run: tuple[float, float, float]
    centres: Array
    spreads: Array


@dataclass(frozen=True)
class Posterior:
    """The negative log posterior of the coupled law, with a row of each array for each problem in a batch."""

    form: FamilyCoordinates
    x: Array
    y: Array
    log_loss: Array
    whiten: Array
    best_run: Array
    centres: Array
    spreads: Array

    @classmethod
    def of(cls, accounts: Sequence[Account]) -> "Posterior":
        # Studies with fewer cells are padded with cells that the whitening ignores.
        most = max(len(each.runs.runs) for each in accounts)
        points, whiten = np.zeros((3, len(accounts), most)), np.zeros((len(accounts), most, most))
        for row, each in enumerate(accounts):
            form, count = each.runs.form, len(each.runs.runs)
            points[:, row, :count] = form.x, form.y, form.log_loss
            whiten[row, :count, :count] = each.covariance.whiten.T
        best_run, centres, spreads = (np.array(column) for column in list(zip(*accounts, strict=True))[2:])
        return cls(accounts[0].runs.form, points[0], points[1], points[2], whiten, best_run, centres, spreads)

    @property
    def low(self) -> Array:
        return self.form.low

    @property
    def high(self) -> Array:
        return self.form.high

    def quadratic(self, theta: Array, weights: Array, rows: np.ndarray) -> tuple[Array, Array, Array]:
        """Compute the objective, its gradient and its Gauss-Newton Hessian, in the precision of `weights`."""

        def own(values: Array) -> Array:
            return values if len(values) == 1 else values[rows]

        fitted, jacobian = self.form.curve_at(theta.astype(weights.dtype), own(self.x), own(self.y))
        columns = np.concatenate([jacobian, (fitted - own(self.log_loss))[:, None]], axis=1)
        if len(self.whiten) == 1:
            columns = (columns.reshape(-1, fitted.shape[1]) @ self.whiten[0]).reshape(columns.shape)
        else:
            columns = columns @ self.whiten[rows]
        # Each prior enters as one more residual, which is scaled by the weight that Student's t gives it.
        shape = self._shape(theta, own(self.best_run))
        shape[:, -1] -= own(self.centres)
        shape /= own(self.spreads)[:, None]
        squares = shape[:, -1] ** 2
        shape *= np.sqrt((_PRIOR_FREEDOM + 1) / (_PRIOR_FREEDOM + squares))[:, None]
        gram = columns @ columns.transpose(0, 2, 1)
        value = gram[:, -1, -1] / 2 + (_PRIOR_FREEDOM + 1) / 2 * np.log1p(squares / _PRIOR_FREEDOM).sum(
            axis=1
        )
        gram = gram + shape @ shape.transpose(0, 2, 1)
        return value, gram[:, :-1, -1], gram[:, :-1, :-1]

    def _shape(self, theta: Array, best_run: Array) -> Array:
        """Give the slopes of the four quantities that have priors, and in a last row their values."""
        (floor, a, alpha, b, beta, k), (x, y, loss) = self.form.coordinates(theta).T, best_run.T
        slopes = np.zeros((6, 4, len(theta)))
        slopes[E, 0], slopes[K, 1], slopes[ALPHA, 2], slopes[BETA, 2] = 1 / loss, 1 / k, 1 / alpha, -1 / beta
        slopes[A, 3], slopes[ALPHA, 3], slopes[B, 3], slopes[BETA, 3] = 1, -x, -1, y
        values = [floor / loss, np.log(k), np.log(alpha / beta), a - alpha * x - b + beta * y]
        free = (self.form.basis @ slopes.reshape(6, -1)).reshape(-1, *slopes.shape[1:])
        return np.concatenate([free, [values]]).transpose(2, 0, 1).copy()


class AccountFit(NamedTuple):
    """The best fit under one account.

    `objective` is its negative log posterior, and `log_evidence` the log probability of the study's losses
    under the account, by Laplace's approximation and up to a constant.
    """

    account: Account
    best: Array
    objective: float
    log_evidence: float


class DefaultRegression(Regression):
    """The default fit. Its best fit is that of the likelier account, and its draws come from both.

    Attributes:
        exact, inexact: The fits under the two accounts.
        exact_chance: The probability of the first.
    """

    def __init__(self, plain: Regression, exact: AccountFit, inexact: AccountFit, exact_odds: float) -> None:
        self.exact, self.inexact = exact, inexact
        self.exact_chance = self._chance_at(exact_odds)
        self._likelier = exact if self.exact_chance > 0.5 else inexact
        super().__init__(plain.sample, plain.form, self._likelier.best)

    def _chance_at(self, odds: float) -> float:
        against = self.inexact.log_evidence - self.exact.log_evidence - np.log(odds)
        return float(np.exp(-np.logaddexp(0, against)))

    @cached_property
    def law(self) -> FamilyLaw:
        """The law, with the inefficiency of small and short runs that the inexact account looked past."""
        form = self._likelier.account.runs.form
        if self._likelier is self.exact or form.law.chance_level is not None:
            return form.law
        fitted = form.curve(self.best[None])[0][0]
        # The smallest runs have the largest misses, and should not be fitted at the cost of the best runs.
        weights = 1 / (_NEAR_THE_BEST + fitted - fitted.min())
        terms = np.exp(-np.array([form.x, form.y]).T) * weights[:, None]
        amounts = _nonnegative_fit(terms, np.expm1(form.log_loss - fitted) * weights)
        return form.law.with_small_runs(*map(float, amounts * np.exp(form.centre[:2])))

    @cached_property
    def errors(self) -> Array:
        return np.log(self.predict(self.sample.inputs) / self.sample.loss)

    def draws(self, count: int, random: np.random.Generator) -> Array:
        # The learnt odds describe language models. Intervals start from even odds, to hold in other domains.
        exact = round(count * round(self._chance_at(1), 2))
        shares = ((self.exact, exact), (self.inexact, count - exact))
        blocks = [self._draw(fit, share, random) for fit, share in shares if share]
        # They are shuffled because a quick answer may use the first draws only.
        return random.permutation(np.vstack(blocks))

    def _draw(self, fit: AccountFit, count: int, random: np.random.Generator) -> Array:
        """Sample the posterior by refitting with fresh residuals and with priors whose centres are drawn."""
        one = Posterior.of([fit.account])
        priors, cells = one.spreads.shape[1], one.x.shape[1]
        normals = mirrored_normals(count, priors + cells, random)
        if fit is self.exact:
            # An exact law's only doubt is its noise, and few points may have measured that too low.
            normals *= t_scales((count, 1), self.freedom + 2, random)
        else:
            normals *= student_scales((count, 1), random)
        drawn = replace(
            one,
            log_loss=(one.log_loss + normals[:, priors:] @ np.linalg.inv(one.whiten[0])).astype(np.float32),
            whiten=one.whiten.astype(np.float32),
            centres=one.centres + one.spreads * normals[:, :priors],
        )
        return self.refit(drawn, fit.best, np.ones_like(drawn.log_loss), random)

    @property
    def objective(self) -> float:
        return self._likelier.objective


def _nonnegative_fit(terms: Array, values: Array) -> Array:
    """Fit two columns by least squares, with neither coefficient under zero."""
    alone = np.diag((values @ terms / (terms**2).sum(axis=0)).clip(0))
    candidates = np.vstack([alone, np.linalg.lstsq(terms, values)[0].clip(0)])
    return np.asarray(candidates[((candidates @ terms.T - values) ** 2).sum(axis=1).argmin()])


def default_fits(plains: Sequence[Regression], constants: FitConstants) -> list[DefaultRegression]:
    """Make the default fit from each plain one, in one batch. They must share their pins and chance level."""
    fits = _fit_accounts([account for plain in plains for account in _accounts(plain, constants)])
    pairs = zip(plains, fits[::2], fits[1::2], strict=True)
    return [DefaultRegression(*each, constants.exact_odds) for each in pairs]


def _accounts(plain: Regression, constants: FitConstants) -> list[Account]:
    """Give the exact account of a study, and the inexact one."""
    runs = PooledRuns.of(plain)
    form = runs.form
    unsaturated, _, by_size, by_tokens = form.local_shape(plain.best)
    at = unsaturated.argmin()
    steepness = 1 + ((by_size[at] + by_tokens[at]) / 2 / _STEEP_SLOPE) ** 2
    floor = (constants.floor, constants.floor_spread * steepness)
    learnt = (
        floor if form.law.chance_level is None else (constants.bounded_floor, _EXACT_PRIORS[0][1]),
        (np.log(constants.coupling), constants.coupling_spread),
        (0.0, constants.ratio_spread),
        _BALANCE,
    )
    return [
        Account(runs, covariance, (form.x[at], form.y[at], np.exp(unsaturated[at])), *np.array(priors).T)
        for covariance, priors in zip(covariances(runs, constants), (_EXACT_PRIORS, learnt), strict=True)
    ]


def _fit_accounts(accounts: Sequence[Account]) -> list[AccountFit]:
    # The priors' tails are heavy, so there may be one optimum near the plain fit and one near their centres.
    starts = [each.runs.plain for each in accounts]
    starts += [
        each.runs.form.reshaped(each.runs.plain, each.centres[0], np.exp(each.centres[1]))
        for each in accounts
    ]
    posterior = Posterior.of([*accounts, *accounts])
    weights = np.ones_like(posterior.log_loss)
    found, values = solve(posterior, np.array(starts), weights, steps=30, tolerance=1e-4)
    rows = values.reshape(2, -1).argmin(axis=0) * len(accounts) + np.arange(len(accounts))
    best, values = found[rows], values[rows]
    hessian = posterior.quadratic(best, weights, rows)[2] + 1e-6 * np.eye(best.shape[1])
    # The priors are densities of logs, and those of the law's level and of the log of its slope are flat.
    floor, _, alpha, _, beta, k = posterior.form.coordinates(best).T
    reducible = np.maximum(1 - floor / posterior.best_run[rows, 2], 0.01)
    density = reducible / (alpha * beta * k * posterior.spreads[rows].prod(axis=1))
    evidence = np.log(density) - values - np.linalg.slogdet(hessian)[1] / 2
    return [
        AccountFit(account, parameters, float(value), float(account.covariance.log_density + log_evidence))
        for account, parameters, value, log_evidence in zip(accounts, best, values, evidence, strict=True)
    ]
