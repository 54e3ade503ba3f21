"""A run's learning rate at every step as a short text, and the usual shapes of a decay.

The text lists corners that straight lines join, as in "1:1e-05 100:0.001 800:0.001 1000:0". Steps count from
1. The callback reads this module, so it does not import pandas.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sl_tracker.errors import InputError

# A step, and the rate that it used.
Corner = tuple[int, float]
# The steps of a schedule's corners, and their rates.
Corners = tuple[NDArray[np.floating[Any]], NDArray[np.floating[Any]]]

# The share of the peak rate on step i of a decay of n steps, as a function of p = i / n.
DECAY_SHAPES: dict[str, Callable[[float], float]] = {
    "sqrt": lambda p: 1 - math.sqrt(p),
    "linear": lambda p: 1 - p,
    "cosine": lambda p: 0.5 * (1 + math.cos(math.pi * p)),
}
# Any other shape is recorded as the schedule of a decay of this many steps, counted from 0.
SHAPE_STEPS = 256

# The lines stay within this share of the highest rate so far, which moves a forecast by under 0.01%.
_TOLERANCE = 5e-4


class CornerFinder:
    """Picks out, from rates that arrive in order, the few between which straight lines follow all the rest.

    This is swinging-door compression: it keeps the range of slopes that pass close to every rate since the
    last corner, so it takes constant time and memory for each step.
    """

    def __init__(self) -> None:
        self.latest: Corner | None = None
        self._corner: Corner | None = None
        self._peak, self._least, self._most = 0.0, -math.inf, math.inf

    def add(self, step: int, rate: float) -> Corner | None:
        """Take the next rate. Give the first one, and later the one before if that was a corner."""
        before, self.latest, found = self.latest, (step, rate), None
        self._peak = max(self._peak, rate)
        if self._corner is None:
            self._corner = self.latest
            return self._corner
        start, first = self._corner
        if before is not None and not self._least <= (rate - first) / (step - start) <= self._most:
            start, first = found = self._corner = before
            self._least, self._most = -math.inf, math.inf
        slack = _TOLERANCE * self._peak
        self._least = max(self._least, (rate - slack - first) / (step - start))
        self._most = min(self._most, (rate + slack - first) / (step - start))
        return found


def schedule_text(steps: Iterable[int], rates: Iterable[float]) -> str:
    """Write rates that are known at some steps, in rising order, as corners."""
    finder = CornerFinder()
    found = [finder.add(int(step), float(rate)) for step, rate in zip(steps, rates, strict=True)]
    corners = dict(filter(None, [*found, finder.latest]))
    return " ".join(f"{step}:{rate:.6g}" for step, rate in corners.items())


def corners_of(text: str) -> Corners:
    """Give the steps and the rates of a schedule's corners."""
    try:
        steps, rates = np.array([corner.split(":") for corner in text.split()], dtype=float).T
    except ValueError:
        raise InputError(f'a schedule is written like "1:1e-05 100:0.001", not {text[:60]!r}') from None
    if not ((np.diff(steps) > 0).all() and (rates >= 0).all() and np.isfinite([steps, rates]).all()):
        raise InputError(f"a schedule's steps must rise and its rates be 0 or more, unlike {text[:60]!r}")
    return steps, rates


def recorded_decay(
    facts: Mapping[str, str], progress: NDArray[np.floating[Any]]
) -> NDArray[np.floating[Any]]:
    """Give the share of the trunk's rate at these stages of the decay that a trunk's facts describe."""
    if "decay_corners" in facts:
        return np.asarray(np.interp(progress * SHAPE_STEPS, *corners_of(facts["decay_corners"])))
    name, *values = facts.get("decay_shape", "sqrt").split()
    if name in DECAY_SHAPES:
        shares = np.array([DECAY_SHAPES[name](done) for done in progress.tolist()])
    else:
        # Version 0.1.0 knew a function only by a few values, which stop one short of the end.
        known = [*map(float, values), max(2 * float(values[-1]) - float(values[-2]), 0)]
        shares = np.interp(progress, np.linspace(0, 1, len(known)), known)
    floor = float(facts.get("decay_floor", 0))
    return np.asarray(floor + (1 - floor) * shares)
