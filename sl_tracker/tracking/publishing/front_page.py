"""What an experiment's page shows: one link for each study, and an overview if there are several."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from time import time_ns

from mlflow import MlflowClient
from mlflow.entities import Experiment, Param, Run
from mlflow.exceptions import MlflowException

from sl_tracker.analysis.outcomes import Outcome
from sl_tracker.analysis.study import MlflowUi
from sl_tracker.comparison.recipes import small_recipes
from sl_tracker.errors import SlTrackerError
from sl_tracker.fitting.result import Fit
from sl_tracker.plain import digest
from sl_tracker.report.folder import FIT_FILE, REPORT_FILE
from sl_tracker.report.overview import OVERVIEW_FILE, ListedStudy, render_overview
from sl_tracker.tracking import keys
from sl_tracker.tracking.client import end_run, files_of
from sl_tracker.tracking.publishing.descriptions import (
    address_of,
    analysis_link,
    caveat_of,
    describe_experiment,
    overview_link,
)
from sl_tracker.tracking.reading.experiments import is_active
from sl_tracker.tracking.reading.lineage import Lineage
from sl_tracker.tracking.reading.registry import RegisteredLaw
from sl_tracker.tracking.reading.series import Series, analysis_runs, metric_of, runs_by_series, study_of


def newest_by_study(lineage: Lineage, all_series: Iterable[Series]) -> dict[tuple[str, str], Series]:
    """Of the series for each study and metric, keep the one that was last published to.

    One whose model has been deleted, as after a trial, gives way to any other.
    """

    def rank(series: Series) -> tuple[bool, int]:
        return not lineage.has_lost_its_model(series), series.history[-1].info.start_time

    shown = (s for s in all_series if s.history and not s.history[-1].data.tags.get(keys.SUCCESSOR))
    newest = {}
    for series in sorted(shown, key=rank):
        run = series.history[-1]
        study = lineage.study_now(series) if run.info.run_id in lineage.experiments.runs else study_of(run)
        if study in lineage.whereabouts(run).strangers:
            study = f"{study} ({series.model.name})"
        newest[study, metric_of(run)] = series
    return newest


def link_experiments(
    client: MlflowClient, lineage: Lineage, all_series: Sequence[Series], overviews: Sequence[Run]
) -> None:
    """Bring the links in each experiment's description up to date, writing nothing if they are."""
    found, ids = lineage.experiments.found, lineage.experiment_ids

    def described(experiment: Experiment, every: Iterable[Series]) -> str:
        here = [
            each
            for each in every
            if each.history and experiment.experiment_id in lineage.experiments_of(each)
        ]
        shown = [(each.history[-1], each.model.name) for each in newest_by_study(lineage, here).values()]
        # The UI shows only the first line, so a study that needs a look goes first.
        shown.sort(key=lambda each: (*_urgency(each[0]), study_of(each[0]), each[1]))
        links = [analysis_link(*each) for each in shown]
        links += [overview_link(run, OVERVIEW_FILE) for run in overviews]
        return describe_experiment(experiment.tags.get(keys.NOTE, ""), links, ids)

    if all(described(each, all_series) == each.tags.get(keys.NOTE, "") for each in found):
        return
    # While the laws were being fitted, another job may have published, and someone may have typed.
    models = {series.id: series.model for series in all_series}
    fresh = [
        Series(key, runs, models.get(key, RegisteredLaw(key)))
        for key, runs in runs_by_series(analysis_runs(client, ids)).items()
    ]
    for experiment in map(client.get_experiment, ids):
        if (note := described(experiment, fresh)) != experiment.tags.get(keys.NOTE, ""):
            client.set_experiment_tag(experiment.experiment_id, keys.NOTE, note)


def _urgency(run: Run) -> tuple[bool, bool]:
    return keys.WITHDRAWN not in run.data.tags, not caveat_of(run)


