"""`sl-tracker compare`."""

import argparse
from typing import TYPE_CHECKING

from sl_tracker.cli.output import emit
from sl_tracker.cli.sources import add_source_arguments, load_points, settings_of

if TYPE_CHECKING:
    import pandas as pd


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--baseline", metavar="STUDY", help="the study to measure against (default: the first)"
    )
    parser.add_argument("--studies", nargs="+", metavar="STUDY", help="those to compare (default: all)")
    parser.add_argument(
        "--flops", nargs="+", metavar="C", help="budgets (default: those that the data covers)"
    )
    add_source_arguments(parser, laws=False)


def run(args: argparse.Namespace) -> None:
    from sl_tracker.planning.compare import compare

    given = {name: getattr(args, name) for name in ("baseline", "studies", "study", "flops")}
    choices = {name: value for name, value in given.items() if value is not None}
    result = compare(_points(args), **choices, **settings_of(args))
    emit(args, vars(result), str(result))


def _points(args: argparse.Namespace) -> "pd.DataFrame":
    """Where the runs name no two studies, each experiment is one."""
    import pandas as pd

    if not args.experiment:
        return load_points(args)
    tables = {
        name: load_points(argparse.Namespace(**vars(args) | {"experiment": [name]}))
        for name in args.experiment
    }
    points = pd.concat(tables.values())
    if points["study"].nunique() > 1:
        return points
    return pd.concat(table.assign(study=name) for name, table in tables.items())
