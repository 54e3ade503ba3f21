"""Puts the ranks' parameters and FLOPs together into those of the whole model.

The ranks that work on one batch form a replica. A replica is one or more pipeline stages, and the ranks of a
stage split its layers between them. Whatever several ranks hold or compute alike counts once. Ranks tell
what is alike by comparing a few values of each tensor, which also works for layers that were split by hand.
"""

import math
import statistics
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sl_tracker.callbacks import torch_internals as internals
from sl_tracker.callbacks.counting.params import Weight

T = TypeVar("T")
Sample = tuple[float, ...]
Group = tuple[int, ...]

_SAMPLE_SIZE = 24
_SAMPLE_STRIDE = 2_654_435_761  # a prime, so that the sampled places fall in no row or column pattern
# Copies drift apart a little, since a GPU adds in no fixed order. Unrelated tensors differ by about 1.4.
_ALIKE_WITHIN = 0.2


@dataclass(frozen=True)
class Product:
    """The FLOPs of a product on this rank, forward and backward."""

    place: str  # the name of its weight, or else of its module
    window: float | None  # how many keys a query sees at most, or None if it is no attention
    flops: float
    samples: tuple[Sample, ...] | None  # of its operands, the weight last; None if no other rank repeats it


@dataclass(frozen=True)
class Stage:
    """A stage of `torch.distributed.pipelining`."""

    index: int
    pipeline: Group
    module: nn.Module


@dataclass(frozen=True, kw_only=True)
class Placement:
    """What a rank knows of its place among the others. It is small, since every rank sends one."""

    data_rank: int | None  # None unless `data_group` was given
    stages: tuple[int, ...]  # of `torch.distributed.pipelining`
    pipeline: Group
    meshes: frozenset[Group]  # the ranks over which DTensor splits layers
    collectives: frozenset[Group]  # the ranks that it exchanges tensors with in the forward pass
    shapes: int  # a checksum of its parameters' shapes
    values: int  # a checksum of their values before any step
    plain_values: tuple[int, int]  # the same for those that do not say that they are shards, then and now
    receives: bool  # whether its input is another rank's activation
    batch: Sample  # of its input


@dataclass(frozen=True)
class Holding:
    """What a rank holds and computes. Only the ranks of the first replica send theirs."""

    weights: list[Weight]
    first_values: Mapping[str, Sample]  # of each parameter, before any step
    values: Mapping[str, Sample]
    declared_shards: frozenset[str]  # the parameters that Megatron marks as split
    products: list[Product]

    @cached_property
    def inputs(self) -> dict[str, Sample]:
        """What each weight was multiplied by."""
        return {each.place: each.samples[0] for each in self.products if each.samples}


def sample_of(tensor: Tensor) -> Sample:
    """A few values of this rank's part of a tensor."""
    if nn.parameter.is_lazy(tensor):
        return ()
    data = internals.inner_tensors(tensor)[0]
    if data.is_meta or data.is_nested or data.layout != torch.strided or not data.numel():
        return ()
    places = torch.arange(_SAMPLE_SIZE, device=data.device) * _SAMPLE_STRIDE % data.numel()
    return tuple(data.detach().reshape(-1)[places].float().nan_to_num().tolist())


def sample_values(model: nn.Module) -> dict[str, Sample]:
    return {name: sample_of(param) for name, param in model.named_parameters()}


def find_stages(model: nn.Module) -> list[Stage]:
    """The pipeline stages of this process that train this model."""
    params = set(model.parameters())
    stages = (each for each in internals.pipeline_stages() if not params.isdisjoint(each.submod.parameters()))
    return [Stage(each.stage_index, _members(each.group or dist.group.WORLD), each.submod) for each in stages]


def tensor_parallel_groups(model: nn.Module) -> frozenset[Group]:
    """The groups over which DTensor splits a layer's work. FSDP2 splits only the storage."""
    stored = {param for each in model.modules() if hasattr(each, "unshard") for param in each.parameters()}
    groups = set()
    for name, param in model.named_parameters():
        # The ranks that split experts may have batches of their own.
        if not hasattr(param, "device_mesh") or "experts" in name:
            continue
        *outer, last = param.placements  # type: ignore[attr-defined]
        # FSDP2 takes the mesh's leading axes: one that shards, after one that replicates if it is hybrid.
        if not last.is_replicate() and (
            param not in stored or not all(each.is_replicate() for each in outer)
        ):
            groups.add(_members(param.device_mesh.get_group(len(outer))))
    return frozenset(groups)


def declared_shards(model: nn.Module) -> frozenset[str]:
    return frozenset(
        name for name, each in model.named_parameters() if getattr(each, "tensor_model_parallel", False)
    )


