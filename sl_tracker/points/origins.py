"""Which of the user's columns gave N, D, the FLOPs and the loss.

The record travels with the points table in `DataFrame.attrs`, which selecting and sorting rows keep.
"""

from collections.abc import Mapping

import pandas as pd

from sl_tracker.points.schema import REQUIRED

# The origins of sizes that no column gave.
DERIVED = {"params": "FLOPs / 6D", "tokens": "FLOPs / 6N", "flops": "6ND"}
# In the origin of D, this stands for the default X axis of a chart in Weights & Biases.
CHART_STEP = "wandb Step"
_AXIS_NOTE = (
    " The charts' \"Step\" was taken for the optimizer's step. Unless your code passes step= to wandb.log, "
    "it counts calls, and D is wrong."
)
_SYMBOLS = {"params": "N", "tokens": "D", "flops": "FLOPs", "loss": "loss"}
_KEY = "sl_tracker.columns"
_HEADERS_KEY = "sl_tracker.headers"


def origins_of(points: pd.DataFrame) -> dict[str, str]:
    """Give the header, key or formula behind each of params, tokens, flops and loss that the table has."""
    return dict(points.attrs.get(_KEY, {}))


def with_origins(points: pd.DataFrame, origins: Mapping[str, str]) -> pd.DataFrame:
    """Add to the table's record, in place, and give the table back."""
    merged = origins_of(points) | dict(origins)
    points.attrs[_KEY] = {name: merged[name] for name in _SYMBOLS if merged.get(name)}
    return points


def header_of(points: pd.DataFrame, name: str) -> str:
    """Give the header that one of our columns has in the user's table, for advice that has to name it."""
    return str(points.attrs.get(_HEADERS_KEY, {}).get(name, name))


def keep_headers(points: pd.DataFrame, headers: Mapping[str, str]) -> None:
    points.attrs[_HEADERS_KEY] = {name: header for name, header in headers.items() if name != header}


def describe_origins(origins: Mapping[str, str]) -> str:
    """Say in a sentence where each came from, or give "" if nothing is known, as for a published law."""
    parts = [
        f"{symbol} as {origins[name]}"
        if origins[name] == DERIVED.get(name)
        else f"{symbol} from {origins[name]!r}"
        for name, symbol in _SYMBOLS.items()
        if name in origins
    ]
    if len(parts) < 2:
        return ""
    absent = "".join(f" No column gave {_SYMBOLS[name]}." for name in REQUIRED if name not in origins)
    axis = _AXIS_NOTE if CHART_STEP in origins.get("tokens", "") else ""
    return f"Read {', '.join(parts[:-1])} and {parts[-1]}.{absent}{axis}"
