"""Learning rate and batch size for a planned run, from power laws fitted to the study's own sweep."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sl_tracker.fitting.sample import COLUMNS
from sl_tracker.fitting.surface import Surface
from sl_tracker.laws.forms import Array
from sl_tracker.points.levels import levels

SETTINGS = ("lr", "batch_tokens", "batch_size")
# Runs this close to the best of their (N, D) are as good as it, so their centre is steadier than the winner.
_NEAR_BEST = 0.0025
# One rate may be logged as 0.00195 and 0.001953.
_SAME_SETTING = 0.02
_FORMS = (("C",), ("D",), ("N", "D"))
_DRAWS = 2000


@dataclass(frozen=True)
class Tuned:
    """One setting's best value with its 95% interval. `at_edge` of the `sweeps` ended on their best value."""

    value: float
    low: float
    high: float
    formula: str
    sweeps: int
    at_edge: int


def tune(swept: pd.DataFrame, params: float, tokens: float, flops: float) -> dict[str, Tuned]:
    """Each setting that was swept at three or more (N, D), by its column's name."""
    target = {"N": params, "D": tokens, "C": flops}
    tuned = {name: _extrapolate(_optima(swept, name), target) for name in SETTINGS if name in swept}
    if tuned.get("batch_tokens"):
        tuned.pop("batch_size", None)
    return {name: setting for name, setting in tuned.items() if setting is not None}


def _optima(swept: pd.DataFrame, name: str) -> pd.DataFrame:
    """For each (N, D) that tried several values: the logs of N, D, C and of the best value."""
    values = pd.to_numeric(swept[name], errors="coerce")
    rows = swept.assign(setting=np.log(values.where(values > 0))).dropna(subset="setting")
    if rows.empty:
        return rows
    # Batch size decides how a budget is rounded to whole steps.
    size, budget = (levels(rows[column].to_numpy(), 0.01) for column in ("params", "tokens"))
    rows = rows.assign(cell=size * len(rows) + budget, size=size)
    # Seeds are averaged first, so that a lucky one cannot win.
    keys = ["cell", *(setting for setting in SETTINGS if setting in rows)]
    rows["loss"] = rows.groupby(keys, dropna=False)["loss"].transform("mean")
    rows = rows.drop_duplicates(keys)
    cells = rows.groupby("cell")
    lowest, highest = cells["setting"].transform("min"), cells["setting"].transform("max")
    excess = rows["loss"] / cells["loss"].transform("min") - 1
    on_edge = np.minimum(rows["setting"] - lowest, highest - rows["setting"]) < _SAME_SETTING
    logs = {letter: np.log(rows[column]) for letter, column in COLUMNS.items()}
    rows = rows.assign(at_edge=on_edge & (excess == 0), **logs)
    near = rows[(excess <= _NEAR_BEST) & (highest - lowest > _SAME_SETTING)].groupby("cell")
    return near[[*COLUMNS, "setting"]].mean().join(near[["size", "at_edge"]].max())


def _extrapolate(optima: pd.DataFrame, target: dict[str, float]) -> Tuned | None:
    forms = [form for form in _FORMS if len(optima) >= len(form) + 2 and _identifies(optima, form)]
    if not forms:
        return None
    form = min(forms, key=lambda form: _left_out_error(optima, form))
    design, best = _design(optima, form), optima["setting"].to_numpy()
    coefficients = np.linalg.lstsq(design, best)[0]
    point = np.array([1, *(np.log(target[letter]) for letter in form)])
    freedom = len(best) - len(coefficients)
    scatter = np.sum((design @ coefficients - best) ** 2) / freedom
    # The planned run's own best value scatters about the line as the measured ones do.
    spread = np.sqrt(scatter * (1 + np.sum((point @ np.linalg.pinv(design)) ** 2)))
    errors = np.r_[0, np.random.default_rng(0).standard_t(freedom, _DRAWS)]
    value, low, high = np.exp(Surface.interval(point @ coefficients + spread * errors))
    powers = "".join(f"·{letter}^{power:.3f}" for letter, power in zip(form, coefficients[1:], strict=True))
    formula = f"{np.exp(coefficients[0]):.4g}{powers}"
    return Tuned(float(value), float(low), float(high), formula, len(best), int(optima["at_edge"].sum()))


def _design(optima: pd.DataFrame, form: tuple[str, ...]) -> Array:
    return np.column_stack([np.ones(len(optima)), optima[list(form)]])


def _identifies(optima: pd.DataFrame, form: tuple[str, ...]) -> bool:
    """False if the sweeps hardly vary along some direction, as N and D at one tokens-per-parameter ratio."""
    logs = optima[list(form)].to_numpy()
    return bool(np.linalg.svd(logs - logs.mean(axis=0), compute_uv=False).min() > 0.1 * np.sqrt(len(logs)))


def _left_out_error(optima: pd.DataFrame, form: tuple[str, ...]) -> float:
    """The squared error on each size when the others predict it; with under three sizes, on each (N, D)."""
    design, best = _design(optima, form), optima["setting"].to_numpy()
    groups = optima["size"].to_numpy() if optima["size"].nunique() > 2 else np.arange(len(best))
    error = 0.0
    for group in np.unique(groups):
        hidden = groups == group
        coefficients = np.linalg.lstsq(design[~hidden], best[~hidden])[0]
        error += np.sum((design[hidden] @ coefficients - best[hidden]) ** 2)
    return error
