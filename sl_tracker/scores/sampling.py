"""Test-time compute: pass@k against k, and a small model sampled often against a large one sampled once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sl_tracker.errors import InputError
from sl_tracker.fitting.result import Fit, require_fit
from sl_tracker.fitting.sizes import Sizes, read_sizes
from sl_tracker.points.sizes import format_size
from sl_tracker.scores.coverage import MODEL, coverage_at, fit_coverage, pass_columns, read_coverage
from sl_tracker.scores.curve import fit_score

_SAME_RUN = 0.01


@dataclass(frozen=True, eq=False)
class Duel:
    """`table` has a row for each smaller size; `winner` is "small", "large" or "cannot tell"."""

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
    """coverage = exp(a·k^b) for each model. Coverage is a fraction, even if the table has percentages."""

    fit: Fit
    task: str
    points: pd.DataFrame
    models: pd.DataFrame

    def curve(self, k: ArrayLike) -> pd.DataFrame:
        """Each model's pass@k with its 95% interval."""
        (samples,) = read_sizes(k=k)
        rows = self.models.merge(pd.DataFrame({"k": samples}), how="cross")
        return rows[[*MODEL, "k"]].assign(**coverage_at(rows, rows["k"].to_numpy()))

    def against(self, params: Sizes, tokens: Sizes) -> Duel:
        """One sample of this model, measured or not, against as many of each smaller one as cost the same."""
        size, data = (float(values[0]) for values in read_sizes(params=params, tokens=tokens))
        rivals = self.models.drop_duplicates("params", keep="last")
        samples = np.floor(self.fit.cost(size) / self.fit.cost(rivals["params"].to_numpy()) + 1e-6)
        table = rivals[MODEL].assign(samples=samples, **coverage_at(rivals, np.maximum(samples, 1)))
        table = table.assign(bet=samples > rivals["most_samples"])[samples >= 2].reset_index(drop=True)
        (large, low, high), refusal = self._single_sample(size, data)
        winner = np.select([table["low"] > high, table["high"] < low], ["small", "large"], "cannot tell")
        table = table.assign(large_coverage=large, large_low=low, large_high=high, winner=winner)
        if refusal or table.empty:
            reason = (
                refusal or f"no measured model costs half as much per sample as {format_size(size)} does."
            )
            return Duel(table, "cannot tell", f"Cannot tell: {reason}")
        # The surest win if there is one; otherwise the small model with the best chance.
        wins = table[table["winner"] == "small"].sort_values(["bet", "low"], ascending=[True, False])
        best = (wins if len(wins) else table.nlargest(1, "high")).iloc[0]
        return Duel(table, str(best["winner"]), _verdict(best, size, self.task))

    @cached_property
    def duel(self) -> Duel:
        """Against the largest model that was measured."""
        return self.against(*self.points.iloc[-1][MODEL])

    @property
    def duels(self) -> pd.DataFrame:
        return self.duel.table

    @property
    def verdict(self) -> str:
        return self.duel.verdict

    def _single_sample(self, params: float, tokens: float) -> tuple[list[float], str]:
        def matching(rows: pd.DataFrame) -> pd.DataFrame:
            close = np.isclose(rows[MODEL], [params, tokens], rtol=_SAME_RUN)
            return rows.iloc[np.flatnonzero(close.all(axis=1))]

        if len(measured := matching(self.points).query("k == 1")):
            return [float(measured["coverage"].mean())] * 3, ""
        if len(model := matching(self.models)):
            return [float(values[0]) for values in coverage_at(model, np.ones(len(model))).values()], ""
        if (name := pass_columns(self.fit)[self.task].get(1)) is None:
            return [
                np.nan
            ] * 3, "a model that was not measured is forecast from pass@1, and the points lack it."
        curve = fit_score(self.fit, name)
        forecast = curve.predict(params, tokens)[["score", "score_low", "score_high"]].to_numpy()[0]
        return list(forecast / self.points.attrs["scale"]), curve.refusal


def fit_sampling(fit: Fit, task: str | None = None) -> Sampling:
    """Fit the columns named like pass@1, pass@8, pass@64. `task` is their prefix; the first by default."""
    require_fit(fit)
    tasks = pass_columns(fit)
    if not tasks:
        raise InputError("the points have no pass@k; give at least three columns or metrics such as pass@8")
    task = next(iter(tasks)) if task is None else task
    if task not in tasks:
        raise InputError(f"there is no pass@k for {task!r}; the tasks are {', '.join(map(repr, tasks))}")
    points = read_coverage(fit, tasks[task])
    return Sampling(fit, task, points, fit_coverage(points))


def _verdict(best: pd.Series, params: float, task: str) -> str:
    small = (
        f"{format_size(best['params'])} sampled {best['samples']:,.0f} times solves {best['coverage']:.1%} "
        f"(95%: {best['low']:.1%} to {best['high']:.1%})"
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
