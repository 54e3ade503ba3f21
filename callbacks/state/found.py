"""The state that a walk has found, with a path for each part of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from sl_tracker.callbacks.state.containers import (
    SCALARS,
    Container,
)
from sl_tracker.callbacks.state.randomness import global_generators
from sl_tracker.callbacks.torch_internals import own_buffers


class Scope(NamedTuple):
    """What is known of an object from the way by which the walk reached it."""

    in_step: bool = True  # else only the evaluation or a data loader reaches it
    users_own: bool = False  # reached through the user's variables alone, not through a model or a library
    in_bulk: bool = False  # one of many rows of data


@dataclass
class Found:
    """Each thing under a path, such as "model._parameters.weight", that is the same after a restart."""

    objects: dict[str, Any] = field(default_factory=dict)
    paths: dict[int, str] = field(default_factory=dict)  # by the object's id
    scopes: dict[str, Scope] = field(default_factory=dict)
    containers: dict[str, Container] = field(default_factory=dict)
    shared_globals: dict[str, str] = field(default_factory=dict)  # the path that holds a function's globals
    tensors: dict[str, Tensor] = field(default_factory=dict)  # NumPy's arrays too, as views
    opaque: dict[str, Any] = field(default_factory=dict)
    rows: dict[str, Any] = field(default_factory=dict)  # long containers whose items were not looked into
    outputs: list[Any] = field(default_factory=list)  # files that were open for writing
    packages: frozenset[str] = frozenset()  # the user's own, though they may be installed
    iterators: dict[str, Any] = field(default_factory=dict)
    generators: dict[str, Any] = field(default_factory=global_generators)
    modules: list[nn.Module] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    loaders: list[DataLoader[Any]] = field(default_factory=list)

    def in_step(self, paths: Iterable[str]) -> list[str]:
        return [path for path in paths if self.scopes[path].in_step]

    def optimized(self) -> list[Tensor]:
        """The tensors that optimizers update."""
        groups = (group for each in self.optimizers for group in vars(each).get("param_groups", ()))
        return list({id(param): param for group in groups for param in group["params"]}.values())

    def trained(self) -> dict[str, Tensor]:
        """The tensors that a step can give gradients to, by their paths."""
        optimized = set(map(id, self.optimized()))
        tensors = {path: self.tensors[path] for path in self.in_step(self.tensors)}
        return {
            path: each
            for path, each in tensors.items()
            if id(each) in optimized or (each.requires_grad and each.is_leaf)
        }

    def buffer_ids(self) -> set[int]:
        return {id(each) for module in self.modules for each in own_buffers(module)}

    def moment_paths(self) -> tuple[str, ...]:
        """How the paths of the optimizers' own state begin."""
        return tuple(f"{self.paths[id(each)]}.state." for each in self.optimizers)

    def include(self, earlier: "Found") -> None:
        """Add what an earlier walk found that can no longer be reached."""
        owners = {id(container.owner) for container in self.containers.values()}
        gone = {path: each for path, each in earlier.objects.items() if id(each) not in self.paths}
        for path, container in earlier.containers.items():
            if id(container.owner) not in owners:
                self.containers[f"earlier {path}"] = container
                self.scopes[f"earlier {path}"] = earlier.scopes[path]
        for path, each in gone.items():
            name = self.paths[id(each)] = f"earlier {path}"
            self.objects[name], self.scopes[name] = each, earlier.scopes[path]
            for group in ("tensors", "opaque", "rows", "iterators", "generators"):
                if path in getattr(earlier, group):
                    getattr(self, group)[name] = getattr(earlier, group)[path]


def readable(path: str) -> str:
    """A path as the user would write it."""
    for plumbing in ("earlier ", "import ", ".cell_contents", "._modules", "._parameters", "._buffers"):
        path = path.replace(plumbing, "")
    return path.replace(".__self__", ".self").replace("'", "")


def label_of(key: Any, found: Found) -> Any:
    """A dict's key as a checkpoint can hold it. An optimizer's keys are parameters."""
    return key if type(key) in SCALARS else found.paths.get(id(key)) or repr(key)
