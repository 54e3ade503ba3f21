"""The learning rate and batch size for a planned run, from power laws fitted to the study's own sweep."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sl_tracker.laws.forms import FLOPS, PARAMS, SCALES, TOKENS
from sl_tracker.numerics import Array, LeastSquares, group_close_values, interval
from sl_tracker.points.exclusions import NOT_BEST_SETTING
from sl_tracker.points.sizes import format_size
from sl_tracker.points.sweeps import compare_settings
from sl_tracker.points.table import measured_rows

# Each setting that can be suggested, with its label and its format.
TUNED_SETTINGS: dict[str, tuple[str, Callable[[float], str]]] = {
    "lr": ("learning rate", "{:.3g}".format),
    "batch_tokens": ("batch tokens", format_size),
    "batch_size": ("batch size", format_size),
}
# Runs this close to the best at their (N, D) are as good as it, and their centre is steadier than the winner.
_NEAR_BEST = 0.0025
# One rate may be logged as 0.00195 and 0.001953.
_SAME_SETTING = 0.02
# The best value is a power law in one of these sets of inputs.
_FORMS = ((FLOPS,), (TOKENS,), (PARAMS, TOKENS))
_DRAWS = 2000


@dataclass(frozen=True)
class TunedSetting:
    """The best value of one setting, with its 95% interval and the power law that it comes from.

    `sweeps` is the number of (N, D) at which the setting was swept. In `at_edge` of them the best value was
    the highest or the lowest tried.
    """

    value: float
    low: float
    high: float
    formula: str
    sweeps: int
    at_edge: int


def tune_settings(points: pd.DataFrame, run: Mapping[str, float]) -> dict[str, TunedSetting]:
    """Suggest each setting that was swept at three or more (N, D), for a run of this N, D and C."""
    rows = measured_rows(points, ["", NOT_BEST_SETTING])
    if not (names := [name for name in TUNED_SETTINGS if name in rows]) or rows.empty:
        return {}
    sweep = compare_settings({name: rows[name].to_numpy() for name in rows.columns})
    rows = rows.assign(**sweep._asdict()).drop_duplicates("setting")
    tuned = {name: found for name in names if (found := _extrapolate(_optima(rows, name), run))}
    if "batch_tokens" in tuned:
        tuned.pop("batch_size", None)
    return tuned


def _optima(settings: pd.DataFrame, name: str) -> pd.DataFrame:
    """Give the logs of N, D, C and the best value, for each (N, D) at which several values were tried."""
    values = pd.to_numeric(settings[name], errors="coerce")
    logs = {scale.column: np.log(settings[scale.column]) for scale in SCALES}
    size = group_close_values(settings["params"].to_numpy(), 0.01)
    rows = settings.assign(**logs, size=size, value=np.log(values.where(values > 0))).dropna(subset="value")
    lowest, highest = (rows.groupby("cell")["value"].transform(end) for end in ("min", "max"))
    excess = rows["mean_loss"] / rows["best_loss"] - 1
    on_edge = np.minimum(rows["value"] - lowest, highest - rows["value"]) < _SAME_SETTING
    rows = rows.assign(at_edge=on_edge & (excess == 0))
    near = rows[(excess <= _NEAR_BEST) & (highest - lowest > _SAME_SETTING)].groupby("cell")
    return near[[*logs, "value"]].mean().join(near[["size", "at_edge"]].max())


def _extrapolate(optima: pd.DataFrame, run: Mapping[str, float]) -> TunedSetting | None:
    logs = {form: optima[[scale.column for scale in form]].to_numpy() for form in _FORMS}
    forms = [form for form in _FORMS if len(optima) >= len(form) + 2 and _varies_enough(logs[form])]
    if not forms:
        return None
    best, sizes = optima["value"].to_numpy(), optima["size"].to_numpy()
    form = min(forms, key=lambda form: _holdout_error(logs[form], best, sizes))
    line, at = LeastSquares(logs[form], best), np.log([run[scale.column] for scale in form])
    # The t interval is drawn, and not looked up, so that a plan from a saved law does not load SciPy.
    errors = np.r_[0, np.random.default_rng(0).standard_t(line.freedom, _DRAWS)]
    value, low, high = np.exp(interval(line.predict(at) + line.prediction_error(at) * errors)).tolist()
    factor, *powers = line.coefficients
    terms = "".join(f"·{scale.symbol}^{power:.3f}" for scale, power in zip(form, powers, strict=True))
    return TunedSetting(
        value, low, high, f"{np.exp(factor):.4g}{terms}", len(best), int(optima["at_edge"].sum())
    )


def _varies_enough(logs: Array) -> bool:
    """Tell whether the sweeps vary in every direction, as N and D at one fixed ratio do not."""
    return bool(np.linalg.svd(logs - logs.mean(axis=0), compute_uv=False).min() > 0.1 * np.sqrt(len(logs)))


def _holdout_error(logs: Array, best: Array, sizes: np.ndarray) -> float:
    """Sum the squared errors on each size when the others predict it, or on each (N, D) if sizes are few."""
    groups = sizes if len(np.unique(sizes)) > 2 else np.arange(len(best))
    return sum(
        float(((LeastSquares(logs[~hidden], best[~hidden]).predict(logs[hidden]) - best[hidden]) ** 2).sum())
        for hidden in groups == np.unique(groups)[:, None]
    )
