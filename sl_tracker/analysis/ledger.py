"""The ledger scores each new point against the analysis published before it, and so detects drift."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.result import Fit, Optimum
from sl_tracker.plain import to_plain
from sl_tracker.points.sizes import format_size
from sl_tracker.points.table import usable

_FORMAT = 1
_OF_POINT = ["name", "run", "run_id", "experiment_id", "params", "tokens", "flops", "loss"]
_COLUMNS = [
    *_OF_POINT,
    *("forecast", "low", "high", "error", "inside", "reach_flops", "analysis_id", "published_at"),
]

# The share of points that a true 95% interval misses.
_MISS_RATE = 0.05


class Publication(NamedTuple):
    analysis_id: str
    published_at: float


class History(NamedTuple):
    """A study's earlier analyses, oldest first, with the latest ledger and a way to load each fit."""

    publications: Sequence[Publication]
    ledger: pd.DataFrame
    load_fit: Callable[[str], Fit]

    def latest_fit(self) -> Fit:
        return self.load_fit(self.publications[-1].analysis_id)


def empty_ledger() -> pd.DataFrame:
    return pd.DataFrame(columns=_COLUMNS)


def new_entries(points: pd.DataFrame, history: History) -> pd.DataFrame:
    """Score the usable points that the ledger does not have yet."""
    rows, (earlier, ledger, load_fit) = usable(points), history
    rows = rows[~rows["run_id"].isin(ledger["run_id"])].sort_values(["logged_at", "run_id"])
    # Publishers' clocks may disagree, so the order of publication outranks the times.
    times = np.maximum.accumulate([publication.published_at for publication in earlier])
    before = np.searchsorted(times, rows["logged_at"].fillna(0)) - 1
    entries = [
        _scored(rows[before == index], earlier[index], load_fit(earlier[index].analysis_id))
        for index in np.unique(before[before >= 0])
    ]
    return join_ledgers(*entries)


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


def join_ledgers(*ledgers: pd.DataFrame) -> pd.DataFrame:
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
    path.write_text(json.dumps({"format": _FORMAT, "entries": to_plain(ledger)}), encoding="utf-8")


def read_ledger(path: Path) -> pd.DataFrame:
    try:
        stored = json.loads(path.read_bytes())
        version = stored["format"]
        if version == _FORMAT:
            return pd.DataFrame(
                [[entry[name] for name in _COLUMNS] for entry in stored["entries"]], columns=_COLUMNS
            )
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path.name} is damaged ({error!r})") from None
    raise InputError(
        f"{path.name} has format {version!r}, and this release reads {_FORMAT}; upgrade sl-tracker"
    )


def drift_of_points(entries: pd.DataFrame) -> list[Diagnostic]:
    """Report the new entries that missed their intervals. It is serious if chance does not explain them."""
    missed = entries[~entries["inside"].astype(bool)]
    if missed.empty:
        return []
    edge = missed["high"].where(missed["loss"] > missed["high"], missed["low"])
    half_widths = (missed["loss"] - missed["forecast"]) / (edge - missed["forecast"])
    from scipy.special import bdtrc  # Most analyses have no miss, and SciPy is slow to import.

    # One miss out of one has a chance of exactly 5%, and the margin makes it count.
    too_many = bdtrc(len(missed) - 1, len(entries), _MISS_RATE) < _MISS_RATE * 1.001
    serious = bool(too_many or half_widths.max() > 2)
    worst = missed.to_dict("records")[half_widths.argmax()]
    finding = (
        f"{len(missed):,} of {len(entries):,} new points fell outside the interval forecast for them. "
        f"The furthest, {worst['name']}, reached {worst['loss']:.4g} "
        f"against {worst['low']:.4g} to {worst['high']:.4g}."
    )
    advice = (
        "Check whether data, code or hyperparameters changed; if so, give the new runs a study of their own."
        if serious
        else "Chance explains that many; look again if it recurs."
    )
    return [Diagnostic("drift of points", serious, finding, advice)]


def drift_of_optimum(before: Optimum, now: Optimum) -> list[Diagnostic]:
    """Report a best size that has left its earlier interval, at the same budget."""
    # Noise-free points give intervals of no width, and a move of 1% changes no plan.
    if before.params_low / 1.01 <= now.params <= before.params_high * 1.01:
        return []
    finding = (
        f"The best size for {now.flops:.3g} FLOPs moved from {format_size(before.params)} to "
        f"{format_size(now.params)}, outside its earlier interval of {format_size(before.params_low)} to "
        f"{format_size(before.params_high)}."
    )
    return [
        Diagnostic("drift of the optimum", True, finding, "Revisit any plan made on the earlier analysis.")
    ]
