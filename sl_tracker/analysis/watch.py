"""Checks a running trunk's losses against what smaller trunks predict at the same token counts.

Two forecasts bound each evaluation. The level forecast catches a run that was wrong from the start. The pace
forecast, of the drop since an earlier evaluation, cancels whatever is peculiar to the run's shape and seed.
It is therefore much narrower, and catches a run that goes wrong midway.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.numerics import Array, LeastSquares, evenly_spaced, t_multiplier
from sl_tracker.points.sizes import format_size
from sl_tracker.points.table import usable

_WATCH_COLUMNS = ["run", "name", "run_id", "experiment_id", "params", "tokens", "loss"]

MIN_SIZES = 3
# A scheduled job checks many times, so each check needs far fewer false alarms than one in twenty.
_CONFIDENCE = 0.99
# Log loss is taken to be linear in N^-exponent. The middle exponent gives the forecast, and the other two
# show how much that choice matters.
_EXPONENTS = (0.15, 0.3, 0.45)
# No band is narrower than the wobble of a constant-rate trunk between evaluations.
_NOISE = 0.01
# Pace is measured from the last sound evaluation at no more than this share of the tokens.
_LOOKBACK = 0.8
MAX_EVALUATIONS = 300


@dataclass(frozen=True)
class Watch:
    """The evaluations of each running trunk with their expected band, by run id."""

    bands: Mapping[str, pd.DataFrame]

    @classmethod
    def of(cls, curves: pd.DataFrame, points: pd.DataFrame) -> "Watch":
        """Watch the curves that are `running`. Each of the others is used up to its `steady_until` tokens."""
        # A trunk whose branches were all left out, such as the loser of a sweep, is not compared with.
        branched = points.loc[~points["run_id"].isin(curves["run_id"]), "run"]
        others = curves[~curves["run"].isin(set(branched) - set(usable(points)["run"]))]
        others = others[others["tokens"] <= others["steady_until"]]
        running = curves.loc[curves["running"], _WATCH_COLUMNS].groupby("run_id")
        return cls({str(run_id): expected_band(rows, others) for run_id, rows in running})

    @cached_property
    def statuses(self) -> dict[str, Diagnostic]:
        return {run_id: trunk_status(rows) for run_id, rows in self.bands.items()}

    @property
    def table(self) -> pd.DataFrame:
        """Every evaluation with its band, and the `status` that its trunk has now."""
        tables = [rows.assign(status=self.statuses[run_id].name) for run_id, rows in self.bands.items()]
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()

    @property
    def alerts(self) -> list[Diagnostic]:
        """The statuses of the trunks that are outside their band, on either side."""
        return [self.statuses[run_id] for run_id, rows in self.bands.items() if rows["off_track"].iloc[-1]]

    @property
    def off_track(self) -> list[str]:
        """The ids of the trunks that are doing worse than they should."""
        return [run_id for run_id, status in self.statuses.items() if status.serious]


def expected_band(trunk: pd.DataFrame, others: pd.DataFrame) -> pd.DataFrame:
    """Add `expected`, `low`, `high` and `off_track` to a trunk's evaluations.

    The band is NaN where unknown.
    """
    rows = _thinned(trunk)
    size = float(rows["params"].iloc[-1])
    tokens = rows["tokens"].to_numpy(float)
    own = np.log(rows["loss"].where(rows["loss"] > 0).to_numpy(float))
    sizes, logs = _at_tokens(others[others["params"] < size], tokens)
    expected, low, high = np.full((3, len(rows)), np.nan)
    has_ladder = len(np.unique(sizes)) >= MIN_SIZES
    for now in range(len(rows)):
        expected[now], margin = _extrapolate(sizes, logs[:, now], size)
        low[now], high[now] = expected[now] - margin, expected[now] + margin
        sound = np.flatnonzero((tokens <= _LOOKBACK * tokens[now]) & (own <= high))
        if sound.size and has_ladder:
            then = sound[-1]
            changes = logs[:, now] - logs[:, then]
            change, margin = _extrapolate(sizes, changes, size)
            # Where the pace forecast is vague, or the smaller trunks have ended, the loss should at least not
            # rise.
            climb = np.fmax.reduce(changes, initial=0) + 2 * _NOISE
            high[now] = np.fmin(high[now], own[then] + np.fmin(change + margin, climb))
    # A trunk that runs below the band would otherwise pull the pace limit down with it.
    high = np.where(high < low, expected, high)
    # One evaluation outside the band is a spike; two in a row are a trend.
    above, below = _twice(own > high), _twice(own < low)
    return rows.assign(
        expected=np.exp(np.minimum(expected, high)),
        low=np.exp(low),
        high=np.exp(high),
        off_track=above | below | ~np.isfinite(own),
    )


def trunk_status(followed: pd.DataFrame) -> Diagnostic:
    """Say where a trunk stands at its latest evaluation. It is serious if it does worse than it should."""
    last = followed.to_dict("records")[-1]
    state = f"{last['name']} is at loss {last['loss']:.4g} after {format_size(last['tokens'])} tokens"
    limit = "the smaller trunks predict" if np.isfinite(last["expected"]) else "its own earlier losses allow"
    if not last["off_track"]:
        # A loss that merely does not rise can raise an alarm when it does, but is no sign of health.
        if np.isnan(last["expected"]):
            needs = f"It can be judged once trunks of {MIN_SIZES} smaller sizes have seen as many tokens."
            return Diagnostic("not judged", False, f"{state}.", needs)
        if not last["low"] <= last["loss"] <= last["high"]:
            finding = f"{state}, outside the {last['low']:.4g} to {last['high']:.4g} that {limit}."
            return Diagnostic("not judged", False, finding, "That may be a spike; the next evaluation tells.")
        return Diagnostic(
            "on track", False, f"{state}; {limit} at most {last['high']:.4g}.", "Nothing to do yet."
        )
    if last["loss"] < last["low"]:
        return Diagnostic(
            "ahead of track",
            False,
            f"{state}, but {limit} at least {last['low']:.4g}.",
            "Unless its decay has begun, check that validation data has not leaked into training.",
        )
    return Diagnostic(
        "off track",
        True,
        f"{state}, but {limit} at most {last['high']:.4g}." if last["loss"] > last["high"] else f"{state}.",
        "Check its learning rate, data and latest restart before paying for more steps.",
    )


def _thinned(trunk: pd.DataFrame) -> pd.DataFrame:
    """Keep a bounded number of evaluations, always including the latest two."""
    rows = trunk[trunk["tokens"] > 0].sort_values("tokens")
    spread = evenly_spaced(len(rows) - 1, MAX_EVALUATIONS)
    return rows.iloc[np.union1d(spread, [len(rows) - 1])].reset_index(drop=True)


def _at_tokens(curves: pd.DataFrame, tokens: Array) -> tuple[Array, Array]:
    """Give each trunk's size, and its log loss at those token counts, which is NaN outside its own span."""
    sound = curves[(curves["tokens"] > 0) & (curves["loss"] > 0) & np.isfinite(curves["loss"])]
    trunks = [rows for _, rows in sound.sort_values("tokens").groupby("run")]
    logs = [
        np.interp(np.log(tokens), np.log(rows["tokens"]), np.log(rows["loss"]), left=np.nan, right=np.nan)
        for rows in trunks
    ]
    return np.array([rows["params"].iloc[0] for rows in trunks]), np.reshape(logs, (len(trunks), len(tokens)))


def _extrapolate(sizes: Array, values: Array, size: float) -> tuple[float, float]:
    """Give the value at `size` and the half-width of its prediction interval."""
    known = np.isfinite(values)
    sizes, values = sizes[known], values[known]
    if len(np.unique(sizes)) < MIN_SIZES:
        return np.nan, np.nan
    # Small models stray further from any law, and say less about a large one.
    weights = sizes / sizes.max()
    x = (sizes / size) ** -np.array(_EXPONENTS)[:, None]
    lines, here = LeastSquares(x[..., None], values, weights), np.ones((len(_EXPONENTS), 1))
    forecasts = lines.predict(here)
    sampling = t_multiplier(lines.freedom, _CONFIDENCE) * lines.prediction_error(here)[1]
    return float(forecasts[1]), math.hypot(sampling, np.ptp(forecasts) / 2, _NOISE)


def _twice(outside: np.ndarray) -> np.ndarray:
    return np.append(False, outside[1:] & outside[:-1])
