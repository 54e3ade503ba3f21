"""Call `evaluate`, and turn what every rank got from it into one flat dict of metrics."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.notices import describe_error
from sl_tracker.callbacks.state.snapshot import Snapshot
from sl_tracker.errors import InputError

Metrics = dict[str, float]
# The metrics of each validation set, by its name. Those that belong to no set are under None.
Sets = dict[str | None, Metrics]


class Result(NamedTuple):
    metrics: Mapping[str, float]
    problem: str = ""


class FrameworkValidation:
    """The base of an `evaluate` that runs a framework's own validation.

    A user's `evaluate` may keep notes in lists. A framework's hooks were written for the trunk's own
    validation, so what they add to lists is taken back like everything else.
    """


def evaluate_everywhere(evaluate: Callable[[], Any], ranks: Ranks, trunk: Snapshot) -> Result:
    """Evaluate on every rank, and give each rank the same result.

    Ranks are weighted by the `tokens` that they return, or else equally. A rank other than the first may
    return None, and is then left out.
    """
    sets: Sets = {}
    problem = ""
    try:
        with nullcontext() if isinstance(evaluate, FrameworkValidation) else trunk.keeping_additions():
            returned = evaluate()
        if returned is not None or ranks.rank == 0:
            sets = _read_sets(returned)
    except (Exception, SystemExit) as error:
        problem = f"evaluate raised {describe_error(error)}"
    of_ranks, problems = zip(*ranks.gather((sets, problem)), strict=True)
    if any(problems):
        return Result({}, next(filter(None, problems)))
    names = dict.fromkeys(name for sets in of_ranks for name in sets)
    whole = {name: combine(sets.get(name, {}) for sets in of_ranks) for name in names}
    if "loss" not in whole[_main_set(of_ranks[0])]:
        return Result({}, "evaluate saw no tokens")
    return judge(_flatten(whole))


def judge(metrics: Mapping[str, float]) -> Result:
    """Mark metrics whose loss is not a finite number."""
    loss = metrics["loss"]
    return Result(metrics, "" if math.isfinite(loss) else f"diverged: the loss is {loss}")


def read_metrics(returned: Any) -> Metrics:
    """The metrics of a point, from a loss, a dict of metrics, or a dict of such dicts."""
    return _flatten(_read_sets(returned))


def read_numbers(returned: Any) -> Metrics:
    """Take a bare number as the loss. From a dict, take every value that is one number."""
    metrics = {}
    for name, value in (returned if isinstance(returned, Mapping) else {"loss": returned}).items():
        with suppress(TypeError, ValueError, RuntimeError):
            if not isinstance(value, str):
                metrics[str(name)] = float(value.detach() if hasattr(value, "detach") else value)
    return metrics


def combine(parts: Iterable[Mapping[str, float]]) -> Metrics:
    """The metrics of a whole validation set, from those of its batches or of its ranks.

    `tokens` and `bytes` are added up. Every other metric is a mean that is weighted by tokens, except
    `bits_per_byte`, which is weighted by bytes.
    """
    scored = [part for part in parts if part and part.get("tokens") != 0]
    counts = ["tokens", "bytes"] if any("tokens" in part for part in scored) else []
    whole = {name: sum(part[name] for part in scored) for name in counts if all(name in p for p in scored)}
    for name in dict.fromkeys(name for part in scored for name in part if name not in counts):
        weight = "bytes" if name == "bits_per_byte" and whole.get("bytes") else "tokens"
        pairs = [(part[name], part.get(weight, 1.0)) for part in scored if name in part]
        if len({value for value, _ in pairs}) == 1:
            whole[name] = pairs[0][0]  # A mean of equal values could differ from them by rounding.
        else:
            whole[name] = sum(value * each for value, each in pairs) / sum(each for _, each in pairs)
    return whole


def _read_sets(returned: Any) -> Sets:
    sets: Sets = {None: read_numbers(returned)}
    if isinstance(returned, Mapping):
        sets |= {
            str(name): read_numbers(each) for name, each in returned.items() if isinstance(each, Mapping)
        }
    if "loss" not in sets[_main_set(sets)]:
        raise InputError(
            'expected the loss, a dict of metrics holding "loss", or a dict of such dicts, '
            f"not {returned!r:.100}"
        )
    return sets


def _main_set(sets: Sets) -> str | None:
    """The first validation set gives the point its loss, unless a loss was given outside all sets."""
    return None if "loss" in sets[None] else next((name for name in sets if name is not None), None)


def _flatten(sets: Sets) -> Metrics:
    """Name the metrics of a set "SET_METRIC". Those of the main set also stand under their bare names."""
    finished = {name: _with_bits_per_byte(metrics) for name, metrics in sets.items()}
    named = {
        f"{name}_{metric}": value
        for name, metrics in finished.items()
        for metric, value in metrics.items()
        if name is not None
    }
    return named | finished[_main_set(sets)] | finished[None]


def _with_bits_per_byte(metrics: Metrics) -> Metrics:
    """Replace the counts of tokens and bytes by the loss, which is in nats a token, in bits a byte."""
    rest = dict(metrics)
    if "tokens" in rest:
        tokens, size = rest.pop("tokens"), rest.pop("bytes", 0)
        if size > 0 and "loss" in rest:
            rest.setdefault("bits_per_byte", rest["loss"] * tokens / size / math.log(2))
    return rest
