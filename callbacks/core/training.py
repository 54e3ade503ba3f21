"""What a front end hands to the core, and how all of its state is set aside and brought back."""

import inspect
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn
from torch.optim import Optimizer

from sl_tracker.callbacks.core.evaluation import FrameworkValidation, Result, evaluate_everywhere
from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.core.signals import HeldSignals
from sl_tracker.callbacks.settings import Folder
from sl_tracker.callbacks.state.discovery import discover
from sl_tracker.callbacks.state.found import Found, readable
from sl_tracker.callbacks.state.scratch_files import EvaluationScratch, Scratch, files_diverted
from sl_tracker.callbacks.state.snapshot import Snapshot, tensors_to_copy
from sl_tracker.callbacks.state.tensor_store import TensorStore
from sl_tracker.callbacks.state.withholding import IteratorUse, Withholding
from sl_tracker.callbacks.torch_internals import LOADER_ITERATOR, compiled_inner, has_step_hooks, local
from sl_tracker.errors import InputError

_UNSUPPORTED = ("FullyShardedDataParallel", "DeepSpeedEngine")
# Without branches a run has not been promised memory for snapshots, so it takes at most this share.
_SPARE_MEMORY = 0.25


@dataclass
class Aside:
    """The trunk while something else runs in its place."""

    trunk: Snapshot
    withholding: Withholding
    signals: HeldSignals
    damage: str = ""  # set afterwards, if something could not be put back


