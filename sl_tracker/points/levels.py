"""Telling distinct sizes from one size written in slightly different ways."""

import numpy as np

# Values this close in log are one level: a size read off a plot, or a budget rounded to whole steps.
SAME_LEVEL = 0.03


def levels(values: np.ndarray, tolerance: float = SAME_LEVEL) -> np.ndarray:
    """Numbers the distinct values from the smallest up; a level spans `tolerance` from its first value."""
    distinct, position = np.unique(np.log(values), return_inverse=True)
    following = np.searchsorted(distinct, distinct + tolerance, side="right").tolist()
    firsts, index = [], 0
    while index < len(distinct):
        firsts.append(index)
        index = following[index]
    return np.searchsorted(np.array(firsts), position, side="right") - 1
