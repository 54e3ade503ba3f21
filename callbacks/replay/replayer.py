"""Runs a window again from its fork, checks that the replay was faithful, and puts the trunk back."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sl_tracker.callbacks.core.evaluation import Result
from sl_tracker.callbacks.core.learning_rates import Rates
from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.core.training import Aside, Training
from sl_tracker.callbacks.counting.meter import Position
from sl_tracker.callbacks.notices import describe_error
from sl_tracker.callbacks.replay import checks
from sl_tracker.callbacks.replay.loop_edits import LoopEdits
from sl_tracker.callbacks.replay.loop_watch import unwatched_paths
from sl_tracker.callbacks.replay.recording import restore_fork
from sl_tracker.callbacks.replay.scoring import Scoring
from sl_tracker.callbacks.replay.window import Call, Step, Window
from sl_tracker.callbacks.state.batches import thaw
from sl_tracker.callbacks.state.found import readable
from sl_tracker.callbacks.state.randomness import write_states
from sl_tracker.callbacks.state.scratch_files import Scratch, files_diverted
from sl_tracker.callbacks.state.tensor_store import wait_for_copies
from sl_tracker.callbacks.state.withholding import Withheld, WithheldError
from sl_tracker.callbacks.torch_internals import local
from sl_tracker.errors import SlTrackerError
from sl_tracker.progress import progress

# Ranks must leave a branch together, and asking them costs a collective.
_STEPS_BETWEEN_ASKING = 10
_POISONED = (
    "the loop changed the gradients between two steps and the step uses them, which a branch cannot repeat; "
    "make that change inside the step"
)


class BranchFailed(SlTrackerError):
    """The branch has no result, for a reason that the message gives."""


class Unrepeatable(BranchFailed):
    """The reason lies in how the step or the loop is written, so other branches would fail too."""


class Postponed(Exception):
    """A signal arrived. Its handler has seen the trunk, and the branch can be tried again."""


class Replayer:
    def __init__(self, training: Training, rates: Rates, ranks: Ranks) -> None:
        self.branch: Branch | None = None  # the one that is running
        self._training = training
        self._rates = rates
        self._ranks = ranks

    @contextmanager
    def branching(self, window: Window) -> Iterator["Branch"]:
        """Sets the trunk aside, on every rank or on none."""
        training, problem = self._training, window.problem
        try:
            if not problem and restore_fork(window, training) and window.fork is not None:
                problem = self._written_data(window)
                trunk = None if problem else training.snapshot(window.fork.found)
        except Exception as error:
            problem = f"the trunk could not be set aside ({describe_error(error)})"
        if problem := self._ranks.first_problem(problem):
            raise BranchFailed(problem)
        assert trunk is not None
        wait_for_copies()
        with training.undone(trunk) as aside, self._rates.kept():
            self.branch = Branch(window, aside, training, self._rates, self._ranks)
            try:
                yield self.branch
            except (BranchFailed, Postponed):
                raise
            except Exception as error:  # whatever else goes wrong in a branch must not end the trunk
                problem = aside.withholding.used or f"the branch raised {describe_error(error)}"
                raise BranchFailed(problem) from None
            finally:
                self.branch = None
        if problem := self._ranks.first_problem(aside.damage):
            raise BranchFailed(problem)

    def _written_data(self, window: Window) -> str:
        """Large tensors are presumed to be data. Once one has been seen to change, it is copied too."""
        assert window.fork is not None
        written = window.fork.found.in_step(window.fork.changed_data())
        self._training.written.update(written)
        for path in written:
            return (
                f"{readable(path)} changed inside the window, but it is so large that it had been taken for "
                "data and was not copied; later branches will copy it, and a tensor that is passed in state= "
                "is copied from the start"
            )
        return ""


class Branch:
    """One replay of a window. All ranks call the same methods, which raise BranchFailed on all or on none."""

    def __init__(self, window: Window, aside: Aside, training: Training, rates: Rates, ranks: Ranks) -> None:
        assert window.fork is not None
        self.fork, self.aside = window.fork, aside
        self.position: Position | None = None  # where the trunk was before the step now being repeated
        self._window = window
        self._training = training
        self._rates = rates
        self._ranks = ranks
        self._edits = LoopEdits(self.fork.found, aside.withholding, training.find)
        self._random: dict[str, Any] = {}
        self._draws: deque[Call] = deque()
        # These have to be told while the trunk is still in place.
        self._changed_on_trunk = {path for path in unwatched_paths(self.fork) if self.fork.has_changed(path)}
        self._scoring = Scoring(self.fork, aside, training, ranks)

    def play(
        self, shares: Callable[[int, Step], tuple[float, float | None]], steps: int | None = None
    ) -> None:
        """Go back to the fork and repeat the window's steps.

        `shares` gives each step's share of its rate, and the progress of the decay. With `steps`, only that
        many are repeated, and the checks that need the whole window are left out.
        """
        found = self.fork.found
        by_hand = checks.Backpropagated({})
        try:
            self._rewind()
            by_hand = checks.Backpropagated(checks.without_optimizer(found, self._rates.optimizers))
            scratch = Scratch(self._training.snapshot_dir, self._window.forked_at)
            with files_diverted(scratch, found), self._training.data_protected(self.aside.trunk):
                problem = self._repeat(self._window.steps[:steps], shares) or scratch.problem
            if not problem and steps is None:
                problem = self._verify(by_hand.paths)
        except Postponed:
            raise
        # Many steps exit on a loss that is not finite, and a branch's must not end the trunk.
        except (Exception, SystemExit) as error:
            withholding = self.aside.withholding
            problem = str(error) if isinstance(error, WithheldError) else withholding.used
            # Code written in C refuses a stand-in for its type alone, without touching it.
            problem = problem or (withholding.latest if Withheld.__name__ in str(error) else "")
            problem = problem or f"the step raised {describe_error(error)}"
        finally:
            by_hand.close()
            self.position, self._rates.in_step = None, False
            self._rates.reset(1.0)
        if problem := self._ranks.first_problem(problem):
            raise Unrepeatable(problem)
        if steps is None and (problem := self._ranks.first_problem(self._unrepeated_change())):
            raise BranchFailed(problem)

    def evaluate(self, early: bool = False) -> Result:
        """The loss of the branch's weights. An `early` call only looks for reasons to refuse the run."""
        result = self._scoring.score(early, has_withheld=bool(self._edits.withheld))
        if problem := self._ranks.first_problem(self.aside.withholding.used):
            raise Unrepeatable(problem)
        return result

    def draw(self) -> Any:
        """The next item that the trunk's step took from a recorded iterator."""
        if not self._draws:
            reason = "the step or evaluate took more from a recorded iterator than the trunk's step had"
            self.aside.withholding.note_use(reason)
            raise WithheldError(reason)
        drawn = self._draws.popleft()
        item = self._prepare(drawn)
        if drawn["ended"]:
            raise StopIteration
        return item

    def _rewind(self) -> None:
        found, withholding = self.aside.trunk.found, self.aside.withholding
        self.fork.restore(only_step=True)
        self._edits, self._random = LoopEdits(self.fork.found, withholding, self._training.find), {}
        withholding.forget()
        self._edits.apply(("withhold", path) for path in self._changed_on_trunk & self._training.kept_by_loop)
        unsaved = "had changed since the fork when the checkpoint was taken, and a checkpoint cannot hold it"
        reasons = {path: f"{readable(path)} {unsaved}" for path in self.fork.missing}
        withholding.withhold(reasons, self.fork.found)
        withholding.withhold(
            {
                path: f"the step takes from the iterator {readable(path)}, so a branch would use up the "
                "trunk's data; pass the iterator to run.step(), or wrap it with run.recorded()"
                for path in found.in_step(found.iterators)
            }
        )

    def _repeat(self, steps: list[Step], shares: Callable[[int, Step], tuple[float, float | None]]) -> str:
        repeat, rates, ranks = self._training.repeat, self._rates, self._ranks
        assert repeat is not None
        problem, undecayed = "", True
        for index, step in enumerate(
            progress(steps, "decay branch") if not ranks.rank and steps[2:] else steps
        ):
            problem = problem or self.aside.withholding.used
            must_stop = bool(problem or self.aside.signals.waiting)
            if must_stop if ranks.size == 1 else index % _STEPS_BETWEEN_ASKING == 0:
                signalled, problems = zip(
                    *ranks.gather((bool(self.aside.signals.waiting), problem)), strict=True
                )
                if any(signalled):
                    raise Postponed
                if any(problems):
                    return problem
            self.position = step["began"]
            self._training.repeated_steps += 1
            factor, decay_progress = shares(index, step)
            rates.reset(factor, step["rates"], decay_progress)
            rates.keeps_norms, rates.in_step = "norms" in step, True
            for call in step["calls"]:
                batch = self._prepare(call)
                self._draws = deque(call["draws"])
                torch.clear_autocast_cache()
                repeat(batch)
            if undecayed:
                # The moments of some optimizers follow the rate, and `on_decay` may change their momentum.
                is_same_update = factor == step["factor"] and self._training.on_decay is None
                recorded = {
                    name: each
                    for name, each in step.get("norms", {}).items()
                    if is_same_update or name == "gradients"
                }
                problem = problem or checks.other_norms(recorded, rates.norms or {}, self._training.device)
            undecayed = undecayed and factor == step["factor"] and decay_progress is None
            if self._edits.poisoned and len(rates.used) < len(step["rates"]):
                problem = problem or _POISONED
        self._draws.clear()
        return self.aside.withholding.used or self._poison() or problem

    def _prepare(self, call: Call) -> Any:
        """Make things as they were when the trunk made this call, and give its batch."""
        self._edits.apply(call["edits"])
        if (states := call["random"]) is not self._random:
            moved = {name: state for name, state in states.items() if self._random.get(name) is not state}
            write_states(self.fork.found.generators, moved)
            self._random = states
        return thaw(call["batch"])

    def _poison(self) -> str:
        weights = self.fork.found.trained().values() if self._edits.poisoned else ()
        return _POISONED if any(local(each).isnan().any() for each in weights) else ""

    def _verify(self, backpropagated: set[str]) -> str:
        self._edits.apply(self._window.edits)
        fork = self.fork
        free = checks.without_optimizer(fork.found, self._rates.optimizers)
        by_hand = [path for path in backpropagated if path in free and fork.has_changed(path)]
        unrestored = [
            each
            for each in self._rates.stepped
            if id(each) in self.aside.trunk.found.paths and id(each) not in fork.found.paths
        ]
        return (
            self._rates.overridden
            or checks.imported_late(fork.found, self.aside.trunk.found)
            or checks.updated_by_hand(by_hand)
            or (
                f"a {type(unrestored[0]).__name__} was unknown at the fork; pass it in state="
                if unrestored
                else ""
            )
        )

    def _unrepeated_change(self) -> str:
        """What changed in the trunk's window but not in the branch's was changed by the loop, unnoticed.

        Whether this branch used it can no longer be told. Later branches get a stand-in for it.
        """
        paths = sorted(
            path for path in self._changed_on_trunk - self._edits.withheld if not self.fork.has_changed(path)
        )
        self._training.kept_by_loop.update(paths)
        for path in paths:
            return f"the loop changed {readable(path)} inside the window; make that change inside the step"
        return ""
