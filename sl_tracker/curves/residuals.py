"""How real curves depart from the form: a Gaussian process for the residuals of log loss.

It is a sum of parts, whose sizes each study shows for itself. docs/curves.md gives the reasons for them.
"""

import numpy as np

from sl_tracker.curves.constants import CurveConstants
from sl_tracker.curves.form import Parts, Positions
from sl_tracker.numerics import Array

# The first steps of a run follow no power law. What they leave behind is measured after this many.
_EARLY = 500
_ROUNDS = 5
# The usual spreads count as this many observations each.
_WEIGHT = 1.0


def _smooth(distance: Array) -> Array:
    """The Matérn correlation of a function that has one derivative."""
    return np.asarray((1 + distance) * np.exp(-distance))


def kernels(a: Positions, a_parts: Parts, b: Positions, b_parts: Parts, constants: CurveConstants) -> Array:
    """Give the covariance of each part between two sets of positions, at a spread of 1."""

    def apart(name: str) -> Array:
        return np.asarray(np.abs(np.subtract.outer(getattr(a, name), getattr(b, name))))

    lengths = constants.lengths
    time, size, peak = apart("progress"), apart("size"), apart("peak")
    same_size, same_run, same_step = size < 1e-6, a.run[:, None] == b.run, apart("step") == 0
    same_rate = apart("fallen")
    along, across = _smooth(time / lengths["progress"]), _smooth(size / lengths["size"])
    rough = np.exp(-time / lengths["rough"])
    pace = np.outer(a_parts.slope, b_parts.slope)
    early = pace * np.outer(_earliness(a), _earliness(b)) ** lengths["fading"]
    noise = np.outer(_noisiness(a, a_parts), _noisiness(b, b_parts)) * same_step
    gain = np.outer(a_parts.gain, b_parts.gain) * along * _smooth(same_rate / 0.3)
    gain *= _smooth(apart("root_gain") / 0.1)
    quick = _smooth(time / lengths["early"])
    parts = dict(  # noqa: C408
        noise=noise * same_run * (time == 0) * (same_rate == 0),
        shared_noise=noise,
        pace=pace * along,
        pace_by_size=pace * along * across,
        pace_of_size=pace * along * same_size,
        pace_of_run=pace * rough * same_run,
        early=early * quick,
        early_by_size=early * quick * across,
        early_of_size=early * quick * same_size,
        early_of_run=early * quick * same_run,
        level_by_size=across,
        level_of_size=same_size,
        level_of_run=same_run,
        wander=rough * same_size,
        gain=gain * across,
        gain_of_size=gain * same_size,
        peak=(_smooth(peak) - np.outer(_smooth(np.abs(a.peak)), _smooth(np.abs(b.peak)))) * along * across,
    )
    return np.array([parts[name] for name in constants.spreads])


def _earliness(at: Positions) -> Array:
    return np.asarray(_EARLY / (at.area + 20))


def _noisiness(at: Positions, parts: Parts) -> Array:
    """A decay calms the weights, and pooled evaluations average their noise."""
    return np.asarray(np.sqrt((1 - 0.75 * at.fallen) / at.pooled))


def inverse(covariance: Array) -> Array:
    # A plan needs the kernels alone, and should not wait for SciPy to load.
    from scipy.linalg import cho_factor
    from scipy.linalg.lapack import dpotri

    lower = np.tril(dpotri(cho_factor(covariance, lower=True, check_finite=False)[0], lower=True)[0])
    return np.asarray(lower + np.tril(lower, -1).T)


def covariance(parts: Array, spreads: Array, extra: Array | float = 0.0) -> Array:
    total = np.tensordot(spreads**2, parts, 1)
    total[np.diag_indices_from(total)] += 1e-9 * total.diagonal() + 1e-12 + extra
    return total


def estimate_spreads(
    parts: Array, of_form: Array, residuals: Array, start: Array, usual: Array, extra: Array
) -> tuple[Array, Array]:
    """Move the spreads towards those that make the residuals likeliest, by MacKay's updates.

    `of_form` is the covariance that the priors on the coefficients give the residuals. The `usual` spreads
    count as _WEIGHT observations each. Also give each residual's variance beyond that of the process.
    """
    spreads, flat = start, parts.reshape(len(parts), -1)
    for _ in range(_ROUNDS):
        precision = inverse(covariance(parts, spreads, extra) + of_form)
        pull = precision @ residuals
        measured, seen = spreads**2 * (flat @ precision.ravel()), spreads**2 * (parts @ pull @ pull)
        share = (spreads / usual) ** 2
        spreads = (
            spreads
            * np.sqrt((seen + _WEIGHT / np.sqrt(share)) / (measured + _WEIGHT * np.sqrt(share))) ** 0.9
        )
        # A residual that its neighbours cannot explain, such as a spike, is given the variance that it needs.
        alone = 1 / precision.diagonal()
        extra = np.maximum((pull * alone) ** 2 - 16 * (alone - extra), 0)
    return spreads, extra
