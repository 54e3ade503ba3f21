from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import sl_tracker


@pytest.fixture(scope="session")
def law():
    return lambda params, tokens: 1.8 + 480 / params**0.35 + 2100 / tokens**0.37


@pytest.fixture(scope="session")
def runs(law):
    """Thirty runs with losses from 2.4 to 4.1."""
    params, tokens = (
        axis.ravel() for axis in np.meshgrid(np.geomspace(3e7, 1e9, 6), np.geomspace(1e9, 4e10, 5))
    )
    noise = np.random.default_rng(0).normal(1, 0.002, len(params))
    return pd.DataFrame({"params": params, "tokens": tokens, "loss": law(params, tokens) * noise})


@pytest.fixture(scope="session")
def fit_with(runs):
    """The fit of `runs`, with further columns on its points."""
    fit = sl_tracker.fit(runs, draws=400)
    return lambda **columns: replace(fit, points=fit.points.assign(**columns))
