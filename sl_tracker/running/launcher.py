"""The seam between the driver and the places where jobs run."""

import os
import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, Self

import psutil

from sl_tracker.running.history import Attempt
from sl_tracker.running.launched_job import LaunchedJob

# The clock that start times are derived from is adjusted now and then.
_SAME_START_SECONDS = 2


class Launcher(Protocol):
    """Starts jobs and says whether they still run. What to run, and what came of it, is the driver's affair.

    An attempt is written to MLflow with its handle before it starts. So whenever a driver dies, the next one
    can ask about everything that may be running.
    """

    def reserve(self, slot: int) -> dict[str, Any]:
        """Give the handle, fit for JSON, by which the slot's next job will be known. No job starts."""

    def start(self, job: LaunchedJob, attempt: Attempt) -> None:
        """Start the job, which must in the end run in a `JobProcess`."""

    def is_running(self, attempt: Attempt) -> bool | None:
        """Whether an attempt of any driver runs or waits to. None means that it cannot be seen from here."""

    def has_died(self, attempt: Attempt) -> bool:
        """Whether an attempt that left no exit code counts as a crash, and not as an interruption."""

    def stop(self, attempt: Attempt, at_once: bool) -> None:
        """Have an attempt save a checkpoint and exit, or kill it `at_once`. This does not wait."""

    def close(self) -> None:
        """Let go of what is idle. Jobs go on."""


class ProcessId(NamedTuple):
    """Tells a process from every other, even from a later one with the same number."""

    host: str
    pid: int
    started: float

    @classmethod
    def of(cls, pid: int) -> Self:
        return cls(platform.node(), pid, psutil.Process(pid).create_time())

    def is_alive(self) -> bool | None:
        """None means that it is on another machine."""
        if self.host != platform.node():
            return None
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            is_same = abs(process.create_time() - self.started) < _SAME_START_SECONDS
            return is_same and process.status() != psutil.STATUS_ZOMBIE
        return False


def job_variables(uri: str, workspace: str) -> Mapping[str, str]:
    """What a job's environment needs beyond the driver's. Credentials travel only here, never in a file."""
    variables = {"MLFLOW_TRACKING_URI": uri, "PYTHONUNBUFFERED": "1"}
    return variables | ({"MLFLOW_WORKSPACE": workspace} if workspace else {})


def python_path() -> Mapping[str, str]:
    """Lets another interpreter import whatever the driver's can."""
    return {"PYTHONPATH": os.pathsep.join(os.path.realpath(folder) for folder in sys.path)}
