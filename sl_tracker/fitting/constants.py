"""The default forecast's constants, as `python -m benchmarks.tune` chooses them. See docs/method.md."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Beliefs:
    """What shapes the best fit. The tuner gives each field a column of candidates in place of a number."""

    # A point's weight is loss^-loss_tilt * tokens^token_tilt * params^size_tilt.
    loss_tilt: float = 9.4
    token_tilt: float = 0.25
    size_tilt: float = 0.45
    # The share of the residuals that must be pattern for the tilt to apply in full.
    full_tilt_at: float = 0.45
    # Residuals that are all pattern carry the evidence of this many independent points.
    pattern_worth: float = 0.8
    # Residuals count as pattern until this many spare points show otherwise.
    presumption: float = 1.5
    # Centres and spreads of the priors: on k, on the exponent in compute, on E over the lowest loss, and
    # on alpha over beta. Spreads are in logs, but for the floor's.
    coupling: float = 0.67
    coupling_spread: float = 0.4
    exponent: float = 0.14
    exponent_spread: float = 0.42
    floor: float = 0.58
    floor_spread: float = 0.17
    ratio: float = 0.95
    ratio_spread: float = 0.3


@dataclass(frozen=True)
class Doubts:
    """What widens the interval beyond resampling. All but the last are shares of the progress promised."""

    always: float = 0.05
    pattern: float = 0.08
    backtests: float = 0.3
    # Disagreement with the plain coupled law, for the default; with the default, for any other law.
    plain_gap: float = 0.3
    default_gap: float = 0.6
    # A new run's own deviation, as a multiple of the scatter of the best runs.
    scatter: float = 1.0
