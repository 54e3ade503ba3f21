"""What must be established before a branch's result counts. Each check gives the problem, or "" for none."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sl_tracker.callbacks.state.found import Found, readable
from sl_tracker.callbacks.state.tensor_store import take
from sl_tracker.callbacks.state.user_code import Author, author_of
from sl_tracker.callbacks.torch_internals import local

# How far the norms of a replayed step's gradients may be from the trunk's, as a share of their length. A GPU
# adds in no fixed order, and in half precision that shows in the third digit.
_HOST_TOLERANCE = 1e-4
_ACCELERATOR_TOLERANCE = 2e-2

STEP_RULE = (
    "it must take its data as its argument or from a recorded iterator, and anything else that it changes "
    "must be named in its code or passed in state="
)


def other_norms(recorded: dict[str, Any], replayed: dict[str, Tensor], device: torch.device) -> str:
    """Until a decay has changed a weight, a replay must compute the very gradients that the trunk did."""
    tolerance = _HOST_TOLERANCE if device.type == "cpu" else _ACCELERATOR_TOLERANCE
    for name, stored in recorded.items():
        then, now = (
            each.cpu().double().nan_to_num(0.0, 0.0, 0.0)
            for each in (take(stored), replayed.get(name, torch.empty(0)))
        )
        if now.shape != then.shape or (now - then).norm() > tolerance * then.norm():
            return (
                f"run again on the same batch, the step computed other {name} than it had on the trunk, so "
                f"it depends on something that cannot be put back, such as the clock; {STEP_RULE}"
            )
    return ""


def imported_late(fork: Found, trunk: Found) -> str:
    """A module of the user's that the step first imported inside the window was not rewound."""
    for path in trunk.in_step(trunk.objects):
        is_new = (
            path.startswith("import ")
            and isinstance(module := trunk.objects[path], ModuleType)
            and id(module) not in fork.paths
        )
        if is_new and author_of(module.__name__, trunk.packages) is Author.USER:
            return f"the step first ran `{path}` inside the window; import that module before training"
    return ""


class Backpropagated:
    """Notes which of some tensors receive a gradient, until it is closed."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.paths: set[str] = set()
        self._hooks = [
            tensor.register_post_accumulate_grad_hook(lambda _, path=path: self.paths.add(path))  # type: ignore[no-untyped-call]
            for path, tensor in tensors.items()
            if tensor.requires_grad
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def without_optimizer(found: Found, optimizers: Iterable[Optimizer]) -> dict[str, Tensor]:
    """The trainable tensors that none of these optimizers holds, nor holds a master copy of."""
    held = {id(p): p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    in_modules = {id(param) for module in found.modules for param in module.parameters(recurse=False)}
    free = {path: each for path, each in found.trained().items() if id(each) not in held}
    masters = sum(each.numel() for key, each in held.items() if key not in in_modules)
    return {} if sum(each.numel() for each in free.values()) <= masters else free


def updated_by_hand(paths: Iterable[str]) -> str:
    for path in sorted(paths):
        return (
            f"{readable(path)} is trained, but not through the rate in an optimizer's param_groups, so no "
            "rate can decay for it; update it with optimizer.step()"
        )
    return ""


class InPlaceDecay:
    """Watches a decay of the trunk itself, which has no replay to show that it reached every weight."""

    def __init__(self, found: Found, optimizers: Iterable[Optimizer]) -> None:
        self._found = found
        self._free = without_optimizer(found, optimizers)
        self._sums = {path: local(each).detach().double().sum() for path, each in self._free.items()}
        self._backpropagated = Backpropagated(self._free)

    def problem(self, optimizers: Iterable[Optimizer]) -> str:
        trained = self._backpropagated.paths & without_optimizer(self._found, optimizers).keys()
        moved = [
            path for path in trained if local(self._free[path]).detach().double().sum() != self._sums[path]
        ]
        return updated_by_hand(moved)

    def close(self) -> None:
        self._backpropagated.close()
