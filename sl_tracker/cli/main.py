"""Entry point: picks the command, runs it, and turns our errors into messages."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module

from sl_tracker import __version__
from sl_tracker.errors import SlTrackerError

# Each module offers add_arguments(parser) and run(args), and is loaded only when its command is named.
COMMANDS = {
    "demo": ("demo", "train a small ladder of real models and analyze it"),
    "import": ("import_table", "bring results from a table into MLflow"),
    "fit": ("fit", "fit the law and write the analysis to MLflow or to a folder"),
    "predict": ("predict", "forecast the loss or a score of a run"),
    "plan": ("plan", "choose the run to launch for a budget or a goal"),
    "suggest": ("suggest", "design a ladder, or name the runs to do next"),
    "compare": ("compare", "compare recipes by the compute they need"),
    "refit": ("refit", "fit for a scheduler: acts only when the inputs changed"),
    "sync": ("sync", "upload what is left in the spool"),
}


def build_parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sl-tracker", description="Scaling laws for MLflow.")
    parser.add_argument("--version", action="version", version=f"sl-tracker {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == chosen:
            module = import_module(f"sl_tracker.cli.{module_name}")
            module.add_arguments(command)
            command.add_argument("--json", action="store_true", help="print one JSON object")
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe with a narrow encoding must not turn a finished answer into a traceback.
        sys.stdout.reconfigure(errors="replace")
    args = build_parser(argv[0] if argv else None).parse_args(argv)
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
