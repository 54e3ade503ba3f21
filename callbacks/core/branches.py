"""Each budget's way from waiting, through its window, to a point or a stated reason for none."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sl_tracker.callbacks.core.checkpoints import save_fork, save_weights
from sl_tracker.callbacks.core.evaluation import Result, evaluate_everywhere
from sl_tracker.callbacks.core.learning_rates import RateHistory
from sl_tracker.callbacks.core.preflight import batches_too_large
from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.core.run_log import RunLog
from sl_tracker.callbacks.core.training import Training
from sl_tracker.callbacks.counting.meter import Meter
from sl_tracker.callbacks.notices import describe_error, tell, warn
from sl_tracker.callbacks.replay.replayer import BranchFailed, Postponed, Replayer
from sl_tracker.callbacks.replay.window import Window
from sl_tracker.callbacks.schedule import DECAY_SHAPES
from sl_tracker.callbacks.settings import Settings
from sl_tracker.callbacks.state.snapshot import Snapshot
from sl_tracker.callbacks.state.tensor_store import wait_for_copies, with_host_tensors
from sl_tracker.points.sizes import format_size

_IN_WARMUP = "its decay would start inside the warm-up"
_CONSTANT = "hold it constant after the warm-up, as warmup_constant does"


class Branches:
    def __init__(
        self,
        training: Training,
        settings: Settings,
        meter: Meter,
        history: RateHistory,
        run_log: RunLog,
        ranks: Ranks,
    ) -> None:
        self.waiting = list(settings.token_budgets)
        self.open: list[Window] = []
        self._decayed: int | None = None  # the step on which the trunk's own decay ended
        self._training = training
        self._settings = settings
        self._meter = meter
        self._history = history
        self._run_log = run_log
        self._ranks = ranks
        self._decay = DECAY_SHAPES[settings.decay_shape]

    @property
    def unfinished(self) -> list[int]:
        return [window.budget for window in self.open] + self.waiting

    @property
    def decaying(self) -> bool:
        """Whether the trunk's own decay needs attention on the next step."""
        if self._decayed is not None:
            return self._meter.steps == self._decayed
        return bool(self.open) and self._settings.decays_in_trunk(self.open[-1].budget)

    def recording(self) -> list[Window]:
        replayed = self._settings.replayed_budgets
        return [window for window in self.open if window.recording and window.budget in replayed]

    def next_event(self) -> float:
        """The token count at which a window next opens or ends."""
        forks = map(self._settings.fork_tokens, self.waiting[:1])
        return min((*forks, *(window.budget for window in self.open)), default=math.inf)

    def trunk_factor(self) -> float:
        """With `decay_last`, the share of the rate that the trunk's next step gets."""
        window = self.open[-1] if self.open else None
        if window is None or not self._settings.decays_in_trunk(window.budget):
            return 1.0 if self._decayed is None else 0.0
        meter = self._meter
        done = meter.steps - window.start
        left = math.ceil((window.budget - meter.tokens) * meter.steps / meter.tokens)
        return self._decay(done / (done + max(left, 1)))

    def advance(self, replayer: Replayer, trunk_state: Callable[[], dict[str, Any]]) -> None:
        """After a step, with the meter settled; every rank takes the same turns."""
        history, meter = self._history, self._meter
        if self._decayed == meter.steps - 1:
            self._run_log.warn(
                "the last budget has decayed, so the learning rate is zero from here on; stop training"
            )
        if history.fell:
            self._give_up(f"the trunk's learning rate is not constant ({history.fell}); {_CONSTANT}")
        for window in list(self.open):
            if history.steady_since > window.start + 1 and window.end is None:
                self._end(
                    window, Result({}, f"{_IN_WARMUP} (the rate still rose on step {history.steady_since})")
                )
            elif meter.tokens >= window.budget or window.end is not None:
                self._finish(window, replayer)
        while self.waiting and meter.tokens >= self._settings.fork_tokens(self.waiting[0]):
            window = Window(self.waiting.pop(0), meter.steps)
            self.open.append(window)
            if meter.tokens >= window.budget:
                self._finish(window, replayer)
            elif self._settings.fork_dir is not None and not self._settings.decays_in_trunk(window.budget):
                self._leave_to_job(window, trunk_state())

    def drop_oversized(self, bytes_per_token: float) -> None:
        """Better no point than a trunk killed for its memory, hours from now."""
        for budget in list(self.waiting):
            if problem := self._ranks.first_problem(
                batches_too_large(self._settings, budget, bytes_per_token)
            ):
                self.waiting.remove(budget)
                self._run_log.point(budget, self._meter.position, Result({}, problem))

    def close(self, replayer: Replayer | None) -> None:
        """Training is over. Open windows are kept, since a checkpoint taken now may yet be resumed."""
        meter = self._meter
        for window in list(self.open) if replayer else ():
            # A loop of `budget // tokens_per_step` steps stops just short.
            if window.budget - meter.tokens < meter.largest:
                self._finish(window, replayer)  # type: ignore[arg-type]
        problem = f"training ended before it, at {format_size(meter.tokens)} {self._settings.unit}"
        for budget in self.unfinished:
            self._run_log.point(budget, self._meter.position, Result({}, problem))

    def state_dict(self, forks: bool) -> dict[str, Any]:
        wait_for_copies()
        return {
            "place": (self._ranks.rank, self._ranks.size),
            "finished": sorted(set(self._settings.token_budgets) - set(self.unfinished)),
            "decayed": self._decayed,
            "open": [
                with_host_tensors(
                    vars(window) | {"data": {}} | ({} if forks else {"fork": None, "steps": []})
                )
                for window in self.open
            ],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        budgets = [budget for budget in self._settings.token_budgets if budget not in state["finished"]]
        saved = {window["budget"]: Window(**with_host_tensors(window)) for window in state["open"]}
        self._decayed = None if budgets else state["decayed"]
        self.waiting = [
            b for b in budgets if b not in saved and self._settings.fork_tokens(b) > self._meter.tokens
        ]
        self.open = [saved.get(b) or Window(b, self._meter.steps) for b in budgets if b not in self.waiting]
        for window in self.open:
            unrecorded = len(window.steps) != (window.end or self._meter.position)[0] - window.start
            if window.budget not in saved:
                window.spoil("the checkpoint was taken after the point where its decay starts")
            elif window.budget in self._settings.replayed_budgets and (
                unrecorded or (window.steps and tuple(state["place"]) != (self._ranks.rank, self._ranks.size))
            ):
                window.spoil("the checkpoint lacks this rank's fork; save each rank's own state_dict()")
            if window.problem:
                warn(f"budget {format_size(window.budget)} is lost: {window.problem}")

    def _finish(self, window: Window, replayer: Replayer) -> None:
        window.end = window.end or self._meter.position
        with self._run_log.clock_stopped():
            try:
                self._end(window, self._result(window, replayer))
            except BranchFailed as error:
                self._end(window, Result({}, str(error)))
            except Postponed:
                pass

    def _result(self, window: Window, replayer: Replayer) -> Result:
        in_trunk = self._settings.decays_in_trunk(window.budget)
        if in_trunk:
            self._decayed = self._meter.steps
        if problem := self._ranks.first_problem(window.problem):
            return Result({}, problem)
        if window.end is not None and window.end[0] - window.start < 2:
            return Result({}, "its decay would last under two steps; use a larger budget or smaller batches")
        if not any(map(any, self._history.latest.values())):
            return Result(
                {}, "the optimizer has taken no step with a learning rate, so there is none to decay"
            )
        if not in_trunk:
            return replayer.replay(window, self._decay, lambda trunk: self._assess(window, trunk))
        with self._training.weights_kept() as trunk:
            return self._assess(window, trunk)

    def _assess(self, window: Window, trunk: Snapshot) -> Result:
        if self._settings.weights_dir is not None:
            path = Path(self._settings.weights_dir, f"{self._file_name(window)}.pt")
            try:
                save_weights(self._training.model, path, self._ranks)
            except Exception as error:
                warn(f"could not save {path}: {describe_error(error)}")
        assert self._training.evaluate is not None
        return evaluate_everywhere(self._training.evaluate, self._ranks, trunk)

    def _leave_to_job(self, window: Window, trunk: dict[str, Any]) -> None:
        assert self._settings.fork_dir is not None
        folder = Path(self._settings.fork_dir, self._file_name(window))
        decay = {"budget": window.budget, "decay": self._settings.decay, "shape": self._settings.decay_shape}
        self.open.remove(window)
        if self._history.steady_since >= self._meter.steps:
            problem = _IN_WARMUP
        else:
            with self._run_log.clock_stopped():
                problem = save_fork(self._training, trunk | decay, folder, self._ranks)
            problem = problem and f"its fork could not be saved ({problem})"
        if not problem and self._ranks.rank == 0:
            tell(f"budget {format_size(window.budget)}: run the decay with fork={str(folder)!r}")
        waits = Result({}, problem or f"waiting for the decay job of {folder}")
        self._run_log.point(window.budget, self._meter.position, waits, expected=not problem)

    def _give_up(self, problem: str) -> None:
        for budget in self.unfinished:
            self._run_log.point(budget, self._meter.position, Result({}, problem))
        self.waiting, self.open = [], []

    def _end(self, window: Window, result: Result) -> None:
        self.open.remove(window)
        self._run_log.point(window.budget, window.end or self._meter.position, result)

    def _file_name(self, window: Window) -> str:
        """The runs of a ladder can share a folder."""
        return f"{self._run_log.identity['trunk'][:8]}-{window.budget}"
