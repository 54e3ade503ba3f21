"""Counts the FLOPs of training from the matrix products of a forward pass.

A product costs as much again for each operand that needs a gradient. Counting the backward pass in this way
leaves out what activation checkpointing and flash attention compute twice, as the literature does.

Work is seen in three ways. PyTorch's own operators pass through a dispatch mode. Registered operators and
`autograd.Function`s are looked into, and judged as kernels if nothing shows there. What escapes both still
leaves a node in the autograd graph.
"""

import inspect
import math
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry
from torch.utils.weak import WeakIdKeyDictionary

from sl_tracker.callbacks import torch_internals as internals
from sl_tracker.callbacks.counting import attention
from sl_tracker.callbacks.counting.attention import ATTENTION_NAME, FULL
from sl_tracker.callbacks.counting.kernels import GraphOperation, Kernel
from sl_tracker.callbacks.counting.parallelism import Product, sample_of
from sl_tracker.callbacks.counting.params import Usage

_DISTANCES = ("_euclidean_dist", "_cdist_forward")
# For each of PyTorch's matrix products, the position of the first of its two operands.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "matmul", "linear", "_int_mm", "_scaled_mm", "_scaled_mm_v2"), 0),
    **dict.fromkeys(("_grouped_mm", "_scaled_grouped_mm", "_weight_int8pack_mm", *_DISTANCES), 0),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "addmv", "_addmm_activation"), 1),
    "_sparse_addmm": 1,
}
_TRANSPOSED = ("linear", "_weight_int8pack_mm", *_DISTANCES)
_FUSED_ATTENTION = ("_scaled_dot_product", "_flash_attention_forward", "_efficient_attention_forward")
_ALLOCATION = re.compile(r"empty|zeros|lift_fresh")
_PYTORCH_NAMESPACE = re.compile(r"aten|prims?|profiler|fsdp|_dtensor|.*c10d.*")


@dataclass
class _KernelCall:
    """What is known inside a kernel, where no tensor is marked as needing a gradient."""

    trains_inputs: bool
    trains_weights: bool | None  # None if it was given no weights
    computes: bool = False  # whether PyTorch's operators were seen to do arithmetic
    allocates: bool = False  # whether it made a tensor that code we cannot see may have filled


