"""Each budget's way from waiting, through its window, to a point or to a stated reason for none."""

import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from sl_tracker.callbacks.core.evaluation import Result
from sl_tracker.callbacks.core.learning_rates import RateHistory, Rates
from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.core.training import Aside, Training
from sl_tracker.callbacks.counting.meter import Meter
from sl_tracker.callbacks.notices import describe_error, tell, warn
from sl_tracker.callbacks.replay import checks
from sl_tracker.callbacks.replay.replayer import BranchFailed, Postponed, Replayer
from sl_tracker.callbacks.replay.window import Step, Window
from sl_tracker.callbacks.settings import Settings
from sl_tracker.callbacks.state.tensor_store import wait_for_copies
from sl_tracker.callbacks.trunk.checkpoints import save_fork, save_weights
from sl_tracker.callbacks.trunk.preflight import batches_too_large
from sl_tracker.callbacks.trunk.run_log import RunLog
from sl_tracker.points.sizes import format_size

_IN_WARMUP = "its decay would start inside the warm-up"
_CONSTANT = "hold it constant after the warm-up, as warmup_constant does"


class Branches:
    def __init__(
        self,
        training: Training,
        settings: Settings,
        meter: Meter,
        rates: Rates,
        history: RateHistory,
        run_log: RunLog,
        ranks: Ranks,
    ) -> None:
        self.waiting = list(settings.token_budgets)
        self.open: list[Window] = []
        self.replayer = Replayer(training, rates, ranks)
        self.planned_steps = math.inf  # a framework knows when its training will end
        self._unannounced: set[int] = set()
        self._decayed: int | None = None  # the step on which the trunk's own decay ended
        self._in_place: checks.InPlaceDecay | None = None
        self._training = training
        self._settings = settings
        self._meter = meter
        self._rates = rates
        self._history = history
        self._run_log = run_log
        self._ranks = ranks

    @property
    def unfinished(self) -> list[int]:
        return [window.budget for window in self.open] + self.waiting

    @property
    def decaying(self) -> bool:
        """Whether the trunk's own decay needs attention on the next step."""
        return self._own_decay() is not None or self._meter.steps == self._decayed

    def recording(self) -> list[Window]:
        replayed = self._settings.replayed_budgets
        return [window for window in self.open if window.recording and window.budget in replayed]

    def next_event(self) -> float:
        """The token count at which a window next opens or ends."""
        forks = map(self._settings.fork_tokens, self.waiting[:1])
        return min((*forks, *(window.budget for window in self.open)), default=math.inf)

    def trunk_share(self) -> tuple[float, float | None]:
        """The share of its rate that the trunk's next step gets, and how far its own decay has come."""
        window = self._own_decay()
        if window is None:
            return (1.0, None) if self._decayed is None else (0.0, 1.0)
        if self._in_place is None:
            self._in_place = checks.InPlaceDecay(self._training.find(), self._rates.optimizers)
        done = self._meter.steps - window.start
        each = self._run_log.tokens_per_step
        left = math.ceil(round((window.budget - self._meter.tokens) / each, 9)) if each else math.inf
        progress = done / (done + max(left, 1))
        return self._settings.rate_decay.share(progress), progress

    def advance(self, trunk_state: Callable[[], dict[str, Any]]) -> None:
        """After a step, with the meter settled. Every rank takes the same turns."""
        history, meter = self._history, self._meter
        if self._decayed == meter.steps - 1:
            self._run_log.warn(
                "the last budget has decayed, so the learning rate is zero from here on; stop training"
            )
        if history.fell:
            # A schedule that was constant and now anneals may yet give the budget at its end a point.
            end = meter.tokens + (self.planned_steps - meter.steps) * self._run_log.tokens_per_step
            spared = [
                each for each in self.unfinished if history.was_constant and abs(each - end) < meter.largest
            ]
            self.give_up(f"the trunk's learning rate is not constant ({history.fell}); {_CONSTANT}", spared)
        for window in list(self.open):
            if history.steady_since > window.start + 1 and window.end is None:
                rose = f"{_IN_WARMUP} (the rate still rose on step {history.steady_since})"
                self._end(window, Result({}, rose))
            elif meter.tokens >= window.budget or window.end is not None:
                self._finish(window)
        while self.waiting and meter.tokens >= self._settings.fork_tokens(self.waiting[0]):
            window = Window(self.waiting.pop(0), meter.steps)
            self.open.append(window)
            self._run_log.fork(window.budget)
            if meter.tokens >= window.budget:
                self._finish(window)
            elif self._settings.fork_dir is not None and not self._settings.decays_in_trunk(window.budget):
                self._leave_to_job(window, trunk_state())

    def drop_oversized(self, bytes_per_token: float) -> None:
        """It is better to lose a point now than to have the trunk killed for its memory hours later."""
        for budget in list(self.waiting):
            problem = batches_too_large(self._settings, budget, bytes_per_token)
            if problem := self._ranks.first_problem(problem):
                self.waiting.remove(budget)
                self._run_log.point(budget, self._meter.position, Result({}, problem))

    def refuse(self, problem: str) -> None:
        """The run is being refused with an error, which makes a warning for each budget needless."""
        self.give_up(problem, spared=self.unfinished)
        self._unannounced.clear()

    def give_up(self, problem: str, spared: Collection[int] = ()) -> None:
        """No budget that is still ahead can give a point. For the `spared`, the warning waits for the end."""
        for budget in self.unfinished:
            self._run_log.point(budget, self._meter.position, Result({}, problem), expected=budget in spared)
            self._unannounced |= {budget} & {*spared}
        self.waiting, self.open = [], []

    def close(self, failed: bool) -> None:
        """Training is over. Open windows are kept, since a checkpoint taken now may yet be resumed."""
        meter = self._meter
        for window in () if failed else list(self.open):
            # A loop of `budget // tokens_per_step` steps stops just short.
            if window.budget - meter.tokens < meter.largest:
                self._finish(window)
        problem = f"training ended before it, at {format_size(meter.tokens)} {self._settings.unit}"
        for budget in self.unfinished:
            self._run_log.point(budget, meter.position, Result({}, problem))
        for point in self._run_log.points:
            if point.problem and point.budget in self._unannounced:
                self._run_log.announce(point.budget, point.problem)
        if self._in_place is not None:
            self._in_place.close()

    def assess(self, budget: int) -> Result:
        """The result of the trunk's weights as they are, for a decay that has happened in place."""
        with self._run_log.clock_stopped(), self._training.weights_kept() as aside:
            self._save_weights(budget, aside)
            return self._training.evaluate_aside(aside, self._ranks)

    def state_dict(self, forks: bool, unfinished_step: Callable[[Window], list[Step]]) -> dict[str, Any]:
        wait_for_copies()
        own = self._own_decay()
        now = (
            self._training.find()
            if forks and any(window.steps or window.calls for window in self.open)
            else None
        )
        return {
            "place": (self._ranks.rank, self._ranks.size),
            "finished": sorted(set(self._settings.token_budgets) - set(self.unfinished)),
            "decayed": self._decayed,
            "decaying": own.budget if own is not None and self._meter.steps > own.start else None,
            "open": [window.state_dict(now, unfinished_step(window)) for window in self.open],
        }

    def load_state_dict(self, state: dict[str, Any], same_decay: bool) -> None:
        """`same_decay` is whether the decay's shape is that of the run that was saved."""
        saved = {window.budget: window for window in map(Window.load, state["open"])}
        self._decayed = state["decayed"]
        # A budget that was given up before its fork gets another chance.
        ahead = [each for each in self._settings.token_budgets if not self._is_past_fork(each)]
        self.open_due(
            [each for each in self._settings.token_budgets if each in ahead or each not in state["finished"]],
            saved,
        )
        lowered = state["decaying"] is not None and not (
            same_decay and self._settings.decays_in_trunk(state["decaying"])
        )
        if self.unfinished and (lowered or self._decayed is not None):
            self.open, self.waiting = (
                self.open + [Window(each, self._meter.steps) for each in self.waiting],
                [],
            )
            self._decayed = None
            for window in self.open:
                window.spoil("the checkpoint was taken after the trunk itself had begun to decay")
        for window in self.open:
            recorded = len(window.steps) == (window.end or self._meter.position)[0] - window.start
            own = not window.steps or tuple(state["place"]) == (self._ranks.rank, self._ranks.size)
            if window.budget in self._settings.replayed_budgets and not (recorded and own):
                window.spoil("the checkpoint lacks this rank's fork; save each rank's own state_dict()")

    def end_lost(self) -> None:
        """Mark at once the open windows that a run has started without. Every rank calls this."""
        for window in list(self.open):
            if problem := self._ranks.first_problem(window.problem):
                self._end(window, Result({}, problem))

    def open_due(self, budgets: list[int], saved: dict[int, Window]) -> None:
        """Sort budgets into waiting and open ones, for a trunk that does not start from nothing."""
        meter, settings = self._meter, self._settings
        self.waiting, self.open = [], []
        for budget in budgets:
            fork, window = settings.fork_tokens(budget), saved.get(budget)
            if fork > meter.tokens or (settings.fork_dir and not window and not self._is_past_fork(budget)):
                self.waiting.append(budget)
                continue
            # The saved window serves only if its decay starts where this run's does.
            began = window.steps[0]["began"][1] if window and window.steps else fork
            if window is None or not 0 <= began - fork < max(2 * meter.largest, 1):
                window = Window(budget, meter.steps)
                if self._is_past_fork(budget):
                    window.spoil("the checkpoint was taken after the point where its decay starts")
            if meter.tokens >= budget:
                window.end = window.end or meter.position
            self.open.append(window)

    def _is_past_fork(self, budget: int) -> bool:
        """Whether an earlier step than the last one was the first to reach the budget's fork."""
        return self._meter.tokens - self._settings.fork_tokens(budget) >= max(self._meter.largest, 1)

    def _own_decay(self) -> Window | None:
        last = self.open[-1] if self.open else None
        return last if last and not last.problem and self._settings.decays_in_trunk(last.budget) else None

    def _finish(self, window: Window) -> None:
        window.end = window.end or self._meter.position
        try:
            self._end(window, self._result(window))
        except BranchFailed as error:
            self._end(window, Result({}, str(error)))
        except Postponed:
            pass

    def _result(self, window: Window) -> Result:
        in_trunk = window is self._own_decay()
        if in_trunk:
            self._decayed = self._meter.steps
        if problem := self._ranks.first_problem(window.problem):
            return Result({}, problem)
        assert window.end is not None
        steps = window.end[0] - window.start
        if steps < 2:
            return Result({}, "its decay would last under two steps; use a larger budget or smaller batches")
        if not any(map(any, self._history.latest.values())):
            return Result(
                {}, "the optimizer has taken no step with a learning rate, so there is none to decay"
            )
        if in_trunk:
            unreached = self._in_place.problem(self._rates.optimizers) if self._in_place else ""
            problem = self._ranks.first_problem(self._rates.overridden or unreached)
            return Result({}, problem) if problem else self.assess(window.budget)
        share = self._settings.rate_decay.share
        with self._run_log.clock_stopped(), self.replayer.branching(window) as branch:
            branch.play(lambda index, _: (share(index / steps), index / steps))
            self._save_weights(window.budget, branch.aside)
            return branch.evaluate()

    def _save_weights(self, budget: int, aside: Aside) -> None:
        if self._settings.weights_dir is not None:
            path = Path(self._settings.weights_dir, f"{self._file_name(budget)}.pt")
            try:
                with aside.withholding.lifted():
                    save_weights(self._training.model, path, self._ranks)
            except Exception as error:
                warn(f"could not save {path}: {describe_error(error)}")

    def _leave_to_job(self, window: Window, trunk: dict[str, Any]) -> None:
        settings = self._settings
        assert settings.fork_dir is not None
        folder = Path(settings.fork_dir, self._file_name(window.budget))
        decay = {"decay": settings.decay, "shape": settings.rate_decay.name, "floor": settings.decay_floor}
        self.open.remove(window)
        if self._history.steady_since >= self._meter.steps:
            problem = _IN_WARMUP
        else:
            with self._run_log.clock_stopped():
                problem = save_fork(
                    self._training, trunk | decay | {"budget": window.budget}, folder, self._ranks
                )
            problem = problem and f"its fork could not be saved ({problem})"
        if not problem and self._ranks.rank == 0:
            tell(f"budget {format_size(window.budget)}: run the decay with fork={str(folder)!r}")
        waits = Result({}, problem or f"waiting for the decay job of {folder}")
        self._run_log.point(window.budget, self._meter.position, waits, expected=not problem)

    def _end(self, window: Window, result: Result) -> None:
        self.open.remove(window)
        self._run_log.point(window.budget, window.end or self._meter.position, result)

    def _file_name(self, budget: int) -> str:
        """The runs of a ladder can share a folder."""
        return f"{self._run_log.identity['trunk'][:8]}-{budget}"
