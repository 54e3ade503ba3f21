"""Writes the runs of many points quickly. MLflow's API has no call for several runs, and takes three for one.

A database takes whole runs in bulk. A server gets the three requests, for many points at once.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from time import monotonic

import numpy as np
import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Metric, Run
from mlflow.exceptions import MlflowException

from sl_tracker.points.schedules import corners_of
from sl_tracker.progress import progress
from sl_tracker.tracking import keys
from sl_tracker.tracking.client import MOST_REQUESTS_AT_ONCE, all_runs
from sl_tracker.tracking.mlflow_internals import insert_runs, inserts_runs, latest_metric_entries
from sl_tracker.tracking.own_runs import PointRun, write_point
from sl_tracker.tracking.reading.experiments import is_active
from sl_tracker.tracking.reading.run_rows import by_kind

# A transaction locks a SQLite file, so it is kept to a fraction of a second.
RUNS_A_TRANSACTION = 250
_FEW_REQUESTS_AT_ONCE = 4
# A point that takes this many times as long as the quickest one has been queueing at the server.
_QUEUED = 1.5


def stored_points(client: MlflowClient, experiment_id: str) -> dict[str, Run]:
    """The runs of the experiment's points by their ids, deleted ones too."""
    runs = by_kind(all_runs(client, [experiment_id]))[keys.POINT]
    return {run.data.tags.get(keys.ID, ""): run for run in runs}


def update_points(
    client: MlflowClient, experiment_id: str, points: Sequence[PointRun], known: Mapping[str, Run]
) -> int:
    """Bring up to date the points that have a run among `known`, and count those that changed."""
    old = [point for point in points if point.id in known]
    return _write_each(client, experiment_id, old, known, _FEW_REQUESTS_AT_ONCE)


def add_points(client: MlflowClient, experiment_id: str, points: Sequence[PointRun]) -> None:
    """Make a run for each point. If this is cut short, each run is whole or is still RUNNING."""
    if inserts_runs(client):
        experiment = client.get_experiment(experiment_id)
        for start in progress(range(0, len(points), RUNS_A_TRANSACTION), "Importing batches of rows"):
            insert_runs(client, experiment, (p.whole_run for p in points[start : start + RUNS_A_TRANSACTION]))
        return
    try:
        _write_each(client, experiment_id, points, {}, MOST_REQUESTS_AT_ONCE)
    except MlflowException as error:
        # A managed server limits the rate of requests. MLflow 2 gives that status only in its message.
        if error.get_http_status_code() != 429 and "too many 429" not in str(error):  # type: ignore[no-untyped-call]
            raise
        known = stored_points(client, experiment_id)
        _write_each(client, experiment_id, points, known, _FEW_REQUESTS_AT_ONCE)


def add_curves(
    client: MlflowClient, experiment_id: str, ids: Mapping[str, str], curves: pd.DataFrame
) -> None:
    """Log each run's curve to the point that `ids` names, under a trunk's keys, unless it is there."""
    known = stored_points(client, experiment_id)
    for name, rows in progress(list(curves.groupby("run")), "Importing curves"):
        run, text = known[ids[str(name)]], rows["schedule"].iloc[-1]
        # The last loss goes last, so a curve that was cut short is sent again.
        histories = {keys.SCHEDULE: corners_of(text)} if text else {}
        histories[keys.EVALUATED_TOKENS] = rows["step"].to_numpy(), rows["tokens"].to_numpy()
        histories["loss"] = rows["step"].to_numpy(), rows["loss"].where(np.isfinite(rows["loss"])).to_numpy()
        stored = {each.key: each.step for each in latest_metric_entries(run)}
        if is_active(run) and stored.get(keys.TRUNK_METRIC + "loss") != rows["step"].iloc[-1]:
            metrics = [
                Metric(keys.TRUNK_METRIC + key, float(value), run.info.start_time, int(step))
                for key, history in histories.items()
                for step, value in zip(*history, strict=True)
            ]
            client.log_batch(run.info.run_id, metrics, synchronous=True)


def _write_each(
    client: MlflowClient, experiment_id: str, points: Sequence[PointRun], known: Mapping[str, Run], most: int
) -> int:
    """Write up to `most` points at a time, and count those that changed.

    Requests to a distant server spend their time on the way, so many can overlap. A near one is slowed by
    more than a few. The number therefore grows for as long as the answers come no later.
    """
    if client.tracking_uri.startswith("sqlite:"):
        most = 1

    def write(point: PointRun) -> tuple[bool, float]:
        started = monotonic()
        return write_point(client, experiment_id, point, known.get(point.id)), monotonic() - started

    def writes(pool: ThreadPoolExecutor) -> Iterator[bool]:
        at_once = least = min(most, _FEW_REQUESTS_AT_ONCE)
        waiting, quickest = list(reversed(points)), math.inf
        running: set[Future[tuple[bool, float]]] = set()
        while waiting or running:
            while waiting and len(running) < at_once:
                running.add(pool.submit(write, waiting.pop()))
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for changed, seconds in (each.result() for each in done):
                quickest = min(quickest, seconds)
                at_once = min(at_once + 1, most) if seconds < _QUEUED * quickest else max(at_once - 1, least)
                yield changed

    with ThreadPoolExecutor(most) as pool:
        return sum(progress(writes(pool), "Importing", len(points)))