class OperationCounter(internals.TorchDispatchMode):
    """Counts one rank's forward passes. `unaccounted` names the kernels that it could not count."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, sampled: bool) -> None:
        """With `sampled`, products carry samples of their operands, by which ranks compare their work."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.products: list[Product] = []
        self.unaccounted: list[str] = []
        self.usage = Usage()
        self.collectives: set[tuple[int, ...]] = set()  # the ranks of each, less FSDP's and the experts'
        self.partly_compiled = False  # whether a compiled function ran layers whose calls were not seen
        self._model = model
        self._sampled = sampled
        self._thread = threading.get_ident()
        self._paused = False
        self._layers: list[tuple[str, nn.Module]] = []  # the modules that are running, the innermost last
        self._kernels: list[_KernelCall] = []
        self._weights: Any = WeakIdKeyDictionary()
        self._token_counts: deque[int] = deque(maxlen=8)
        self._counted_nodes: set[int] = set()
        self._first_node = 0
        self._scores: tuple[int, int] = (-1, 0)  # the index and size of the last product of two activations
        self._pending_window = FULL  # of a softmax whose product with the values is still to come
        self._note_weights("", model, recurse=True)

    def run(self, forward: Callable[[], object], keep_activations: bool) -> None:
        """Count what `forward` computes. Compiled code runs eagerly."""
        torch.clear_autocast_cache()
        self._first_node = internals.next_node_number()
        with ExitStack() as stack:
            for name, module in self._model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(
                        module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
                    )
                    stack.enter_context(module.register_forward_hook(self._leave))
            if not keep_activations:
                dropped: Any = lambda _: None  # noqa: E731
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(dropped, dropped))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(internals.functions_intercepted(self._function))
            stack.enter_context(internals.flex_attention_replaced(self._flex_attention))
            with self:
                forward()

    def add_outside(self, operations: Sequence[GraphOperation], piecewise: bool) -> None:
        """Count what a step computed outside the model's modules, as far as it belongs to the model.

        That is whatever uses its weights. If the step called the model `piecewise`, layer by layer, it is
        also the attention between the layers.
        """
        for operation in operations:
            weights = [each for each in operation.inputs if each is not None and self._weight_name(each)]
            if operation.is_compiled and sum(each.dim() > 1 for each in weights) > 1:
                self.partly_compiled = True
            elif weights or (piecewise and not any(len(shape) == 2 for shape in operation.shapes)):
                self._graph_operation(operation)

    # Modules

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._layers.append((name, module))
        # FSDP2 has just put gathered parameters in the place of the shards.
        self._note_weights(name, module, recurse=hasattr(module, "unshard"))
        for first in internals.tensor_leaves((args, kwargs))[:1]:
            width = (
                first.shape[-1] if first.is_floating_point() and first.dim() and not first.is_nested else 1
            )
            self.usage.rows[name] += first.numel() // max(width, 1)

    def _leave(self, _: nn.Module, __: Any, result: Any) -> None:
        """Look through the outermost module's graph for operations that never passed the dispatcher."""
        self._layers.pop()
        if self._layers:
            return
        roots = [each.grad_fn for each in internals.tensor_leaves(result)]
        with self._pause():
            for number, node in internals.graph_nodes(roots, self._first_node):
                seen = number in self._counted_nodes or isinstance(
                    node, torch.autograd.function.BackwardCFunction
                )
                if not seen and (operation := GraphOperation.of(node)):
                    self._graph_operation(operation)
        self._first_node = internals.next_node_number()

    def _note_weights(self, prefix: str, module: nn.Module, recurse: bool) -> None:
        for name, param in module.named_parameters(prefix, recurse):
            for tensor in (param, *internals.inner_tensors(param)):
                self._weights.setdefault(tensor, (name, param.requires_grad))

    def _weight(self, tensor: Tensor) -> tuple[str, bool] | None:
        """The name of the parameter that a tensor is, or was cast or cut from, and whether it trains."""
        return self._weights.get(tensor) or self._weights.get(internals.view_base(tensor))  # type: ignore[no-any-return]

    def _weight_name(self, tensor: Tensor) -> str:
        return (self._weight(tensor) or ("",))[0]

    # PyTorch's own operators

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        if not hasattr(func, "overloadpacket"):  # control flow, such as `torch.cond`
            self.unaccounted.append(func.name())
            return func(*args, **kwargs)
        if self._kernels and not types and func.namespace == "aten":
            # Inside a kernel, operators such as `einsum` arrive whole, not as the products that they run.
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        before, node = len(self.products), internals.next_node_number() - 1
        if _PYTORCH_NAMESPACE.fullmatch(func.namespace):
            result = func(*args, **kwargs)
            self._operator(func, args, kwargs, result)
        else:
            result = self._registered_operator(func, types, args, kwargs)
        if len(self.products) > before:
            self._counted_nodes.add(node)
        return result

    def _operator(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = func.overloadpacket.__name__
        if name in _PRODUCTS:
            left, right = args[_PRODUCTS[name] :][:2]
            width = right.shape[-2 if name in _TRANSPOSED else -1] if right.dim() > 1 else 1
            self._matrix_product(left, right, _stored(left) * width, batched="bmm" in name)
        elif name == "_trilinear":  # `nn.Bilinear`, whose weight stands between its two inputs
            self._dense(args[0], args[1], len(args[0]) * args[1].numel())
        elif name == "convolution":
            inputs, weight, transposed = args[0], args[1], args[6]
            self._dense(
                inputs, weight, (inputs if transposed else result).numel() * math.prod(weight.shape[1:])
            )
        elif name.startswith(_FUSED_ATTENTION):
            arguments = internals.named_arguments(func, args, kwargs)
            self._fused_attention(name, arguments, *args[:3])
        elif name in ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn"):
            weights = args[1:3] if name == "mkldnn_rnn_layer" else args[1]
            matrices = sum(weight.numel() for weight in weights if weight.dim() == 2)
            # The state needs a gradient whenever the weights do, even if the input needs none.
            passes = 3 if self._needs_gradient(weights[0]) else self._passes(args[0], weights[0])
            self._add(2 * passes * math.prod(args[0].shape[:-1]) * matrices, None, args[0], weights[0])
        elif "c10d" in func.namespace:
            self._collective(name, internals.ranks_of_collective(func, args))
        else:
            self._observe(name, func, args, result)

    def _observe(self, name: str, func: Any, args: Any, result: Any) -> None:
        """Learn what can be learned from an operator that costs next to nothing."""
        if name in ("_softmax", "_safe_softmax"):
            self._softmax(args[0])
        elif name in ("topk", "argmax", "max") and self._layers and args[0].dim() > 1:
            picked = args[1] if name == "topk" else 1
            if name == "topk" or self._layers[-1][0] not in self.usage.choices:
                self.usage.choices[self._layers[-1][0]] = picked, args[0].shape[-1]
        for kernel in self._kernels:
            kernel.allocates |= bool(_ALLOCATION.search(name))
            kernel.computes |= torch.Tag.pointwise in func.tags and name != "clone"
        inputs = [each for each in internals.tensor_leaves(args) if each.dim()]
        if name in ("index", "index_select") and args[0].dim() == 3:  # It picks among stacked experts.
            inputs = inputs[:1]
        sources = {self._weight(each) for each in inputs}
        if len(sources) == 1 and (source := sources.pop()) and not _ALLOCATION.search(name):
            for output in internals.tensor_leaves(result):
                self._weights[output] = source

    def _collective(self, name: str, ranks: tuple[int, ...]) -> None:
        if len(ranks) < 2 or internals.in_fsdp():
            return
        if re.search("all_?to_?all", name):
            self.usage.exchanges |= {layer: len(ranks) for layer, _ in self._layers}
        else:
            self.collectives.add(ranks)

    def _matrix_product(self, left: Tensor, right: Tensor, multiply_adds: int, batched: bool) -> None:
        # An outer product, such as that of positions and rotary frequencies, is no attention.
        if not batched or left.shape[-1] == 1 or self._weight(left) or self._weight(right):
            self._dense(left, right, multiply_adds)
            return
        window, self._pending_window = self._pending_window, FULL
        share = min(1.0, window / left.shape[-1])
        self._scores = len(self.products), multiply_adds // left.shape[-1]
        self._add(2 * multiply_adds * share * self._passes(left, right), window, left, right)

    def _softmax(self, scores: Tensor) -> None:
        """Attention that is written out shows its window only here, between its two products."""
        (index, size), self._scores = self._scores, (-1, 0)
        if index < 0 or scores.dim() < 3 or scores.is_nested:
            return
        keys = size // max(math.prod(scores.shape[:-1]), 1)
        # Some models append one score to each row, for an attention sink.
        if scores.shape[-1] - keys in (0, 1):
            window = self._pending_window = attention.window_of_mask(scores[..., :keys])
            product = self.products[index]
            self.products[index] = replace(
                product, flops=product.flops * min(1, window / keys), window=window
            )

    def _fused_attention(self, name: str, arguments: Any, query: Tensor, key: Tensor, value: Tensor) -> None:
        window = attention.window_of_call(arguments) or FULL
        bounds = {
            f"cu_seq_{index}": arguments.get(each) for index, each in enumerate(("cum_seq_q", "cu_seqlens_q"))
        }
        # The two older operators put positions before heads, and may pack sequences.
        length = key.shape[-2 if name.startswith("_scaled") else -3]
        packed = attention.attended_pairs(query, key, bounds, window, ())
        self._attention(
            query, key, value, packed or query.numel() // query.shape[-1] * min(length, window), window
        )

    def _flex_attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask_mod: Any, most_keys: int
    ) -> Tensor:
        """Count it and return a stand-in, because uncompiled it would hold all scores in memory."""
        with self._pause():
            window = attention.window_of_flex(query, key, mask_mod, most_keys)
            self._attention(
                query, key, value, math.prod(query.shape[:-1]) * min(key.shape[-2], window), window
            )
            return query.mean(-1, keepdim=True) + key.mean() + value[:, :1, :1]

    # Kernels

    def _registered_operator(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        arguments = internals.named_arguments(func, args, kwargs)
        tensors = internals.tensor_leaves(arguments)

        def run() -> Any:
            if types or not tensors:  # A tensor subclass has to see the call itself.
                return func(*args, **kwargs)
            with self:
                return internals.call_kernel(func, tensors[0].device, args, kwargs)

        formula = flop_registry.get(func.overloadpacket)
        return self._kernel(func.name(), arguments, run, formula and partial(formula, *args, **kwargs))

    def _function(self, function: Any, run: Callable[[], Any], args: Any) -> Any:
        if self._paused or threading.get_ident() != self._thread:
            return run()
        names = [name for name in inspect.signature(function.forward).parameters if name != "ctx"]
        if len(names) < len(args):
            names = [f"argument {index}" for index in range(len(args))]
        # PyTorch's own functions only move tensors or run other code, which is seen anyway.
        plumbing = function.__module__.startswith("torch.")
        return self._kernel(function.__name__, dict(zip(names, args, strict=False)), run, None, plumbing)

    def _kernel(
        self,
        name: str,
        arguments: Mapping[str, Any],
        run: Callable[[], Any],
        formula: Any,
        plumbing: bool = False,
    ) -> Any:
        kernel = self._describe(name, arguments)
        trains = [self._needs_gradient(each) for each in internals.tensor_leaves(arguments) if each.dim()]
        call = _KernelCall(any(trains), None)
        if kernel.weights and kernel.activations:
            inputs, weights = (
                any(map(self._needs_gradient, each)) for each in (kernel.activations, kernel.weights)
            )
            call = _KernelCall(inputs, weights)
        before, unaccounted = len(self.products), len(self.unaccounted)
        self._kernels.append(call)
        try:
            result = run()
        finally:
            self._kernels.pop()
        kernel = replace(kernel, outputs=internals.tensor_leaves(result))
        with self._pause():
            if kernel.is_loss and not plumbing:
                del self.products[before:], self.unaccounted[unaccounted:]
            if len(self.products) == before and not plumbing and not kernel.is_elementwise:
                self._opaque_kernel(kernel, formula and partial(formula, out_val=result), call)
        if not kernel.activations and len(kernel.weights) == len(kernel.outputs):  # It prepares weights.
            self._weights.update(zip(kernel.outputs, map(self._weight, kernel.weights), strict=True))
        return result

    def _describe(self, name: str, arguments: Mapping[str, Any]) -> Kernel:
        matrices = [each for each in internals.tensor_leaves(arguments) if each.dim() > 1]
        # A gain for each channel may have several axes, as (1, channels, 1) has, and is still no matrix.
        weights = [each for each in matrices if self._weight(each) and max(each.shape) < each.numel()]
        activations = [each for each in matrices if each.is_floating_point() and not self._weight(each)]
        return Kernel(name, arguments, weights, activations, [], self._attention_layer() is not None)

    def _opaque_kernel(self, kernel: Kernel, formula: Any, call: _KernelCall | None) -> None:
        """Count a kernel in which no product was seen, or note that it cannot be counted."""
        transparent = call is not None and call.computes and not call.allocates
        if (inputs := kernel.query_key_value) and not (
            transparent and not ATTENTION_NAME.search(kernel.name)
        ):
            window = attention.window_of_call(kernel.arguments)
            if window is None:
                layer = self._attention_layer()
                window = FULL if layer is None else attention.window_of_layer(layer)
            pairs = attention.attended_pairs(
                inputs[0], inputs[1], kernel.arguments, window, self._token_counts
            )
            if pairs is not None:
                self._attention(inputs[0], inputs[1], inputs[2], pairs, window)
                return
        if formula is not None:
            tensors = internals.tensor_leaves(kernel.arguments)
            self.usage.widths.update(size for weight in kernel.weights for size in weight.shape)
            self._add(formula() * (3 if any(map(self._needs_gradient, tensors)) else 1), None, *tensors[:2])
        elif kernel.is_loss or (kernel.may_hide_products and not transparent):
            if (rows := kernel.linear_input) is None:
                self.unaccounted.append(kernel.name)
                return
            for weight in kernel.weights:
                self._dense(rows, weight, math.prod(rows.shape[:-1]) * weight.numel())

    def _attention_layer(self) -> nn.Module | None:
        layers = (module for _, module in reversed(self._layers))
        return next(filter(attention.is_attention_layer, layers), None)

    # Nodes of the autograd graph

    def _graph_operation(self, operation: GraphOperation) -> None:
        inputs = [
            torch.empty(shape, device="meta") if each is None else each
            for each, shape in zip(operation.inputs, operation.shapes, strict=True)
        ]
        if operation.is_product:
            left, right = operation.shapes[-2:]
            if inner := left[-1] if left else right[-2] if right else 0:
                flops = 2 * operation.outputs[0].numel() * inner
                if len(operation.outputs[0]) == 3 and not any(map(self._weight, inputs[-2:])):
                    self._add(flops * self._passes(*inputs[-2:]), FULL, *inputs[-2:])
                else:
                    self._dense(inputs[-2], inputs[-1], flops // 2)
        elif operation.is_attention:
            output = torch.empty(operation.outputs[0], device="meta")
            keys = (operation.shapes[1] or operation.shapes[2] or output.shape)[-2]
            query, key, value = (each if each.dim() else output for each in inputs[:3])
            self._attention(query, key, value, math.prod(output.shape[:-1]) * keys, FULL)
        else:
            kernel = self._describe(operation.name, {str(index): each for index, each in enumerate(inputs)})
            outputs = [torch.empty(shape, device="meta") for shape in operation.outputs]
            self._opaque_kernel(replace(kernel, outputs=outputs), None, None)

    # The tally

    def _dense(self, left: Tensor, right: Tensor, multiply_adds: int) -> None:
        if name := self._weight_name(right) or self._weight_name(left):
            self.usage.multiply_adds[name] += multiply_adds
            self.usage.last_weight = name
            self._token_counts.append(left.numel() // max(left.shape[-1], 1) if left.dim() else 0)
        self.usage.widths.add(multiply_adds // max(left.numel(), 1))
        self._add(2 * multiply_adds * self._passes(left, right), None, left, right)

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, pairs: float, window: float) -> None:
        scored = query if self._needs_gradient(query) else key
        widths = query.shape[-1] * self._passes(query, key) + value.shape[-1] * self._passes(scored, value)
        self._add(2 * pairs * widths, window, query, value)

    def _add(self, flops: float, window: float | None, *operands: Tensor) -> None:
        weight = next(filter(None, map(self._weight_name, operands)), "")
        place = weight or (self._layers[-1][0] if self._layers else "")
        # An operation on distributed tensors shows its whole size on every rank of their mesh.
        meshes = [each.device_mesh.size() for each in operands if hasattr(each, "device_mesh")]
        ordered = sorted(operands, key=lambda each: bool(self._weight(each)))
        samples = None if meshes or not self._sampled else tuple(map(sample_of, ordered))
        self.products.append(Product(place, window, flops / max(meshes, default=1), samples))

    def _passes(self, left: Tensor, right: Tensor) -> int:
        """How often a product is computed: once forward, and once more for each gradient."""
        call = self._kernels[-1] if self._kernels else None
        if call is not None and call.trains_weights is not None:
            return 1 + call.trains_inputs + call.trains_weights
        return 1 + self._needs_gradient(left) + self._needs_gradient(right)

    def _needs_gradient(self, tensor: Tensor) -> bool:
        if not self._kernels:
            return tensor.requires_grad and torch.is_grad_enabled()
        call, weight = self._kernels[-1], self._weight(tensor)
        trains = call.trains_inputs or bool(call.trains_weights)
        return trains and (weight is None or weight[1])

    @contextmanager
    def _pause(self) -> Iterator[None]:
        """The counter's own computations are not the model's."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before


def _stored(matrix: Tensor) -> int:
    """How many elements take part in a product. The zeros of a sparse matrix do not."""
    if matrix.layout in (torch.strided, torch.jagged):
        return matrix.numel()
    return (matrix.coalesce() if matrix.is_sparse else matrix).values().numel()
