"""The default forecast's constants, as `python -m benchmarks.tune` chooses them. See docs/method.md."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Beliefs:
    """What shapes the best fit. The tuner gives each field a column of candidates in place of a number."""

    # A point's weight is loss^-loss_tilt * tokens^token_tilt * params^size_tilt.
    loss_tilt: float = 7.9
    token_tilt: float = 0.49
    size_tilt: float = 0.26
    # The share of the residuals that must be pattern for the tilt to apply in full.
    full_tilt_at: float = 0.52
    # Residuals that are all pattern carry the evidence of this many independent points.
    pattern_worth: float = 1.9
    # A faint pattern still grows with reach, so its size counts only to this power.
    pattern_power: float = 0.6
    # Residuals count as pattern until this many spare points show otherwise.
    presumption: float = 3.0
    # Centres and spreads of the priors: on k, on the exponent in compute, on E over the lowest loss, and
    # on alpha over beta. Spreads are in logs, but for the floor's.
    coupling: float = 0.58
    coupling_spread: float = 0.57
    exponent: float = 0.12
    exponent_spread: float = 0.74
    floor: float = 0.62
    floor_spread: float = 0.13
    ratio: float = 0.9
    ratio_spread: float = 0.51


@dataclass(frozen=True)
class Doubts:
    """What widens the interval beyond resampling. Each is a share of the progress that the law promises."""

    always: float = 0.11
    pattern: float = 0.076
    backtests: float = 0.21
    # Disagreement with the plain coupled law, for the default; with the default, for any other law.
    plain_gap: float = 0.085
    default_gap: float = 0.58
