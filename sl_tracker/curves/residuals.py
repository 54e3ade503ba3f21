"""How real curves depart from the form: a Gaussian process for the residuals of log loss.

It is a sum of parts, whose spreads each study shows for itself:

    noise    of one evaluation; some of it is shared by runs that see the data in the same order
    pace     a smooth change in what a step is worth
    early    the same, but large in the first steps, which follow no power law, and fading after them
    level    a shift of the whole curve, which may also `wander`
    gain     a share of what a decay gains
    peak     the effect of an unusual peak rate

A part is common to all runs, varies smoothly `by_size`, or is peculiar to one size or to one run.
"""

import numpy as np

from sl_tracker.curves.constants import CurveConstants
from sl_tracker.curves.form import Parts, Positions
from sl_tracker.numerics import Array

# Residuals are alike over these distances in log S. The second holds during the first steps.
_PROGRESS_LENGTH, _EARLY_LENGTH = 1.0, 0.5
# Two decays are alike over these differences in how far the rate has fallen, and in `root_gain`.
_RATE_LENGTH, _HISTORY_LENGTH = 0.3, 0.1
# The early part has its stated spread after this many steps at the peak rate.
_EARLY_STEPS = 500
# Past the longest run, this share of the slope and of a decay's gain is in doubt for each unit of log S.
# Published curves miss by less, and tiny models by more.
_UNTESTED = 0.2
_ROUNDS = 4
# A residual that is this many standard deviations from what its neighbours suggest is an outlier.
_OUTLIER = 4


def kernels(a: Positions, a_parts: Parts, b: Positions, b_parts: Parts, constants: CurveConstants) -> Array:
    """Give each part's covariance between two sets of positions, at a spread of 1."""

    def apart(name: str) -> Array:
        return np.asarray(np.abs(np.subtract.outer(getattr(a, name), getattr(b, name))))

    noise, level, pace, early, gain = map(
        np.outer, _amplitudes(a, a_parts, constants), _amplitudes(b, b_parts, constants)
    )
    time, size, rate = apart("progress"), apart("size"), apart("fallen")
    same_size, same_run = size < 1e-6, a.run[:, None] == b.run
    along, across = _smooth(time / _PROGRESS_LENGTH), _smooth(size / constants.size_length)
    rough = np.exp(-time / _PROGRESS_LENGTH)
    like_decay = _smooth(rate / _RATE_LENGTH) * _smooth(apart("root_gain") / _HISTORY_LENGTH)
    # This vanishes at the usual peak.
    like_peak = _smooth(apart("peak")) - np.outer(_smooth(np.abs(a.peak)), _smooth(np.abs(b.peak)))
    noise, early = noise * (apart("step") == 0), early * _smooth(time / _EARLY_LENGTH)
    parts = {
        "noise": noise * (same_run & (time == 0) & (rate == 0)),
        "shared_noise": noise,
        "pace": pace * along,
        "pace_by_size": pace * along * across,
        "pace_of_size": pace * along * same_size,
        "pace_of_run": pace * rough * same_run,
        "early": early,
        "early_by_size": early * across,
        "early_of_size": early * same_size,
        "early_of_run": early * same_run,
        "level_by_size": level * across,
        "level_of_size": level * same_size,
        "level_of_run": level * same_run,
        "wander": level * rough * same_size,
        "gain": gain * along * like_decay * across,
        "gain_by_size": gain * across,
        "gain_of_size": gain * along * same_size,
        "peak": level * like_peak * along * across,
    }
    return np.array([parts[name] for name in constants.spreads])


def untested(at: Positions, parts: Parts, longest: float) -> Array:
    """Give the covariance of the fall, and of a decay's gain, past the `longest` progress that was fitted.

    No study can measure this part, since it is zero at all its own evaluations.
    """
    doubts = _UNTESTED * np.maximum(at.progress - longest, 0) * np.array([parts.slope, parts.gain])
    along = _smooth(np.abs(np.subtract.outer(at.progress, at.progress)) / _PROGRESS_LENGTH)
    return np.asarray(doubts.T @ doubts * along)


def _amplitudes(at: Positions, parts: Parts, constants: CurveConstants) -> list[Array]:
    """Give the sizes of the noise, level, pace, early and gain parts at each position."""
    # A decay calms the weights, and pooled evaluations average their noise.
    noise = np.sqrt((1 - 0.75 * at.fallen) / at.pooled)
    level = np.exp(constants.size_power * parts.smallness + constants.loss_power * parts.excess)
    pace = level * parts.slope
    return [noise, level, pace, pace * _EARLY_STEPS / (at.area + 20), level * parts.gain]


def _smooth(distance: Array) -> Array:
    """The Matérn correlation of a function that has one derivative."""
    return np.asarray((1 + distance) * np.exp(-distance))


def covariance(parts: Array, spreads: Array, extra: Array | float = 0.0) -> Array:
    """Sum the parts. `extra` is a further variance for each residual."""
    total = np.tensordot(spreads**2, parts, 1)
    total[np.diag_indices_from(total)] += 1e-9 * total.diagonal() + 1e-12 + extra
    return total


def estimate_spreads(
    parts: Array, of_form: Array, residuals: Array, spreads: Array, usual: Array, extra: Array
) -> tuple[Array, Array]:
    """Move the spreads towards those that make the residuals likeliest, by MacKay's updates.

    `of_form` is the covariance that the priors on the coefficients give the residuals. Each of the `usual`
    spreads counts as about one observation. Also give the `extra` variances that outliers need.
    """
    flat = parts.reshape(len(parts), -1)
    for _ in range(_ROUNDS):
        precision = _inverse(covariance(parts, spreads, extra) + of_form)
        pull = precision @ residuals
        expected, seen = spreads**2 * (flat @ precision.ravel()), spreads**2 * (parts @ pull @ pull)
        ratio = spreads / usual
        # The power is a little under a half, so that the updates do not overshoot.
        spreads = spreads * ((seen + 1 / ratio) / (expected + ratio)) ** 0.45
        alone = 1 / precision.diagonal()
        extra = np.maximum((pull * alone) ** 2 - _OUTLIER**2 * (alone - extra), 0)
    return spreads, extra


def _inverse(matrix: Array) -> Array:
    # A plan needs the kernels alone, and should not wait for SciPy to load.
    from scipy.linalg import cho_factor
    from scipy.linalg.lapack import dpotri

    lower = np.tril(dpotri(cho_factor(matrix, lower=True, check_finite=False)[0], lower=True)[0])
    return np.asarray(lower + np.tril(lower, -1).T)
