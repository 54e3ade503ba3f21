"""Turns one trunk's records into MLflow runs. Sending a record twice changes nothing."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TypeVar

from mlflow import MlflowClient
from mlflow.entities import Experiment, Metric, Run, RunTag
from mlflow.exceptions import MlflowException

from sl_tracker.points.sizes import format_size
from sl_tracker.sources.formulas import to_float
from sl_tracker.tracking import keys
from sl_tracker.tracking.client import all_runs, end_run, every_page, find_experiment
from sl_tracker.tracking.own_runs import PointRun, fact_changes, find_run, merit, record_point
from sl_tracker.tracking.spool.files import Header, Record

_Found = TypeVar("_Found")
# A store also refuses an id whose form is not that of its own ids.
_MISSING = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")
# A parent that this user may not see must not hold up the fork's records.
_HIDDEN = (*_MISSING, "PERMISSION_DENIED")
_EXPERIMENTS_PER_SEARCH = 100


class Destination:
    """The runs of one trunk in one store, which are found or created when they are first needed."""

    def __init__(self, client: MlflowClient, header: Header) -> None:
        self._client = client
        self._header = header
        self._new_name = ""

    def send(self, records: Sequence[Record]) -> bool:
        """Send any number of metrics records, or one record of another kind.

        The result is False if MLflow will never take these metrics or facts. That is no error, because they
        must not hold up the points after them.
        """
        try:
            self._send(records)
        except MlflowException as error:
            is_minor = records[0]["kind"] in ("metrics", "facts")
            # MLflow gives the same code for a deleted run, whose records must wait until it is restored.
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
        elif self._ends_run(self._run) and self._is_latest(self._refreshed(), first["time"]):
            status = "FAILED" if first["failed"] else "FINISHED"
            end_run(self._client, self._run.info.run_id, status, first["time"])

    @cached_property
    def _experiment_id(self) -> str:
        """Where the points go: the experiment that was named, else the parent's or the joined run's."""
        header = self._header
        if not header.experiment:
            if header.experiment_id and self._may_use(header.experiment_id):
                return header.experiment_id
            if run := self._ancestor or self._joined:
                return str(run.info.experiment_id)
        if self._former_home:
            return self._former_home
        if self._named and self._named.lifecycle_stage == "active":
            return str(self._named.experiment_id)
        return str(find_experiment(self._client, header.experiment or "Default", create=True).experiment_id)

    # Each request's answer is kept, so that a server which fails often still lets the search get on.
    @cached_property
    def _named(self) -> Experiment | None:
        return self._client.get_experiment_by_name(self._header.experiment or "Default")

    @cached_property
    def _every_experiment_id(self) -> list[str]:
        return [experiment.experiment_id for experiment in every_page(self._client.search_experiments)]

    @cached_property
    def _former_home(self) -> str:
        """The experiment that had the header's name when the trunk or its parent began, if another."""
        header, named = self._header, self._named
        if self._joined:
            return "" if header.redirected else str(self._joined.data.tags.get(keys.POINT_EXPERIMENT, ""))
        # Another experiment may have taken the name while the trunk was stopped.
        if named and (not header.resumed or self._find(header.trunk, named.experiment_id)):
            return ""
        run = self._find_anywhere(header.trunk)
        if not (run or named) and header.forked_from and header.experiment == header.parent_experiment:
            run = self._find_anywhere(header.forked_from)
        return str(run.data.tags.get(keys.POINT_EXPERIMENT, run.info.experiment_id)) if run else ""

    def _find_anywhere(self, trunk: str) -> Run | None:
        def search(where: str) -> list[Run]:
            ids, size = self._every_experiment_id, _EXPERIMENTS_PER_SEARCH
            groups = (ids[start : start + size] for start in range(0, len(ids), size))
            return [run for group in groups for run in all_runs(self._client, group, where)]

        runs = _if_exists(search, f"tags.`{keys.ID}` = '{trunk}'", _HIDDEN)
        return max(runs or [], key=merit, default=None)

    def _may_use(self, experiment_id: str) -> bool:
        """In a store that the records were redirected to, the same id may be somebody else's experiment."""
        return not self._header.redirected or self._find(self._header.trunk, experiment_id) is not None

    def _find(self, trunk: str, experiment_id: str) -> Run | None:
        """A trunk's run in an experiment that may not exist here."""
        return _if_exists(lambda found: find_run(self._client, found, trunk), experiment_id, _HIDDEN)

    @cached_property
    def _joined(self) -> Run | None:
        """The user's run that this trunk logs to, if it has one in this store."""
        client, header = self._client, self._header
        if not header.run_id:
            return None
        run = (
            _if_exists(client.get_run, header.run_id) if header.redirected else client.get_run(header.run_id)
        )
        # A fork must not write into the run of its parent or of another fork.
        is_taken = run and header.forked_from and run.data.tags.get(keys.ID, header.trunk) != header.trunk
        return None if is_taken else run

    @cached_property
    def _ancestor(self) -> Run | None:
        """The run that the parent joined, or else the nearest of its ancestors."""
        run_id = self._header.ancestor_run_id
        return _if_exists(self._client.get_run, run_id, _HIDDEN) if run_id else None

    @cached_property
    def _run(self) -> Run:
        client, header = self._client, self._header
        run = self._joined or find_run(client, self._experiment_id, header.trunk)
        tags = keys.marks(keys.TRUNK) | {keys.ID: header.trunk} | self._parent_tags()
        if run is None:
            return client.create_run(
                self._experiment_id, header.time, tags, header.name or self._made_up_name({})
            )
        if self._joined and header.experiment and (named := self._named):
            tags[keys.POINT_EXPERIMENT] = run.data.tags.get(keys.POINT_EXPERIMENT, named.experiment_id)
        if missing := [RunTag(key, value) for key, value in tags.items() if run.data.tags.get(key) != value]:
            client.log_batch(run.info.run_id, tags=missing, synchronous=True)
        if self._ends_run(run) and run.info.status != "RUNNING" and self._is_latest(run, header.time):
            client.update_run(run.info.run_id, "RUNNING")
        return run

    def _made_up_name(self, params: Mapping[str, str]) -> str:
        """Name a trunk by its size, id, learning rate and seed. The runs table cuts off the end."""
        size, rate = (to_float(params.get(keys.FACT + name)) for name in ("params", "lr"))
        parts = [
            f"{format_size(size) if size > 0 else 'trunk'}-{self._header.trunk[:4]}",
            f"lr={rate:.3g}" if rate > 0 else "",
            f"seed={seed[:20]}" if (seed := params.get(keys.FACT + "seed")) else "",
        ]
        return " ".join(filter(None, parts))

    def _parent_tags(self) -> dict[str, str]:
        if not self._header.forked_from:
            return {}
        parent = self._find_parent()
        run_tag = {keys.FORKED_FROM_RUN: parent.info.run_id} if parent else {}
        return {keys.FORKED_FROM: self._header.forked_from} | run_tag

    def _find_parent(self) -> Run | None:
        header, ancestor = self._header, self._ancestor
        if ancestor and ancestor.data.tags.get(keys.ID) == header.forked_from:
            return ancestor
        experiment_id = header.parent_experiment_id or (ancestor.info.experiment_id if ancestor else "")
        if header.parent_experiment or not experiment_id:
            experiment = _if_exists(
                self._client.get_experiment_by_name, header.parent_experiment or "Default", _HIDDEN
            )
            experiment_id = experiment.experiment_id if experiment else ""
        return self._find(header.forked_from, experiment_id) if experiment_id else None

    def _ends_run(self, run: Run) -> bool:
        """A trunk also ends the run that it was given in place of one that it could not join."""
        header = self._header
        is_substitute = header.run_id not in ("", run.info.run_id)
        return header.ends_run or (is_substitute and not header.side_job)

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
        run = self._refreshed()
        params, tags = fact_changes(record["facts"], run.data.params)
        # A name that the user gave, in the code or in the UI, stays.
        if run.info.run_name == self._made_up_name(run.data.params):
            self._new_name = self._made_up_name(run.data.params | {each.key: each.value for each in params})
            tags += [RunTag(keys.RUN_NAME, self._new_name)] if self._new_name != run.info.run_name else []
        self._client.log_batch(run.info.run_id, params=params, tags=tags, synchronous=True)

    def _send_point(self, record: Record) -> None:
        trunk = self._run.info
        name = self._header.name or self._new_name or trunk.run_name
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
        record_point(self._client, self._experiment_id, point)


def _if_exists(get: Callable[[str], _Found], name: str, absent: Sequence[str] = _MISSING) -> _Found | None:
    """What `get` finds, or None if MLflow answers with one of the error codes in `absent`."""
    try:
        return get(name)
    except MlflowException as error:
        if error.error_code not in absent:
            raise
        return None


def _with_curve(metrics: dict[str, float]) -> dict[str, float]:
    """Tokens at evaluations get a key of their own, so that a curve is read without every step's count."""
    if "loss" in metrics and "tokens" in metrics:
        return metrics | {keys.EVALUATED_TOKENS: metrics["tokens"]}
    return metrics
