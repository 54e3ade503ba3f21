"""The fit file: JSON that holds the law, its draws and the points behind it. docs/formats.md describes it."""

import json
import os
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from sl_tracker.effects.effects import Effects
from sl_tracker.errors import InputError
from sl_tracker.fitting.backtests import BACKTEST_COLUMNS
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.surface import PERTURBATIONS, Surface, TokenCost
from sl_tracker.laws.forms import FamilyLaw, Law, law_named
from sl_tracker.limits import MAX_FIT_FILE_BYTES
from sl_tracker.plain import to_plain
from sl_tracker.points.origins import with_origins
from sl_tracker.points.table import usable

AnyFit = TypeVar("AnyFit", bound=FittedLaw)

_FORMAT = "sl-tracker-fit"
_VERSION = 2


def write_fit(fit: FittedLaw, path: str | os.PathLike[str]) -> None:
    surface = fit.surface
    record = {
        "format": _FORMAT,
        "version": _VERSION,
        "formula": fit.formula,
        "coefficients": fit.coefficients,
        "chance_level": getattr(fit.law, "chance_level", None),
        "small_runs": getattr(fit.law, "small_runs", None),
        "errors": fit.errors,
        "objective": fit.objective,
        "settings": fit.settings,
        "cost": surface.cost,
        "frontier": surface.frontier,
        "draws": {
            "coefficients": {name: values[1:] for name, values in surface.coefficients.items()},
            "bends": dict(zip(PERTURBATIONS, surface.perturbations[:, 1:], strict=True)),
        },
        "effects": fit.effects and fit.effects.record(),
        "columns": fit.columns,
        "diagnostics": fit.diagnostics,
        "backtests": fit.backtests.to_dict("list"),
        "points": fit.points.astype(object).where(fit.points.notna(), None).to_dict("list"),
    }
    # The file is renamed into place, so that a reader never sees half of it and a failure keeps the old one.
    unfinished = Path(f"{os.fspath(path)}.{os.getpid()}.partial")
    try:
        unfinished.write_text(json.dumps(to_plain(record), allow_nan=False), encoding="utf-8")
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def read_fit(path: str | os.PathLike[str], kind: type[AnyFit]) -> AnyFit:
    file = Path(path)
    if not file.is_file():
        raise InputError(f"there is no fit file {file}")
    if file.stat().st_size > MAX_FIT_FILE_BYTES:
        raise InputError(f"{file} is larger than a fit file may be ({MAX_FIT_FILE_BYTES // 2**20} MB)")
    try:
        record = json.loads(file.read_bytes())
        if not isinstance(record, dict) or record.get("format") != _FORMAT:
            raise InputError("it is JSON of another kind; use the fit.json of an analysis")
        if record["version"] > _VERSION:
            raise InputError(
                f"it has version {record['version']}, and this release reads {_VERSION}; upgrade"
            )
        return _from_record(record, kind)
    except InputError as error:
        raise InputError(f"cannot open {file} as a fit: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise InputError(
            f"cannot open {file} as a fit: it is damaged ({error!r}); fit the points again"
        ) from None


def _from_record(record: dict[str, Any], kind: type[AnyFit]) -> AnyFit:
    settings, draws = FitSettings(**record["settings"]), record["draws"]
    law = _law_of(record, settings)
    rows = [[record["coefficients"][name], *draws["coefficients"][name]] for name in law.coefficients]
    numbers = np.array([*rows, *([0, *draws["bends"][name]] for name in PERTURBATIONS)], dtype=float)
    cost = TokenCost(**{name: float(value) for name, value in record["cost"].items()})
    frontier = float(record["frontier"])
    if not (np.isfinite(numbers).all() and frontier > 0 and cost.smallest > 0):
        raise ValueError("a number is missing or out of range")
    coefficients = dict(zip(law.coefficients, numbers, strict=False))
    points = pd.DataFrame(record["points"]).astype(
        dict.fromkeys(("params", "tokens", "flops", "loss"), float)
    )
    points = points.astype(dict.fromkeys(("study", "run", "left_out"), str))
    sample = Sample.of(usable(points))
    if not all((values > 0).all() for values in (sample.params, sample.tokens, sample.flops, sample.loss)):
        raise ValueError("a point has no size or no loss")
    return kind(
        settings,
        Surface(law, coefficients, cost, numbers[len(rows) :], frontier),
        with_origins(points, record.get("columns", {})),
        pd.DataFrame(record["backtests"])[list(BACKTEST_COLUMNS)].astype(
            dict.fromkeys(BACKTEST_COLUMNS[3:], float)
        ),
        float(np.array(record["objective"], dtype=float)),
        partial(list, [Diagnostic(**found) for found in record["diagnostics"]]),
        Effects.from_record(record["effects"]) if settings.input_names else None,
    )


def _law_of(record: dict[str, Any], settings: FitSettings) -> Law:
    law = law_named(settings.law)
    if record["version"] == 1 or not isinstance(law, FamilyLaw):
        return law
    level, small_runs = record["chance_level"], record["small_runs"]
    if not (level is None or 0 < level < np.inf) or not all(0 <= each < np.inf for each in small_runs):
        raise ValueError("a number is missing or out of range")
    return law.starting_at(level).with_small_runs(*small_runs)
