"""A rank's parameters and the part that each plays: embedding, head, expert or body."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from sl_tracker.errors import InputError

_TOP_K = ("num_experts_per_tok", "num_active_experts", "n_activated_experts", "moe_top_k", "moe_topk")
# In a model's config these names may belong to text generation, so there they count last.
_SHORT_TOP_K = ("top_k", "topk", "k")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "moe_num_experts", "n_experts")
_HEAD_NAME = re.compile(r"(^|\.)(lm_head|unembed\w*|embed_out|output_layer)$")
_LIKELY_HEAD_NAME = re.compile(r"(^|\.)(\w*head|output|\w*logits)$")
_PADDING_MULTIPLES = [2**power for power in range(3, 14)]


@dataclass(frozen=True)
class Weight:
    """One parameter tensor. The sizes are those of the whole tensor, even if this rank has a shard of it."""

    name: str
    shape: tuple[int, ...]
    size: int
    active: float  # how much of it one token passes through
    trainable: bool
    embedding: bool
    head: bool
    whole: bool  # whether `size` is known to include what other ranks hold of it
    mesh: tuple[int, ...]  # the ranks that a DTensor is spread over


@dataclass(frozen=True)
class Params:
    """How many parameters a model has, by each way of counting N."""

    total: int  # tied weights once, frozen ones included
    active: int  # those that one token passes through, which are fewer in a mixture of experts
    trainable: int
    embedding: int  # the input and position tables
    head: int  # the output layer over the vocabulary, whether or not it is tied
    non_embedding: int  # the active ones, without the tables and the head

    @classmethod
    def of(cls, weights: Sequence[Weight], given_active: float | None) -> "Params":
        active = round(sum(each.active for each in weights) if given_active is None else given_active)
        return cls(
            total=sum(each.size for each in weights) or active,
            active=active,
            trainable=sum(each.size for each in weights if each.trainable),
            embedding=sum(each.size for each in weights if each.embedding),
            head=sum(each.size for each in weights if each.head),
            non_embedding=active - sum(each.size for each in weights if each.embedding or each.head),
        )


@dataclass
class Usage:
    """What a forward pass showed of the parameters. The keys are names of parameters or of modules."""

    multiply_adds: Counter[str] = field(default_factory=Counter)  # with each weight
    last_weight: str = ""  # in the last product
    widths: set[int] = field(default_factory=set)  # of the results of products
    rows: Counter[str] = field(default_factory=Counter)  # the tokens that went into each module
    choices: dict[str, tuple[int, int]] = field(default_factory=dict)  # a module picked k out of n
    exchanges: dict[str, int] = field(default_factory=dict)  # a module exchanged tokens among so many ranks


def list_weights(model: nn.Module, vocabularies: Collection[int], usage: Usage) -> tuple[list[Weight], str]:
    """This rank's parameters, and the reason why N cannot be established from them, if there is one.

    `vocabularies` has the rows of the embedding tables on all ranks, since a pipeline keeps the head and the
    tables apart. Tied weights are listed once.
    """
    tables = {id(table.weight) for table in _tables(model)}
    head = {id(param) for param in _head(model, vocabularies, usage)}
    experts: dict[int, tuple[float, int]] = {}
    problem = ""
    try:
        for bank in _expert_banks(model):
            if not any(id(param) in experts for param in bank.params.values()):
                experts |= bank.shares(usage, config_of(model))
    except InputError as error:
        problem = str(error)
    weights = []
    for name, param in model.named_parameters():
        share, holders = experts.get(id(param), (1.0, 1))
        shape = true_shape(param)
        size = math.prod(shape) * holders
        whole = holders > 1 or hasattr(param, "device_mesh") or hasattr(param, "ds_numel")
        roles = param.requires_grad, id(param) in tables, id(param) in head
        mesh = _ranks_of(param.device_mesh) if hasattr(param, "device_mesh") else ()
        weights.append(Weight(name, shape, size, size * share, *roles, whole, mesh))
    return weights, problem


@lru_cache(maxsize=16)
def _ranks_of(mesh: Any) -> tuple[int, ...]:
    return tuple(mesh.mesh.flatten().tolist())


def true_shape(param: Tensor) -> tuple[int, ...]:
    """ZeRO-3 empties a parameter and bitsandbytes packs it, but both note what it was."""
    if nn.parameter.is_lazy(param):
        return (0,)
    for noted in (
        getattr(param, "ds_shape", None),
        getattr(getattr(param, "quant_state", None), "shape", None),
    ):
        if noted is not None:
            return tuple(noted)
    return (param.ds_numel,) if hasattr(param, "ds_numel") else tuple(param.shape)


def emptied_parameter(model: nn.Module) -> str:
    """The name of a parameter whose data is kept elsewhere, with no note of its size."""
    sizes = {
        name: math.prod(true_shape(param))
        for name, param in model.named_parameters()
        if not nn.parameter.is_lazy(param)
    }
    # Some models hold one empty parameter on purpose, to tell which device they are on.
    empty = (name for name, size in sizes.items() if not size)
    return next((name for name in empty if name.endswith("weight") or not any(sizes.values())), "")


def config_of(model: nn.Module) -> object:
    """The outermost config among the model's modules, or None."""
    return next((each.config for each in model.modules() if hasattr(each, "config")), None)


