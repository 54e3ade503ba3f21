"""The MLflow client, with short waits and with failures turned into messages."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches
from itertools import count
from pathlib import Path
from traceback import walk_tb
from typing import Any, TypeVar

from mlflow import MlflowClient
from mlflow.entities import Experiment, Run, ViewType
from mlflow.exceptions import MlflowException
from mlflow.store.entities.paged_list import PagedList
from sqlalchemy.exc import SQLAlchemyError

from sl_tracker.credentials import public_uri, redact
from sl_tracker.errors import InputError, SlTrackerError
from sl_tracker.progress import progress
from sl_tracker.tracking import mlflow_internals
from sl_tracker.tracking.address import needs_global_uri, resolve_uri

T = TypeVar("T")

PAGE_SIZE = 2000
# A server's worker has 15 connections to its database, and making a run holds one while it waits for another.
# With 15 such requests at once it could wait for itself.
MOST_REQUESTS_AT_ONCE = 12

# MLflow's defaults wait up to 20 minutes for a hung server, and print links that hold the password.
SHORT_WAITS = {
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_POOL_MAXSIZE": str(MOST_REQUESTS_AT_ONCE),
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
# For callers that keep their records and try again themselves.
NO_RETRIES = SHORT_WAITS | {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
# Finds the words of the innermost error in the nested messages of requests and urllib3.
_CAUSE = re.compile(r"""(?:\[(?:Errno|SSL)[^\]]*\] |\((?:\d+, )?['"])([^'"()\[]+)(?=['"(])""")

# This logger announces new tables, which is noise, and logs database errors that may hold a password.
logging.getLogger("mlflow.store.db.utils").addFilter(lambda record: record.levelno == logging.WARNING)


class StoreError(SlTrackerError):
    """MLflow could not be reached, or refused a request."""


class Unreachable(StoreError):
    """MLflow gave no answer."""


class Denied(StoreError):
    """MLflow refused the credentials."""


@contextmanager
def connect(
    tracking_uri: str | None,
    *,
    create: bool = False,
    waits: Mapping[str, str] = SHORT_WAITS,
    workspace: str | None = None,
) -> Iterator[MlflowClient]:
    """A client whose failures inside the block become a StoreError that holds no password.

    A SQLite file that does not exist is made only with `create`. `workspace` takes the place of the current
    workspace inside the block, and "" is the server's default.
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
        with ExitStack() as settings:
            settings.enter_context(_redacted_logs(uri))
            if workspace is not None and workspace != mlflow_internals.current_workspace():
                settings.enter_context(mlflow_internals.in_workspace(workspace))
            if needs_global_uri(uri):
                settings.enter_context(mlflow_internals.global_tracking_uri(uri))
            yield MlflowClient(uri)
    except (MlflowException, SQLAlchemyError) as error:
        # Not chained: the original's text may hold the password.
        raise explain(error, uri) from None
    finally:
        for name in lent:
            os.environ.pop(name, None)


@contextmanager
def _redacted_logs(uri: str) -> Iterator[None]:
    """MLflow, its plugins and urllib3 quote the address in their own warnings."""

    def clean(record: logging.LogRecord) -> bool:
        if not needs_global_uri(uri) and _is_about_sagemaker(record):
            return False
        record.msg, record.args = redact(record.getMessage(), uri), None
        return True

    places: list[logging.Filterer] = [
        *logging.getLogger("mlflow").handlers,
        logging.getLogger("urllib3.connectionpool"),
    ]
    for place in places:
        place.addFilter(clean)
    try:
        yield
    finally:
        for place in places:
            place.removeFilter(clean)


def _is_about_sagemaker(record: logging.LogRecord) -> bool:
    """Once installed, SageMaker's plugin fails to make its header for every request to any other server."""
    errors = [each for each in record.args or () if isinstance(each, Exception)]
    frames = (frame for error in errors for frame, _ in walk_tb(error.__traceback__))
    return any(frame.f_globals.get("__name__", "").startswith("sagemaker_mlflow.") for frame in frames)


def explain(error: Exception, uri: str) -> StoreError:
    """What went wrong with a request to the store at `uri`, in one line."""
    where, text = public_uri(uri), " ".join(redact(str(error), uri, short_words=True).split())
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
    return StoreError(f"MLflow at {where} answered: {text[:600]}")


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
    """End a run. `set_terminated` would also print links that hold the password, and stop async logging."""
    mlflow_internals.set_run_status(client, run_id, status, time)


@contextmanager
def files_of(client: MlflowClient, run: Run) -> Iterator[Any]:
    """The store of a run's files. Inside the block, the failures of cloud libraries become messages."""
    where = public_uri(run.info.artifact_uri).partition(run.info.run_id)[0]
    try:
        yield mlflow_internals.artifact_repository(client, run)
    except ImportError as error:
        module = (error.name or str(error)).partition(".")[0]
        cure = "pip install boto3" if module.startswith("boto") else "install it"
        raise StoreError(
            f"MLflow needs the module {module} for the files at {where}; {cure}, or use a tracking server "
            "that serves the artifacts"
        ) from None
    except (SlTrackerError, MlflowException, OSError):
        raise
    except Exception as error:
        # Each cloud's library has error classes of its own, and none of them need be installed.
        text = redact(redact(str(error), client.tracking_uri), run.info.artifact_uri)[:300]
        raise StoreError(f"cannot use the files at {where}: {text} ({type(error).__name__})") from None


def every_page(search: Callable[..., PagedList[T]]) -> Iterator[T]:
    """All that one of the client's searches finds."""
    yield from (page := search())
    while page.token:
        yield from (page := search(page_token=page.token))


def all_runs(client: MlflowClient, experiment_ids: Sequence[str], where: str = "") -> list[Run]:
    """Every run of these experiments that matches the filter `where`, deleted ones too, newest first.

    Some servers that speak MLflow's protocol, such as GitLab's, ignore filters. What comes back is therefore
    checked here. MLflow's filters have no way to quote text, so keep users' text out of `where`.
    """
    # Pages are offsets, so a run that starts meanwhile makes another come twice.
    runs: dict[str, Run] = {}
    token = None
    for _ in progress(count(), "Reading pages of runs"):
        page = client.search_runs(list(experiment_ids), where, ViewType.ALL, PAGE_SIZE, page_token=token)
        asked_for = [run for run in page if run.info.experiment_id in experiment_ids]
        runs.update((run.info.run_id, run) for run in mlflow_internals.matching_runs(asked_for, where))
        if not (token := page.token):
            break
    return list(runs.values())
