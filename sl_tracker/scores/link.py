"""The S-curve from loss to a score that runs from 0 (worst) to 1 (best), with its uncertainty.

score = floor + (top - floor) * logistic(logit + slope * progress), where progress is
(1 - (loss / frontier)^power) / power: linear in the loss at power 1, and in its log at power 0.
"""

from dataclasses import dataclass

import numpy as np

from sl_tracker.fitting.solver import Problem, Residuals, solve
from sl_tracker.laws.forms import Array

_RESAMPLES = 200
# More points than this add time and no accuracy: the error of the form is larger by then.
_MOST_POINTS = 200
_TOP, _POWER = 1, 4


@dataclass(frozen=True)
class Beliefs:
    """Chosen by benchmarks/tune_scores.py, on runs that benchmarks/scores.py does not score."""

    # Where an unstated ceiling lies between the best score so far and a perfect one, and how surely.
    top: float = 0.7
    top_spread: float = 0.1
    power_spread: float = 0.1
    # Doubt about the form beyond the data, which resampling cannot show: in the log of the curve's pace,
    # and in an unstated ceiling, as a share of the room it has.
    pace_spread: float = 0.15
    stretch_spread: float = 0.25


BELIEFS = Beliefs()


@dataclass(frozen=True)
class Evidence:
    """Scores from 0 to 1. `trunk` numbers the runs from zero; `weight` is each score's precision."""

    loss: Array
    score: Array
    trunk: np.ndarray
    weight: Array
    floor: float | None = None
    top: float | None = None


@dataclass(frozen=True)
class Link:
    """Arrays are (draws, 1). Row 0 is the best fit and the others are equally likely, as in a Surface."""

    floor: Array
    top: Array
    logit: Array
    slope: Array
    power: Array
    # Factors on the slope and on the rise that is left below `frontier`, the lowest loss seen.
    pace: Array
    stretch: Array
    # How far one run's score lies from the curve.
    scatter: Array
    frontier: float
    highest: float

    def __call__(self, loss: Array) -> Array:
        """The scores for losses that broadcast against (draws, m)."""
        progress = _progress(np.log(np.clip(loss / self.frontier, 1e-30, 1e30)), self.power)
        share = _logistic(self.logit + self.slope * progress * np.where(progress > 0, self.pace, 1))
        share += (self.stretch - 1) * np.maximum(share - _logistic(self.logit), 0)
        return np.clip(self.floor + (self.top - self.floor) * share + self.scatter, 0, self.highest)


def fit_link(evidence: Evidence, draws: int, seed: int, beliefs: Beliefs = BELIEFS) -> Link:
    order = np.argsort(evidence.loss, kind="stable")
    order = order[np.unique(np.linspace(0, len(order) - 1, _MOST_POINTS).astype(int))]
    loss, score, trunk = evidence.loss[order], evidence.score[order], evidence.trunk[order]
    weight = evidence.weight[order] / evidence.weight[order].mean()
    distance, freedom = np.log(loss / loss[0]), max(len(score) - 4, 2)

    # Two more residuals hold the beliefs about top and power. They weigh less as the scores get cleaner.
    room = max(1 - score.max(), 1e-3)
    believed = np.array([1 - room * (1 - beliefs.top), 0])
    spread = np.array([room * beliefs.top_spread, beliefs.power_spread])
    residuals = _residuals(distance, score, believed)
    low, high = _bounds(evidence, score)
    starts = [(share * score.min(), slope / distance[-1]) for share in (0.5, 1) for slope in (2, 8)]
    theta = np.array([[floor, believed[0], 0, slope, 0] for floor, slope in starts])
    # Raised from almost none, or a belief's own misfit would pass for noise and keep it in force.
    noise = 1e-5
    for _ in range(4):
        weights = np.append(weight, (noise / spread) ** 2)
        theta, value = solve(
            Problem(residuals, low, high), theta, np.tile(weights, (len(theta), 1)), steps=100
        )
        theta = theta[[value.argmin()]]
        noise = max(np.sqrt(weight @ residuals(theta)[0][0, :-2] ** 2 / freedom), 1e-6)

    random = np.random.default_rng([seed, 7])
    # Whole trunks are reweighted, not left out, so that no resample is too small to solve.
    resampled = np.tile(weights, (_RESAMPLES, 1))
    resampled[:, :-2] *= random.exponential(size=(_RESAMPLES, trunk.max() + 1))[:, trunk]
    jitter = np.pad(spread * random.standard_normal((_RESAMPLES, 2)), ((0, 0), (len(score), 0)))
    problem = Problem(residuals, low, high, jitter=jitter)
    others = solve(problem, theta.repeat(_RESAMPLES, axis=0), resampled, steps=30, tolerance=1e-4)[0]

    floor, top, logit, slope, power = np.vstack([theta, np.resize(others, (draws, 5))]).T[:, :, None]
    pace, shift, luck = np.pad(random.standard_t(freedom, (3, draws)), ((0, 0), (1, 0)))[:, :, None]
    pace = np.exp(np.clip(beliefs.pace_spread * pace, -5, 5))
    # Each draw's ceiling moves part of the way up to a perfect score, or down to the score at the frontier.
    shift = np.clip(beliefs.stretch_spread * shift, -1, 1) * (evidence.top is None)
    rise_left = np.maximum((top - floor) * (1 - _logistic(logit)), 1e-9)
    stretch = 1 + shift * np.where(shift > 0, (1 - top) / rise_left, 1)
    return Link(floor, top, logit, slope, power, pace, stretch, noise * luck, loss[0], high[_TOP])


def _bounds(evidence: Evidence, score: Array) -> tuple[Array, Array]:
    top = (float(np.quantile(score, 0.9)), 1.0) if evidence.top is None else (evidence.top,) * 2
    floor = (0.0, float(np.median(score))) if evidence.floor is None else (evidence.floor,) * 2
    low, high = np.array([floor, top, (-20, 20), (1e-3, 1e4), (-2, 2)]).T
    return low, high


def _residuals(distance: Array, score: Array, believed: Array) -> Residuals:
    def residuals(theta: Array) -> tuple[Array, Array]:
        floor, top, logit, slope, power = theta.T[:, :, None]
        progress = _progress(distance, power)
        bend = (_progress(distance, power + 1e-6) - progress) / 1e-6
        share = _logistic(logit + slope * progress)
        rise = (top - floor) * share * (1 - share)
        jacobian = np.zeros((*theta.shape, len(score) + 2))
        jacobian[:, :, :-2] = np.stack([1 - share, share, rise, rise * progress, rise * slope * bend], axis=1)
        jacobian[:, [_TOP, _POWER], [-2, -1]] = 1
        return np.hstack(
            [floor + (top - floor) * share - score, theta[:, [_TOP, _POWER]] - believed]
        ), jacobian

    return residuals


def _progress(distance: Array, power: Array) -> Array:
    """`distance` is log(loss / frontier)."""
    power = np.where(power == 0, 1e-12, power)
    return np.asarray(-np.expm1(power * distance) / power)


def _logistic(logit: Array) -> Array:
    return np.asarray((1 + np.tanh(logit / 2)) / 2)
