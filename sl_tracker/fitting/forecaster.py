"""From a sample to a surface: the best fit, its backtests, its draws and their perturbations."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sl_tracker.fitting.backtests import choose_backtests, score_backtests
from sl_tracker.fitting.default_fit import FitConstants, default_fits
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.regression import Regression, plain_fit, plain_fits
from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.saturation import find_chance_level
from sl_tracker.fitting.surface import Surface, TokenCost
from sl_tracker.fitting.uncertainty import IntervalConstants, Reliability
from sl_tracker.laws.forms import law_named

_FIT_CONSTANTS, _INTERVAL_CONSTANTS = FitConstants(), IntervalConstants()


def best_regression(sample: Sample, settings: FitSettings) -> Regression:
    """Find the best fit alone, without draws or backtests."""
    plain = plain_fit(sample, settings, find_chance_level(sample, settings).level)
    return _final_fits([plain], settings, _FIT_CONSTANTS)[0]


def _final_fits(
    plains: Sequence[Regression], settings: FitSettings, constants: FitConstants
) -> Sequence[Regression]:
    return default_fits(plains, constants) if settings.law == "default" else plains


class Estimate:
    """The best fit, its resampled draws, its backtests, and what they show of its reliability.

    The constants are arguments so that the tuner can try others.
    """

    def __init__(
        self, sample: Sample, settings: FitSettings, constants: FitConstants = _FIT_CONSTANTS
    ) -> None:
        law, self._settings = law_named(settings.law), settings
        tests = choose_backtests(sample, law, len(settings.pin))
        parts = [sample, *(each.known for each in tests)]
        chance = find_chance_level(sample, settings)
        plains = plain_fits(sample, settings, parts, chance.level)
        if settings.law != "default":
            plains[0] = plains[0].polished()
        self.plain = plains[0]
        self.regression, *others = _final_fits(plains, settings, constants)
        forecasts = [fit.predict(test.hidden.inputs) for fit, test in zip(others, tests, strict=True)]
        self.backtests = score_backtests(tests, forecasts)
        rival = None
        if chance.rival:
            rival = _final_fits([plain_fit(sample, settings, chance.rival)], settings, constants)[0]
        elif self.regression is self.plain and law.has_optimum and not sample.lack(law_named("default")):
            rival = best_regression(sample, FitSettings())
        self._reliability = Reliability.of(self.regression, rival, self.backtests)
        draws = self.regression.draws(settings.draws, np.random.default_rng([settings.seed, 0]))
        form = self.regression.form
        self._resampled = Surface(
            self.regression.law,
            form.coefficients(np.vstack([self.regression.best, draws])),
            TokenCost.of(sample),
            frontier=self._reliability.frontier,
        )

    def surface(self, constants: IntervalConstants = _INTERVAL_CONSTANTS) -> Surface:
        random = np.random.default_rng([self._settings.seed, 1])
        perturbations = self._reliability.perturbations(constants, self._settings.draws, random)
        return replace(self._resampled, perturbations=perturbations)
