"""How many tokens a batch holds, where the user has not said."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from sl_tracker.errors import InputError


def count_tokens(batch: Any) -> Any:
    """Those that the attention mask keeps, else all input ids. On a GPU the count stays there."""
    if isinstance(batch, list | tuple) and batch and all(isinstance(each, Mapping) for each in batch):
        return sum(map(count_tokens, batch))
    if isinstance(batch, Mapping):
        mask, ids = batch.get("attention_mask"), batch.get("input_ids")
        if isinstance(mask, Tensor) and mask.dim() == 2:
            return mask.count_nonzero()
        if isinstance(ids, Tensor):
            return ids.numel()
    raise InputError(
        f"cannot count the tokens of a batch of type {type(batch).__name__} with no input_ids or "
        "attention_mask; pass tokens_per_step=, a number or a function of the batch"
    )


def read_count(count: Any) -> float | Tensor:
    """What a `tokens_per_step` function returned, checked as far as can be without waiting for a GPU."""
    if isinstance(count, Tensor) and not count.is_cpu and count.numel() == 1:
        return count.detach()
    try:
        value = float(count)
    except (TypeError, ValueError, RuntimeError):
        value = -1.0
    if not 0 <= value < math.inf:
        raise InputError(f"tokens_per_step must give one finite number, 0 or more, not {count!r:.80}")
    return value
