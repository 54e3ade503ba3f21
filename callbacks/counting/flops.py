"""How a step's FLOPs follow the size of its batches, and the formula for a step that cannot be seen."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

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


# The shape and the type of each tensor of a batch.
Shapes = list[tuple[torch.Size, torch.dtype]]


class Extent(NamedTuple):
    """The size of one tensor of a batch."""

    slots: int  # its elements, padding included
    length: int  # the positions of one sequence, or the pixels of one image


def shapes_of(batch: Any) -> Shapes:
    """This runs on every step, so the usual batches, which are flat, take no further call."""
    kind, shapes = type(batch), []
    for item in batch.values() if kind is dict else batch if kind is tuple or kind is list else (batch,):
        for tensor in (item,) if type(item) is Tensor else tensors_in(item):
            if not tensor.is_nested:
                shapes.append((tensor.shape, tensor.dtype))
    return shapes


def extents_of(batches: Sequence[Shapes]) -> list[Extent]:
    """The sizes of each batch's input, and of its other tensors with as many axes.

    The input is the first tensor that is not a scalar, nor one label or index for each row of another.
    """
    extents = []
    for shapes in batches:
        labels = [shape[:1] for shape, dtype in shapes if len(shape) > 1 and dtype != torch.bool]
        axes = next((len(shape) for shape, _ in shapes if shape and shape not in labels), None)
        for shape, dtype in shapes:
            if len(shape) == axes:
                positions = 1 if axes < 3 else shape[1] if axes == 3 else shape[-2] * shape[-1]
                extents.append(Extent(shape.numel(), positions if dtype.is_floating_point else shape[-1]))
    return extents


@dataclass(frozen=True)
class Cost:
    """The FLOPs of the step that was counted, from which those of other steps follow."""

    flops: Flops
    per_token: float
    extents: Sequence[Extent]
    method: str

    def of(self, extents: Sequence[Extent]) -> float | None:
        """The FLOPs of a step with batches of these sizes, or None if they have to follow its tokens."""
        if self.method != COUNTED or not extents or not all(_work(self.extents, each) for each in self.flops):
            return None
        return sum(
            flops * _work(extents, window) / _work(self.extents, window)
            for window, flops in self.flops.items()
        )


def _work(extents: Sequence[Extent], window: float | None) -> float:
    """Attention grows with the length of a sequence, up to its window."""
    return sum(slots if window is None else slots * min(length, window) for slots, length in extents)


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
