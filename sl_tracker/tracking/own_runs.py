"""Finds and writes sl-tracker's own runs. Every write is safe to repeat after a failure."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import sha256

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from sl_tracker.tracking import keys
from sl_tracker.tracking.client import all_runs, end_run
from sl_tracker.tracking.mlflow_internals import WholeRun

SECOND_RESULT = "this budget already has a finished point with another result, and the first one counts"
# These metrics measure the machine, so they differ between two runs that reach the very same result.
_TIMING = re.compile(r"(?:.*[_/])?(?:mfu|runtime|time|seconds|per_second)")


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

    @property
    def stored_metrics(self) -> dict[str, float]:
        """The metrics by their keys. MLflow reads infinity back as 1.8e308, so only finite ones are kept."""
        return {keys.key(keys.POINT_METRIC, k): v for k, v in self.metrics.items() if math.isfinite(v)}

    @property
    def whole_run(self) -> WholeRun:
        """All that the point's run holds once it is written."""
        tags = {**self.tags, **keys.marks(keys.POINT), keys.ID: self.id}
        return WholeRun(
            name=self.name,
            status="FAILED" if self.problem else "FINISHED",
            time=self.time,
            # MLflow reports the value at the highest step, so a good result always outranks a failed one.
            step=0 if self.problem else max(self.step, 1),
            metrics=self.stored_metrics,
            params={keys.key(keys.FACT, name): keys.value(fact) for name, fact in self.facts.items()},
            tags=tags | ({keys.PROBLEM: keys.value(self.problem)} if self.problem else {}),
        )

    @property
    def result(self) -> dict[str, float]:
        """The stored metrics that do not depend on the machine's speed."""
        return {key: value for key, value in self.stored_metrics.items() if not _TIMING.fullmatch(key)}


def merit(run: Run) -> tuple[bool, bool, int, int, str]:
    """Ranks the runs that share an id; the highest one counts. Of two finished points that is the first.

    A request that timed out and was served late can leave two, and so can two machines that send at once.
    """
    info, filled = run.info, len(run.data.metrics) + len(run.data.params)
    is_finished = info.status == "FINISHED"
    earliness = -(info.start_time or 0) if is_finished and keys.TRUNK_ID in run.data.tags else 0
    return is_finished, info.lifecycle_stage == "active", earliness, filled, info.run_id


def find_run(client: MlflowClient, experiment_id: str, our_id: str) -> Run | None:
    """The run that counts among those whose `sl.id` is `our_id`."""
    return max(_runs_with_id(client, experiment_id, our_id), key=merit, default=None)


def _runs_with_id(client: MlflowClient, experiment_id: str, our_id: str) -> list[Run]:
    return all_runs(client, [experiment_id], f"tags.`{keys.ID}` = '{our_id}'")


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


def record_point(client: MlflowClient, experiment_id: str, point: PointRun) -> None:
    """Store a trunk's point once, however often it is sent, and never change a finished one.

    A different result for a finished budget gets a run of its own, which is left out of fits. A marker,
    which is a point with a problem, gives way to any later point of its budget.
    """
    runs = _runs_with_id(client, experiment_id, point.id)
    standing = max((run for run in runs if run.info.status == "FINISHED"), key=merit, default=None)
    if standing is None:
        if point.problem and any(run.info.start_time > point.time for run in runs):
            return
        # MLflow can remove neither params nor metrics, so only a run of this very point is written to.
        same = max((run for run in runs if _is_part_of(run, point)), key=merit, default=None)
        write_point(client, experiment_id, point, same)
        runs = [run for run in runs if run is not same]
    elif not point.problem and not point.result.items() <= standing.data.metrics.items():
        _keep_second_result(client, experiment_id, point)
    for run in runs:
        if run.info.lifecycle_stage == "active" and run.data.tags.get(keys.PROBLEM):
            # This user may not be allowed to delete. Readers count only the best run of an id anyway.
            with suppress(MlflowException):
                client.delete_run(run.info.run_id)


def _is_part_of(run: Run, point: PointRun) -> bool:
    """Whether the run holds nothing but this point, or the start of it that an interrupted write left."""
    result = {key: value for key, value in run.data.metrics.items() if not _TIMING.fullmatch(key)}
    facts = point.whole_run.params
    problem = run.data.tags.get(keys.PROBLEM, "")
    if problem:
        return problem == keys.value(point.problem) and result.items() <= point.result.items()
    is_active = run.info.lifecycle_stage == "active"
    return is_active and result.items() <= point.result.items() and run.data.params.items() <= facts.items()


def _keep_second_result(client: MlflowClient, experiment_id: str, point: PointRun) -> None:
    digest = sha256(repr(sorted(point.result.items())).encode()).hexdigest()[:16]
    second = replace(point, id=f"{point.id}-{digest}", name=f"{point.name} (repeated)", problem=SECOND_RESULT)
    run = find_run(client, experiment_id, second.id)
    if run is None or run.info.status == "RUNNING":
        write_point(client, experiment_id, second, run)


def write_point(client: MlflowClient, experiment_id: str, point: PointRun, run: Run | None) -> bool:
    """Create the point's run, or bring `run` up to date. The result is False if there was nothing to do."""
    whole = point.whole_run
    if run is None:
        # The problem goes with the numbers, so that a run whose write was cut short can take any result.
        tags = {key: tag for key, tag in whole.tags.items() if key != keys.PROBLEM}
        run = client.create_run(experiment_id, point.time, tags, point.name)
    elif run.info.lifecycle_stage != "active":
        return False
    params, _ = fact_changes(point.facts, run.data.params)
    problem, stored = whole.tags.get(keys.PROBLEM, ""), run.data.metrics
    news = [RunTag(keys.PROBLEM, problem)] if problem != run.data.tags.get(keys.PROBLEM, "") else []
    fresh = [Metric(k, v, point.time, whole.step) for k, v in whole.metrics.items() if stored.get(k) != v]
    if not (fresh or params or news) and run.info.status == whole.status:
        return False
    client.log_batch(run.info.run_id, fresh, params, news, synchronous=True)
    # This comes last, because FINISHED is what lets a reader use the point.
    end_run(client, run.info.run_id, whole.status, point.time)
    return True
