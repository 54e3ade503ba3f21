"""Estimates of the annealed loss of runs that were never annealed, and a test of whether they help a law."""

from dataclasses import replace

import numpy as np
import pandas as pd

from sl_tracker.curves.law import CurveLaw
from sl_tracker.curves.of_study import curve_law_of
from sl_tracker.curves.usual_schedule import UsualSchedule, is_annealed, steps_at_peak
from sl_tracker.errors import InputError
from sl_tracker.fitting.backtests import TOLERATED_ERROR
from sl_tracker.fitting.estimate import fit_study
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.sample import select_points
from sl_tracker.limits import DEFAULT_LEVEL
from sl_tracker.points.curves import check_curves
from sl_tracker.points.exclusions import NOT_ANNEALED
from sl_tracker.points.schema import table_columns
from sl_tracker.points.table import one_study, usable, without_estimates
from sl_tracker.sources.tables import read_table

ESTIMATE = "an estimate of an annealed loss"
# The reasons of rows whose runs have ended without a decay begin like this.
_NEVER_ANNEALED = (
    NOT_ANNEALED,
    "no annealed point",
    "training ended before",
    *(f"unfinished: its status is {each}" for each in ("failed", "killed", "crashed", "stopped")),
)
_COLUMNS = ["run", "params", "step", "tokens", "lr", "loss", "loss_low", "loss_high", "estimated"]
# A run is estimated at its end and at these shares of it, as a trunk would be branched.
_BUDGETS = (1, 1 / 2, 1 / 4, 1 / 8)
# Budgets or sizes within this factor of each other count as one.
_NEAR = 1.35
# A shorter run than this many warm-ups lies well above the law of longer ones.
_WARMUPS = 5
# An estimate whose interval reaches further than this from it says no more than the law would.
_WIDEST = 0.03
# Where the measured points give no law to beat, the estimates must bring a backtest within this.
_ENOUGH = 0.02
_FEW_DRAWS = 20


def with_estimates(points: pd.DataFrame, curves: pd.DataFrame, *, study: str | None = None) -> pd.DataFrame:
    """Add estimates of the loss that runs would have reached, had they been annealed as the others were.

    The estimates feed a law only if a backtest shows that they help: with the largest annealed size hidden,
    the law must forecast it better with the estimates than without.

    Args:
        points: The points table, as `load_points` or `read_points` gives it.
        curves: The same runs' curves, as `load_curves` gives them.
        study: The study, if there are several.

    Returns:
        The points, with a row for each estimate. Those rows are marked in `estimated`, and have their 95%
        interval in `loss_low` and `loss_high`. If they do not feed the law, `left_out` says why.

    Raises:
        InputError: A table is wrong, or holds several studies.

    Example:
        >>> points = sl_tracker.read_points("ladder_curves.csv")
        >>> curves = sl_tracker.load_curves("ladder_curves.csv")
        >>> fit = sl_tracker.fit(sl_tracker.with_estimates(points, curves))
    """
    points, curves = one_study(read_table(points, None, False), study), one_study(check_curves(curves), study)
    points = without_estimates(points)
    return add_estimates(points, curves, curve_law_of(curves, points), FitSettings())


def wants_estimates(points: pd.DataFrame, settings: FitSettings) -> bool:
    """Tell, without reading any curve, whether some run may lack an annealed loss that this law could use."""
    is_plain = not (settings.input_names or settings.losses or settings.higher_is_better)
    waiting = points.loc[points["left_out"].str.startswith(_NEVER_ANNEALED), "run"]
    return is_plain and not waiting.isin(usable(points)["run"]).all()


def add_estimates(
    points: pd.DataFrame, curves: pd.DataFrame, law: CurveLaw | None, settings: FitSettings
) -> pd.DataFrame:
    """Add one study's estimates to its points, by the `law` of its curves."""
    if not len(rows := _as_points(points, law)):
        return points
    if reason := _backtest(points, curves, settings):
        rows["left_out"] = rows["left_out"].mask(rows["left_out"] == "", f"{ESTIMATE}, {reason}")
    return _joined(points, rows)


