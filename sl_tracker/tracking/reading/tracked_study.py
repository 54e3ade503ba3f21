"""A study in MLflow as the pipeline takes it, with its curves and its earlier analyses fetched on demand."""

import hashlib
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import pandas as pd
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from sl_tracker.analysis.ledger import History, Publication, read_ledger
from sl_tracker.analysis.options import AnalysisOptions
from sl_tracker.analysis.study import MlflowUi, Study, digest
from sl_tracker.analysis.watch import Watch
from sl_tracker.errors import InputError, SlTrackerError
from sl_tracker.fitting.result import Fit
from sl_tracker.points.exclusions import exclude_for_law
from sl_tracker.points.table import left_out_rows, usable
from sl_tracker.report.folder import FIT_FILE
from sl_tracker.tracking import keys
from sl_tracker.tracking.client import all_runs
from sl_tracker.tracking.credentials import public_uri, redact
from sl_tracker.tracking.mlflow_internals import artifact_repository, current_workspace
from sl_tracker.tracking.reading.experiments import Experiments
from sl_tracker.tracking.reading.series import ConcurrentPublication, Series, model_name
from sl_tracker.tracking.reading.trunk_curves import read_curves
from sl_tracker.version import __version__

T = TypeVar("T")

LEDGER_FILE = "ledger.json"


class TrackedStudy(Study):
    """Each property connects only for its own requests, so no client is held while a law is fitted."""

    def __init__(
        self, name: str, points: pd.DataFrame, experiments: Experiments, options: AnalysisOptions
    ) -> None:
        url = options.ui_url or (experiments.uri if experiments.uri.startswith("http") else "")
        title = ", ".join(experiment.name for experiment in experiments.found)
        super().__init__(name, points, title, MlflowUi(public_uri(url), current_workspace()))
        self.experiments, self._options = experiments, options

    @cached_property
    def curves(self) -> pd.DataFrame:
        return read_curves(self.experiments, self.name)

    @cached_property
    def watch(self) -> Watch:
        return (
            Watch.of(self.curves, self._judged_points)
            if self.trunks_digest and len(self.curves)
            else Watch({})
        )

    @cached_property
    def history(self) -> History | None:
        if not (runs := {run.info.run_id: run for run in self.earlier_runs}):
            return None
        times = {key: (run.info.end_time or run.info.start_time) / 1000 for key, run in runs.items()}
        return History(
            [Publication(*each) for each in times.items()],
            self._download(self.earlier_runs[-1], LEDGER_FILE, read_ledger),
            cache(lambda run_id: self._download(runs[run_id], FIT_FILE, Fit.load)),
        )

    @cached_property
    def series(self) -> Series:
        found = self.experiments.found
        model = model_name([experiment.name for experiment in found], self.name, self._options)
        with self.experiments.connect() as client:
            series = Series.read(client, model, self.experiments.runs.values())
            head = series.published[-1].run_id if series.published else None
            if head and not (head in series.runs and series.runs[head].data.params):
                ids = [experiment.experiment_id for experiment in found]
                # If that run was filled in after our read, it may have seen points that we have not.
                if Series.read(client, model, all_runs(client, ids, f"attributes.run_id = '{head}'")).runs:
                    raise ConcurrentPublication
        return series

    @cached_property
    def earlier_runs(self) -> list[Run]:
        """The analyses in which N, D and the loss meant what they mean now, oldest first."""
        return [run for run in self.series.history if run.data.params[keys.MEANING] == self.meaning]

    @cached_property
    def meaning(self) -> str:
        """A digest of what `params`, `tokens` and `loss` stand for."""
        return digest(self._options.mapping, self._options.settings.count, self._options.settings.ceiling)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all the inputs.

        Runs that are still going are not among them, since they feed no law yet.
        """
        points, options = self._judged_points, self._options
        rows = points[~points["run_id"].isin(self.experiments.running)].sort_values("run_id")
        # A column with no value here belongs to another study.
        used = usable(rows).dropna(axis="columns", how="all").sort_index(axis="columns")
        tables = (used, left_out_rows(rows)[["run_id", "left_out"]])
        text = "".join(table.to_json(orient="split", index=False, double_precision=15) for table in tables)
        asked = options.settings, options.columns, options.flops, options.plan.given, options.ui_url
        return digest(__version__, asked, hashlib.sha256(text.encode()).hexdigest())

    @cached_property
    def trunks_digest(self) -> str:
        """A digest that changes when a running trunk is evaluated, ends or is tagged.

        It is "" if none is running.
        """
        states = {
            run_id: (run.data.metrics.get(keys.TRUNK_METRIC + keys.EVALUATED_TOKENS), run.data.tags)
            for run_id, run in self.experiments.running.items()
            if run.data.tags.get(keys.KIND) == keys.TRUNK
        }
        return digest(states) if states else ""

    @cached_property
    def _judged_points(self) -> pd.DataFrame:
        """The points without the losers of sweeps, which are needed even when there are too few to fit."""
        return exclude_for_law(self.points, higher_is_better=self._options.settings.higher_is_better)

    def _download(self, run: Run, name: str, read: Callable[[Path], T]) -> T:
        with TemporaryDirectory() as folder, self.experiments.connect() as client:
            try:
                artifact_repository(client, run).download_artifacts(name, folder)
                return read(Path(folder, name))
            except (InputError, MlflowException, OSError) as error:
                # Going on without the file would drop the track record in silence.
                raise SlTrackerError(
                    f"cannot read {name} of the earlier analysis {run.info.run_id} "
                    f"({redact(str(error), client.tracking_uri)[:300]}). If it is lost for good, "
                    f"delete that run "
                    "in MLflow, and the next analysis goes on from the one before it"
                ) from None
