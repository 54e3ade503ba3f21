"""A quick stand-in for training, on which the choices of `run_study` are tested."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from sl_tracker.design.exploration import decide_with_inputs
from sl_tracker.design.jobs import CRASHED, DIVERGED, FINISHED, TOO_COSTLY, Job, Result
from sl_tracker.design.policy import Decision
from sl_tracker.design.study_settings import StudySettings

# Each width has about this many parameters.
SIZES = {width: 48.0 * width**2 for width in (128, 192, 256, 384, 512, 768, 1024, 1536)}


@dataclass(frozen=True)
class World:
    """A law, with a penalty for a wrong rate, a rate above which training diverges, and noise."""

    seed: int = 0
    noise: float = 0.002
    # The best rate for a million parameters and 20M tokens, and its exponents in each.
    rate: float = 5e-3
    exponents: tuple[float, float] = (-0.5, -0.15)
    curvature: float = 0.025
    # Training diverges above this multiple of the best rate, which may depend on N.
    cliff: Callable[[float], float] = lambda params: 6
    # The true N over the user's count, and the true FLOPs over 6ND.
    miscount: float = 1.1
    overhead: Callable[[float], float] = lambda params: 1 + 300 / params**0.5
    crashes: Callable[[Job], bool] = lambda job: False
    # The data ends after this many tokens.
    data: float = np.inf
    # The factor by which a job's further inputs move its loss.
    effect: Callable[[Job], float] = lambda job: 1.0

    def best_rate(self, params: float, tokens: float) -> float:
        return self.rate * (params / 1e6) ** self.exponents[0] * (tokens / 2e7) ** self.exponents[1]

    def loss(self, params: float, tokens: float, lr: float | None = None) -> float:
        error = 0 if lr is None else np.log(lr / self.best_rate(params, tokens))
        return (1.7 + 150 / params**0.3 + 500 / tokens**0.32) * (1 + self.curvature * error**2)

    def train(self, job: Job, settings: StudySettings) -> Result:
        params = self.miscount * settings.sizes[job.size]
        per_token = 6 * params * self.overhead(params)
        flops = per_token * (job.trained_tokens + 4 * job.tokens_per_step)
        if self.crashes(job):
            return Result(job, CRASHED, 0)
        if flops > job.max_flops:
            return Result(job, TOO_COSTLY, per_token * job.tokens_per_step, params, per_token)
        if job.lr > self.cliff(params) * self.best_rate(params, job.budgets[-1]):
            return Result(job, DIVERGED, flops / 10, params, per_token)
        random = np.random.default_rng([self.seed, int(job.id, 16)])
        shared = random.normal()
        losses = {
            budget: self.loss(params, budget, job.lr)
            * self.effect(job)
            * np.exp(self.noise * (shared + random.normal()) / 2**0.5)
            for budget in job.budgets
            if budget <= self.data
        }
        if (share := self.data / job.budgets[-1]) < 1:
            return Result(
                job, FINISHED if losses else CRASHED, share * flops, params, per_token, losses, self.data
            )
        return Result(job, FINISHED, flops, params, per_token, losses)


@dataclass
class Simulation:
    """A study's jobs, run on workers that each do one FLOP in a unit of time."""

    world: World = field(default_factory=World)
    results: list[Result] = field(default_factory=list)
    clock: float = 0.0
    most_committed: float = 0.0

    @property
    def spent(self) -> float:
        return sum(result.flops for result in self.results)

    def run(self, settings: StudySettings, workers: int = 1) -> Decision:
        """Run until the study stops, and give its last decision."""
        running: list[tuple[float, Result]] = []
        while True:
            pending = [result.job for _, result in running]
            decision = decide_with_inputs(settings, self.results, pending, workers - len(running))
            if decision.stop:
                return decision
            reserved = sum(job.max_flops for job in (*pending, *decision.jobs))
            self.most_committed = max(self.most_committed, self.spent + reserved)
            for job in decision.jobs:
                result = self.world.train(job, settings)
                running.append((self.clock + result.flops, result))
            running.sort(key=lambda entry: entry[0])
            self.clock, result = running.pop(0)
            self.results.append(result)
