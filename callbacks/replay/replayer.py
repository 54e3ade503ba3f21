"""Record the trunk across windows, and run them again from their forks. The trunk always comes back."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from sl_tracker.callbacks.core.learning_rates import Rates
from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.core.training import Training
from sl_tracker.callbacks.counting.meter import Position
from sl_tracker.callbacks.notices import describe_error, warn
from sl_tracker.callbacks.replay.recording import Call, Player, Tape
from sl_tracker.callbacks.replay.window import Window
from sl_tracker.callbacks.settings import Folder
from sl_tracker.callbacks.state.discovery import readable
from sl_tracker.callbacks.state.snapshot import Snapshot, rewind
from sl_tracker.callbacks.state.tensor_store import TensorStore, wait_for_copies
from sl_tracker.errors import InputError, SlTrackerError
from sl_tracker.progress import progress

T = TypeVar("T")
# Ranks must leave a branch together, and asking them costs a collective.
_STEPS_BETWEEN_ASKING = 10


class BranchFailed(SlTrackerError):
    """The branch has no result, for a reason that the message gives."""


class StepFailed(BranchFailed):
    """The step itself raised."""


class Postponed(Exception):
    """A signal arrived. Its handler has seen the trunk, and the branch can be tried again."""


class Replayer:
    def __init__(self, training: Training, rates: Rates, ranks: Ranks, folder: Folder | None) -> None:
        self.in_branch = False
        self.position: Position | None = None  # where the trunk was before the step now being repeated
        self._training = training
        self._rates = rates
        self._ranks = ranks
        self._folder = folder
        self._tape: Tape | None = None
        self._calls: list[Call] = []

    def record(self, windows: Sequence[Window], batch: Any) -> None:
        """Before a call: fork the windows that start here, and tape what the call is given."""
        try:
            tape = self._tape
            fresh = [window for window in windows if window.fork is None]
            if fresh or tape is None:
                found, resumed = self._training.find(), tape is None and len(fresh) < len(windows)
                self._tape = Tape(found, TensorStore(self._folder, waits=False), resumed)
            if fresh:
                snapshot = Snapshot(found, TensorStore(self._folder))
                fork, data = snapshot.portable(), snapshot.data()
                for window in fresh:
                    window.fork, window.data = fork, data
            tape = tape or self._tape
            assert tape is not None
            self._calls.append(tape.record(batch))
        except InputError:
            raise
        except Exception as error:
            warn(f"a branch is lost, and training goes on: {describe_error(error)}")
            for window in windows:
                window.spoil(f"its snapshot or batches could not be kept ({describe_error(error)})")
            self.stop()

    def hand_back(self) -> None:
        if self._tape is not None:
            self._tape.hand_back()

    def end_step(self, windows: Sequence[Window], began: Position) -> None:
        step = {"began": began, "calls": self._calls, "rates": self._rates.used, "factor": self._rates.factor}
        for window in windows:
            window.steps.append(step)
        self.forget_step()

    def forget_step(self) -> None:
        self._calls = []

    def stop(self) -> None:
        """No window is open, so hold on to nothing."""
        self._tape = None
        self.forget_step()

    def replay(
        self, window: Window, decay: Callable[[float], float] | None, then: Callable[[Snapshot], T]
    ) -> T:
        """Repeat the window with its rates decayed, or as they were; `then` sees the outcome."""
        problem = window.problem
        try:
            trunk = None if problem else Snapshot(self._training.find(), TensorStore(self._folder))
        except Exception as error:
            problem = f"the trunk could not be set aside ({describe_error(error)})"
        if problem := self._ranks.first_problem(problem):
            raise BranchFailed(problem)
        assert trunk is not None
        wait_for_copies()
        try:
            with self._training.undone(trunk) as signals:
                self.in_branch = True
                try:
                    self._play(window, trunk, decay, signals.waiting)
                    return then(trunk)
                finally:
                    self.in_branch = False
        finally:
            self.hand_back()
            if changed := trunk.changed_data():
                raise InputError(
                    f"the step writes to {readable(changed[0])}, which is so large that it was taken for "
                    "data and not restored; make it a buffer of the model or of a module in state="
                )

    def _play(
        self, window: Window, trunk: Snapshot, decay: Callable[[float], float] | None, signals: list[int]
    ) -> None:
        repeat = self._training.repeat
        assert repeat is not None and window.fork is not None
        steps, problem, factor = window.steps, "", self._rates.factor
        try:
            rewind(trunk.found, window.fork, window.data)
            player = Player(trunk.found)
            for index, step in enumerate(
                progress(steps, "decay branch") if decay and not self._ranks.rank else steps
            ):
                asking = self._ranks.size == 1 or index % _STEPS_BETWEEN_ASKING == 0
                if asking and any(self._ranks.gather(bool(signals))):
                    raise Postponed
                self.position = step["began"]
                self._rates.reset(decay(index / len(steps)) if decay else step["factor"], step["rates"])
                for call in step["calls"]:
                    repeat(player.prepare(call))
        except Postponed:
            raise
        # Many steps exit on a loss that is not finite, and a branch's must not end the trunk.
        except (Exception, SystemExit) as error:
            problem = f"the step raised {describe_error(error)}"
        finally:
            self.position = None
            self._rates.reset(factor)
        if problem := self._ranks.first_problem(problem):
            raise StepFailed(problem)