def first_number(owner: object, *names: str) -> int:
    """The first of these attributes that is a positive whole number, or 0."""
    values = (getattr(owner, name, None) for name in names)
    return next((value for value in values if type(value) is int and value > 0), 0)


def vocabularies_of(model: nn.Module) -> set[int]:
    return {first_number(table, "num_embeddings") for table in _tables(model)}


def _tables(model: nn.Module) -> list[nn.Module]:
    """By their attributes, because the tables of tensor-parallel libraries are no `nn.Embedding`."""
    return [each for each in model.modules() if "num_embeddings" in vars(each) and hasattr(each, "weight")]


def _head(model: nn.Module, vocabularies: Collection[int], usage: Usage) -> list[nn.Parameter]:
    """The parameters of the layer with an output for each row of an embedding table, give or take padding."""
    tables = _tables(model)
    layers = {
        name: each
        for name, each in model.named_modules()
        if each not in tables and len(_matrix_shape(each)) == 2
    }
    named = [each for name, each in layers.items() if vocabularies and _HEAD_NAME.search(name)]
    named = named or [
        each
        for name, each in layers.items()
        if _LIKELY_HEAD_NAME.search(name) and _fits(_matrix_shape(each)[0], 0, vocabularies)
    ]
    if named:
        return list(named[-1].parameters())
    # The layer that ran last is the best candidate, and after it the one that was defined last.
    last = dict(model.named_parameters()).get(usage.last_weight)
    owners = [each for each in layers.values() if any(param is last for param in each.parameters(False))]
    for layer in (*owners[-1:], *list(layers.values())[-1:]):
        outputs, inputs = _matrix_shape(layer)
        if _fits(outputs, inputs, vocabularies):
            return list(layer.parameters())
    # The head may also be a bare matrix, or the embedding table itself.
    if last is not None and not owners and last.dim() == 2:
        return [last] if _fits(max(last.shape), min(last.shape), vocabularies) else []
    return []


def _matrix_shape(module: nn.Module) -> tuple[int, ...]:
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return () if weight is None else true_shape(weight)


def _fits(outputs: int, inputs: int, vocabularies: Collection[int]) -> bool:
    """Whether a layer spans a vocabulary. If either is padded, the layer must also widen its input."""
    return outputs in vocabularies or any(
        max(outputs, rows) == math.ceil(min(outputs, rows) / multiple) * multiple < 3 * min(outputs, rows)
        for rows in vocabularies
        for multiple in _PADDING_MULTIPLES
        if outputs > inputs
    )


