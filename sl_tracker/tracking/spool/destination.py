"""Turns one trunk's records into MLflow runs. Sending a record twice changes nothing."""

import math
from collections.abc import Sequence
from functools import cached_property

from mlflow import MlflowClient
from mlflow.entities import Metric, Run, RunTag
from mlflow.exceptions import MlflowException

from sl_tracker.points.sizes import format_size
from sl_tracker.tracking import keys
from sl_tracker.tracking.client import end_run, find_experiment
from sl_tracker.tracking.own_runs import PointRun, fact_changes, find_run, write_point
from sl_tracker.tracking.spool.files import Header, Record


class Destination:
    def __init__(self, client: MlflowClient, header: Header) -> None:
        self._client = client
        self._header = header

    def send(self, records: Sequence[Record]) -> bool:
        """Send any number of metrics records, or one record of another kind.

        False if MLflow will never take these metrics or facts, which must not hold up the points after them.
        """
        try:
            self._send(records)
        except MlflowException as error:
            is_minor = records[0]["kind"] in ("metrics", "facts")
            # MLflow gives the same code for a deleted run, which can be restored.
            is_refused = is_minor and error.error_code == "INVALID_PARAMETER_VALUE"
            if not is_refused or self._refreshed().info.lifecycle_stage != "active":
                raise
            return False
        return True

    def _send(self, records: Sequence[Record]) -> None:
        first = records[0]
        if first["kind"] == "metrics":
            self._send_metrics(records)
        elif first["kind"] == "facts":
            self._send_facts(first)
        elif first["kind"] == "point":
            self._send_point(first)
        elif self._header.ends_run and self._is_latest(self._refreshed(), first["time"]):
            status = "FAILED" if first["failed"] else "FINISHED"
            end_run(self._client, self._run.info.run_id, status, first["time"])

    @cached_property
    def _experiment_id(self) -> str:
        """Where the points go: the experiment that was named, else the joined run's."""
        header = self._header
        if header.run_id and not header.experiment:
            return str(self._run.info.experiment_id)
        if header.experiment_id and not header.experiment:
            return header.experiment_id
        return str(find_experiment(self._client, header.experiment or "Default", create=True).experiment_id)

    @cached_property
    def _run(self) -> Run:
        client, header = self._client, self._header
        tags = keys.marks(keys.TRUNK) | {keys.ID: header.trunk}
        if header.run_id:
            marks = [RunTag(key, value) for key, value in tags.items()]
            client.log_batch(header.run_id, tags=marks, synchronous=True)
            return client.get_run(header.run_id)
        run = find_run(client, self._experiment_id, header.trunk)
        if run is None:
            return client.create_run(self._experiment_id, header.time, tags, header.name or None)
        if header.ends_run and run.info.status != "RUNNING" and self._is_latest(run, header.time):
            client.update_run(run.info.run_id, "RUNNING")
        return run

    def _refreshed(self) -> Run:
        return self._client.get_run(self._run.info.run_id)

    @staticmethod
    def _is_latest(run: Run, time: int) -> bool:
        """The spool of an earlier attempt may be sent after a later attempt has ended the run."""
        return bool(time >= (run.info.end_time or 0))

    def _send_metrics(self, records: Sequence[Record]) -> None:
        metrics = [
            # MLflow would read infinity back as 1.8e308.
            Metric(
                keys.key(keys.TRUNK_METRIC, name), x if math.isfinite(x) else math.nan, r["time"], r["step"]
            )
            for r in records
            for name, x in _with_curve(r["metrics"]).items()
        ]
        self._client.log_batch(self._run.info.run_id, metrics, synchronous=True)

    def _send_facts(self, record: Record) -> None:
        params, tags = fact_changes(record["facts"], self._refreshed().data.params)
        self._client.log_batch(self._run.info.run_id, params=params, tags=tags, synchronous=True)

    def _send_point(self, record: Record) -> None:
        trunk = self._run.info
        name = self._header.name or trunk.run_name
        point = PointRun(
            id=f"{self._header.trunk}-{record['budget']}",
            name=f"{keys.value(name)[: keys.LONGEST_NAME]} @ {format_size(record['budget'])}",
            time=record["time"],
            step=record["step"],
            metrics=record["metrics"],
            facts={**record["facts"], "run": name},
            problem=record["problem"],
            tags={
                keys.PARENT: trunk.run_id,
                keys.TRUNK_ID: self._header.trunk,
                keys.TRUNK_EXPERIMENT: trunk.experiment_id,
            },
        )
        run = find_run(self._client, self._experiment_id, point.id)
        if not (point.problem and run and run.info.status == "FINISHED"):
            write_point(self._client, self._experiment_id, point, run)


def _with_curve(metrics: dict[str, float]) -> dict[str, float]:
    """Tokens at evaluations get a key of their own, so that a curve is read without every step's count."""
    if "loss" in metrics and "tokens" in metrics:
        return metrics | {keys.EVALUATED_TOKENS: metrics["tokens"]}
    return metrics
