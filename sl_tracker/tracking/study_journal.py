"""The journal of a study that runs itself, which is all the state that its drivers have.

The journal is one MLflow run whose params are numbered entries. A param can be written only once, so of two
drivers that append at the same time exactly one succeeds, and the other reads that entry and thinks again.
docs/formats.md describes the entries.
"""

import json
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from sl_tracker.errors import InputError
from sl_tracker.tracking import keys
from sl_tracker.tracking.address import is_on_disk
from sl_tracker.tracking.client import StoreError, Unreachable, all_runs, connect, end_run, find_experiment
from sl_tracker.tracking.mlflow_internals import latest_metric_entries
from sl_tracker.tracking.own_runs import find_run
from sl_tracker.tracking.reading.experiments import is_active
from sl_tracker.tracking.reading.run_rows import by_kind
from sl_tracker.tracking.spool.writer import now

T = TypeVar("T")

VERSION = 1
# The marks in `sl.left_out` that begin with this are the study's own. It never touches a user's.
_OUR_MARK = "by the study, "
_ELECTED, _BARRED = (keys.JOURNAL_ELECTED, "yes"), (keys.JOURNAL_ELECTED, "no")
_PAUSE_SECONDS = 3.0
_PATIENCE_SECONDS = 3600


class JobPoint(NamedTuple):
    """The point of one budget of a job. It has a loss only if it has no problem."""

    run_id: str
    loss: float
    problem: str


class Journal:
    """Opening one fails at once if MLflow does. Later calls wait out an outage, and `tell` of it.

    Attributes:
        entries: The entries as they were last read, oldest first.
    """

    def __init__(self, uri: str, experiment: str, study: str | None, tell: Callable[[str], None]) -> None:
        self._uri, self._tell = uri, tell
        self._experiment_id = open_experiment(uri, experiment)
        with connect(uri) as client:
            self.run_id = self._elect(client, study or "")
        self.entries: list[dict[str, Any]] = []
        self.read()

    def read(self) -> None:
        run = self._patiently(lambda client: client.get_run(self.run_id))
        if not is_active(run):
            raise InputError("the study's journal has been deleted in MLflow; restore it, or start anew")
        while text := run.data.params.get(_entry_key(len(self.entries))):
            self.entries.append(json.loads(text))

    def append(self, entry: Mapping[str, Any]) -> bool:
        """Add an entry, unless another driver has added one since the last read, which is then read."""
        key, text = _entry_key(len(self.entries)), json.dumps(entry)
        if len(text) > keys.LONGEST_VALUE:
            raise InputError(f"a job is too long to be recorded, so use shorter names: {text:.200}")
        if self._patiently(lambda client: self._claim(client, self.run_id, key, text)) != text:
            self.read()
            return False
        self.entries.append(json.loads(text))
        return True

    def set_status(self, status: str) -> None:
        """Show in MLflow's table of runs whether the study is going."""
        self._patiently(lambda client: end_run(client, self.run_id, status, now()))

    def trunk_of(self, job_id: str) -> str:
        """The `sl.id` of a job's trunk. Another study that has the same job gives it another trunk."""
        return f"{job_id}{self.run_id[:20]}"

    def points_of(self, job_id: str) -> dict[int, JobPoint]:
        """The points that a job has recorded, by budget."""
        where = f"tags.`{keys.TRUNK_ID}` = '{self.trunk_of(job_id)}'"
        return {budget: _point(run) for (_, budget), run in self._points(where).items()}

    def facts_of(self, job_id: str) -> Mapping[str, str] | None:
        """The facts that a job's trunk has recorded, or None if it has no run."""
        run = self._trunk(job_id)
        return {key.removeprefix(keys.FACT): x for key, x in run.data.params.items()} if run else None

    def end_trunk(self, job_id: str) -> None:
        """End the run of a job that was killed, which would otherwise seem to run for ever."""
        if (run := self._trunk(job_id)) and run.info.status == "RUNNING" and is_active(run):
            self._patiently(lambda client: end_run(client, run.info.run_id, "KILLED", now()))

    def last_logged(self, job_id: str) -> float:
        """The time in seconds at which a job's trunk last logged a metric, or 0."""
        run = self._trunk(job_id)
        return max((entry.timestamp for entry in latest_metric_entries(run)), default=0) / 1000 if run else 0

    def point_runs(self, job_ids: list[str]) -> list[str]:
        """The run ids of these jobs' points."""
        return [run.info.run_id for run in self._points_of_jobs(job_ids).values()]

    def mark_left_out(self, job_ids: list[str], reasons: Mapping[tuple[str, int], str]) -> None:
        """Of these jobs' points, leave out of fits just those that have a reason, by job and budget."""
        changes: dict[str, str | None] = {}
        for key, run in self._points_of_jobs(job_ids).items():
            old, reason = run.data.tags.get(keys.LEFT_OUT), reasons.get(key)
            new = keys.value(_OUR_MARK + reason) if reason else None
            if is_active(run) and old != new and (old is None or old.startswith(_OUR_MARK)):
                changes[run.info.run_id] = new

        def write(client: MlflowClient) -> None:
            for run_id, mark in changes.items():
                if mark is not None:
                    client.set_tag(run_id, keys.LEFT_OUT, mark, synchronous=True)
                elif keys.LEFT_OUT in client.get_run(run_id).data.tags:
                    client.delete_tag(run_id, keys.LEFT_OUT)

        self._patiently(write)

    def _points_of_jobs(self, job_ids: list[str]) -> dict[tuple[str, int], Run]:
        jobs = {self.trunk_of(job_id): job_id for job_id in job_ids}
        points = self._points(f"tags.`{keys.KIND}` = '{keys.POINT}'")
        return {(jobs[trunk], budget): run for (trunk, budget), run in points.items() if trunk in jobs}

    def _trunk(self, job_id: str) -> Run | None:
        return self._patiently(lambda client: find_run(client, self._experiment_id, self.trunk_of(job_id)))

    def _points(self, where: str) -> dict[tuple[str, int], Run]:
        """Points by trunk and budget. A second result for a budget has a longer id, and does not count."""
        runs = self._patiently(lambda client: all_runs(client, [self._experiment_id], where))
        named = ((run.data.tags.get(keys.ID, "").partition("-"), run) for run in by_kind(runs)[keys.POINT])
        return {(trunk, int(budget)): run for (trunk, _, budget), run in named if budget.isdigit()}

    def _elect(self, client: MlflowClient, study: str) -> str:
        """Find the study's journal or make it, so that drivers which start together agree on one.

        A new run counts once it is elected. Its maker first bars every other candidate from being elected,
        so of two runs that were made at the same time at most one ever is.
        """
        tags = keys.marks(keys.JOURNAL) | {keys.JOURNAL_OF: study, keys.JOURNAL_VERSION: str(VERSION)}
        own = None
        while True:
            runs = all_runs(client, [self._experiment_id], f"tags.`{keys.KIND}` = '{keys.JOURNAL}'")
            runs = [run for run in runs if is_active(run) and run.data.tags.get(keys.JOURNAL_OF, "") == study]
            if any(run.data.tags.get(keys.JOURNAL_VERSION) != str(VERSION) for run in runs):
                raise InputError("this study was run by a newer sl-tracker; upgrade sl-tracker")
            others = (run for run in runs if run.info.run_id != own)
            chosen = next((run.info.run_id for run in others if self._is_elected(client, run)), None)
            if own and not chosen and self._claim(client, own, *_ELECTED) == _ELECTED[1]:
                return own
            if own:
                end_run(client, own, "KILLED", now())
            if chosen:
                return str(chosen)
            name = f"study {study}".strip()
            own = str(client.create_run(self._experiment_id, tags=tags, run_name=name).info.run_id)

    def _is_elected(self, client: MlflowClient, run: Run) -> bool:
        """A run that is not elected yet is barred from it by this call."""
        verdict = run.data.params.get(keys.JOURNAL_ELECTED) or self._claim(client, run.info.run_id, *_BARRED)
        return bool(verdict == _ELECTED[1])

    def _claim(self, client: MlflowClient, run_id: str, key: str, value: str) -> str:
        """Write a param unless it exists, and give the value that it has now."""
        try:
            with _local_lock(self._uri):
                client.log_param(run_id, key, value, synchronous=True)
        except MlflowException:
            if (standing := client.get_run(run_id).data.params.get(key)) is None:
                raise
            return str(standing)
        return value

    def _patiently(self, request: Callable[[MlflowClient], T]) -> T:
        def attempt() -> T:
            with connect(self._uri) as client:
                return request(client)

        return self.despite_outages(attempt)

    def despite_outages(self, call: Callable[[], T]) -> T:
        """Repeat a call that is safe to repeat until MLflow answers it, for up to an hour."""
        deadline, told = time.monotonic() + _PATIENCE_SECONDS, False
        while True:
            try:
                return call()
            except StoreError as error:
                if not _may_pass(error) or time.monotonic() > deadline:
                    raise
                if not told:
                    self._tell(f"{error}. Jobs go on, and the study waits for MLflow.")
                told = True
                time.sleep(_PAUSE_SECONDS)


