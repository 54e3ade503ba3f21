"""What the curve law has learnt from other studies. `python -m benchmarks.tune_curves` chooses it."""

from collections.abc import Mapping
from typing import NamedTuple


class CurveConstants(NamedTuple):
    """The priors of the curve law.

    Attributes:
        priors: The centre and the standard deviation of each of the form's `Coefficients`.
        spreads: The usual standard deviation of each part of the residuals.
        lengths: The distances over which the residuals are alike.
    """

    priors: Mapping[str, tuple[float, float]]
    spreads: Mapping[str, float]
    lengths: Mapping[str, float]


LEARNT = CurveConstants(
    priors={
        "floor": (0.6, 0.15),
        "reducible": (-1.0, 1.0),
        "balance": (0.5, 2.0),
        "exponent": (-1.2, 0.7),
        "ratio": (0.0, 0.4),
        "coupling": (-0.4, 0.5),
        "noise": (-2.7, 0.7),
        "noise_by_size": (0.0, 0.1),
        "noise_by_progress": (-0.05, 0.08),
        "rate_power": (-0.5, 0.2),
        "speed": (-3.5, 1.0),
        "speed_by_rate": (0.3, 0.3),
        "root_share": (0.35, 0.2),
        "progress_by_peak": (0.4, 0.4),
        "noise_by_peak": (0.4, 0.3),
        "speed_by_peak": (0.7, 0.4),
        "peak_cost": (0.0, 0.01),
    },
    spreads={
        "noise": 0.001,
        "shared_noise": 0.0005,
        "pace": 0.05,
        "pace_by_size": 0.05,
        "pace_of_size": 0.02,
        "pace_of_run": 0.01,
        "early": 0.1,
        "early_by_size": 0.05,
        "early_of_size": 0.03,
        "early_of_run": 0.02,
        "level_by_size": 0.01,
        "level_of_size": 0.005,
        "level_of_run": 0.001,
        "wander": 0.0005,
        "gain": 0.05,
        "gain_of_size": 0.02,
        "peak": 0.01,
    },
    lengths={"progress": 1.0, "size": 2.0, "rough": 1.5, "early": 0.33, "fading": 1.0},
)
