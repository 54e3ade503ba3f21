import numpy as np
import pandas as pd

BESIROGLU = {"E": 1.8172, "A": 482.01, "B": 2085.43, "alpha": 0.3478, "beta": 0.3658}


def law(params, tokens, E, A, B, alpha, beta, k=1.0):
    return E + (A / params**alpha + B / tokens**beta) ** k


def grid(sizes=6, budgets=5, noise=0.0, seed=0, truth=BESIROGLU):
    """A ladder of `sizes` trunks with `budgets` branches each."""
    axes = np.meshgrid(np.geomspace(1e7, 1e9, sizes), np.geomspace(1e9, 1e11, budgets))
    params, tokens = (axis.ravel() for axis in axes)
    loss = law(params, tokens, **truth) * np.exp(np.random.default_rng(seed).normal(0, noise, len(params)))
    return pd.DataFrame(
        {"run": [f"n{n:.0f}" for n in params], "params": params, "tokens": tokens, "loss": loss}
    )
