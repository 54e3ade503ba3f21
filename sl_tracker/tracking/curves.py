"""The trunks' own evaluations, which are not annealed and never feed a law."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Run

from sl_tracker.points.left_out import NOT_ANNEALED
from sl_tracker.progress import progress
from sl_tracker.tracking import keys
from sl_tracker.tracking.grouping import name_studies
from sl_tracker.tracking.reader import to_frame, to_rows
from sl_tracker.tracking.rows import Row, excluded

MOST_TRUNKS = 24
MOST_EVALUATIONS = 500
_LOSS, _TOKENS = keys.TRUNK_METRIC + "loss", keys.TRUNK_METRIC + keys.EVALUATED_TOKENS


def read_curves(
    client: MlflowClient,
    runs: Sequence[Run],
    *,
    study: str | None = None,
    columns: Mapping[str, str] | None = None,
    limit: int = MOST_TRUNKS,
) -> pd.DataFrame:
    """Rows like those of the points table, with `step` and `running`, for trunks among `runs`.

    Each trunk costs two requests, so at most `limit` are read: running ones, then others across the sizes.
    """
    by_id = {run.info.run_id: run for run in runs}
    points, trunks = to_rows(runs, columns or {})
    name_studies(points, apart=trunks)
    sizes = {point["run"]: point.get("params", math.nan) for point in points}
    candidates = []
    for trunk in trunks:
        run = by_id[trunk["run_id"]]
        trunk |= {"running": run.info.status == "RUNNING", "params": sizes.get(trunk["run"], trunk["params"])}
        has_curve = _TOKENS in run.data.metrics and trunk["params"] > 0
        if has_curve and study in (None, trunk["study"]) and not excluded(run, None):
            candidates.append(trunk)
    chosen = progress(_choose(candidates, limit), "Reading curves")
    frame = to_frame([row for trunk in chosen for row in _curve(client, trunk)])
    return frame if len(frame) else frame.assign(step=0, running=False, annealed=False)


def _choose(trunks: list[Row], limit: int) -> list[Row]:
    """Trunks that were killed stay RUNNING for ever, so the running ones get half the places at first."""
    running = sorted((t for t in trunks if t["running"]), key=lambda t: -t["logged_at"])
    ended = sorted((t for t in trunks if not t["running"]), key=lambda t: t["params"])
    running = running[: max(limit - len(ended), (limit + 1) // 2)]
    return running + [ended[i] for i in _spread(len(ended), limit - len(running))]


def _spread(length: int, most: int) -> list[int]:
    return [int(i) for i in np.linspace(0, length - 1, min(length, most)).round()]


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
        for s in (steps[i] for i in _spread(len(steps), MOST_EVALUATIONS))
    ]


def _history(client: MlflowClient, run_id: str, key: str) -> dict[int, float]:
    """A resumed trunk logs some steps twice; the later value is that of the weights that went on."""
    entries = sorted(client.get_metric_history(run_id, key), key=lambda entry: entry.timestamp)
    return {entry.step: entry.value for entry in entries}
