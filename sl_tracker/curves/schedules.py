"""`Schedule`: the learning rate at every step of a run."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sl_tracker.errors import InputError, refuse_unknown
from sl_tracker.limits import MAX_SCHEDULE_STEPS
from sl_tracker.numerics import Array
from sl_tracker.points.schedules import DECAY_SHAPES

Shape = str | Callable[[float], float]

# A decay is drawn through this many knots, which crowd at its ends, where the shapes bend most.
_KNOTS = 200


class Schedule:
    """A learning rate that is linear between knots, and holds its first value before them.

    Steps count from 1: the rate at step 1 is that of the first update.

    Args:
        steps: The knots' steps, in rising order. The last is the length of the run.
        rates: The rate at each knot.

    Raises:
        InputError: The steps do not rise, or a rate is negative or not a number.

    Example:
        >>> wsd = sl_tracker.Schedule.standard(10_000, peak=3e-3, warmup=200, decay=0.2)
        >>> cosine = sl_tracker.Schedule.standard(10_000, peak=3e-3, warmup=200, decay=1, shape="cosine")
    """

    def __init__(self, steps: ArrayLike, rates: ArrayLike) -> None:
        self.steps, self.rates = _numbers(steps), _numbers(rates)
        if len(self.steps) != len(self.rates) or not (np.diff(self.steps) > 0).all() or self.steps[-1] < 1:
            raise InputError("a schedule needs one rate for each step, and steps that rise to 1 or more")
        if self.steps[-1] > MAX_SCHEDULE_STEPS:
            raise InputError(f"a schedule may have {MAX_SCHEDULE_STEPS:,} steps, not {self.steps[-1]:,.0f}")
        self.length, self.peak = int(self.steps[-1]), float(self.rates.max())
        if self.rates.min() < 0 or self.peak == 0:
            raise InputError("a schedule's rates must be 0 or more, and not all 0")

    @classmethod
    def of(cls, rates: "Schedule | ArrayLike") -> "Schedule":
        """Make a schedule from the rate of every update. A schedule is returned as it is."""
        if isinstance(rates, Schedule):
            return rates
        values = _numbers(rates)
        # Only the ends of a flat stretch are kept, so that many long trunks take little memory.
        changes = np.diff(values) != 0
        kept = np.flatnonzero(np.append(True, changes) | np.append(changes, True))
        return cls(kept + 1, values[kept])

    @classmethod
    def standard(
        cls,
        steps: int,
        *,
        peak: float = 1.0,
        warmup: int = 0,
        decay: float = 0.2,
        shape: Shape = "sqrt",
        floor: float = 0.0,
    ) -> "Schedule":
        """Make a linear warm-up, a constant rate and a decay.

        Args:
            steps: The length of the run.
            peak: The rate that the warm-up reaches.
            warmup: The step on which it does.
            decay: The share of the steps that decay: 0 for none, and 1 for all those after the warm-up.
            shape: "sqrt", "linear" or "cosine", or a function from the share of the decay that is done to the
                share of the rate that is left.
            floor: The share of the peak at which the decay ends.
        """
        if not (0 <= warmup < steps and 0 <= decay <= 1):
            raise InputError(
                f"need 0 <= warmup < steps and a decay from 0 to 1, not {warmup}, {steps} and {decay}"
            )
        if warmup % 1:
            raise InputError(f"warmup is a whole number of steps and not a share of them, so not {warmup}")
        trunk = cls([0, warmup, steps], [0, peak, peak]) if warmup else cls([steps], [peak])
        start = max(steps - round(decay * steps), warmup)
        return trunk.annealed(start, steps, shape=shape, floor=floor) if start < steps else trunk

    def annealed(self, start: float, end: float, shape: Shape = "sqrt", floor: float = 0.0) -> "Schedule":
        """Follow this schedule to step `start`, and then decay until step `end`.

        If this schedule ends before `start`, its last rate is held. `shape` and `floor` are as in `standard`.
        """
        if not (0 <= start <= end - 1 and 0 <= floor <= 1):
            raise InputError(
                f"a decay needs start < end and a floor from 0 to 1, not {start}, {end} and {floor}"
            )
        crowded = (1 - np.cos(np.linspace(0, np.pi, _KNOTS))) / 2
        # As in the callback, the first update of a decay has the full rate, and the last is not yet at 0.
        into = np.unique(np.round(crowded * (end - start - 1)))
        if isinstance(shape, str):
            refuse_unknown([shape], DECAY_SHAPES, "there is no decay shape")
            shape = DECAY_SHAPES[shape]
        left = np.array([shape(done) for done in (into / (end - start)).tolist()])
        before, rate = self.steps < start, self.at([max(start, 1)])
        return Schedule(
            np.concatenate([self.steps[before], [start], start + 1 + into]),
            np.concatenate([self.rates[before], rate, rate * (floor + (1 - floor) * left)]),
        )

    def at(self, steps: ArrayLike) -> Array:
        """Give the rate at those steps."""
        return np.asarray(np.interp(np.asarray(steps, float), self.steps, self.rates))

    def fallen(self, steps: ArrayLike) -> Array:
        """Give how far the rate at those steps is below its highest so far, as a share."""
        before = np.searchsorted(self.steps, np.asarray(steps), side="right").clip(1) - 1
        rates, highest = self.at(steps), np.maximum.accumulate(self.rates)[before]
        return np.asarray(np.maximum(highest - rates, 0) / np.maximum(highest, 1e-300))

    def __repr__(self) -> str:
        return f"<Schedule: {self.length:,} steps, peak {self.peak:.3g}, last rate {self.rates[-1]:.3g}>"


def _numbers(values: Any) -> Array:
    try:
        numbers = np.asarray(values, float)
    except (TypeError, ValueError):
        numbers = np.empty(0)
    if numbers.ndim != 1 or not numbers.size or not np.isfinite(numbers).all():
        raise InputError("a schedule is a list of finite numbers, with the learning rate of every step")
    return numbers
