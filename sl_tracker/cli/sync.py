"""sl-tracker sync: upload what is left in the spool."""

import argparse
import os
import sys
from dataclasses import asdict

from sl_tracker.cli.output import emit
from sl_tracker.tracking.spool.files import stand_in_home


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--spool",
        metavar="DIR",
        help="the spool's folder (default: $SL_TRACKER_SPOOL, else ~/.local/state/sl-tracker/spool)",
    )
    parser.add_argument(
        "--tracking-uri", metavar="URI", help="send everything to this store, not to the trainer's"
    )
    parser.add_argument(
        "--workspace", metavar="NAME", help="send everything to this workspace ('' is the server's default)"
    )


def run(args: argparse.Namespace) -> int:
    os.environ.update(stand_in_home())
    # This loads MLflow, which takes seconds that `--help` should not.
    from sl_tracker.tracking.spool.sync import sync

    synced = sync(args.spool, tracking_uri=args.tracking_uri, workspace=args.workspace)
    emit(args, asdict(synced), str(synced))
    for problem in synced.problems:
        print(f"sl-tracker: {problem}", file=sys.stderr)
    return 1 if synced.problems else 0
