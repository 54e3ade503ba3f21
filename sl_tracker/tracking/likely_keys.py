"""Says which keys of runs that never used the callback probably hold N, D and the loss."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence

from mlflow.entities import Run

from sl_tracker.points.headers import meaning_of
from sl_tracker.tracking.formula import evaluate

_HINTS = {
    "params": re.compile(r"param(?!s?_?(group|norm))|n_?embd|hidden_size|d_model|width|layer(s|$)", re.I),
    "tokens": re.compile(
        r"tokens(?!_per_sec)|(max|num|total|train)_steps$|train_batch_size|^batch_size|flos", re.I
    ),
    "loss": re.compile(r"loss|nll|bpb|bpc", re.I),
}
_ADVICE = {
    "params": "a formula works too, such as params=12*n_layer*n_embd*n_embd, or flops=KEY with tokens",
    "tokens": "a formula works too, such as tokens=max_steps*batch_size*1024",
}
_MOST_LISTED = 8


def numeric_keys(runs: Sequence[Run]) -> dict[str, float]:
    """Each key that holds a number, the most common first, with one of its values."""
    counts = Counter(key for run in runs for key in (*run.data.metrics, *run.data.params))
    holders = {key: run for run in runs for key in (*run.data.metrics, *run.data.params)}
    values = {key: evaluate(holders[key], key) for key, _ in counts.most_common()}
    return {key: value for key, value in values.items() if value > 0 and math.isfinite(value)}


def likely_keys(available: Mapping[str, float], ours: str) -> list[str]:
    """The surest first."""
    ranks = {}
    for key in available:
        meaning = meaning_of(key)
        if meaning and (meaning.column == ours or meaning.column.endswith(f"_{ours}")):
            # A key called just "loss" is the training loss in Transformers.
            ranks[key] = meaning.rank + 2 * (key == "loss")
        elif ours in _HINTS and _HINTS[ours].search(key):
            ranks[key] = 100
    return sorted(ranks, key=ranks.__getitem__)


def how_to_map(runs: Sequence[Run], wanted: Sequence[str]) -> str:
    """Lines that list the candidates for each wanted column, and the flags to choose them."""
    available = numeric_keys(runs)
    lines, flags = [], []
    for ours in wanted:
        likely = likely_keys(available, ours)
        shown = (likely or list(available))[:_MOST_LISTED]
        listed = ", ".join(f"{key} (such as {available[key]:.4g})" for key in shown) or "none"
        lines.append(f"  {ours}: {'likely keys are' if likely else 'no key looks right among'} {listed}")
        is_sure = likely and meaning_of(likely[0]) is not None
        lines += [f"    {_ADVICE[ours]}"] if ours in _ADVICE and not is_sure else []
        flags.append("--column " + shlex.quote(f"{ours}={likely[0] if is_sure else 'KEY'}"))
    return "\n".join([*lines, f"Choose with {' '.join(flags)} (columns= in Python)"])
