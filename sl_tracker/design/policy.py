"""Decides what a study runs next, from its settings, its results and its pending jobs alone.

Nothing is remembered between calls, so a driver that was killed and started again decides as it would have.
docs/study-method.md explains the choices.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from sl_tracker.design.allocation import Allocation, least_budget
from sl_tracker.design.evidence import Evidence
from sl_tracker.design.jobs import CHECK, CRASHED, FINISHED, LADDER, TUNE, Job, Result
from sl_tracker.design.rounds import Tuning, next_job
from sl_tracker.design.study_settings import StudySettings
from sl_tracker.errors import InputError
from sl_tracker.fitting.fit_settings import MIN_DRAWS, FitSettings
from sl_tracker.fitting.result import Fit
from sl_tracker.numerics import interval
from sl_tracker.wording import format_flops

# A study that may stop early spends its budget in rounds, each this many times the one before.
_GROWTH = 3
# With fewer sizes than this, a narrow interval has not been tested by any backtest.
_SIZES_TO_TRUST = 4
_POINTS_FOR_A_LAW = 6
# A study that leaves this share of its budget was not stopped by it.
_MUCH_LEFT = 1 / 3
_STAGES = {TUNE: "tuning the learning rate", LADDER: "training the ladder", CHECK: "checking the forecast"}


@dataclass(frozen=True)
class Decision:
    """What to do now.

    Attributes:
        jobs: The jobs to launch. If there are none and `stop` is empty, wait for a pending one to end.
        stop: Why the study is over, or "" if it is not.
        stage: What the study is doing, in a few words.
        left_out: The reason for each point that the law must not see, by its job's id and its budget.
        fit: The law of the other points, once they can give one.
        target: The N and the D of the run to be forecast, once there is a law.
    """

    jobs: tuple[Job, ...]
    stop: str
    stage: str
    left_out: Mapping[tuple[str, int], str]
    fit: Fit | None
    target: tuple[float, float] | None


def decide(
    settings: StudySettings, results: Iterable[Result], pending: Iterable[Job], slots: int
) -> Decision:
    """Choose at most `slots` jobs to launch, or say why the study is over.

    What was spent, and what is reserved for the pending and the new jobs, never exceeds the budget. A check
    is given alone, when nothing is pending, so that its forecast can be published first.

    Raises:
        InputError: Nothing has run yet, and the budget is too small for any study.
    """
    return _decide(Evidence(settings, results, FitSettings.draws), list(pending), slots)


def outline(settings: StudySettings) -> list[Job]:
    """List the jobs that the whole budget would buy, if the rate were right and the law a usual one."""
    settings, results = replace(settings, precision=None), list[Result]()
    # The choice of jobs needs the best fit alone, so few draws will do.
    while jobs := _decide(Evidence(settings, results, MIN_DRAWS), [], 1).jobs:
        results.append(_usual_result(settings, jobs[0]))
    return [result.job for result in results]


def _usual_result(settings: StudySettings, job: Job) -> Result:
    rate = Evidence(settings, [], MIN_DRAWS).rule(job.params, job.budgets[-1])[0]
    penalty = 1 + 0.01 * (job.lr / rate + rate / job.lr)
    smallest = min(settings.sizes.values())
    losses = {
        budget: penalty * (2 + (job.params / smallest) ** -0.3 + (budget / smallest / 20) ** -0.3)
        for budget in job.budgets
    }
    return Result(job, FINISHED, job.flops, job.params, 6 * job.params, losses)


def _decide(evidence: Evidence, pending: list[Job], slots: int) -> Decision:
    settings = evidence.settings
    least = least_budget(settings)
    if settings.flops < least and not evidence.has_begun and not pending:
        raise InputError(
            f"flops={format_flops(settings.flops)} is too small for a study of these sizes, which needs at "
            f"least {format_flops(least)} to tune the rate, train two sizes and check a third. Raise flops, "
            "or give smaller sizes or fewer tokens_per_step"
        )
    pending = sorted(pending, key=lambda job: job.id)
    jobs: list[Job] = []
    choice: Job | str = ""
    while len(jobs) < slots and isinstance(choice := _next_job(evidence, [*pending, *jobs], least), Job):
        jobs.append(choice)
    roles = {job.role for job in [*pending, *jobs]}
    stage = " and ".join(words for role, words in _STAGES.items() if role in roles) or "finished"
    stop = choice if isinstance(choice, str) and not roles else ""
    target = evidence.target if evidence.fit else None
    return Decision(tuple(jobs), stop, stage, evidence.left_out, evidence.fit, target)


def _next_job(evidence: Evidence, pending: list[Job], least: float) -> Job | str:
    """Give the next job, or why there is none. The reason stands only if nothing is pending."""
    settings = evidence.settings
    if any(job.role == CHECK for job in pending):
        return "the check is running"
    budgets = [settings.flops]
    while settings.precision and budgets[0] / _GROWTH >= 2 * least:
        budgets.insert(0, budgets[0] / _GROWTH)
    # A round is begun only when those before it are over.
    begun = max([job.study_flops for job in (*pending, *evidence.jobs)], default=0)
    rounds = [
        Allocation(evidence, pending, flops) for flops in budgets if flops >= min(begun, settings.flops)
    ]
    if _is_narrow(evidence) and not Tuning(rounds[0]).open_sizes:
        check = None if pending or evidence.is_checked else rounds[0].early_check()
        return check or f"the forecast's interval is within ±{100 * (settings.precision or 0):.3g}%, as asked"
    for allocation in rounds:
        if (job := next_job(allocation)) or pending:
            return job or "jobs are pending"
    return rounds[-1].final_check() or _why_it_ends(evidence)


def _why_it_ends(evidence: Evidence) -> str:
    statuses, left = {result.status for result in evidence.results}, evidence.settings.flops - evidence.spent
    if statuses == {CRASHED}:
        return "every job crashed"
    if statuses and FINISHED not in statuses:
        return f"no job finished, even at a learning rate of {min(job.lr for job in evidence.jobs):g}"
    if evidence.fit is None and len(evidence.tuned_cells) < _POINTS_FOR_A_LAW:
        if len(evidence.working) < len(evidence.rungs):
            return "too few sizes could be trained to fit a law"
        if evidence.data_limit and left > _MUCH_LEFT * evidence.settings.flops:
            return (
                f"the data runs out after {evidence.data_limit:,.0f} tokens, too soon for these sizes; "
                "give more data, and its size as max_tokens"
            )
        return "the budget ran out before there were enough runs to fit a law; raise flops to go on"
    if evidence.fit is None:
        return "the runs give no law, since their loss does not fall with size and tokens"
    unchecked = "" if evidence.is_checked else ", and no larger run could be trained to check the forecast"
    if left > _MUCH_LEFT * evidence.settings.flops:
        return (
            f"no further run of these sizes would narrow the forecast{unchecked}; {format_flops(left)} FLOPs "
            "are left for other sizes"
        )
    return f"the budget is spent{unchecked}"


def _is_narrow(evidence: Evidence) -> bool:
    precision, fit = evidence.settings.precision, evidence.fit
    if not precision or fit is None:
        return False
    sizes = len({size for size, _ in evidence.tuned_cells})
    loss, low, high = (end.item() for end in interval(fit.surface(*evidence.target)))
    return sizes >= min(_SIZES_TO_TRUST, len(evidence.working) - 1) and high - low <= 2 * precision * loss
