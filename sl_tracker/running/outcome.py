"""What `run_study` returns."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.ledger import of_laws
from sl_tracker.analysis.outcomes import Outcome
from sl_tracker.design.jobs import CHECK, CRASHED, FINISHED, Job, data_limit
from sl_tracker.design.study_settings import StudySettings
from sl_tracker.errors import InputError
from sl_tracker.fitting.result import Fit
from sl_tracker.planning.launch import describe_launch
from sl_tracker.planning.plans import Plan
from sl_tracker.points.sizes import format_size
from sl_tracker.running.history import History
from sl_tracker.wording import format_flops, format_number, pluralize, with_interval

_OF_JOB = ("id", "role", "size", "params", "lr", "seed", "steps", "warmup_steps", "budgets", "flops")
_OF_CHECK = ("params", "tokens", "flops", "forecast", "low", "high", "loss", "error", "inside", "analysis_id")


@dataclass(frozen=True, eq=False, repr=False)
class StudyResult:
    """A study that has ended, or the first runs of a dry run. Printing it gives the summary.

    Attributes:
        flops: The budget.
        spent_flops: What all attempts have spent, with their branches, crashes and diverged runs.
        runs: A row for each job: its `id`, `role`, `size`, `params`, `lr`, `seed`, `steps`, `warmup_steps`,
            `budgets`, `flops`, `status`, `attempts`, last `loss`, `reason` and `folder`. After a dry run,
            the jobs that would start first, with their expected cost.
        stopped: Why the study is over.
        check: The forecast that was published for the check run, beside its result: `params`, `tokens`,
            `flops`, `forecast`, `low`, `high`, `loss`, `error`, `inside` and `analysis_id`. It is None if
            no check has finished.
        outcome: The published analysis, with its `report`, `run_id` and `model_uri`.
        outline: After a dry run, all the jobs that the budget would buy if the rate were right and the law
            a usual one.
        max_tokens: The most that a job could read, as it was given or as the jobs found it.
    """

    flops: float
    spent_flops: float
    runs: pd.DataFrame
    stopped: str
    check: dict[str, Any] | None = None
    outcome: Outcome | None = None
    outline: pd.DataFrame | None = None
    max_tokens: float | None = None

    @property
    def fit(self) -> Fit:
        """The published law."""
        return self._analysis.fit

    @property
    def plan(self) -> Plan | None:
        """The run to train for the target's budget. It is None if the points varied only in N or in D."""
        return self._analysis.plans.plan if self._analysis.plans else None

    @property
    def _analysis(self) -> Analysis:
        if self.outcome is None or self.outcome.analysis is None:
            raise InputError("a dry run trains nothing, so it has neither a fit nor a plan")
        return self.outcome.analysis

    @property
    def failures(self) -> pd.DataFrame:
        """The rows of `runs` whose jobs crashed. Each `reason` holds the end of the job's log."""
        return self.runs[self.runs["status"] == CRASHED]

    def record(self) -> dict[str, Any]:
        """Give the study as `--json` prints it."""
        own = {name: getattr(self, name) for name in ("spent_flops", "stopped", "check")}
        own |= {"budget_flops": self.flops, "runs": self.runs, "failures": self.failures}
        return (self.outcome.record() if self.outcome else {"outline": self.outline}) | own

    def __str__(self) -> str:
        if self.outline is not None:
            expected = _table(self.outline.drop(columns="id"))
            later = "If the rate is right and the law a usual one, the whole study is:"
            return f"{_table(self.runs)}\n\n{self.stopped}\n{later}\n\n{expected}"
        cost = f"{format_flops(self.spent_flops)} of {format_flops(self.flops)} FLOPs"
        summary = f"The study spent {cost} on {pluralize(len(self.runs), 'job')}, and ended: {self.stopped}."
        failures = [
            f"The job {row['id']} (size {row['size']}, lr {row['lr']:.3g}) crashed. {row['reason']}"
            for row in self.failures.to_dict("records")
        ]
        return "\n\n".join(
            [*failures, "\n".join([summary, self._checked(), *self._about_the_plan()]), str(self.outcome)]
        )

    __repr__ = __str__

    def _about_the_plan(self) -> Iterator[str]:
        if (plan := self.plan) is None:
            return
        if plan.launch:
            yield f"To launch the plan below: {describe_launch(vars(plan.launch), plan.unit)}."
        if self.max_tokens and plan.tokens > self.max_tokens:
            corpus = format_size(self.max_tokens)
            yield (
                f"The plan assumes {format_size(plan.tokens)} fresh {plan.unit}, and no job could read "
                f"more than {corpus}. If that is all your data, plan with --unique-tokens {corpus}."
            )

    def _checked(self) -> str:
        if (check := self.check) is None:
            return "No check run has finished, so the forecast has not been put to the test."
        forecast = with_interval(format_number, check["forecast"], check["low"], check["high"])
        run = f"{format_size(check['params'])} parameters and {format_size(check['tokens'])} tokens"
        return (
            f"Check: for {run} the published forecast was {forecast}. "
            f"The run reached {format_number(check['loss'])}, which is "
            f"{abs(check['error']):.1%} off and {'inside' if check['inside'] else 'outside'} the interval."
        )


