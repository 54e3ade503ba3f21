"""What a study's results show so far: its sweeps, the rate for any run, the points to trust and their law."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, pairwise
from math import inf, isfinite, log
from statistics import median
from typing import Any

import pandas as pd

from sl_tracker.design.jobs import CHECK, DIVERGED, FINISHED, TOO_COSTLY, TUNE, Job, Result, data_limit
from sl_tracker.design.rungs import Rung, measure_rungs, working_rungs
from sl_tracker.design.study_settings import StudySettings
from sl_tracker.design.target import DEFAULT_REACH, USUAL_RATIO
from sl_tracker.design.tuner import STEP, Sweep, TuningRule, round_setting
from sl_tracker.errors import InputError
from sl_tracker.fitting.estimate import fit_study
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.result import Fit

# A run has blown up, even if its loss stayed finite, when that is this many times the loss of a run with no
# more parameters or tokens. Where doubling the tokens gains more than that, losses are noisier, so it takes
# that gain instead.
_BLOWN_UP = 1.1
# A point is badly tuned if its rate is off by more than this factor, and that costs this share of the loss.
_FAR_OFF, _COSTLY = 1.7, 0.005
# The best ratio of tokens to parameters is taken to be within this factor of the usual one.
_RATIO_LEEWAY = 4
_BLOWN_UP_REASON = "diverged: the loss is well above that of a smaller run"
_BADLY_TUNED = "badly tuned: its learning rate is far from the best for its params and tokens"


def _highest_sound_loss(lesser: Sequence[Sequence[float]]) -> float:
    """`lesser` has the losses of each lesser run, from its shortest budget up."""
    gains = [shorter / longer for losses in lesser for shorter, longer in pairwise(losses)]
    return min(chain(*lesser), default=inf) * max(_BLOWN_UP, median(gains or [1]))


def _last_budget(result: Result) -> int:
    return max(result.losses, default=result.job.budgets[-1])


def _only_shows_a_limit(result: Result) -> bool:
    """Such a job tells what its size costs or where the data ends, and is otherwise as if never run."""
    return result.status == TOO_COSTLY or bool(result.ran_out_at and not result.losses)


class Evidence:
    """All that follows from the results alone, whatever is pending and whatever the budget is."""

    def __init__(self, settings: StudySettings, results: Iterable[Result], draws: int) -> None:
        self.settings, self._fit_settings = settings, FitSettings(draws=draws)
        ordered = sorted(results, key=lambda result: result.job.id)
        self.spent = sum(result.flops for result in ordered)
        known = [result for result in ordered if result.job.size in settings.sizes]
        self.rungs = measure_rungs(settings, known)
        self.results = [self._judged(result, known) for result in known if not _only_shows_a_limit(result)]
        self.jobs = [result.job for result in self.results]
        self.has_begun, self.data_limit = bool(ordered), data_limit(known)
        self.working = working_rungs(list(self.rungs.values()), self.results)

    def _judged(self, result: Result, others: Sequence[Result]) -> Result:
        """Count a run that finished with a useless loss as one that diverged."""
        job, last = result.job, _last_budget(result)
        loss = result.losses.get(last, inf)
        lesser = [
            [each for budget, each in sorted(other.losses.items()) if budget <= last and 0 < each < inf]
            for other in others
            if self.rungs[other.job.size].params <= self.rungs[job.size].params
        ]
        # A trial's loss may be high because its rate is too low, which its sweep will show.
        is_blown_up = job.role != TUNE and loss > _highest_sound_loss(lesser)
        is_useless = result.status == FINISHED and (is_blown_up or not 0 < loss < inf)
        return replace(result, status=DIVERGED) if is_useless else result

    @cached_property
    def sweeps(self) -> dict[tuple[Any, int], Sweep]:
        """The trials of the rate, by size and budget."""
        cells: dict[tuple[Any, int], dict[tuple[float, ...], float]] = {}
        for result in self.results:
            for budget in result.job.budgets if result.job.role == TUNE else ():
                if budget > (result.ran_out_at or inf):
                    break
                loss = result.losses.get(budget, inf) if result.status == FINISHED else inf
                cells.setdefault((result.job.size, budget), {})[(result.job.lr,)] = loss if loss > 0 else inf
        return {
            (size, budget): Sweep(self.rungs[size].params, budget, losses)
            for (size, budget), losses in cells.items()
        }

    @cached_property
    def rule(self) -> TuningRule:
        smallest = next(iter(self.rungs.values())).params
        return TuningRule((self.settings.lr,), (smallest, USUAL_RATIO * smallest), list(self.sweeps.values()))

    def rate(self, params: float, tokens: float) -> float:
        """Give the rule's rate for a run, lowered as far as it takes to stay a step below a divergence.

        The divergences that count are those at or below this size and at or above the nearest sweep, since
        a sweep at a larger size has tested the rule afresh.
        """
        swept = max((sweep.params for sweep in self.sweeps.values() if sweep.params <= params), default=0)
        shares = [
            job.lr / STEP / self.rule(job.params, job.budgets[-1])[0]
            for job in self._too_fast
            if swept <= job.params <= params
        ]
        return round_setting(min([1, *shares]) * self.rule(params, tokens)[0])

    @cached_property
    def _too_fast(self) -> list[Job]:
        """The jobs that diverged, less those that did so by chance, since a higher rate finished."""
        finished = [result.job for result in self.results if result.status == FINISHED]
        diverged = [result.job for result in self.results if result.status == DIVERGED]
        return [
            replace(job, params=self.rungs[job.size].params)
            for job in diverged
            if not any(
                each.size == job.size and each.steps >= job.steps and each.lr > job.lr for each in finished
            )
        ]

    @cached_property
    def left_out(self) -> dict[tuple[str, int], str]:
        """The reason for each point that would bend the law, by its job's id and its budget.

        A trial that merely lost to a well-tuned one is not listed. The fit leaves it out, and plans use it.
        """
        reasons: dict[tuple[str, int], str] = {}
        for (size, budget), results in self._cells.items():
            # The fit takes the best run of a cell, which is at least as good as any that was well tuned.
            if not any(self._is_tuned(self.rungs[size], budget, result.job.lr) for result in results):
                reasons |= {(result.job.id, budget): _BADLY_TUNED for result in results}
        for result in self.results:
            if result.status == DIVERGED:
                reasons |= {(result.job.id, budget): _BLOWN_UP_REASON for budget in result.losses}
        return reasons

    @cached_property
    def _cells(self) -> dict[tuple[Any, int], list[Result]]:
        cells: dict[tuple[Any, int], list[Result]] = {}
        for result in self.results:
            for budget, loss in result.losses.items():
                if result.status == FINISHED and 0 < loss < inf:
                    cells.setdefault((result.job.size, budget), []).append(result)
        return cells

    def _is_tuned(self, rung: Rung, budget: int, lr: float) -> bool:
        if (sweep := self.sweeps.get((rung.size, budget))) and sweep.is_bracketed:
            return True
        lowered, best = self.rate(rung.params, budget), self.rule(rung.params, budget)[0]
        error, curvature = max(log(lr / best), log(lowered / lr)), self.rule.curvature
        return error <= log(_FAR_OFF) or (isfinite(curvature) and curvature * error**2 <= _COSTLY)

    @cached_property
    def tuned_cells(self) -> list[tuple[Any, int]]:
        """The size and budget of each well-tuned point."""
        return [cell for cell, runs in self._cells.items() if (runs[0].job.id, cell[1]) not in self.left_out]

    @cached_property
    def fit(self) -> Fit | None:
        """The law of the well-tuned points, once they can give one."""
        rows = [self._point(result, cell[1]) for cell in self.tuned_cells for result in self._cells[cell]]
        if not rows:
            return None
        try:
            return fit_study(pd.DataFrame(rows), self._fit_settings)
        except InputError:
            return None

    def _point(self, result: Result, budget: int) -> dict[str, Any]:
        job, rung = result.job, self.rungs[result.job.size]
        size = {"params": rung.params, "tokens": float(budget), "flops": rung.flops_per_token * budget}
        return {
            "study": "",
            "run": job.id,
            **size,
            "loss": result.losses[budget],
            "left_out": "",
            "lr": job.lr,
        }

    @cached_property
    def tuned_sizes(self) -> set[Any]:
        return {size for size, _ in self.tuned_cells}

    @cached_property
    def target(self) -> tuple[float, float]:
        """The N and the D of the run to be forecast."""
        return self.settings.target.under(self.fit, DEFAULT_REACH * self.settings.flops)

    @cached_property
    def target_flops(self) -> float:
        params, tokens = self.target
        largest = list(self.rungs.values())[-1]
        return self.settings.target.flops or largest.flops_per_token / largest.params * params * tokens

    @cached_property
    def ratio(self) -> float:
        """The target's tokens per parameter. A young law's optimum is not trusted far from the usual one."""
        ratio = self.target[1] / self.target[0]
        if self.settings.target.run:
            return ratio
        leeway = _RATIO_LEEWAY if len(self.tuned_sizes) > 2 else 1
        return min(max(ratio, USUAL_RATIO / leeway), USUAL_RATIO * leeway)

    def compute_of(self, result: Result) -> float:
        """Give the FLOPs of a job's last point."""
        return self.rungs[result.job.size].flops_per_token * _last_budget(result)

    @cached_property
    def largest_run(self) -> float:
        """The FLOPs of the largest run that finished."""
        return max((self.compute_of(each) for each in self.results if each.status == FINISHED), default=0)

    @cached_property
    def is_checked(self) -> bool:
        """Whether the largest run that finished was a check."""
        checks = [each for each in self.results if each.status == FINISHED and each.job.role == CHECK]
        return any(self.compute_of(each) >= self.largest_run for each in checks)
