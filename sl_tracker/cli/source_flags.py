"""The flags that say where a law or its points come from, which are the same in every command."""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from sl_tracker.errors import InputError
from sl_tracker.fitting.fit_settings import COUNTS, RESIDUALS, FitSettings
from sl_tracker.laws.published import PUBLISHED

if TYPE_CHECKING:
    import pandas as pd

    from sl_tracker.fitting.result import Fit


def add_source_flags(
    parser: argparse.ArgumentParser, *, laws: bool = True, tables: bool = True, required: bool = True
) -> None:
    """Add the flags for points and for fitting.

    `laws` adds the laws that need no fit, and `tables` adds --csv.
    """
    group = parser.add_argument_group("source")
    source = group.add_mutually_exclusive_group(required=required)
    source.add_argument("--experiment", action="append", metavar="NAME", help="MLflow experiment; repeatable")
    if tables:
        source.add_argument("--csv", metavar="FILE", help="a table: CSV, TSV, xlsx, Parquet or JSON Lines")
    if laws:
        source.add_argument("--fit", metavar="FILE", help="a saved fit.json")
        source.add_argument("--published", choices=PUBLISHED, help="a law from the literature")
        source.add_argument("--coefficients", metavar="E=…,A=…,B=…,alpha=…,beta=…", help="a law typed in")
    parser.set_defaults(csv=None, fit=None, published=None, coefficients=None)
    group.add_argument("--tracking-uri", metavar="URI", help="default: $MLFLOW_TRACKING_URI")
    group.add_argument("--study", metavar="NAME", help="the study to use, where there are several")
    add_column_flag(group.add_argument)
    fitting = parser.add_argument_group("fitting")
    fitting.add_argument(
        "--law", metavar="NAME", help="default, chinchilla, tied, kaplan, coupled, params, tokens or flops"
    )
    fitting.add_argument("--count", choices=COUNTS, help="what N counts (default: params)")
    fitting.add_argument("--metric", metavar="NAME", help="fit this metric in place of the loss")
    fitting.add_argument("--ceiling", type=float, help="the metric's upper bound, when higher is better")
    fitting.add_argument(
        "--pin", action="append", metavar="NAME=VALUE", help="hold a coefficient; repeatable"
    )
    fitting.add_argument("--residuals", choices=RESIDUALS, help="default: log")
    fitting.add_argument("--draws", type=int, help=f"resamples (default: {FitSettings.draws})")
    fitting.add_argument("--seed", type=int, help=f"default: {FitSettings.seed}")


def add_column_flag(add: Callable[..., object]) -> None:
    """Add the flag that `columns_of` reads."""
    add(
        "--column",
        action="append",
        metavar="OURS=THEIRS",
        help="where to find params, tokens or loss; repeatable",
    )


def settings_of(args: argparse.Namespace) -> dict[str, Any]:
    """Give the fit's settings that were given as flags, and no others."""
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(FitSettings)}
    given["pin"] = args.pin and _numbers("--pin", ",".join(args.pin))
    return {name: value for name, value in given.items() if value is not None}


def columns_of(args: argparse.Namespace) -> dict[str, str] | None:
    return _pairs("--column", args.column) if args.column else None


def points_of(
    args: argparse.Namespace, settings: FitSettings, experiments: Sequence[str] | None
) -> "pd.DataFrame":
    """Read every study of these experiments, or of --csv if there are none."""
    columns = settings.columns(columns_of(args))
    if experiments:
        from sl_tracker.tracking.reading.experiments import Experiments

        return Experiments.read(experiments, args.tracking_uri, columns, settings.higher_is_better).points
    from sl_tracker.sources.tables import read_table

    return read_table(args.csv, columns, settings.higher_is_better)


def fit_of(args: argparse.Namespace) -> "Fit":
    """Fit the points that the flags name, or load the law that they name."""
    if args.experiment or args.csv:
        from sl_tracker.fitting.estimate import fit_study
        from sl_tracker.points.table import one_study

        settings = FitSettings(**settings_of(args))
        return fit_study(one_study(points_of(args, settings, args.experiment), args.study), settings)
    from sl_tracker.fitting.result import Fit

    refuse_fitting_flags(args, "this law is already fixed")
    if args.fit:
        return Fit.load(args.fit)
    if args.published:
        return Fit.published(args.published)
    given = _numbers("--coefficients", args.coefficients or "")
    if given.keys() - {"k"} != {"E", "A", "B", "alpha", "beta"}:
        raise InputError(f"a law needs E, A, B, alpha, beta and perhaps k, not {', '.join(given)}")
    return Fit.from_coefficients(**given)


def refuse_fitting_flags(args: argparse.Namespace, why: str) -> None:
    if ignored := [*settings_of(args), *(name for name in ("study", "column") if getattr(args, name))]:
        raise InputError(f"--{ignored[0]} applies when fitting --experiment or --csv; {why}")


def _pairs(flag: str, items: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items:
        name, _, value = (part.strip() for part in item.partition("="))
        if not name or not value or name in pairs:
            raise InputError(f"{flag} takes NAME=VALUE, each name once, not {item!r}")
        pairs[name] = value
    return pairs


def _numbers(flag: str, text: str) -> dict[str, float]:
    pairs = _pairs(flag, text.split(","))
    try:
        return {name: float(value) for name, value in pairs.items()}
    except ValueError:
        raise InputError(f"{flag} takes numbers, such as E=1.7,alpha=0.34, not {text!r}") from None
