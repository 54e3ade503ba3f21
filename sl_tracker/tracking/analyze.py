"""`analyze` and `refit`: the pipeline with MLflow experiments as its source."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from sl_tracker.analysis.options import AnalysisOptions
from sl_tracker.analysis.outcomes import FAILED, WAITING, Outcome, Outcomes
from sl_tracker.analysis.pipeline import analyze_studies
from sl_tracker.analysis.study import chosen_studies
from sl_tracker.errors import SlTrackerError, TooFewPoints
from sl_tracker.fitting.fit_settings import FitSettings, Losses, Names
from sl_tracker.fitting.input_columns import with_inputs
from sl_tracker.planning.request import Amount
from sl_tracker.points.schema import FIRST_COLUMNS
from sl_tracker.report.folder import FolderOutput
from sl_tracker.tracking.address import resolve_uri
from sl_tracker.tracking.client import StoreError, all_runs, connect, find_experiment
from sl_tracker.tracking.publishing.publisher import MlflowOutput
from sl_tracker.tracking.reading.experiments import Experiments
from sl_tracker.tracking.reading.lineage import Lineage
from sl_tracker.tracking.reading.series import ConcurrentPublication
from sl_tracker.tracking.reading.tracked_study import TrackedStudy

# A job that loses a race reads the runs again, up to this many times. Only a crowd of jobs exhausts that.
_PASSES = 5
_FINE, _COULD_NOT_RUN, _NEEDS_A_LOOK = 0, 1, 3


def analyze(
    experiment: str | Sequence[str],
    *,
    tracking_uri: str | None = None,
    study: str | None = None,
    columns: Mapping[str, str] | None = None,
    flops: Amount | None = None,
    plan: Mapping[str, Any] | None = None,
    model: str | None = None,
    ui_url: str | None = None,
    out: str | os.PathLike[str] | None = None,
    law: str = "default",
    count: str = "params",
    metric: str = "loss",
    ceiling: float | None = None,
    pin: Mapping[str, float] | None = None,
    residuals: str = "log",
    draws: int = 1000,
    seed: int = 0,
    inputs: Names = (),
    mixture: Names = (),
    losses: Losses = None,
) -> Outcomes:
    """Fit each study of an experiment, and log its report as a run and its law as a registered model.

    To fit without writing anything, use `fit(load_points(experiment))`.

    Args:
        experiment: The name of one experiment, or of several to read as one. The analyses go to the first.
        tracking_uri, study, columns: What to read, as for `load_points`.
        flops: The budget to plan for. The default is about ten times the largest run.
        plan: Constraints and hardware for that plan, as keywords of `sl_tracker.plan`.
        model: The registered model's name. The default is EXPERIMENT-law. Unity Catalog needs
            CATALOG.SCHEMA.NAME.
        ui_url: The address of the MLflow UI, for the links in the report.
        out: A folder to write the analyses to. MLflow is then only read.
        law, count, metric, ceiling, pin, residuals, draws, seed: How to fit, as for `fit`.
        inputs, mixture, losses: What the law depends on beside N and D, and the losses to average, as for
            `fit`.

    Returns:
        An outcome for each study. With one study, its `fit`, `run_id` and `report` are at the top too.

    Raises:
        TooFewPoints: No study has enough points yet.
        InputError: There is no such experiment, or a setting is wrong.
        SlTrackerError: MLflow cannot be reached, or no study could be analyzed.

    Example:
        >>> result = sl_tracker.analyze("ladder", flops=1e18)
        >>> law, address = result.fit, result.report
    """
    further = FitSettings.further(inputs, mixture, losses)
    settings = FitSettings(law, count, metric, ceiling, pin or {}, residuals, draws, seed, *further)
    options = AnalysisOptions.parse(settings, study, columns, flops, plan, model, ui_url)
    return analyze_experiments(experiment, tracking_uri, options, out=out).require_one()


def analyze_experiments(
    names: str | Sequence[str],
    tracking_uri: str | None,
    options: AnalysisOptions,
    *,
    out: str | os.PathLike[str] | None = None,
    only_changed: bool = False,
    draw_later: bool = False,
) -> Outcomes:
    done: dict[str, Outcome] = {}
    for _ in range(_PASSES):
        try:
            experiments = Experiments.read(
                names, tracking_uri, options.mapping, options.settings.higher_is_better
            )
        except TooFewPoints:
            # `mlflow gc` may have removed every point of a law that is still on show.
            if out is None and (withdrawn := _withdraw_all(names, tracking_uri, options)).studies:
                return withdrawn
            raise
        experiments = replace(
            experiments, points=with_inputs(experiments.points, options.settings, options.columns)
        )
        lineage = Lineage(experiments, options)
        tables = chosen_studies(experiments.points, lineage.renamed(options.study))
        studies = [TrackedStudy(name, points, lineage) for name, points in tables.items()]
        output = (
            MlflowOutput(lineage, studies, only_changed, draw_later)
            if out is None
            else FolderOutput(out, studies)
        )
        outcomes = analyze_studies([study for study in studies if study.name not in done], options, output)
        done |= {
            name: each for name, each in outcomes.items() if not isinstance(each.error, ConcurrentPublication)
        }
        if tables.keys() <= done.keys():
            done = {name: done[name] for name in tables}
            if isinstance(output, MlflowOutput):
                return output.finish(done)
            return Outcomes(done, output.finish(done.values(), options))
    raise SlTrackerError(f"other jobs published first {_PASSES} times in a row; run fewer at once")


def _withdraw_all(names: str | Sequence[str], tracking_uri: str | None, options: AnalysisOptions) -> Outcomes:
    with connect(tracking_uri) as client:
        found = [find_experiment(client, name) for name in ([names] if isinstance(names, str) else names)]
        runs = {run.info.run_id: run for run in all_runs(client, [each.experiment_id for each in found])}
    no_points = pd.DataFrame(columns=[*FIRST_COLUMNS, "run_id", "experiment_id"], dtype=str)
    experiments = Experiments(resolve_uri(tracking_uri), found, runs, [], [], no_points)
    return MlflowOutput(Lineage(experiments, options), [], only_changed=True).finish({})


def refit(experiments: Sequence[str], tracking_uri: str | None, options: AnalysisOptions) -> Outcomes:
    """Analyze only the studies that changed.

    Too few points is no error here, but it is one if every study fails.
    """
    try:
        outcomes = analyze_experiments(experiments, tracking_uri, options, only_changed=True)
    except TooFewPoints as error:
        study = options.study or ""
        return Outcomes({study: Outcome(study, WAITING, error=error)})
    return outcomes.require_one() if all(outcome.status == FAILED for outcome in outcomes) else outcomes


def exit_code(outcomes: Outcomes) -> int:
    """Tell a scheduler whether the job could not run, or found something that needs a look."""
    if any(isinstance(outcome.error, StoreError) for outcome in outcomes):
        return _COULD_NOT_RUN
    return _NEEDS_A_LOOK if any(outcome.needs_a_look for outcome in outcomes) else _FINE
