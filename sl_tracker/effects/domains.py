"""What more of each domain does to each loss."""

import numpy as np
import pandas as pd

from sl_tracker.effects.effects import Effects
from sl_tracker.numerics import interval

_COLUMNS = ["domain", "loss", "step", "change", "low", "high"]
_STEP = 0.1


def domain_effects(effects: Effects | None) -> pd.DataFrame:
    """Give the table of `Fit.domain_effects`."""
    if effects is None or not effects.space.domains:
        return pd.DataFrame(columns=_COLUMNS)
    space = effects.space
    tried, logs = space.split(space.tried)[1], space.largest_logs
    average = tried.mean(axis=0)
    # The step stops at the largest weight that the domain was tried with.
    steps = np.minimum(_STEP, tried.max(axis=0) - average)
    shares = (steps / (average.sum() - average))[:, None]
    mixtures = np.vstack([average, (1 - shares) * average + shares * average.sum() * np.eye(len(average))])
    values = np.repeat(effects.at_reference(logs).reshape(1, -1), len(mixtures), axis=0)
    space.split(values)[1][:] = mixtures
    tables = []
    for name, response in effects.responses.items():
        excess = response.excess(values, logs, response.draws + 1)
        changes = interval(np.expm1(excess[:, 1:] - excess[:, :1]))
        tables.append(pd.DataFrame(dict(zip(_COLUMNS, (space.domains, name, steps, *changes), strict=True))))
    return pd.concat(tables, ignore_index=True)
