"""Says which keys of runs that never used the callback probably hold N, D and the loss."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence

from mlflow.entities import Run

from sl_tracker.points.headers import meaning_of
from sl_tracker.tracking.formula import evaluate

# Keys that a formula may be built from.
_HINTS = {
    "params": re.compile(r"params?$|parameters|n_?embd|hidden_size|d_model|width|layers?$|vocab_size", re.I),
    "tokens": re.compile(r"tokens$|(max|num|total|train)_steps$|(^|train_)batch_size|context|seq_?len", re.I),
    "loss": re.compile(r"loss|nll|bpb|bpc", re.I),
}
_FORMULAS = {"params": "12*n_layer*n_embd*n_embd", "tokens": "max_steps*batch_size*1024"}
_MOST_LISTED = 8


def numeric_keys(runs: Sequence[Run]) -> dict[str, float]:
    """Each key that holds a positive number, the most common first, with one of its values."""
    counts = Counter(key for run in runs for key in (*run.data.metrics, *run.data.params))
    holders = {key: run for run in runs for key in (*run.data.metrics, *run.data.params)}
    values = {key: evaluate(holders[key], key) for key, _ in counts.most_common()}
    return {key: value for key, value in values.items() if value > 0 and math.isfinite(value)}


def likely_keys(available: Mapping[str, float], ours: str) -> list[str]:
    """The keys whose names say that they hold our column, the surest first."""
    columns = (ours, "total_params", "active_params", "non_embedding_params") if ours == "params" else (ours,)
    meanings = {key: meaning_of(key) for key in available}
    # A key called just "loss" is the training loss in Transformers.
    ranks = {key: m.rank + 2 * (key == "loss") for key, m in meanings.items() if m and m.column in columns}
    return sorted(ranks, key=ranks.__getitem__)


def how_to_map(runs: Sequence[Run], wanted: Sequence[str]) -> str:
    """Lines that list the candidates for each wanted column, and the flags to choose them."""
    available = numeric_keys(runs)
    lines, flags = [], []
    for ours in wanted:
        likely = likely_keys(available, ours)
        related = [key for key in available if ours in _HINTS and _HINTS[ours].search(key)]
        shown = list(dict.fromkeys(likely + related)) or list(available)
        listed = ", ".join(f"{key} (such as {available[key]:.4g})" for key in shown[:_MOST_LISTED]) or "none"
        lines.append(f"  {ours}: {'likely keys are' if likely else 'no key looks right; there are'} {listed}")
        if not likely and ours in _FORMULAS:
            lines.append(f"    A formula works too, such as {ours}={_FORMULAS[ours]}.")
            lines += [
                f"    Or give flops={key} in its place, to work it out from C = 6ND."
                for key in likely_keys(available, "flops")[:1]
            ]
        flags.append("--column " + shlex.quote(f"{ours}={likely[0] if likely else 'KEY'}"))
    return "\n".join([*lines, f"Choose with {' '.join(flags)} (columns= in Python)"])
