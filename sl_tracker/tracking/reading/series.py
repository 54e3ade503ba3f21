"""The successive analyses of one study, and which of them count as published.

Jobs on different hosts share nothing but MLflow, and a lock would outlive a job that was killed while holding
it. So the registry's version numbers decide, since it hands them out atomically. A job uploads its analysis
as a draft run, then registers a version that names the version it follows. The first version to follow a
given one is published. Any other has lost, and any job may delete it.

Where there is no registry, a job publishes by ending its run, once it has seen that no other did so first.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion

from sl_tracker.errors import SlTrackerError
from sl_tracker.tracking import keys
from sl_tracker.tracking.client import all_runs
from sl_tracker.tracking.reading.experiments import is_active
from sl_tracker.tracking.reading.registry import RegisteredLaw


class ConcurrentPublication(SlTrackerError):
    """Another job published meanwhile, so the runs must be read again."""


@dataclass(frozen=True)
class Series:
    """A study's analyses and its registered model.

    Attributes:
        id: What the model was first called. It stays the same when anything is renamed.
        runs: The analysis runs by id, including drafts and deleted ones.
    """

    id: str
    runs: Mapping[str, Run]
    model: RegisteredLaw

    def read_again(self, client: MlflowClient, experiment_ids: Sequence[str]) -> "Series":
        # The registry is read first, so that the run of every version is known.
        model = RegisteredLaw.read(client, self.model.name)
        return Series(self.id, runs_by_series(analysis_runs(client, experiment_ids)).get(self.id, {}), model)

    def with_run(self, run: Run) -> "Series":
        return replace(self, runs={**self.runs, run.info.run_id: run})

    @cached_property
    def _published_and_lost(self) -> tuple[list[ModelVersion], list[ModelVersion]]:
        published: list[ModelVersion] = []
        lost = []
        for version in self.model.versions:
            run = self.runs.get(version.run_id or "")
            run_tags = run.data.tags if run else {}
            # Unity Catalog lists versions without their tags, so the run has this one too.
            tags = version.tags if isinstance(version.tags, dict) and version.tags else run_tags
            if keys.FOLLOWS not in tags:
                continue
            is_incomplete = keys.UNREGISTERED in run_tags and version.status != "READY"
            if is_incomplete or (published and int(tags[keys.FOLLOWS]) < int(published[-1].version)):
                lost.append(version)
            else:
                published.append(version)
        return published, lost

    @property
    def lost(self) -> list[ModelVersion]:
        """The versions that lost a race, or whose files never arrived."""
        return self._published_and_lost[1]

    @cached_property
    def versions(self) -> dict[str, ModelVersion]:
        """The published versions by the id of their run, oldest first."""
        return {version.run_id or "": version for version in self._published_and_lost[0]}

    def version_of(self, run: Run) -> int:
        """Give the run's version, or zero if it has none."""
        return int(version.version) if (version := self.versions.get(run.info.run_id)) else 0

    @property
    def head(self) -> int:
        """The version that the next analysis follows."""
        return max((int(version.version) for version in self.versions.values()), default=0)

    @cached_property
    def _done(self) -> list[Run]:
        done = (run for run in self.runs.values() if run.info.status == "FINISHED" or self.version_of(run))
        return sorted(filter(is_filled, done), key=order_of)

    @property
    def history(self) -> list[Run]:
        """The analyses that a user sees, oldest first."""
        return list(filter(is_active, self._done))

    @property
    def latest(self) -> Run | None:
        """The last analysis that was published, unless someone has deleted it."""
        return self._done[-1] if self._done and is_active(self._done[-1]) else None

    @property
    def best(self) -> Run | None:
        """The analysis that the alias belongs on: the newest with a version that passed its checks."""
        passed = [run for run in self.history if run.data.tags.get(keys.CHECKS) == keys.PASSED]
        return next(filter(self.version_of, reversed(passed)), None)

    @property
    def next_number(self) -> int:
        return 1 + max(map(number_of, self._done), default=0)


def analysis_runs(client: MlflowClient, experiment_ids: Sequence[str]) -> list[Run]:
    return all_runs(client, experiment_ids, f"tags.`{keys.KIND}` = '{keys.ANALYSIS}'")


def runs_by_series(runs: Iterable[Run]) -> dict[str, dict[str, Run]]:
    """Group the analyses among these runs. Version 0.1.0 named a series only by its model."""
    groups: dict[str, dict[str, Run]] = {}
    for run in runs:
        tags = run.data.tags
        if tags.get(keys.KIND) == keys.ANALYSIS and keys.MODEL in tags:
            groups.setdefault(tags.get(keys.SERIES, tags[keys.MODEL]), {})[run.info.run_id] = run
    return groups


def is_filled(run: Run) -> bool:
    """Whether the job that made this run got as far as logging its params."""
    return keys.NUMBER in run.data.params


def number_of(run: Run) -> int:
    return int(run.data.params[keys.NUMBER])


def order_of(run: Run) -> tuple[int, int, str]:
    return number_of(run), run.info.start_time, run.info.run_id


def study_of(run: Run) -> str:
    """The name that the study had when it was analyzed."""
    return str(run.data.params.get(keys.STUDY, ""))


def metric_of(run: Run) -> str:
    return str(run.data.params.get(keys.FACT + "metric", "loss"))
