"""The validation loop of the framework callbacks: each example once, and the loss weighted by tokens."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.counting.tokens import count_tokens
from sl_tracker.callbacks.state.batches import tensors_in

T = TypeVar("T")
IGNORED_LABEL = -100


def share_of(loader: Any, dataset: Any, batch_size: int, ranks: Ranks) -> Iterator[tuple[Any, bool]]:
    """This rank's batches, and whether each counts.

    Samplers even out the ranks by repeating examples. Here a rank that is a batch short runs one that does
    not count, since sharded models need every rank in every forward pass.
    """
    rank, size = ranks.data_rank, ranks.data_size
    options = {"collate_fn": loader.collate_fn, "num_workers": loader.num_workers}
    if isinstance(dataset, IterableDataset):
        return _deal(DataLoader(dataset, batch_size, **options), rank, size)
    everything = range(len(dataset))
    mine = list(
        _deal((list(everything[at : at + batch_size]) for at in everything[::batch_size]), rank, size)
    )
    batches = DataLoader(dataset, batch_sampler=[indices for indices, _ in mine], **options)
    return zip(batches, (counts for _, counts in mine), strict=True)


@torch.no_grad()
def validate(
    batches: Iterable[tuple[Any, bool]], score: Callable[[Any], Mapping[str, float]]
) -> dict[str, float]:
    """`score` gives a batch's mean metrics, and the `tokens` that they are means over."""
    sums: dict[str, float] = defaultdict(float)
    weights: dict[str, float] = defaultdict(float)
    for batch, counts in batches:
        metrics = score(batch)
        for name, value in metrics.items() if counts and metrics["tokens"] else ():
            sums[name] += value * metrics["tokens"]
            weights[name] += metrics["tokens"]
    return {"loss": 0.0} | {name: sums[name] / weights[name] for name in sums} | {"tokens": weights["loss"]}


def scored_tokens(batch: Any, tokens_per_step: Any) -> float:
    """How many targets a batch's mean loss is over, up to a constant."""
    fields = batch if isinstance(batch, Mapping) else {}
    labels, ids = fields.get("labels"), fields.get("input_ids")
    if isinstance(labels, torch.Tensor) and not labels.is_floating_point():
        scored = labels != IGNORED_LABEL
        # Labels that copy the inputs are shifted by the model, which leaves the first without a prediction.
        copied = isinstance(ids, torch.Tensor) and ids.shape == labels.shape and (ids == labels)[scored].all()
        return float((scored[..., 1:] if copied else scored).sum())
    if callable(tokens_per_step):
        return float(tokens_per_step(batch))
    if ids is not None:
        return float(count_tokens(batch))
    return float(next((tensor.numel() for tensor in tensors_in(batch)), 1))


def _deal(items: Iterable[T], rank: int, size: int) -> Iterator[tuple[T, bool]]:
    remaining = iter(items)
    while hand := list(islice(remaining, size)):
        yield hand[rank % len(hand)], rank < len(hand)
