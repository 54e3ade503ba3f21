"""Chooses the runs that shrink the forecast's uncertainty most for their FLOPs.

Near the fit, the error of the log loss is linear in a few unknowns: the law's floor, amplitudes, exponents
and coupling, and smooth bumps in (log N, log D) for what the law's form gets wrong. The bumps are why a
hundred tiny runs cannot stand in for one near the target. In a linear model the variance that is left at the
target depends only on which runs are made, and not on the losses that they turn out to have.
"""

from collections.abc import Sequence
from copy import copy

import numpy as np
import pandas as pd

from sl_tracker.design.jobs import trunk_tokens
from sl_tracker.design.suggestion import added_tokens
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.numerics import Array

# Ranking by gain per FLOP alone would fill every slot with the tiniest runs. So opening a trunk is also
# charged a share of the budget. Each of these shares is tried, and the one that leaves the least uncertainty
# is kept.
_SLOT_CHARGES = (0.0, 0.003, 0.03, 0.3, 3.0)
# However cheap a point is, it is skipped if it gains less than this share of what the best point gains.
_LEAST_GAIN = 0.02

# These wide priors are the standard deviations of the floor (over the lowest loss), the two amplitudes, the
# two exponents and the coupling.
_PRIOR = np.array([0.3, 1.0, 1.0, 0.3, 0.3, 1.0])
# The law's misfit is alike for runs within about this distance in log N and log D (a factor of 4.5).
_BUMP_WIDTH = 1.5
_MOST_BUMPS_A_SIDE = 16
# A law with few points fits them too well, so the scatter is taken to be at least this, as in real studies.
_LEAST_SCATTER = 0.005
_STEP = 1e-3


def choose_runs(
    fit: FittedLaw,
    candidates: pd.DataFrame,
    targets: tuple[Array, Array],
    flops: float,
    runs: int,
    decay: float,
    pending: Sequence[tuple[float, float]] = (),
) -> pd.DataFrame:
    """Choose at most `runs` trunks for at most `flops`.

    `candidates` has run, params, tokens and reached, and may have flops_per_token. `pending` has the N and D
    of each point that is being trained, which counts as known. The result has a row for each trunk, with its
    run, params, reached, budgets and flops, and the share of the uncertainty that is left after it.
    """
    params, tokens, reached = candidates[["params", "tokens", "reached"]].to_numpy(float).T
    trunk = pd.factorize(pd.MultiIndex.from_frame(candidates[["run", "params", "reached"]]))[0]
    per_token = np.asarray(candidates.get("flops_per_token", fit.cost(params)))
    before = _Posterior(fit, pending, (params, tokens), targets)
    affordable = per_token * added_tokens(tokens, reached, decay) <= flops
    least_gain = _LEAST_GAIN * before.gains()[affordable].max(initial=0)

    def greedy(charge: float) -> tuple[float, list[int]]:
        posterior, longest, left = copy(before), reached.copy(), flops
        opened, chosen = np.zeros(len(candidates), dtype=bool), list[int]()
        while True:
            costs, gains = per_token * added_tokens(tokens, longest, decay), posterior.gains()
            allowed = (costs <= left) & (opened | (len(set(trunk[chosen])) < runs))
            allowed &= gains >= least_gain
            allowed[chosen] = False
            if not allowed.any():
                return posterior.variance(), chosen
            pick = int(np.argmax(np.where(allowed, gains / (costs + ~opened * charge * flops / runs), -1)))
            posterior.observe(pick)
            same = trunk == trunk[pick]
            opened[same], longest[same] = True, max(longest[pick], tokens[pick])
            left -= costs[pick]
            chosen.append(pick)

    chosen = min(map(greedy, _SLOT_CHARGES), key=lambda outcome: outcome[0])[1]
    after, rows = copy(before), []
    for number in pd.unique(trunk[chosen]):
        picks = [pick for pick in chosen if trunk[pick] == number]
        for pick in picks:
            after.observe(pick)
        first, budgets = picks[0], sorted(int(tokens[pick]) for pick in picks)
        spent = per_token[first] * trunk_tokens(budgets, decay, reached[first])
        left = np.sqrt(after.variance() / before.variance())
        rows.append((candidates["run"].iloc[first], params[first], reached[first], budgets, spent, left))
    return pd.DataFrame(rows, columns=["run", "params", "reached", "budgets", "flops", "uncertainty"])


