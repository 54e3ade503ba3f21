"""The ledger scores each new point against the analysis published before it, and so detects drift.

It also scores what was forecast for a trunk while it ran. Those entries have `tokens_so_far`.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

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
_TRUNK_COLUMNS = [*_COLUMNS, "tokens_so_far"]

# The share of points that a true 95% interval misses.
_MISS_RATE = 0.05
# Sizes that are this close, as a share, may be one size that was rounded.
_SAME_SIZE = 0.05
# A point is the end that a trunk was forecast for if their tokens are this close, as a share.
SAME_TOKENS = 0.02
_SCALES = 10.0 ** np.arange(1, 9)

DRIFT_OF_POINTS, DRIFT_OF_OPTIMUM = "drift of points", "drift of the optimum"


class Publication(NamedTuple):
    analysis_id: str
    published_at: float
    optimum_drifted: bool = False


class TrunkForecast(NamedTuple):
    """The annealed loss that a running trunk was to reach after `tokens`. `made_at` is in seconds."""

    made_at: float
    tokens_so_far: float
    tokens: float
    loss: float
    low: float
    high: float


class History(NamedTuple):
    """A study's earlier analyses, oldest first, with the latest ledger and a way to load each fit."""

    publications: Sequence[Publication]
    ledger: pd.DataFrame
    load_fit: Callable[[str], Fit]

    def latest_fit(self) -> Fit:
        return self.load_fit(self.publications[-1].analysis_id)


class Results:
    """Losses with their sizes, in which to look a point up by its numbers. An import gives it a new id."""

    def __init__(self, rows: pd.DataFrame) -> None:
        self._sizes = rows[["params", "tokens"]].to_numpy(float)
        self._losses = rows["loss"].to_numpy(float)

    def at_size_of(self, point: Mapping[Any, Any]) -> np.ndarray:
        """Mark the results that have the point's N and D. A law in N alone has no D."""
        size = np.array([point["params"], point["tokens"]], float)
        return np.asarray(np.isclose(self._sizes, size, _SAME_SIZE, equal_nan=True).all(axis=1))

    def copies_of(self, point: Mapping[Any, Any]) -> np.ndarray:
        """Mark those whose loss is also the point's, or would be if one of the two were rounded."""
        marks = self.at_size_of(point)
        losses, loss = self._losses[marks, None], float(point["loss"])
        marks[marks] = (_rounds_to(losses, loss) | _rounds_to(loss, losses)).any(axis=1)
        return marks


def _rounds_to(exact: np.ndarray | float, rounded: np.ndarray | float) -> np.ndarray:
    """For each number of decimals, say whether `rounded` has no more, and is `exact` rounded or cut off."""
    digits = rounded * _SCALES
    is_short = np.abs(digits - np.round(digits)) < 1e-6
    is_near = np.abs(exact * _SCALES - digits) < 0.999
    # A loss that went through single precision keeps seven digits.
    return np.asarray((is_short & is_near) | np.isclose(exact, rounded, rtol=2e-7, atol=0))


def empty_ledger() -> pd.DataFrame:
    return pd.DataFrame(columns=_COLUMNS)


def of_laws(ledger: pd.DataFrame) -> pd.DataFrame:
    """Select the entries that were forecast from a point's size and tokens alone."""
    return ledger.loc[~_is_of_trunk(ledger), _COLUMNS] if len(ledger) else ledger


def of_trunks(ledger: pd.DataFrame) -> pd.DataFrame:
    """Select the entries that were forecast from part of a trunk's own curve."""
    return ledger[_is_of_trunk(ledger)]


def _is_of_trunk(ledger: pd.DataFrame) -> pd.Series:
    return ledger.reindex(columns=["tokens_so_far"])["tokens_so_far"].notna()


def new_trunk_entries(
    points: pd.DataFrame, forecasts: Mapping[str, Sequence[TrunkForecast]], ledger: pd.DataFrame
) -> pd.DataFrame:
    """Score each forecast whose point has arrived. `forecasts` are keyed by the trunk's `run`."""
    if not forecasts:
        return empty_ledger()
    rows, entries = usable(points), []
    rows = rows[rows["run"].isin(forecasts) & ~rows["run_id"].isin(of_trunks(ledger)["run_id"])]
    for point in rows[_OF_POINT].to_dict("records"):
        entries += [
            point
            | {"forecast": made.loss, "low": made.low, "high": made.high}
            | {"error": made.loss / point["loss"] - 1, "inside": made.low <= point["loss"] <= made.high}
            | {"analysis_id": "", "published_at": made.made_at, "tokens_so_far": made.tokens_so_far}
            for made in forecasts[point["run"]]
            if np.isfinite(made.loss) and abs(made.tokens / point["tokens"] - 1) <= SAME_TOKENS
        ]
    return pd.DataFrame(entries, columns=_TRUNK_COLUMNS)


