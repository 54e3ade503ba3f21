"""The private parts of PyTorch that the callback uses, so that a new release is checked in one place."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_PATHS = (
    "_C._current_graph_task_id",
    "_C._dispatch_key_for_device",
    "_C._get_cudnn_benchmark",
    "_C._get_cudnn_deterministic",
    "_C._get_deterministic_algorithms",
    "_C._get_deterministic_algorithms_warn_only",
    "_C._is_fwd_grad_enabled",
    "autograd._engine_run_backward",
    "autograd.graph._engine_run_backward",
    "autograd._get_sequence_nr",
    "autograd.function._SingleLevelFunction",
    "_foreach_norm",
    "serialization._open_zipfile_writer",
    "Tensor._base",
    "Tensor._version",
)
LOADER_ITERATOR = "_iterator"  # where a DataLoader keeps its persistent workers
STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
FILE_WRITER = "_open_zipfile_writer"  # the function of torch.serialization through which torch.save writes
_BACKWARD_LISTENERS: list[Callable[[list[Any]], None]] = []


def _check() -> None:
    for path in _PATHS:
        try:
            attrgetter(path)(torch)
        except AttributeError:
            raise ImportError(
                f"PyTorch {torch.__version__} has no torch.{path}, which sl-tracker needs; "
                "docs/frameworks.md lists the tested versions"
            ) from None


_check()


# Tensors and modules


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a distributed tensor, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that a subclass, such as a quantized weight, keeps its data in."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [inner for part in parts if isinstance(part, Tensor) for inner in inner_tensors(part)]


def tensor_leaves(tree: Any) -> list[Tensor]:
    """The tensors in the arguments or the result of a call."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return tree_map_only(Tensor, function, tree)


def compiled_inner(module: nn.Module) -> nn.Module | None:
    """The module inside a `torch.compile` wrapper, or None for any other module."""
    return dict(module.named_children()).get("_orig_mod")


def wrap_compiled_call(module: nn.Module, wrap: Callable[[Any], Any]) -> Callable[[], None] | None:
    """Wrap the call of a module that was compiled in place, whose hooks are compiled with it.

    Returns a function that removes the wrapper, or None if the module was not compiled in place.
    """
    compiled = vars(module).get("_compiled_call_impl")
    if compiled is None:
        return None
    vars(module)["_compiled_call_impl"] = wrap(compiled)
    return lambda: vars(module).update(_compiled_call_impl=compiled)


# The autograd graph


