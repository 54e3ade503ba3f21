"""Reads the trunks' own evaluations, which are not annealed and never feed a law."""

import math

import pandas as pd
from mlflow import MlflowClient

from sl_tracker.numerics import evenly_spaced
from sl_tracker.points.exclusions import NOT_ANNEALED
from sl_tracker.progress import progress
from sl_tracker.sources.records import Row
from sl_tracker.sources.runs import rows_to_frame, study_of_trunks
from sl_tracker.tracking import keys
from sl_tracker.tracking.reading.experiments import Experiments
from sl_tracker.tracking.reading.run_rows import exclusion_by_user

_MOST_TRUNKS = 24
_MOST_EVALUATIONS = 500
_LOSS, _TOKENS = keys.TRUNK_METRIC + "loss", keys.TRUNK_METRIC + keys.EVALUATED_TOKENS


def read_curves(
    experiments: Experiments, study: str | None = None, limit: int = _MOST_TRUNKS
) -> pd.DataFrame:
    """Give rows like those of the points table, with `step` and `running`.

    Each trunk costs two requests, so at most `limit` are read: the running ones, then others across the
    sizes.
    """
    points, trunks = experiments.point_rows, experiments.trunk_rows
    # A trunk takes its size from its points, if it has any, since the mapping applies to those.
    sizes = {row["run"]: row.get("params", math.nan) for row in (*trunks, *points)}
    # The losses of a trunk's points may have put them in a study of their own.
    studies = dict(zip(experiments.points["run"], experiments.points["study"], strict=True))
    candidates = []
    for trunk, name in zip(trunks, study_of_trunks(trunks, points), strict=True):
        run, size = experiments.runs[trunk["run_id"]], sizes[trunk["run"]]
        if f"{studies.get(trunk['run'], '')} ".startswith(f"{name} ".lstrip()):
            name = studies.get(trunk["run"], name)
        if (
            _TOKENS in run.data.metrics
            and size > 0
            and study in (None, name)
            and not exclusion_by_user(run, None)
        ):
            state = {"running": run.info.status == "RUNNING"}
            candidates.append(trunk | {"study": name, "params": size} | state)
    with experiments.connect() as client:
        chosen = progress(_choose(candidates, limit), "Reading curves")
        return rows_to_frame([row for trunk in chosen for row in _curve(client, trunk)])


def _choose(trunks: list[Row], limit: int) -> list[Row]:
    """Choose the trunks to read.

    A killed trunk stays RUNNING for ever, so running ones get only half the places when others want them.
    """
    running = sorted((t for t in trunks if t["running"]), key=lambda t: -t["logged_at"])
    ended = sorted((t for t in trunks if not t["running"]), key=lambda t: t["params"])
    running = running[: max(limit - len(ended), (limit + 1) // 2)]
    return running + [ended[i] for i in evenly_spaced(len(ended), limit - len(running))]


def _curve(client: MlflowClient, trunk: Row) -> list[Row]:
    loss, tokens = (_history(client, trunk["run_id"], key) for key in (_LOSS, _TOKENS))
    steps = sorted(step for step in loss.keys() & tokens.keys() if tokens[step] > 0)
    cost = trunk["flops"] / trunk["tokens"] if trunk["flops"] > 0 < trunk["tokens"] else 6 * trunk["params"]
    return [
        trunk
        | {
            "step": s,
            "tokens": tokens[s],
            "flops": cost * tokens[s],
            "loss": loss[s],
            "left_out": NOT_ANNEALED,
        }
        for s in (steps[i] for i in evenly_spaced(len(steps), _MOST_EVALUATIONS))
    ]


def _history(client: MlflowClient, run_id: str, key: str) -> dict[int, float]:
    """Read a metric by step.

    A resumed trunk logs some steps twice, and the later value is the one that went on.
    """
    entries = sorted(client.get_metric_history(run_id, key), key=lambda entry: entry.timestamp)
    return {entry.step: entry.value for entry in entries}
