"""The entry point: it picks the command, runs it, and turns our errors into messages.

The commands import what they need when they run, so that --help loads no heavy library.
"""

import argparse
import io
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sl_tracker.cli import jobs, questions, sync
from sl_tracker.errors import SlTrackerError
from sl_tracker.version import __version__


class Command(NamedTuple):
    summary: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int | None]


COMMANDS = {
    "demo": Command("train a small ladder of real models and analyze it", jobs.demo_flags, jobs.run_demo),
    "import": Command("bring results from a table into MLflow", jobs.import_flags, jobs.run_import),
    "fit": Command(
        "fit the law and write the analysis to MLflow or to a folder", jobs.fit_flags, jobs.run_fit
    ),
    "predict": Command(
        "forecast the loss or a score of a run", questions.predict_flags, questions.run_predict
    ),
    "plan": Command(
        "choose the run to launch for a budget or a goal", questions.plan_flags, questions.run_plan
    ),
    "suggest": Command(
        "design a ladder, or name the runs to do next", questions.suggest_flags, questions.run_suggest
    ),
    "compare": Command(
        "compare recipes by the compute they need", questions.compare_flags, questions.run_compare
    ),
    "refit": Command(
        "fit for a scheduler: acts only when the inputs changed", jobs.refit_flags, jobs.run_refit
    ),
    "sync": Command("upload what is left in the spool", sync.add_arguments, sync.run),
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sl-tracker", description="Scaling laws for MLflow.")
    parser.add_argument("--version", action="version", version=f"sl-tracker {__version__}")
    parsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        flags = parsers.add_parser(
            name, help=command.summary, description=command.summary, allow_abbrev=False
        )
        command.add_arguments(flags)
        flags.add_argument("--json", action="store_true", help="print one JSON object")
        flags.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe with a narrow encoding must not turn a finished answer into a traceback.
        sys.stdout.reconfigure(errors="replace")
    args = build_parser().parse_args(argv)
    if hasattr(args, "tracking_uri") and sys.stderr.isatty() and getattr(args, "experiment", True):
        # Importing MLflow takes two seconds, before any progress bar can start.
        print("Loading MLflow…", file=sys.stderr)
    try:
        return int(args.run(args) or 0)
    except (SlTrackerError, OSError) as error:
        print(f"sl-tracker: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
