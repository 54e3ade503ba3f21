"""`sl-tracker fit`."""

import argparse

from sl_tracker.cli.job import add_job_arguments, job_of
from sl_tracker.cli.output import emit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, tables=True)
    parser.add_argument("--out", metavar="DIR", help="write the analysis to this folder, and not to MLflow")


def run(args: argparse.Namespace) -> int:
    from sl_tracker.analysis.outcome import FAILED

    job = job_of(args)
    if args.csv:
        from sl_tracker.report.folders import analyze_table

        outcomes = analyze_table(args.csv, job.options)
    else:
        from sl_tracker.tracking.analyze import analyze_experiments

        outcomes = analyze_experiments(job.experiments, job.tracking_uri, job.options, only_changed=False)
    emit(args, outcomes.require_one().record(), str(outcomes))
    return int(any(outcome.status == FAILED for outcome in outcomes))
