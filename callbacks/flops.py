"""What a step costs, learnt once from the first step without touching it."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sl_tracker.callbacks.batches import freeze, tensors_in, thaw
from sl_tracker.callbacks.operations import OperationCounter
from sl_tracker.callbacks.params import Params
from sl_tracker.callbacks.shelf import Shelf
from sl_tracker.callbacks.training import unwrap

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


class Probe:
    """Notes the outermost calls of the model's modules, to repeat them under a counter afterwards.

    A counter on the live step would change what `torch.compile` and fused kernels do.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self._calls: list[tuple[nn.Module, Any, str, torch.dtype | None]] = []
        self._depth = 0
        self._device = next(param for module in modules for param in module.parameters()).device.type
        watched = self._watched = {each for module in modules for each in _watchable(module)}
        self._hooks = [
            each.register_forward_pre_hook(self._enter, with_kwargs=True, prepend=True) for each in watched
        ]
        self._hooks += [each.register_forward_hook(self._leave, always_call=True) for each in watched]

    def __deepcopy__(self, memo: object) -> "Probe":
        """A copy of the model, made for an EMA say, takes the hooks along; there they do nothing."""
        return self

    def close(self) -> None:
        self._watched = set()
        for hook in self._hooks:
            hook.remove()

    def count(self) -> tuple[float, float]:
        """Dense and attention FLOPs of the calls seen."""
        self.close()
        calls, self._calls = self._calls, []
        no_activations = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None)
        counter = OperationCounter()
        with torch.compiler.set_stance("force_eager"), torch.enable_grad(), no_activations:  # type: ignore[no-untyped-call]
            for module, frozen, device, precision in calls:
                args, kwargs = thaw(frozen)
                with torch.autocast(device, precision, enabled=precision is not None), counter:
                    unwrap(module)(*args, **kwargs)
        return counter.dense, counter.attention

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or module not in self._watched:
            return
        self._depth += 1
        recomputing = torch._C._current_graph_task_id() != -1
        if self._depth == 1 and torch.is_grad_enabled() and not recomputing:
            mixed = torch.is_autocast_enabled(self._device)
            precision = torch.get_autocast_dtype(self._device) if mixed else None
            try:
                frozen = freeze((args, kwargs), Shelf())
            except Exception:  # arguments that cannot be copied must not stop the step; the formula serves
                self._depth = sys.maxsize
                self._calls.clear()
            else:
                self._calls.append((module, frozen, self._device, precision))

    def _leave(self, module: nn.Module, *_: object) -> None:
        if not torch.compiler.is_compiling() and module in self._watched:
            self._depth -= 1


def _watchable(module: nn.Module) -> Iterator[nn.Module]:
    compiled = "_orig_mod" in module._modules
    if not isinstance(module, nn.parallel.DistributedDataParallel | torch.jit.ScriptModule):
        yield module
    if not compiled:
        for child in module.children():
            yield from _watchable(child)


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
