"""Learn which forward passes a step makes, without touching it."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from sl_tracker.callbacks.core.training import unwrap
from sl_tracker.callbacks.state.batches import freeze, thaw
from sl_tracker.callbacks.state.tensor_store import TensorStore
from sl_tracker.callbacks.torch_internals import compiled_inner, in_backward_pass


class Probe:
    """Notes the outermost calls of the model's modules, to repeat them under a counter afterwards.

    A counter on the live step would change what `torch.compile` and fused kernels do.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self._calls: list[tuple[nn.Module, Any, torch.dtype | None]] = []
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

    def forget(self) -> None:
        self._calls, self._depth = [], 0

    def repeat(self) -> None:
        calls, self._calls = self._calls, []
        for module, frozen, precision in calls:
            args, kwargs = thaw(frozen)
            with torch.autocast(self._device, precision, enabled=precision is not None):
                unwrap(module)(*args, **kwargs)

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or module not in self._watched:
            return
        self._depth += 1
        if self._depth == 1 and torch.is_grad_enabled() and not in_backward_pass():
            mixed = torch.is_autocast_enabled(self._device)
            precision = torch.get_autocast_dtype(self._device) if mixed else None
            try:
                frozen = freeze((args, kwargs), TensorStore())
            except Exception:  # arguments that cannot be copied must not stop the step; the formula serves
                self._depth = sys.maxsize
                self._calls.clear()
            else:
                self._calls.append((module, frozen, precision))

    def _leave(self, module: nn.Module, *_: object) -> None:
        if not torch.compiler.is_compiling() and module in self._watched:
            self._depth -= 1


def _watchable(module: nn.Module) -> Iterator[nn.Module]:
    compiled = compiled_inner(module) is not None
    if not isinstance(module, nn.parallel.DistributedDataParallel | torch.jit.ScriptModule):
        yield module
    if not compiled:
        for child in module.children():
            yield from _watchable(child)
