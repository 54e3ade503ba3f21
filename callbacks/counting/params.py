"""How many parameters a model has, by each way of counting N."""

from dataclasses import dataclass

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
    # FSDP2's shards report the whole size.
    sizes = {id(param): param.numel() for param in model.parameters()}
    embedding = {id(table.weight) for table in _tables(model)}
    layer = head_of(model)
    head = set() if layer is None else {id(param) for param in layer.parameters()}
    total = sum(sizes.values())
    active = round(total - _idle_in_experts(model) if active is None else active)
    return Params(
        total=total,
        active=active,
        trainable=sum(param.numel() for param in model.parameters() if param.requires_grad),
        embedding=sum(sizes[key] for key in embedding),
        head=sum(sizes[key] for key in head),
        non_embedding=active - sum(sizes[key] for key in embedding | head),
    )


def head_of(model: nn.Module) -> nn.Linear | None:
    """The last linear layer, if it has an output for each row of an embedding table."""
    vocabularies = {table.num_embeddings for table in _tables(model)}
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return layers[-1] if layers and layers[-1].out_features in vocabularies else None


def _tables(model: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    return [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]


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
        idle += sum(param.numel() for param in params) * (1 - top_k / count)
    return idle
