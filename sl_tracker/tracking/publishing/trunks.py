"""A study's trunks as MLflow has them now, with the running ones watched."""

import math
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Run

from sl_tracker.analysis.names import digest
from sl_tracker.analysis.watch import follow, standing
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.points.table import usable
from sl_tracker.tracking import keys
from sl_tracker.tracking.curves import read_curves
from sl_tracker.tracking.publishing.reading import Reading
from sl_tracker.tracking.rows import number

_WATCH_COLUMNS = ["run", "name", "run_id", "experiment_id", "params", "tokens", "loss"]
_DECAYED = 0.9


@dataclass(frozen=True)
class Trunks:
    """Curves cost requests, so they are read only when something asks for them."""

    client: MlflowClient
    reading: Reading
    study: str

    @cached_property
    def latest(self) -> str:
        """Changes when a running trunk is evaluated, ends or is tagged. Empty when none is running."""
        states = {
            run_id: (run.data.metrics.get(keys.TRUNK_METRIC + keys.EVALUATED_TOKENS), run.data.tags)
            for run_id, run in self.reading.running.items()
            if run.data.tags.get(keys.KIND) == keys.TRUNK
        }
        return digest(states) if states else ""

    @cached_property
    def curves(self) -> pd.DataFrame:
        reading = self.reading
        return read_curves(self.client, reading.runs, study=self.study, columns=reading.options.mapping)

    @cached_property
    def followed(self) -> dict[str, pd.DataFrame]:
        """By run id."""
        if not self.latest or self.curves.empty:
            return {}
        points, curves = self.reading.studies[self.study], self.curves
        # A trunk whose every branch was left out, such as a sweep's loser, is no yardstick.
        branched = points.loc[~points["run_id"].isin(curves["run_id"]), "run"]
        others = curves[~curves["run"].isin(set(branched) - set(usable(points)["run"]))]
        ids = set(others["run_id"])
        ends = {run.info.run_id: _steady_until(run) for run in self.reading.runs if run.info.run_id in ids}
        others = others[others["tokens"] <= others["run_id"].map(ends).astype(float)]
        running = curves.loc[curves["running"], _WATCH_COLUMNS].groupby("run_id")
        return {str(run_id): follow(rows, others) for run_id, rows in running}

    @cached_property
    def standings(self) -> dict[str, Diagnostic]:
        return {run_id: standing(rows) for run_id, rows in self.followed.items()}

    @property
    def watch(self) -> pd.DataFrame | None:
        return pd.concat(self.followed.values(), ignore_index=True) if self.followed else None

    @property
    def alerts(self) -> list[Diagnostic]:
        return [
            self.standings[run_id] for run_id, rows in self.followed.items() if rows["off_track"].iloc[-1]
        ]

    @property
    def off_track(self) -> str:
        return " ".join(run_id for run_id, found in self.standings.items() if found.serious)

    @property
    def tags(self) -> dict[str, str]:
        words = " ".join(f"{found.name.capitalize()}: {found.finding}" for found in self.standings.values())
        tags = {keys.WATCH: words[: keys.LONGEST_VALUE], keys.OFF_TRACK: self.off_track}
        return tags | {keys.WATCHED: self.latest}


def _steady_until(trunk: Run) -> float:
    """The tokens seen at the full rate. Decay lowers the loss, and would make any steady trunk look bad."""
    metrics, params = trunk.data.metrics, trunk.data.params
    peak = number(params.get(keys.FACT + "lr"))
    if not metrics.get(keys.TRUNK_METRIC + "lr", math.nan) < _DECAYED * peak:
        return math.inf
    # With a schedule of the user's own there is no telling where the decay began.
    decay = number(params.get(keys.FACT + "decay", "1"))
    return float((1 - decay) * metrics[keys.TRUNK_METRIC + keys.EVALUATED_TOKENS])
