"""pass@k against k: coverage = exp(a·k^b) (Brown et al. 2024), a line in log(-log coverage) and log k."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError, TooFewPoints
from sl_tracker.fitting.result import Fit
from sl_tracker.laws.forms import Array
from sl_tracker.scores.columns import JUMP, PASS_AT_K, check_range, read_score

MODEL = ["params", "tokens"]
# Two values of k give the line, and a third its scatter.
_LEAST_VALUES = 3
# Each k may have been measured on samples of its own, so small falls and leaps are noise.
_SLACK = 0.05
# Spread of the slope beyond the largest k measured, as a share of it. A judgement: no data set backs it.
_SLOPE_SPREAD = 0.15


def pass_columns(fit: Fit) -> dict[str, dict[int, str]]:
    """For each task with enough of them, its columns by k."""
    tasks: dict[str, dict[int, str]] = {}
    for name in fit.points.dropna(axis=1, how="all"):
        if match := PASS_AT_K.fullmatch(str(name)):
            tasks.setdefault(match[1], {})[int(match[2])] = str(name)
    return {task: names for task, names in sorted(tasks.items()) if len(names) >= _LEAST_VALUES}


def read_coverage(fit: Fit, names: Mapping[int, str]) -> pd.DataFrame:
    """`params`, `tokens`, `k` and `coverage` as a fraction, with seeds averaged."""
    parts = {k: read_score(fit, name) for k, name in names.items()}
    for k, part in parts.items():
        check_range(part, names[k], 0, 100, "pass@k is a fraction from 0 to 1 or a percentage up to 100")
    rows = pd.concat([part.assign(k=k) for k, part in parts.items()])
    scale = 100.0 if (rows["score"] > 1).any() else 1.0
    points = rows.groupby([*MODEL, "k"], as_index=False).agg(coverage=("score", "mean"), run=("run", "first"))
    points["coverage"] /= scale
    before = points.groupby(MODEL)[["k", "coverage"]].shift()
    most = 2 * before["coverage"] * points["k"] / before["k"] + 2 * _SLACK
    for row in np.flatnonzero(
        (points["coverage"] < before["coverage"] - _SLACK) | (points["coverage"] > most)
    ):
        pair = [
            f"{names[int(at.k)]} {at.coverage * scale:g}" for _, at in points[row - 1 : row + 1].iterrows()
        ]
        raise InputError(
            f"run {points['run'][row]!r} has {pair[0]} and {pair[1]}, but pass@k cannot fall as k grows, nor "
            "grow faster than k. Are percentages mixed with fractions?"
        )
    if scale > 1 and (points["coverage"] <= 0.01).groupby([points[name] for name in MODEL]).all().any():
        _check_models_share_a_scale(points)
    points.attrs["scale"] = scale
    return points


def _check_models_share_a_scale(points: pd.DataFrame) -> None:
    best = points.sort_values("coverage").drop_duplicates(MODEL, keep="last")
    small, large = best[best["coverage"] <= 0.01].iloc[-1], best[best["coverage"] > 0.01].iloc[0]
    if large["coverage"] > JUMP * small["coverage"] > 0:
        raise InputError(
            f"pass@k mixes percentages with fractions: run {large['run']!r} reaches "
            f"{large['coverage'] * 100:g} but run {small['run']!r} only {small['coverage'] * 100:g}. "
            "Put all rows on one scale"
        )


def fit_coverage(points: pd.DataFrame) -> pd.DataFrame:
    """A row for each model, smallest first, with `a`, `b` and what their interval needs."""
    inside = points[points["coverage"].between(0, 1, inclusive="neither")]
    models = [
        dict(zip(MODEL, model, strict=True)) | _line(rows["k"].to_numpy(float), rows["coverage"].to_numpy())
        for model, rows in inside.groupby(MODEL)
        if len(rows) >= _LEAST_VALUES
    ]
    if not models:
        raise TooFewPoints(
            f"pass@k cannot be forecast yet: no model has {_LEAST_VALUES} values of it between 0 and 1"
        )
    return _with_margins(pd.DataFrame(models))


def _line(k: Array, coverage: Array) -> dict[str, float]:
    x, y = np.log(k), np.log(-np.log(coverage))
    # The precision of y for each problem in the test set, when coverage is the share of them solved.
    weight = coverage * np.log(coverage) ** 2 / (1 - coverage)
    centre, level = np.average(x, weights=weight), np.average(y, weights=weight)
    leverage = weight @ (x - centre) ** 2
    b = min(weight @ ((x - centre) * (y - level)) / leverage, 0)
    line = {"a": -np.exp(level - b * centre), "b": b, "centre": centre, "most_samples": k.max()}
    misfit = weight @ (y - level - b * (x - centre)) ** 2
    return line | {"count": len(k), "weight": weight.sum(), "leverage": leverage, "misfit": misfit}


def _with_margins(models: pd.DataFrame) -> pd.DataFrame:
    """All models took one test, so scatter is pooled: a lucky straight line earns no narrow interval."""
    from scipy.special import stdtrit

    freedom = (models["count"] - 2).sum()
    margin = np.sqrt(models["misfit"].sum() / freedom) * stdtrit(freedom, 0.975)
    return models.assign(
        margin=margin * np.sqrt((1 + models["count"]) / models["weight"]),
        slope_margin=margin / np.sqrt(models["leverage"]),
    ).drop(columns=["count", "weight", "leverage", "misfit"])


def coverage_at(models: pd.DataFrame, k: Array) -> dict[str, Array]:
    """pass@k and its 95% interval, for one k per row of `models`."""
    line = {name: models[name].to_numpy() for name in models}
    x = np.log(k)
    beyond = 1.96 * _SLOPE_SPREAD * line["b"] * np.maximum(x - np.log(line["most_samples"]), 0)
    margin = np.hypot(np.hypot(line["margin"], line["slope_margin"] * (x - line["centre"])), beyond)
    with np.errstate(over="ignore"):
        shifts = {"coverage": 0.0, "low": margin, "high": -margin}
        return {name: np.exp(line["a"] * np.exp(line["b"] * x + shift)) for name, shift in shifts.items()}
