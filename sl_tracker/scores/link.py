"""The S-curve from loss to a score that runs from 0 (worst) to 1 (best), with its uncertainty.

score = floor + (top - floor) * logistic(logit + slope * progress), where progress is
(1 - (loss / frontier)^power) / power: linear in the loss at power 1, and in its log at power 0.
"""

from dataclasses import dataclass

import numpy as np

from sl_tracker.fitting.solver import Problem, Residuals, solve
from sl_tracker.numerics import Array, evenly_spaced

_RESAMPLES = 200
# More points than this add time and no accuracy: the error of the form is larger by then.
_MOST_POINTS = 200
_TOP, _POWER = 1, 4

# The curve has four coefficients, and its scatter must be measured too.
_LEAST_POINTS = 6
_LEAST_RISEN = 3
# The share of the way from chance to the ceiling that counts as having left chance.
_RISE = 0.05
_LEAST_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class LinkConstants:
    """The curve's constants. benchmarks/tune_scores.py chose them, on runs that no benchmark scores."""

    # The prior puts an unstated ceiling this share of the way from the best score so far to a perfect one.
    top: float = 0.7
    top_spread: float = 0.1
    power_spread: float = 0.1
    # Resampling cannot show that the form is wrong beyond the data. So the draws also vary the log of the
    # curve's pace, and an unstated ceiling by a share of the room that it has.
    pace_spread: float = 0.15
    stretch_spread: float = 0.25


LINK_CONSTANTS = LinkConstants()


@dataclass(frozen=True)
class ScoreSample:
    """Scores from 0 to 1. `trunk` numbers the runs from zero, and `weight` is each score's precision."""

    loss: Array
    score: Array
    trunk: np.ndarray
    weight: Array
    floor: float | None = None
    top: float | None = None


@dataclass(frozen=True)
class Link:
    """The fitted curve. Arrays are (draws, 1), with the best fit in row 0, as in a `Surface`."""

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
        """Give the scores for losses that broadcast against (draws, m)."""
        progress = _progress(np.log(np.clip(loss / self.frontier, 1e-30, 1e30)), self.power)
        share = _logistic(self.logit + self.slope * progress * np.where(progress > 0, self.pace, 1))
        share += (self.stretch - 1) * np.maximum(share - _logistic(self.logit), 0)
        return np.clip(self.floor + (self.top - self.floor) * share + self.scatter, 0, self.highest)


def fit_link(sample: ScoreSample, draws: int, seed: int, constants: LinkConstants = LINK_CONSTANTS) -> Link:
    order = np.argsort(sample.loss, kind="stable")
    order = order[evenly_spaced(len(order), _MOST_POINTS)]
    loss, score, trunk = sample.loss[order], sample.score[order], sample.trunk[order]
    weight = sample.weight[order] / sample.weight[order].mean()
    distance, freedom = np.log(loss / loss[0]), max(len(score) - 4, 2)

    # Two more residuals hold the priors on top and power. They weigh less as the scores get cleaner.
    room = max(1 - score.max(), 1e-3)
    prior = np.array([1 - room * (1 - constants.top), 0])
    spread = np.array([room * constants.top_spread, constants.power_spread])
    residuals = _residuals(distance, score, prior)
    low, high = _bounds(sample, score)
    starts = [(share * score.min(), slope / distance[-1]) for share in (0.5, 1) for slope in (2, 8)]
    theta = np.array([[floor, prior[0], 0, slope, 0] for floor, slope in starts])
    # The noise starts near zero. Otherwise the misfit that a prior causes would pass for noise and keep it in
    # force.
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
    pace = np.exp(np.clip(constants.pace_spread * pace, -5, 5))
    # Each draw's ceiling moves part of the way up to a perfect score, or down to the score at the frontier.
    shift = np.clip(constants.stretch_spread * shift, -1, 1) * (sample.top is None)
    rise_left = np.maximum((top - floor) * (1 - _logistic(logit)), 1e-9)
    stretch = 1 + shift * np.where(shift > 0, (1 - top) / rise_left, 1)
    return Link(floor, top, logit, slope, power, pace, stretch, noise * luck, loss[0], high[_TOP])


def _bounds(sample: ScoreSample, score: Array) -> tuple[Array, Array]:
    top = (float(np.quantile(score, 0.9)), 1.0) if sample.top is None else (sample.top,) * 2
    floor = (0.0, float(np.median(score))) if sample.floor is None else (sample.floor,) * 2
    low, high = np.array([floor, top, (-20, 20), (1e-3, 1e4), (-2, 2)]).T
    return low, high


def _residuals(distance: Array, score: Array, prior: Array) -> Residuals:
    def residuals(theta: Array) -> tuple[Array, Array]:
        floor, top, logit, slope, power = theta.T[:, :, None]
        progress = _progress(distance, power)
        bend = (_progress(distance, power + 1e-6) - progress) / 1e-6
        share = _logistic(logit + slope * progress)
        rise = (top - floor) * share * (1 - share)
        jacobian = np.zeros((*theta.shape, len(score) + 2))
        jacobian[:, :, :-2] = np.stack([1 - share, share, rise, rise * progress, rise * slope * bend], axis=1)
        jacobian[:, [_TOP, _POWER], [-2, -1]] = 1
        return np.hstack([floor + (top - floor) * share - score, theta[:, [_TOP, _POWER]] - prior]), jacobian

    return residuals


def _progress(distance: Array, power: Array) -> Array:
    """Give the progress at a `distance` of log(loss / frontier)."""
    power = np.where(power == 0, 1e-12, power)
    return np.asarray(-np.expm1(power * distance) / power)


def _logistic(logit: Array) -> Array:
    return np.asarray((1 + np.tanh(logit / 2)) / 2)


def lack_of_signal(sample: ScoreSample) -> str:
    """Say why the score has not moved enough for a curve to be fitted, or give "" if it has."""
    loss, score = sample.loss, sample.score
    if (count := len(np.unique(loss))) < _LEAST_POINTS:
        return f"that needs {_LEAST_POINTS} points with a score to go by, and there are {count}"
    start = float(np.median(score[loss >= np.quantile(loss, 0.8)]))
    floor = start if sample.floor is None else sample.floor
    top = 1.0 if sample.top is None else sample.top
    if np.sum(score > floor + _RISE * (top - floor)) < _LEAST_RISEN:
        level = "at chance, or at the level of the weakest runs" if sample.floor is None else "at chance"
        return (
            f"it is still {level}. Add larger runs, until {_LEAST_RISEN} have come "
            f"{_RISE:.0%} of the way to the ceiling"
        )
    correlation = np.corrcoef(-np.log(loss), score)[0, 1] if np.ptp(score) else 0.0
    if correlation * np.sqrt(len(loss) - 2) <= _LEAST_STANDARD_ERRORS * np.sqrt(max(1 - correlation**2, 0)):
        return "its changes cannot be told from noise. Add larger runs, or evaluate on more examples"
    return ""
