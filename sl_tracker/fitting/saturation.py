"""Finds the level of chance at which a bounded metric starts, such as 0.9 for the error among ten classes."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.regression import plain_fit
from sl_tracker.fitting.sample import Sample
from sl_tracker.numerics import Array, minimize
from sl_tracker.points.schema import words_of

# A rival to the expected form must make the losses this much more likely, in log, to replace it.
_MARGIN = 4.0
# Without a ceiling, only the shape of the losses can show that they are error rates, and it must be plain.
_SURE = 15.0
# The worst runs scatter about chance, so it may lie this far under their loss.
_LEEWAY = 0.97
_SEARCH_STEPS = 9
# Residuals under this are rounding, and favour no form.
_ROUNDING = 1e-5
# Residuals are not independent, so no study counts for more than this many spare points.
_MOST_SPARE = 30
# Guessing between two classes is wrong half of the time, so a rate near chance is at least about this.
_LEAST_WORST_RATE = 0.4
# A metric's name makes it an error rate if it has a word of the first kind and none of the second.
_ERROR = frozenset({"error", "err", "wer", "cer"})
_NO_RATE = frozenset(
    {"squared", "square", "sq", "absolute", "abs", "rms", "l1", "l2", "relative", "reconstruction"}
)


class ChanceLevel(NamedTuple):
    """The loss of a model that has learnt nothing, or None if the default law should not saturate.

    `rival` is a level that was passed over though the points lean towards it.
    """

    level: float | None = None
    rival: float | None = None


def find_chance_level(sample: Sample, settings: FitSettings) -> ChanceLevel:
    """Decide whether the default law saturates, and at what loss.

    A metric with a ceiling, or named as an error rate, is expected to start at its bound, and its points may
    show a lower start or none. Any other loss is expected not to saturate, and its points may show that it is
    a rate or a percentage.
    """
    worst, words = float(sample.loss.max()), set(words_of(settings.metric))
    is_bounded = settings.ceiling is not None or bool(words & _ERROR and not words & _NO_RATE)
    bound = (1.0 if worst <= 1 else 100.0) if settings.ceiling is None else settings.ceiling
    if settings.law != "default" or not (0 if is_bounded else _LEAST_WORST_RATE * bound) < worst <= bound:
        return ChanceLevel()

    def errors_at(level: float | None) -> Array:
        return plain_fit(sample, settings, level).errors

    errors = {level: errors_at(level) for level in (None, bound)}
    # A level under the bound has something to explain only if saturating helps at all.
    if _best(errors, {}) == bound:

        def missed(level: Array) -> Array:
            return np.array(np.abs(errors.setdefault(float(level), errors_at(float(level)))).sum())

        lower = float(minimize(missed, _LEEWAY * worst, bound, _SEARCH_STEPS))
        errors = {level: errors[level] for level in (None, bound, lower)}
    level, leaning = (
        _best(errors, {bound: _MARGIN, None: start}) for start in (0 if is_bounded else _SURE, _MARGIN)
    )
    return ChanceLevel(level, leaning if level is None else None)


def _best(errors: Mapping[float | None, Array], head_starts: Mapping[float | None, float]) -> float | None:
    """Choose the level whose residuals are likeliest, taking them to follow Laplace's distribution."""

    def log_likelihood(level: float | None) -> float:
        spare = np.clip(len(errors[level]) - 6, 0, _MOST_SPARE)
        return float(head_starts.get(level, 0) - spare * np.log(np.abs(errors[level]).mean() + _ROUNDING))

    return max(errors, key=log_likelihood)
