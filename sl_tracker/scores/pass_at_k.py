"""`fit_sampling`: pass@k against k, and a small model sampled often against a large one sampled once.

Each model follows coverage = exp(a·k^b) (Brown et al. 2024), which is a line in log(-log coverage) and log k.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sl_tracker.errors import InputError, TooFewPoints
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.fitting.intervals import read_level
from sl_tracker.fitting.result import Fit, Sizes, read_sizes, require_fit
from sl_tracker.limits import DEFAULT_LEVEL
from sl_tracker.numerics import Array, LeastSquares, t_multiplier
from sl_tracker.points.sizes import format_size
from sl_tracker.scores.score_columns import PASS_AT_K, SCALE_JUMP, check_score_range, read_score
from sl_tracker.scores.score_curve import fit_score
from sl_tracker.wording import format_level

_SAME_RUN = 0.01

_MODEL = ["params", "tokens"]
# Two values of k determine the line, and a third is needed to measure its scatter.
_LEAST_VALUES = 3
# Each k may have been measured on samples of its own, so small falls and leaps are noise.
_SLACK = 0.05
# Beyond the largest k measured, the slope may differ by this share. That is a judgement which no data set
# backs.
_SLOPE_SPREAD = 0.15


@dataclass(frozen=True, eq=False)
class SamplingComparison:
    """One sample of a large model against many samples of smaller ones, at equal FLOPs.

    `table` has a row for each smaller size. `winner` is "small", "large" or "cannot tell", and `verdict` says
    so in a sentence.
    """

    table: pd.DataFrame
    winner: str
    verdict: str

    def __str__(self) -> str:
        shows = {"params": format_size, "tokens": format_size, "samples": "{:,.0f}".format}
        shows |= dict.fromkeys(("coverage", "low", "high"), "{:.1%}".format)
        shown = pd.DataFrame({name: self.table[name].map(show) for name, show in shows.items()})
        shown["winner"] = self.table["winner"]
        return self.verdict + (f"\n{shown.to_string(index=False)}" if len(shown) else "")


@dataclass(frozen=True, eq=False)
class Sampling:
    """Each model's pass@k, from `fit_sampling`. Coverage is a fraction, even if the table has percentages."""

    fit: Fit
    task: str
    points: pd.DataFrame
    models: pd.DataFrame

    def curve(self, k: ArrayLike, *, level: float = DEFAULT_LEVEL) -> pd.DataFrame:
        """Forecast each model's pass@k.

        Args:
            k: One number of samples or several.
            level: The share that the intervals hold, such as 0.8.

        Returns:
            A row for each model and k, with `coverage` and its interval, `low` and `high`.

        Raises:
            InputError: A k or the level is out of range.

        Example:
            >>> coverage = sampling.curve([1, 256])
        """
        (samples,) = read_sizes(k=k)
        rows = self.models.merge(pd.DataFrame({"k": samples}), how="cross")
        return rows[[*_MODEL, "k"]].assign(**_coverage_at(rows, rows["k"].to_numpy(), read_level(level)))

    def against(self, params: Sizes, tokens: Sizes, *, level: float = DEFAULT_LEVEL) -> SamplingComparison:
        """Set one sample of a model against as many samples of each smaller model as cost the same FLOPs.

        Args:
            params, tokens: The large model. If it was not measured, its pass@1 is forecast through the loss.
            level: The share that the intervals hold, such as 0.8.

        Returns:
            Which does better, overall and for each smaller size.

        Raises:
            InputError: A size or the level is out of range.

        Example:
            >>> verdict = sampling.against("50M", "1B").verdict
        """
        size, data = (float(values[0]) for values in read_sizes(params=params, tokens=tokens))
        level = read_level(level)
        rivals = self.models.drop_duplicates("params", keep="last")
        samples = np.floor(self.fit.cost(size) / self.fit.cost(rivals["params"].to_numpy()) + 1e-6)
        table = rivals[_MODEL].assign(samples=samples, **_coverage_at(rivals, np.maximum(samples, 1), level))
        table = table.assign(bet=samples > rivals["most_samples"])[samples >= 2].reset_index(drop=True)
        (large, low, high), refusal = self._single_sample(size, data, level)
        winner = np.select([table["low"] > high, table["high"] < low], ["small", "large"], "cannot tell")
        table = table.assign(large_coverage=large, large_low=low, large_high=high, winner=winner)
        if refusal or table.empty:
            reason = (
                refusal or f"no measured model costs half as much per sample as {format_size(size)} does."
            )
            return SamplingComparison(table, "cannot tell", f"Cannot tell: {reason}")
        # Report the surest win if there is one, and otherwise the small model with the best chance.
        wins = table[table["winner"] == "small"].sort_values(["bet", "low"], ascending=[True, False])
        best = (wins if len(wins) else table.nlargest(1, "high")).iloc[0]
        return SamplingComparison(table, str(best["winner"]), _verdict(best, size, self.task, level))

    @cached_property
    def against_largest(self) -> SamplingComparison:
        """The comparison for the largest model that was measured."""
        return self.against(*self.points.iloc[-1][_MODEL])

    def _single_sample(self, params: float, tokens: float, level: float) -> tuple[list[float], str]:
        def matching(rows: pd.DataFrame) -> pd.DataFrame:
            close = np.isclose(rows[_MODEL], [params, tokens], rtol=_SAME_RUN)
            return rows.iloc[np.flatnonzero(close.all(axis=1))]

        if len(measured := matching(self.points).query("k == 1")):
            return [float(measured["coverage"].mean())] * 3, ""
        if len(model := matching(self.models)):
            once = _coverage_at(model, np.ones(len(model)), level)
            return [float(values[0]) for values in once.values()], ""
        if (name := pass_columns(self.fit)[self.task].get(1)) is None:
            reason = "a model that was not measured is forecast from pass@1, and the points lack it."
            return [np.nan] * 3, reason
        curve = fit_score(self.fit, name)
        forecast = curve.predict(params, tokens, level=level)[["score", "score_low", "score_high"]]
        return list(forecast.to_numpy()[0] / self.points.attrs["scale"]), curve.refusal


