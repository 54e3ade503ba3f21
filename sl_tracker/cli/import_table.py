"""sl-tracker import: bring results from a table into MLflow."""

import argparse

from sl_tracker.cli.output import emit
from sl_tracker.cli.sources import add_column_argument, columns_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a table: CSV, TSV, xlsx, Parquet or JSON Lines")
    parser.add_argument("--experiment", required=True, metavar="NAME", help="created if it does not exist")
    parser.add_argument("--tracking-uri", metavar="URI", help="default: $MLFLOW_TRACKING_URI")
    parser.add_argument("--study", metavar="NAME", help="the study of the rows that name none")
    add_column_argument(parser.add_argument)


def run(args: argparse.Namespace) -> None:
    from sl_tracker.tracking.importer import import_points

    imported = import_points(
        args.file, args.experiment, tracking_uri=args.tracking_uri, columns=columns_of(args), study=args.study
    )
    emit(args, vars(imported), str(imported))
