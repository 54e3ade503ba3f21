"""Converts results to the plain values that strict JSON can hold, and names things by those values."""

import dataclasses
import json
import math
from collections.abc import Mapping
from hashlib import sha256
from typing import Any


def to_plain(value: Any) -> Any:
    """Turn dataclasses and tables into dicts and lists, and NaN and infinity into None."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, str | int) or value is None:
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if hasattr(value, "columns"):
        return to_plain(value.to_dict("records"))
    return to_plain(value.tolist()) if hasattr(value, "tolist") else str(value)


def digest(*values: object) -> str:
    return sha256(json.dumps(to_plain(values), sort_keys=True).encode()).hexdigest()[:32]


def stable_id(*facts: Any) -> str:
    """Name a run by what it trains, so that the same run has the same id in every process."""
    return digest(*facts)[:12]
