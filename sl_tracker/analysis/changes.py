"""What changed between two fits of one study."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from sl_tracker.analysis.forecasts import runs_by_budget
from sl_tracker.fitting.result import Fit
from sl_tracker.planning.held_scales import held_scales
from sl_tracker.points.sizes import format_size
from sl_tracker.points.table import usable
from sl_tracker.wording import format_change, format_flops, format_number, pluralize

# If one of these settings differs, the two fits' numbers mean different things.
_MEANING = {"count", "metric", "ceiling", "losses"}


@dataclass(frozen=True)
class Changes:
    summary: str
    # The points that differ, with `change`: added, removed or changed.
    points: pd.DataFrame
    # This has `quantity`, `before`, `now` and `change` as text. It is empty if the fits cannot be compared.
    quantities: pd.DataFrame


def changes_since(previous: Fit, fit: Fit, flops: float) -> Changes:
    """Compare two fits. Both are asked about the same budget, so that only the law's own movement shows."""
    old, new = asdict(previous.settings), asdict(fit.settings)
    settings = {
        name: f"{name} went from {old[name]} to {new[name]}" for name in new if old[name] != new[name]
    }
    if _MEANING & settings.keys():
        summary = f"The two fits do not compare: {', '.join(settings.values())}."
        return Changes(summary, pd.DataFrame(), pd.DataFrame())
    points = _changed_points(usable(previous.points), usable(fit.points))
    causes = [f"{pluralize(count, 'point')} {how}" for how, count in points["change"].value_counts().items()]
    summary = f"Since the last fit: {', '.join([*causes, *settings.values()]) or 'no point changed'}."
    rows = [_row("Points fitted", len(previous.sample), len(fit.sample), "{:,}".format)]
    if previous.law.scales == fit.law.scales and held_scales(previous) == held_scales(fit):
        before, now = (runs_by_budget(each, np.array([flops])).iloc[0].to_dict() for each in (previous, fit))
        if fit.law.has_optimum:
            rows += [_row("Best size", before["params"], now["params"], format_size)]
            rows += [_row("Tokens", before["tokens"], now["tokens"], format_size)]
        else:
            before = previous.predict(now["params"], now["tokens"]).iloc[0].to_dict()
        rows += _forecast_rows(fit, before, now)
        summary += f" {_movement(fit, before, now)}"
    rows += [
        _row(name, previous.coefficients[name], value, format_number)
        for name, value in fit.coefficients.items()
        if previous.settings.law == fit.settings.law
    ]
    return Changes(summary, points, pd.DataFrame(rows, columns=["quantity", "before", "now", "change"]))


def _changed_points(before: pd.DataFrame, now: pd.DataFrame) -> pd.DataFrame:
    # Points are not matched by name, since a table without names gets made-up ones that a new row can change.
    gone, come = (
        _without(this, other, ["params", "tokens", "loss"]) for this, other in ((before, now), (now, before))
    )
    place = ["run", "params", "tokens"]
    added = come.index.isin(_without(come, gone, place).index)
    return pd.concat(
        [
            come.assign(change=np.where(added, "added", "changed")),
            _without(gone, come, place).assign(change="removed"),
        ],
        ignore_index=True,
    )


def _without(rows: pd.DataFrame, others: pd.DataFrame, key: list[Any]) -> pd.DataFrame:
    """Give the rows that have no match among the others, each of which matches only once."""
    ours, theirs = (
        pd.MultiIndex.from_frame(each[key].assign(copy=each.groupby(key).cumcount()))
        for each in (rows, others)
    )
    return rows[~ours.isin(theirs)]


def _forecast(fit: Fit, run: Mapping[Any, Any]) -> tuple[float, float, float]:
    return fit.settings.in_metric(run["loss"], run["low"], run["high"])


def _forecast_rows(fit: Fit, before: Mapping[Any, Any], now: Mapping[Any, Any]) -> list[tuple[str, ...]]:
    (old, old_low, old_high), (new, low, high) = _forecast(fit, before), _forecast(fit, now)
    return [
        _row(f"Forecast {fit.settings.metric}", old, new, format_number),
        _row("Width of its interval", old_high - old_low, high - low, format_number),
    ]


def _movement(fit: Fit, before: Mapping[Any, Any], now: Mapping[Any, Any]) -> str:
    def went(old: str, new: str) -> str:
        return f"stayed at {new}" if old == new else f"went from {old} to {new}"

    forecast = (
        f"the forecast "
        f"{went(format_number(_forecast(fit, before)[0]), format_number(_forecast(fit, now)[0]))}."
    )
    if not fit.law.has_optimum:
        return f"For the same run {forecast}"
    best = went(format_size(before["params"]), format_size(now["params"]))
    unit = fit.settings.size_unit
    return f"At {format_flops(now['flops'])} FLOPs the best size {best} {unit}, and {forecast}"


def _row(quantity: str, before: float, now: float, text: Callable[[float], str]) -> tuple[str, ...]:
    return quantity, text(before), text(now), format_change(now / before - 1) if before else ""