@dataclass(frozen=True)
class _Bank:
    """Parameters that may be the experts of a block."""

    block_name: str
    block: nn.Module
    params: dict[str, nn.Parameter]
    count: int
    named: bool  # whether the model itself calls them experts

    def shares(self, usage: Usage, config: object) -> dict[int, tuple[float, int]]:
        """For each parameter's id, the share of it that a token uses and how many ranks hold such experts."""
        sharded = any(hasattr(param, "device_mesh") for param in self.params.values())
        holders = 1 if sharded else usage.exchanges.get(self.block_name, 1)
        count = self.count * holders
        used = self._named_use(usage, config, count) if self.named else self._unnamed_use(usage, count)
        return {id(param): (used / count, holders) for param in self.params.values() if used}

    def _named_use(self, usage: Usage, config: object, count: int) -> float:
        """How many experts a token uses. What the model declares outranks what one batch showed."""
        declared = [
            first_number(each, *_TOP_K, *_SHORT_TOP_K) for each in (self.block, *self.block.children())
        ]
        measured, picked = self._measured(usage), self._picked(usage, count)
        # Some blocks compute all experts and then mask those that were not picked.
        computed = measured if measured < count and measured.is_integer() else picked or min(measured, count)
        answers = (*declared, first_number(config, *_TOP_K), computed, first_number(config, *_SHORT_TOP_K))
        if used := next((each for each in answers if 0 < each <= count), 0):
            return used
        raise InputError(
            f"cannot tell how many of the experts in {self.block_name or 'the model'} a token uses; pass "
            "active_params=, the number of parameters that one token passes through"
        )

    def _unnamed_use(self, usage: Usage, count: int) -> float:
        """Layers under another name are experts if the block picks among them and computes only some."""
        picked = self._picked(usage, count)
        return picked if 0 < self._measured(usage) < count else 0

    def _measured(self, usage: Usage) -> float:
        rows = usage.rows[self.block_name]
        matrices = sum(math.prod(true_shape(each)) for each in self.params.values() if each.dim() > 1)
        multiply_adds = sum(usage.multiply_adds[name] for name in self.params)
        return round(multiply_adds * self.count / (rows * matrices), 6) if rows and matrices else 0.0

    def _picked(self, usage: Usage, count: int) -> int:
        names = [self.block_name, *(_join(self.block_name, name) for name, _ in self.block.named_children())]
        choices = (usage.choices[name] for name in names if name in usage.choices)
        return next((picked for picked, among in choices if among == count), 0)


def _expert_banks(model: nn.Module) -> Iterator[_Bank]:
    """Experts are either modules in a list or the slices of stacked tensors, as in Mixtral."""
    for block_name, block in model.named_modules():
        own = block.named_parameters(block_name, recurse=False)
        if stacked := {name: param for name, param in own if len(true_shape(param)) == 3}:
            yield _Bank(block_name, block, stacked, true_shape(next(iter(stacked.values())))[0], named=False)
        for name, child in block.named_children():
            named = name.endswith("experts") and "shared" not in name
            if named or isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList):
                params = dict(child.named_parameters(_join(block_name, name)))
                if params:
                    yield _Bank(block_name, block, params, _count_experts(child), named)


def _count_experts(bank: nn.Module) -> int:
    lists = (each for each in bank.modules() if isinstance(each, nn.ModuleList | nn.ModuleDict))
    first = true_shape(next(bank.parameters()))
    if isinstance(bank, nn.ParameterList):
        return len(bank)
    if len(first) == 3 and not isinstance(bank, nn.ModuleList | nn.ModuleDict):
        return first[0]
    return len(next(lists, ())) or first_number(bank, *_EXPERT_COUNTS) or first[0]


def _join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def compute_device(model: nn.Module) -> torch.device:
    """Where the model computes. With CPU offload that is not where FSDP2 keeps its parameters."""
    param = next(model.parameters())
    kind = param.device_mesh.device_type if hasattr(param, "device_mesh") else param.device.type
    return param.device if kind == param.device.type else torch.device(kind)


def count_devices(model: nn.Module) -> int:
    """How many devices this process trains on, which is several under `DataParallel` or a device map."""
    spread = [len(each.device_ids) for each in model.modules() if isinstance(each, nn.DataParallel)]
    return max(1, *spread, len({param.device for param in model.parameters() if not param.is_cpu}))
