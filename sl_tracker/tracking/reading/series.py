"""The successive analyses of one study, and which of them count as published.

Jobs on different hosts share nothing but MLflow, and a lock would outlive a job that was killed while holding
it. So the registry's version numbers decide, since it hands them out atomically. A job uploads its analysis
as a draft run, then registers a version that names the version it follows. The first version to follow a
given one is published. Any other has lost, and any job may delete it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion

from sl_tracker.analysis.options import AnalysisOptions
from sl_tracker.analysis.study import slug
from sl_tracker.errors import InputError, SlTrackerError
from sl_tracker.tracking import keys
from sl_tracker.tracking.reading.experiments import is_active

ALIAS = "current"
_VERSIONS_READ = 100


class ConcurrentPublication(SlTrackerError):
    """Another job published meanwhile, so the runs must be read again."""


@dataclass(frozen=True)
class Series:
    """A study's registered model.

    `runs` holds its analysis runs by id, including drafts and deleted ones. `published` and `lost` are its
    versions, oldest first, and `current` is the version that has the alias.
    """

    model: str
    runs: Mapping[str, Run]
    published: Sequence[ModelVersion]
    lost: Sequence[ModelVersion]
    current: int

    @classmethod
    def read(cls, client: MlflowClient, model: str, runs: Iterable[Run]) -> "Series":
        """Read the registry.

        `model` goes into filters, which cannot quote text, so it must come from `model_name`.
        """
        # Some servers ignore filters and ordering, so both are applied again here.
        registered = [
            found for found in client.search_registered_models(f"name = '{model}'") if found.name == model
        ]
        if registered and registered[0].tags.get(keys.KIND) != keys.ANALYSIS:
            raise InputError(
                f"the registered model {model!r} is not a scaling law; choose another with --model"
            )
        published: list[ModelVersion] = []
        lost = []
        newest = client.search_model_versions(f"name = '{model}'", _VERSIONS_READ, ["version_number DESC"])
        versions = [version for version in newest if version.name == model and keys.FOLLOWS in version.tags]
        for version in sorted(versions, key=lambda version: int(version.version)):
            if published and int(version.tags[keys.FOLLOWS]) < int(published[-1].version):
                lost.append(version)
            else:
                published.append(version)
        ours = {run.info.run_id: run for run in runs if _is_of(run, model)}
        current = int(registered[0].aliases.get(ALIAS, 0)) if registered else 0
        return cls(model, ours, published, lost, current)

    @property
    def head(self) -> int:
        """The version that the next analysis follows."""
        return int(self.published[-1].version) if self.published else 0

    @property
    def latest(self) -> Run | None:
        """The run of the head version, unless someone has deleted it."""
        return self._live_run(self.published[-1]) if self.published else None

    @property
    def best(self) -> int:
        """The version that the alias belongs on: the newest that passed its checks and was not deleted."""
        passed = (version for version in self.published if version.tags.get(keys.CHECKS) == keys.PASSED)
        return max((int(version.version) for version in passed if self._live_run(version)), default=0)

    @property
    def history(self) -> list[Run]:
        """The analyses that a user sees, oldest first."""
        return sorted(filter(is_active, self._done), key=number_of)

    @property
    def next_number(self) -> int:
        return 1 + max(map(number_of, self._done), default=0)

    @property
    def _done(self) -> list[Run]:
        filled = (run for run in self.runs.values() if keys.NUMBER in run.data.params)
        return [run for run in filled if run.info.status == "FINISHED" or self.version_of(run)]

    def version_of(self, run: Run) -> int:
        """Give the run's version, or zero if it was not published."""
        return next((int(v.version) for v in self.published if v.run_id == run.info.run_id), 0)

    def _live_run(self, version: ModelVersion) -> Run | None:
        run = self.runs.get(version.run_id or "")
        return run if run and is_active(run) else None


def number_of(run: Run) -> int:
    return int(run.data.params[keys.NUMBER])


def _is_of(run: Run, model: str) -> bool:
    return bool(run.data.tags.get(keys.KIND) == keys.ANALYSIS and run.data.tags.get(keys.MODEL) == model)


def model_name(experiments: Sequence[str], study: str, options: AnalysisOptions) -> str:
    """Name a study's model. The name does not depend on the other studies, so a new one renames nothing."""
    if options.model and options.study is not None:
        return options.model
    metric = options.settings.metric
    name = (
        options.model
        or f"{slug(*sorted(experiments))}-{'law' if metric == 'loss' else slug(metric) + '-law'}"
    )
    return f"{name}.{slug(study)}" if study else name
