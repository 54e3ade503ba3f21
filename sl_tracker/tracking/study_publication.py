"""Publishes the analysis of a study that runs itself, through the same pipeline as `refit`."""

from collections.abc import Collection
from dataclasses import replace
from importlib import import_module

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.options import AnalysisOptions
from sl_tracker.analysis.outcomes import ANALYZED, Outcome
from sl_tracker.errors import TooFewPoints
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.input_columns import with_inputs
from sl_tracker.points.table import one_study
from sl_tracker.tracking.analyze import analyze_experiments
from sl_tracker.tracking.client import connect
from sl_tracker.tracking.publishing.publisher import add_drawings
from sl_tracker.tracking.reading.experiments import Experiments
from sl_tracker.tracking.reading.lineage import Lineage
from sl_tracker.tracking.reading.tracked_study import TrackedStudy


def load_publisher() -> None:
    """Import what only publishing needs, which takes half a second, at a time when no job waits for it."""
    for name in ("mlflow.pyfunc", "scipy.special"):
        import_module(name)


def publish_study(
    uri: str,
    experiment: str,
    run_ids: Collection[str],
    flops: float | None,
    settings: FitSettings,
    draw_later: bool,
) -> Outcome:
    """Analyze the study that these points belong to, with a plan for `flops`, unless nothing has changed.

    Either way the outcome holds the analysis that is now on show. With `draw_later` it is published sooner,
    and `draw_report` completes it.
    """
    experiments = Experiments.read(experiment, uri, None, higher_is_better=False)
    # The points may have a study that their script named, or one that was split by its data set.
    points = with_inputs(experiments.points, settings, None)
    names = points.loc[points["run_id"].isin(run_ids), "study"]
    if names.empty:
        raise TooFewPoints("none of its points is in MLflow")
    name = str(names.mode()[0])
    options = AnalysisOptions(settings, study=name, flops=flops)
    outcome = analyze_experiments(experiment, uri, options, only_changed=True, draw_later=draw_later)[name]
    if outcome.error is not None:
        raise outcome.error
    if outcome.analysis is not None:
        return outcome
    # The analysis may be another driver's, and newer than what was read above.
    experiments = Experiments.read(experiment, uri, None, higher_is_better=False)
    experiments = replace(experiments, points=with_inputs(experiments.points, settings, None))
    history = TrackedStudy(name, one_study(experiments.points, name), Lineage(experiments, options)).history
    assert history is not None
    return replace(outcome, analysis=Analysis(history.latest_fit(), flops, ledger=history.ledger))


def draw_report(uri: str, outcome: Outcome) -> None:
    """Add the figures and the report to an analysis, unless it was another driver that published it."""
    if outcome.status == ANALYZED:
        assert outcome.run_id is not None and outcome.analysis is not None
        with connect(uri) as client:
            add_drawings(client, outcome.run_id, outcome.analysis)