def planned_flops(settings: StudySettings) -> float | None:
    """The budget that the published plan is for. Without a target the analysis chooses one."""
    return 6 * math.prod(settings.target.run) if settings.target.run else settings.target.flops


def ended_study(history: History, published: Outcome, settings: StudySettings) -> StudyResult:
    rows = []
    for each in history.jobs.values():
        result = each.result()
        rows.append(
            _job_row(result.job)
            | {
                "params": result.params or result.job.params,
                "flops": result.flops,
                "status": each.last.status,
            }
            | {"attempts": len(each.attempts), "loss": result.losses.get(max(result.losses, default=0))}
            | {"reason": each.endings[-1].reason, "folder": each.last.folder}
        )
    assert history.finish is not None and published.analysis is not None
    check, reason = _check(history, of_laws(published.analysis.ledger)), history.finish["reason"]
    data = settings.max_tokens or data_limit(history.results)
    return StudyResult(
        settings.flops, history.spent, pd.DataFrame(rows), reason, check, published, None, data
    )


def dry_run_of(first: Sequence[Job], whole: Sequence[Job], flops: float) -> StudyResult:
    """`whole` is the study as it would go if the given rate were the best."""

    def cost(jobs: Iterable[Job]) -> str:
        return format_flops(sum(job.flops for job in jobs))

    def table(jobs: Iterable[Job]) -> pd.DataFrame:
        return pd.DataFrame([_job_row(job) | {"status": "planned"} for job in jobs])

    summary = (
        f"Nothing was launched. A new study starts with the above, for {cost(first)} FLOPs. Later jobs "
        f"depend on the results: expect about {pluralize(len(whole), 'job')}, and {cost(whole)} of "
        f"{format_flops(flops)}.\nA dry run does not look in MLflow. A study that has begun there goes on, "
        "and repeats nothing."
    )
    return StudyResult(flops, 0.0, table(first), summary, outline=table(whole))


def _job_row(job: Job) -> dict[str, Any]:
    return {name: getattr(job, name) for name in _OF_JOB} | dict(job.inputs)


def _check(history: History, ledger: pd.DataFrame) -> dict[str, Any] | None:
    """Find the ledger's entry for the end of the latest check run."""
    checks = [each for each in history.results if each.job.role == CHECK and each.status == FINISHED]
    scored = ledger[ledger["loss"] == checks[-1].losses[max(checks[-1].losses)]] if checks else ledger[:0]
    return {name: scored.to_dict("records")[-1][name] for name in _OF_CHECK} if len(scored) else None


def _table(runs: pd.DataFrame) -> str:
    shown = runs.drop(columns=["status", "seed"]).assign(
        params=runs["params"].map(format_size),
        lr=runs["lr"].map("{:.3g}".format),
        budgets=runs["budgets"].map(lambda budgets: " ".join(map(format_size, budgets))),
        flops=runs["flops"].map(format_flops),
    )
    return str(shown.to_string(index=False))
