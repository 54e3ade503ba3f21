"""Publishes a running trunk's expected curve as a run of its own, which MLflow charts beside the trunk.

A training run is never written to, and MLflow cannot replace a metric. A new forecast therefore gets a new
run, which takes over the record of the earlier forecasts, and the run before it is deleted.
"""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from time import time_ns

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Metric, Run
from mlflow.exceptions import MlflowException

from sl_tracker.analysis.ledger import SAME_TOKENS, TrunkForecast
from sl_tracker.analysis.watch import WatchedTrunk
from sl_tracker.numerics import evenly_spaced
from sl_tracker.tracking import keys
from sl_tracker.tracking.client import end_run
from sl_tracker.tracking.publishing.descriptions import escape_markdown
from sl_tracker.tracking.reading.experiments import is_active
from sl_tracker.tracking.reading.tracked_study import TrackedStudy
from sl_tracker.tracking.reading.trunk_forecasts import forecast_runs, forecasts_in

# A trunk gets a new forecast once its tokens have grown by this factor, which bounds the number of runs.
_GROWTH = 1.25
# These keep the record within the length of a tag, and the metrics within one request.
_MOST_FORECASTS, _MOST_EVALUATIONS = 50, 80


def publish_expected_curves(client: MlflowClient, study: TrackedStudy) -> None:
    runs = forecast_runs(study.lineage)
    for run_id, trunk in study.watch.trunks.items():
        earlier = runs.get(run_id, [])
        record, latest = forecasts_in(earlier), _latest_forecast(trunk)
        is_shown = any(is_active(run) and run.info.status == "FINISHED" for run in earlier)
        if latest is None or (is_shown and record and not _is_news(latest, record[-1])):
            continue
        if not record or _is_news(latest, record[-1]):
            record = [*record, latest][-_MOST_FORECASTS:]
        _publish(client, study, run_id, trunk, record)
        _delete(client, earlier)


def _latest_forecast(trunk: WatchedTrunk) -> TrunkForecast | None:
    """Give the forecast at the latest evaluation. With no planned decay, its loss is NaN."""
    last = trunk.evaluations.iloc[-1]
    if trunk.obstacle or not math.isfinite(last["loss"]):
        return None
    end = trunk.future["tokens"].iloc[-1] if len(trunk.future) else math.nan
    numbers = last["tokens"], end, last["final"], last["final_low"], last["final_high"]
    return TrunkForecast(time_ns() // 10**6 / 1000, *(float(f"{number:.6g}") for number in numbers))


def _is_news(latest: TrunkForecast, before: TrunkForecast) -> bool:
    has_other_end = math.isfinite(latest.loss) and not (
        math.isfinite(before.loss) and math.isclose(latest.tokens, before.tokens, rel_tol=SAME_TOKENS)
    )
    return has_other_end or latest.tokens_so_far >= _GROWTH * before.tokens_so_far


def _publish(
    client: MlflowClient,
    study: TrackedStudy,
    run_id: str,
    trunk: WatchedTrunk,
    record: Sequence[TrunkForecast],
) -> None:
    now, status = time_ns() // 10**6, trunk.status
    tags = {
        **keys.marks(keys.FORECAST),
        keys.FORECAST_OF: run_id,
        keys.MEANING: study.lineage.meaning,
        keys.FORECASTS: json.dumps(record, separators=(",", ":")),
        keys.NOTE: keys.value(escape_markdown(f"{status.name.capitalize()}: {status.finding}")),
    }
    name = keys.value(f"expected: {trunk.evaluations['name'].iloc[-1]}")[: keys.LONGEST_NAME]
    run = client.create_run(study.experiments.found[0].experiment_id, now, tags, name)
    client.log_batch(run.info.run_id, _metrics(trunk, now), synchronous=True)
    end_run(client, run.info.run_id, "FINISHED", now)


def _metrics(trunk: WatchedTrunk, time: int) -> list[Metric]:
    """Log the curve under the trunk's own key, so that one chart holds both."""
    past = trunk.evaluations.iloc[evenly_spaced(len(trunk.evaluations), _MOST_EVALUATIONS)]
    curve = pd.concat([past.assign(loss=past["expected"]), trunk.future])
    columns = {
        keys.TRUNK_METRIC + "loss": "loss",
        keys.TRUNK_METRIC + keys.EVALUATED_TOKENS: "tokens",
        **{keys.FORECAST_METRIC + name: name for name in ("low", "high", "final", "final_low", "final_high")},
    }
    return [
        Metric(key, float(value), time, int(step))
        for key, column in columns.items()
        for step, value in zip(curve["step"], curve[column], strict=True)
        if math.isfinite(value)
    ]


def _delete(client: MlflowClient, runs: Sequence[Run]) -> None:
    for run in filter(is_active, runs):
        # This user may not be allowed to delete, and another job may have done so already.
        with suppress(MlflowException):
            client.delete_run(run.info.run_id)
