"""Records what the trunk's steps are given inside windows, so that a branch can be given the same."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from sl_tracker.callbacks.core.learning_rates import Rates
from sl_tracker.callbacks.core.training import Training
from sl_tracker.callbacks.counting.meter import Position
from sl_tracker.callbacks.notices import describe_error
from sl_tracker.callbacks.replay.loop_watch import LoopWatch, edits_across_restart
from sl_tracker.callbacks.replay.window import Step, Window
from sl_tracker.callbacks.state.batches import freeze
from sl_tracker.callbacks.state.portable import from_portable
from sl_tracker.callbacks.state.randomness import StateReader
from sl_tracker.callbacks.state.tensor_store import TensorStore
from sl_tracker.errors import InputError

T = TypeVar("T")
# The gradients of this many steps are kept, for a replay to be compared with.
CHECKED_STEPS = 2


class Recording:
    def __init__(self, training: Training, rates: Rates) -> None:
        self.windows: list[Window] = []
        self._training = training
        self._rates = rates
        self._store = TensorStore()
        self._random = StateReader({})
        self._in_call = False

    def follow(self, windows: list[Window]) -> None:
        """Record the next steps for these windows."""
        for window in self.windows:
            if window not in windows:
                window.watch = None
        self.windows = windows
        if not windows:
            self._store, self._random = TensorStore(), StateReader({})

    def begin_call(self, batch: Any) -> None:
        """Fork the windows that start here, and record what the call is given."""
        try:
            for window in self.windows:
                if window.watch is None:
                    self._start(window)
                elif window.recording:
                    window.edits += window.watch.edits()
            given = {"batch": freeze(batch, self._store), "random": self._random.read()}
            for window in self.windows:
                window.calls.append({**given, "edits": window.edits, "draws": []})
                window.edits = []
            self._in_call = True
            self._rates.keeps_norms = any(len(window.steps) < CHECKED_STEPS for window in self.windows)
        except InputError:
            raise
        except Exception as error:
            self._give_up(error)

    def draw(self, source: Callable[[], T]) -> T:
        """Take an item from a recorded iterator. Like the loop's, its code does not run in a branch."""
        if not self._in_call or not self.windows:
            return source()
        for watch in self._watches():
            watch.mark(tensors=False)
        try:
            item = source()
        except StopIteration:
            self._record_draw(None, ended=True)
            raise
        self._record_draw(item, ended=False)
        return item

    def end_call(self) -> None:
        """Changes from here to the next call are the loop's."""
        self._in_call = False
        try:
            for watch in self._watches():
                watch.mark()
        except Exception as error:
            self._give_up(error)

    def step_so_far(self, window: Window, began: Position) -> Step:
        rates = self._rates
        step = {"began": began, "calls": window.calls, "rates": rates.used, "factor": rates.factor}
        if len(window.steps) < CHECKED_STEPS and rates.norms is not None:
            step["norms"] = {name: TensorStore(waits=False).put(each) for name, each in rates.norms.items()}
        return step

    def end_step(self, began: Position) -> None:
        for window in self.windows:
            window.steps.append(self.step_so_far(window, began))
            window.calls = []

    def forget_step(self) -> None:
        """The step raised. What it changed before that is from now on seen as the loop's doing."""
        self._in_call = False
        for window in self.windows:
            window.edits = [*(edit for call in window.calls for edit in call["edits"]), *window.edits]
            window.calls = []

    def note_edits(self) -> None:
        """Collect the loop's edits now, rather than when the next call begins."""
        try:
            for window in () if self._in_call else self.windows:
                window.edits += window.watch.edits() if window.watch else []
        except Exception as error:
            self._give_up(error)

    @contextmanager
    def interrupted(self) -> Iterator[None]:
        """A branch or an evaluation puts all values back, but it leaves tensors with newer versions."""
        self.note_edits()
        try:
            yield
        finally:
            for watch in self._watches():
                watch.mark(containers=False)

    def _start(self, window: Window) -> None:
        if not restore_fork(window, self._training):
            window.fork, window.forked_at = self._training.fork(), time.time()
        assert window.fork is not None
        self._store = TensorStore(self._training.snapshot_dir, waits=False)
        window.watch = LoopWatch(window.fork, self._store)
        if window.steps:
            window.edits += edits_across_restart(window.summary or {}, window.fork.found)
            window.edits += window.watch.edits()  # which say whether the gradients are gone
        window.summary = None
        generators = [each.fork.found.generators for each in self.windows if each.fork is not None]
        self._random = StateReader({name: each for found in generators for name, each in found.items()})

    def _record_draw(self, item: Any, ended: bool) -> None:
        try:
            drawn = {"batch": freeze(item, self._store), "ended": ended, "random": self._random.read()}
            for window in self.windows:
                assert window.watch is not None
                window.calls[-1]["draws"].append({**drawn, "edits": window.watch.edits(tensors=False)})
        except Exception as error:
            self._give_up(error)

    def _watches(self) -> list[LoopWatch]:
        return [window.watch for window in self.windows if window.watch is not None]

    def _give_up(self, error: Exception) -> None:
        for window in self.windows:
            window.spoil(f"its snapshot or batches could not be kept ({describe_error(error)})")
        self.follow([])


def restore_fork(window: Window, training: Training) -> bool:
    """Tie a fork that came from a checkpoint to this process's objects. False if the window has no fork."""
    if window.saved_fork is not None:
        # What the fork has a copy of is not to be taken for data here.
        saved = window.saved_fork
        training.written |= saved["values"].keys() | {
            path.rpartition(".")[0] for path in [*saved["values"], *saved["contents"]]
        }
        window.fork, window.saved_fork = from_portable(saved, training.find()), None
    return window.fork is not None
