"""Call the user's `evaluate` and turn what every rank got into one set of metrics."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.notices import describe_error
from sl_tracker.callbacks.state.snapshot import Snapshot
from sl_tracker.errors import InputError


class Result(NamedTuple):
    metrics: Mapping[str, float]
    problem: str = ""


def evaluate_everywhere(evaluate: Callable[[], Any], ranks: Ranks, trunk: Snapshot) -> Result:
    """Ranks are weighted by the `tokens` that they return, else equally; one that returns None sits out."""
    try:
        with trunk.keeping_additions():
            returned = evaluate()
        mine = Result({} if returned is None and ranks.rank else read_metrics(returned))
    except (Exception, SystemExit) as error:
        mine = Result({}, f"evaluate raised {describe_error(error)}")
    results = ranks.gather(mine)
    if problem := next((result.problem for result in results if result.problem), ""):
        return Result({}, problem)
    weighed = [result.metrics for result in results if result.metrics and result.metrics.get("tokens") != 0]
    if not weighed:
        return Result({}, "evaluate saw no tokens")
    return judge({name: _mean(name, weighed) for name in weighed[0] if name != "tokens"})


def judge(metrics: Mapping[str, float]) -> Result:
    loss = metrics["loss"]
    return Result(metrics, "" if math.isfinite(loss) else f"diverged: the loss is {loss}")


def read_metrics(returned: Any) -> dict[str, float]:
    metrics = read_numbers(returned)
    if "loss" not in metrics:
        raise InputError(f'expected the loss, or a dict of metrics holding "loss", not {returned!r:.100}')
    return metrics


def read_numbers(returned: Any) -> dict[str, float]:
    """A bare number is the loss; from a dict, every value that is one number."""
    metrics = {}
    for name, value in (returned if isinstance(returned, Mapping) else {"loss": returned}).items():
        with suppress(TypeError, ValueError, RuntimeError):
            if not isinstance(value, str):
                metrics[str(name)] = float(value.detach() if hasattr(value, "detach") else value)
    return metrics


def _mean(name: str, results: list[Mapping[str, float]]) -> float:
    pairs = [(result[name], result.get("tokens", 1.0)) for result in results if name in result]
    if len({value for value, _ in pairs}) == 1:
        return pairs[0][0]
    return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)
