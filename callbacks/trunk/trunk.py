"""The core under every front end. A step is `begin` and `pause` around each call, and then `end`."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import nn

from sl_tracker.callbacks.core.evaluation import Result
from sl_tracker.callbacks.core.learning_rates import RateHistory, Rates
from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.core.training import Training, unwrap
from sl_tracker.callbacks.counting.counter import Counter
from sl_tracker.callbacks.counting.meter import Meter
from sl_tracker.callbacks.notices import tell
from sl_tracker.callbacks.replay.recording import Recording
from sl_tracker.callbacks.replay.trial import Trial
from sl_tracker.callbacks.replay.window import Step, Window
from sl_tracker.callbacks.schedule import WARMUP_STEPS
from sl_tracker.callbacks.settings import Settings
from sl_tracker.callbacks.state.found import Found
from sl_tracker.callbacks.torch_internals import compiled_inner
from sl_tracker.callbacks.trunk import run_state
from sl_tracker.callbacks.trunk.branches import Branches
from sl_tracker.callbacks.trunk.job_control import JobControl
from sl_tracker.callbacks.trunk.preflight import foresee, state_cost
from sl_tracker.callbacks.trunk.run_log import RunLog
from sl_tracker.callbacks.trunk.token_history import TokenHistory
from sl_tracker.errors import InputError
from sl_tracker.running.launched_job import LaunchedJob

T = TypeVar("T")


class Trunk:
    def __init__(self, training: Training, settings: Settings, fixed_tokens: bool = False) -> None:
        """`fixed_tokens` promises that every step has the same number of tokens."""
        if settings.token_budgets and training.evaluate is None:
            raise InputError("budgets need a validation loss for their points; pass evaluate=")
        if settings.replayed_budgets and training.repeat is None:
            raise InputError("budgets need the step function to replay; pass it after the optimizer")
        self.training = training
        self.settings = settings
        self.ranks = ranks = Ranks(settings.data_group, training.device)
        self.meter = meter = Meter(ranks, training.device, fixed_tokens)
        self.rates = rates = Rates(training)
        self.history = RateHistory()
        self._recording = Recording(training, rates)
        training.snapshot_dir, training.has_branches = settings.snapshot_dir, bool(settings.replayed_budgets)
        training.on_decay, training.interruption = settings.on_decay, self._recording.interrupted
        self.counter = Counter(training, settings, ranks)
        self.run_log = RunLog(settings, self.counter, meter, self.history, ranks)
        self.branches = Branches(training, settings, meter, rates, self.history, self.run_log, ranks)
        self.token_history = TokenHistory(training, rates, ranks)
        self.job: JobControl | None = None
        if isinstance(settings.job, LaunchedJob):
            parts = meter, self.counter, rates, self.branches, self.run_log, ranks
            self.job = JobControl(settings.job, training, settings, parts)
        self.started = self.closed = False
        self._was_broken_off = False  # whether the last step began and did not end
        self._trial = Trial(self.branches.replayer, training, ranks)
        self._warmup_steps = 0
        self._first_call = self._first_step = True  # of this process, or since a state was loaded
        self._next_look = self._evaluated = 0  # steps
        self._next_evaluation = settings.next_evaluation(0)
        self._next_event = 0.0  # tokens
        if settings.earlier_tokens:
            meter.tokens = settings.earlier_tokens
            self.branches.open_due(list(settings.token_budgets), {})

    def start(self, warmup_steps: int = 0, total_steps: float = math.inf) -> None:
        """Just before the first step, on every rank."""
        training = self.training
        found = training.start()
        modules = [training.model]
        if training.repeat is not None:
            modules += [each for each in found.modules if _compiles(each, training.model)]
            self.adopt_optimizers(found)
            if self.settings.token_budgets:
                self.rates.watch_for_others()
        if self.settings.replayed_budgets:
            cost = state_cost(training, self.settings)
            if self.ranks.rank == 0:
                tell(cost)
        self.run_log.open()
        self.counter.watch(modules)
        known = (WARMUP_STEPS.get(optimizer, 0) for optimizer in self.rates.optimizers)
        self._warmup_steps, self.branches.planned_steps = max([warmup_steps, *known]), total_steps
        self.started = True
        if self.job:
            self._warmup_steps = self.job.job.warmup_steps
            self.job.start()
        self._prepare()

    def adopt_optimizers(self, found: Found | None = None) -> None:
        """Take in the optimizers that the step uses, though the run was not given them."""
        found = found or self.training.find()
        self.rates.add([each for each in found.optimizers if found.scopes[found.paths[id(each)]].in_step])

    @property
    def records(self) -> bool:
        """Whether the next call is recorded."""
        return bool(self._recording.windows)

    def begin(self, call: Any, batch: Any, share: float = 1.0, counts: bool = True) -> None:
        """`call` is what `Training.repeat` would need, and `batch` is what tokens are counted in."""
        if self._first_call:
            self._before_first_call()
        if self.job:
            self.job.before_call(batch)
        self._was_broken_off = True
        self.rates.in_step = self.training.repeat is not None
        if self._recording.windows:
            self._recording.begin_call(call)
        # Last, so that hooks which the counter puts on the model are not taken for the loop's doing.
        if counts:
            self.counter.add(call, batch, share)

    def draw(self, source: Callable[[], T]) -> T:
        """Take an item from a recorded iterator, on behalf of the step that is under way."""
        item = self._recording.draw(source)
        self.counter.add(None, item, 0)
        return item

    def pause(self) -> None:
        if self._recording.windows:
            self._recording.end_call()

    def abandon(self) -> None:
        """The step raised, so it does not count."""
        self.counter.forget()
        self._recording.forget_step()
        self.rates.in_step = False
        self._prepare()

    def end(self, result: Any = None) -> Any:
        """One optimizer step is done. Returns with the trunk in place, whatever ran in between.

        Gives the step's `result` back. Where a branch has overwritten a tensor in it, that is a copy.
        """
        meter, rates, held = self.meter, self.rates, self.training.result
        rates.in_step = False
        if self._recording.windows:
            self._recording.end_step(meter.position)
        held.append(result)
        try:
            meter.add(*self.counter.take())
            steps, self._was_broken_off = meter.steps, False
            logs = steps % self.settings.log_every == 0
            later = rates.on_device and not logs
            eventful = self.run_log.logs_trunk and self.history.add(steps, rates.used, later)
            rates.used, rates.norms = {}, None
            if self._first_step:
                self._describe_first_step()
            if eventful or self._first_step or rates.factor != 1:
                self.run_log.schedule.follow(steps, rates.factor)
            if logs:
                meter.settle()
                self.run_log.progress(rates.factor)
                self.token_history.check(wait=False)
            if eventful or steps >= self._next_look or (meter.tokens >= self._next_event and not meter.lags):
                self._look()
            if steps >= self._next_evaluation:
                self._next_evaluation = self.settings.next_evaluation(steps)
                self._evaluate_if_new()
            if self.job:
                self._follow_job(self.job)
        finally:
            result = held.pop()
        return result

    def evaluate(self) -> Result:
        """Evaluate the trunk and log it. The trunk goes on as if this had not happened."""
        if self.training.evaluate is None:
            raise InputError("there is nothing to evaluate with; pass evaluate=")
        self.meter.settle()
        self._evaluated = self.meter.steps
        with self.run_log.clock_stopped():
            with self.training.weights_kept() as aside:
                result = self.training.evaluate_aside(aside, self.ranks)
            self.run_log.evaluation(result, decayed=self.rates.factor < 1)
        if aside.damage:
            self.run_log.warn(aside.damage)
        if self.job:
            self.job.judge(result)
        return result

    def point_here(self, budget: int) -> None:
        """Record the trunk as it is now as a point, when its own schedule has annealed it."""
        self.meter.settle()
        problem = self.history_problem()
        result = Result({}, problem) if problem else self.branches.assess(budget)
        self.run_log.point(budget, self.meter.position, result)

    def history_problem(self) -> str:
        """Why the count of tokens cannot be trusted, if it cannot. Every rank must ask."""
        self.token_history.check(wait=True)
        return self.ranks.first_problem(self.token_history.problem)

    def close(self, failed: bool = False) -> None:
        """After a failure nothing here waits for other ranks, which may never come."""
        if self.closed:
            return
        self.closed = True
        try:
            if self.started and not failed:
                self.meter.settle()
                self.history.settle()
                self.run_log.schedule.mark(self.meter.steps)
                if self.meter.steps % self.settings.log_every and not self._first_step:
                    self.run_log.progress(self.rates.factor)
                self._evaluate_if_new()
                self._give_up_without_history()
            if self.started:
                self.branches.close(failed)
        finally:
            if self.job and self.started:
                self.job.close(self._was_broken_off)
            self.counter.close()
            self.rates.close()
            self._recording.note_edits()  # a checkpoint may still be taken of the open windows
            self._recording.follow([])
            self.run_log.close(failed)

    def state_dict(self, forks: bool = True) -> dict[str, Any]:
        """Involves no other rank."""
        if self.training.is_aside:
            return run_state.of_a_branch()
        meter = self.meter
        meter.settle()
        self._recording.note_edits()
        counters = run_state.counters_of(meter)
        # A checkpoint that the step saves after its update holds a model that has taken that step.
        updated = self.rates.in_step and bool(self.rates.used)
        if updated:
            counters = self._counters_after_step(counters)

        def unfinished_step(window: Window) -> list[Step]:
            return [self._recording.step_so_far(window, meter.position)] if updated and window.calls else []

        branches = self.branches.state_dict(forks, unfinished_step)
        parts = self.run_log, self.history, self.token_history
        return run_state.RunState(counters, *(each.state_dict() for each in parts), branches).packed()  # type: ignore[call-arg]

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with run_state.unpacked(state) as saved:
            self.run_log.load_state_dict(saved.log)
            self.meter.settle()
            vars(self.meter).update(saved.counters)
            self.history.load_state_dict(saved.rates)
            self.token_history.load_state_dict(saved.history)
            decay, facts = self.settings.rate_decay, saved.log["facts"]
            recipe = facts.get("decay"), facts.get("decay_shape"), facts.get("decay_floor", 0.0)
            self.branches.load_state_dict(
                saved.branches, recipe == (self.settings.decay, decay.name, decay.floor)
            )
        self._trial.window = None
        self._first_call = self._first_step = True
        self._next_look, self._evaluated = 0, self.meter.steps
        self._next_evaluation = self.settings.next_evaluation(self.meter.steps)
        self._recording.follow([])
        if self.started:
            self._prepare()

    def _counters_after_step(self, counters: dict[str, Any]) -> dict[str, Any]:
        """The step has not been counted yet, and counting it would involve other ranks."""
        tokens = self.run_log.tokens_per_step or (self.settings.size_of_step * self.ranks.data_size)
        per_token = (
            counters["flops"] / counters["tokens"] if counters["flops"] else self.counter.guess_per_token()
        )
        return counters | {
            "steps": counters["steps"] + 1,
            "tokens": counters["tokens"] + round(tokens),
            "flops": counters["flops"] + round(tokens) * per_token,
            "largest": max(counters["largest"], round(tokens)),
        }

    def _before_first_call(self) -> None:
        self._first_call = False
        self.token_history.check_start(self.training.find(), stated=self.settings.tokens_seen is not None)
        if self.token_history.problem and not self.branches.unfinished:
            self.run_log.warn(self.token_history.problem)
        self._give_up_without_history()
        self.branches.end_lost()
        self._prepare()

    def _follow_job(self, job: JobControl) -> None:
        job.after_step()
        if job.wants_evaluation():
            self._evaluate_if_new()
        if self.meter.steps <= job.job.warmup_steps:
            self._prepare()

    def _give_up_without_history(self) -> None:
        if self.branches.unfinished and (problem := self.history_problem()):
            self.branches.give_up(problem)

    def _look(self) -> None:
        """Besides logging, this is the only place where a step may wait for a GPU or for other ranks."""
        meter = self.meter
        meter.settle()
        self.history.settle()
        self._next_look = 0  # if a branch is interrupted, it is tried again on the next step
        try:
            if self._first_step:
                self._plan_after_first_step()
            elif self._trial.is_due(meter.steps):
                with self.run_log.clock_stopped():
                    self._trial.hold(meter.steps, again=bool(self.branches.unfinished))
            if meter.tokens >= self.branches.next_event():
                self._give_up_without_history()
                self.history.choose_groups(self.rates.optimizers, self.counter.head_and_embeddings())
            self.branches.advance(self.state_dict)
        except InputError as error:
            self.branches.refuse(str(error))
            raise
        finally:
            self._prepare()
        self._next_event = self.branches.next_event()
        if not (self._trial.window or self.branches.decaying):
            # Steps are taken to be at most twice the largest so far. A larger one delays a fork a little.
            distance = min(self._next_event - meter.tokens, 1e18)
            self._next_look = meter.steps + int(distance // (2 * meter.largest + 1))

    def _describe_first_step(self) -> None:
        meter, earlier = self.meter, self.run_log.earlier_tokens
        meter.settle()
        self.history.settle()
        if meter.steps == 1 and meter.tokens > earlier:
            meter.flops *= meter.tokens / (meter.tokens - earlier)  # earlier tokens cost as much as these
        self.run_log.describe(self.counter.flops_facts())
        self.history.choose_groups(self.rates.optimizers, self.counter.head_and_embeddings())

    def _plan_after_first_step(self) -> None:
        self._first_step = False
        each, earlier = self.run_log.tokens_per_step, self.run_log.earlier_tokens
        warmup, total = self._warmup_steps, self.branches.planned_steps
        limits = earlier + (warmup - 1) * each, earlier + total * each
        for message in foresee(self.settings, self.branches.waiting, *limits, each):
            self.run_log.warn(message)
        if self.settings.replayed_budgets:
            self.branches.drop_oversized(self.counter.batch_bytes / max(each, 1))
        if set(self.settings.replayed_budgets).intersection(self.branches.unfinished):
            # Not from step 0: DDP rebuilds its buckets after the first step, which changes its rounding.
            self._trial.plan(self.meter.steps)
        self.run_log.start_clock()

    def _prepare(self) -> None:
        """Get ready for the next step."""
        windows, trial = self.branches.recording(), self._trial.window
        if trial and trial.recording and trial.start <= self.meter.steps:
            windows.append(trial)
        self._recording.follow(windows)
        # A decay job's own scheduler knows nothing of the trunk, so the trunk's rates are used.
        pinned: Any = None if self.run_log.logs_trunk else self.history.latest
        if self.job and self.run_log.logs_trunk:
            pinned = self.job.rates()
        factor, progress = self.branches.trunk_share()
        self.rates.reset(factor, pinned, progress)

    def _evaluate_if_new(self) -> None:
        # Once the trunk itself has decayed, its point says all there is to say.
        new = self._evaluated < self.meter.steps and self.rates.factor > 0
        if self.training.evaluate and new and self.run_log.logs_trunk:
            self.evaluate()


def _compiles(wrapper: nn.Module, model: nn.Module) -> bool:
    """Whether the step calls the model through a `torch.compile` wrapper that the run was not given."""
    return compiled_inner(wrapper) is not None and unwrap(wrapper) in set(model.modules())
