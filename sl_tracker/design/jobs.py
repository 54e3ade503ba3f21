"""A job of a study, and what came of it. The callback reads this, so it needs only the standard library."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sl_tracker.plain import stable_id

TUNE, LADDER, EXPLORE, CHECK = "tune", "ladder", "explore", "check"
_INPUTS_NAMED = 3
FINISHED, DIVERGED, CRASHED, TOO_COSTLY = "finished", "diverged", "crashed", "too costly"


def trunk_tokens(budgets: Sequence[float], decay: float, reached: float = 0.0) -> float:
    """Count the tokens of a trunk and its branches, beyond a longest point `reached` that exists already."""
    return (1 - decay) * max(max(budgets) - reached, 0) + decay * sum(budgets)


@dataclass(frozen=True, kw_only=True)
class Job:
    """One trunk for your training function to train. Pass it to the callback as `job=`.

    Attributes:
        size: The key of the study's `sizes` that says which model to build.
        lr: The peak learning rate.
        seed: The seed for the weights and the order of the data.
        budgets: The total tokens at which an annealed loss is wanted, in ascending order.
        tokens_per_step: The batch size, in tokens.
        warmup_steps: The steps over which the rate rises to `lr`.
        decay: The share of each budget that is spent decaying the rate.
        inputs: The values of any further inputs that the study varies.
        role: "tune" for a trial of a rate, "ladder" for a rung, "explore" for a trial of other inputs, or
            "check" for the test of the forecast.
        params: The number of parameters that the model is expected to have.
        flops: What the job is expected to cost.
        max_flops: What is reserved for it, which includes a margin while its size has not been measured.
        study_flops: The budget of the study, or of the round of it, in which the job was chosen.
        study_aim: A digest of the sizes and the target that the study had then.
    """

    size: Any
    lr: float
    seed: int
    budgets: tuple[int, ...]
    tokens_per_step: int
    warmup_steps: int
    decay: float = 0.2
    inputs: Mapping[str, float] = field(default_factory=dict, hash=False)
    role: str = LADDER
    params: float
    flops: float
    max_flops: float
    study_flops: float = 0.0
    study_aim: str = ""

    @property
    def id(self) -> str:
        """Twelve hexadecimal digits that depend only on what is trained."""
        schedule = self.budgets, self.tokens_per_step, self.warmup_steps, self.decay
        return stable_id(str(self.size), self.lr, self.seed, schedule, dict(self.inputs))

    @property
    def name(self) -> str:
        inputs = "".join(f", {name} {value:.3g}" for name, value in list(self.inputs.items())[:_INPUTS_NAMED])
        return f"{self.role} {self.size}, lr {self.lr:.3g}, {self.steps} steps{inputs}"

    @property
    def steps(self) -> int:
        """The optimizer steps of the trunk, which ends at the last budget."""
        return self.budgets[-1] // self.tokens_per_step

    @property
    def trained_tokens(self) -> float:
        """The tokens of the trunk and of all its branches."""
        return trunk_tokens(self.budgets, self.decay)

    def record(self) -> dict[str, Any]:
        """Give the job in a form that JSON can hold. A size that is no number is given as text."""
        size = self.size if isinstance(self.size, int | float) else str(self.size)
        return vars(self) | {"size": size, "budgets": list(self.budgets), "inputs": dict(self.inputs)}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], sizes: Iterable[Hashable] = ()) -> "Job":
        """Read what `record` gave. The size becomes the key of `sizes` that is written in the same way."""
        size = next((key for key in sizes if str(key) == str(record["size"])), record["size"])
        return cls(**{**record, "size": size, "budgets": tuple(record["budgets"])})


@dataclass(frozen=True)
class Result:
    """How a job ended.

    Attributes:
        status: "finished", "diverged", "crashed", or "too costly" if it was stopped because it would have
            taken more than its `max_flops`.
        flops: All that it spent, with any attempts that failed.
        params, flops_per_token: What the callback counted, if it got so far.
        losses: The annealed loss at each budget that was reached.
        ran_out_at: The tokens after which its data ended, if that was before its last budget.
    """

    job: Job
    status: str
    flops: float
    params: float | None = None
    flops_per_token: float | None = None
    losses: Mapping[int, float] = field(default_factory=dict)
    ran_out_at: float | None = None


def data_limit(results: Iterable[Result]) -> float | None:
    """Give the tokens after which the data ends, if a job has come that far."""
    return min((result.ran_out_at for result in results if result.ran_out_at), default=None)
