"""What a study's journal says: every attempt, what came of each job, and what has been spent.

All of it follows from the journal's entries alone, so every driver that reads them reaches the same view.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sl_tracker.design.jobs import CRASHED, TOO_COSTLY, Job, Result

LAUNCH, END, HALT, FINISH = "launch", "end", "halt", "finish"
INTERRUPTED = "interrupted"
_TRIES = 2
# Once something has worked, it takes this many failed jobs in a row to show that everything now fails.
_FAILURES_IN_A_ROW = 3


@dataclass(frozen=True)
class Ending:
    """How an attempt ended. `status` is one of those of a `Result`, or "interrupted".

    `losses` pairs each budget with its loss, and `reason` holds the end of the log after a crash.
    `ran_out_at` is the tokens after which the job's data ended, if that was before its last budget.
    """

    status: str
    flops: float = 0.0
    kept_flops: float = 0.0
    params: float | None = None
    flops_per_token: float | None = None
    losses: Sequence[tuple[int, float]] = ()
    reason: str = ""
    ran_out_at: float | None = None


@dataclass
class Attempt:
    """One launch of a job.

    Attributes:
        number: The number of its entry in the journal.
        allowance: The FLOPs that are reserved for it, and that the callback holds it to.
        handle: How its launcher knows it.
        driver: The process that launched it, and `time` is when, in seconds.
        forgiven: Whether it crashed before the study halted, or before it ended and was given other
            settings. The cause may have been mended since, so such a job is tried anew.
    """

    number: int
    job: Job
    allowance: float
    slot: int
    handle: Mapping[str, Any]
    folder: str
    driver: Sequence[Any]
    time: float
    ending: Ending | None = None
    forgiven: bool = False

    @property
    def status(self) -> str:
        return self.ending.status if self.ending else "running"

    def launch_entry(self) -> dict[str, Any]:
        names = ("allowance", "slot", "handle", "folder", "driver", "time")
        return {"event": LAUNCH, "job": self.job.record(), **{name: getattr(self, name) for name in names}}


@dataclass
class JobHistory:
    """The attempts at one job, oldest first."""

    attempts: list[Attempt] = field(default_factory=list)

    @property
    def last(self) -> Attempt:
        return self.attempts[-1]

    @property
    def endings(self) -> list[Ending]:
        return [attempt.ending for attempt in self.attempts if attempt.ending]

    @property
    def spent(self) -> float:
        return sum(ending.flops for ending in self.endings)

    @property
    def crashes(self) -> int:
        """Data that ran out would do so again, so that takes all the tries."""
        crashed = [each.ending for each in self.attempts if each.status == CRASHED and not each.forgiven]
        return sum(_TRIES if ending and ending.ran_out_at else 1 for ending in crashed)

    @property
    def is_unfinished(self) -> bool:
        """Whether the job is owed another attempt."""
        return self.last.status in (CRASHED, INTERRUPTED) and self.crashes < _TRIES

    @property
    def needed(self) -> float:
        """The least allowance with which another attempt can finish."""
        return self.last.job.max_flops - self.endings[-1].kept_flops

    def result(self) -> Result:
        """A job that was interrupted has a result only if the budget cannot pay for the rest of it."""
        measured = next((each for each in reversed(self.endings) if each.flops_per_token), self.endings[-1])
        losses = {budget: loss for ending in self.endings for budget, loss in ending.losses}
        status = TOO_COSTLY if self.last.status == INTERRUPTED else self.last.status
        counts = measured.params, measured.flops_per_token
        return Result(self.last.job, status, self.spent, *counts, losses, self.endings[-1].ran_out_at)


class History:
    """A study as its journal tells it, under a budget of `flops` and settings with this `digest`.

    Attributes:
        live: The attempts that have not been seen to end.
        unfinished: The jobs that wait for another attempt, which the budget can still pay for.
        results: How each of the other jobs ended.
        crashes_in_a_row: The attempts that have crashed since one last worked.
        finish: The last entry, if it says that the study is over.
    """

    def __init__(
        self, entries: Sequence[Mapping[str, Any]], flops: float, sizes: Iterable[Any], digest: str
    ) -> None:
        self.attempts: dict[int, Attempt] = {}
        self.jobs: dict[str, JobHistory] = defaultdict(JobHistory)
        self.crashes_in_a_row: list[Attempt] = []
        self._sizes = list(sizes)
        for number, entry in enumerate(entries):
            self._read(number, dict(entry))
            if entry["event"] == FINISH and (number + 1 < len(entries) or entry["settings"] != digest):
                self._forgive(
                    each for each in self.attempts.values() if each.ending and not each.ending.ran_out_at
                )
        self.finish = entries[-1] if entries and entries[-1]["event"] == FINISH else None
        self.live = [attempt for attempt in self.attempts.values() if attempt.ending is None]
        self.spent = sum(each.spent for each in self.jobs.values())
        self.unreserved = flops - self.spent - sum(attempt.allowance for attempt in self.live)
        ended = [
            each for each in self.jobs.values() if each.last.ending and each.last.job.size in self._sizes
        ]
        self.unfinished = [each for each in ended if each.is_unfinished and each.needed <= flops - self.spent]
        self.results = [each.result() for each in ended if each not in self.unfinished]

    @property
    def pending(self) -> list[Job]:
        """The jobs that run or will run again. What is reserved for one includes its earlier attempts."""
        reserved = [(each.job, each.allowance) for each in self.live]
        reserved += [(each.last.job, each.needed) for each in self.unfinished]
        return [replace(job, max_flops=flops + self.jobs[job.id].spent) for job, flops in reserved]

    @property
    def spent_on_other_sizes(self) -> float:
        """What was spent on sizes that have since been taken out of the study."""
        return sum(each.spent for each in self.jobs.values() if each.last.job.size not in self._sizes)

    @property
    def always_fails(self) -> bool:
        """Whether the crashes are the training's fault as a whole, and not that of a job or a size."""
        crashed = [self.jobs[key] for key in {attempt.job.id for attempt in self.crashes_in_a_row}]
        failed = [each.last.job.size for each in crashed if each.crashes >= _TRIES]
        working = [each.job.size for each in self.attempts.values() if each.ending and _worked(each.ending)]
        if not working:
            return bool(failed) and len(crashed) > 1
        return len(failed) >= _FAILURES_IN_A_ROW and any(size in working for size in failed)

    @property
    def fault(self) -> str:
        """Why no further job is worth launching, or "" if there is no such reason."""
        size_of: dict[float, Any] = {}
        for result in self.results:
            if (
                result.params
                and (first := size_of.setdefault(result.params, result.job.size)) != result.job.size
            ):
                return (
                    f"the sizes {first} and {result.job.size} both have {result.params:,.0f} parameters. "
                    "Build the model from job.size, and give the study a new name"
                )
        return "every job fails, so the study has stopped" if self.always_fails else ""

    def _read(self, number: int, entry: dict[str, Any]) -> None:
        event = entry.pop("event")
        if event == LAUNCH:
            attempt = Attempt(number, Job.from_record(entry.pop("job"), self._sizes), **entry)
            self.attempts[number] = attempt
            self.jobs[attempt.job.id].attempts.append(attempt)
        elif event == END:
            attempt = self.attempts[entry.pop("attempt")]
            attempt.ending = Ending(**entry)
            if attempt.status == CRASHED:
                self.crashes_in_a_row.append(attempt)
            elif _worked(attempt.ending):
                self.crashes_in_a_row = []
        elif event == HALT:
            self._forgive(self.crashes_in_a_row)

    def _forgive(self, attempts: Iterable[Attempt]) -> None:
        for attempt in attempts:
            attempt.forgiven = True
        self.crashes_in_a_row = []


def _worked(ending: Ending) -> bool:
    return ending.status not in (CRASHED, INTERRUPTED, TOO_COSTLY)
