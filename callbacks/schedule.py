"""The learning-rate schedule of a trunk, and the decay of a branch."""

from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from sl_tracker.errors import InputError
from sl_tracker.points.schedules import DECAY_SHAPES, SHAPE_STEPS, schedule_text

_SAMPLES = 16


@dataclass(frozen=True)
class Decay:
    """How a branch's learning rate falls."""

    shape: str | Callable[[float], float]
    floor: float

    def share(self, progress: float) -> float:
        """The share of the trunk's rate, when this much of the decay is done."""
        shape = DECAY_SHAPES[self.shape] if isinstance(self.shape, str) else self.shape
        return self.floor + (1 - self.floor) * float(shape(progress))

    @property
    def name(self) -> str:
        """The shape as it is recorded. A function is known by its values."""
        if isinstance(self.shape, str):
            return self.shape
        return "function " + " ".join(f"{self.shape(at / _SAMPLES):.4g}" for at in range(_SAMPLES))

    @property
    def corners(self) -> str | None:
        """A function's shares as a schedule of `SHAPE_STEPS` steps. A named shape needs none."""
        if isinstance(self.shape, str):
            return None
        return schedule_text(range(SHAPE_STEPS), (self.share(at / SHAPE_STEPS) for at in range(SHAPE_STEPS)))

    def check(self) -> None:
        try:
            shares = [self.share(at / _SAMPLES) for at in range(_SAMPLES)] + [self.share(0.999)]
        except Exception as error:
            raise InputError(f"decay_shape must take a number from 0 to 1, but it raised {error!r}") from None
        if not all(0 <= share <= 1 + 1e-9 for share in shares) or shares[-1] >= shares[0]:
            raise InputError(
                "decay_shape must give the share of the rate, between 0 and 1, and end lower than it starts; "
                f"it went from {shares[0]:g} to {shares[-1]:g}"
            )


# Lets a run name a budget inside the warm-up before it gets there.
WARMUP_STEPS: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()


def warmup_constant(optimizer: Optimizer, warmup_steps: int) -> LambdaLR:
    """Make the schedule that a trunk needs: a linear warm-up, and then a constant learning rate.

    Args:
        optimizer: Its learning rates are those that the warm-up reaches.
        warmup_steps: The step on which they are reached.

    Returns:
        A scheduler to step after each `optimizer.step()`.

    Raises:
        InputError: `warmup_steps` is not a whole number of 0 or more.

    Example:
        >>> scheduler = warmup_constant(optimizer, warmup_steps=100)
    """
    if not isinstance(warmup_steps, int) or warmup_steps < 0:
        raise InputError(f"warmup_steps must be a whole number, 0 or more, not {warmup_steps!r}")
    WARMUP_STEPS[optimizer] = warmup_steps
    return LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / max(1, warmup_steps)))
