"""Records the forward passes of a live step without changing it, so that they can be repeated and counted.

Counting the live step itself would change what `torch.compile` and fused kernels do, and with that the trunk.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sl_tracker.callbacks import torch_internals as internals
from sl_tracker.callbacks.core.training import unwrap
from sl_tracker.callbacks.counting.kernels import GraphOperation
from sl_tracker.callbacks.counting.params import compute_device
from sl_tracker.callbacks.state.batches import freeze, tensors_in, thaw
from sl_tracker.callbacks.state.tensor_store import TensorStore


@dataclass
class Call:
    """One outermost call of a module."""

    module: nn.Module
    arguments: list[Callable[[], Any]]  # each gives a fresh copy of one argument
    keywords: dict[str, Callable[[], Any]]
    precision: torch.dtype | None
    receives: bool  # whether its input needs a gradient and has no history, as between pipeline stages
    nodes: range  # the numbers of the autograd nodes that it made
    trained: bool | None = None  # whether a backward pass reached it, or None if its result needs none


class ForwardCalls:
    """Notes the outermost calls of the model's modules, and the operations that the step runs around them."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._calls: list[Call] = []
        self._outside: dict[int, GraphOperation] = {}  # by the number of the node
        self._current: Call | None = None
        self._depth = 0
        self._first_node: int | None = None
        self._device = compute_device(nn.ModuleList(modules))
        self._watched = {each for module in modules for each in _watchable(module)}
        self._removers: list[Callable[[], None]] = []
        for each in self._watched:
            if remove := internals.wrap_compiled_call(each, partial(self._around, each)):
                self._removers.append(remove)
            else:
                before = each.register_forward_pre_hook(self._enter, with_kwargs=True, prepend=True)
                after = each.register_forward_hook(self._leave, always_call=True)
                self._removers += [before.remove, after.remove]

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model, made for an EMA say, takes the hooks along. There they do nothing."""
        return {"_watched": set()}

    @property
    def calls(self) -> list[Call]:
        """Those that trained the model. A pass that no gradient reached was an evaluation."""
        trained = {call.module for call in self._calls if call.trained}
        return [call for call in self._calls if call.trained is not False or call.module not in trained]

    @property
    def outside(self) -> list[GraphOperation] | None:
        """What the step computed between the calls and after them, such as a head fused with its loss.

        It is None if no backward pass showed this.
        """
        # The threads of DataParallel number their nodes on their own, so inside cannot be told from outside.
        threaded = any(isinstance(call.module, nn.DataParallel) for call in self._calls)
        if threaded or not (self._outside or any(call.trained for call in self._calls)):
            return None
        return [self._outside[number] for number in sorted(self._outside)]

    def close(self) -> None:
        self._watched = set()
        while self._removers:
            self._removers.pop()()

    def forget(self) -> None:
        self._calls, self._outside, self._current, self._depth = [], {}, None, 0

    def repeat(self) -> None:
        """Make the recorded calls again, without `torch.compile` and data-parallel wrappers."""
        for call in self.calls:
            inputs = (
                [each() for each in call.arguments],
                {name: each() for name, each in call.keywords.items()},
            )
            args, kwargs = internals.map_tensors(partial(self._as_input, call.module), inputs)
            with torch.autocast(self._device.type, call.precision, enabled=call.precision is not None):
                unwrap(call.module)(*args, **kwargs)

    def _as_input(self, module: nn.Module, tensor: Tensor) -> Tensor:
        if isinstance(module, nn.DataParallel):  # It would have moved its inputs.
            tensor = tensor.to(self._device)
        # A module may change its input in place, which autograd forbids for a tensor without a history.
        return tensor.clone() if tensor.requires_grad else tensor

    def _around(self, module: nn.Module, compiled: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._enter(module, args, kwargs)
            result = None
            try:
                result = compiled(*args, **kwargs)
            finally:
                self._leave(module, args, result)
            return result

        return call

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or module not in self._watched:
            return
        self._depth += 1
        if self._depth > 1 or internals.in_backward_pass() or internals.in_shape_inference():
            return
        # Reentrant activation checkpointing runs the forward pass without gradients, inside a function.
        if torch.is_grad_enabled() or internals.in_custom_function():
            kind = self._device.type
            self._current = Call(
                module,
                [_kept(each) for each in args],
                {name: _kept(each) for name, each in kwargs.items()},
                torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
                any(each.is_leaf and each.requires_grad for each in tensors_in(args)),
                range(internals.next_node_number(), 0),
            )

    def _leave(self, module: nn.Module, _: Any, result: Any) -> None:
        if torch.compiler.is_compiling() or module not in self._watched:
            return
        self._depth -= 1
        if self._depth or self._current is None:
            return
        call, self._current = self._current, None
        call.nodes = range(call.nodes.start, internals.next_node_number())
        self._calls.append(call)
        if call.nodes and any(output.grad_fn for output in tensors_in(result)):
            call.trained = False
        if self._first_node is None:
            self._first_node = call.nodes.start
            self._removers.append(internals.before_backward(self._read_graph))

    def _read_graph(self, roots: list[Any]) -> None:
        """Note which calls a backward pass will reach, and what lies outside of them."""
        if self._depth or internals.in_backward_pass() or internals.in_shape_inference():
            return
        for number, node in internals.graph_nodes(roots, self._first_node or 0):
            latest = bisect_right(self._calls, number, key=lambda call: call.nodes.start) - 1
            if latest >= 0 and number in self._calls[latest].nodes:
                self._calls[latest].trained = True
            elif operation := GraphOperation.of(node):
                self._outside[number] = operation


def _kept(argument: Any) -> Callable[[], Any]:
    """A function that gives the argument as it is now. One that cannot be copied is given as it is then."""
    try:
        return partial(thaw, freeze(argument, TensorStore()))
    except Exception:
        return lambda: argument


def _watchable(module: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(module, nn.parallel.DistributedDataParallel | torch.jit.ScriptModule):
        yield module
    if internals.compiled_inner(module) is None:
        for child in module.children():
            yield from _watchable(child)
