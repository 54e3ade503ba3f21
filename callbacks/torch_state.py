"""The private parts of PyTorch that saving and replaying state needs."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sl_tracker.callbacks.torch_internals import local

LOADER_ITERATOR = "_iterator"  # where a DataLoader keeps its persistent workers
STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
FILE_WRITER = "_open_zipfile_writer"  # the function of torch.serialization through which torch.save writes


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
