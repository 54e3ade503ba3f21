"""The loop of a study: see what has ended, ask the policy what to run, record that, and start it.

The driver keeps nothing that matters in memory. Each act is an entry in the journal first, so it may be
killed between any two lines, and several drivers may serve one study.
"""

import os
import shutil
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from sl_tracker.analysis.outcomes import Outcome
from sl_tracker.credentials import public_uri
from sl_tracker.design.exploration import decide_with_inputs
from sl_tracker.design.jobs import CHECK, CRASHED, FINISHED, TOO_COSTLY, Job
from sl_tracker.design.policy import Decision
from sl_tracker.design.study_settings import StudySettings
from sl_tracker.errors import InputError, SlTrackerError, TooFewPoints
from sl_tracker.plain import digest
from sl_tracker.running.endings import find_ending
from sl_tracker.running.history import END, FINISH, HALT, INTERRUPTED, Attempt, Ending, History
from sl_tracker.running.launched_job import LaunchedJob, Report, checkpoint_dir
from sl_tracker.running.launcher import Launcher, ProcessId
from sl_tracker.running.outcome import planned_flops
from sl_tracker.running.progress import Progress, forecast_of
from sl_tracker.tracking.study_journal import Journal
from sl_tracker.tracking.study_publication import draw_report, load_publisher, publish_study
from sl_tracker.wording import pluralize

_POLL_SECONDS = 0.05
# Only another driver's entries are news that no launcher brings.
_JOURNAL_SECONDS = 15.0
# A job on a machine that cannot be seen from here counts as lost once its trunk has logged nothing this long.
_SILENCE_SECONDS = 1800
_STOP_SECONDS = 120
# Beyond this, a job that is interrupted again and again with nothing saved counts as crashed.
_MOST_FRUITLESS_INTERRUPTIONS = 5


@dataclass(frozen=True)
class Place:
    """Where a study keeps its results, and its jobs their files. `uri` may hold credentials."""

    uri: str
    experiment: str
    study: str | None
    folder: Path


