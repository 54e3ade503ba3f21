"""Chooses the curves that stand for a study's recipe, and fits their law."""

import os

import pandas as pd

from sl_tracker.curves.law import CurveLaw
from sl_tracker.errors import InputError
from sl_tracker.points.curves import check_curves
from sl_tracker.points.exclusions import REPEATED_DATA, depends_on_other_rows, exclude_for_law
from sl_tracker.points.table import one_study
from sl_tracker.sources.reading import Reading
from sl_tracker.sources.tables import TableSource


def curve_law_of(curves: pd.DataFrame, points: pd.DataFrame) -> CurveLaw | None:
    """Fit one study's curves, or give None if they are too few or unsound.

    This leaves out trunks that are still running, that lost a sweep at every budget, or that repeated their
    data, and runs whose learning rates are unknown.
    """
    if curves.empty:
        return None
    # The fit loads SciPy, for which a study without curves should not wait.
    from sl_tracker.curves.fitting import fit_curves

    judged = exclude_for_law(points)
    reasons, trunks = judged["left_out"], judged["run"]
    rejected = set(trunks[reasons.map(depends_on_other_rows).astype(bool)]) - set(trunks[reasons == ""])
    rejected |= {*trunks[reasons == REPEATED_DATA], *curves.loc[curves["running"], "trunk"]}
    has_rates = ((curves["schedule"] != "") | curves["lr"].notna()).groupby(curves["run"]).transform("any")
    try:
        return fit_curves(curves[has_rates & ~curves["trunk"].isin(rejected)].assign(study=""))
    except InputError:
        return None


def curve_law_beside(source: TableSource, points: pd.DataFrame) -> CurveLaw:
    """Fit the curves that the user has named for a law. If they hold several studies, its own is taken."""
    from sl_tracker.curves.fitting import fit_curves

    curves = Reading(source).curves if isinstance(source, str | os.PathLike) else check_curves(source)
    has_several = curves["study"].nunique() > 1 and len(points)
    curves = one_study(curves, points["study"].iloc[0] if has_several else None)
    # A fit that fails says why.
    return (curve_law_of(curves, points) if len(points) else None) or fit_curves(curves)
