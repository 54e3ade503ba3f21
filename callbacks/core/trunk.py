"""The core under every front end. A step is `begin` and `pause` around each call, then `end`."""

import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from sl_tracker.callbacks.core.branches import Branches
from sl_tracker.callbacks.core.evaluation import Result, evaluate_everywhere
from sl_tracker.callbacks.core.learning_rates import RateHistory, Rates
from sl_tracker.callbacks.core.preflight import foresee, state_cost
from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.core.run_log import RunLog
from sl_tracker.callbacks.core.run_state import Saved, pack, unpacked
from sl_tracker.callbacks.core.training import Training, unwrap
from sl_tracker.callbacks.counting.counter import Counter
from sl_tracker.callbacks.counting.meter import Meter
from sl_tracker.callbacks.notices import tell
from sl_tracker.callbacks.replay.rehearsal import Rehearsal, refuse_unreplayable
from sl_tracker.callbacks.replay.replayer import Replayer
from sl_tracker.callbacks.replay.window import Window
from sl_tracker.callbacks.schedule import WARMUP_STEPS
from sl_tracker.callbacks.settings import Settings
from sl_tracker.callbacks.state.snapshot import Snapshot
from sl_tracker.callbacks.state.tensor_store import TensorStore
from sl_tracker.errors import InputError


