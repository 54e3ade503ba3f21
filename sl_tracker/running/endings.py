"""Works out how an attempt ended, from its exit code, its report and the points that reached MLflow."""

import json
import signal
from contextlib import suppress
from pathlib import Path

from sl_tracker.credentials import redact
from sl_tracker.design.jobs import CRASHED, DIVERGED, FINISHED
from sl_tracker.errors import SlTrackerError
from sl_tracker.points.sizes import format_size
from sl_tracker.running.history import INTERRUPTED, Attempt, Ending
from sl_tracker.running.launched_job import INTERRUPTED_EXIT, Report
from sl_tracker.running.training import exit_codes, log_of, spool_of
from sl_tracker.tracking.client import Unreachable
from sl_tracker.tracking.spool import files as spool
from sl_tracker.tracking.spool.sync import sync
from sl_tracker.tracking.study_journal import JobPoint, Journal

_LOG_LINES, _LOG_BYTES = 25, 20_000
# The reason has to fit in one entry of the journal, as JSON.
_LONGEST_REASON = 3500
_NO_POINT = (
    "It ended without recording a point. Train inside ScalingRun(..., job=job) or with a ScalingCallback, "
    "and leave the experiment, the store and the budgets to the job. A command must wait for its job to end."
)
_RAN_OUT = "Its data ran out after {} tokens, so no later job is longer unless max_tokens says otherwise."


def find_ending(attempt: Attempt, journal: Journal, uri: str, has_died: bool) -> Ending:
    """`has_died` says whether it is a crash if the attempt has left no exit code."""
    job = attempt.job
    journal.despite_outages(lambda: _send_spool(attempt, uri))
    points = {budget: point for budget, point in journal.points_of(job.id).items() if budget in job.budgets}
    losses = sorted((budget, point.loss) for budget, point in points.items() if not point.problem)
    report = Report.read(attempt.folder) or _report_in_mlflow(attempt, journal)
    codes = exit_codes(attempt.folder)
    failure = next(iter(_failed_ranks(codes).values()), 0)
    diverged = [point.problem for point in points.values() if point.problem.startswith(DIVERGED)]
    if len(losses) == len(job.budgets):
        status, reason = FINISHED, ""
    elif report.stopped or diverged:
        status, reason = report.stopped or DIVERGED, report.reason or next(iter(diverged), "")
    elif failure or (has_died and not codes):
        status, reason = CRASHED, _with_log(_describe_exit(failure), attempt, uri)
    elif any(codes.values()) or not codes:
        status, reason = INTERRUPTED, ""
    elif losses:
        status, reason = FINISHED, _problems(points)
    else:
        status, reason = CRASHED, _with_log(_problems(points) or _NO_POINT, attempt, uri)
    # A loop over a loader simply ends with its data, and one that calls `next` raises StopIteration.
    has_no_more_data = set(codes.values()) == {0} or reason.endswith("\nStopIteration")
    is_short = len(losses) < len(job.budgets) and 0 < report.tokens <= job.budgets[-1] - job.tokens_per_step
    ran_out_at = report.tokens if has_no_more_data and is_short and status in (FINISHED, CRASHED) else None
    if ran_out_at:
        found = _RAN_OUT.format(format_size(ran_out_at))
        status, reason = (FINISHED, found) if losses else (CRASHED, f"{reason}\n{found}")
    if codes != {0: 0}:
        journal.end_trunk(job.id)
    counts = report.params, report.flops_per_token
    return Ending(status, report.flops, report.kept_flops, *counts, losses, reason, ran_out_at)


def _failed_ranks(codes: dict[int, int]) -> dict[int, int]:
    return {rank: code for rank, code in codes.items() if code not in (0, INTERRUPTED_EXIT)}


def _send_spool(attempt: Attempt, uri: str) -> None:
    """Send what a job has left, because it was killed or because its node cannot reach MLflow."""
    folder = spool_of(attempt.folder)
    if spool.files(folder) and (synced := sync(folder, tracking_uri=uri)).files_left:
        problem = "; ".join(synced.problems)
        may_pass = any(words in problem for words in ("cannot be reached", "in time", "try again"))
        raise (Unreachable if may_pass else SlTrackerError)(problem)


def _report_in_mlflow(attempt: Attempt, journal: Journal) -> Report:
    """Find the report of a job on another disk. One that began and never reported may have spent all."""
    facts = journal.facts_of(attempt.job.id)
    if facts is None:
        return Report()
    if text := facts.get(Report.fact(attempt.number)):
        return Report(**json.loads(text))
    return Report(flops=attempt.allowance if Report.start_fact(attempt.number) in facts else 0.0)


def _problems(points: dict[int, JobPoint]) -> str:
    problems = dict.fromkeys(point.problem[:500] for point in points.values() if point.problem)
    return f"A budget gave no point: {next(iter(problems))}" if problems else ""


def _describe_exit(code: int) -> str:
    if not code:
        return "It died without an exit code."
    if code > 0:
        return f"It exited with code {code}."
    hint = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
    return f"It was killed by signal {-code}{hint}."


def _with_log(reason: str, attempt: Attempt, uri: str) -> str:
    """Add the end of the log of the rank that failed, and Slurm's own word on the job."""
    folder, lines = Path(attempt.folder), []
    failed = _failed_ranks(exit_codes(attempt.folder))
    log = log_of(attempt.folder, min(failed, default=0))
    for path in [log, *([] if failed else folder.glob("*_0_log.out"))]:
        with suppress(OSError), path.open("rb") as file:
            file.seek(max(path.stat().st_size - _LOG_BYTES, 0))
            lines += file.read().decode(errors="replace").splitlines()[-_LOG_LINES:]
    tail = redact("\n".join(line for line in lines if line.strip()), uri)
    heading = f"{reason} Its log, {log}, ends with:\n" if tail else reason
    while tail and len(json.dumps(heading + tail)) > _LONGEST_REASON:
        tail = tail[len(tail) // 10 + 1 :]
    return heading + tail