def fit_sampling(fit: Fit, task: str | None = None) -> Sampling:
    """Fit pass@k against k for each model that has it.

    Args:
        fit: A law whose points have at least three columns or metrics named like pass@1, pass@8 and pass@64.
        task: The prefix of those names. The default is the first task.

    Returns:
        A curve for each model.

    Raises:
        TooFewPoints: No model has three values between 0 and 1.
        InputError: There are no such columns, or their values cannot be pass@k.

    Example:
        >>> sampling = sl_tracker.fit_sampling(fit)
    """
    require_fit(fit)
    tasks = pass_columns(fit)
    if not tasks:
        raise InputError("the points have no pass@k; give at least three columns or metrics such as pass@8")
    task = next(iter(tasks)) if task is None else task
    if task not in tasks:
        raise InputError(f"there is no pass@k for {task!r}; the tasks are {', '.join(map(repr, tasks))}")
    points = _read_coverage(fit, tasks[task])
    return Sampling(fit, task, points, _fit_coverage(points))


def _verdict(best: pd.Series, params: float, task: str, level: float) -> str:
    small = (
        f"{format_size(best['params'])} sampled {best['samples']:,.0f} times solves {best['coverage']:.1%} "
        f"({format_level(level)}: {best['low']:.1%} to {best['high']:.1%})"
    )
    large = f"{format_size(params)} sampled once solves {best['large_coverage']:.1%}"
    if best["large_low"] < best["large_high"]:
        large += f" ({best['large_low']:.1%} to {best['large_high']:.1%})"
    opening = {
        "small": "A small model sampled many times does better",
        "large": "The large model sampled once does better",
        "cannot tell": "Cannot tell which does better",
    }[best["winner"]]
    bet = " That is more samples than were measured, so it is a bet." if best["bet"] else ""
    where = f" on {task}" if task else ""
    return f"{opening}{where} at equal FLOPs: {small}; {large}.{bet} Answers must be checkable."


def pass_columns(fit: FittedLaw) -> dict[str, dict[int, str]]:
    """Find each task that has enough pass@k columns, and give those columns by k."""
    tasks: dict[str, dict[int, str]] = {}
    for name in fit.points.dropna(axis=1, how="all"):
        if match := PASS_AT_K.fullmatch(str(name)):
            tasks.setdefault(match[1], {})[int(match[2])] = str(name)
    return {task: names for task, names in sorted(tasks.items()) if len(names) >= _LEAST_VALUES}


