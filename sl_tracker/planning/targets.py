"""A target score as a loss to reach, and a planned loss as a score."""

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.fitting.result import Fit
from sl_tracker.laws.forms import Array
from sl_tracker.planning.request import Request
from sl_tracker.planning.result import Score


def loss_for_score(fit: Fit, name: str, target: float) -> Array:
    ceiling = fit.settings.ceiling
    if name != fit.settings.metric or ceiling is None:
        raise InputError(f"the law was not fitted to {name!r} with a ceiling")
    if not target < ceiling:
        raise InputError(f"the target for {name} must be under its ceiling of {ceiling:g}, not {target!r}")
    return np.array([[ceiling - target]])


def score_of(fit: Fit, request: Request, loss: Array) -> Score | None:
    if fit.settings.ceiling is None:
        return None
    return Score(fit.settings.metric, *np.ravel(fit.surface.interval(fit.settings.ceiling - loss)).tolist())
