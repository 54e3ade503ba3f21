"""Picks the next trial of the rate, or the next rung of the ladder, within one round of a study."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import inf

import numpy as np
import pandas as pd

from sl_tracker.design.allocation import Allocation
from sl_tracker.design.jobs import FINISHED, LADDER, TUNE, Job
from sl_tracker.design.next_runs import choose_runs
from sl_tracker.design.rungs import LEAST_BRANCHES, LEAST_MARGIN, MOST_BRANCHES, Rung
from sl_tracker.design.tuner import Sweep

_TUNING_SHARE = 0.25
# A sweep tests the rule each time that the size has grown this much. It takes about so many trials.
_SWEEP_SPACING, _TRIALS = 2.9, 3.5
# A trial trains for at most this multiple of the target's ratio of tokens to parameters.
_LONGEST_TRIAL = 2
# This many trunks are planned at a time, and one that narrows the forecast by less than this is not run.
_TRUNKS_PLANNED, _LEAST_NARROWING = 6, 0.005
# A rung may end between two doublings, if that makes it this much longer.
_NOTABLY_LONGER = 1.25
# The branches that the plan did not ask for add about this much to the cost of a trunk.
_BRANCH_COST = 1.1


def next_job(allocation: Allocation) -> Job | None:
    """Give the most urgent trial or rung that can be launched now, if there is one."""
    return None if allocation.is_closed else next(_wanted_jobs(allocation), None)


def _wanted_jobs(allocation: Allocation) -> Iterator[Job]:
    tuning = Tuning(allocation)
    yield from tuning.trials
    if not tuning.open_sizes:
        yield from tuning.new_sweep
    # The rule is of no use before the first sweep has ended. After that, idle workers start rungs of the
    # sizes at which it has been tested, and else the next sweep.
    if tuning.has_rule:
        untested = min([*tuning.open_sizes, *(job.params for job in tuning.new_sweep)], default=inf)
        for_tuning = _TRIALS * sum(job.flops for job in tuning.new_sweep)
        yield from (job for job in _rungs(allocation, for_tuning) if job.params < untested)
        yield from tuning.new_sweep


@dataclass(frozen=True)
class Tuning:
    """The sweeps of a study. All the trials of one have the same size, budgets and seed."""

    allocation: Allocation

    @cached_property
    def _sweeps(self) -> list[tuple[Rung, Job]]:
        """Each size that has a sweep, from the smallest up, with one of its trials."""
        trials = {job.size: job for job in self.allocation.jobs if job.role == TUNE}
        return [(rung, trials[rung.size]) for rung in self.allocation.evidence.working if rung.size in trials]

    @cached_property
    def trials(self) -> list[Job]:
        """The trials that the sweeps still need, as far as they can be afforded."""
        allocation, jobs = self.allocation, []
        for number, (rung, trial) in enumerate(self._sweeps):
            lengths = [tokens // trial.tokens_per_step for tokens in trial.budgets]
            # The first trials may have shown that the data ends before their last budget.
            steps = [each for each in lengths if each <= rung.most_steps] or lengths
            budget = steps[-1] * trial.tokens_per_step
            sweep = allocation.evidence.sweeps.get((rung.size, budget), Sweep(rung.params, budget, {}))
            pending = [(job.lr,) for job in allocation.pending if job.role == TUNE and job.size == rung.size]
            # Everything rests on the first sweep, so it may take what was set aside for the check.
            leaving = allocation.check_flops if number else self._for_a_law
            wanted = [(setting, leaving) for setting in sweep.next_trials(pending)]
            if not number and not wanted and len(self._sweeps) == 1:
                wanted = [(setting, leaving + allocation.check_flops) for setting in sweep.probes(pending)]
            jobs += [
                allocation.reserved(rung.job(TUNE, lr, steps, allocation.flops), rest)
                for (lr,), rest in wanted
            ]
        return [job for job in jobs if job]

    @cached_property
    def _for_a_law(self) -> float:
        """The FLOPs of the cheapest rung of a second size, if one size is all that has been trained."""
        if len({job.size for job in self.allocation.jobs}) > 1 or not self.allocation.evidence.tuned_sizes:
            return 0
        return sum(
            rung.margin * rung.cost(rung.shortest_trunk or [0]) for rung in self.allocation.ladder[1:2]
        )

    @cached_property
    def open_sizes(self) -> list[float]:
        """The N of each size whose sweep is not over."""
        busy = {job.size for job in (*self.trials, *self.allocation.pending) if job.role == TUNE}
        return [rung.params for rung, _ in self._sweeps if rung.size in busy]

    @property
    def has_rule(self) -> bool:
        """Whether a sweep has ended with a rate that trains."""
        return bool(self.allocation.evidence.tuned_sizes) and len(self.open_sizes) < len(self._sweeps)

    @cached_property
    def new_sweep(self) -> list[Job]:
        """The first trial of the next sweep, if one is due."""
        allocation, is_first = self.allocation, not self._sweeps
        if not is_first and not self.has_rule:
            return []
        due, last = [], 0 if is_first else self._sweeps[-1][0].params
        for rung in allocation.ladder:
            if rung.params >= _SWEEP_SPACING * last:
                due.append(rung)
                last = rung.params
        if not due:
            return []
        rung, most = due[0], self._affordable_steps(due)
        longest = max([allocation.steps_at(rung, _LONGEST_TRIAL), *rung.shortest_trunk])
        steps = rung.lengths(min(most, longest))[-MOST_BRANCHES:]
        steps = max(steps, rung.shortest_trunk, key=len) if is_first else steps
        leaving = 0 if is_first else allocation.check_flops
        job = allocation.reserved(allocation.job(rung, TUNE, steps), leaving) if steps else None
        return [job] if job else []

    def _affordable_steps(self, due: list[Rung]) -> float:
        """Give the length at which the sweeps that are due take what is left for tuning.

        The largest sizes go without a sweep if that length is too short for them.
        """
        allocation = self.allocation
        spent = sum(job.flops for job in allocation.jobs if job.role == TUNE)
        flops = min(_TUNING_SHARE * allocation.flops - spent, allocation.left - allocation.check_flops)
        for count in range(len(due), 0, -1):
            steps = flops / _TRIALS / sum(rung.cost([256, 512, 1024]) / 1024 for rung in due[:count])
            if due[count - 1].lengths(steps):
                return steps
        return 0


def _rungs(allocation: Allocation, leaving: float) -> Iterator[Job]:
    """Plan the rest of the ladder, and list it cheapest first, so that each rung informs the next."""
    if allocation.evidence.fit is None:
        jobs, leaving = _first_rungs(allocation), 0
    else:
        leaving += allocation.check_flops
        # The plan counts on the margins of pending jobs, which come free when those end.
        margins = sum(job.max_flops - job.flops for job in allocation.pending)
        jobs = _narrowing_rungs(
            allocation, (allocation.left + margins - leaving) / LEAST_MARGIN / _BRANCH_COST
        )
    yield from filter(
        None, (allocation.reserved(job, leaving) for job in sorted(jobs, key=lambda job: job.flops))
    )


def _first_rungs(allocation: Allocation) -> list[Job]:
    """List short trunks of the sizes that have too few points, from which a first law can come."""
    if allocation.pending and len({job.size for job in allocation.jobs}) > 1:
        return []
    jobs, step = [], allocation.evidence.settings.tokens_per_step
    for rung in allocation.ladder:
        known = [budget // step for size, budget in allocation.evidence.tuned_cells if size == rung.size]
        if len(known) < LEAST_BRANCHES and (steps := sorted(set(rung.shortest_trunk) - set(known))):
            jobs.append(allocation.job(rung, LADDER, steps))
    return jobs


def _narrowing_rungs(allocation: Allocation, flops: float) -> list[Job]:
    evidence, candidates = allocation.evidence, _candidates(allocation)
    if evidence.fit is None or candidates.empty or flops <= 0:
        return []
    pending = [(job.params, float(budget)) for job in allocation.pending for budget in job.budgets]
    targets = np.array([evidence.target[0]]), np.array([evidence.target[1]])
    runs = choose_runs(
        evidence.fit, candidates, targets, flops, _TRUNKS_PLANNED, evidence.settings.decay, pending
    )
    narrowing = 1 - runs["uncertainty"] / runs["uncertainty"].shift(fill_value=1)
    jobs = []
    for run in runs[narrowing >= _LEAST_NARROWING].to_dict("records"):
        # Shorter branches add little to the cost, and the law's backtests and checks need their points.
        own, last = candidates.loc[candidates["run"] == run["run"], "tokens"], run["budgets"][-1]
        budgets = [tokens for tokens in own if last / 2**MOST_BRANCHES < tokens <= last / _NOTABLY_LONGER]
        steps = [tokens // evidence.settings.tokens_per_step for tokens in (*budgets, last)]
        jobs.append(allocation.job(allocation.ladder[run["run"]], LADDER, steps))
    return jobs


def _candidates(allocation: Allocation) -> pd.DataFrame:
    """List the points that a rung could give, and that are neither known nor pending."""
    evidence, step = allocation.evidence, allocation.evidence.settings.tokens_per_step
    known = {
        *evidence.tuned_cells,
        *((job.size, budget) for job in allocation.pending for budget in job.budgets),
    }
    # A second trunk of one size would repeat the steps of the first, so a round gives each size one.
    jobs = [*allocation.pending, *(result.job for result in evidence.results if result.status == FINISHED)]
    done = {job.size for job in jobs if job.role == LADDER and allocation.is_own(job)}
    rows = []
    for number, rung in enumerate(allocation.ladder):
        longest = allocation.longest_rung(rung)
        lengths = rung.lengths(longest)
        trained = [budget / step for size, budget in known if size == rung.size]
        if lengths and longest >= _NOTABLY_LONGER * max([*lengths, *trained]):
            lengths.append(int(longest))
        rows += [
            (number, rung.params, steps * step, 0.0, rung.flops_per_token)
            for steps in lengths
            if rung.size not in done and (rung.size, steps * step) not in known
        ]
    return pd.DataFrame(rows, columns=["run", "params", "tokens", "reached", "flops_per_token"])
