"""Holds a trunk to the job that a study gave it: to its learning rates, and to its FLOPs.

It also ends a job that has diverged, and says when one should save a checkpoint or leave.
"""

import math
import signal
import threading
import time
from contextlib import suppress
from typing import Any

from sl_tracker.callbacks.core.evaluation import Result
from sl_tracker.callbacks.core.learning_rates import Rates, Used, innermost, write_rates
from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.core.training import Training
from sl_tracker.callbacks.counting.counter import Counter
from sl_tracker.callbacks.counting.meter import Meter
from sl_tracker.callbacks.counting.tokens import count_tokens
from sl_tracker.callbacks.notices import tell
from sl_tracker.callbacks.settings import Settings
from sl_tracker.callbacks.torch_internals import local
from sl_tracker.callbacks.trunk.branches import Branches
from sl_tracker.callbacks.trunk.run_log import RunLog
from sl_tracker.design.jobs import DIVERGED, TOO_COSTLY
from sl_tracker.errors import InputError
from sl_tracker.running.launched_job import INTERRUPTED_EXIT, LaunchedJob, Report, checkpoint_dir

CHECKPOINT_SECONDS = 600.0
# A review makes the ranks wait for each other and for the GPU, so it comes about once in this time.
_REVIEW_SECONDS, _MOST_STEPS_UNREVIEWED = 1.0, 10
# The report is rewritten each time that this share of the allowance has been spent.
_REPORTED_SHARE = 0.02
_TRIAL_STEPS = 4
# A loss has diverged if it is this many times that after the first step once, or the smaller twice in a row.
_BLOWN_UP, _NOT_LEARNING = 2.0, 1.1
# Padding makes a batch's real tokens fewer than its size, but a larger gap means another batch size.
_SAME_BATCH = 1.25


class JobOver(SystemExit):
    """A loop has asked for a step after its job's end, which the study's budget does not pay for."""