def open_experiment(uri: str, name: str, artifacts: str | None = None) -> str:
    """Give an experiment's id. It and its store are made if need be, and `artifacts` is for its files."""
    with _local_lock(uri):
        _create_database(uri)
        with connect(uri, create=True) as client:
            return str(find_experiment(client, name, create=True, artifacts=artifacts).experiment_id)


def _local_lock(uri: str) -> AbstractContextManager[Any]:
    """A folder of files has no atomic params, and a new SQLite file must get its tables only once."""
    if not is_on_disk(uri):
        return nullcontext()
    store = unquote(urlsplit(uri).path) if uri.startswith("file:") else uri.removeprefix("sqlite:///")
    return FileLock(f"{Path(store.partition('?')[0])}.lock", is_singleton=True)


def _create_database(uri: str) -> None:
    """Make a new SQLite store beside its place, since a kill while it gets its tables leaves it unusable."""
    path = Path(uri.removeprefix("sqlite:///"))
    if uri.startswith("sqlite:///") and "?" not in uri and not path.exists():
        partial = path.with_name(f".{path.name}-{uuid.uuid4().hex}")
        with connect(f"sqlite:///{partial}", create=True):
            partial.replace(path)


def _may_pass(error: StoreError) -> bool:
    return isinstance(error, Unreachable) or "database is locked" in str(error)


def _entry_key(number: int) -> str:
    return f"{keys.JOURNAL_ENTRY}{number:06}"


def _point(run: Run) -> JobPoint:
    problem = run.data.tags.get(keys.PROBLEM, "") or ("" if run.info.status == "FINISHED" else "unfinished")
    return JobPoint(run.info.run_id, run.data.metrics.get(f"{keys.POINT_METRIC}loss", 0.0), problem)
