"""sl-tracker demo: train a small ladder of real models and analyze it."""

import argparse
from pathlib import Path

from sl_tracker.cli.output import emit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="text to train on (default: Python's standard library)"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default="sl-tracker-demo",
        metavar="DIR",
        help="folder for the store and the report (default: %(default)s)",
    )
    parser.add_argument("--experiment", default="demo", metavar="NAME", help="default: %(default)s")
    parser.add_argument(
        "--tracking-uri", metavar="URI", help="default: $MLFLOW_TRACKING_URI, else a SQLite file in --out"
    )
    parser.add_argument(
        "--steps", type=int, default=3200, help="steps of the longest budget (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> None:
    from sl_tracker.demo.demo import run_demo

    demo = run_demo(
        folder=args.out,
        experiment=args.experiment,
        tracking_uri=args.tracking_uri,
        text=args.text,
        steps=args.steps,
    )
    emit(args, demo.record(), str(demo))
