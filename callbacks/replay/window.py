"""The stretch of the trunk that one branch repeats."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

from sl_tracker.callbacks.counting.meter import Position
from sl_tracker.callbacks.replay.loop_edits import Edit
from sl_tracker.callbacks.replay.loop_watch import LoopWatch, summary_of
from sl_tracker.callbacks.state.found import Found
from sl_tracker.callbacks.state.portable import to_portable
from sl_tracker.callbacks.state.snapshot import Snapshot
from sl_tracker.callbacks.state.tensor_store import for_checkpoint, from_checkpoint

# One call of the step function, or one micro-batch of a framework: its "batch", the "random" states and the
# loop's "edits" before it, and the "draws" that it made from recorded iterators.
Call = dict[str, Any]
# One optimizer step: where it "began", its "calls", the "rates" that it used, their decay "factor", and on
# the first steps the "norms" of its gradients and moments.
Step = dict[str, Any]


@dataclass(eq=False)
class Window:
    budget: int
    start: int  # the steps taken before the fork
    steps: list[Step] = field(default_factory=list)
    end: Position | None = None  # set once the budget is reached
    problem: str = ""  # on this rank; the others learn of it when the window ends
    edits: list[Edit] = field(default_factory=list)  # those that the next call will be given
    saved_fork: dict[str, Any] | None = None  # the fork as a checkpoint held it, until it is next needed
    summary: dict[tuple[str, Any], Any] | None = None  # of the state at that checkpoint
    forked_at: float = math.inf  # the time
    fork: Snapshot | None = None  # taken as the first step begins
    watch: LoopWatch | None = None
    calls: list[Call] = field(default_factory=list)  # of the step under way

    @property
    def recording(self) -> bool:
        return not self.problem and self.end is None

    def spoil(self, problem: str) -> None:
        """The branch will give no point, so its memory is freed at once."""
        self.problem = self.problem or problem
        self.fork = self.saved_fork = self.watch = None
        self.steps, self.edits, self.calls = [], [], []

    def state_dict(self, now: Found | None, unfinished: list[Step]) -> dict[str, Any]:
        """`now` is the program's state as it is now. Without it, the fork and the steps are left out.

        `unfinished` holds the step under way, if the checkpoint is taken inside it, after its update.
        """
        state = {name: getattr(self, name) for name in ("budget", "start", "end", "problem", "forked_at")}
        if now is not None:
            state |= {
                "saved_fork": self.saved_fork if self.fork is None else to_portable(self.fork, now),
                "summary": self.summary or summary_of(now),
                "steps": [*self.steps, *unfinished],
                "edits": self.edits,
            }
        return for_checkpoint(state)  # type: ignore[no-any-return]

    @classmethod
    def load(cls, state: dict[str, Any]) -> Self:
        return cls(**from_checkpoint(state))
