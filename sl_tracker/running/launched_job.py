"""What passes between a study's driver and a job: the job on its way out, and its report on the way back.

The callback reads this, so it loads no heavy library.
"""

import json
import os
import signal
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from sl_tracker.design.jobs import Job
from sl_tracker.errors import InputError

JOB_VARIABLE = "SL_TRACKER_JOB"
VERSION = 1
# How a job exits when it has stopped because it was asked to, as a shell reports a death by SIGTERM.
INTERRUPTED_EXIT = 128 + signal.SIGTERM
_REPORT_FILE = "report.json"


@dataclass(frozen=True, kw_only=True)
class LaunchedJob(Job):
    """One attempt at a `Job`, with the places where its results go.

    Attributes:
        experiment, tracking_uri, study: Where its points go. The address holds no credentials.
        trunk: The `sl.id` of its MLflow run, which all attempts at the job share.
        attempt: The number of this attempt's entry in the study's journal.
        folder: This attempt's own folder, which holds its log. Other files of the job may go there too.
    """

    experiment: str | None = None
    tracking_uri: str | None = None
    study: str | None = None
    trunk: str = ""
    attempt: int = 0
    folder: str = ""

    def to_json(self) -> str:
        return json.dumps(self.record() | {"version": VERSION})


def checkpoint_dir(folder: str) -> Path:
    """Where the attempt with this folder finds its job's checkpoint, and leaves one for later attempts."""
    return Path(folder).with_name("checkpoint")


def current_job() -> Job | None:
    """Find the job that a study has started this process for.

    The callback does this by itself. A script needs it only to learn which model to build.

    Returns:
        The job, or None if the process was not started by a study. A size that is no number is text.

    Raises:
        InputError: The variable SL_TRACKER_JOB is damaged, or comes from another version of sl-tracker.

    Example:
        >>> job = sl_tracker.current_job()
        >>> width = job.size if job else 256
    """
    if not (text := os.environ.get(JOB_VARIABLE)):
        return None
    try:
        record = json.loads(text)
        if record.pop("version") == VERSION:
            return LaunchedJob.from_record(record)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(f"{JOB_VARIABLE} holds no job, but {text!r:.80}; pass it on unchanged") from None
    raise InputError(f"{JOB_VARIABLE} comes from another version of sl-tracker; install the driver's here")


@dataclass
class Report:
    """What the callback tells the driver about an attempt.

    Attributes:
        flops: What the attempt has spent. While it runs this is raised before the work is done, so it is
            never too low, even if the process is killed.
        kept_flops: The part of the job's cost that its checkpoint saves a later attempt.
        tokens: How far the trunk has come.
        stopped: "diverged" or "too costly", if the callback has ended the job early, and `reason` says more.
    """

    flops: float = 0.0
    kept_flops: float = 0.0
    tokens: int = 0
    params: float | None = None
    flops_per_token: float | None = None
    stopped: str = ""
    reason: str = ""

    @staticmethod
    def fact(attempt: int) -> str:
        """The name under which the last report also goes to MLflow, for a job that shares no disk."""
        return f"report.{attempt}"

    @staticmethod
    def start_fact(attempt: int) -> str:
        """The name under which MLflow learns that the attempt has begun to train."""
        return f"began.{attempt}"

    @classmethod
    def read(cls, folder: str) -> Self | None:
        try:
            return cls(**json.loads(Path(folder, _REPORT_FILE).read_text()))
        except (OSError, ValueError):
            return None

    def write(self, folder: str) -> None:
        write_whole(Path(folder, _REPORT_FILE), self.to_json())

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def write_whole(path: Path, text: str) -> None:
    """Write a small file that another process reads, so that it appears complete or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}")
    partial.write_text(text)
    partial.replace(path)
