"""Show the core the weights that a schedule-free optimizer trains.

For an evaluation such an optimizer puts an average in the model, which may stay there until the next step.
A checkpoint is often saved in between, and the core would take the average for an edit of the weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sl_tracker.callbacks.torch_internals import local
from sl_tracker.callbacks.trunk.trunk import Trunk


@contextmanager
def training_weights(trunk: Trunk) -> Iterator[None]:
    """Inside a window, switch such optimizers to training. Afterwards every bit is as it was."""
    optimizers = list(filter(_is_evaluating, trunk.training.optimizers)) if trunk.records else []
    weights = [weight for each in optimizers for group in each.param_groups for weight in group["params"]]
    # Switching there and back rounds the weights, so they are copied.
    copies = [local(weight.detach()).to("cpu", copy=True) for weight in weights]
    for optimizer in optimizers:
        optimizer.train()
    try:
        yield
    finally:
        for optimizer in optimizers:
            optimizer.eval()
        for weight, copy in zip(weights, copies, strict=True):
            local(weight.detach()).copy_(copy)


def _is_evaluating(optimizer: Any) -> bool:
    groups = getattr(optimizer, "param_groups", ())
    return hasattr(optimizer, "eval") and any(group.get("train_mode") is False for group in groups)