def checksum(value: object) -> int:
    """The same in every process, which `hash` is not."""
    return zlib.crc32(repr(value).encode())


def find_replicas(placements: Sequence[Placement]) -> tuple[list[list[int]], str]:
    """The ranks of each replica, and the reason why they cannot be established, if there is one."""
    ranks = range(len(placements))
    if placements[0].data_rank is not None:
        return _grouped(ranks, lambda rank: placements[rank].data_rank), ""
    meshes = {group for each in placements for group in each.meshes}
    # Data-parallel ranks may exchange tensors too, but they have the same weights and other batches.
    by_hand = [
        group
        for group in {group for each in placements for group in each.collectives}
        if _same_batch(group, placements)
        and len({(placements[rank].values, placements[rank].plain_values) for rank in group}) > 1
    ]
    replicas = _connected(ranks, [*meshes, *by_hand, *(each.pipeline for each in placements)])
    firsts = [each[0] for each in replicas]
    kinds = {
        tuple((placements[rank].shapes, placements[rank].receives) for rank in each) for each in replicas
    }
    # Replicas are built alike, and had equal weights at the start or have them now.
    unequal = all(len({placements[rank].plain_values[time] for rank in firsts}) > 1 for time in (0, 1))
    if (
        len(kinds) > 1
        or (unequal and placements[0].batch and _same_batch(firsts, placements))
        or not (placements[0].pipeline or all(_same_batch(group, placements) for group in meshes))
    ):
        return replicas, (
            "the ranks hold different parts of the model, and it is unclear which of them share a batch; "
            "pass data_group=, the process group of the ranks that hold the same part and get other batches"
        )
    return replicas, ""


def _same_batch(ranks: Iterable[int], placements: Sequence[Placement]) -> bool:
    return len({placements[rank].batch for rank in ranks}) == 1


def find_stage_ranks(replica: Sequence[int], placements: Sequence[Placement]) -> list[list[int]]:
    """The ranks of each stage of a replica. Ranks that only repeat the work of others are left out."""
    links = [group for rank in replica for group in placements[rank].meshes | placements[rank].collectives]
    parts = _connected(replica, links)

    def identity(part: list[int]) -> object:
        first = placements[part[0]]
        # In a pipeline that is written by hand, the middle stages differ only in their values.
        return first.stages or (first.shapes, first.receives and first.values)

    return [alike[0] for alike in _grouped(parts, identity)]


def whole_weights(stages: Sequence[Sequence[Holding]]) -> list[Weight]:
    """The weights of the whole model, with every shard and no copy."""
    body: list[Weight] = []
    vocabulary: list[tuple[Weight, Sample, int]] = []
    for stage, holdings in enumerate(stages):
        for weight, holding in _stage_weights(holdings):
            if not (weight.embedding or weight.head):
                body.append(weight)
                continue
            # Tied weights are kept as equal copies on the first stage and on the last.
            values = holding.first_values.get(weight.name, ())
            for index, (other, other_values, other_stage) in enumerate(vocabulary):
                equal = other.shape == weight.shape and not _constant(values) and _alike(values, other_values)
                if equal and other_stage != stage:
                    roles = {
                        "embedding": other.embedding or weight.embedding,
                        "head": other.head or weight.head,
                    }
                    vocabulary[index] = replace(other, **roles), other_values, other_stage  # type: ignore[arg-type]
                    break
            else:
                vocabulary.append((weight, values, stage))
    return body + [weight for weight, _, _ in vocabulary]


def distinct_flops(holdings: Sequence[Holding]) -> Counter[float | None]:
    """The FLOPs of a stage for each window, less those that one rank repeats after another."""
    places = _grouped(
        (each for holding in holdings for each in holding.products), lambda x: (x.place, x.window)
    )
    flops: Counter[float | None] = Counter()
    for products in places:
        for product in _distinct(products, _same_work):
            flops[product.window] += product.flops  # type: ignore[assignment]
    return flops


def summed_by_place(products: Iterable[Product]) -> list[Product]:
    """One product for each layer, with the samples of its first call."""
    places = _grouped(products, lambda each: (each.place, each.window))
    return [replace(calls[0], flops=sum(each.flops for each in calls)) for calls in places]


