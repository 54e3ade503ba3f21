"""How many parameters a model has, by each way of counting N."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from sl_tracker.callbacks.notices import warn

_TOP_K = ("top_k", "num_experts_per_tok", "topk", "k", "num_active_experts", "n_activated_experts")


@dataclass(frozen=True)
class Params:
    total: int  # tied weights once, frozen ones included
    active: int  # those that one token passes through: fewer in a mixture of experts
    trainable: int
    embedding: int  # the input and position tables
    head: int  # the output layer over the vocabulary, whether or not it is tied
    non_embedding: int  # active, without the tables and the head


def count_params(model: nn.Module, active: float | None = None) -> Params:
    # By identity: a state_dict holds tied weights twice, and addresses are all zero on the meta device.
    sizes = {id(param): _size(param) for param in model.parameters()}
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    embedding = {id(table.weight) for table in tables}
    head = {id(param) for param in _head(model, tables)}
    total = sum(sizes.values())
    active = round(total - _idle_in_experts(model) if active is None else active)
    return Params(
        total=total,
        active=active,
        trainable=sum(_size(param) for param in model.parameters() if param.requires_grad),
        embedding=sum(sizes[key] for key in embedding),
        head=sum(sizes[key] for key in head),
        non_embedding=active - sum(sizes[key] for key in embedding | head),
    )


def _size(param: Any) -> int:
    """FSDP2's shards already report the whole size; DeepSpeed's keep it beside an empty tensor."""
    return int(getattr(param, "ds_numel", param.numel()))


def _head(model: nn.Module, tables: list[Any]) -> list[nn.Parameter]:
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    vocabularies = {table.num_embeddings for table in tables}
    return list(layers[-1].parameters()) if layers and layers[-1].out_features in vocabularies else []


def _idle_in_experts(model: nn.Module) -> float:
    idle = 0.0
    for name, block in model.named_modules():
        experts = block._modules.get("experts")
        params = [] if experts is None else list(experts.parameters())
        if experts is None or not params:
            continue
        # Experts are either modules of their own or slices of one tensor, as in Mixtral.
        count = len(experts) if isinstance(experts, nn.ModuleList | nn.ModuleDict) else params[0].shape[0]
        owners = (block, *block.children(), getattr(model, "config", None))
        found = (getattr(owner, key, None) for owner in owners for key in _TOP_K)
        top_k = next((value for value in found if isinstance(value, int) and 0 < value <= count), None)
        if top_k is None:
            warn(f"cannot tell how many of {name}.experts a token uses, so all count; pass active_params=")
            return 0.0
        idle += sum(map(_size, params)) * (1 - top_k / count)
    return idle