def estimate_annealed(law: CurveLaw, level: float = DEFAULT_LEVEL) -> pd.DataFrame:
    """Estimate each fitted run that has no decay, at its last step and at a few earlier ones."""
    ends: dict[str, list[int]] = {}
    for curve in filter(is_annealed, law.curves):
        ends.setdefault(curve.trunk, []).append(int(curve.steps[-1]))
    if not ends:
        return pd.DataFrame(columns=_COLUMNS)
    usual, rows = UsualSchedule.of(law.curves), []
    for curve in law.curves:
        last, known = int(curve.steps[-1]), np.array(ends.get(curve.trunk, []))
        if curve.run != curve.trunk or curve.run in law.left_out or (known > last / _NEAR).any():
            continue
        warmup, peak = steps_at_peak(curve.schedule)[0], curve.schedule.peak
        for steps in (round(share * last) for share in _BUDGETS):
            is_sound = steps >= max(_WARMUPS * warmup, curve.steps[min(1, len(curve.steps) - 1)])
            if is_sound and not (np.abs(np.log(known / steps)) < np.log(_NEAR)).any():
                tokens = float(np.interp(steps, curve.steps, curve.tokens))
                schedule = usual.schedule(steps, peak, warmup)
                end = law.predict(
                    schedule=schedule,
                    steps=[steps],
                    tokens_per_step=tokens / steps,
                    run=curve.run,
                    level=level,
                )
                rows.append(
                    (
                        curve.run,
                        curve.params,
                        steps,
                        tokens,
                        peak,
                        *end.iloc[0][["loss", "low", "high"]],
                        True,
                    )
                )
    return pd.DataFrame(rows, columns=_COLUMNS)


def _as_points(points: pd.DataFrame, law: CurveLaw | None) -> pd.DataFrame:
    """Give each estimate the sizes and the settings of its run's own row, but none of its results."""
    if law is None:
        return points[:0]
    own = points.sort_values("tokens").drop_duplicates("run", keep="last").set_index("run")
    rows = estimate_annealed(law)
    rows = rows[rows["run"].isin(own.index)].reset_index(drop=True)
    own = own.loc[rows["run"]].reset_index(drop=True)
    kept = [
        each.name
        for each in table_columns(own.columns)
        if each.name not in (*rows, "status", "sl.problem", "mfu")
    ]
    rows = pd.concat([rows, own[kept]], axis="columns")
    is_wide = rows["loss_high"] > (1 + _WIDEST) * rows["loss"]
    return rows.drop(columns=[name for name in ("step", "lr") if name not in points]).assign(
        flops=(own["flops"] / own["tokens"]).fillna(6 * rows["params"]) * rows["tokens"],
        name=rows["run"].astype(str) + " (estimate)",
        annealed=True,
        left_out=np.where(is_wide, f"{ESTIMATE}, and too uncertain", ""),
    )


def _joined(points: pd.DataFrame, estimates: pd.DataFrame) -> pd.DataFrame:
    measured = points.assign(
        estimated=False,
        annealed=points.get("annealed", points["left_out"] == ""),
        name=points.get("name", points["run"]),
    )
    joined = pd.concat([measured, estimates], ignore_index=True)
    joined.attrs = points.attrs
    return joined


def _backtest(points: pd.DataFrame, curves: pd.DataFrame, settings: FitSettings) -> str:
    """Give the reason why the estimates should not feed the law, or "" if they help."""
    measured = usable(select_points(points, settings))
    # What a decay gains changes with the size, so only a test across sizes vouches for the estimates.
    hidden = measured[measured["params"] > measured["params"].max() / _NEAR]
    known, seen = points[~points["run"].isin(hidden["run"])], curves[~curves["trunk"].isin(hidden["run"])]
    estimates = _as_points(known, curve_law_of(seen, known))
    without = _error(known, hidden, settings)
    helped = _error(_joined(known, estimates), hidden, settings) if len(usable(estimates)) else np.inf
    if np.isinf(helped):
        return "and too few sizes are annealed to test it"
    if helped < min(without, TOLERATED_ERROR if np.isfinite(without) else _ENOUGH):
        return ""
    return (
        f"and a backtest with estimates missed by {helped:.1%}"
        + f", against {without:.1%} without" * bool(np.isfinite(without))
    )


def _error(known: pd.DataFrame, hidden: pd.DataFrame, settings: FitSettings) -> float:
    try:
        fit = fit_study(known, replace(settings, draws=_FEW_DRAWS))
    except InputError:
        return np.inf
    forecast = fit.surface(hidden["params"].to_numpy(), hidden["tokens"].to_numpy())[0]
    return float(np.abs(forecast / hidden["loss"].to_numpy() - 1).mean())
