"""One run's score, as JSON keys and in words."""

from typing import Any

import numpy as np
import pandas as pd

from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.sizes import Sizes
from sl_tracker.scores.curve import ScoreCurve, fit_score

_CURVE_ROWS = 7


def forecast_score(
    fit: Fit, name: str, params: Sizes, tokens: Sizes, **options: Any
) -> tuple[dict[str, Any], str]:
    """`options` are those of `fit_score`. A score that cannot be forecast yet is NaN, with the reason."""
    curve = fit_score(fit, name, **options)
    run = curve.predict(params, tokens).iloc[0]
    record = {key: run[key] for key in ("score", "score_low", "score_high")}
    record |= {"score_name": name, "score_note": curve.refusal}
    if curve.refusal:
        return record, curve.refusal
    seen = curve.points["score"]
    lines = [
        f"{name} {run['score']:.3g} (95%: {run['score_low']:.3g} to {run['score_high']:.3g})",
        f"Through the loss, from {len(seen):,} points that score {seen.min():.3g} to {seen.max():.3g}; "
        f"the fitted curve runs from {round(curve.chance, 4):.3g} to {curve.ceiling:.3g}.",
    ]
    record |= {"chance": curve.chance, "ceiling": curve.ceiling}
    if curve.steps > 1:
        table = _step_curve(curve, run["loss"])
        record |= {"steps": curve.steps, "step_rate": run["step_rate"], "step_curve": table}
        shown = table.set_axis(["loss", "p", f"p^{curve.steps}"], axis=1)
        lines.append(
            f"It needs {curve.steps} right steps in a row, each with chance p = {run['step_rate']:.3g}. "
            "A jump in the score is a smooth rise in p, not a new ability:"
        )
        lines.append(shown.to_string(index=False, float_format="{:.3g}".format))
    return record, "\n".join(lines)


def _step_curve(curve: ScoreCurve, loss: float) -> pd.DataFrame:
    losses = np.append(curve.points["loss"], loss)
    return curve.at_loss(np.linspace(losses.max(), losses.min(), _CURVE_ROWS))[["loss", "step_rate", "score"]]
