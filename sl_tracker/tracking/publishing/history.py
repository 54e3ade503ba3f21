"""What the earlier analyses of a study say about the new one."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from sl_tracker.analysis.ledger import Publication, empty_ledger, joined, new_entries, read_ledger
from sl_tracker.errors import InputError, SlTrackerError
from sl_tracker.fitting.result import Fit
from sl_tracker.tracking.address import redact
from sl_tracker.tracking.publishing.artifacts import FIT_FILE, LEDGER_FILE, artifacts_of

T = TypeVar("T")


def recall(
    client: MlflowClient, history: Sequence[Run], fit: Fit
) -> tuple[Fit | None, pd.DataFrame, pd.DataFrame]:
    """The previous fit, the ledger brought up to date, and the entries that are new in it."""
    if not history:
        return None, empty_ledger(), empty_ledger()
    runs = {run.info.run_id: run for run in history}
    fit_of = cache(lambda run_id: _open(client, runs[run_id], FIT_FILE, Fit.load))
    ledger = _open(client, history[-1], LEDGER_FILE, read_ledger)
    earlier = [Publication(id, (run.info.end_time or run.info.start_time) / 1000) for id, run in runs.items()]
    entries = new_entries(fit.points, ledger, earlier, fit_of)
    return fit_of(history[-1].info.run_id), joined(ledger, entries), entries


def _open(client: MlflowClient, run: Run, name: str, read: Callable[[Path], T]) -> T:
    with TemporaryDirectory() as folder:
        try:
            artifacts_of(client, run).download_artifacts(name, folder)  # type: ignore[no-untyped-call]
            return read(Path(folder, name))
        except (InputError, MlflowException, OSError) as error:
            # Going on without it would drop the track record in silence.
            raise SlTrackerError(
                f"cannot read {name} of the earlier analysis {run.info.run_id} "
                f"({redact(str(error), client.tracking_uri)[:300]}). If it is lost for good, delete that run "
                "in MLflow, and the next analysis goes on from the one before it"
            ) from None
