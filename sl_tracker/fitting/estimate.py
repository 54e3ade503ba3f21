"""From a sample to a surface with its uncertainty."""

from dataclasses import replace

import numpy as np
import pandas as pd

from sl_tracker.fitting.backtests import run_backtests
from sl_tracker.fitting.constants import Beliefs, Doubts
from sl_tracker.fitting.cost import Cost
from sl_tracker.fitting.doubt import Evidence
from sl_tracker.fitting.informed import Informed
from sl_tracker.fitting.pattern import find_pattern
from sl_tracker.fitting.regression import Regression
from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.settings import Settings
from sl_tracker.fitting.surface import Surface
from sl_tracker.laws.forms import law_named

BELIEFS, DOUBTS = Beliefs(), Doubts()


def regress(sample: Sample, settings: Settings, beliefs: Beliefs = BELIEFS) -> Regression:
    """The best fit alone."""
    plain = Regression(sample, settings)
    return Informed(plain, beliefs) if settings.law == "default" else plain


class Estimate:
    """The best fit, its resampled draws, its backtests, and what they show of its reliability."""

    def __init__(self, sample: Sample, settings: Settings, beliefs: Beliefs = BELIEFS) -> None:
        law, self.settings = law_named(settings.law), settings
        plain = Regression(sample, settings)
        plain.polish()
        self.fit = Informed(plain, beliefs) if settings.law == "default" else plain
        self.fit.polish()
        self.backtests: pd.DataFrame = run_backtests(
            sample,
            law,
            len(settings.pin),
            lambda known, target: regress(known, settings, beliefs).predict(target.variables),
        )
        rival = plain
        if self.fit is plain and len(law.variables) > 1 and not sample.lack(law_named("default")):
            rival = regress(sample, Settings(), beliefs)
        pattern = float(find_pattern(plain).presumed(beliefs.presumption))
        self.evidence = Evidence.of(self.fit, rival, self.backtests, pattern)
        draws = self.fit.draws(settings.draws, np.random.default_rng([settings.seed, 0]))
        coefficients = self.fit.form.coefficients(np.vstack([self.fit.best, draws]))
        self._resampled = Surface(law, coefficients, Cost.of(sample), frontier=self.evidence.frontier)

    def surface(self, doubts: Doubts = DOUBTS) -> Surface:
        random = np.random.default_rng([self.settings.seed, 1])
        return replace(self._resampled, bends=self.evidence.bends(doubts, self.settings.draws, random))
