"""The one pipeline. It takes studies from any source, analyzes each, and hands the analyses to an output."""

import logging
from collections.abc import Collection
from typing import Protocol

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.forecasts import target_flops
from sl_tracker.analysis.ledger import (
    empty_ledger,
    join_ledgers,
    new_entries,
    new_trunk_entries,
    of_laws,
    of_trunks,
    standing_drift,
)
from sl_tracker.analysis.options import AnalysisOptions
from sl_tracker.analysis.outcomes import ANALYZED, FAILED, WAITING, Outcome
from sl_tracker.analysis.study import Study
from sl_tracker.errors import SlTrackerError, TooFewPoints
from sl_tracker.fitting.estimate import fit_study
from sl_tracker.points.table import without_estimates
from sl_tracker.progress import progress


class Output(Protocol):
    """Where analyses go: a folder, or MLflow."""

    def unchanged(self, study: str) -> Outcome | None:
        """Give the study's outcome if what was written earlier is still current."""

    def write(self, analysis: Analysis, outcome: Outcome) -> Outcome:
        """Write the analysis, and give the outcome with its location filled in."""


def analyze_study(study: Study, options: AnalysisOptions) -> Analysis:
    """Fit one study, score earlier forecasts of its new points, and work out all that is said of it."""
    fit = fit_study(study.points_to_fit(options.settings), options.settings)
    flops = target_flops(fit, options.flops, options.plan)
    previous, ledger, scored, alerts = None, empty_ledger(), empty_ledger(), study.watch.alerts
    if history := study.history:
        scored, history = of_trunks(history.ledger), history._replace(ledger=of_laws(history.ledger))
        entries = new_entries(without_estimates(fit.points), history)
        previous, ledger = history.latest_fit(), join_ledgers(history.ledger, entries)
        alerts += standing_drift(ledger, study.points, fit, history, flops)
    ledger = join_ledgers(ledger, scored, new_trunk_entries(study.points, study.trunk_forecasts, scored))
    return Analysis(
        fit,
        budget=flops,
        request=options.plan,
        previous=previous,
        alerts=alerts,
        curves=study.histories,
        ledger=ledger,
        watch=study.watch.table,
        watch_ahead=study.watch.futures,
        title=study.title,
        ui=study.ui,
        curve_law=study.curve_law,
    )


def analyze_studies(
    studies: Collection[Study], options: AnalysisOptions, output: Output
) -> dict[str, Outcome]:
    """Analyze and write each study. Whatever goes wrong with one, the others are still analyzed."""
    outcomes = {}
    for study in progress(studies, "Analyzing studies"):
        try:
            outcomes[study.name] = output.unchanged(study.name) or _analyze_and_write(study, options, output)
        except Exception as error:
            if not isinstance(error, SlTrackerError | OSError):
                logging.getLogger("sl_tracker").exception("The analysis of study %r broke", study.name)
            outcomes[study.name] = Outcome(study.name, FAILED, error=error, needs_a_look=True)
    return outcomes


def _analyze_and_write(study: Study, options: AnalysisOptions, output: Output) -> Outcome:
    watch = tuple(study.watch.statuses.values())
    try:
        analysis = analyze_study(study, options)
        serious = any(warning.serious for warning in analysis.verdict.warnings)
    except TooFewPoints as error:
        return Outcome(
            study.name, WAITING, error=error, watch=watch, needs_a_look=bool(study.watch.off_track)
        )
    return output.write(analysis, Outcome(study.name, ANALYZED, analysis, watch=watch, needs_a_look=serious))
