"""Turns the flags that every command shares into the fit's settings, the points or the law."""

import argparse
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from sl_tracker.cli.flags import FITTING, values_of
from sl_tracker.errors import InputError
from sl_tracker.fitting.fit_settings import FitSettings

if TYPE_CHECKING:
    import pandas as pd

    from sl_tracker.curves.law import CurveLaw
    from sl_tracker.fitting.result import Fit


def settings_of(args: argparse.Namespace) -> dict[str, Any]:
    """Give the fit's settings that were given as flags, and no others."""
    given = values_of(args, FITTING)
    if args.losses:
        weighted = (each if "=" in each else f"{each}=1" for each in args.losses)
        given["losses"] = _numbers("--losses", ",".join(weighted))
    return given | ({"pin": _numbers("--pin", ",".join(args.pin))} if args.pin else {})


def columns_of(args: argparse.Namespace) -> dict[str, str] | None:
    """Give --column and --ignore as one mapping, in which an ignored column maps to ""."""
    ignored = dict.fromkeys(vars(args).get("ignore") or (), "")
    return ignored | _pairs("--column", args.column or []) or None


class Read(NamedTuple):
    """The points of every study, and a way to read the curves of one of them."""

    points: "pd.DataFrame"
    curves_of: "Callable[[str], pd.DataFrame]"


def read_source(args: argparse.Namespace, settings: FitSettings, experiments: Sequence[str] | None) -> Read:
    """Read these experiments, or --csv if there are none."""
    from sl_tracker.fitting.input_columns import with_inputs

    columns = settings.columns(columns_of(args))
    if experiments:
        from sl_tracker.tracking.reading.experiments import Experiments
        from sl_tracker.tracking.reading.histories import MOST_CURVES, read_histories

        found = Experiments.read(experiments, args.tracking_uri, columns, settings.higher_is_better)
        read = Read(found.points, partial(read_histories, found, limit=MOST_CURVES))
    else:
        from sl_tracker.sources.reading import Reading

        reading = Reading(args.csv, columns, settings.higher_is_better, args.run_table)
        read = Read(reading.points, reading.curves_of)
    return read._replace(points=with_inputs(read.points, settings, columns_of(args)))


def fit_of(args: argparse.Namespace) -> "Fit":
    """Fit the points that the flags name, or load the law that they name."""
    return laws_of(args)[0]


def laws_of(args: argparse.Namespace) -> "tuple[Fit, Callable[[], CurveLaw | None]]":
    """Give that law, and a way to fit the curves that came with its points."""
    if not (args.experiment or args.csv):
        return _fixed_law(args), lambda: None
    from sl_tracker.curves.estimates import add_estimates, wants_estimates
    from sl_tracker.curves.of_study import curve_law_of
    from sl_tracker.fitting.estimate import fit_study
    from sl_tracker.points.table import one_study

    settings = FitSettings(**settings_of(args))
    read = read_source(args, settings, args.experiment)
    points = one_study(read.points, args.study)
    curves = cache(lambda: read.curves_of(points["study"].iloc[0]))
    curve_law = cache(lambda: curve_law_of(curves(), points))
    if wants_estimates(points, settings):
        return fit_study(add_estimates(points, curves(), curve_law(), settings), settings), curve_law
    return fit_study(points, settings), curve_law


def _fixed_law(args: argparse.Namespace) -> "Fit":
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
    if ignored := [
        *settings_of(args),
        *(name for name in ("study", "column", "ignore") if vars(args).get(name)),
    ]:
        raise InputError(
            f"--{ignored[0].replace('inputs', 'input')} applies when fitting --experiment or --csv; {why}"
        )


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
