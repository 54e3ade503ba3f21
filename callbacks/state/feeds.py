"""Two walks for where data comes from: the step's iterators, and the loaders that `evaluate` reads."""

import traceback
from functools import cached_property
from types import CodeType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from sl_tracker.callbacks.state.discovery import IMPLICIT, Walk, readable
from sl_tracker.callbacks.state.randomness import GENERATORS

_TORCH_METHODS = frozenset({*dir(nn.Module), *dir(Optimizer), *dir(Tensor), "update"})
_PARTS_OF_LOADERS = ("dataset", "datasets", "collate_fn", "transform", "transforms")


class LoaderWalk(Walk):
    """Goes on into loaders, whose generators, data sets and collators may serve the training loop too."""

    _longest = 100  # rows of data hold no generators, and going through them would take seconds

    def _enters(self, name: str, value: Any) -> bool:
        feeds = name in _PARTS_OF_LOADERS or isinstance(value, (DataLoader, Dataset, Sampler, *GENERATORS))
        return feeds or super()._enters(name, value)


class IteratorWalk(Walk):
    """Its findings refuse a run, so it leaves out methods that may only share a name with one in use."""

    @property
    def advanced(self) -> list[str]:
        """The iterators that the code seems to take from."""
        if not self._names & {"next", "__anext__"}:
            return []
        return [path for path in map(readable, self._iterators) if _last_name(path) in self._names]

    @cached_property
    def _running(self) -> set[CodeType]:
        return {frame.f_code for frame, _ in traceback.walk_stack(None)}

    def _may_run(self, name: str, method: Any) -> bool:
        # `model.train()` does not call the user's `Trainer.train`, and no step calls the loop around it.
        elsewhere = name in _TORCH_METHODS or getattr(method, "__code__", None) in self._running
        return name in IMPLICIT or (name in self._used and not elsewhere)


def _last_name(path: str) -> str:
    return [part for part in path.split(".") if not part.isdigit()][-1]