def unclear_split(stage: Sequence[Holding], left_out: Sequence[Holding], pipelined: bool) -> str:
    """The reason why shards cannot be told from copies among ranks that share a batch, if there is one.

    `stage` is the first stage, and `left_out` are the ranks that seem only to repeat the work of others.
    """
    plain = [each.name for each in stage[0].weights if not each.whole]
    first = stage[0].first_values
    if not pipelined and any(
        not _alike(first[name], each.first_values.get(name, ()))
        for each in left_out
        for name in plain
        if name in first
    ):
        doubt = "hold different values, but no forward pass shows that they work together"
    elif (
        len(stage) > 1
        and len(plain) == len(stage[0].weights)
        and not _split_by_hand(stage)
        and distinct_flops(stage) == distinct_flops(stage[:1])
    ):
        doubt = "work together but hold the same values, so their shards cannot be told from copies"
    else:
        return ""
    return f"ranks that share a batch {doubt}; pass active_params= and flops_per_token= for the whole model"


def _split_by_hand(holdings: Sequence[Holding]) -> bool:
    """Whether ranks hold different values under one name, in tensors that do not say that they are shards."""
    return any(
        _differ(weight.name, first, other)
        for (weight, first), *others in _versions(holdings)
        for _, other in others
    )


def _versions(holdings: Sequence[Holding]) -> list[list[tuple[Weight, Holding]]]:
    """For each name, the ranks' tensors that may be shards or copies of each other.

    The ranks of a DTensor's mesh hold one tensor between them.
    """
    held = ((weight, holding) for holding in holdings for weight in holding.weights)
    return [
        _distinct(versions, lambda a, b: a[0].whole and a[0].mesh == b[0].mesh)
        for versions in _grouped(held, lambda each: each[0].name)
    ]


def _differ(name: str, a: Holding, b: Holding) -> bool:
    """Whether two ranks hold different shards of a parameter, as far as its values tell."""
    if name in a.declared_shards:
        return True
    if _alike(a.values[name], b.values[name]):
        return False
    # Copies that began equal may have drifted. If all began equal, the shards may have been loaded later.
    return a.first_values == b.first_values or not _alike(
        a.first_values.get(name, ()), b.first_values.get(name, ())
    )


def _stage_weights(holdings: Sequence[Holding]) -> list[tuple[Weight, Holding]]:
    by_hand = _split_by_hand(holdings)

    def copies(first: tuple[Weight, Holding], second: tuple[Weight, Holding]) -> bool:
        (weight, a), (other, b) = first, second
        if not by_hand:
            return True
        if weight.shape != other.shape or _differ(weight.name, a, b):
            return False
        return not _constant(a.first_values.get(weight.name, ())) or _constant_is_copied(weight, a, b)

    return [each for versions in _versions(holdings) for each in _distinct(versions, copies)]


def _constant_is_copied(weight: Weight, a: Holding, b: Holding) -> bool:
    """A parameter that starts as zeros or ones looks alike on all ranks, so its layer's input has to tell.

    A layer whose ranks get different inputs has split its matrix and adds one whole bias. A split layer whose
    ranks get the same input has split its outputs, and with them its bias.
    """
    matrix = weight.name.removesuffix("bias") + "weight" if len(weight.shape) == 1 else weight.name
    if matrix not in a.inputs or matrix not in a.values:
        return True
    same_values = _alike(a.values[matrix], b.values.get(matrix, ()))
    same_inputs = _alike(a.inputs[matrix], b.inputs.get(matrix, ()))
    return same_values and same_inputs if matrix == weight.name else same_values or not same_inputs


def _same_work(first: Product, second: Product) -> bool:
    if first.samples is None or second.samples is None:
        return False
    return first.flops == second.flops and all(map(_alike, first.samples, second.samples))


def _alike(first: Sample, second: Sample) -> bool:
    if first == second or not first or not second:
        return first == second
    return math.dist(first, second) <= _ALIKE_WITHIN * statistics.pstdev(first) * math.sqrt(len(first))


def _constant(sample: Sample) -> bool:
    return len(set(sample)) < 2


def _members(group: dist.ProcessGroup | None) -> Group:
    return tuple(dist.get_process_group_ranks(group))


def _distinct(items: Iterable[T], same: Callable[[T, T], bool]) -> list[T]:
    kept: list[T] = []
    for item in items:
        if not any(same(other, item) for other in kept):
            kept.append(item)
    return kept


def _grouped(items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _connected(ranks: Sequence[int], groups: Iterable[Group]) -> list[list[int]]:
    """The sets of these ranks that the groups join, each in order, and that with the lowest rank first."""
    labels = {rank: rank for rank in ranks}
    for group in set(groups):
        joined = {labels[rank] for rank in group if rank in labels}
        if len(joined) > 1:
            labels = {rank: min(joined) if label in joined else label for rank, label in labels.items()}
    return _grouped(ranks, labels.__getitem__)
