"""How many keys a query attends to, read from masks, from a kernel's arguments or from the model's config.

A causal mask counts in full, as in PyTorch's own counter and in most papers. A sliding window counts as wide
as it is. `FULL` stands for no window.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sl_tracker.callbacks.counting.params import config_of, first_number

FULL = math.inf
ATTENTION_NAME = re.compile(r"attn|attention|flash|fmha|sdpa|mha", re.IGNORECASE)

# Masks add minus infinity, the least number of their type or, in older code, -10,000.
_MASKED_BELOW = -5000
_SAMPLED_QUERIES = 64
_QUERY_PROJECTION = re.compile(r"(w_?|to_|c_)?(q|qkv|query|query_key_value|attn)(_proj)?", re.IGNORECASE)
_WINDOW_NAMES = ("sliding_window", "window_size", "sliding_window_size", "window")


def window_of_mask(mask: Tensor) -> float:
    """The width of the sliding window in a mask, or in masked scores, whose last axes are queries and keys.

    A window shows as two neighbouring queries that both see the most keys, and share some but not all of
    them. Causal masks, padding and the boundaries of packed documents never do that.
    """
    if mask.dim() < 2 or mask.is_nested or min(mask.shape[-2:]) < 2 or hasattr(mask, "device_mesh"):
        return FULL
    allowed = mask[:, :1] if mask.dim() == 4 else mask
    allowed = allowed > _MASKED_BELOW if allowed.is_floating_point() else allowed.bool()
    keys = allowed.sum(-1)
    fullest = keys == keys.max()
    shared = (allowed[..., 1:, :] & allowed[..., :-1, :]).sum(-1)
    moved = (shared > 0) & (shared < keys.max())
    return int(keys.max()) if (fullest[..., 1:] & fullest[..., :-1] & moved).any() else FULL


def window_of_flex(query: Tensor, key: Tensor, mask_mod: Callable[..., Tensor], most_keys: int) -> float:
    """The most keys that a query sees under `flex_attention`, which computes no others."""
    from torch.nn.attention.flex_attention import create_mask  # Importing it loads the compiler.

    batch, _, queries, _ = query.shape
    length = key.shape[-2]
    rows = torch.linspace(0, queries - 1, min(queries, _SAMPLED_QUERIES), device=query.device).round().long()
    mask = create_mask(
        lambda b, h, q, k: mask_mod(b, h, rows[q], k), batch, 1, len(rows), length, query.device
    )
    keys = min(int(mask.sum(-1).max()), most_keys)
    return keys if keys < length else FULL


def window_of_call(arguments: Mapping[str, Any]) -> float | None:
    """The window that a kernel's named arguments ask for, or None if it has no argument for one."""
    for name, mask in arguments.items():
        # A mask with one row for each sequence shows only padding.
        if isinstance(mask, Tensor) and mask.dim() > 1 and re.search("mask|bias", name):
            width = window_of_mask(mask) if mask.dim() == 4 or mask.shape[-2] == mask.shape[-1] else FULL
            if width < FULL:
                return width
    name = next((name for name in ("window_size_left", *_WINDOW_NAMES) if name in arguments), "")
    if not name:
        return None
    window = arguments[name]
    if name == "window_size_left":
        window = window, arguments.get("window_size_right")
    if not isinstance(window, Sequence):
        return window if isinstance(window, int) and window > 0 else FULL
    # FlashAttention gives the keys to the left and to the right of the query's own, and -1 for no limit.
    left, right = (FULL if side is None or side < 0 else side for side in window)
    return float(left + 1 + (0 if arguments.get("causal") or arguments.get("is_causal") else right))


def is_attention_layer(module: nn.Module) -> bool:
    return bool(ATTENTION_NAME.search(type(module).__name__))


def window_of_layer(layer: nn.Module) -> float:
    """The window that an attention layer declares, itself or in its config."""
    if any(name in vars(layer) for name in _WINDOW_NAMES):
        return first_number(layer, *_WINDOW_NAMES) or FULL
    return _window_of_config(getattr(layer, "config", None), getattr(layer, "layer_idx", None) or 0)


def attended_pairs(
    query: Tensor, key: Tensor, arguments: Mapping[str, Any], window: float, token_counts: Sequence[int]
) -> float | None:
    """The pairs of a query and a key that an external kernel computes, over all heads.

    Kernels disagree on whether heads or positions come first. `token_counts` has the rows of the latest
    matrix products, which tell the two apart. The result is None if they do not.
    """
    queries = math.prod(query.shape[:-1])
    bounds = [each for name, each in arguments.items() if "cu_seq" in name and isinstance(each, Tensor)]
    if bounds:  # Sequences of different lengths are packed into one row.
        lengths, key_lengths = bounds[0].diff().double(), bounds[-1].diff().double()
        return queries * float((lengths * key_lengths.clamp(max=window)).sum() / lengths.sum())
    for tokens in reversed(token_counts):
        for axis in range(1, key.dim() - 1):
            # Three axes are batch, position and width, or have the heads folded into the batch.
            if tokens == key.shape[0] * key.shape[axis] or (
                key.dim() == 3 and tokens != key.shape[0] and tokens % key.shape[1] == 0
            ):
                return queries * min(key.shape[axis], window)
    return None


def declared_attention(model: nn.Module) -> Counter[float]:
    """The summed widths of the model's attention layers, for each window, as far as the model tells them."""
    if widths := attention_in_config(model):
        return widths
    for layer in model.modules():
        projections = {name: each for name, each in layer.named_children() if isinstance(each, nn.Linear)}
        queries = [each for name, each in projections.items() if _QUERY_PROJECTION.fullmatch(name)]
        if projections and is_attention_layer(layer):
            # The last projection takes the outputs of all heads.
            widths[window_of_layer(layer)] += [*projections.values()][-1].in_features
        elif queries:
            widths[window_of_layer(layer)] += queries[0].in_features
    return widths


def attention_in_config(model: nn.Module) -> Counter[float]:
    """As `declared_attention`, from the config alone."""
    config = config_of(model)
    widths: Counter[float] = Counter()
    heads = first_number(config, "num_attention_heads", "n_head", "n_heads")
    width = heads * first_number(config, "head_dim")
    width = width or first_number(config, "hidden_size", "n_embd", "d_model", "dim")
    for index in range(first_number(config, "num_hidden_layers", "n_layer", "n_layers") if heads else 0):
        widths[_window_of_config(config, index)] += width
    return +widths


def _window_of_config(config: object, layer: int) -> float:
    kinds = getattr(config, "layer_types", None)
    if kinds and "sliding" not in kinds[layer % len(kinds)]:
        return FULL
    return first_number(config, "sliding_window") or FULL
