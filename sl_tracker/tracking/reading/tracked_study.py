"""A study in MLflow as the pipeline takes it, with its curves and its earlier analyses fetched on demand."""

import hashlib
from dataclasses import replace
from functools import cache, cached_property

import pandas as pd
from mlflow.entities import Run

from sl_tracker.analysis.ledger import DRIFT_OF_OPTIMUM, History, Publication, TrunkForecast, read_ledger
from sl_tracker.analysis.study import Study
from sl_tracker.analysis.watch import Watch
from sl_tracker.errors import SlTrackerError
from sl_tracker.fitting.estimate import fit_study
from sl_tracker.fitting.result import Fit
from sl_tracker.plain import digest
from sl_tracker.points.exclusions import exclude_for_law
from sl_tracker.points.table import left_out_rows, usable
from sl_tracker.report.folder import FIT_FILE
from sl_tracker.tracking import keys
from sl_tracker.tracking.reading.histories import MOST_CURVES, read_histories
from sl_tracker.tracking.reading.lineage import Lineage
from sl_tracker.tracking.reading.series import Series
from sl_tracker.tracking.reading.trunk_forecasts import forecast_runs, forecasts_in
from sl_tracker.version import __version__

LEDGER_FILE = "ledger.json"
_FEW_DRAWS = 20


class TrackedStudy(Study):
    """Each property connects only for its own requests, so no client is held while a law is fitted."""

    def __init__(self, name: str, points: pd.DataFrame, lineage: Lineage) -> None:
        super().__init__(name, points, lineage.title, lineage.ui)
        self.lineage, self.experiments, self._options = lineage, lineage.experiments, lineage.options

    @cached_property
    def histories(self) -> pd.DataFrame:
        return read_histories(self.experiments, self.name, MOST_CURVES)

    @cached_property
    def watch(self) -> Watch:
        settings = self._options.settings
        # Trunks with other inputs say nothing of where this one should be, and a score is no loss.
        if (
            settings.input_names
            or settings.higher_is_better
            or not self.trunks_digest
            or self.histories.empty
        ):
            return Watch({})
        trunk_ids = [row["run_id"] for row in self.experiments.trunk_rows]
        return Watch.of(self.histories, self.points, self.curve_law, trunk_ids)

    @cached_property
    def trunk_forecasts(self) -> dict[str, list[TrunkForecast]]:
        # The ledger of another metric has no place for forecasts of the loss.
        runs = forecast_runs(self.lineage) if self._options.settings.loss_name == "loss" else {}
        trunks = (row for row in self.experiments.trunk_rows if row["run_id"] in runs)
        return {row["run"]: forecasts_in(runs[row["run_id"]]) for row in trunks}

    @cached_property
    def history(self) -> History | None:
        if not (runs := {run.info.run_id: run for run in self.earlier_runs}):
            return None
        return History(
            [_publication(run) for run in runs.values()],
            self.lineage.download(self.earlier_runs[-1], LEDGER_FILE, read_ledger),
            cache(lambda run_id: self.lineage.download(runs[run_id], FIT_FILE, Fit.load)),
        )

    @cached_property
    def series(self) -> Series:
        return self.lineage.series_of(self.name)

    @cached_property
    def earlier_runs(self) -> list[Run]:
        """The analyses in which N, D and the loss meant what they mean now, oldest first."""
        return [run for run in self.series.history if run.data.params[keys.MEANING] == self.lineage.meaning]

    @cached_property
    def gives_a_law(self) -> bool:
        """Whether the points can be fitted. An analysis can fail for other reasons too."""
        try:
            fit_study(
                self.points_to_fit(self._options.settings), replace(self._options.settings, draws=_FEW_DRAWS)
            )
        except SlTrackerError:
            return False
        return True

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


def _publication(run: Run) -> Publication:
    time, warnings = run.info.end_time or run.info.start_time, run.data.tags.get(keys.WARNINGS, "")
    return Publication(run.info.run_id, time / 1000, DRIFT_OF_OPTIMUM in warnings)