def new_entries(points: pd.DataFrame, history: History) -> pd.DataFrame:
    """Score the usable points that the ledger does not have yet."""
    rows, (earlier, ledger, load_fit) = usable(points), history
    rows = rows[~rows["run_id"].isin(ledger["run_id"])].sort_values(["logged_at", "run_id"])
    # Publishers' clocks may disagree, so the order of publication outranks the times.
    times = np.maximum.accumulate([publication.published_at for publication in earlier])
    before = np.searchsorted(times, rows["logged_at"].fillna(0)) - 1
    entries = empty_ledger()
    for index in np.unique(before[before >= 0]):
        fit = load_fit(earlier[index].analysis_id)
        unseen = _unseen(rows[before == index], fit, join_ledgers(ledger, entries), points)
        entries = join_ledgers(entries, _scored(unseen, earlier[index], fit))
    return entries


def _unseen(rows: pd.DataFrame, fit: Fit, ledger: pd.DataFrame, points: pd.DataFrame) -> pd.DataFrame:
    """Select the rows whose result was not known, since only those can have been forecast.

    A row is known if it is a copy of an earlier result, or takes the place of one that was fitted or scored
    and has since been withdrawn. Another seed beside a run that still stands is new.
    """
    # A trainer's fast clock must not let a fit claim to have forecast a point that it was fitted to.
    rows = rows[~rows["run_id"].isin(usable(fit.points)["run_id"])]
    counted = join_ledgers(usable(fit.points), ledger)
    replaced = Results(counted[~counted["run_id"].isin(usable(points)["run_id"])])
    known, among_new = Results(join_ledgers(fit.points, ledger)), Results(rows)
    is_unseen = [
        not (
            replaced.at_size_of(row).any()
            or known.copies_of(row).any()
            or among_new.copies_of(row)[:at].any()
        )
        for at, row in enumerate(rows.to_dict("records"))
    ]
    return rows[np.array(is_unseen, bool)]


def _forecast(fit: Fit, rows: pd.DataFrame) -> pd.DataFrame:
    at = {name: rows.get(name, 0) for name in fit.settings.input_names}
    # Points without tokens feed a law in N, which ignores D.
    return fit.predict(rows["params"], rows["tokens"].fillna(1), at=at)


def _can_forecast(fit: Fit, row: pd.DataFrame) -> bool:
    """Tell whether a law said anything of a point. It did not if it held what the point varies."""
    try:
        _forecast(fit, row)
    except InputError:
        return False
    return True


def _scored(unseen: pd.DataFrame, publication: Publication, fit: Fit) -> pd.DataFrame:
    if fit.effects:
        unseen = unseen[
            np.array([_can_forecast(fit, unseen[at : at + 1]) for at in range(len(unseen))], bool)
        ]
    if unseen.empty:
        return empty_ledger()
    entries, forecast = unseen[_OF_POINT].reset_index(drop=True), _forecast(fit, unseen)
    return entries.assign(
        forecast=forecast["loss"],
        low=forecast["low"],
        high=forecast["high"],
        error=forecast["loss"] / entries["loss"] - 1,
        inside=entries["loss"].between(forecast["low"], forecast["high"]),
        reach_flops=forecast["reach_flops"],
        analysis_id=publication.analysis_id,
        published_at=publication.published_at,
    )


def join_ledgers(*ledgers: pd.DataFrame) -> pd.DataFrame:
    filled = [ledger for ledger in ledgers if len(ledger)]
    return pd.concat(filled, ignore_index=True) if filled else empty_ledger()


def track_record(ledger: pd.DataFrame) -> str:
    if ledger.empty:
        return "No point has arrived since the first analysis, so no forecast has been scored yet."
    kinds = {"before the point existed": of_laws(ledger), "while its trunk ran": of_trunks(ledger)}
    return " ".join(
        f"Forecasts made {when}: {rows['inside'].sum():,} of {len(rows):,} held within the 95% interval, "
        f"with a mean error of {rows['error'].abs().mean():.1%}."
        for when, rows in kinds.items()
        if len(rows)
    )


