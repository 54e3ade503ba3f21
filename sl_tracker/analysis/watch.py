"""Says where each running trunk stands against the curve law, and how it is expected to end."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from sl_tracker.curves.law import CurveLaw
from sl_tracker.curves.of_study import curve_law_of
from sl_tracker.curves.running import follow, follow_alone
from sl_tracker.curves.schedules import Schedule
from sl_tracker.curves.table import Curve, split_curves
from sl_tracker.errors import InputError
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.points.schedules import corners_of
from sl_tracker.points.sizes import format_size

_NAMES = ["run", "name", "run_id", "experiment_id", "params"]
# A trunk that is still running helps to judge one that is this many times larger.
_SMALLER = 1.5


class WatchedTrunk(NamedTuple):
    """A trunk's `evaluations` and `future`, as `follow` gives them, and any `obstacle` to a forecast."""

    evaluations: pd.DataFrame
    future: pd.DataFrame
    obstacle: str = ""

    @property
    def status(self) -> Diagnostic:
        """Where the trunk stands at its latest evaluation. It is serious if it does worse than it should."""
        last = self.evaluations.to_dict("records")[-1]
        state = f"{last['name']} is at loss {last['loss']:.4g} after {format_size(last['tokens'])} tokens"
        limit = "its own earlier losses allow" if self.obstacle else "the curve law expects"
        ending = ""
        if np.isfinite(last["final"]):
            ending = (
                f" It should end at {last['final']:.4g} "
                f"({last['final_low']:.4g} to {last['final_high']:.4g}), "
                f"annealed, after {format_size(self.future['tokens'].iloc[-1])} tokens."
            )
        if not last["off_track"]:
            # A loss that merely does not rise can raise an alarm when it does, but is no sign of health.
            if self.obstacle:
                return Diagnostic("not judged", False, f"{state}.", f"It has no forecast: {self.obstacle}.")
            if not last["low"] <= last["loss"] <= last["high"]:
                finding = (
                    f"{state}, outside the {last['low']:.4g} to {last['high']:.4g} that {limit}.{ending}"
                )
                return Diagnostic(
                    "not judged", False, finding, "That may be a spike; the next evaluations tell."
                )
            finding = f"{state}; {limit} at most {last['high']:.4g}.{ending}"
            return Diagnostic("on track", False, finding, "Nothing to do yet.")
        if last["loss"] <= last["high"]:
            return Diagnostic(
                "ahead of track",
                False,
                f"{state}, which is lower than the other runs suggest for its size.{ending}",
                "Check that validation data has not leaked into training.",
            )
        excess = f", but {limit} at most {last['high']:.4g}" if np.isfinite(last["loss"]) else ""
        advice = "Check its learning rate, data and latest restart before paying for more steps."
        return Diagnostic("off track", True, f"{state}{excess}.{ending}", advice)


@dataclass(frozen=True)
class Watch:
    """The running trunks, by run id."""

    trunks: Mapping[str, WatchedTrunk]

    @classmethod
    def of(
        cls, curves: pd.DataFrame, points: pd.DataFrame, law: CurveLaw | None, trunk_ids: Collection[str]
    ) -> "Watch":
        """Watch those of the trunks that are `running`. `law` is that of the curves that are not."""
        is_trunk = curves["run_id"].isin(trunk_ids)
        curves = _with_constant_rates(curves.assign(running=curves["running"] & is_trunk), is_trunk, law)
        sizes = curves.loc[curves["running"]].groupby("trunk")["params"].first()

        @cache
        def law_with(helpers: frozenset[str]) -> CurveLaw | None:
            still = curves["running"] & ~curves["trunk"].isin(helpers)
            return law if law and not helpers else curve_law_of(curves.assign(running=still), points)

        watched = {}
        for run_id, rows in curves[curves["running"]].groupby("run_id"):
            smaller = frozenset(sizes.index[sizes * _SMALLER <= rows["params"].iloc[-1]])
            branches = curves[(curves["trunk"] == rows["run"].iloc[-1]) & (curves["run"] != curves["trunk"])]
            watched[str(run_id)] = watch_trunk(rows, branches, law_with(smaller))
        return cls(watched)

    @cached_property
    def statuses(self) -> dict[str, Diagnostic]:
        return {run_id: trunk.status for run_id, trunk in self.trunks.items()}

    @property
    def table(self) -> pd.DataFrame:
        """Every evaluation with its forecasts, and the `status` that its trunk has now."""
        return _joined(
            [trunk.evaluations.assign(status=self.statuses[key].name) for key, trunk in self.trunks.items()]
        )

    @property
    def futures(self) -> pd.DataFrame:
        """The expected curve of each trunk, from its latest evaluation to its end."""
        return _joined([trunk.future for trunk in self.trunks.values() if len(trunk.future)])

    @property
    def alerts(self) -> list[Diagnostic]:
        """The statuses of the trunks that are outside their band, on either side."""
        outside = (key for key, trunk in self.trunks.items() if trunk.evaluations["off_track"].iloc[-1])
        return [self.statuses[run_id] for run_id in outside]

    @property
    def off_track(self) -> list[str]:
        """The ids of the trunks that are doing worse than they should."""
        return [run_id for run_id, status in self.statuses.items() if status.serious]


def watch_trunk(rows: pd.DataFrame, branches: pd.DataFrame, law: CurveLaw | None) -> WatchedTrunk:
    """Follow one trunk, from its rows of the curves table and those of its finished branches."""
    last = rows.to_dict("records")[-1]
    # A loss that is not a number is an evaluation too, and the worst one.
    rows = rows.assign(loss=rows["loss"].where(np.isfinite(rows["loss"]), np.inf))
    try:
        if law is None:
            raise InputError("the study has too few other curves")
        (trunk,) = split_curves(rows)
        followed, obstacle = follow(law, _planned(trunk, last.get("plan")), split_curves(branches)), ""
    except InputError as error:
        followed, obstacle = follow_alone(rows[["step", "tokens", "loss"]]), str(error)
    names = {name: last.get(name, "") for name in _NAMES}
    evaluations, future = (table.assign(**names)[[*names, *table]] for table in followed)
    return WatchedTrunk(evaluations, future, obstacle)


def _with_constant_rates(curves: pd.DataFrame, is_trunk: pd.Series, law: CurveLaw | None) -> pd.DataFrame:
    """Give the trunks whose rates are unknown the constant rate that a trunk is meant to have."""
    is_unknown = is_trunk & (curves["schedule"] == "") & ~curves["annealed"]
    texts = [f"1:{law.peak_rate(size) if law else 1:g}" for size in curves.loc[is_unknown, "params"]]
    curves = curves.astype({"schedule": object})
    curves.loc[is_unknown, "schedule"] = texts
    # The end of a decay whose rates are unknown says nothing about a constant rate.
    return curves[curves["schedule"] != ""] if is_unknown.any() else curves


def _planned(trunk: Curve, plan: object) -> Curve:
    """Give a trunk the schedule that leads to its last budget, if that is known."""
    return replace(trunk, schedule=Schedule(*corners_of(plan))) if isinstance(plan, str) and plan else trunk


def _joined(tables: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
