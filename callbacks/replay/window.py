"""The stretch of the trunk that one branch repeats."""

from dataclasses import dataclass, field
from typing import Any

from sl_tracker.callbacks.counting.meter import Position


@dataclass(eq=False)
class Window:
    budget: int
    start: int  # steps taken before the fork
    fork: dict[str, Any] | None = None  # a portable snapshot, taken as the first step begins
    data: dict[str, Any] = field(default_factory=dict)  # what the fork only refers to; never saved
    steps: list[dict[str, Any]] = field(default_factory=list)  # shared with windows that overlap
    end: Position | None = None  # once the budget is reached
    problem: str = ""  # on this rank; the others learn of it when the window ends

    def spoil(self, problem: str) -> None:
        self.problem = self.problem or problem
        self.fork, self.data, self.steps = None, {}, []

    @property
    def recording(self) -> bool:
        return not self.problem and self.end is None
