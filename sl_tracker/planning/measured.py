"""Points that do not feed the loss law, but that the planner learns from."""

import numpy as np
import pandas as pd

from sl_tracker.fitting.result import Fit


def repeated_points(fit: Fit) -> pd.DataFrame:
    return fit.points[fit.points["left_out"].str.contains("repeat").astype(bool)]


def swept_points(fit: Fit) -> pd.DataFrame:
    """The points of the law, and the settings that lost to them."""
    reasons = fit.points["left_out"]
    rows = fit.points[(reasons == "") | reasons.str.contains("sweep").astype(bool)]
    return rows[np.isfinite(rows[["params", "loss"]].to_numpy(float)).all(axis=1)]