def _read_coverage(fit: FittedLaw, names: Mapping[int, str]) -> pd.DataFrame:
    """Give `params`, `tokens`, `k` and `coverage` as a fraction, with seeds averaged."""
    parts = {k: read_score(fit, name) for k, name in names.items()}
    rule = "pass@k is a fraction from 0 to 1 or a percentage up to 100"
    for k, part in parts.items():
        check_score_range(part, names[k], 0, 100, rule)
    rows = pd.concat([part.assign(k=k) for k, part in parts.items()])
    scale = 100.0 if (rows["score"] > 1).any() else 1.0
    points = rows.groupby([*_MODEL, "k"], as_index=False).agg(
        coverage=("score", "mean"), run=("run", "first")
    )
    points["coverage"] /= scale
    before = points.groupby(_MODEL)[["k", "coverage"]].shift()
    most = 2 * before["coverage"] * points["k"] / before["k"] + 2 * _SLACK
    falls, leaps = points["coverage"] < before["coverage"] - _SLACK, points["coverage"] > most
    for row in np.flatnonzero(falls | leaps):
        pair = [
            f"{names[int(at.k)]} {at.coverage * scale:g}" for _, at in points[row - 1 : row + 1].iterrows()
        ]
        raise InputError(
            f"run {points['run'][row]!r} has {pair[0]} and {pair[1]}, but pass@k cannot fall as k grows, nor "
            "grow faster than k. Are percentages mixed with fractions?"
        )
    if scale > 1 and (points["coverage"] <= 0.01).groupby([points[name] for name in _MODEL]).all().any():
        _check_models_share_a_scale(points)
    points.attrs["scale"] = scale
    return points


def _check_models_share_a_scale(points: pd.DataFrame) -> None:
    best = points.sort_values("coverage").drop_duplicates(_MODEL, keep="last")
    small, large = best[best["coverage"] <= 0.01].iloc[-1], best[best["coverage"] > 0.01].iloc[0]
    if large["coverage"] > SCALE_JUMP * small["coverage"] > 0:
        raise InputError(
            f"pass@k mixes percentages with fractions: run {large['run']!r} reaches "
            f"{large['coverage'] * 100:g} but run {small['run']!r} only {small['coverage'] * 100:g}. "
            "Put all rows on one scale"
        )


def _fit_coverage(points: pd.DataFrame) -> pd.DataFrame:
    """Give a row for each model, smallest first, with `a`, `b` and what their interval needs."""
    inside = points[points["coverage"].between(0, 1, inclusive="neither")]
    models = [
        dict(zip(_MODEL, model, strict=True)) | _line(rows["k"].to_numpy(float), rows["coverage"].to_numpy())
        for model, rows in inside.groupby(_MODEL)
        if len(rows) >= _LEAST_VALUES
    ]
    if not models:
        raise TooFewPoints(
            f"pass@k cannot be forecast yet: no model has {_LEAST_VALUES} values of it between 0 and 1"
        )
    return _with_errors(pd.DataFrame(models))


def _line(k: Array, coverage: Array) -> dict[str, float]:
    x, y = np.log(k), np.log(-np.log(coverage))
    # This is the precision of y for each problem in the test set, when coverage is the share of them solved.
    weight = coverage * np.log(coverage) ** 2 / (1 - coverage)
    centre = np.average(x, weights=weight)
    line = LeastSquares((x - centre)[:, None], y, weight)
    level, slope = line.coefficients
    # Coverage cannot fall with k. A slope that says so is set to zero, which adds to the misfit.
    b, leverage = min(slope, 0), weight @ (x - centre) ** 2
    misfit = float(line.sum_of_squares) + (slope - b) ** 2 * leverage
    curve = {"a": -np.exp(level - b * centre), "b": b, "centre": centre, "most_samples": k.max()}
    return curve | {"count": len(k), "weight": weight.sum(), "leverage": leverage, "misfit": misfit}


def _with_errors(models: pd.DataFrame) -> pd.DataFrame:
    """Pool the scatter over the models, so that one with a lucky straight line gets no narrow interval."""
    freedom = (models["count"] - 2).sum()
    scatter = np.sqrt(models["misfit"].sum() / freedom)
    return models.assign(
        freedom=freedom,
        error=scatter * np.sqrt((1 + models["count"]) / models["weight"]),
        slope_error=scatter / np.sqrt(models["leverage"]),
    ).drop(columns=["count", "weight", "leverage", "misfit"])


def _coverage_at(models: pd.DataFrame, k: Array, level: float) -> dict[str, Array]:
    """Give pass@k and its interval, for one k for each row of `models`."""
    line = {name: models[name].to_numpy() for name in models}
    x = np.log(k)
    beyond = _SLOPE_SPREAD * line["b"] * np.maximum(x - np.log(line["most_samples"]), 0)
    error = np.hypot(line["error"], line["slope_error"] * (x - line["centre"]))
    margin = np.hypot(
        t_multiplier(line["freedom"][0], level) * error, NormalDist().inv_cdf((1 + level) / 2) * beyond
    )
    with np.errstate(over="ignore"):
        shifts = {"coverage": 0.0, "low": margin, "high": -margin}
        return {name: np.exp(line["a"] * np.exp(line["b"] * x + shift)) for name, shift in shifts.items()}
