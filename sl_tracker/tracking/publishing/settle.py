"""The steps that follow publication. Every pass repeats them, so one job finishes what another began."""

from collections.abc import Sequence

from mlflow import MlflowClient
from mlflow.entities import Experiment
from mlflow.exceptions import MlflowException

from sl_tracker.tracking.client import end_run
from sl_tracker.tracking.publishing.description import point_to
from sl_tracker.tracking.publishing.series import ALIAS, Series
from sl_tracker.tracking.spool.writer import now


def settle(client: MlflowClient, series: Series, experiments: Sequence[Experiment]) -> None:
    """Writes nothing when all is in place."""
    # A database refuses all but one of the jobs that insert a tag or an alias at once; a retry updates it.
    inserts = 2 * len(experiments) + 1
    for refusals in range(inserts + 1):
        try:
            _settle(client, series, experiments)
            return
        except MlflowException as error:
            if error.error_code != "BAD_REQUEST" or refusals == inserts:
                raise


def _settle(client: MlflowClient, series: Series, experiments: Sequence[Experiment]) -> None:
    if (latest := series.latest) and latest.info.status != "FINISHED":
        end_run(client, latest.info.run_id, "FINISHED", now())
    series.clear_losers(client)
    if latest:
        for experiment in experiments:
            point_to(client, experiment, latest)
    if series.best not in (0, series.current):
        client.set_registered_model_alias(series.model, ALIAS, str(series.best))
