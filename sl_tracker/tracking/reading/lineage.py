"""Decides which series of analyses each study continues.

Names cannot decide that. Users rename experiments, models and studies, and a study's name also changes when
another arrives. So a series belongs to the study that now holds most of the points of its last analysis.
A point that was imported again, and then deleted, still counts for the series that had it first.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from sl_tracker.analysis.ledger import Results
from sl_tracker.analysis.options import AnalysisOptions
from sl_tracker.analysis.study import MlflowUi, slug
from sl_tracker.credentials import public_uri, redact
from sl_tracker.errors import InputError, SlTrackerError
from sl_tracker.fitting.result import Fit
from sl_tracker.plain import digest
from sl_tracker.points.schema import CONDITIONS
from sl_tracker.points.table import usable
from sl_tracker.report.folder import FIT_FILE
from sl_tracker.tracking import keys
from sl_tracker.tracking.client import files_of
from sl_tracker.tracking.mlflow_internals import current_workspace
from sl_tracker.tracking.reading.experiments import Experiments, is_active
from sl_tracker.tracking.reading.registry import RegisteredLaw, is_unity_catalog
from sl_tracker.tracking.reading.series import (
    ConcurrentPublication,
    Series,
    is_filled,
    metric_of,
    order_of,
    runs_by_series,
    study_of,
)

T = TypeVar("T")

# An analysis names its points in one tag. Run ids are random, so the lowest are a fair sample of many.
_MOST_NAMED, _ID_LENGTH = 380, 12
# Version 0.1.0 did not record whether --model was given, so the form of the name has to tell.
_DEFAULT_NAME = re.compile(r"[\w-]+-law(\.[\w-]+)?")


def name_points(points: pd.DataFrame) -> str:
    """Give the tag by which an analysis names the points that fed its law."""
    return " ".join(sorted(usable(points)["run_id"].str[:_ID_LENGTH])[:_MOST_NAMED])


@dataclass(frozen=True)
class Whereabouts:
    """What has become of the points of an analysis.

    Attributes:
        total: How many points the analysis names.
        feeding: How many of them still feed a law, themselves or as copies, in each study.
        left_out: How many are deleted or left out, in each study.
        strangers: The studies that hold none of them, and are on other data, tokenizer or validation set.
        originals: The short ids of those that feed a law themselves.
        copies: The short ids of the copies that stand for the others.
    """

    total: int
    feeding: Counter[str]
    left_out: Counter[str]
    strangers: set[str]
    originals: set[str]
    copies: set[str]


class Lineage:
    """The series that some experiments held when they were read, matched to their studies."""

    def __init__(self, experiments: Experiments, options: AnalysisOptions) -> None:
        self.experiments, self.options = experiments, options
        self.experiment_ids = sorted(experiment.experiment_id for experiment in experiments.found)
        self.title = ", ".join(experiment.name for experiment in experiments.found)
        url = options.ui_url or (experiments.uri if experiments.uri.startswith("http") else "")
        self.ui = MlflowUi(public_uri(url), current_workspace())
        self._runs = runs_by_series(experiments.runs.values())
        self._whereabouts: dict[str, Whereabouts] = {}
        self._fitted: dict[str, pd.DataFrame] = {}

    @cached_property
    def meaning(self) -> str:
        """A digest of what `params`, `tokens` and `loss` stand for in this job."""
        settings, mapping = self.options.settings, self.options.mapping or {}
        # A column that is ignored changes no meaning, unless it held the FLOPs.
        mapped = {name: key for name, key in mapping.items() if key or name == "flops"}
        # A law that lacks an input cannot be held to its forecasts of runs that vary it.
        further = filter(None, [settings.input_names, settings.losses])
        return digest(mapped or None, settings.count, settings.ceiling, *further)

    @cached_property
    def stored(self) -> dict[str, Series]:
        """Every series by its id, including those of jobs with another metric or model."""
        found = {}
        with self.experiments.connect() as client:
            for key, runs in self._runs.items():
                if filled := sorted(filter(is_filled, runs.values()), key=order_of, reverse=True):
                    # Drafts and runs that the registry refused cannot lead to the model, so they go last.
                    filled.sort(
                        key=lambda run: (keys.UNREGISTERED in run.data.tags, run.info.status != "FINISHED")
                    )
                    name, ids = filled[0].data.tags[keys.MODEL], [run.info.run_id for run in filled]
                    found[key] = Series(key, runs, RegisteredLaw.find(client, name, ids))
        return found

    @cached_property
    def continued(self) -> dict[str, str]:
        """The id of the series that each study continues in this job. The strongest claims are met first."""
        claims = [
            (self._claim(series, study), series.id, study)
            for series in filter(self.is_of_this_job, self.stored.values())
            for study in self._claimed_studies(series)
        ]
        continued: dict[str, str] = {}
        for _, key, study in sorted(claims, reverse=True):
            if study not in continued and key not in continued.values():
                continued[study] = key
        return continued

    def _claimed_studies(self, series: Series) -> set[str]:
        where, name = self.whereabouts(last_run(series)), study_of(last_run(series))
        studies = ({*where.feeding, *where.left_out, name} & self.studies) - where.strangers
        # `--study A --model M` ties M to A for as long as anything else does.
        is_tied = self.options.model and self.options.study in studies
        return {str(self.options.study)} if is_tied else studies

    def _claim(self, series: Series, study: str) -> tuple[int, ...]:
        run = last_run(series)
        where = self.whereabouts(run)
        return (
            where.feeding[study] > 0 and not run.data.tags.get(keys.SUCCESSOR),
            where.feeding[study] - self._borrowed(series, study),
            study_of(run) == study,
            where.left_out[study],
            series.id == self._wanted_name(study, "."),
            run.info.start_time,
        )

    def _borrowed(self, series: Series, study: str) -> int:
        """Count the series' points in this study that are copies of points which an older series has lost."""
        where, claimed = self.whereabouts(last_run(series)), set[str]()
        for rival in filter(self.is_of_this_job, self.stored.values()):
            if _began(rival) < _began(series) and not last_run(rival).data.tags.get(keys.SUCCESSOR):
                claimed |= self.whereabouts(last_run(rival)).copies
        borrowed = self._short_ids.isin(claimed & (where.originals | where.copies))
        return int((self.experiments.points["study"][borrowed] == study).sum())

    def has_lost_its_model(self, series: Series) -> bool:
        """Whether someone has deleted the model version of the series' last analysis, or the whole model."""
        # Only the stored series was read before its model, so only it is sure to know each run's version.
        stored, run_id = self.stored.get(series.id), last_run(series).info.run_id
        if stored is None or stored.model.refusal or not (run := stored.runs.get(run_id)):
            return False
        was_registered = run.info.status == "FINISHED" and keys.UNREGISTERED not in run.data.tags
        return was_registered and not stored.version_of(run)

    def study_now(self, series: Series) -> str:
        """Give the study that a series is about, which may be gone, or continue another series."""
        if study := [study for study, key in self.continued.items() if key == series.id]:
            return study[0]
        feeding = self.whereabouts(last_run(series)).feeding
        return max(sorted(feeding), key=feeding.__getitem__, default=study_of(last_run(series)))

    def renamed(self, study: str | None) -> str | None:
        """Give today's name of the study that a job's settings ask for."""
        if study is None or study in self.studies:
            return study
        for name, key in self.continued.items():
            if any(study_of(run) == study for run in self.stored[key].history):
                return name
        return study

    def is_of_this_job(self, series: Series) -> bool:
        """Another model, metric or set of experiments has series of its own.

        A series that never got a model goes to any job that has none of its own for those points.
        """
        if self._is_named_by_this_job(series):
            return True
        runs = series.history or [last_run(series)]
        if not (self._has_this_table(series) and all(keys.UNREGISTERED in run.data.tags for run in runs)):
            return False
        studies = self.whereabouts(runs[-1]).feeding.keys()
        return not any(
            own.history and studies & self.whereabouts(last_run(own)).feeding.keys()
            for own in filter(self._is_named_by_this_job, self.stored.values())
        )

    def _has_this_table(self, series: Series) -> bool:
        is_same_metric = metric_of(last_run(series)) == self.options.settings.metric
        return is_same_metric and self.has_these_experiments(series)

    def _is_named_by_this_job(self, series: Series) -> bool:
        model, tags = self.options.model, [run.data.tags for run in series.runs.values()]
        if model is None:
            return self._has_this_table(series) and any(
                keys.CHOSEN_MODEL not in each if keys.SERIES in each else _DEFAULT_NAME.fullmatch(series.id)
                for each in tags
            )
        names = {series.model.name, *(each[keys.MODEL] for each in tags)}
        if self.options.study is None:
            names |= {name.rpartition(".")[0] for name in names}
        return model in names or any(each.get(keys.CHOSEN_MODEL) == self.choice for each in tags)

    @property
    def choice(self) -> str:
        """The job's --model, followed by any --study, which makes it the whole name."""
        model, study = self.options.model, self.options.study
        return "" if not model else model if study is None else f"{model} {study}"

    def has_these_experiments(self, series: Series) -> bool:
        return self.experiments_of(series) == set(self.experiment_ids)

    def experiments_of(self, series: Series) -> set[str]:
        run = last_run(series)
        if keys.EXPERIMENTS in run.data.tags:
            return set(run.data.tags[keys.EXPERIMENTS].split())
        linked = (
            each.experiment_id for each in self.experiments.found if keys.LATEST + series.id in each.tags
        )
        return {run.info.experiment_id, *linked, *usable(self._fitted_points(run))["experiment_id"]}

    def series_of(self, study: str) -> Series:
        """Give the series that the study continues, or a new one, with a model that it may publish to."""
        series = self.stored.get(self.continued.get(study, ""))
        with self.experiments.connect() as client:
            if series is None or not series.model.holds(series.runs):
                series = self._with_free_model(client, study, series)
            self._newest_stranger(client, series)
        return series

    def _with_free_model(self, client: MlflowClient, study: str, series: Series | None) -> Series:
        wanted = self._wanted_name(study, "-" if is_unity_catalog(client) else ".")
        wanted = wanted.lower() if is_unity_catalog(client) else wanted
        if series and not self.options.model and not series.model.refusal:
            wanted = series.model.name
        others = [other for other in self.stored.values() if other is not series]
        taken = {other.model.name: other for other in others if other.history}
        if wanted in taken and self.options.model and self.options.study is not None:
            raise InputError(
                f"the registered model {wanted!r} holds the law of the study "
                f"{self.study_now(taken[wanted])!r}; choose another with --model"
            )
        key = series.id if series else next(name for name in _numbered(wanted) if name not in self.stored)
        for name in (name for name in _numbered(wanted) if name not in taken):
            found = Series(key, self._runs.get(key, {}), RegisteredLaw.read(client, name))
            if found.model.is_foreign:
                raise InputError(
                    f"the registered model {name!r} is not a scaling law; choose another with --model"
                )
            # An experiment that used to have this one's name may still be publishing to that model.
            stranger = self._newest_stranger(client, found)
            if self.options.model or not (stranger and is_active(stranger)):
                break
        return found

    def _newest_stranger(self, client: MlflowClient, series: Series) -> Run | None:
        """Give the run of the model's newest version, if it is not one of this series."""
        run_id = series.model.versions[-1].run_id if series.model.versions else None
        if not run_id or (run_id in series.runs and is_filled(series.runs[run_id])):
            return None
        try:
            run = client.get_run(run_id)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "PERMISSION_DENIED"):
                raise
            return None
        seen = self.experiments.runs.get(run_id)
        # If that run was filled in after our read, it may have seen points that we have not.
        is_new = is_filled(run) and is_active(run) and not (seen and is_filled(seen))
        if is_new and run.info.experiment_id in self.experiment_ids:
            raise ConcurrentPublication
        return run

    def _wanted_name(self, study: str, separator: str) -> str:
        if self.options.model and self.options.study is not None:
            return self.options.model
        names, metric = sorted(each.name for each in self.experiments.found), self.options.settings.metric
        name = self.options.model or f"{slug(*names)}-{'law' if metric == 'loss' else slug(metric) + '-law'}"
        return f"{name}{separator}{slug(study)}" if study else name

    def whereabouts(self, run: Run) -> Whereabouts:
        """Find the points of an analysis among today's."""
        if run.info.run_id not in self._whereabouts:
            named = run.data.tags.get(keys.POINTS)
            ids = set((name_points(self._fitted_points(run)) if named is None else named).split())
            rows = self.experiments.points[self._short_ids.isin(ids)]
            gone = rows[rows["left_out"] != ""]
            originals, copies = usable(rows), self._copies_of(gone)
            feeding = Counter([*originals["study"], *copies["study"]])
            strangers = self._studies_unlike(gone) - feeding.keys()
            held = (set(each["run_id"].str[:_ID_LENGTH]) for each in (originals, copies))
            where = Whereabouts(len(ids), feeding, Counter(gone["study"]), strangers, *held)
            self._whereabouts[run.info.run_id] = where
        return self._whereabouts[run.info.run_id]

    def _studies_unlike(self, gone: pd.DataFrame) -> set[str]:
        """Runs that are left out split no study, so another corpus can take the name that they had."""
        feeding, unlike = usable(self.experiments.points), set()
        for name in {key for column in CONDITIONS for key in (column.name, column.fact)} & set(gone):
            if known := set(gone[name].dropna()) - {""}:
                unlike |= set(feeding["study"][~feeding[name].fillna("").isin([*known, ""])])
        return unlike

    def _copies_of(self, gone: pd.DataFrame) -> pd.DataFrame:
        """Points that were imported again, perhaps rounded, are still the same points."""
        if gone.empty:
            return gone
        feeding = usable(self.experiments.points)
        results, times = Results(feeding), feeding["logged_at"].to_numpy()
        matches = (results.copies_of(row) & (times > row["logged_at"]) for row in gone.to_dict("records"))
        return feeding.iloc[[int(marks.argmax()) for marks in matches if marks.any()]]

    @cached_property
    def _short_ids(self) -> "pd.Series[str]":
        return self.experiments.points["run_id"].str[:_ID_LENGTH]

    @cached_property
    def studies(self) -> set[str]:
        return set(self.experiments.points["study"])

    def _fitted_points(self, run: Run) -> pd.DataFrame:
        """The points of an analysis of version 0.1.0, which has them only in its fit file."""
        if run.info.run_id not in self._fitted:
            # If the file is lost, the study's name decides, and the study's own analysis reports the loss.
            self._fitted[run.info.run_id] = self.experiments.points.iloc[:0]
            with suppress(SlTrackerError):
                self._fitted[run.info.run_id] = self.download(run, FIT_FILE, Fit.load).points
        return self._fitted[run.info.run_id]

    def download(self, run: Run, name: str, read: Callable[[Path], T]) -> T:
        """Read one file of an earlier analysis."""
        with (
            TemporaryDirectory() as folder,
            self.experiments.connect() as client,
            files_of(client, run) as files,
        ):
            try:
                files.download_artifacts(name, folder)
                return read(Path(folder, name))
            except (InputError, MlflowException, OSError) as error:
                # Going on without the file would drop the track record in silence.
                raise SlTrackerError(
                    f"cannot read {name} of the earlier analysis {run.info.run_id} "
                    f"({redact(str(error), client.tracking_uri)[:300]}). If it is lost for good, "
                    "delete that run in MLflow, and the next analysis goes on from the one before it"
                ) from None


def last_run(series: Series) -> Run:
    """The analysis that tells what a stored series is about. A draft or a deleted one will do."""
    return (series.history or sorted(filter(is_filled, series.runs.values()), key=order_of))[-1]


def _began(series: Series) -> int:
    return int(min(run.info.start_time for run in series.runs.values()))


def _numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name}-{number}" for number in count(2))
