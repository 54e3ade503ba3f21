"""Runs jobs in processes on this machine, with one worker for each slot."""

import fcntl
import os
import pickle
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sl_tracker.running.history import Attempt
from sl_tracker.running.launched_job import LaunchedJob
from sl_tracker.running.launcher import ProcessId, job_variables, python_path
from sl_tracker.running.training import Function, Training, exit_codes
from sl_tracker.running.worker import LOCK_FILE


def visible_gpus() -> list[str]:
    """The NVIDIA GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in map(str.strip, listed.split(",")) if name not in ("", "-1")]
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return [index for index in answer.stdout.split() if index.isdigit() and not answer.returncode]


class LocalLauncher:
    """A `Launcher` whose handle names the worker that has the job."""

    def __init__(self, training: Training, slots: int, uri: str, workspace: str) -> None:
        self._training, self._slots = training, slots
        self._uri, self._workspace = uri, workspace
        self._workers: dict[int, subprocess.Popen[bytes]] = {}
        self._started: set[int] = set()

    def reserve(self, slot: int) -> dict[str, Any]:
        # All workers start together, so that none has yet to load PyTorch when its first job comes.
        for each in range(self._slots):
            if each in self._workers and self._workers[each].poll() is None:
                continue
            worker = self._workers[each] = subprocess.Popen(
                [sys.executable, "-P", "-m", "sl_tracker.running.worker"],
                stdin=subprocess.PIPE,
                # A worker that outlives its driver must not keep a pipe open that somebody reads to its end.
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=self._variables(each),
                # Ctrl-C and a closed terminal are for the driver alone.
                start_new_session=True,
            )
            _send(worker, (self._training, self._uri, self._workspace))
        return {"launcher": "local", "worker": ProcessId.of(self._workers[slot].pid)}

    def start(self, job: LaunchedJob, attempt: Attempt) -> None:
        self._started.add(attempt.number)
        _send(self._workers[attempt.slot], job)

    def is_running(self, attempt: Attempt) -> bool | None:
        if exit_codes(attempt.folder):
            return False
        is_alive = ProcessId(*attempt.handle["worker"]).is_alive()
        return is_alive or _is_locked(Path(attempt.folder, LOCK_FILE)) or is_alive

    def has_died(self, attempt: Attempt) -> bool:
        # A worker that went while no driver was watching most likely went with the driver, as in a reboot.
        return attempt.number in self._started

    def stop(self, attempt: Attempt, at_once: bool) -> None:
        self._started.discard(attempt.number)
        if (worker := ProcessId(*attempt.handle["worker"])).is_alive():
            with suppress(ProcessLookupError):
                os.kill(worker.pid, signal.SIGUSR1 if at_once else signal.SIGTERM)

    def close(self) -> None:
        for worker in self._workers.values():
            assert worker.stdin is not None
            with suppress(BrokenPipeError):
                worker.stdin.close()
        for worker in self._workers.values():
            with suppress(subprocess.TimeoutExpired):
                worker.wait(0.2)
        self._workers = {}

    def _variables(self, slot: int) -> Mapping[str, str]:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        variables = {
            "OMP_NUM_THREADS": str(max(1, cores // self._slots)),
            # Otherwise a library that asks for a GPU as it is imported makes CUDA unusable in a fork.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
            **os.environ,
            **job_variables(self._uri, self._workspace),
            # A command may run another Python, which must not be given the packages of this one.
            **(python_path() if isinstance(self._training, Function) else {}),
        }
        if gpus := visible_gpus():
            variables["CUDA_VISIBLE_DEVICES"] = gpus[slot % len(gpus)]
        return variables


def _send(worker: subprocess.Popen[bytes], order: object) -> None:
    assert worker.stdin is not None
    # A worker that has died is noticed when the driver next asks whether its job runs.
    with suppress(BrokenPipeError):
        pickle.dump(order, worker.stdin)
        worker.stdin.flush()


def _is_locked(path: Path) -> bool:
    try:
        with path.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