class Trunk:
    def __init__(self, training: Training, settings: Settings, fixed_tokens: bool = False) -> None:
        if settings.token_budgets and training.evaluate is None:
            raise InputError("budgets need a validation loss for their points; pass evaluate=")
        if settings.replayed_budgets and training.repeat is None:
            raise InputError("budgets need the step function to replay; pass it after the optimizer")
        self.training = training
        self.settings = settings
        self.ranks = Ranks(settings.data_group, training.device)
        self.meter = Meter(self.ranks, training.device, fixed_tokens)
        self.history = RateHistory()
        self.counter = Counter(training, settings, self.ranks)
        self.run_log = RunLog(settings, self.counter, self.meter, self.history, self.ranks)
        self.branches = Branches(training, settings, self.meter, self.history, self.run_log, self.ranks)
        self.rates = Rates(training.optimizers)
        self.replayer = Replayer(training, self.rates, self.ranks, settings.snapshot_dir)
        self.started = self.closed = False
        self._planned = (0, math.inf)  # steps of warm-up, and in all
        self._rehearsal = Rehearsal(self.replayer, training, self.ranks)
        self._recording: list[Window] = []
        self._first_step = True
        self._next_look = self._evaluated = 0  # steps
        self._next_evaluation = settings.next_evaluation(0)
        self._next_event = 0.0  # tokens

    def start(self, warmup_steps: int = 0, total_steps: float = math.inf) -> None:
        """Just before the first step, on every rank."""
        modules = [self.training.model]
        if self.training.repeat is not None:
            found = self.training.find()
            modules += [each for each in found.modules if _compiles(each, self.training.model)]
            if self.settings.replayed_budgets:
                refuse_unreplayable(self.training, found)
                cost = state_cost(self.training, self.settings)
                if self.ranks.rank == 0:
                    tell(cost)
            self.rates.add(found.optimizers)
        self.run_log.open()
        self.counter.watch(modules)
        known = (WARMUP_STEPS.get(optimizer, 0) for optimizer in self.rates.optimizers)
        self._planned = max(warmup_steps, *known), total_steps
        self.started = True
        self._prepare()

    @property
    def records(self) -> bool:
        """Whether the next call is taped."""
        return bool(self._recording)

    def begin(self, call: Any, batch: Any, share: float = 1.0) -> None:
        """`call` is what `Training.repeat` would need; `batch` is what tokens are counted in."""
        self.counter.add(call, batch, share)
        if self._recording:
            self.replayer.record(self._recording, call)
            if self._recording[0].problem:
                self._recording = []

    def pause(self) -> None:
        if self._recording:
            self.replayer.hand_back()

    def abandon(self) -> None:
        """The step raised, so it does not count."""
        self.counter.forget()
        self.replayer.forget_step()

    def end(self) -> None:
        """One optimizer step is done. Returns with the trunk in place, whatever ran in between."""
        meter, rates = self.meter, self.rates
        if self._recording:
            self.replayer.end_step(self._recording, meter.position)
        meter.add(*self.counter.take())
        steps = meter.steps
        logs = steps % self.settings.log_every == 0
        # An ordinary step ends within these few lines.
        eventful = self.run_log.logs_trunk and self.history.add(
            steps, rates.used, rates.on_device and not logs
        )
        rates.used = {}
        if logs:
            meter.settle()
            self.run_log.progress(rates.factor)
        if eventful or steps >= self._next_look or (meter.tokens >= self._next_event and not meter.lags):
            self._look()
        if steps >= self._next_evaluation:
            self._next_evaluation = self.settings.next_evaluation(steps)
            self._evaluate_if_new()

    def evaluate(self) -> Result:
        """Evaluate the trunk and log it. The trunk goes on as if this had not happened."""
        if self.training.evaluate is None:
            raise InputError("there is nothing to evaluate with; pass evaluate=")
        self.meter.settle()
        self._evaluated = self.meter.steps
        with self.run_log.clock_stopped():
            trunk = self._set_aside()
            with self.training.undone(trunk):
                result = evaluate_everywhere(self.training.evaluate, self.ranks, trunk)
            self.run_log.evaluation(result, decayed=self.rates.factor < 1)
        return result

    def close(self, failed: bool = False) -> None:
        """After a failure nothing here waits for other ranks, which may never come."""
        if self.closed:
            return
        self.closed = True
        try:
            if self.started and not failed:
                self.meter.settle()
                self.history.settle()
                if self.meter.steps % self.settings.log_every and not self._first_step:
                    self.run_log.progress(self.rates.factor)
                self._evaluate_if_new()
            if self.started:
                self.branches.close(None if failed else self.replayer)
        finally:
            self.counter.close()
            self.rates.close()
            self.replayer.stop()
            self.run_log.close(failed)

    def state_dict(self, forks: bool = True) -> dict[str, Any]:
        """Involves no other rank."""
        if self.replayer.in_branch:
            raise InputError("state_dict() was called in a branch; checkpoint in the loop, not in the step")
        self.meter.settle()
        self.run_log.flush()
        saved = Saved(
            identity=dict(self.run_log.identity),
            facts=dict(self.run_log.facts),
            rates=self.history.state_dict(),
            rehearsed=self._rehearsal.passed,
        )
        return pack(self.meter, saved, self.branches.state_dict(forks))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with unpacked(state) as (counters, saved, branches):
            self.run_log.resume(saved.identity, saved.facts)
            self.meter.settle()
            vars(self.meter).update(counters)
            self.history.load_state_dict(saved.rates)
            self.branches.load_state_dict(branches)
        self._rehearsal.passed |= saved.rehearsed
        self._rehearsal.window = None
        self._first_step, self._next_look = True, 0
        self._evaluated = self.meter.steps
        self._next_evaluation = self.settings.next_evaluation(self.meter.steps)
        self.replayer.stop()
        self._prepare()

    def _look(self) -> None:
        """Besides logging, the only place where a step may wait for a GPU or for other ranks."""
        meter = self.meter
        meter.settle()
        self.history.settle()
        self._next_look = 0  # if a branch is interrupted, it is tried again on the next step
        try:
            if self._first_step:
                self._after_first_step()
            elif self._rehearsal.is_due(meter.steps):
                with self.run_log.clock_stopped():
                    self._rehearsal.hold(meter.steps, again=bool(self.branches.unfinished))
            self.branches.advance(self.replayer, self.state_dict)
        finally:
            self._prepare()
        self._next_event = self.branches.next_event()
        if not (self._rehearsal.window or self.branches.decaying):
            # Steps are taken to be at most twice the largest so far; a larger one delays a fork a little.
            distance = min(self._next_event - meter.tokens, 1e18)
            self._next_look = meter.steps + int(distance // (2 * meter.largest + 1))

    def _after_first_step(self) -> None:
        meter = self.meter
        self._first_step = False
        self.run_log.describe(self.counter.flops_facts())
        each = meter.tokens / meter.steps
        warmup, total = self._planned
        for message in foresee(
            self.settings, self.branches.waiting, (warmup - 1) * each, (total + 1) * each - 1
        ):
            self.run_log.warn(message)
        if self.settings.replayed_budgets:
            self.branches.drop_oversized(self.counter.batch_bytes / max(each, 1))
            # Not from step 0: DDP rebuilds its buckets after the first step, which changes its rounding.
            self._rehearsal.plan(meter.steps)
        self.run_log.start_clock()

    def _prepare(self) -> None:
        """For the next step."""
        branches, trial = self.branches, self._rehearsal.window
        self._recording = branches.recording()
        if trial and trial.recording and trial.start <= self.meter.steps:
            self._recording.append(trial)
        if not self._recording:
            self.replayer.stop()
        pinned: Any = None if self.run_log.logs_trunk else self.history.latest
        self.rates.reset(branches.trunk_factor(), pinned)

    def _evaluate_if_new(self) -> None:
        # Once the trunk itself has decayed, its point says all there is to say.
        new = self._evaluated < self.meter.steps and self.rates.factor > 0
        if self.training.evaluate and new and self.run_log.logs_trunk:
            self.evaluate()

    def _set_aside(self) -> Snapshot:
        """Weights too, where they are known to fit: `evaluate` may load an average into the model."""
        found = self.training.find()
        try:
            return Snapshot(
                found, TensorStore(self.settings.snapshot_dir), bool(self.settings.replayed_budgets)
            )
        except (OSError, RuntimeError, MemoryError):
            return Snapshot(found, TensorStore(), weights=False)


def _compiles(wrapper: nn.Module, model: nn.Module) -> bool:
    """Whether the step calls the model through a `torch.compile` wrapper that the run was not given."""
    return "_orig_mod" in wrapper._modules and unwrap(wrapper) in set(model.modules())
