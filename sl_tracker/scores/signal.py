"""Whether a score has moved enough for a curve to be drawn through it."""

import numpy as np

from sl_tracker.scores.link import Evidence

# The curve has four coefficients, and its scatter must be measured too.
_LEAST_POINTS = 6
_LEAST_RISEN = 3
# The share of the way from chance to the ceiling that counts as having left chance.
_RISE = 0.05
_LEAST_STANDARD_ERRORS = 3


def lack_of_signal(evidence: Evidence) -> str:
    """Why no forecast can be made, or an empty string."""
    loss, score = evidence.loss, evidence.score
    if (count := len(np.unique(loss))) < _LEAST_POINTS:
        return f"that needs {_LEAST_POINTS} points with a score to go by, and there are {count}"
    start = float(np.median(score[loss >= np.quantile(loss, 0.8)]))
    floor = start if evidence.floor is None else evidence.floor
    top = 1.0 if evidence.top is None else evidence.top
    if np.sum(score > floor + _RISE * (top - floor)) < _LEAST_RISEN:
        level = "at chance, or at the level of the weakest runs" if evidence.floor is None else "at chance"
        return (
            f"it is still {level}. Add larger runs, until {_LEAST_RISEN} have come "
            f"{_RISE:.0%} of the way to the ceiling"
        )
    correlation = np.corrcoef(-np.log(loss), score)[0, 1] if np.ptp(score) else 0.0
    if correlation * np.sqrt(len(loss) - 2) <= _LEAST_STANDARD_ERRORS * np.sqrt(max(1 - correlation**2, 0)):
        return "its changes cannot be told from noise. Add larger runs, or evaluate on more examples"
    return ""
