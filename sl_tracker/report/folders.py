"""Analyses of a table, one for each study, written to folders or only returned."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pandas as pd

from sl_tracker.analysis.analysis import Analysis, build_analysis
from sl_tracker.analysis.names import slug
from sl_tracker.analysis.options import Options
from sl_tracker.analysis.outcome import ANALYZED, Outcome, Outcomes, attempt, chosen_studies
from sl_tracker.fitting.forecast import fit
from sl_tracker.points.table import read_points, usable
from sl_tracker.progress import progress


def analyze_table(file: str, options: Options) -> Outcomes:
    table = read_points(file, columns=options.mapping, higher_is_better=options.settings.higher_is_better)
    studies = chosen_studies(table, options.study)

    def analyze(points: pd.DataFrame) -> Outcome:
        law = fit(points, **asdict(options.settings))
        analysis = build_analysis(law, flops=options.flops, request=options.plan, title=Path(file).name)
        return in_folder(analysis, options, studies)

    steps = progress(studies.items(), "Analyzing studies")
    return Outcomes({name: attempt(name, partial(analyze, rows)) for name, rows in steps})


def in_folder(analysis: Analysis, options: Options, studies: Mapping[str, pd.DataFrame]) -> Outcome:
    """Several studies get a folder each under `options.out`."""
    study, report = analysis.fit.study, None
    if options.out is not None:
        # Late, because matplotlib would double the time of a fit that is only printed.
        from sl_tracker.report.bundle import write_analysis

        several = sum(len(usable(rows)) > 0 for rows in studies.values()) > 1
        folder = Path(options.out, slug(study) if several else "")
        report = str(write_analysis(analysis, folder).absolute())
    serious = any(warning.serious for warning in analysis.verdict.warnings)
    return Outcome(study, ANALYZED, analysis, report=report, needs_a_look=serious)
