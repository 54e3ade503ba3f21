"""The entry point: it picks the command, runs it, and turns our errors into messages.

The commands import what they need when they run, so that --help loads no heavy library.
"""

import argparse
import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

from sl_tracker.cli import flags
from sl_tracker.errors import SlTrackerError
from sl_tracker.version import __version__


class Command(NamedTuple):
    summary: str
    # This module of the package `cli` holds the function run_COMMAND.
    module: str
    sections: flags.Sections


COMMANDS = {
    "demo": Command("run a small study of real models", "jobs", flags.DEMO),
    "run": Command("run a whole study, from a budget to a checked forecast", "study_file", flags.RUN),
    "import": Command("bring results from a table or from logs into MLflow", "jobs", flags.IMPORT),
    "fit": Command("fit the law and write the analysis to MLflow or to a folder", "jobs", flags.FIT),
    "predict": Command("forecast the loss or a score of a run", "questions", flags.PREDICT),
    "plan": Command("choose the run to launch for a budget or a goal", "questions", flags.PLAN),
    "suggest": Command("design a ladder, or name the runs to do next", "questions", flags.SUGGEST),
    "compare": Command("compare recipes by the compute they need", "questions", flags.COMPARE),
    "refit": Command("fit for a scheduler: acts only when the inputs changed", "jobs", flags.REFIT),
    "sync": Command("upload what is left in the spool", "jobs", flags.SYNC),
}
# The other commands need no source, or can take it from a settings file.
_NEED_A_SOURCE = ("predict", "plan", "compare")
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sl-tracker", description="Scaling laws for MLflow.")
    parser.add_argument("--version", action="version", version=f"sl-tracker {__version__}")
    parsers = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, command in COMMANDS.items():
        sub = parsers.add_parser(name, help=command.summary, description=command.summary, allow_abbrev=False)
        flags.add_flags(sub, command.sections, needs_source=name in _NEED_A_SOURCE)
        sub.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        # The process is ours. Loading MLflow and reading runs make millions of objects that stay, and
        # searching them for garbage, again and again and once more at exit, took a quarter of the time.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe with a narrow encoding must not turn a finished answer into a traceback.
        sys.stdout.reconfigure(errors="replace")
    args = build_parser().parse_args(argv)
    from sl_tracker.tracking.spool.files import stand_in_home

    os.environ.update(stand_in_home())
    module = import_module(f"sl_tracker.cli.{COMMANDS[args.command].module}")
    if hasattr(args, "tracking_uri") and sys.stderr.isatty() and getattr(args, "experiment", True):
        # Importing MLflow takes two seconds, before any progress bar can start.
        print("Loading MLflow…", file=sys.stderr)
    try:
        if vars(args).get("run_table") and args.command != "import" and not args.csv:
            raise SlTrackerError("--run-table describes logs; name them with --logs")
        return int(getattr(module, f"run_{args.command}")(args) or 0)
    except (SlTrackerError, OSError) as error:
        print(f"sl-tracker: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
