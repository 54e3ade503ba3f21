"""Runs jobs on a Slurm cluster, through submitit."""

import math
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.helpers import DelayedSubmission, TorchDistributedEnvironment

from sl_tracker.errors import InputError, SlTrackerError
from sl_tracker.running.history import Attempt
from sl_tracker.running.launched_job import INTERRUPTED_EXIT, LaunchedJob
from sl_tracker.running.launcher import ProcessId, job_variables, python_path
from sl_tracker.running.training import Function, JobProcess, Training, exit_codes
from sl_tracker.tracking.address import is_on_disk
from sl_tracker.tracking.spool.writer import SPOOL_ONLY

# submitit's own default is five minutes. A job that reaches its limit is requeued and resumes.
_DEFAULT_MINUTES = 240
_MOST_TIMEOUTS = 100
# Controllers are easily overloaded, so the queue is read often only while a job is known to be ending.
_QUEUE_SECONDS, _QUEUE_SECONDS_WHILE_ENDING = 10.0, 0.5
_ENDING_SECONDS = 30
_LONGEST_SUBMISSION_SECONDS = 600
_ANSWER_SECONDS = 120


class SlurmLauncher:
    """A `Launcher` whose handle is the Slurm job's name, since that can be chosen before it is submitted.

    `options` are those of submitit's `SlurmExecutor`. Its entry "sizes" holds other options for some sizes.
    """

    def __init__(self, training: Training, options: Mapping[str, Any], uri: str, workspace: str) -> None:
        self._training, self._options = training, options
        self._variables = {
            **job_variables(uri, workspace),
            **(python_path() if isinstance(training, Function) else {}),
            # Several machines that write to one SQLite file can corrupt it, so then only the driver does.
            **({SPOOL_ONLY: "1"} if is_on_disk(uri) else {}),
        }
        self._queued: set[str] = set()
        self._read_at = -math.inf
        self._submitted: set[str] = set()
        self._stopped: set[str] = set()
        self._exited_at: dict[str, float] = {}

    def check(self, sizes: Mapping[Any, Any]) -> None:
        """Refuse wrong options before anything is written."""
        by_size = self._options.get("sizes", {}) if isinstance(self._options, Mapping) else None
        if not isinstance(by_size, Mapping) or not all(isinstance(x, Mapping) for x in by_size.values()):
            raise InputError("slurm takes a mapping of options, and its entry sizes one for each size")
        if unknown := set(map(str, by_size)) - set(map(str, sizes)):
            raise InputError(f"slurm has options for the size {min(unknown)}, which is not among the sizes")
        for size in sizes:
            self._executor(size, "check", ".")

    def reserve(self, slot: int) -> dict[str, Any]:
        return {"launcher": "slurm", "name": f"sl-tracker-{uuid.uuid4().hex[:12]}"}

    def start(self, job: LaunchedJob, attempt: Attempt) -> None:
        name = attempt.handle["name"]
        self._submitted.add(name)
        try:
            # sbatch passes its own environment on, so a password need not be written into the script.
            with patch.dict(os.environ, self._variables):
                self._executor(job.size, name, job.folder).submit(_Task(self._training, job))
        except (FailedJobError, FailedSubmissionError) as error:
            raise SlTrackerError(f"Slurm refused the job: {error}") from None
        self._queued.add(name)

    def is_running(self, attempt: Attempt) -> bool | None:
        codes, name = exit_codes(attempt.folder), attempt.handle["name"]
        if codes.get(0) == 0 and not any(codes.values()):
            return False
        # A job that has exited soon leaves the queue, unless it was requeued.
        exited_at = self._exited_at.setdefault(name, time.monotonic()) if codes else -math.inf
        is_ending = time.monotonic() < exited_at + _ENDING_SECONDS or name in self._stopped
        pause = _QUEUE_SECONDS_WHILE_ENDING if is_ending else _QUEUE_SECONDS
        if name not in self._queued or time.monotonic() > self._read_at + pause:
            self._read_queue({*self._queued, name})
        if name not in self._queued and self._may_be_on_its_way(attempt):
            self._queued.add(name)
        return name in self._queued

    def has_died(self, attempt: Attempt) -> bool:
        # Slurm opens this log when the job starts on a node.
        return attempt.handle["name"] not in self._stopped and any(Path(attempt.folder).glob("*_log.out"))

    def stop(self, attempt: Attempt, at_once: bool) -> None:
        # Slurm sends SIGTERM, and SIGKILL after its own grace time.
        _ask(["scancel", "--name", attempt.handle["name"]])
        self._stopped.add(attempt.handle["name"])

    def close(self) -> None:
        """Nothing is held."""

    def _may_be_on_its_way(self, attempt: Attempt) -> bool:
        """Whether another driver may be in the middle of submitting a job that the queue does not have."""
        if attempt.handle["name"] in self._submitted | self._stopped or self.has_died(attempt):
            return False
        is_recent = time.time() < attempt.time + _LONGEST_SUBMISSION_SECONDS
        return is_recent and ProcessId(*attempt.driver).is_alive() is not False

    def _read_queue(self, names: set[str]) -> None:
        """Use squeue, since sacct needs accounting. While it fails, every job is taken to be still there."""
        answer = _ask(["squeue", "--noheader", "--all", "--format=%j", "--name", ",".join(names)])
        self._queued, self._read_at = names if answer is None else set(answer.split()), time.monotonic()

    def _executor(self, size: Any, name: str, folder: str) -> submitit.SlurmExecutor:
        by_size = {str(key): options for key, options in self._options.get("sizes", {}).items()}
        options = {"time": _DEFAULT_MINUTES, **self._options, **by_size.get(str(size), {})}
        options.pop("sizes", None)
        options.setdefault("ntasks_per_node", options.get("gpus_per_node", 1))
        options["additional_parameters"] = {"requeue": True, **options.get("additional_parameters", {})}
        # Without this, the other ranks would wait for one that has crashed until the time limit.
        options["srun_args"] = ["--kill-on-bad-exit=1", *options.get("srun_args", ())]
        try:
            executor = submitit.SlurmExecutor(
                folder, _MOST_TIMEOUTS, math.inf, python=options.pop("python", None)
            )
            executor.update_parameters(**options | {"job_name": name, "stderr_to_stdout": True})
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"slurm: {error}") from None
        return executor


