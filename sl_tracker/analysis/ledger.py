"""The ledger of forecasts: each new point scored against the analysis published before it existed."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.fitting.result import Fit
from sl_tracker.plain import to_plain
from sl_tracker.points.table import usable

FORMAT = 1
_OF_POINT = ["name", "run", "run_id", "experiment_id", "params", "tokens", "flops", "loss"]
COLUMNS = [
    *_OF_POINT,
    *("forecast", "low", "high", "error", "inside", "reach_flops", "analysis_id", "published_at"),
]


class Publication(NamedTuple):
    analysis_id: str
    published_at: float


def empty_ledger() -> pd.DataFrame:
    return pd.DataFrame(columns=COLUMNS)


def new_entries(
    points: pd.DataFrame, ledger: pd.DataFrame, earlier: Sequence[Publication], fit_of: Callable[[str], Fit]
) -> pd.DataFrame:
    """Score the usable points that the ledger lacks. `earlier` is oldest first; `fit_of` loads one's fit."""
    rows = usable(points)
    rows = rows[~rows["run_id"].isin(ledger["run_id"])].sort_values(["logged_at", "run_id"])
    # Publishers' clocks may disagree, so the order of publication outranks the times.
    times = np.maximum.accumulate([publication.published_at for publication in earlier])
    before = np.searchsorted(times, rows["logged_at"].fillna(0)) - 1
    entries = [
        _scored(rows[before == index], earlier[index], fit_of(earlier[index].analysis_id))
        for index in np.unique(before[before >= 0])
    ]
    return joined(*entries)


def _scored(points: pd.DataFrame, publication: Publication, fit: Fit) -> pd.DataFrame:
    # A trainer's fast clock must not let a fit claim to have forecast a point that it was fitted to.
    unseen = points[~points["run_id"].isin(usable(fit.points)["run_id"])]
    if unseen.empty:
        return empty_ledger()
    entries = unseen[_OF_POINT].reset_index(drop=True)
    forecast = fit.predict(entries["params"], entries["tokens"])
    return entries.assign(
        forecast=forecast["loss"],
        low=forecast["low"],
        high=forecast["high"],
        error=forecast["loss"] / entries["loss"] - 1,
        inside=entries["loss"].between(forecast["low"], forecast["high"]),
        reach_flops=forecast["reach_flops"],
        **publication._asdict(),
    )


def joined(*ledgers: pd.DataFrame) -> pd.DataFrame:
    filled = [ledger for ledger in ledgers if len(ledger)]
    return pd.concat(filled, ignore_index=True) if filled else empty_ledger()


def track_record(ledger: pd.DataFrame) -> str:
    if ledger.empty:
        return "No point has arrived since the first analysis, so no forecast has been scored yet."
    return (
        f"Forecasts made before the point existed: {ledger['inside'].sum():,} of {len(ledger):,} held within "
        f"the 95% interval, with a mean error of {ledger['error'].abs().mean():.1%}."
    )


def write_ledger(ledger: pd.DataFrame, path: Path) -> None:
    path.write_text(json.dumps({"format": FORMAT, "entries": to_plain(ledger)}), encoding="utf-8")


def read_ledger(path: Path) -> pd.DataFrame:
    try:
        stored = json.loads(path.read_bytes())
        version = stored["format"]
        if version == FORMAT:
            return pd.DataFrame(
                [[entry[name] for name in COLUMNS] for entry in stored["entries"]], columns=COLUMNS
            )
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path.name} is damaged ({error!r})") from None
    raise InputError(
        f"{path.name} has format {version!r}, and this release reads {FORMAT}; upgrade sl-tracker"
    )
