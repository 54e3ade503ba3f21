import numpy as np
import pandas as pd
import pytest

import sl_tracker


@pytest.fixture(scope="session")
def make_study():
    """Points from E + A/N^alpha + B/D^beta on a grid, each size one trunk."""

    def make(study="", noise=0.003, seed=0, efficiency=1.0, E=1.8, A=480.0, B=2100.0, alpha=0.35, beta=0.37):
        params = np.repeat(1e7 * 2.0 ** np.arange(7), 5)
        tokens = params * np.tile([5, 10, 20, 40, 80], 7)
        scale = np.sqrt(efficiency)
        loss = E + A / (scale * params) ** alpha + B / (scale * tokens) ** beta
        loss *= np.exp(noise * np.random.default_rng(seed).normal(size=len(loss)))
        run = [f"{study}{size:.0f}" for size in params]
        return pd.DataFrame({"study": study, "run": run, "params": params, "tokens": tokens, "loss": loss})

    return make


@pytest.fixture(scope="session")
def fitted(make_study):
    return sl_tracker.fit(make_study(), draws=100)
