"""Score each validation example once, and weight each batch by the number of its targets."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.counting.tokens import count_tokens
from sl_tracker.callbacks.frameworks.patching import swapped
from sl_tracker.callbacks.state.batches import tensors_in

T = TypeVar("T")
IGNORED_LABEL = -100


class RankShare:
    """This rank's batches of a loader that has not been divided between the ranks.

    A sharded model needs every rank in every forward pass. So a rank that is one batch short runs another
    rank's last batch, and `is_filler` is true while it does.
    """

    def __init__(self, loader: DataLoader[Any], ranks: Ranks) -> None:
        self.dataset = loader.dataset
        self.is_filler = False
        self._loader = loader
        self._ranks = ranks

    def __iter__(self) -> Iterator[Any]:
        loader = self._loader
        dealt: Iterable[tuple[Any, bool]]
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            dealt = self._deal(loader)
        else:
            mine = list(self._deal(loader.batch_sampler))
            with swapped(loader, batch_sampler=[indices for indices, _ in mine]):
                dealt = zip(copy.copy(loader), (is_filler for _, is_filler in mine), strict=True)
        for batch, self.is_filler in dealt:
            yield batch

    def _deal(self, items: Iterable[T]) -> Iterator[tuple[T, bool]]:
        remaining, rank = iter(items), self._ranks.data_rank
        while turn := list(islice(remaining, self._ranks.data_size)):
            yield turn[rank % len(turn)], rank >= len(turn)


def drop_repeated_example(loader: DataLoader[Any]) -> int | None:
    """Change a loader so that it leaves out the example with which a DistributedSampler pads this rank.

    If that example is a whole batch, it stays, since the other ranks may wait for this one in their last
    batch. The result is then the index of that batch, which must not count.
    """
    sampler = loader.sampler
    if not isinstance(sampler, DistributedSampler):
        return None
    last_position = (len(sampler) - 1) * sampler.num_replicas + sampler.rank
    if last_position < len(sampler.dataset):  # type: ignore[arg-type]
        return None
    if loader.batch_sampler is None:
        return len(sampler) - 1
    batches = list(loader.batch_sampler) if type(loader.batch_sampler) is BatchSampler else []
    if sum(map(len, batches)) < len(sampler):
        return None
    if len(batches[-1]) == 1:
        return len(batches) - 1
    vars(loader)["batch_sampler"] = [*batches[:-1], batches[-1][:-1]]
    return None


def count_labels(batch: Any, shifted: bool | None = None) -> float | None:
    """The number of labels in a batch that the loss covers, or None if it has no labels.

    A language model shifts its labels, which leaves the first of each row without a prediction. Unless
    `shifted` says otherwise, labels that copy the input ids are taken to be of that kind.
    """
    if not isinstance(batch, Mapping):
        return None
    if isinstance(batch.get("shift_labels"), Tensor):
        return float((batch["shift_labels"] != IGNORED_LABEL).sum())
    labels, ids = batch.get("labels"), batch.get("input_ids")
    if not isinstance(labels, Tensor):
        return None
    scored = labels != IGNORED_LABEL
    if shifted is None:
        shifted = (
            isinstance(ids, Tensor) and ids.shape == labels.shape and bool((ids == labels)[scored].all())
        )
    return float((scored[..., 1:] if shifted else scored).sum())


def estimate_targets(batch: Any, tokens_per_step: Any) -> float:
    """A number in proportion to the targets of a batch that has no field named "labels"."""
    if callable(tokens_per_step):
        return float(tokens_per_step(batch))
    if isinstance(batch, Mapping) and "input_ids" in batch:
        return float(count_tokens(batch))
    tensors = list(tensors_in(batch))
    if isinstance(batch, list | tuple) and len(tensors) == 2 and not tensors[1].is_floating_point():
        return float((tensors[1] != IGNORED_LABEL).sum())  # A pair of inputs and their classes.
    return float(tensors[0].numel()) if tensors else 1.0