def publish_overview(
    client: MlflowClient,
    lineage: Lineage,
    all_series: Sequence[Series],
    outcomes: Mapping[str, Outcome],
    ui: MlflowUi,
) -> tuple[Run | None, list[Run]]:
    """Keep the overview of this job's studies current. Give its run, and the runs of all overviews.

    One run holds the page for as long as one study has a law, and another has a law or can borrow its shape.
    It is deleted when that is no longer so.
    """
    metric, experiments = lineage.options.settings.metric, " ".join(lineage.experiment_ids)
    runs = sorted(filter(is_active, lineage.experiments.runs.values()), key=lambda run: run.info.run_id)
    overviews = [run for run in runs if run.data.tags.get(keys.KIND) == keys.OVERVIEW]
    own = [
        run for run in overviews if (metric_of(run), run.data.tags[keys.EXPERIMENTS]) == (metric, experiments)
    ]
    others = [run for run in overviews if run not in own]
    ours = [series for series in all_series if series.history and lineage.has_these_experiments(series)]
    latest = {
        study: series.history[-1]
        for (study, its_metric), series in sorted(newest_by_study(lineage, ours).items())
        if its_metric == metric
    }
    with_law = [study for study, run in latest.items() if keys.WITHDRAWN not in run.data.tags]
    points = lineage.experiments.points
    small = small_recipes(points[~points["study"].isin(with_law)], lineage.options.settings)
    has_several = bool(with_law) and len(with_law) + len(small) > 1
    for spare in own[has_several:]:
        with suppress(MlflowException):  # This user may not be allowed to delete.
            client.delete_run(spare.info.run_id)
    if not has_several:
        return None, others
    shown = {study: (run.info.run_id, caveat_of(run)) for study, run in latest.items()}
    state = digest(shown, *((study, each.sample.inputs, each.loss) for study, each in small.items()))
    run = own[0] if own else None
    if run is None or run.data.tags.get(keys.SHOWN) != state:
        listed = [_listed(lineage, study, each, outcomes.get(study), ui) for study, each in latest.items()]
        if all(study.fit is None for study in listed):
            return None, others
        page = render_overview(listed, lineage.options, lineage.title, small)
        run = _upload(client, lineage, run, page, state)
    return run, sorted([run, *others], key=metric_of)


def _listed(lineage: Lineage, study: str, run: Run, outcome: Outcome | None, ui: MlflowUi) -> ListedStudy:
    link = ui.run_url(run.info.experiment_id, run.info.run_id, REPORT_FILE)
    if keys.WITHDRAWN in run.data.tags:
        return ListedStudy(study, None, link, problem=caveat_of(run))
    if outcome and outcome.analysis:
        return ListedStudy.of(outcome, link)
    warnings = [caveat_of(run)] if keys.WARNINGS in run.data.tags else []
    try:
        return ListedStudy(study, lineage.download(run, FIT_FILE, Fit.load), link, warnings)
    except SlTrackerError as error:
        return ListedStudy(study, None, link, problem=str(error))


def _upload(client: MlflowClient, lineage: Lineage, run: Run | None, page: str, state: str) -> Run:
    metric = lineage.options.settings.metric
    if run is None:
        tags = keys.marks(keys.OVERVIEW) | {keys.EXPERIMENTS: " ".join(lineage.experiment_ids)}
        name = "Overview of all studies" if metric == "loss" else f"Overview of {metric}"
        run = client.create_run(lineage.experiments.found[0].experiment_id, tags=tags, run_name=name)
    run_id = run.info.run_id
    client.log_batch(run_id, params=[Param(keys.FACT + "metric", metric)], synchronous=True)
    with TemporaryDirectory() as folder, files_of(client, run) as files:
        Path(folder, OVERVIEW_FILE).write_text(page, encoding="utf-8")
        files.log_artifacts(folder)
    client.set_tag(
        run_id, keys.NOTE, f"[Open the overview]({address_of(run, OVERVIEW_FILE)})", synchronous=True
    )
    end_run(client, run_id, "FINISHED", time_ns() // 10**6)
    client.set_tag(run_id, keys.SHOWN, state, synchronous=True)
    return client.get_run(run_id)
