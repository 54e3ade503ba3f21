"""Tells what an operation does whose inside cannot be seen, from its name and the tensors that it takes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sl_tracker.callbacks import torch_internals as internals
from sl_tracker.callbacks.counting.attention import ATTENTION_NAME

_LOSS = re.compile(r"loss|entropy|linear_?ce", re.IGNORECASE)
# These take queries, keys and values too, but their cost is not that of softmax attention.
_OTHER_MIXER = re.compile(
    r"linear_?att|delta|retention|recurren|scan|ssm|mamba|wkv|chunk_?(gla|kda)|sparse|deform|natten",
    re.IGNORECASE,
)
_PRODUCT = re.compile(r"matmul|gemm|(\b|_)[bg]?mm(\b|_)", re.IGNORECASE)
_NO_PRODUCT = re.compile(
    r"norm|rope|rotary|glu|gelu|silu|softmax|dropout|quant|permute|gather|scatter|reduce|all_?to_?all|hook",
    re.IGNORECASE,
)
_PRODUCT_NODE = re.compile(r"(Mm|Addmm|Bmm|Baddbmm)Backward")
_ATTENTION_NODE = re.compile(r"ScaledDotProduct")
_QUERY_KEY_VALUE = (["q", "k", "v"], ["query", "key", "value"])


@dataclass(frozen=True)
class Kernel:
    """One call of a registered operator or of an `autograd.Function`."""

    name: str
    arguments: Mapping[str, Any]
    weights: list[Tensor]  # the model's matrices among the arguments
    activations: list[Tensor]  # the other arguments that are matrices of real numbers, or have more axes
    outputs: list[Tensor]
    in_attention_layer: bool

    @property
    def is_elementwise(self) -> bool:
        """Whether its weights are only added to or multiplied with its input, as learned positions are.

        A product with one matrix that is not square would change the input's shape.
        """
        shapes = {each.shape for each in (*self.activations[:1], *self.outputs[:1])}
        if len(shapes) != 1 or not (self.weights and self.activations and self.outputs):
            return False
        last_two = self.outputs[0].shape[-2:]
        return all(each.shape == last_two for each in self.weights) and last_two[0] != last_two[1]

    @property
    def is_loss(self) -> bool:
        """Whether it is a layer fused with its loss. Those compute their gradients in the forward pass."""
        reduces = bool(self.outputs) and self.outputs[0].dim() == 0
        return self.linear_input is not None and (reduces or bool(_LOSS.search(self.name)))

    @property
    def linear_input(self) -> Tensor | None:
        """The activation that it multiplies by its weights, if it looks like linear layers."""
        if not self.weights or any(weight.dim() != 2 for weight in self.weights):
            return None
        if _OTHER_MIXER.search(self.name) or self._named_attention:
            return None
        widths = {size for weight in self.weights for size in weight.shape}
        return next((each for each in self.activations if each.shape[-1] in widths), None)

    @property
    def query_key_value(self) -> list[Tensor]:
        """Its three inputs if it looks like softmax attention, and otherwise none."""
        if self.weights or _OTHER_MIXER.search(self.name):
            return []
        named = self._named_attention
        hinted = self.in_attention_layer or list(self.arguments)[:3] in _QUERY_KEY_VALUE
        if not named and (not hinted or _NO_PRODUCT.search(self.name) or not self._returns_one_like_query):
            return []
        tensors = [each for each in self.activations if each.dim() > 2]
        if not tensors:
            return []
        first, *rest = tensors
        if len(rest) > 1 and first.dim() == rest[0].dim() == rest[1].dim():
            inputs = [first, *rest[:2]]
        elif rest and rest[0].dim() == first.dim() + 1 and rest[0].shape[-3] == 2:  # packed keys and values
            inputs = [first, *rest[0].unbind(-3)]
        elif first.dim() > 3 and first.shape[-3] == 3:  # all three packed
            inputs = list(first.unbind(-3))
        else:
            return []
        query, key, value = inputs
        return inputs if query.shape[-1] == key.shape[-1] and key.shape[:-1] == value.shape[:-1] else []

    @property
    def may_hide_products(self) -> bool:
        """Whether leaving it out could make the count wrong. Norms, activations and the like cannot."""
        if not self.activations:
            return False
        if self.weights or _PRODUCT.search(self.name):
            return True
        if _NO_PRODUCT.search(self.name) and not (self._named_attention and len(self.activations) > 2):
            return False
        if self._named_attention or _OTHER_MIXER.search(self.name):
            return True
        if not self.outputs or self.outputs[0].dim() < 2 or _LOSS.search(self.name):
            return False
        shapes = [each.shape for each in self.activations]
        if [each.shape for each in self.outputs] == shapes:
            return False
        if len(shapes) == 2 and shapes[0] != shapes[1]:
            return (
                self.outputs[0].shape == (*shapes[0][:-1], shapes[1][-1]) and shapes[0][-1] == shapes[1][-2]
            )
        return sum(len(shape) > 2 for shape in shapes) > 2 or (len(shapes[0]) == 5 and shapes[0][2] == 3)

    @property
    def _named_attention(self) -> bool:
        """A library of attention kernels has norms and losses too, so its name alone does not settle it."""
        library, _, own = self.name.rpartition("::")
        other = _NO_PRODUCT.search(own) or _LOSS.search(own)
        return bool(ATTENTION_NAME.search(own) or (ATTENTION_NAME.search(library) and not other))

    @property
    def _returns_one_like_query(self) -> bool:
        """Attention returns one row for each query. A rotary kernel returns the keys as well."""
        large = [each for each in self.outputs if each.dim() > 2]
        if not large or not self.activations:
            return False
        width = self.activations[0].shape[-1]
        return not any(each.shape[-1] == width and each.dim() > 3 for each in large[1:])


@dataclass(frozen=True)
class GraphOperation:
    """What a node of the autograd graph still tells of its forward operation."""

    name: str
    inputs: list[Tensor | None]  # parameters, stand-ins without data, and None where no gradient is needed
    shapes: list[torch.Size]  # of the inputs, as the operation took them
    outputs: list[torch.Size]

    @classmethod
    def of(cls, node: Any) -> "GraphOperation | None":
        """None for the nodes of PyTorch's own operations, other than products and attention."""
        name = node.name()
        custom = isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in name
        if not (custom or _PRODUCT_NODE.match(name) or _ATTENTION_NODE.match(name)):
            return None
        inputs: list[Tensor | None] = []
        shapes = []
        for source, index in node.next_functions:
            shapes.append(torch.Size() if source is None else internals.output_shapes(source)[index])
            inputs.append(None if source is None else _input_from(source, shapes[-1]))
        return cls(name, inputs, shapes, internals.output_shapes(node))

    @property
    def is_product(self) -> bool:
        return bool(_PRODUCT_NODE.match(self.name))

    @property
    def is_attention(self) -> bool:
        return bool(_ATTENTION_NODE.match(self.name))

    @property
    def is_compiled(self) -> bool:
        return self.name == "CompiledFunctionBackward"


def _input_from(node: Any, shape: torch.Size) -> Tensor:
    """The parameter that a node casts or transposes, or else a stand-in for its result."""
    while len(node.next_functions) == 1 and node.next_functions[0][0] is not None:
        node = node.next_functions[0][0]
    leaf = getattr(node, "variable", None)
    if isinstance(leaf, nn.Parameter) and sorted(leaf.shape) == sorted(shape):
        return leaf
    return torch.empty(shape, device="meta", requires_grad=True)
