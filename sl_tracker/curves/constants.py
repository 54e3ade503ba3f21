"""What the curve law has learnt from other studies. `python -m benchmarks.tune_curves` chooses it."""

from collections.abc import Mapping
from typing import NamedTuple


class Alarm(NamedTuple):
    """When a running trunk is off track.

    Attributes:
        deviations, tolerance: A loss is outside a forecast if it is further from it than both this many
            standard deviations and this share.
        lasting: It must stay outside for two evaluations, and for this share of its steps so far.
    """

    deviations: float
    tolerance: float
    lasting: float


class CurveConstants(NamedTuple):
    """The priors of the curve law.

    Attributes:
        priors: The centre and the standard deviation of each of the form's `Coefficients`.
        spreads: The usual standard deviation of each part of the residuals.
        size_power, loss_power: The residuals grow as these powers of 1/N and of the loss, so that small and
            short runs say less about a large one.
        size_length: The residuals are alike over this distance in log N.
    """

    priors: Mapping[str, tuple[float, float]]
    spreads: Mapping[str, float]
    size_power: float
    loss_power: float
    size_length: float
    alarm: Alarm


# The first eight priors, and the widths of all of them, are round numbers and are not tuned.
LEARNT = CurveConstants(
    priors={
        "floor": (0.6, 0.06),
        "reducible": (-1.0, 1.0),
        "balance": (0.5, 2.0),
        "exponent": (-1.2, 0.7),
        "ratio": (0.0, 0.25),
        "coupling": (-0.6, 0.45),
        "noise": (-2.7, 0.7),
        "noise_by_size": (0.5, 0.5),
        "noise_by_progress": (-0.06, 0.08),
        "slow_share": (1.056, 0.5),
        "slow_power": (-1.321, 0.2),
        "slow_speed": (-5.735, 1.0),
        "fast_speed": (-1.203, 1.0),
        "fast_speed_by_rate": (0.15, 0.3),
        "root_share": (0.312, 0.2),
        "progress_by_peak": (0.623, 0.4),
        "noise_by_peak": (0.258, 0.3),
        "speed_by_peak": (0.867, 0.4),
        "peak_cost": (0.004, 0.01),
    },
    spreads={
        "noise": 0.00033,
        "shared_noise": 0.00028,
        "pace": 0.029,
        "pace_by_size": 0.031,
        "pace_of_size": 0.026,
        "pace_of_run": 0.0084,
        "early": 0.037,
        "early_by_size": 0.042,
        "early_of_size": 0.033,
        "early_of_run": 0.024,
        "level_by_size": 0.005,
        "level_of_size": 0.0053,
        "level_of_run": 0.0014,
        "wander": 0.00038,
        "gain": 0.048,
        "gain_by_size": 0.051,
        "gain_of_size": 0.037,
        "peak": 0.011,
    },
    size_power=0.21,
    loss_power=0.54,
    size_length=2.9,
    alarm=Alarm(deviations=3.0, tolerance=0.0088, lasting=0.05),
)
