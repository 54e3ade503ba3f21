"""From a sample to a surface with its uncertainty."""

import numpy as np
import pandas as pd

from sl_tracker.fitting.backtests import run_backtests
from sl_tracker.fitting.cost import Cost
from sl_tracker.fitting.regression import Regression
from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.settings import Settings
from sl_tracker.fitting.surface import Surface
from sl_tracker.laws.forms import Array, law_named


def regress(sample: Sample, settings: Settings) -> Regression:
    return Regression(sample, settings)


def estimate(sample: Sample, settings: Settings) -> tuple[Surface, pd.DataFrame, float]:
    """The surface, the backtests that set its width, and the objective that the best fit reached."""
    law = law_named(settings.law)

    def forecaster(known: Sample, target: Sample) -> Array:
        smaller = regress(known, settings)
        return law.loss(target.variables, smaller.form.coefficients(smaller.best[None]))

    regression = regress(sample, settings)
    backtests = run_backtests(sample, law, len(settings.pin), forecaster)
    random = np.random.default_rng(settings.seed)
    parameters = np.vstack([regression.best, regression.draws(settings.draws, random)])
    noise = np.vstack([[0, 0], random.normal(size=(settings.draws, 2))]).T
    surface = Surface(
        law,
        regression.form.coefficients(parameters),
        Cost.of(sample),
        shift=regression.scatter * noise[0],
        gain=np.exp(0.2 * noise[1]),
        frontier=float(sample.loss.min()),
    )
    return surface, backtests, regression.objective
