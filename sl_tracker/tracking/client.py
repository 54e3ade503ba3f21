"""The MLflow client, with short waits and with failures turned into messages."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import count
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Experiment, Run, RunStatus, ViewType
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import SQLAlchemyError

from sl_tracker.errors import InputError, SlTrackerError
from sl_tracker.progress import progress
from sl_tracker.tracking.address import public_uri, redact, resolve_uri

PAGE_SIZE = 2000

# MLflow's defaults wait up to 20 minutes for a hung server, and print links that hold the password.
SHORT_WAITS = {
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
# For callers that keep their records and try again themselves.
NO_RETRIES = SHORT_WAITS | {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
# The words of the innermost error, in the nest that requests and urllib3 make of it.
_CAUSE = re.compile(r"""(?:\[(?:Errno|SSL)[^\]]*\] |\((?:\d+, )?['"])([^'"()\[]+)(?=['"(])""")

# Its news of creating tables is noise, and it logs database errors whole that we report redacted.
logging.getLogger("mlflow.store.db.utils").addFilter(lambda record: record.levelno == logging.WARNING)


class StoreError(SlTrackerError):
    """MLflow could not be reached, or refused a request."""


class Unreachable(StoreError):
    """MLflow gave no answer."""


class Denied(StoreError):
    """MLflow refused the credentials."""


@contextmanager
def connect(
    tracking_uri: str | None, *, create: bool = False, waits: Mapping[str, str] = SHORT_WAITS
) -> Iterator[MlflowClient]:
    """A client whose failures inside the block become a StoreError that holds no password.

    A SQLite file that does not exist is made only with `create`.
    """
    uri = resolve_uri(tracking_uri)
    if not create and uri.startswith("sqlite:///") and "?" not in uri:
        path = Path(uri.removeprefix("sqlite:///"))
        if not path.exists():
            raise InputError(
                f"there is no MLflow store at {path}; name yours with --tracking-uri or MLFLOW_TRACKING_URI"
            )
    # MLflow takes these from the environment only. The user's own values stand.
    lent = {name: value for name, value in waits.items() if name not in os.environ}
    os.environ.update(lent)
    try:
        yield MlflowClient(uri)
    except (MlflowException, SQLAlchemyError) as error:
        # Not chained: the original's text may hold the password.
        raise explain(error, uri) from None
    finally:
        for name in lent:
            os.environ.pop(name, None)


def explain(error: Exception, uri: str) -> StoreError:
    """What went wrong with a request to the store at `uri`, in one line."""
    where, text = public_uri(uri), " ".join(redact(str(error), uri).split())
    if isinstance(error, MlflowException) and error.get_http_status_code() in (401, 403):  # type: ignore[no-untyped-call]
        return Denied(
            f"MLflow at {where} refused the credentials; check MLFLOW_TRACKING_USERNAME and "
            "MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN, and that user's permissions"
        )
    if "failed with timeout" in text or "timed out" in text:
        return Unreachable(f"MLflow at {where} did not answer in time")
    if "failed with exception" in text:
        cause = (_CAUSE.findall(text) or [text[-200:]])[-1].strip()
        return Unreachable(f"MLflow at {where} cannot be reached ({cause})")
    return StoreError(f"MLflow at {where} answered: {text[:400]}")


def find_experiment(
    client: MlflowClient, name: str, *, create: bool = False, artifacts: str | None = None
) -> Experiment:
    """`artifacts` is where an experiment that has to be created keeps its files."""
    if not isinstance(name, str) or not name:
        raise InputError(f"an experiment is named by text that is not empty, not {name!r}")
    experiment = client.get_experiment_by_name(name)
    if experiment is None and create:
        try:
            client.create_experiment(name, artifacts)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        experiment = client.get_experiment_by_name(name)
    where = public_uri(client.tracking_uri)
    if experiment is None:
        names = [other.name for other in client.search_experiments()]
        nearest = ", ".join(map(repr, get_close_matches(name, names, n=8, cutoff=0)))
        raise InputError(f"there is no experiment {name!r} at {where}; it has {nearest or 'none'}")
    if experiment.lifecycle_stage != "active":
        raise InputError(
            f"the experiment {name!r} at {where} is deleted; choose another name, or restore it with "
            f"`mlflow experiments restore --experiment-id {experiment.experiment_id}`"
        )
    return experiment


def end_run(client: MlflowClient, run_id: str, status: str, time: int) -> None:
    """Like `set_terminated`, which also prints links that hold the password and stops async logging."""
    client._tracking_client.store.update_run_info(run_id, RunStatus.from_string(status), time, None)


def all_runs(client: MlflowClient, experiment_ids: Sequence[str], where: str = "") -> list[Run]:
    """Every matching run, deleted ones too, newest first. Filters cannot quote: keep users' text out."""
    # Pages are offsets, so a run that starts meanwhile makes one come twice.
    runs: dict[str, Run] = {}
    token = None
    for _ in progress(count(), "Reading pages of runs"):
        page = client.search_runs(list(experiment_ids), where, ViewType.ALL, PAGE_SIZE, page_token=token)
        runs.update((run.info.run_id, run) for run in page)
        if not (token := page.token):
            break
    return list(runs.values())
