"""What a front end hands to the core: the model, its optimizers, and a way to repeat a step."""

import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from sl_tracker.callbacks.core.signals import HeldSignals
from sl_tracker.callbacks.state.containers import Variables
from sl_tracker.callbacks.state.discovery import Found, discover
from sl_tracker.callbacks.state.feeds import IteratorWalk, LoaderWalk
from sl_tracker.callbacks.state.snapshot import Snapshot
from sl_tracker.callbacks.state.tensor_store import TensorStore
from sl_tracker.errors import InputError

_UNSUPPORTED = ("FullyShardedDataParallel", "DeepSpeedEngine")


@dataclass(frozen=True, kw_only=True)
class Training:
    model: nn.Module
    optimizers: Sequence[Optimizer]
    evaluate: Callable[[], Any] | None
    repeat: Callable[[Any], Any] | None  # runs one recorded call again
    forward: Callable[[Any], Any] | None = None  # runs only its forward pass, where that can be done
    state: Sequence[Any] = ()
    functions: Mapping[str, Any] = field(default_factory=dict)  # the user's code that `repeat` runs
    feeds: Sequence[Any] = ()  # where a framework's `evaluate` gets its batches
    avoid: Sequence[Any] = ()  # a framework's own machinery, which `aside` looks after
    aside: Callable[[], AbstractContextManager[Any]] = nullcontext  # hides a branch from the framework

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module) or next(self.model.parameters(), None) is None:
            raise InputError(f"model must be a torch.nn.Module with parameters, not {self.model!r:.80}")
        if any(type(module).__name__ in _UNSUPPORTED for module in self.model.modules()):
            raise InputError("FSDP1 and DeepSpeed hide parameters and are not supported; use FSDP2 or DDP")
        if not self.optimizers or not all(isinstance(each, Optimizer) for each in self.optimizers):
            raise InputError(f"optimizer must be an Optimizer or a list of them, not {self.optimizers!r:.80}")

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def find(self) -> Found:
        """Everything that a step can change, as it is now."""
        reshard(self.model)
        found = discover(self._roots, self.functions, self.avoid)
        if self.evaluate is not None:
            # The lists where `evaluate` keeps its notes are its own, but a generator may feed the loop too.
            known = [*self.avoid, *found.modules, *found.optimizers, *found.generators.values()]
            read = LoaderWalk(_numbered("feed", self.feeds), {"evaluate": self.evaluate}, known).found
            found.generators |= read.generators
            found.loaders |= read.loaders
        for path, loader in found.loaders.items():
            found.holders[f"{path}._iterator"] = Variables(vars(loader), ["_iterator"])
        return found

    def iterators(self) -> list[str]:
        """Those that the step seems to take from."""
        return IteratorWalk(self._roots, self.functions, self.avoid).advanced

    def stand_in(self, changed: Container[int]) -> str:
        """The copy of the model that `evaluate` uses, if it uses none of the tensors with these ids."""
        read = discover({}, {"evaluate": self.evaluate}, self.avoid)
        if any(id(each) in changed for each in read.tensors.values()):
            return ""
        copies = (module for module in read.modules if _shapes(module) == _shapes(self.model))
        return next((read.paths[id(module)] for module in copies), "")

    @property
    def _roots(self) -> dict[str, Any]:
        return (
            {"model": self.model} | _numbered("optimizer", self.optimizers) | _numbered("state", self.state)
        )

    @contextmanager
    def undone(self, trunk: Snapshot) -> Iterator[HeldSignals]:
        """Whatever happens inside, the trunk is back afterwards, and no signal handler sees otherwise."""
        with HeldSignals() as signals:
            try:
                # Persistent workers draw a seed as they start, and serve one pass at a time.
                for loader in trunk.found.loaders.values():
                    loader._iterator = None
                with self.aside(), torch.set_grad_enabled(torch.is_grad_enabled()):
                    yield signals
            finally:
                signals.hold_interrupts()
                reshard(self.model)
                trunk.restore()

    @contextmanager
    def weights_kept(self) -> Iterator[Snapshot]:
        """As `undone`, at little cost, around work that leaves parameters and optimizers alone."""
        trunk = Snapshot(self.find(), TensorStore(), weights=False)
        with self.undone(trunk):
            yield trunk


def reshard(model: nn.Module) -> None:
    """After a forward pass FSDP2 leaves gathered parameters where the shards were."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None:
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def unwrap(model: nn.Module) -> nn.Module:
    """The user's module under `torch.compile` and DDP."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrap(inner)


def _shapes(module: nn.Module) -> list[torch.Size]:
    return [param.shape for param in module.parameters()]


def _numbered(name: str, items: Sequence[Any]) -> dict[str, Any]:
    return {f"{name}[{index}]": item for index, item in enumerate(items)}
