"""Validate inside Lightning's `fit`: `trainer.validate` would crash it, and give a mean of batch means."""

import copy
import inspect
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from sl_tracker.callbacks.core.evaluation import read_numbers
from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.frameworks.adapter import lacking, swapped
from sl_tracker.callbacks.frameworks.validation import scored_tokens, share_of, validate
from sl_tracker.callbacks.settings import Settings

_SOURCE = "fit_loop.epoch_loop.val_loop._data_source"
_LOSS_NAMES = ("val_loss", "val/loss", "valid_loss", "validation_loss", "validation/loss", "loss")
_COVER_THE_DATASET = (SequentialSampler, RandomSampler, DistributedSampler)


def can_validate(trainer: Any) -> bool:
    if lacking(trainer, (_SOURCE,), "Lightning") or not trainer.limit_val_batches:
        return False
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    return bool(source.is_defined() and is_overridden("validation_step", trainer.lightning_module))


class Validation:
    """Runs `validation_step` over the first validation loader."""

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer = trainer
        self._settings = settings
        self._loader: Any = None

    @property
    def source(self) -> Any:
        """The validation loaders, or the user's method that makes them."""
        source = self._trainer.fit_loop.epoch_loop.val_loop._data_source
        return getattr(source.instance, source.name, source.instance)

    def __call__(self) -> dict[str, float]:
        self._trainer.lightning_module.eval()
        numbered = (((batch, index), counts) for index, (batch, counts) in enumerate(self._batches()))
        return validate(numbered, lambda pair: self._score(*pair))

    def _batches(self) -> Iterator[tuple[Any, bool]]:
        if self._loader is None:
            # Not `trainer.val_dataloaders`, which may not exist until the first validation of the trunk.
            loaders = self._trainer.fit_loop.epoch_loop.val_loop._data_source.dataloader()
            combined = loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)
            self._loader = combined.flattened[0]
        loader, ranks, limit = self._loader, Ranks(self._settings.data_group), self._trainer.limit_val_batches
        if type(loader) is DataLoader and loader.batch_size and type(loader.sampler) in _COVER_THE_DATASET:
            batches, sharers = share_of(loader, loader.dataset, loader.batch_size, ranks), ranks.data_size
        else:
            batches, sharers = ((batch, True) for batch in _own_copy(loader)), 1
        if isinstance(limit, float):
            limit = None if limit == 1 else max(1, int(limit * len(loader) / sharers))
        return islice(batches, limit)

    def _score(self, batch: Any, index: int) -> dict[str, float]:
        trainer, module = self._trainer, self._trainer.lightning_module
        batch = module.on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
        batch = trainer.strategy.batch_to_device(batch, dataloader_idx=0)
        tokens = scored_tokens(batch, self._settings.tokens_per_step)
        logged: dict[str, Any] = {}
        arguments = (batch, index, 0)[: _arguments_of(module.validation_step)]
        with (
            swapped(module, log=lambda name, value, *args, **kwargs: logged.update({name: value})),
            trainer.precision_plugin.val_step_context(),
        ):
            returned = module.validation_step(*arguments)
        metrics = read_numbers(logged) | read_numbers(returned)
        name = next((name for name in _LOSS_NAMES if name in metrics), None)
        if name is None:
            raise ValueError(
                'validation_step must return its loss or log it as "val_loss"; or pass evaluate='
            )
        loss = metrics.pop(name)
        return {"tokens": tokens} | metrics | {"loss": loss}


def _own_copy(loader: Any) -> Any:
    """Starting a loader's persistent workers draws a seed, which the trunk must still draw for itself."""
    if isinstance(loader, DataLoader):
        loader = copy.copy(loader)
        loader._iterator = None
    return loader


def _arguments_of(method: Callable[..., Any]) -> int:
    parameters = inspect.signature(method).parameters.values()
    return 2 if any(each.kind is each.VAR_POSITIONAL for each in parameters) else len(parameters)