@dataclass(kw_only=True, eq=False)
class Training:
    model: nn.Module
    optimizers: Sequence[Any]  # optimizers, or objects that hold some
    evaluate: Callable[[], Any] | None
    repeat: Callable[[Any], Any] | None  # runs one recorded call again
    forward: Callable[[Any], Any] | None = None  # runs only its forward pass, where that can be done
    state: Sequence[Any] = ()
    functions: Mapping[str, Any] = field(default_factory=dict)  # the user's code that `repeat` runs
    feeds: Sequence[Any] = ()  # what a framework's `evaluate` uses: its loaders and its hooks
    avoid: Sequence[Any] = ()  # a framework's own machinery, which `aside` looks after
    aside: Callable[[], AbstractContextManager[Any]] = nullcontext  # hides a branch from the framework

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module) or next(self.model.parameters(), None) is None:
            raise InputError(f"model must be a torch.nn.Module with parameters, not {self.model!r:.80}")
        if any(type(module).__name__ in _UNSUPPORTED for module in self.model.modules()):
            raise InputError("FSDP1 and DeepSpeed hide parameters and are not supported; use FSDP2 or DDP")
        if not self.optimizers or not all(_optimizers_in(each) for each in self.optimizers):
            raise InputError(
                f"optimizer must be an Optimizer, or a list or container of them, not {self.optimizers!r:.80}"
            )
        # The trunk fills these in.
        self.snapshot_dir: Folder | None = None
        self.has_branches = False
        self.on_decay: Callable[[float], Any] | None = None
        self.interruption: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.adopted: list[Optimizer] = []  # optimizers that came to light only when they stepped
        self.result: list[Any] = []  # what the step has returned, while the loop is waiting for it
        self.written: set[str] = set()  # paths of large tensors that have been seen to change
        self.kept_by_loop: set[str] = (
            set()
        )  # paths of large things that only the loop has been seen to change
        self.iterators = IteratorUse()
        self.is_aside = False
        self.repeated_steps = 0  # in all of this process's branches and trials
        self.began_at = time.time()  # of the run, which may be earlier than that of this process
        self._files: dict[Path, int] = {}  # those that evaluations have written
        self._loop: frozenset[CodeType] = frozenset()
        self._notes: set[tuple[int, Any]] = set()

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def start(self) -> Found:
        """Called from inside the user's loop, just before the first step."""
        callers = frozenset(each.frame.f_code for each in inspect.stack(0))
        self._loop = callers - {getattr(each, "__code__", None) for each in self.functions.values()}
        found = self.find()
        self.iterators.leave(found)
        return found

    def updaters(self) -> list[Optimizer]:
        """The optimizers that were given and those inside them, less wrappers that only pass a step on."""
        found = (optimizer for each in self.optimizers for optimizer in _optimizers_in(each))
        return list({id(each): each for each in found if has_step_hooks(each)}.values())

    def find(self) -> Found:
        """Everything that a step or an evaluation can change, as it is now."""
        reshard(self.model)
        state = (
            {"model": self.model} | _numbered("optimizer", self.optimizers) | _numbered("state", self.state)
        )
        state |= _numbered("adopted", self.adopted)
        evaluation = {"result": self.result, "evaluate": self.evaluate} | _numbered("feed", self.feeds)
        return discover(
            state,
            {**self.functions, "on_decay": self.on_decay},
            evaluation,
            self.avoid,
            self._loop,
            self.written,
        )

    def fork(self) -> Snapshot:
        """A snapshot to start a branch from. What only an evaluation reaches is never rewound."""
        found = self.find()
        copied = found.in_step(tensors_to_copy(found, self.written))
        return Snapshot.take(found, TensorStore(self.snapshot_dir), set(copied))

    def snapshot(self, earlier: Found | None = None) -> Snapshot:
        """A snapshot of the trunk, and of the objects of an `earlier` walk that a rewind will touch."""
        found = self.find()
        if earlier is not None:
            found.include(earlier)
        whole = self.has_branches or self.snapshot_dir is not None or _fits_in_memory(found)
        copied = tensors_to_copy(found, self.written, weights=whole)
        snapshot = Snapshot.take(found, TensorStore(self.snapshot_dir), copied, grads=whole)
        snapshot.added_keys = self._notes
        return snapshot

    @contextmanager
    def undone(self, trunk: Snapshot) -> Iterator[Aside]:
        """Whatever happens inside, the trunk is back afterwards, and no signal handler sees otherwise."""
        found, nested = trunk.found, self.is_aside
        with nullcontext() if nested else self.interruption(), HeldSignals() as signals:
            aside = Aside(trunk, Withholding(found), signals)
            if not nested:
                self.iterators.look(found)
            try:
                self.is_aside = True
                # Persistent workers draw a seed as they start, and serve one pass at a time.
                for loader in () if nested else found.loaders:
                    vars(loader)[LOADER_ITERATOR] = None
                with self.aside(), torch.set_grad_enabled(torch.is_grad_enabled()):
                    yield aside
            finally:
                signals.hold_interrupts()
                self.is_aside = nested
                _reshard(found.modules)  # not through the model, whose layers may now be stand-ins
                trunk.restore()
                torch.clear_autocast_cache()
                aside.damage = self._damage(trunk)
                if not nested:
                    self.iterators.leave(found)

    @contextmanager
    def weights_kept(self) -> Iterator[Aside]:
        """As `undone`, with a snapshot of its own."""
        try:
            trunk = self.snapshot()
        except (OSError, RuntimeError, MemoryError):  # there is no room for the weights
            found = self.find()
            trunk = Snapshot.take(
                found, TensorStore(), tensors_to_copy(found, (), weights=False), grads=False
            )
        nested = self.is_aside
        with self.undone(trunk) as aside:
            aside.withholding.withhold({} if nested else self.iterators.reasons(trunk.found))
            yield aside

    def evaluate_aside(self, aside: Aside, ranks: Ranks, keep_notes: bool = True) -> Result:
        """Call `evaluate` while the trunk is set aside. It gives no loss if it used a stand-in."""
        assert self.evaluate is not None
        own = keep_notes and not isinstance(self.evaluate, FrameworkValidation)
        scratch = (
            EvaluationScratch(self.snapshot_dir, self._files, self.began_at)
            if own
            else Scratch(self.snapshot_dir)
        )
        notes = aside.trunk if keep_notes else Snapshot(Found(), {}, {}, {})
        with files_diverted(scratch, aside.trunk.found):
            result = evaluate_everywhere(self.evaluate, ranks, notes)
        used = ranks.first_problem(aside.withholding.used)
        return Result({}, used) if used else result

    @contextmanager
    def data_protected(self, trunk: Snapshot) -> Iterator[None]:
        """NumPy arrays that were too large to copy are read-only inside."""
        arrays = [
            each for path in trunk.checksums if isinstance(each := trunk.found.objects[path], np.ndarray)
        ]
        with ExitStack() as stack:
            # A view can be made writable again only after the array that owns its memory.
            for array in sorted(arrays, key=lambda each: each.base is None):
                array.flags.writeable = False
                stack.callback(array.setflags, write=True)
            yield

    def _damage(self, trunk: Snapshot) -> str:
        changed = trunk.changed_data()
        self.written.update(path.removeprefix("earlier ") for path in changed)
        for path in changed:
            return (
                f"{readable(path)} was written to while the trunk was set aside, and was too large to have "
                "been copied; pass it in state=, or pass snapshot_dir= if it is a weight"
            )
        return ""


def reshard(model: nn.Module) -> None:
    """After a forward pass FSDP2 leaves gathered parameters where the shards were."""
    _reshard(model.modules())


def _reshard(modules: Iterable[nn.Module]) -> None:
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is not None:
        for module in modules:
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def unwrap(model: nn.Module) -> nn.Module:
    """The user's module under `torch.compile` and DDP."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    inner = compiled_inner(model)
    return model if inner is None else unwrap(inner)


def _optimizers_in(holder: Any) -> list[Optimizer]:
    if isinstance(holder, nn.Module) or (callable(holder) and not isinstance(holder, Optimizer)):
        return []
    return discover({"optimizer": holder}, {}, {}).optimizers


def _fits_in_memory(found: Found) -> bool:
    weights = (local(each) for each in found.tensors.values() if isinstance(each, nn.Parameter))
    # A weight comes with a gradient and two moments.
    needed = 4 * sum(each.numel() * each.element_size() for each in weights)
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return bool(needed * processes <= _SPARE_MEMORY * psutil.virtual_memory().available)


def _numbered(name: str, items: Sequence[Any]) -> dict[str, Any]:
    return {f"{name}[{index}]": item for index, item in enumerate(items)}
