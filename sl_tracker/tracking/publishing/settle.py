"""The steps that follow publication. Every pass repeats them, so one job finishes what another began."""

from collections.abc import Sequence

from mlflow import MlflowClient
from mlflow.entities import Experiment

from sl_tracker.tracking.client import end_run
from sl_tracker.tracking.publishing.description import point_to
from sl_tracker.tracking.publishing.series import ALIAS, Series
from sl_tracker.tracking.writer import now


def settle(client: MlflowClient, series: Series, experiments: Sequence[Experiment]) -> None:
    """Writes nothing when all is in place."""
    if (latest := series.latest) and latest.info.status != "FINISHED":
        end_run(client, latest.info.run_id, "FINISHED", now())
    series.clear_losers(client)
    if latest:
        for experiment in experiments:
            point_to(client, experiment, latest)
    if series.best not in (0, series.current):
        client.set_registered_model_alias(series.model, ALIAS, str(series.best))
