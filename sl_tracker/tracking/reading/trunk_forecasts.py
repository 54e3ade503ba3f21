"""Reads what was forecast for running trunks, from the runs that show their expected curves."""

import json
from collections import defaultdict

from mlflow.entities import Run

from sl_tracker.analysis.ledger import TrunkForecast
from sl_tracker.tracking import keys
from sl_tracker.tracking.reading.lineage import Lineage


def forecast_runs(lineage: Lineage) -> dict[str, list[Run]]:
    """Give the runs that hold each trunk's forecasts, by the trunk's run id. They come oldest first.

    Deleted ones are among them, and those that speak of another loss are not.
    """
    found = defaultdict(list)
    for run in sorted(lineage.experiments.runs.values(), key=lambda run: run.info.start_time or 0):
        tags = run.data.tags
        if tags.get(keys.KIND) == keys.FORECAST and tags.get(keys.MEANING) == lineage.meaning:
            found[tags.get(keys.FORECAST_OF, "")].append(run)
    return found


def forecasts_in(runs: list[Run]) -> list[TrunkForecast]:
    """Give a trunk's forecasts, oldest first. Each of its runs repeats those of the one before."""
    for run in reversed(runs):
        try:
            stored = json.loads(run.data.tags[keys.FORECASTS])
            return [TrunkForecast(*map(float, numbers)) for numbers in stored]
        except (KeyError, TypeError, ValueError):
            continue  # Anyone can edit a tag.
    return []
