"""The sizes that a study can train: what each one really costs, and the jobs that it allows."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import floor, inf, log, log2
from typing import Any

from sl_tracker.design.jobs import CRASHED, DIVERGED, FINISHED, TUNE, Job, Result, data_limit, trunk_tokens
from sl_tracker.design.study_settings import StudySettings
from sl_tracker.planning.schedule import FEWEST_STEPS, fewest_steps, warmup_for

# A job reserves this multiple of its expected cost: when its size has been measured, when another size has,
# and when there is only the user's rough count to go by.
_MEASURED_MARGIN, _SCALED_MARGIN, _GUESSED_MARGIN = 1.02, 1.5, 4.0
# Where the budget is tight, a margin is cut to this. A job that then proves too costly is planned again.
LEAST_MARGIN = 1.08
# The callback repeats these steps once, to prove that it can replay a branch.
_TRIAL_STEPS = 4
# A trunk's budgets span at most this many doublings, since one rate does not suit all lengths.
MOST_BRANCHES = 4
# Two sizes with this many budgets each are the least that give a law.
LEAST_BRANCHES = 3
# A size is given up after this many of its rungs and checks have failed.
_MOST_FAILURES = 3


@dataclass(frozen=True, eq=False)
class Rung:
    """One size of the study, with its N and its FLOPs a token as far as they are known."""

    settings: StudySettings
    size: Any
    params: float
    flops_per_token: float
    margin: float
    most_steps: float

    @property
    def warmup_steps(self) -> int:
        # This follows the user's count and not the measured one, so that it never changes during a study.
        given = self.settings.warmup_steps
        rough = self.settings.sizes[self.size]
        return warmup_for(rough, self.settings.tokens_per_step) if given is None else given

    @property
    def fewest_steps(self) -> int:
        return fewest_steps(self.warmup_steps, self.settings.decay)

    @property
    def flops_per_step(self) -> float:
        return self.flops_per_token * self.settings.tokens_per_step

    def lengths(self, most: float) -> list[int]:
        """List the sound lengths of at most `most` steps. They double, and all sizes share them."""
        doublings = floor(log2(max(min(most, self.most_steps), 1) / FEWEST_STEPS))
        lengths = [FEWEST_STEPS * 2**power for power in range(doublings + 1)]
        return [steps for steps in lengths if steps >= self.fewest_steps]

    @property
    def shortest_trunk(self) -> list[int]:
        """The lengths of the cheapest trunk that shows how the loss falls with tokens."""
        return self.lengths(2**LEAST_BRANCHES * self.fewest_steps)[:LEAST_BRANCHES]

    def cost(self, steps: Sequence[int]) -> float:
        """Give the FLOPs of a trunk with a budget at each of these lengths."""
        return self.flops_per_step * (trunk_tokens(steps, self.settings.decay) + _TRIAL_STEPS)

    def steps_within(self, flops: float) -> int:
        """Give the longest run without branches that can be reserved for these FLOPs."""
        steps = flops / min(self.margin, LEAST_MARGIN) / self.flops_per_step
        return floor(min(steps - _TRIAL_STEPS, self.most_steps))

    def job(self, role: str, lr: float, steps: Sequence[int], study_flops: float) -> Job:
        settings, flops = self.settings, self.cost(steps)
        return Job(
            size=self.size,
            lr=lr,
            seed=settings.seed,
            budgets=tuple(count * settings.tokens_per_step for count in steps),
            tokens_per_step=settings.tokens_per_step,
            warmup_steps=self.warmup_steps,
            decay=settings.decay,
            role=role,
            params=self.params,
            flops=flops,
            max_flops=self.margin * flops,
            study_flops=study_flops,
            study_aim=settings.aim,
        )


def measure_rungs(settings: StudySettings, results: Sequence[Result]) -> dict[Any, Rung]:
    """Describe each size. One that has not been counted is scaled from the nearest that has."""
    rough = settings.sizes
    measured = {
        result.job.size: (result.params, result.flops_per_token)
        for result in results
        if result.params and result.flops_per_token
    }
    most_tokens = settings.max_tokens or data_limit(results) or inf
    rungs = {}
    for size, count in rough.items():
        params, flops_per_token, margin = count, 6 * count, _GUESSED_MARGIN
        if measured:
            nearest, *others = sorted(measured, key=lambda each: (abs(log(rough[each] / count)), rough[each]))
            params, flops_per_token = (value * count / rough[nearest] for value in measured[nearest])
            margin = _MEASURED_MARGIN if nearest == size else _SCALED_MARGIN
            if others and rough[others[0]] < rough[nearest] < count:
                # A parameter's cost rises with size where embeddings, which cost nothing, lose their share.
                rise = flops_per_token / (measured[others[0]][1] * count / rough[others[0]])
                flops_per_token *= max(rise, 1)
        # A size that trains but crashed in a long run may have run out of memory, or of time.
        crashes = [
            result.job.steps // 2
            for result in results
            if result.job.size == size
            and result.status == CRASHED
            and result.job.role != TUNE
            and not result.ran_out_at
        ]
        most_steps = min([most_tokens / settings.tokens_per_step, *crashes])
        rungs[size] = Rung(settings, size, params, flops_per_token, margin, most_steps)
    return rungs


def working_rungs(rungs: Sequence[Rung], results: Sequence[Result]) -> list[Rung]:
    """Drop the sizes that cannot be trained.

    When two in a row fail, as they do once memory runs out, those above them are dropped too.
    """
    working, failed_in_a_row = [], 0
    for rung in rungs:
        own = [result for result in results if result.job.size == rung.size]
        statuses = {result.status for result in own}
        failures = sum(result.status in (CRASHED, DIVERGED) and result.job.role != TUNE for result in own)
        if (CRASHED in statuses and statuses.isdisjoint({FINISHED, DIVERGED})) or failures >= _MOST_FAILURES:
            failed_in_a_row += 1
        elif failed_in_a_row < 2 or FINISHED in statuses:
            working.append(rung)
            failed_in_a_row = 0
    return working
