"""The private parts of PyTorch that the callback uses, so that a new release is checked in one place."""

from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_FUNCTIONS = ("_C._current_graph_task_id", "_C._is_fwd_grad_enabled", "Tensor._version", "Tensor._base")


def _check() -> None:
    for path in _FUNCTIONS:
        try:
            attrgetter(path)(torch)
        except AttributeError:
            raise ImportError(
                f"PyTorch {torch.__version__} has no torch.{path}, which sl-tracker needs; "
                "docs/frameworks.md lists the tested versions"
            ) from None


_check()


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a distributed tensor, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def compiled_inner(module: nn.Module) -> nn.Module | None:
    """The module inside a `torch.compile` wrapper, or None for any other module."""
    return module._modules.get("_orig_mod")


def in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def in_custom_function() -> bool:
    """Whether the forward method of an `autograd.Function` is running."""
    return not torch.is_grad_enabled() and not torch._C._is_fwd_grad_enabled()
