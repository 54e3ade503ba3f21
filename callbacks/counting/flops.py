"""The FLOPs of a step: how they follow the size of the batch, and the formula of last resort."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from sl_tracker.callbacks.counting.params import Params
from sl_tracker.callbacks.state.batches import tensors_in

COUNTED = "counted: 2 per multiply-add of products, convolutions and full attention, forward and backward"
FORMULA = "6·(non-embedding + head) + 12·layers·width·context per token; 4 for a frozen weight"
GIVEN = "flops_per_token, as given"


@dataclass(frozen=True)
class Shape:
    """A batch's size, up to a constant: its slots, padding included, and the pairs of slots in a row."""

    slots: int = 0
    pairs: int = 0

    @classmethod
    def of(cls, batch: Any) -> "Shape":
        tensors = [tensor for tensor in tensors_in(batch) if tensor.dim()]
        alike = [tensor for tensor in tensors if tensor.dim() == tensors[0].dim()]
        return cls(sum(x.numel() for x in alike), sum(x.numel() * x.shape[-1] for x in alike))

    def __add__(self, other: "Shape") -> "Shape":
        return Shape(self.slots + other.slots, self.pairs + other.pairs)


@dataclass(frozen=True)
class Cost:
    """The FLOPs of one step of this size."""

    dense: float
    attention: float
    tokens: float
    shape: Shape
    formula: str

    def of(self, tokens: Any, shape: Shape) -> Any:
        if not (shape.slots and self.shape.slots):
            return tokens * ((self.dense + self.attention) / max(self.tokens, 1))
        return self.dense * shape.slots / self.shape.slots + self.attention * shape.pairs / self.shape.pairs


def dense_per_token(params: Params) -> float:
    frozen = 1 - params.trainable / params.total
    return (6 - 2 * frozen) * (params.non_embedding + params.head)


def attention_per_token(model: nn.Module, context: int) -> float:
    """Zero where the model does not say that it has attention."""
    config = getattr(model, "config", None)
    layers = _first(config, "num_hidden_layers", "n_layer", "n_layers")
    heads = _first(config, "num_attention_heads", "n_head", "n_heads")
    width = heads * _first(config, "head_dim") or _first(config, "hidden_size", "n_embd", "d_model", "dim")
    stock = sum(each.embed_dim for each in model.modules() if isinstance(each, nn.MultiheadAttention))
    return 12.0 * (layers * width if heads else stock) * context


def _first(config: Any, *names: str) -> int:
    return next((value for name in names if isinstance(value := getattr(config, name, None), int)), 0)
