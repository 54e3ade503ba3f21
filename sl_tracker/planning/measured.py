"""Points that do not feed the loss law, but that the planner learns from."""

import pandas as pd

from sl_tracker.fitting.result import Fit
from sl_tracker.points.left_out import NOT_BEST_SETTING, REPEATED_DATA


def repeated_points(fit: Fit) -> pd.DataFrame:
    return _measured(fit, [REPEATED_DATA])


def swept_points(fit: Fit) -> pd.DataFrame:
    """The points of the law, and the settings that lost to them."""
    return _measured(fit, ["", NOT_BEST_SETTING])


def corpus_size(fit: Fit) -> float:
    """The most unique tokens that any run recorded; NaN if none did."""
    return float(fit.points["unique_tokens"].max()) if "unique_tokens" in fit.points else float("nan")


def _measured(fit: Fit, reasons: list[str]) -> pd.DataFrame:
    points = fit.points
    # A row that was already left out is not checked for the chosen count, or against the ceiling.
    return points[points["left_out"].isin(reasons) & (points["params"] > 0) & (points["loss"] > 0)]
