"""How a step's FLOPs follow the size of its batches, and the formula for a step that cannot be seen."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import nn

from sl_tracker.callbacks.counting.attention import declared_attention
from sl_tracker.callbacks.counting.params import Params, true_shape
from sl_tracker.callbacks.state.batches import tensors_in
from sl_tracker.errors import InputError

COUNTED = "counted: 2 per multiply-add of products, convolutions and full attention, forward and backward"
FORMULA = "6·(non-embedding + head) + 12·layers·width·context per token; 4 for a frozen weight"
GIVEN = "flops_per_token, as given"
PASS_FLOPS = "pass flops_per_token=, the FLOPs of the whole model for one token, forward and backward"

# FLOPs by the window of the attention that spends them. Those of all other layers are under None.
Flops = Mapping[float | None, float]


class Extent(NamedTuple):
    """The size of one tensor of a batch."""

    slots: int  # its elements, padding included
    length: int  # the positions of one sequence, or the pixels of one image


def extents_of(batch: Any) -> list[Extent]:
    """The sizes of a batch's first tensor and of those with as many axes."""
    extents, axes = [], 0
    for tensor in tensors_in(batch):
        shape = tensor.shape
        axes = axes or len(shape)
        if axes and len(shape) == axes and not tensor.is_nested:
            if not tensor.is_floating_point():
                length = shape[-1]
            else:
                length = 1 if axes < 3 else shape[1] if axes == 3 else shape[-2] * shape[-1]
            extents.append(Extent(shape.numel(), length))
    return extents


@dataclass(frozen=True)
class Cost:
    """The FLOPs of the step that was counted, from which those of other steps follow."""

    flops: Flops
    tokens: float
    extents: Sequence[Extent]
    method: str

    @cached_property
    def per_token(self) -> float:
        return sum(self.flops.values()) / (self.tokens or 1)

    def of(self, tokens: Any, extents: Sequence[Extent]) -> Any:
        """The FLOPs of a step. Attention grows with the length of a sequence, up to its window."""
        if not (extents and self._terms):
            return tokens * self.per_token
        return sum([flops * _work(extents, window) / work for window, flops, work in self._terms])

    @cached_property
    def _terms(self) -> list[tuple[float | None, float, float]]:
        terms = [(window, flops, _work(self.extents, window)) for window, flops in self.flops.items()]
        return terms if all(work for _, _, work in terms) else []


def _work(extents: Sequence[Extent], window: float | None) -> float:
    return sum([slots if window is None else slots * min(length, window) for slots, length in extents])


def dense_per_token(params: Params) -> float:
    frozen = 1 - params.trainable / max(params.total, 1)
    return (6 - 2 * frozen) * (params.non_embedding + params.head)


def attention_per_token(model: nn.Module, context: int) -> dict[float | None, float]:
    """By the formula, for each window. It raises InputError if that needs the unknown context."""
    widths = declared_attention(model)
    if widths and not context:
        raise InputError(
            "the model's attention could not be seen, and no batch of token ids tells its context length; "
            f"pass the batch to run.step, or {PASS_FLOPS}"
        )
    return {window: 12.0 * width * min(context, window) for window, width in widths.items()}


def formula_per_token(model: nn.Module, params: Params, context: int) -> dict[float | None, float]:
    """It raises InputError for a model that the formula does not describe."""
    shapes = (true_shape(param) for name, param in model.named_parameters() if name.endswith("weight"))
    if any(len(shape) > 3 and math.prod(shape) for shape in shapes):
        raise InputError(
            "no forward pass of the model could be seen, and no formula gives the FLOPs of its convolutions; "
            f"compile the model in place of the whole step, or {PASS_FLOPS}"
        )
    return {None: dense_per_token(params)} | attention_per_token(model, context)
