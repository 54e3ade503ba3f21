"""The fit file: JSON that holds the law, its draws and the points behind it."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.fitting.backtests import COLUMNS
from sl_tracker.fitting.cost import Cost
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.settings import Settings
from sl_tracker.fitting.surface import BENDS, Surface
from sl_tracker.laws.forms import law_named
from sl_tracker.limits import MAX_FIT_FILE_BYTES
from sl_tracker.plain import to_plain

FORMAT = "sl-tracker-fit"
VERSION = 1


def write_fit(fit: Fit, path: str | os.PathLike[str]) -> None:
    surface = fit.surface
    record = {
        "format": FORMAT,
        "version": VERSION,
        "formula": fit.formula,
        "coefficients": fit.coefficients,
        "errors": fit.errors,
        "objective": fit.objective,
        "settings": fit.settings,
        "cost": surface.cost,
        "frontier": surface.frontier,
        "draws": {
            "coefficients": {name: values[1:] for name, values in surface.coefficients.items()},
            "bends": dict(zip(BENDS, surface.bends[:, 1:], strict=True)),
        },
        "diagnostics": fit.diagnostics,
        "backtests": fit.backtests.to_dict("list"),
        "points": fit.points.astype(object).where(fit.points.notna(), None).to_dict("list"),
    }
    # Renamed into place, so that a reader never sees half a file and a failure keeps the old one.
    partial = Path(f"{os.fspath(path)}.{os.getpid()}.partial")
    try:
        partial.write_text(json.dumps(to_plain(record), allow_nan=False), encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_fit(path: str | os.PathLike[str]) -> Fit:
    file = Path(path)
    if not file.is_file():
        raise InputError(f"there is no fit file {file}")
    if file.stat().st_size > MAX_FIT_FILE_BYTES:
        raise InputError(f"{file} is larger than a fit file may be ({MAX_FIT_FILE_BYTES // 2**20} MB)")
    try:
        record = json.loads(file.read_bytes())
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            raise InputError("it is JSON of another kind; use the fit.json of an analysis")
        if record["version"] > VERSION:
            raise InputError(f"it has version {record['version']}, and this release reads {VERSION}; upgrade")
        return _from_record(record)
    except InputError as error:
        raise InputError(f"cannot open {file} as a fit: {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise InputError(
            f"cannot open {file} as a fit: it is damaged ({error!r}); fit the points again"
        ) from None


def _from_record(record: dict[str, Any]) -> Fit:
    settings, draws = Settings(**record["settings"]), record["draws"]
    law = law_named(settings.law)
    rows = [[record["coefficients"][name], *draws["coefficients"][name]] for name in law.coefficients]
    numbers = np.array([*rows, *([0, *draws["bends"][name]] for name in BENDS)], dtype=float)
    cost = Cost(**{name: float(value) for name, value in record["cost"].items()})
    frontier = float(record["frontier"])
    if not (np.isfinite(numbers).all() and frontier > 0 and cost.smallest > 0):
        raise ValueError("a number is missing or out of range")
    coefficients = dict(zip(law.coefficients, numbers, strict=False))
    points = pd.DataFrame(record["points"]).astype(
        dict.fromkeys(("params", "tokens", "flops", "loss"), float)
    )
    fit = Fit(
        settings,
        Surface(law, coefficients, cost, numbers[len(rows) :], frontier),
        pd.DataFrame(record["backtests"])[list(COLUMNS)].astype(dict.fromkeys(COLUMNS[3:], float)),
        float(np.array(record["objective"], dtype=float)),
        points.astype(dict.fromkeys(("study", "run", "left_out"), str)),
        [Diagnostic(**found) for found in record["diagnostics"]],
    )
    if not all((values > 0).all() for values in (*fit.sample.variables.values(), fit.sample.loss)):
        raise ValueError("a point has no size or no loss")
    return fit
