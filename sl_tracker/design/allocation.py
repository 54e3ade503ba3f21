"""Divides a study's budget between its ladder and its check, and its sizes likewise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, log
from statistics import geometric_mean

from sl_tracker.design.evidence import Evidence
from sl_tracker.design.jobs import CHECK, FINISHED, Job
from sl_tracker.design.rungs import LEAST_BRANCHES, LEAST_MARGIN, MOST_BRANCHES, Rung, measure_rungs
from sl_tracker.design.study_settings import FEWEST_SIZES, StudySettings
from sl_tracker.design.target import USUAL_RATIO
from sl_tracker.errors import InputError

# The check gets the first share of the budget, and may take what the ladder leaves, up to the second.
_CHECK_SHARE, _MOST_CHECK_SHARE = 0.4, 0.55
# When a study is continued, the check gets at most this share of the new compute.
_CHECK_SHARE_OF_MORE = 0.6
# The check is to take this many times the compute of the largest rung. Below the second, it is not run.
_CHECK_REACH, _LEAST_CHECK_REACH = 2.0, 1.1
# The ladder should have this many sizes, if the check can still be trained to this share of the best ratio.
_LADDER_SIZES, _LEAST_RATIO_SHARE = 4, 0.25
# A run trains for at most the first multiple of the target's ratio of tokens to parameters, or the second if
# the sizes are too small for the budget. Longer runs say little about the target.
_LONGEST, _LONGEST_OF_FEW_SIZES = 8, 32
# The smallest study allows for this many trials of the rate.
_FIRST_TRIALS = 5


def least_budget(settings: StudySettings) -> float:
    """Give the FLOPs of the smallest study: one sweep, a rung of the next size, and a check of the third."""
    first, second, third = list(measure_rungs(settings, []).values())[:FEWEST_SIZES]
    trial, rung = (replace(each, most_steps=inf).shortest_trunk for each in (first, second))
    if (steps := max(rung[-1], third.fewest_steps)) > first.most_steps:
        raise InputError(
            f"max_tokens allows {first.most_steps:,.0f} steps, and {LEAST_BRANCHES} budgets of these sizes "
            f"need {steps:,}; give fewer tokens_per_step, or more data"
        )
    ladder = _FIRST_TRIALS * first.cost(trial) + second.cost(rung)
    check = max(_CHECK_REACH * second.flops_per_step * rung[-1], third.cost([third.fewest_steps]))
    # A fifth is added for the margins that jobs reserve.
    return float(f"{1.2 * max(ladder / (1 - _CHECK_SHARE), check / _CHECK_SHARE):.1e}")


@dataclass(frozen=True)
class Allocation:
    """One round of a study, by the end of which it is to have spent `flops` in all."""

    evidence: Evidence
    pending: Sequence[Job]
    flops: float

    @cached_property
    def jobs(self) -> list[Job]:
        """Every job that has ended or is pending."""
        return [*self.evidence.jobs, *self.pending]

    @cached_property
    def left(self) -> float:
        return self.flops - self.evidence.spent - sum(job.max_flops for job in self.pending)

    def is_own(self, job: Job) -> bool:
        """Tell whether a job is of this round, or of one with the same aim and a larger budget."""
        return job.study_flops >= self.flops and job.study_aim == self.evidence.settings.aim

    @property
    def is_closed(self) -> bool:
        """Whether this round has come to its check, after which it launches nothing else."""
        return any(job.role == CHECK and self.is_own(job) for job in self.jobs)

    def job(self, rung: Rung, role: str, steps: Sequence[int]) -> Job:
        # A trunk has one rate, which is chosen for its last two budgets, since they matter most.
        tokens = geometric_mean(steps[-2:]) * self.evidence.settings.tokens_per_step
        return rung.job(role, self.evidence.rate(rung.params, tokens), steps, self.flops)

    def reserved(self, job: Job, leaving: float) -> Job | None:
        """Give the job if it is new and can be afforded, with its margin cut to what there is."""
        flops = self.left - leaving
        if min(job.max_flops, LEAST_MARGIN * job.flops) > flops or job.id in self._launched:
            return None
        return replace(job, max_flops=min(job.max_flops, flops))

    @cached_property
    def _launched(self) -> set[str]:
        return {job.id for job in self.jobs}

    @cached_property
    def check_flops(self) -> float:
        """The FLOPs set aside for the check, or none if one larger than the last is out of reach."""
        earlier = [result for result in self.evidence.results if not self.is_own(result.job)]
        more = self.flops - sum(result.flops for result in earlier)
        finished = [result for result in earlier if result.status == FINISHED]
        largest = max(map(self.evidence.compute_of, finished), default=0)
        flops = min(_CHECK_SHARE * self.flops, _CHECK_SHARE_OF_MORE * more, self.evidence.target_flops)
        flops = min(max(flops, _CHECK_REACH * largest), more)
        if any(each.job.role == CHECK for each in finished) and not self._check_run(flops, largest):
            return 0
        return flops

    @cached_property
    def ladder(self) -> list[Rung]:
        """The sizes below that of the check."""
        working, check = self.evidence.working, self._check_rung(self.check_flops)
        return working[: working.index(check) if check else max(self._sizes_begun, FEWEST_SIZES - 1)]

    def steps_at(self, rung: Rung, multiple: float) -> float:
        """Give the steps in which a size reaches this multiple of the target's tokens per parameter."""
        tokens = multiple * max(self.evidence.ratio, USUAL_RATIO) * rung.params
        return tokens / self.evidence.settings.tokens_per_step

    def longest_rung(self, rung: Rung) -> float:
        """Give the most steps for a rung. It is never so large that the check would not stand out."""
        flops = self.check_flops or _CHECK_SHARE * self.flops
        if check := self._check_run(flops, 0):
            flops = check[0].flops_per_step * check[1]
        return min(self._longest(rung, flops), flops / _CHECK_REACH / rung.flops_per_step)

    def _longest(self, rung: Rung, check_flops: float) -> float:
        largest = self.evidence.working[-1]
        needed = check_flops / largest.flops_per_step / self.steps_at(largest, 1)
        multiple = min(max(2 * needed, _LONGEST), _LONGEST_OF_FEW_SIZES)
        return min(max(self.steps_at(rung, multiple), 2**MOST_BRANCHES * rung.fewest_steps), rung.most_steps)

    @cached_property
    def _sizes_begun(self) -> int:
        """The number of sizes up to the largest that has been trained."""
        begun = {job.size for job in self.jobs if job.role != CHECK} | self.evidence.tuned_sizes
        return max((at for at, rung in enumerate(self.evidence.working, 1) if rung.size in begun), default=0)

    def _check_rung(self, flops: float) -> Rung | None:
        """Choose the size whose run on these FLOPs is most like the target, above those trained if one is."""
        working = self.evidence.working

        def rank(below: int) -> tuple[bool, bool, int, float]:
            rung = working[below]
            share_of_ratio = flops / rung.flops_per_token / rung.params / self.evidence.ratio
            # A third size in the ladder is worth a check of any length, and a fourth is worth a shorter one.
            sizes = min(below, _LADDER_SIZES - (share_of_ratio < _LEAST_RATIO_SHARE))
            is_too_long = flops / rung.flops_per_step > rung.most_steps
            return below < self._sizes_begun, is_too_long, -sizes, abs(log(share_of_ratio))

        possible = [
            below
            for below in range(max(self._sizes_begun, FEWEST_SIZES) - 1, len(working))
            if working[below].steps_within(flops) >= working[below].fewest_steps
        ]
        return working[min(possible, key=rank)] if possible else None

    def _check_run(self, flops: float, largest: float) -> tuple[Rung, int] | None:
        """Give the size and the steps of a check, if these FLOPs buy one that is larger than `largest`."""
        if (rung := self._check_rung(flops)) is None:
            return None
        steps = min(rung.steps_within(flops), int(self._longest(rung, flops)))
        return (rung, steps) if steps * rung.flops_per_step >= _LEAST_CHECK_REACH * largest else None

    def final_check(self) -> Job | None:
        """Give the check with which the budget ends, unless it has been run."""
        finished = [result.job for result in self.evidence.results if result.status == FINISHED]
        if any(job.role == CHECK and self.is_own(job) for job in finished):
            return None
        most = min(_MOST_CHECK_SHARE * self.flops, self.evidence.target_flops)
        return self._check(max(self.check_flops, most, _CHECK_REACH * self.evidence.largest_run))

    def early_check(self) -> Job | None:
        """Give the check of a study that needs no more runs."""
        return self._check(LEAST_MARGIN * _CHECK_REACH * self.evidence.largest_run)

    def _check(self, flops: float) -> Job | None:
        left = self.evidence.settings.flops - self.evidence.spent
        if not self.evidence.fit or not (run := self._check_run(min(flops, left), self.evidence.largest_run)):
            return None
        job = self.job(run[0], CHECK, [run[1]])
        return None if job.id in self._launched else replace(job, max_flops=min(job.max_flops, left))
