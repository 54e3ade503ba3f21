"""FLOPs of training, counted from the matrix products of a forward pass alone.

A product costs as much again for each operand that needs a gradient. Counting the backward pass that way
leaves out what activation checkpointing and flash attention compute twice, as the literature does.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from sl_tracker.callbacks.torch_internals import TorchDispatchMode, in_custom_function

# The position of the first of the two operands.
_PRODUCTS = {"mm": 0, "addmm": 1, "_scaled_mm": 0, "_grouped_mm": 0, "grouped_mm_fallback": 0}
_BATCHED = {"bmm": 0, "baddbmm": 1}


class OperationCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dense = 0.0  # grows with the number of tokens
        self.attention = 0.0  # grows with their pairs; masked pairs count too
        self.widths: set[int] = set()  # of the dense products' outputs

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in _PRODUCTS:
            self.dense += _product(*args[_PRODUCTS[name] :][:2])
            self.widths.add(result.shape[-1])
        elif name in _BATCHED:
            self.attention += _product(*args[_BATCHED[name] :][:2])
        elif name == "convolution":
            inputs, weight, transposed = args[0], args[1], args[6]
            each = math.prod(weight.shape[1:])
            self.dense += 2 * (inputs if transposed else result).numel() * each * _passes(inputs, weight)
        elif name.startswith("_scaled_dot_product"):
            query, key, value = args[:3]
            pairs = math.prod(query.shape[:-1]) * key.shape[-2]
            self.attention += 2 * pairs * query.shape[-1] * _passes(query, key)
            self.attention += 2 * pairs * value.shape[-1] * _passes(query, value)
        elif name in ("mkldnn_rnn_layer", "_cudnn_rnn"):
            inputs, weights = args[0], args[1] if name == "_cudnn_rnn" else args[1:3]
            matrices = sum(weight.numel() for weight in weights if weight.dim() == 2)
            self.dense += 6 * math.prod(inputs.shape[:-1]) * matrices
        return result


def count_operations(forward: Callable[[], object]) -> OperationCounter:
    """Runs eagerly and keeps no activations."""
    dropped: Any = lambda _: None  # noqa: E731
    with (
        torch.compiler.set_stance("force_eager"),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(dropped, dropped),
        OperationCounter() as counter,
    ):
        forward()
    return counter  # type: ignore[no-any-return]


def _product(left: torch.Tensor, right: torch.Tensor) -> float:
    return 2 * left.numel() * right.shape[-1] * _passes(left, right)


def _passes(*operands: torch.Tensor) -> int:
    # Inside an autograd.Function, such as reentrant checkpointing, nothing is marked as needing a gradient.
    if in_custom_function():
        return 1 + len(operands)
    return 1 + sum(operand.requires_grad for operand in operands) * torch.is_grad_enabled()
