"""Logs the trunk's learning rate at the corners of its schedule, from which every step's rate follows."""

import math
from collections.abc import Callable, Mapping

from sl_tracker.callbacks.core.learning_rates import RateHistory
from sl_tracker.points.schedules import Corner, CornerFinder
from sl_tracker.tracking import keys


class ScheduleLog:
    """It hears only of steps on which the rate changes, so a constant rate costs nothing."""

    def __init__(self, history: RateHistory, log: Callable[[int, Mapping[str, float]], None]) -> None:
        self._history, self._log = history, log
        self._finder, self._logged_step = CornerFinder(), 0

    def follow(self, step: int, factor: float) -> None:
        """Take in the rates up to this step, on which the trunk's own decay scaled the rate by `factor`."""
        self._take_changes()
        self._add(step, self._history.rate * factor)

    def mark(self, step: int) -> None:
        """Log this step's rate too, so that the schedule is known this far even if nothing else arrives."""
        self._take_changes()
        if self._finder.latest:
            self._add(step, self._finder.latest[1])
            self._write(self._finder.latest)

    def _take_changes(self) -> None:
        for step, rate in self._history.take_changes():
            self._add(step, rate)

    def _add(self, step: int, rate: float) -> None:
        last, held = self._finder.latest or (step - 1, rate)
        if step > last and math.isfinite(rate):
            if last < step - 1:
                self._write(self._finder.add(step - 1, held))
            self._write(self._finder.add(step, rate))

    def _write(self, corner: Corner | None) -> None:
        if corner and corner[0] > self._logged_step:
            self._logged_step = corner[0]
            self._log(corner[0], {keys.SCHEDULE: corner[1]})