class Driver:
    """`launchers` are known by the name in their handles, and the `chosen` one gets the new jobs."""

    def __init__(
        self,
        settings: StudySettings,
        place: Place,
        journal: Journal,
        launchers: Mapping[str, Launcher],
        chosen: str,
        slots: int,
        progress: Progress,
    ) -> None:
        self._settings, self._place, self._journal = settings, place, journal
        self._launchers, self._slots, self._progress = launchers, slots, progress
        self._launcher = launchers[chosen]
        self._me = ProcessId.of(os.getpid())
        self._interruptions: Counter[tuple[str, float]] = Counter()
        self._final: Outcome | None = None
        self._heard_at: dict[int, float] = {}
        self.history = self._read_history()

    def run(self) -> Outcome:
        """Go on until the study is over, and give its published analysis."""
        self._require_same_recipe()
        if not self._is_finished():
            self._journal.set_status("RUNNING")
            place, jobs = self._place, len(self.history.jobs)
            verb = f"Continuing, after {pluralize(jobs, 'job')}," if jobs else "Starting"
            where = f"{place.experiment!r} at {public_uri(place.uri)}"
            self._progress.tell(f"{verb} the study in {where}. The jobs' logs are in {place.folder}.")
        try:
            while (published := self._advance()) is None:
                load_publisher()
                self._wait()
            return published
        except KeyboardInterrupt:
            self._stop_jobs()
            raise
        finally:
            self._progress.clear()
            for launcher in self._launchers.values():
                launcher.close()

    def _advance(self) -> Outcome | None:
        """Do all that can be done now. The result is None until the study is over."""
        while True:
            self._settle_ended()
            history, known = self.history, len(self._journal.entries)
            if self._is_finished():
                return self._final or self._publish(None)
            # Jobs that still run may yet show that the training does work.
            if history.fault and not history.live:
                self._halt(history.fault)
            elif not history.fault:
                self._launch_or_finish()
            if len(self._journal.entries) == known:
                return None

    def _launch_or_finish(self) -> None:
        history = self.history
        free = sorted(set(range(self._slots)) - {attempt.slot for attempt in history.live})
        free = free[: max(self._slots - len(history.live), 0)]
        if not free:
            return
        if again := next((each for each in history.unfinished if each.needed <= history.unreserved), None):
            self._launch(again.last.job, free[0], min(again.last.job.max_flops, history.unreserved))
            return
        decision = self._decide(len(free))
        for job, slot in zip(filter(self._may_launch, decision.jobs), free, strict=False):
            if job.role == CHECK:
                self._launch_check(job, slot, decision)
                return
            if not self._launch(job, slot, job.max_flops):
                return
        if not self.history.live:
            self._finish(decision)

    def _decide(self, slots: int) -> Decision:
        history, settings = self.history, self._settings
        settings = replace(settings, flops=settings.flops - history.spent_on_other_sizes)
        decision = decide_with_inputs(settings, history.results, history.pending, slots)
        self._progress.learned(decision.stage, decision.fit, decision.target)
        return decision

    def _may_launch(self, job: Job) -> bool:
        """Whatever the policy asks for, the budget holds, and a job is repeated only with more room."""
        earlier = self.history.jobs.get(job.id)
        has_run = earlier and (earlier.last.status != TOO_COSTLY or job.max_flops <= earlier.last.allowance)
        return not has_run and job.max_flops <= self.history.unreserved

    def _launch(self, job: Job, slot: int, allowance: float) -> bool:
        """The result is False if another driver has written to the journal first."""
        journal, place, is_again = self._journal, self._place, job.id in self.history.jobs
        number = len(journal.entries)
        folder = str(place.folder / journal.run_id[:8] / job.id / f"attempt-{number}")
        handle = self._launcher.reserve(slot)
        attempt = Attempt(number, job, allowance, slot, handle, folder, self._me, time.time())
        if not self._append(attempt.launch_entry()):
            return False
        launched = LaunchedJob(
            **vars(replace(job, max_flops=allowance)),
            experiment=place.experiment,
            tracking_uri=public_uri(place.uri),
            study=place.study,
            trunk=journal.trunk_of(job.id),
            attempt=number,
            folder=folder,
        )
        try:
            self._launcher.start(launched, attempt)
        except (SlTrackerError, OSError):
            self._record_ending(attempt, Ending(INTERRUPTED))
            raise
        self._progress.started(job, is_again)
        return True

    def _wait(self) -> None:
        """Return once a job has ended, or another driver has written something."""
        known, due = len(self._journal.entries), time.monotonic() + _JOURNAL_SECONDS
        while len(self._journal.entries) == known and all(map(self._is_running, self.history.live)):
            self._progress.show(self.history)
            time.sleep(_POLL_SECONDS)
            if time.monotonic() > due:
                self._journal.read()
                due = time.monotonic() + _JOURNAL_SECONDS
        self._journal.read()
        self.history = self._read_history()

    def _is_running(self, attempt: Attempt) -> bool:
        is_running = self._launchers[attempt.handle["launcher"]].is_running(attempt)
        if is_running is not None:
            return is_running
        # All that can be known of a job on another machine is what its trunk sends to MLflow.
        if time.monotonic() > self._heard_at.get(attempt.number, -_JOURNAL_SECONDS) + _JOURNAL_SECONDS:
            facts = self._journal.facts_of(attempt.job.id) or {}
            heard = max(attempt.time, self._journal.last_logged(attempt.job.id))
            if Report.fact(attempt.number) in facts or time.time() > heard + _SILENCE_SECONDS:
                return False
            self._heard_at[attempt.number] = time.monotonic()
        return True

    def _settle_ended(self) -> None:
        for attempt in [each for each in self.history.live if not self._is_running(each)]:
            has_died = self._launchers[attempt.handle["launcher"]].has_died(attempt)
            ending = find_ending(attempt, self._journal, self._place.uri, has_died)
            if ending.status == INTERRUPTED:
                self._interruptions[key := (attempt.job.id, ending.kept_flops)] += 1
                if self._interruptions[key] > _MOST_FRUITLESS_INTERRUPTIONS:
                    ending = replace(ending, status=CRASHED, reason="It is interrupted each time.")
            self._record_ending(attempt, ending)
            self._progress.ended(self.history.attempts[attempt.number])
            if not self.history.jobs[attempt.job.id].is_unfinished:
                shutil.rmtree(checkpoint_dir(attempt.folder), ignore_errors=True)

    def _record_ending(self, attempt: Attempt, ending: Ending) -> None:
        while self.history.attempts[attempt.number].ending is None:
            self._append({"event": END, "attempt": attempt.number, **asdict(ending)})

    def _launch_check(self, job: Job, slot: int, decision: Decision) -> None:
        """Publish the forecast that the ledger will score, and draw its report while the check trains."""
        published = self._publish(decision, draw_later=True)
        assert published.analysis is not None
        forecast = forecast_of(published.analysis.fit, job.params, job.budgets[-1], job.inputs)
        self._progress.tell(f"Published the {forecast}")
        self._launch(job, slot, job.max_flops)
        self._journal.despite_outages(lambda: draw_report(self._place.uri, published))

    def _finish(self, decision: Decision) -> None:
        reason = decision.stop or "what is left of the budget pays for no further job"
        try:
            if not any(result.status == FINISHED for result in self.history.results):
                raise TooFewPoints("no job has finished")
            published = self._publish(decision)
        except TooFewPoints as error:
            self._halt(f"the study has ended without a law, since {reason} ({str(error).rstrip('.')})")
        else:
            if self._append({"event": FINISH, "settings": self._digest(), "reason": reason}):
                self._final = published
                self._journal.set_status("FINISHED")

    def _halt(self, message: str) -> None:
        """Raise the error, unless another driver has written first. The next run tries the crashes anew."""
        endings = [each.ending for each in self.history.crashes_in_a_row or self.history.attempts.values()]
        last = next((each.reason for each in reversed(endings) if each and each.reason), "")
        if self._journal.entries[-1:] == [{"event": HALT}] or self._append({"event": HALT}):
            self._journal.set_status("FAILED")
            raise SlTrackerError(f"{message.rstrip('.')}." + (f" Of the last job: {last}" if last else ""))

    def _publish(self, decision: Decision | None, draw_later: bool = False) -> Outcome:
        """Publish the analysis unless it is current. A `decision` says which points it leaves out."""
        place, journal, settings = self._place, self._journal, self._settings
        job_ids = [result.job.id for result in self.history.results]
        if decision is not None:
            journal.mark_left_out(job_ids, decision.left_out)
        run_ids = journal.point_runs(job_ids)
        return journal.despite_outages(
            lambda: publish_study(
                place.uri,
                place.experiment,
                run_ids,
                planned_flops(settings),
                settings.inputs.fit_settings,
                draw_later,
            )
        )

    def _stop_jobs(self) -> None:
        """After Ctrl-C, have the jobs save and exit. Those of another living driver are left to it."""
        self._journal.read()
        self.history = self._read_history()
        drivers = {attempt.number: ProcessId(*attempt.driver) for attempt in self.history.live}
        ours = [
            self.history.attempts[n] for n, each in drivers.items() if each == self._me or not each.is_alive()
        ]
        self._progress.tell("Stopping the jobs, which first save a checkpoint. Ctrl-C again kills them.")
        with suppress(KeyboardInterrupt):
            self._signal(ours, at_once=False)
        self._signal(ours, at_once=True)
        self._settle_ended()
        self._journal.set_status("KILLED")
        self._progress.tell("The study is paused. Run the same command to continue it.")

    def _signal(self, attempts: list[Attempt], at_once: bool) -> None:
        deadline = time.monotonic() + _STOP_SECONDS
        running = [(self._launchers[each.handle["launcher"]], each) for each in attempts]
        for launcher, attempt in running:
            if launcher.is_running(attempt):
                launcher.stop(attempt, at_once)
        while time.monotonic() < deadline and any(launcher.is_running(each) for launcher, each in running):
            time.sleep(_POLL_SECONDS)

    def _append(self, entry: Mapping[str, object]) -> bool:
        is_written = self._journal.append(entry)
        self.history = self._read_history()
        return is_written

    def _read_history(self) -> History:
        return History(self._journal.entries, self._settings.flops, self._settings.sizes, self._digest())

    def _digest(self) -> str:
        return digest(repr(self._settings))

    def _is_finished(self) -> bool:
        return self.history.finish is not None and self.history.finish["settings"] == self._digest()

    def _require_same_recipe(self) -> None:
        """Losses of two batch sizes or decays do not lie on one law."""
        jobs = [each.job for each in self.history.attempts.values() if each.status in (FINISHED, "running")]
        if first := next((job for job in jobs if set(job.inputs) != set(self._settings.inputs.names)), None):
            raise InputError(
                f"this study has jobs with the inputs {sorted(first.inputs)}, and now they are "
                "others; to start another study, give it another experiment or study name"
            )
        for name in ("tokens_per_step", "decay"):
            now = getattr(self._settings, name)
            if other := next((getattr(job, name) for job in jobs if getattr(job, name) != now), None):
                raise InputError(
                    f"this study has jobs with {name} {other}, and now it is {now}; to start another study, "
                    "give it another experiment or study name"
                )