def in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def in_custom_function() -> bool:
    """Whether the forward method of an `autograd.Function` is running."""
    return not (
        torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def before_backward(listener: Callable[[list[Any]], None]) -> Callable[[], None]:
    """Call `listener` with the root nodes of each backward pass. Returns a function that ends this."""
    engine = vars(torch.autograd)
    if not _BACKWARD_LISTENERS:
        # A compiled step runs its backward pass eagerly, and must not try to compile the listeners.
        engine["_engine_run_backward"] = torch.compiler.disable(_run_backward, recursive=False)  # type: ignore[no-untyped-call]
    _BACKWARD_LISTENERS.append(listener := torch.compiler.disable(listener))  # type: ignore[no-untyped-call]

    def remove() -> None:
        _BACKWARD_LISTENERS.remove(listener)
        if not _BACKWARD_LISTENERS:
            engine["_engine_run_backward"] = torch.autograd.graph._engine_run_backward

    return remove


def _run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
    roots = []
    for output in outputs:
        roots.append(output.grad_fn if isinstance(output, Tensor) else output.node)
    for listener in _BACKWARD_LISTENERS:
        listener(roots)
    return torch.autograd.graph._engine_run_backward(outputs, *args, **kwargs)


def graph_nodes(roots: list[Any], since: int) -> Iterator[tuple[int, Any]]:
    """The number and the node of each operation that led to these roots, as far back as node `since`."""
    waiting, visited = list(roots), set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in visited and (number := node._sequence_nr()) >= since:
            visited.add(node)
            waiting += [source for source, _ in node.next_functions]
            yield number, node


def next_node_number() -> int:
    """Autograd numbers the nodes of a thread in the order in which it makes them."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def output_shapes(node: Any) -> list[torch.Size]:
    """The shapes of what the forward operation of this node returned."""
    return [torch.Size(() if each.is_nested_tensor else each.shape) for each in node._input_metadata]


# Operators


def named_arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a call by name, with the defaults that the dispatcher leaves out."""
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def call_kernel(operator: Any, device: torch.device, args: Any, kwargs: Any) -> Any:
    """Run a registered operator's own code, so that an active dispatch mode sees what that calls."""
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return operator.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


@contextmanager
def functions_intercepted(handler: Callable[..., Any]) -> Iterator[None]:
    """Send each call of an `autograd.Function` to `handler(function_class, run, args)`.

    `Function.apply` ends in `super().apply`. Standing there also catches an `apply` that was bound earlier.
    """
    base: Any = torch.autograd.function._SingleLevelFunction

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(cls, lambda: super(base, cls).apply(*args, **kwargs), args)

    base.apply = classmethod(apply)
    try:
        yield
    finally:
        del base.apply


@contextmanager
def flex_attention_replaced(stand_in: Callable[..., Tensor]) -> Iterator[None]:
    """Call `stand_in(query, key, value, mask_mod, most_keys)` where `flex_attention` would run.

    `most_keys` is the number of keys in the fullest row of the mask's blocks.
    """
    public = sys.modules.get("torch.nn.attention.flex_attention")
    if public is None:
        yield
        return

    def call(query: Tensor, key: Tensor, value: Tensor, _: Any, mask: Any, *rest: Any) -> Any:
        partial_blocks, full_blocks, block_size, mask_mod = mask[2], mask[4], mask[-2], mask[-1]
        blocks = partial_blocks if full_blocks is None else partial_blocks + full_blocks
        output = stand_in(query, key, value, mask_mod, int(blocks.max()) * block_size)
        statistics = [output[..., 0].float()] * (2 if hasattr(public, "AuxRequest") else 1)
        return output, *statistics

    original = vars(public)["flex_attention_hop"]
    vars(public)["flex_attention_hop"] = call
    try:
        yield
    finally:
        vars(public)["flex_attention_hop"] = original


# Distributed training


def ranks_of_collective(operator: Any, args: Any) -> tuple[int, ...]:
    """The ranks that take part in a collective operator, or none if it is no collective."""
    for name, value in named_arguments(operator, args, {}).items():
        if name == "process_group":
            return tuple(dist.get_process_group_ranks(dist.ProcessGroup.unbox(value)))
        if name == "group_name":
            group = dist.distributed_c10d._resolve_process_group(value) if isinstance(value, str) else value  # type: ignore[attr-defined, arg-type]
            return tuple(dist.get_process_group_ranks(group))
    return ()


def pipeline_stages() -> list[Any]:
    """This process's stages of `torch.distributed.pipelining`. A module does not know of its stage."""
    module = sys.modules.get("torch.distributed.pipelining.stage")
    if module is None:
        return []
    stages = (each for each in gc.get_objects() if module._PipelineStageBase in type(each).__mro__)
    return [stage for stage in stages if hasattr(stage, "group")]


def in_shape_inference() -> bool:
    """Whether a pipeline stage is running its module only to learn the shapes that it will send."""
    return any("inference" in frame.f_code.co_name for frame in _frames_of("torch.distributed.pipelining"))


def in_fsdp() -> bool:
    """Whether FSDP2 is gathering parameters."""
    return any(_frames_of("torch.distributed.fsdp"))


def _frames_of(package: str) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(package):
            yield frame
        frame = frame.f_back


# Saving and replaying state


def inner_tensor_names(tensor: Tensor) -> list[str]:
    """The attributes in which a tensor keeps other tensors. A distributed tensor's shard is not one."""
    if local(tensor) is not tensor:
        return []
    return [name for name, value in getattr(tensor, "__dict__", {}).items() if isinstance(value, Tensor)]


def is_wrapper(tensor: Tensor) -> bool:
    """Whether this is a subclass that has no memory of its own, as quantized tensors are."""
    return hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested


def version_of(tensor: Tensor) -> int:
    """A count that rises with each change in place, except one made through `data` or NumPy."""
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor has none
        return 0


def versions_of(tensors: Iterable[Tensor]) -> list[int]:
    """Quicker than `version_of` for each, but raises RuntimeError where that gives zero."""
    return list(map(attrgetter("_version"), tensors))


def has_step_hooks(optimizer: Optimizer) -> bool:
    """False for the frameworks' wrappers, which only pass `step` on to the optimizer inside."""
    return STEP_HOOKS[0] in vars(optimizer)


def run_first(optimizer: Optimizer, post_hook: Any) -> None:
    """Move a hook in front of the others that run after `optimizer.step`."""
    vars(optimizer)[STEP_HOOKS[1]].move_to_end(post_hook.id, last=False)


def norms_of(tensors: list[Tensor]) -> Tensor:
    """The norm of each tensor, computed where the tensors are and without waiting for a GPU."""
    wide = torch.float64 if tensors[0].dtype is torch.float64 else torch.float32
    with torch.no_grad():
        return torch.stack(torch._foreach_norm(tensors, 2, dtype=wide))


def determinism_flags() -> tuple[bool, bool, bool, bool]:
    """Deterministic algorithms, only warning of others, cuDNN's benchmarking and its determinism.

    The public getters are several times slower, and these are read twice on every step of a window.
    """
    flags = torch._C
    return (
        flags._get_deterministic_algorithms(),
        flags._get_deterministic_algorithms_warn_only(),
        flags._get_cudnn_benchmark(),
        flags._get_cudnn_deterministic(),
    )


def own_buffers(module: nn.Module) -> Iterable[Tensor | None]:
    """Unlike `buffers`, this does not look at the module's layers, which in a branch may be stand-ins."""
    return module._buffers.values()


def mps_generator() -> torch.Generator:
    return torch.mps._get_default_mps_generator()