def _ask(command: list[str]) -> str | None:
    """The output of one of Slurm's commands, or None if the controller did not answer."""
    # SQUEUE_PARTITION and the like would hide jobs, which would then be launched again.
    variables = {
        key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SCANCEL_"))
    }
    try:
        return subprocess.check_output(
            command, text=True, env=variables, stderr=subprocess.DEVNULL, timeout=_ANSWER_SECONDS
        )
    except subprocess.SubprocessError:
        return None


class _Task:
    """What each task of a Slurm job runs."""

    def __init__(self, training: Training, job: LaunchedJob) -> None:
        self._training, self._job = training, job
        self._process: JobProcess | None = None

    def __call__(self) -> None:
        place = submitit.JobEnvironment()
        if place.num_tasks > 1:
            TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        # submitit ignores SIGTERM, which is how Slurm announces a pre-emption or a cancellation.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._training.prepare()
        self._process = process = JobProcess(self._training, self._job, place.global_rank)
        signal.signal(signal.SIGTERM, lambda *_: process.stop())
        if process.wait() not in (0, INTERRUPTED_EXIT):
            sys.exit(1)

    def checkpoint(self) -> DelayedSubmission:
        """submitit calls this on the first task before the time limit, and then requeues what it gives."""
        if self._process is not None:
            self._process.stop()
            self._process.wait()
        return DelayedSubmission(_Task(self._training, self._job))
