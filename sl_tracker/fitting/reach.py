"""How far a run lies beyond the points that a law was fitted to."""

import numpy as np

from sl_tracker.fitting.sample import COLUMNS, Sample
from sl_tracker.laws.forms import Array

REACHES = tuple(f"reach_{column}" for column in COLUMNS.values())


def reach(sample: Sample, params: Array, tokens: Array, flops: Array) -> dict[str, Array]:
    """Each quantity over the largest in the sample: 10 is ten times beyond the data, under 1 is within it."""
    largest = (sample.params.max(), sample.tokens.max(), sample.flops.max())
    return {
        name: np.asarray(values / top)
        for name, values, top in zip(REACHES, (params, tokens, flops), largest, strict=True)
    }
