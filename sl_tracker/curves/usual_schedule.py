"""The schedule by which a study anneals its runs, in a form that suits a run of any length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sl_tracker.curves.schedules import Schedule
from sl_tracker.curves.table import Curve
from sl_tracker.errors import InputError

# A run is annealed if its rate ends below this share of the peak.
_ANNEALED = 0.2
# Rates within this share of the peak count as the peak.
_AT_PEAK = 0.998


def is_annealed(curve: Curve) -> bool:
    return bool(curve.schedule.at(curve.steps[-1]) < _ANNEALED * curve.schedule.peak)


def steps_at_peak(schedule: Schedule) -> tuple[int, int]:
    """Give the first and the last step with the peak rate."""
    steps = schedule.steps[schedule.rates >= _AT_PEAK * schedule.peak]
    return int(steps[0]), int(steps[-1])


@dataclass(frozen=True)
class UsualSchedule:
    """How a study's typical annealed run decays.

    Attributes:
        decay: The share of its steps that decay, which is 1 if that is all of them after the warm-up.
        shape: The share of the peak that is left, as a function of the share of the decay that is done.
        decays: The least and the most `decay` among the study's runs.
    """

    decay: float
    shape: Callable[[float], float]
    decays: tuple[float, float]

    @classmethod
    def of(cls, curves: Sequence[Curve]) -> "UsualSchedule":
        annealed = sorted(filter(is_annealed, curves), key=lambda each: (_decay_of(each), each.steps[-1]))
        if not annealed:
            raise InputError(
                "no curve is annealed; add a run or a branch whose learning rate falls to its end"
            )
        typical = annealed[len(annealed) // 2]
        schedule, start, end = typical.schedule, steps_at_peak(typical.schedule)[1], int(typical.steps[-1])

        def shape(done: float) -> float:
            return float(schedule.at(start + done * (end - start)) / schedule.peak)

        return cls(_decay_of(typical), shape, (_decay_of(annealed[0]), _decay_of(annealed[-1])))

    def schedule(self, steps: int, peak: float, warmup: int) -> Schedule:
        return Schedule.standard(steps, peak=peak, warmup=warmup, decay=self.decay, shape=self.shape)


def _decay_of(curve: Curve) -> float:
    (first, last), end = steps_at_peak(curve.schedule), int(curve.steps[-1])
    # A cosine leaves its peak so slowly that it seems to hold it for a while.
    return 1.0 if last - first < 0.05 * (end - first) else float(np.round(1 - last / end, 2))