class _Posterior:
    """The linear model: each point's features, each candidate's noise, and the unknowns' covariance."""

    def __init__(
        self,
        fit: FittedLaw,
        pending: Sequence[tuple[float, float]],
        candidates: tuple[Array, Array],
        targets: tuple[Array, Array],
    ) -> None:
        known = np.hstack([(fit.sample.params, fit.sample.tokens), np.reshape(pending, (-1, 2)).T])
        features, noise = _features(fit, *np.hstack([known, candidates, targets]))
        first, last = len(known[0]), len(noise) - len(targets[0])
        precision = np.eye(features.shape[1]) + features[:first].T @ (features[:first] / noise[:first, None])
        self.candidates, self.targets, self.noise = features[first:last], features[last:], noise[first:last]
        self.covariance = np.linalg.inv(precision)

    def variance(self) -> float:
        return float(np.mean(np.sum(self.targets @ self.covariance * self.targets, axis=1)))

    def gains(self) -> Array:
        """Give the variance at the targets that each candidate would remove."""
        projected = self.candidates @ self.covariance
        shared = np.mean((projected @ self.targets.T) ** 2, axis=1)
        return np.asarray(shared / (np.sum(projected * self.candidates, axis=1) + self.noise))

    def observe(self, candidate: int) -> None:
        projected = self.covariance @ self.candidates[candidate]
        spread = projected @ self.candidates[candidate] + self.noise[candidate]
        self.covariance = self.covariance - np.outer(projected, projected) / spread


def _features(fit: FittedLaw, params: Array, tokens: Array) -> tuple[Array, Array]:
    """Give features and noise variances, scaled so that every unknown has a standard normal prior.

    The fit's own points come first.
    """
    law, known = fit.surface.first(1).law_loss, slice(len(fit.sample))
    loss = law(params, tokens)[0]
    # The law's slopes in N and in D stand in for its two terms, so this works for any form, including a
    # user's.
    by_size = np.log(loss / law(params * np.exp(_STEP), tokens)[0]) / _STEP
    by_data = np.log(loss / law(params, tokens * np.exp(_STEP))[0]) / _STEP
    slope = by_size + by_data + 1e-9
    x, y = (logs - logs[known].mean() for logs in np.log([params, tokens]))
    terms = [
        fit.sample.loss.min() / loss,
        by_size,
        by_data,
        by_size * x,
        by_data * y,
        by_size * by_data / slope,
    ]

    misses = np.log(loss[known] / fit.sample.loss)
    scatter = max(1.48 * np.median(np.abs(misses)), _LEAST_SCATTER)
    # Runs far from converged, where the loss is still steep, are noisier and further off the law.
    noise = scatter * np.maximum(slope / np.median(slope[known]), 1)
    bumps = (_bumps(x)[:, :, None] * _bumps(y)[:, None, :]).reshape(len(x), -1)
    return np.hstack([np.transpose(terms) * _PRIOR, bumps * noise[:, None]]), noise**2 / 2


def _bumps(logs: Array) -> Array:
    """Make a basis whose rows have unit length, and overlap less the further apart their points are."""
    width = max(_BUMP_WIDTH, float(np.ptp(logs)) / (_MOST_BUMPS_A_SIDE - 3))
    centres = np.arange(logs.min() - width, logs.max() + 2 * width, width)
    bumps = np.exp(-(((logs[:, None] - centres) / width) ** 2))
    return np.asarray(bumps / np.linalg.norm(bumps, axis=1, keepdims=True))