def write_ledger(ledger: pd.DataFrame, path: Path) -> None:
    # The trunks' entries stand apart, so that a release that does not know them cannot count them as drift.
    kinds = {"entries": to_plain(of_laws(ledger)), "trunk_entries": to_plain(of_trunks(ledger))}
    path.write_text(json.dumps({"format": _FORMAT, **kinds}), encoding="utf-8")


def read_ledger(path: Path) -> pd.DataFrame:
    try:
        stored = json.loads(path.read_bytes())
        version = stored["format"]
        if version == _FORMAT:
            kinds = (stored["entries"], _COLUMNS), (stored.get("trunk_entries", []), _TRUNK_COLUMNS)
            return join_ledgers(
                *(
                    pd.DataFrame([[entry[name] for name in names] for entry in entries], columns=names)
                    for entries, names in kinds
                )
            )
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path.name} is damaged ({error!r})") from None
    raise InputError(
        f"{path.name} has format {version!r}, and this release reads {_FORMAT}; upgrade sl-tracker"
    )


def standing_drift(
    ledger: pd.DataFrame, points: pd.DataFrame, fit: Fit, history: History, flops: float
) -> list[Diagnostic]:
    """Report drift for as long as its cause lasts, whichever analysis first saw it.

    `ledger` is that of `history` followed by the new entries. `points` are the study's, as its source gave
    them: one that the fit sets aside for missing by so much has not left the study.
    """
    present, earlier = usable(points), history.publications
    alerts = _standing_misses(ledger, present, history)
    # A move of the optimum stays news until the law that made it has forecast new points, and rightly.
    is_confirmed = len(ledger) > len(history.ledger) and not any(alert.serious for alert in alerts)
    steady = (each for each in reversed(earlier) if is_confirmed or not each.optimum_drifted)
    before = history.load_fit(next(steady, earlier[0]).analysis_id)
    if before.law.has_optimum and fit.law.has_optimum and _keeps_its_points(before, present):
        alerts += drift_of_optimum(before.optimum(flops), fit.optimum(flops))
    return alerts


def _still_there(rows: pd.DataFrame, present: pd.DataFrame) -> np.ndarray:
    """Mark the rows that are among the present points, themselves or as copies."""
    stands, results = rows["run_id"].isin(present["run_id"]).to_numpy(copy=True), Results(present)
    stands[~stands] = [results.copies_of(row).any() for row in rows[~stands].to_dict("records")]
    return stands


def _keeps_its_points(fit: Fit, present: pd.DataFrame) -> bool:
    """Whether most of a law's points remain. If not, it describes other runs, and cannot show drift."""
    return bool(_still_there(usable(fit.points), present).mean() > 0.5)


def _forecaster_stands(batch: pd.DataFrame, present: pd.DataFrame, history: History) -> bool:
    """Whether the law that made these forecasts still rests on the study's points."""
    analysis_id, published_at = batch[["analysis_id", "published_at"]].iloc[0]
    if any(each.analysis_id == analysis_id for each in history.publications):
        return _keeps_its_points(history.load_fit(analysis_id), present)
    # The analysis was deleted, so all that is known of its points is that they came before it.
    return bool((present["logged_at"] < published_at).any())


def _standing_misses(ledger: pd.DataFrame, present: pd.DataFrame, history: History) -> list[Diagnostic]:
    """Judge each analysis's forecasts together, newest first.

    Misses stand until their points leave the study, or those of the law that missed do, or as many later
    forecasts of runs as large have held.
    """
    entries, remarks = ledger[_still_there(ledger, present)].reset_index(drop=True), []
    for age, analysis_id in enumerate(reversed(entries["analysis_id"].unique())):
        batch = entries[entries["analysis_id"] == analysis_id]
        missed, later = batch[~batch["inside"].astype(bool)], entries.iloc[batch.index[-1] + 1 :]
        scale = "flops" if batch["flops"].notna().all() else "params"
        if (later["inside"].astype(bool) & (later[scale] >= missed[scale].min())).sum() >= len(missed):
            continue
        (alert,) = drift_of_points(batch)
        if (alert.serious or age == 0) and _forecaster_stands(batch, present, history):
            if alert.serious:
                return [alert]
            remarks.append(alert)
    return remarks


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
        "Check whether data, code or hyperparameters changed; if so, give the new runs a study of their own. "
        "If not, the law was wrong that far out, so trust its other forecasts less."
        if serious
        else "Chance explains that many; look again if it recurs."
    )
    return [Diagnostic(DRIFT_OF_POINTS, serious, finding, advice)]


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
    return [Diagnostic(DRIFT_OF_OPTIMUM, True, finding, "Revisit any plan made on the earlier analysis.")]