class JobControl:
    """Every rank calls the same methods and comes to the same decisions. Only the first one reports."""

    def __init__(
        self,
        job: LaunchedJob,
        training: Training,
        settings: Settings,
        parts: tuple[Meter, Counter, Rates, Branches, RunLog, Ranks],
    ) -> None:
        self.job = job
        self.checkpoint_dir = checkpoint_dir(job.folder) if job.folder else None
        self.wants_checkpoint = self.must_leave = False
        self._training, self._settings = training, settings
        self._meter, self._counter, self._rates, self._branches, self._run_log, self._ranks = parts
        self._peaks: dict[int, list[float]] = {}
        self._report = Report()
        # What this attempt had spent before Slurm requeued it, less what a checkpoint has put on the meter.
        self._offset = 0.0
        self._was_requeued = self._is_reviewed = self._was_signalled = False
        self._next_review = self._reviewed_steps = 0
        self._reviewed_at = self._saved_at = time.monotonic()
        self._handler: Any = None
        self._counted_tokens: float | None = 0.0
        self._first_loss, self._strikes, self._next_evaluation = math.nan, 0, 1

    @property
    def is_over(self) -> bool:
        return not self._branches.unfinished

    def start(self) -> None:
        """Just before the first step, and after any checkpoint has been loaded."""
        self._peaks = self._peak_rates()
        earlier = self._ranks.gather(Report.read(self.job.folder) if self.job.folder else None)[0]
        self._was_requeued = earlier is not None
        self._offset = (earlier.flops if earlier else 0.0) - self._meter.flops
        self._report.kept_flops = self._planned(self._settings.token_budgets, 0) - self._remaining()
        if self.job.folder and threading.current_thread() is threading.main_thread():
            self._handler = signal.signal(signal.SIGTERM, self._note_signal)
        if self.job.folder:
            self._run_log.describe({Report.start_fact(self.job.attempt): True})
        per_token = 0.0
        with suppress(InputError):  # The size of some models shows only in a step.
            per_token = self._counter.guess_per_token()
        # A model far larger than the study was told must not take even one step.
        if (first_step := per_token * self.job.tokens_per_step) > self.job.max_flops:
            self._report.params, self._report.flops_per_token = self._run_log.params, per_token
            self._stop(TOO_COSTLY, "even one step costs more than was reserved for the whole job")
        self._promise(self._spent() + first_step)

    def rates(self) -> Used:
        """The rates of the next step. They take the place of whatever the script's own scheduler sets."""
        step, warmup = self._meter.steps + 1, max(self.job.warmup_steps, 1)
        share = min(1.0, step / warmup)
        rates: Used = {number: [peak * share for peak in peaks] for number, peaks in self._peaks.items()}
        if step <= warmup:  # A script that reads its rate then finds the true one.
            for number, each in rates.items():
                write_rates(self._rates.optimizers[number], each)
        return rates

    def before_call(self, batch: Any) -> None:
        if self.is_over:
            raise JobOver(0)
        if not self._is_reviewed and self._counted_tokens is not None and batch is not None:
            try:
                self._counted_tokens += float(count_tokens(batch))
            except InputError:
                self._counted_tokens = None

    def after_step(self) -> None:
        meter = self._meter
        if self.is_over or (meter.steps < self._next_review and not self._is_signalled_alone()):
            return
        meter.settle()
        now = time.monotonic()
        each = (now - self._reviewed_at) / (meter.steps - self._reviewed_steps)
        own = self._was_signalled, self._has_lost_weights(), each, now - self._saved_at
        signalled, lost, seconds, unsaved = map(max, zip(*self._ranks.gather(own), strict=True))
        steps = max(1, min(_MOST_STEPS_UNREVIEWED, int(_REVIEW_SECONDS / max(seconds, 1e-9))))
        is_first, self._is_reviewed = not self._is_reviewed, True
        self._next_review, self._reviewed_steps, self._reviewed_at = meter.steps + steps, meter.steps, now
        if is_first:
            self._check_batch()
        needed = self._remaining() + is_first * bool(self._settings.replayed_budgets) * self._steps(
            _TRIAL_STEPS
        )
        if lost:
            self._stop(DIVERGED, f"the weights are not finite on step {meter.steps}")
        elif self._spent() + needed > self.job.max_flops * (1 + 1e-9):
            if self._was_requeued:  # The driver knows whether the budget can pay for the work that was lost.
                raise SystemExit(INTERRUPTED_EXIT)
            cost = self._spent() + needed
            self._stop(TOO_COSTLY, f"it takes {cost:.3g} FLOPs, and {self.job.max_flops:.3g} were reserved")
        elif self.job.folder:
            self.must_leave = bool(signalled)
            self.wants_checkpoint = self.must_leave or unsaved > CHECKPOINT_SECONDS
            self._report_ahead(steps)

    def wants_evaluation(self) -> bool:
        """Divergence shows early, before the trunk's usual evaluations have begun."""
        steps = self._meter.steps
        if self.is_over or not 0 < self._next_evaluation <= steps:
            return False
        self._next_evaluation = 2 * max(steps, self.job.warmup_steps, 4)
        if self._next_evaluation >= self._settings.next_evaluation(0):
            self._next_evaluation = 0
        return True

    def judge(self, result: Result) -> None:
        """End the job if this evaluation of the trunk shows that it has diverged."""
        loss, first = result.metrics.get("loss"), self._first_loss
        if self._meter.steps == 1 and result.problem.startswith("evaluate raised"):
            raise InputError(f"the job would give no point, since {result.problem}")
        if loss is None or self.is_over:
            return
        if self._meter.steps == 1:
            self._first_loss = loss
        ratio = loss / first if first > 0 else 0.0
        self._strikes = self._strikes + 1 if ratio > _NOT_LEARNING else 0
        if not math.isfinite(loss) or ratio > _BLOWN_UP or self._strikes > 1:
            began = f", up from {first:.4g}" if math.isfinite(first) else ""
            self._stop(DIVERGED, f"the loss is {loss:.4g} on step {self._meter.steps}{began}")

    def finish_checkpoint(self, is_saved: bool) -> None:
        """The front end has done what it could about `wants_checkpoint`. The job leaves now if it must."""
        self.wants_checkpoint, self._saved_at = False, time.monotonic()
        if is_saved:
            self._report.kept_flops = self._planned(self._settings.token_budgets, 0) - self._remaining()
            self._send(self._report.flops)
        if self.must_leave:
            raise SystemExit(INTERRUPTED_EXIT)

    def close(self, in_step: bool) -> None:
        """`in_step` is whether a step was broken off, which then counts as spent."""
        if self._handler is not None:
            signal.signal(signal.SIGTERM, self._handler)
        if self._ranks.size == 1:
            self._meter.settle()
        unsettled = self._meter.steps - self._reviewed_steps if self._meter.is_behind else 0
        self._send(self._spent() + self._steps(in_step + unsettled))
        if self.job.folder:
            self._run_log.describe({Report.fact(self.job.attempt): self._report.to_json()})

    def _peak_rates(self) -> dict[int, list[float]]:
        """The script's own rates, scaled so that its main group has the job's, unless some group has it."""
        optimizers = self._rates.optimizers

        def own(group: dict[str, Any]) -> float:
            # A scheduler has already moved the rate, and has kept the script's own beside it.
            return float(group.get("max_lr", group.get("initial_lr", group.get("lr"))) or 0)

        groups = [
            group for optimizer in innermost(optimizers) for group in optimizer.param_groups if own(group)
        ]
        if not groups:
            raise InputError("a study sets the learning rate, so the optimizer needs one that is above zero")
        scale = 1.0
        if not any(math.isclose(own(group), self.job.lr, rel_tol=1e-6) for group in groups):
            ignored = self._counter.head_and_embeddings()
            main = max(
                groups, key=lambda group: sum(p.numel() for p in group["params"] if id(p) not in ignored)
            )
            scale = self.job.lr / own(main)
            if self._ranks.rank == 0:
                tell(f"the job's learning rate of {self.job.lr:.3g} takes the place of {own(main):.3g}")
        return {
            number: [own(group) * scale for group in optimizer.param_groups]
            for number, optimizer in enumerate(optimizers)
        }

    def _check_batch(self) -> None:
        """Where the job's word stands for the batch size, a script that ignores it would give a wrong D."""
        settings, stated = self._settings, self.job.tokens_per_step
        if not settings.batch_is_the_jobs:
            return
        counts = self._ranks.gather(self._counted_tokens)
        if not math.isclose(self._meter.largest, stated, rel_tol=1e-3):
            raise InputError("some ranks share a batch, so pass data_group= or tokens_per_step=")
        counted = sum(filter(None, counts)) * self._ranks.data_size / self._ranks.size
        if all(counts) and not 1 / _SAME_BATCH < counted / stated < _SAME_BATCH:
            raise InputError(
                f"the job is for {stated} tokens a step, but this step had {counted:.0f}; change the batch "
                "size, or the study's tokens_per_step, or give the callback its own tokens_per_step="
            )

    def _has_lost_weights(self) -> bool:
        """A gradient that is not finite reaches the first and the last weights alike."""
        trained = [each for each in self._training.model.parameters() if each.requires_grad]
        return not all(bool(local(each.detach()).isfinite().all()) for each in trained[:1] + trained[-1:])

    def _steps(self, count: float) -> float:
        """The FLOPs of so many average steps."""
        meter = self._meter
        return count * (meter.flops / meter.steps if meter.steps else self.job.flops / self.job.steps)

    def _spent(self) -> float:
        return self._offset + self._meter.flops + self._steps(self._training.repeated_steps)

    def _remaining(self) -> float:
        return self._planned(self._branches.unfinished, self._meter.tokens)

    def _planned(self, budgets: Any, reached: float) -> float:
        """The FLOPs that these budgets take, in the trunk beyond `reached` tokens and in their branches."""
        settings, each = self._settings, self._run_log.tokens_per_step or self.job.tokens_per_step

        def step_of(tokens: float) -> int:
            return math.ceil(round(tokens / each, 6))

        replayed = (budget for budget in budgets if budget in settings.replayed_budgets)
        branches = sum(step_of(budget) - step_of(settings.fork_tokens(budget)) for budget in replayed)
        return self._steps(step_of(max(max(budgets, default=0) - reached, 0)) + branches)

    def _report_ahead(self, steps: int) -> None:
        """Report what may be spent by the next review before it is, so that a kill hides nothing."""
        soon = self._meter.tokens + steps * self._meter.largest
        due = [budget for budget in self._branches.unfinished if budget <= soon]
        ahead = self._spent() + self._steps(steps + _TRIAL_STEPS) + self._planned(due, math.inf)
        if ahead > self._report.flops:
            self._promise(ahead)

    def _promise(self, flops: float) -> None:
        self._send(min(flops + self.job.max_flops * _REPORTED_SHARE, self.job.max_flops))

    def _send(self, flops: float) -> None:
        meter, report = self._meter, self._report
        report.flops, report.tokens = flops, meter.tokens
        if meter.tokens and meter.flops:
            # The script's own keywords, such as a longer decay, may make each of the job's tokens dearer.
            as_planned = self._planned(self._settings.token_budgets, 0) / self.job.trained_tokens
            report.params = self._run_log.params
            report.flops_per_token = max(meter.flops / meter.tokens, as_planned)
        if self.job.folder and self._ranks.rank == 0:
            # On a machine without the driver's disk, the report goes through MLflow alone.
            with suppress(OSError):
                report.write(self.job.folder)

    def _stop(self, status: str, reason: str) -> None:
        self._report.stopped, self._report.reason = status, reason
        self._branches.give_up(f"{status}: {reason}")

    def _is_signalled_alone(self) -> bool:
        return self._was_signalled and self._ranks.size == 1

    def _note_signal(self, *_: object) -> None:
        self._was_signalled = True
