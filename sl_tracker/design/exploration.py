"""Adds trials of further inputs to a study that runs itself.

The rate is tuned and the ladder is trained as in any study, all with the usual inputs. A trial repeats one of
those runs with other inputs, and the check is trained with the best that were found.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from sl_tracker.design.allocation import least_budget
from sl_tracker.design.evidence import Evidence
from sl_tracker.design.jobs import CHECK, EXPLORE, FINISHED, TUNE, Job, Result
from sl_tracker.design.next_inputs import Cell, TrialChoice, rounded
from sl_tracker.design.policy import Decision, decide, outline
from sl_tracker.design.rungs import measure_rungs
from sl_tracker.design.study_settings import StudySettings
from sl_tracker.effects.effects import Effects
from sl_tracker.effects.space import InputSpace
from sl_tracker.errors import InputError
from sl_tracker.planning.hyperparameters import InputSearch
from sl_tracker.wording import format_flops

# The trials get this share of the budget, and the first of them get at most half of that.
_TRIAL_SHARE = 0.35
# The later trials number at most this many for each free input, and this many more.
_TRIALS_FOR_EACH, _MORE_TRIALS = 3, 3
# Other inputs may make a token cost a little more.
_MARGIN = 1.15
_DRAWS = 200
_NOT_COMPARABLE = "badly tuned: it repeats a run whose learning rate proved far from the best"


def _for_the_ladder(settings: StudySettings) -> StudySettings:
    """Give the settings of the study less its trials."""
    return replace(settings, flops=(1 - _TRIAL_SHARE) * settings.flops) if settings.inputs else settings


def decide_with_inputs(
    settings: StudySettings, results: Iterable[Result], pending: Iterable[Job], slots: int
) -> Decision:
    """Choose as `decide` does, for a study that may vary further inputs too."""
    if not settings.inputs:
        return decide(settings, results, pending, slots)
    ordered, waiting = (
        sorted(results, key=lambda result: result.job.id),
        sorted(pending, key=lambda job: job.id),
    )
    if not (ordered or waiting) and settings.flops < (least := _least_budget(settings)):
        raise InputError(
            f"flops={format_flops(settings.flops)} is too small for a study of these sizes and inputs, which "
            f"needs at least {format_flops(least)}. Raise flops, or give smaller sizes or fewer inputs"
        )
    return Exploration(settings, ordered, waiting).decide(slots)


def _least_budget(settings: StudySettings) -> float:
    """Give the FLOPs that buy the smallest ladder, and the first trials at its shortest length."""
    smallest = next(iter(measure_rungs(settings, []).values()))
    trial = _MARGIN * smallest.cost(smallest.shortest_trunk[:1] or [0])
    trials = len(settings.inputs.first_trials(settings.seed)) * trial / _TRIAL_SHARE
    return float(f"{1.05 * max(least_budget(settings) / (1 - _TRIAL_SHARE), trials):.1e}")


def outline_with_inputs(settings: StudySettings) -> list[Job]:
    """List the jobs of `outline`, with the first trials of any further inputs."""
    jobs = outline(_for_the_ladder(settings))
    if not settings.inputs:
        return jobs
    trials = [
        replace(jobs[0], role=EXPLORE, inputs=each) for each in settings.inputs.first_trials(settings.seed)
    ]
    return [replace(job, inputs=settings.inputs.usual) for job in jobs] + trials


def _plain(job: Job) -> Job:
    return replace(job, inputs={})


@dataclass(frozen=True)
class Exploration:
    """The state of a study with further inputs."""

    settings: StudySettings
    results: list[Result]
    pending: list[Job]

    def decide(self, slots: int) -> Decision:
        ranges, pending = self.settings.inputs, [_plain(job) for job in self.pending if job.role != EXPLORE]
        ladder = decide(_for_the_ladder(self.settings), self._of_the_ladder, pending, slots)
        rungs = [replace(job, inputs=ranges.usual) for job in ladder.jobs if job.role != CHECK]
        tuning = {job.size for job in (*pending, *rungs) if job.role == TUNE}
        trials = self._first_trials(tuning)
        # The later trials wait for the ladder, since its larger runs show best how the optimum moves.
        if not (trials or rungs or pending):
            trials = self._later_trials(slots)
        jobs, is_exploring = [*trials, *rungs][:slots], bool(trials or self._pending_trials)
        if not (jobs or is_exploring):
            jobs = [replace(job, inputs=self._best_for(job)) for job in ladder.jobs]
        stage = "trying other inputs" if is_exploring and not (rungs or pending) else ladder.stage
        stop = "" if is_exploring else ladder.stop
        return replace(ladder, jobs=tuple(jobs), stop=stop, stage=stage, left_out=self._left_out)

    @cached_property
    def _of_the_ladder(self) -> list[Result]:
        return [replace(each, job=_plain(each.job)) for each in self.results if each.job.role != EXPLORE]

    @cached_property
    def _evidence(self) -> Evidence:
        return Evidence(_for_the_ladder(self.settings), self._of_the_ladder, _DRAWS)

    @cached_property
    def _pending_trials(self) -> list[Job]:
        return [job for job in self.pending if job.role == EXPLORE]

    @cached_property
    def _trials(self) -> list[Job]:
        return [*(each.job for each in self.results if each.job.role == EXPLORE), *self._pending_trials]

    @cached_property
    def _flops_left(self) -> float:
        spent = sum(each.flops for each in self.results if each.job.role == EXPLORE)
        return _TRIAL_SHARE * self.settings.flops - spent - sum(job.max_flops for job in self._pending_trials)

    @cached_property
    def _left_out(self) -> dict[tuple[str, int], str]:
        reasons, tuned = dict[tuple[str, int], str](), set(self._evidence.tuned_cells)
        for each in self.results:
            for budget in each.losses:
                if each.job.role != EXPLORE:
                    reason = self._evidence.left_out.get((_plain(each.job).id, budget))
                else:
                    reason = None if (each.job.size, budget) in tuned else _NOT_COMPARABLE
                reasons |= {(each.job.id, budget): reason} if reason else {}
        return reasons

    @cached_property
    def _points(self) -> pd.DataFrame:
        """The best run of each size, budget and inputs, among those that are well tuned."""
        rows = [
            {
                "job": each.job,
                "size": str(each.job.size),
                "params": self._evidence.rungs[each.job.size].params,
            }
            | {"tokens": float(budget), "loss": loss, "inputs": str(sorted(each.job.inputs.items()))}
            for each in self.results
            if each.status == FINISHED and each.job.size in self.settings.sizes
            for budget, loss in each.losses.items()
            if (each.job.id, budget) not in self._left_out and 0 < loss < np.inf
        ]
        table = pd.DataFrame(rows, columns=["job", "size", "params", "tokens", "loss", "inputs"])
        return table.sort_values("loss", kind="stable").drop_duplicates(["size", "tokens", "inputs"])

    @cached_property
    def _templates(self) -> list[Job]:
        """The runs that a trial can repeat, cheapest first: a trunk as far as a budget at which it won."""
        jobs = []
        for job, tokens in zip(self._points["job"], self._points["tokens"], strict=True):
            if job.role not in (EXPLORE, CHECK):
                steps = [budget // job.tokens_per_step for budget in job.budgets if budget <= tokens]
                trial = self._evidence.rungs[job.size].job(EXPLORE, job.lr, steps, self.settings.flops)
                jobs.append(replace(trial, max_flops=_MARGIN * trial.flops))
        return sorted(jobs, key=lambda job: (job.flops, job.id))

    def _first_trials(self, tuning: set[object]) -> list[Job]:
        """List the first trials that remain. All repeat one run, of a size whose rate is settled."""
        wanted = self.settings.inputs.first_trials(self.settings.seed)
        most = _TRIAL_SHARE * self.settings.flops / 2 / len(wanted)
        settled = [job for job in self._templates if job.size not in tuning]
        begun = [job for job in self._trials if job.inputs in wanted]
        if not (
            template := begun[:1] or [job for job in settled if job.max_flops <= most][-1:] or settled[:1]
        ):
            return []
        tried = [self.settings.inputs.usual, *(job.inputs for job in self._trials)]
        job = replace(template[0], max_flops=_MARGIN * template[0].flops)
        jobs = {(trial := replace(job, inputs=each)).id: trial for each in wanted if each not in tried}
        return list(jobs.values())[: max(int(self._flops_left / job.max_flops), 0)]

    @cached_property
    def _effects(self) -> Effects | None:
        """The effect of the inputs, once every one of them has been varied."""
        ranges, points = self.settings.inputs, self._points
        if points["inputs"].nunique() < ranges.freedom + 2:
            return None
        runs = {name: points[name].to_numpy(float) for name in ("params", "tokens")}
        runs |= {
            name: np.array([job.inputs.get(name, value) for job in points["job"]], float)
            for name, value in ranges.usual.items()
        }
        loss = points["loss"].to_numpy(float)
        space = InputSpace.of(runs, loss, list(ranges.settings), ranges.mixture)
        return (
            None
            if space.held
            else Effects.fit(space, {"loss": loss}, np.ones(1), None, _DRAWS, self.settings.seed)
        )

    def _search(self, effects: Effects, params: float, tokens: float) -> InputSearch:
        ends = np.array(
            [self.settings.inputs.settings.get(name, (0, 1)) for name in effects.space.names], float
        )
        return InputSearch(effects, params, tokens, ends[:, 0], ends[:, 1], stays_near=False)

    def _later_trials(self, slots: int) -> list[Job]:
        ranges = self.settings.inputs
        remaining = (
            len(ranges.first_trials(0)) + _TRIALS_FOR_EACH * ranges.freedom + _MORE_TRIALS - len(self._trials)
        )
        if remaining <= 0 or (effects := self._effects) is None:
            return []

        def cell(job: Job) -> Cell:
            return Cell(job.params, job.budgets[-1], job.max_flops)

        names, templates = effects.space.names, {cell(job): job for job in self._templates}
        pending = [
            (cell(job), np.array([job.inputs[name] for name in names], float)) for job in self._pending_trials
        ]
        search = self._search(effects, *self._evidence.target)
        choice = TrialChoice(
            search, list(templates), self.settings.seed + len(self._trials), is_confined=True
        )
        trials = choice.choose(self._flops_left, remaining, pending)
        jobs = [replace(templates[each.cell], inputs=self._named(names, each.values)) for each in trials]
        launched = {job.id for job in self._trials}
        return list({job.id: job for job in jobs if job.id not in launched}.values())[:slots]

    def _best_for(self, check: Job) -> Mapping[str, float]:
        if (effects := self._effects) is None:
            return self.settings.inputs.usual
        search = replace(self._search(effects, check.params, check.budgets[-1]), stays_near=True)
        return self._named(effects.space.names, rounded(effects.space, search.best[None].copy())[0])

    def _named(self, names: Iterable[str], values: np.ndarray) -> dict[str, float]:
        return self.settings.inputs.typed(dict(zip(names, values.tolist(), strict=True)))
