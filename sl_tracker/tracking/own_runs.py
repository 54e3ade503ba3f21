"""Writes to runs of ours that are safe to repeat after any failure."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from sl_tracker.tracking import keys
from sl_tracker.tracking.client import all_runs, end_run


@dataclass(frozen=True)
class PointRun:
    """What the run of one point holds. Names are bare, and `time` is in milliseconds."""

    id: str
    name: str
    time: int
    step: int
    metrics: Mapping[str, float]
    facts: Mapping[str, str]
    problem: str
    tags: Mapping[str, str]


def merit(run: Run) -> tuple[bool, bool, int, str]:
    """Ranks the runs that share an id. A request that timed out and was served late can leave two."""
    info, filled = run.info, len(run.data.metrics) + len(run.data.params)
    return info.status == "FINISHED", info.lifecycle_stage == "active", filled, info.run_id


def find_run(client: MlflowClient, experiment_id: str, our_id: str) -> Run | None:
    return max(all_runs(client, [experiment_id], f"tags.`{keys.ID}` = '{our_id}'"), key=merit, default=None)


def fact_changes(facts: Mapping[str, str], params: Mapping[str, str]) -> tuple[list[Param], list[RunTag]]:
    """New facts as params. MLflow refuses to change a param, so a changed fact is noted in a tag."""
    new, changed = [], []
    for name, whole in facts.items():
        key, value = keys.key(keys.FACT, name), keys.value(whole)
        if key not in params:
            new.append(Param(key, value))
        elif params[key] != value:
            changed.append(RunTag(keys.key(keys.CHANGED_FACT, name), value))
    return new, changed


def write_point(client: MlflowClient, experiment_id: str, point: PointRun, run: Run | None) -> bool:
    """Bring the point's run, if it has one yet, up to date. False when there was nothing to do."""
    # MLflow reads infinity back as 1.8e308, which would pass for a measurement.
    metrics = {keys.key(keys.POINT_METRIC, k): v for k, v in point.metrics.items() if math.isfinite(v)}
    status = "FAILED" if point.problem else "FINISHED"
    if run is None:
        tags = {**point.tags, **keys.marks(keys.POINT), keys.ID: point.id}
        run = client.create_run(experiment_id, point.time, tags, point.name)
    elif run.info.lifecycle_stage != "active":
        return False
    params, _ = fact_changes(point.facts, run.data.params)
    problem = keys.value(point.problem)
    news = [RunTag(keys.PROBLEM, problem)] if problem != run.data.tags.get(keys.PROBLEM, "") else []
    # MLflow reports the value at the highest step, so a good result outranks a failed one in any order.
    step = 0 if problem else max(point.step, 1)
    fresh = [Metric(k, v, point.time, step) for k, v in metrics.items() if run.data.metrics.get(k) != v]
    if not (fresh or params or news) and run.info.status == status:
        return False
    client.log_batch(run.info.run_id, fresh, params, news, synchronous=True)
    # Last, because FINISHED is what lets a reader use the point.
    end_run(client, run.info.run_id, status, point.time)
    return True
