"""Chooses the curves that stand for a study's recipe, and fits their law."""

import pandas as pd

from sl_tracker.curves.fitting import fit_curves
from sl_tracker.curves.law import CurveLaw
from sl_tracker.errors import InputError, TooFewPoints
from sl_tracker.points.exclusions import REPEATED_DATA, depends_on_other_rows, exclude_for_law


def curve_law_of(curves: pd.DataFrame, points: pd.DataFrame) -> CurveLaw | None:
    """Fit one study's curves, or give None if they are too few or unsound.

    This leaves out trunks that are still running, that lost a sweep at every budget, or that repeated their
    data, and runs whose learning rates are unknown.
    """
    if curves.empty:
        return None
    judged = exclude_for_law(points)
    reasons, trunks = judged["left_out"], judged["run"]
    rejected = set(trunks[reasons.map(depends_on_other_rows).astype(bool)]) - set(trunks[reasons == ""])
    rejected |= {*trunks[reasons == REPEATED_DATA], *curves.loc[curves["running"], "trunk"]}
    has_rates = ((curves["schedule"] != "") | curves["lr"].notna()).groupby(curves["run"]).transform("any")
    try:
        return fit_curves(curves[has_rates & ~curves["trunk"].isin(rejected)].assign(study=""))
    except (InputError, TooFewPoints):
        return None
