"""The learning-rate schedule of a trunk, and the decay of a branch."""

import math
from collections.abc import Callable
from weakref import WeakKeyDictionary

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from sl_tracker.errors import InputError

# The share of the trunk's rate on step i of a decay of n steps, as a function of p = i / n.
DECAY_SHAPES: dict[str, Callable[[float], float]] = {
    "sqrt": lambda p: 1 - math.sqrt(p),
    "linear": lambda p: 1 - p,
    "cosine": lambda p: 0.5 * (1 + math.cos(math.pi * p)),
}

# Lets a run name a budget inside the warm-up before it gets there.
WARMUP_STEPS: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()


def warmup_constant(optimizer: Optimizer, warmup_steps: int) -> LambdaLR:
    """A scheduler that reaches the optimizer's rate on step `warmup_steps`, linearly, and stays there."""
    if not isinstance(warmup_steps, int) or warmup_steps < 0:
        raise InputError(f"warmup_steps must be a whole number, 0 or more, not {warmup_steps!r}")
    WARMUP_STEPS[optimizer] = warmup_steps
    return LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / max(1, warmup_steps)))
