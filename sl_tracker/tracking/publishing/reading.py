"""One read of the experiments, shared by all their studies."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Experiment, Run

from sl_tracker.analysis.options import Options
from sl_tracker.analysis.outcome import chosen_studies
from sl_tracker.tracking import keys
from sl_tracker.tracking.address import resolve_uri
from sl_tracker.tracking.client import SHORT_WAITS, all_runs, connect, explain, find_experiment
from sl_tracker.tracking.publishing.identity import model_name
from sl_tracker.tracking.publishing.series import Overtaken, Series
from sl_tracker.tracking.reader import to_points
from sl_tracker.tracking.search import search

_QUIET = SHORT_WAITS | {"MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"}


@dataclass(frozen=True)
class Reading:
    uri: str
    options: Options
    experiments: list[Experiment]
    runs: list[Run]
    studies: dict[str, pd.DataFrame]

    @classmethod
    def of(cls, names: str | Sequence[str], tracking_uri: str | None, options: Options) -> "Reading":
        uri, names = resolve_uri(tracking_uri), [names] if isinstance(names, str) else names
        with connect(uri) as client:
            runs = search(client, names)
            experiments = [find_experiment(client, name) for name in dict.fromkeys(names)]
        points = to_points(runs, columns=options.mapping, higher_is_better=options.settings.higher_is_better)
        return cls(uri, options, experiments, runs, chosen_studies(points, options.study))

    @contextmanager
    def client(self) -> Iterator[MlflowClient]:
        with connect(self.uri, waits=_QUIET) as client:
            try:
                yield client
            except OSError as error:
                # Artifact transfers raise the HTTP library's own errors, whose text may hold the password.
                raise explain(error, self.uri) from None

    @cached_property
    def running(self) -> dict[str, Run]:
        going = (run for run in self.runs if run.info.status == "RUNNING")
        return {run.info.run_id: run for run in going if run.info.lifecycle_stage == "active"}

    @cached_property
    def analyses(self) -> list[Run]:
        return [run for run in self.runs if run.data.tags.get(keys.KIND) == keys.ANALYSIS]

    def series(self, client: MlflowClient, study: str) -> Series:
        model = model_name([experiment.name for experiment in self.experiments], study, self.options)
        series = Series.read(client, model, self.analyses)
        head = series.published[-1].run_id if series.published else None
        if head and not (head in series.runs and series.runs[head].data.params):
            ids = [experiment.experiment_id for experiment in self.experiments]
            found = all_runs(client, ids, f"attributes.run_id = '{head}'")
            # It was filled in after this read, so it may have seen points that this read has not.
            if Series.read(client, model, found).runs:
                raise Overtaken
        return series
