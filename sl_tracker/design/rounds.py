"""Divides one budget between sweeps of the rate, the ladder and the check, and picks the next job in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, log

import numpy as np
import pandas as pd

from sl_tracker.design.evidence import Evidence
from sl_tracker.design.jobs import CHECK, CRASHED, FINISHED, LADDER, TUNE, Job
from sl_tracker.design.next_runs import choose_runs
from sl_tracker.design.rungs import LEAST_MARGIN, MOST_BRANCHES, Rung, measure_rungs
from sl_tracker.design.study_settings import FEWEST_SIZES, StudySettings
from sl_tracker.design.target import USUAL_RATIO
from sl_tracker.design.tuner import Sweep
from sl_tracker.errors import InputError
from sl_tracker.wording import format_flops

# The check gets this share of the budget, and may take what the ladder leaves, up to the second share.
_CHECK_SHARE, _MOST_CHECK_SHARE = 1 / 3, 1 / 2
# When a study is continued, the check gets at most this share of the new compute.
_CHECK_SHARE_OF_MORE = 0.6
# The check is to be this many times the largest rung. Below the second multiple it is not run.
_CHECK_REACH, _LEAST_CHECK_REACH = 2.0, 1.25
_TUNING_SHARE = 0.25
# A sweep tests the rule each time that the size has grown this much. It takes about so many trials.
_SWEEP_SPACING = 2.9
_TRIALS, _FIRST_TRIALS = 3.5, 5
# Two sizes with this many budgets each are the least that give a law.
_LEAST_BRANCHES = 3
# The ladder should have this many sizes, if the check can still be trained to this share of the best ratio.
_LADDER_SIZES, _LEAST_RATIO_SHARE = 4, 0.25
# Trials and rungs train for at most these multiples of the target's ratio of tokens to parameters.
_TRIAL_RATIOS, _RUNG_RATIOS = 2, 8
# This many trunks are planned at a time, and one that narrows the forecast by less than this is not run.
_TRUNKS_PLANNED, _LEAST_NARROWING = 6, 0.005


def least_budget(settings: StudySettings) -> float:
    """Give the FLOPs of the smallest study: one sweep, a rung of the next size, and a check of the third."""
    first, second, third = list(measure_rungs(settings, []).values())[:FEWEST_SIZES]
    trial, rung = _shortest_trunk(first), _shortest_trunk(second)
    if len(trial) < _LEAST_BRANCHES or len(rung) < _LEAST_BRANCHES or third.fewest_steps > third.most_steps:
        steps = max(_shortest_trunk(replace(second, most_steps=inf))[-1], third.fewest_steps)
        raise InputError(
            f"max_tokens allows {first.most_steps:,.0f} steps, and a study of these sizes needs {steps:,}; "
            "give fewer tokens_per_step, or more data"
        )
    ladder = _FIRST_TRIALS * first.cost(trial) + second.cost(rung)
    check = max(_CHECK_REACH * second.flops_per_step * rung[-1], third.cost([third.fewest_steps]))
    # A fifth is added for the margins that jobs reserve, and the rest makes the figure round.
    return float(f"{1.2 * max(ladder / (1 - _CHECK_SHARE), check / _CHECK_SHARE):.1e}")


def _shortest_trunk(rung: Rung) -> list[int]:
    return rung.lengths(2**_LEAST_BRANCHES * rung.fewest_steps)[:_LEAST_BRANCHES]


@dataclass(frozen=True)
class Round:
    """The choices of a study that is to have spent `flops` in all by the end of this round."""

    evidence: Evidence
    pending: Sequence[Job]
    flops: float

    def next_job(self) -> Job | None:
        """Give the next trial or rung, if one can be launched now."""
        if self._is_closed:
            return None
        launched = {job.id for job in self._jobs}
        for job in self._wanted_jobs():
            if job.id not in launched and (reserved := self._within(job, self._left - self._reserve(job))):
                return reserved
        return None

    def _wanted_jobs(self) -> Iterator[Job]:
        """List the jobs worth launching, the most urgent first."""
        yield from self._open_trials
        new_sweep = self._new_sweep
        if not self.is_tuning:
            yield from new_sweep
        # The rule is of no use before the first sweep has ended. After that, idle workers start rungs of the
        # sizes at which it has been tested, and else the next sweep.
        if self._is_first_sweep_over:
            untested = [*self._open_sizes, *(job.params for job in new_sweep)]
            yield from (job for job in self._rungs() if job.params < min(untested, default=inf))
            yield from new_sweep

    # The budget.

    @cached_property
    def _jobs(self) -> list[Job]:
        return [*self.evidence.jobs, *self.pending]

    @cached_property
    def _left(self) -> float:
        return self.flops - self.evidence.spent - sum(job.max_flops for job in self.pending)

    @cached_property
    def _is_closed(self) -> bool:
        """Whether this round has come to its check, after which only a larger budget buys more."""
        return any(job.role == CHECK and job.study_flops >= self.flops for job in self._jobs)

    @staticmethod
    def _within(job: Job, flops: float) -> Job | None:
        """Give the job if it can be afforded. A wide margin for a guess is cut to what there is."""
        if min(job.max_flops, LEAST_MARGIN * job.flops) > flops:
            return None
        return replace(job, max_flops=min(job.max_flops, flops))

    def _reserve(self, job: Job) -> float:
        """Give the FLOPs that a job must leave. A law comes before its check, so the first leave none."""
        return self._check_flops if self.evidence.fit or self._is_second_size_begun(job) else 0

    def _is_second_size_begun(self, job: Job) -> bool:
        return len({each.size for each in self._jobs} - {job.size}) > 1

    @cached_property
    def _check_flops(self) -> float:
        """The FLOPs set aside for the check, or none if a larger one than the last is out of reach."""
        earlier = [result for result in self.evidence.results if result.job.study_flops < self.flops]
        more = self.flops - sum(result.flops for result in earlier)
        largest = max((self.evidence.compute_of(result.job) for result in earlier), default=0)
        flops = min(_CHECK_SHARE * self.flops, _CHECK_SHARE_OF_MORE * more, self.evidence.target_flops)
        flops = max(flops, _CHECK_REACH * largest)
        is_checked = any(result.job.role == CHECK and result.status == FINISHED for result in earlier)
        return 0 if is_checked and 1.3 * _LEAST_CHECK_REACH * largest > more else min(flops, more)

    # The sizes.

    @cached_property
    def _ladder(self) -> list[Rung]:
        """The sizes below that of the check."""
        working = self.evidence.working
        check = self._check_rung(self._check_flops)
        below = working.index(check) if check else max(self._sizes_begun, FEWEST_SIZES - 1)
        return working[:below]

    @cached_property
    def _sizes_begun(self) -> int:
        """The number of sizes up to the largest that has been trained."""
        begun = {job.size for job in self._jobs if job.role != CHECK} | self.evidence.tuned_sizes
        return max(
            (count for count, rung in enumerate(self.evidence.working, 1) if rung.size in begun), default=0
        )

    def _check_rung(self, flops: float) -> Rung | None:
        """Choose the size whose run on these FLOPs is most like the target, above those trained if one is."""
        working, ratio = self.evidence.working, self.evidence.ratio

        def ratio_of(rung: Rung) -> float:
            return flops / rung.flops_per_token / rung.params

        def rank(count: int) -> tuple[bool, bool, int, float]:
            rung = working[count]
            too_long = flops / rung.flops_per_step > rung.most_steps
            sizes = min(count, _LADDER_SIZES) if ratio_of(rung) >= _LEAST_RATIO_SHARE * ratio else 0
            return count < self._sizes_begun, too_long, -sizes, abs(log(ratio_of(rung) / ratio))

        possible = [
            count
            for count in range(max(self._sizes_begun, FEWEST_SIZES) - 1, len(working))
            if working[count].steps_within(flops) >= working[count].fewest_steps
        ]
        return working[min(possible, key=rank)] if possible else None

    def _steps_at(self, rung: Rung, ratios: float) -> float:
        ratio = max(self.evidence.ratio, USUAL_RATIO)
        return ratios * ratio * rung.params / self.evidence.settings.tokens_per_step

    def _job(self, rung: Rung, role: str, steps: Sequence[int]) -> Job:
        # A trunk has one rate, which is chosen for its last two budgets, since they matter most.
        tokens = float(np.exp(np.log(steps[-2:]).mean())) * self.evidence.settings.tokens_per_step
        return rung.job(role, self.evidence.rate(rung.params, tokens), steps, self.flops)

    # Tuning.

    @cached_property
    def _sweeps(self) -> list[tuple[Rung, Job]]:
        """Each size that has a sweep, from the smallest up, with one of its trials."""
        trials = {job.size: job for job in self._jobs if job.role == TUNE}
        return [(rung, trials[rung.size]) for rung in self.evidence.working if rung.size in trials]

    @cached_property
    def _open_trials(self) -> list[Job]:
        jobs = []
        for rung, trial in self._sweeps:
            budget, steps = trial.budgets[-1], [tokens // trial.tokens_per_step for tokens in trial.budgets]
            sweep = self.evidence.sweeps.get((rung.size, budget), Sweep(rung.params, budget, {}))
            pending = [(job.lr,) for job in self.pending if job.role == TUNE and job.size == rung.size]
            jobs += [rung.job(TUNE, lr, steps, self.flops) for (lr,) in sweep.next_trials(pending)]
        return [job for job in jobs if self._within(job, self._left - self._reserve(job) - self._second_size)]

    @cached_property
    def _second_size(self) -> float:
        """The FLOPs of the cheapest rung, which the first sweep must leave if there is to be a law."""
        if len(self._sweeps) > 1 or self._sizes_begun > 1 or not self.evidence.tuned_sizes:
            return 0
        return sum(rung.margin * rung.cost(_shortest_trunk(rung) or [0]) for rung in self._ladder[1:2])

    @cached_property
    def _open_sizes(self) -> list[float]:
        trials = [*self._open_trials, *(job for job in self.pending if job.role == TUNE)]
        return [self.evidence.rungs[job.size].params for job in trials if job.size in self.evidence.rungs]

    @property
    def is_tuning(self) -> bool:
        return bool(self._open_sizes)

    @cached_property
    def _is_first_sweep_over(self) -> bool:
        return bool(self.evidence.tuned_sizes) and any(
            rung.params not in self._open_sizes for rung, _ in self._sweeps
        )

    @cached_property
    def _new_sweep(self) -> list[Job]:
        """The first trial of the next sweep, if one is due. Those to come share what is left for tuning."""
        if self._sweeps and not self._is_first_sweep_over:
            return []
        due, last = [], self._sweeps[-1][0].params if self._sweeps else 0
        for rung in self._ladder:
            if rung.params >= _SWEEP_SPACING * last:
                due.append(rung)
                last = rung.params
        spent = sum(job.flops for job in self._jobs if job.role == TUNE)
        flops = min(_TUNING_SHARE * self.flops - spent, self._left - self._check_flops)
        for count in range(len(due), 0, -1):
            # The sweeps to come get one length, and the largest is dropped if that is too short for it.
            cost = _TRIALS * sum(rung.cost([256, 512, 1024]) / 1024 for rung in due[:count])
            if due[count - 1].lengths(flops / cost) or (count == 1 and not self._sweeps):
                rung, shortest = due[0], _shortest_trunk(due[0])
                longest = max(self._steps_at(rung, _TRIAL_RATIOS), *shortest, 0)
                steps = rung.lengths(min(flops / cost, longest))[-MOST_BRANCHES:]
                steps = steps if self._sweeps else max(steps, shortest, key=len)
                return [self._job(rung, TUNE, steps)] if steps else []
        return []

    # The ladder.

    def _rungs(self) -> list[Job]:
        """Plan the rest of the ladder, and list it cheapest first, so that each rung informs the next."""
        evidence = self.evidence
        coming = [(job.size, budget) for job in self.pending for budget in job.budgets]
        if evidence.fit is None:
            sizes = evidence.tuned_sizes if len(evidence.tuned_sizes) < 2 else set()
            fresh = [rung for rung in self._ladder if rung.size not in sizes | {size for size, _ in coming}]
            wanted = [self._job(rung, LADDER, steps) for rung in fresh if (steps := _shortest_trunk(rung))]
            return [] if len({size for size, _ in coming} | sizes) > 1 and coming else wanted
        candidates = self._candidates({*evidence.tuned_cells, *coming})
        flops = (self._left - self._check_flops - self._for_open_sweeps) / LEAST_MARGIN
        if candidates.empty or flops <= 0:
            return []
        pending = [(job.params, float(budget)) for job in self.pending for budget in job.budgets]
        targets = np.array([evidence.target[0]]), np.array([evidence.target[1]])
        decay, step = evidence.settings.decay, evidence.settings.tokens_per_step
        runs = choose_runs(evidence.fit, candidates, targets, flops, _TRUNKS_PLANNED, decay, pending)
        narrowing = 1 - runs["uncertainty"] / runs["uncertainty"].shift(fill_value=1)
        jobs = []
        for run in runs[narrowing >= _LEAST_NARROWING].to_dict("records"):
            steps = [tokens // step for tokens in run["budgets"] if tokens * 2**MOST_BRANCHES > run["tokens"]]
            jobs.append(self._job(self._ladder[run["run"]], LADDER, steps))
        return sorted(jobs, key=lambda job: job.flops)

    @property
    def _for_open_sweeps(self) -> float:
        return sum(job.flops for job in self._open_trials) + _TRIALS * sum(
            job.flops for job in self._new_sweep
        )

    def _candidates(self, known: set[tuple[object, int]]) -> pd.DataFrame:
        """List the points that a rung could give. None is so large that the check would not stand out."""
        largest = (self._check_flops or _CHECK_SHARE * self.flops) / _CHECK_REACH
        step, rows = self.evidence.settings.tokens_per_step, []
        # A second trunk of one size would repeat the steps of the first, so a round gives each size one.
        jobs = [*self.pending, *(each.job for each in self.evidence.results if each.status == FINISHED)]
        done = {job.size for job in jobs if job.role == LADDER and job.study_flops >= self.flops}
        for number, rung in enumerate(self._ladder):
            longest = max(self._steps_at(rung, _RUNG_RATIOS), 2**MOST_BRANCHES * rung.fewest_steps)
            rows += [
                (number, rung.params, steps * step, 0.0, rung.flops_per_token)
                for steps in rung.lengths(min(longest, largest / rung.flops_per_step))
                if rung.size not in done and (rung.size, steps * step) not in known
            ]
        return pd.DataFrame(rows, columns=["run", "params", "tokens", "reached", "flops_per_token"])

    # The check.

    def final_check(self) -> Job | None:
        """Give the check with which the budget ends, unless it has been run."""
        passed = [result.job for result in self.evidence.results if result.status == FINISHED]
        if any(job.role == CHECK and job.study_flops >= self.flops for job in passed):
            return None
        return self._check(
            max(self._check_flops, min(_MOST_CHECK_SHARE * self.flops, self.evidence.target_flops))
        )

    def early_check(self) -> Job | None:
        """Give the check of a study that needs no more runs."""
        return self._check(LEAST_MARGIN * _CHECK_REACH * self.evidence.largest_run)

    def _check(self, flops: float) -> Job | None:
        left = self.evidence.settings.flops - self.evidence.spent
        if self.evidence.fit is None or (rung := self._check_rung(min(flops, left))) is None:
            return None
        longest = max(self._steps_at(rung, _RUNG_RATIOS), 2**MOST_BRANCHES * rung.fewest_steps)
        steps = min(rung.steps_within(min(flops, left)), int(longest))
        if (
            steps < rung.fewest_steps
            or steps * rung.flops_per_step < _LEAST_CHECK_REACH * self.evidence.largest_run
        ):
            return None
        job = replace(self._job(rung, CHECK, [steps]), max_flops=min(flops, left))
        return None if job.id in {each.id for each in self._jobs} else job

    def why_it_ends(self) -> str:
        evidence = self.evidence
        if not any(result.status == FINISHED for result in evidence.results):
            if any(result.status != CRASHED for result in evidence.results):
                lowest = min(job.lr for job in evidence.jobs)
                return f"no job finished, even at a learning rate of {lowest:g}"
            if evidence.results:
                return "every job crashed"
        if evidence.fit is None:
            return "the runs that could be trained give no law"
        unchecked = (
            "" if evidence.is_checked else ", and no run larger than the ladder's could be trained as a check"
        )
        if self._left > self.flops / 3:
            return (
                f"no further run of these sizes would narrow the forecast, so {format_flops(self._left)} "
                f"FLOPs are left{unchecked}"
            )
        return f"the budget is spent{unchecked}"
