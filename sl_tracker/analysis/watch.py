"""Is the big run on track? A trunk's losses beside what smaller trunks predict at the same token counts.

Two forecasts bound each evaluation. The level forecast catches a run that was wrong from the start. The pace
forecast, of the drop since an earlier evaluation, cancels whatever is peculiar to the run's shape and seed,
so it is much narrower and catches a run that goes wrong midway.
"""

import numpy as np
import pandas as pd

from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.laws.forms import Array
from sl_tracker.points.sizes import format_size

MIN_SIZES = 3
# A job looks again and again, so each look must be wrong far less often than one time in twenty.
CONFIDENCE = 0.99
# Log loss is taken as linear in N^-exponent. The middle one forecasts; the others say what that choice costs.
EXPONENTS = (0.15, 0.3, 0.45)
# No band is narrower than the wobble of a constant-rate trunk between evaluations.
NOISE = 0.01
# Pace is measured from the last sound evaluation at no more than this share of the tokens.
LOOKBACK = 0.8
MAX_EVALUATIONS = 300


def follow(trunk: pd.DataFrame, others: pd.DataFrame) -> pd.DataFrame:
    """The trunk's evaluations with `expected`, `low`, `high` and `off_track`; NaN where unknown."""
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
        sound = np.flatnonzero((tokens <= LOOKBACK * tokens[now]) & (own <= high))
        if sound.size and has_ladder:
            then = sound[-1]
            changes = logs[:, now] - logs[:, then]
            change, margin = _extrapolate(sizes, changes, size)
            # Where that forecast is vague, or the smaller trunks have ended, loss still should not climb.
            climb = np.fmax.reduce(changes, initial=0) + 2 * NOISE
            high[now] = np.fmin(high[now], own[then] + np.fmin(change + margin, climb))
    # A trunk running below the band drags its pace ceiling down with it.
    high = np.where(high < low, expected, high)
    # One evaluation outside the band is a spike; two in a row are a trend.
    above, below = _twice(own > high), _twice(own < low)
    return rows.assign(
        expected=np.exp(np.minimum(expected, high)),
        low=np.exp(low),
        high=np.exp(high),
        off_track=above | below | ~np.isfinite(own),
    )


def standing(followed: pd.DataFrame) -> Diagnostic:
    """Where a followed trunk stands at its latest evaluation. Serious when it does worse than it should."""
    last = followed.to_dict("records")[-1]
    state = f"{last['name']} is at loss {last['loss']:.4g} after {format_size(last['tokens'])} tokens"
    limit = "the smaller trunks predict" if np.isfinite(last["expected"]) else "its own earlier losses allow"
    if not last["off_track"]:
        if np.isnan(last["high"]):
            needs = f"It can be judged once trunks of {MIN_SIZES} smaller sizes have seen as many tokens."
            return Diagnostic("not judged", False, f"{state}.", needs)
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
    """A bounded number of evaluations, always with the latest two."""
    rows = trunk[trunk["tokens"] > 0].sort_values("tokens")
    spread = np.linspace(0, max(len(rows) - 2, 0), MAX_EVALUATIONS).round().astype(int)
    return rows.iloc[np.union1d(spread, [len(rows) - 1])].reset_index(drop=True)


def _at_tokens(curves: pd.DataFrame, tokens: Array) -> tuple[Array, Array]:
    """Each trunk's size, and its log loss at those token counts (NaN outside its own span)."""
    sound = curves[(curves["tokens"] > 0) & (curves["loss"] > 0) & np.isfinite(curves["loss"])]
    trunks = [rows for _, rows in sound.sort_values("tokens").groupby("run")]
    logs = [
        np.interp(np.log(tokens), np.log(rows["tokens"]), np.log(rows["loss"]), left=np.nan, right=np.nan)
        for rows in trunks
    ]
    return np.array([rows["params"].iloc[0] for rows in trunks]), np.reshape(logs, (len(trunks), len(tokens)))


def _extrapolate(sizes: Array, values: Array, size: float) -> tuple[float, float]:
    """The value at `size` and the half-width of its prediction interval, by weighted least squares."""
    from scipy.special import stdtrit

    known = np.isfinite(values)
    sizes, values = sizes[known], values[known]
    if len(np.unique(sizes)) < MIN_SIZES:
        return np.nan, np.nan
    # Small models stray further from any law, and say less about a large one.
    weights = sizes / sizes.max()
    x = (sizes / size) ** -np.array(EXPONENTS)[:, None]
    centre, mean = x @ weights / weights.sum(), values @ weights / weights.sum()
    offsets = x - centre[:, None]
    spread = offsets**2 @ weights
    slopes = offsets * (values - mean) @ weights / spread
    forecasts = mean + slopes * (1 - centre)
    freedom = len(sizes) - 2
    scatter = (values - mean - slopes[1] * offsets[1]) ** 2 @ weights / freedom
    variance = scatter * (1 + 1 / weights.sum() + (1 - centre[1]) ** 2 / spread[1])
    sampling = stdtrit(freedom, (1 + CONFIDENCE) / 2) * np.sqrt(variance)
    return float(forecasts[1]), float(np.linalg.norm([sampling, np.ptp(forecasts) / 2, NOISE]))


def _twice(outside: np.ndarray) -> np.ndarray:
    return np.append(False, outside[1:] & outside[:-1])
