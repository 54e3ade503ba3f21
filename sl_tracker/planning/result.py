"""A plan: the run to launch, how sure that is, and what it costs."""

from dataclasses import dataclass

import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.fitting.settings import COUNTS
from sl_tracker.fitting.summary import describe_run
from sl_tracker.planning.cluster import Cluster
from sl_tracker.planning.corpus import Repetition
from sl_tracker.planning.tuning import Tuned
from sl_tracker.points.wording import compute


@dataclass(frozen=True)
class Match:
    """The model that a plan equals, and the plan's costs as multiples of that model's."""

    params: float
    tokens: float
    training_ratio: float
    serving_ratio: float


@dataclass(frozen=True)
class Score:
    name: str
    score: float
    low: float
    high: float


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """`_low` and `_high` bound 95% intervals: NaN for a law given without its error, infinite if open."""

    params: float
    params_low: float
    params_high: float
    tokens: float
    tokens_low: float
    tokens_high: float
    tokens_per_param: float
    flops: float
    flops_low: float
    flops_high: float
    serving_flops: float
    loss: float
    low: float
    high: float
    reach_params: float
    reach_tokens: float
    reach_flops: float
    bet: bool
    # What N counts, and what D does.
    count: str
    unit: str
    # Of training alone.
    gpu_hours: float
    days: float
    dollars: float
    dollars_low: float
    dollars_high: float
    hardware: Cluster
    # The MFU at which the FLOPs asked for would fit in the hours asked for.
    needed_mfu: float | None
    # The sizes whose loss, on the same compute, is `within` of the best.
    within: float
    valley_low: float
    valley_high: float
    # What the constraints on size cost: loss above the best, and the share of compute that this throws away.
    extra_loss: float
    extra_loss_low: float
    extra_loss_high: float
    wasted: float
    wasted_low: float
    wasted_high: float
    candidates: pd.DataFrame
    match: Match | None
    score: Score | None
    epochs: float | None
    repetition: Repetition | None
    tuning: dict[str, Tuned]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<Plan {self._run}, loss {self.loss:.4g}>"

    def __str__(self) -> str:
        from sl_tracker.planning.text import as_text

        return as_text(self)

    @property
    def headline(self) -> str:
        score = f" and {self.score.name} {self.score.score:.3g}" if self.score else ""
        return f"{self._run} ({compute(self.flops)} FLOPs) for a loss of {self.loss:.4g}{score}"

    @property
    def _run(self) -> str:
        return describe_run(self.params, self.tokens, self.count, self.unit)


class Impossible(InputError):
    """No run meets the request. `nearest` is the closest plan that can be had."""

    def __init__(self, reason: str, nearest: Plan) -> None:
        super().__init__(
            f"{reason}. The nearest possible plan is {nearest.headline}; N counts {COUNTS[nearest.count]}"
        )
        self.nearest = nearest
