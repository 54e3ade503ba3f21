"""The user's training, as a function or a command, and the process in which one job of it runs.

Every launcher ends in `JobProcess`, so a job gets the same environment, log and exit record wherever it runs.
"""

import multiprocessing
import os
import pkgutil
import random
import re
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import cloudpickle  # type: ignore[import-untyped]
import psutil

from sl_tracker.errors import InputError, SlTrackerError, refuse_unknown
from sl_tracker.running.launched_job import INTERRUPTED_EXIT, JOB_VARIABLE, LaunchedJob, write_whole
from sl_tracker.tracking.spool.sender_link import inherit_links
from sl_tracker.tracking.spool.writer import close_unclosed

if os.name != "posix":
    raise SlTrackerError("a study forks its jobs, which Windows cannot do; run it under WSL")

PLACEHOLDERS = (
    *("size", "lr", "seed", "steps", "tokens", "budgets", "tokens_per_step", "warmup_steps", "decay"),
    *("id", "role", "folder", "job"),
)
# Doubled braces stand for themselves, and a shell's ${NAME} is left alone.
_PLACEHOLDER = re.compile(r"\{(\{\w+\})\}|(?<!\$)\{(\w+)\}")
_FUNCTION_NAME = re.compile(r"([\w.]+|\S+\.py):([\w.]+)")
# Creating the first optimizer imports torch._dynamo, which takes as long as torch itself.
_ALWAYS_IMPORTED = ("sl_tracker.callbacks", "torch._dynamo")
_FRAMEWORKS = ("sl_tracker.callbacks.lightning", "sl_tracker.callbacks.huggingface", "transformers.trainer")
_STRAYS_SECONDS = 30


@dataclass(frozen=True)
class Function:
    """A training function, pickled so that one from `__main__`, a notebook or a closure can travel.

    `imports` are slow to load, so a worker loads them once and forks for each job.
    """

    pickled: bytes
    imports: tuple[str, ...]

    @classmethod
    def of(cls, train: Callable[..., Any]) -> Self:
        module = sys.modules.get(getattr(getattr(train, "func", train), "__module__", ""))
        try:
            with ExitStack() as stack:
                if module is not None and not _can_be_imported(module):
                    cloudpickle.register_pickle_by_value(module)
                    stack.callback(cloudpickle.unregister_pickle_by_value, module)
                pickled = cloudpickle.dumps(train)
        except Exception as error:
            raise InputError(
                f"the training function cannot be sent to another process ({error}); make iterators, open "
                "files and locks inside it, and not outside"
            ) from None
        return cls(pickled, (*_ALWAYS_IMPORTED, *(name for name in _FRAMEWORKS if name in sys.modules)))

    def prepare(self) -> None:
        for name in self.imports:
            # The job meets the same error itself, and then its log shows it.
            with suppress(Exception):
                import_module(name)

    def run(self, job: LaunchedJob) -> None:
        inherit_links()
        train = cloudpickle.loads(self.pickled)
        # Forks would otherwise all have their worker's random state. Ranks must not draw the same data.
        seed = job.seed + int(os.environ.get("RANK", 0))
        random.seed(seed)
        for name, function in (("numpy.random", "seed"), ("torch", "manual_seed")):
            if name in sys.modules:
                getattr(sys.modules[name], function)(seed % 2**32)
        failed = True
        try:
            train(job)
            failed = False
        finally:
            close_unclosed(failed)


def _can_be_imported(module: Any) -> bool:
    """Whether another process with the same `sys.path` finds this module by its name."""
    if not (file := getattr(module, "__file__", None)):
        return True  # A notebook's functions always travel by value.
    place = Path(file).resolve().with_suffix("")
    place = place.parent if place.name == "__init__" else place
    return any(Path(folder, *module.__name__.split(".")).resolve() == place for folder in sys.path)


@dataclass(frozen=True)
class Command:
    """A command template. It is split into words first, so a value never becomes two arguments."""

    words: tuple[str, ...]

    @classmethod
    def of(cls, template: str | Sequence[str | os.PathLike[str]], inputs: Sequence[str] = ()) -> Self:
        try:
            words = (
                shlex.split(template) if isinstance(template, str) else [os.fspath(each) for each in template]
            )
        except (ValueError, TypeError) as error:
            raise InputError(
                f"train must be a function of the job, or a command as text or as a list of words ({error})"
            ) from None
        names = [name for word in words for _, name in _PLACEHOLDER.findall(word) if name]
        refuse_unknown(names, [*PLACEHOLDERS, *inputs], "the command has the unknown placeholder")
        if not words:
            raise InputError("the command is empty")
        return cls(tuple(words))

    def require_program(self) -> None:
        if not _PLACEHOLDER.search(self.words[0]) and shutil.which(self.words[0]) is None:
            raise InputError(f"the command's program {self.words[0]!r} was not found, or cannot be run")

    def filled(self, job: LaunchedJob) -> list[str]:
        own = {"tokens": job.budgets[-1], "budgets": ",".join(map(str, job.budgets)), "job": job.to_json()}
        own |= job.inputs

        def value(found: re.Match[str]) -> str:
            return found[1] or str(own[found[2]] if found[2] in own else getattr(job, found[2]))

        return [_PLACEHOLDER.sub(value, word) for word in self.words]

    def prepare(self) -> None:
        """A command starts its own interpreter, so nothing can be loaded for it."""

    def run(self, job: LaunchedJob) -> None:
        words = self.filled(job)
        signal.signal(
            signal.SIGPIPE, signal.SIG_DFL
        )  # Python ignores it, which other programs do not expect.
        os.execvp(words[0], words)


Training = Function | Command


def read_training(train: Any, inputs: Sequence[str] = ()) -> Training:
    """Take a function, its name as in "train.py:train" or "package.module:train", or a command."""
    if isinstance(train, str) and (named := _FUNCTION_NAME.fullmatch(train)):
        return _named_function(*named.groups())
    return Function.of(train) if callable(train) else Command.of(train, inputs)


def _named_function(place: str, name: str) -> Function:
    file = Path(place)
    folder, module = (file.parent, file.stem) if file.suffix == ".py" else (Path(), place)
    # The folder stays on the path, from which the workers get theirs.
    if str(folder.absolute()) not in sys.path:
        sys.path.insert(0, str(folder.absolute()))
    try:
        function = pkgutil.resolve_name(f"{module}:{name}")
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"the training function {place}:{name} cannot be loaded ({error})") from None
    if not callable(function):
        raise InputError(f"{place}:{name} is not a function")
    return Function.of(function)


class JobProcess:
    """One job, or one rank of it, in a fork of this process.

    A fork starts in milliseconds, and whatever the job leaves behind, such as GPU memory, goes with it.
    """

    def __init__(self, training: Training, job: LaunchedJob, rank: int = 0) -> None:
        self._rank = rank
        self._was_stopped = False
        Path(job.folder).mkdir(parents=True, exist_ok=True)
        self._exit_file = Path(job.folder, f"exit-{rank}.txt")
        self._exit_file.unlink(missing_ok=True)
        self._process = multiprocessing.get_context("fork").Process(target=self._run, args=(training, job))
        self._process.start()

    def stop(self) -> None:
        """Ask the job to save a checkpoint and exit."""
        self._was_stopped = True
        self._process.terminate()

    def kill(self) -> None:
        self._was_stopped = True
        self._process.kill()

    def wait(self) -> int:
        """Wait for the job and for all that it started, record how it exited, and give that code."""
        self._process.join()
        code = self._process.exitcode or 0
        if code == -signal.SIGTERM or (code and self._was_stopped):
            code = INTERRUPTED_EXIT
        self._end_strays()
        write_whole(self._exit_file, str(code))
        return code

    def _run(self, training: Training, job: LaunchedJob) -> None:
        os.setpgid(0, 0)
        for number in (signal.SIGTERM, signal.SIGCONT, signal.SIGUSR1):
            signal.signal(number, signal.SIG_DFL)
        # Slurm's warning of the time limit is for the parent, which then stops the job.
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        with log_of(job.folder, self._rank).open("ab") as log, Path(os.devnull).open() as nothing:
            for descriptor, file in enumerate((nothing, log, log)):
                os.dup2(file.fileno(), descriptor)
        os.environ.update({JOB_VARIABLE: job.to_json(), "SL_TRACKER_SPOOL": str(spool_of(job.folder))})
        training.run(job)

    def _end_strays(self) -> None:
        """A script that has died may leave its trainer running, which would go on spending."""
        group, deadline = self._process.pid, time.monotonic() + _STRAYS_SECONDS
        assert group is not None
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGTERM)
            while _has_members(group) and time.monotonic() < deadline:
                time.sleep(0.1)
            os.killpg(group, signal.SIGKILL)


def _has_members(group: int) -> bool:
    """Whether a process of the group still runs. In a container, dead ones may never be cleared away."""
    for process in psutil.process_iter(["status"]):
        with suppress(ProcessLookupError):
            if process.info["status"] != psutil.STATUS_ZOMBIE and os.getpgid(process.pid) == group:
                return True
    return False


def spool_of(folder: str) -> Path:
    """Each attempt has a spool of its own, from which the driver sends whatever the job could not."""
    return Path(folder, "spool")


def log_of(folder: str, rank: int) -> Path:
    return Path(folder, f"log-{rank}.txt")


def exit_codes(folder: str) -> dict[int, int]:
    """The exit codes of those ranks of an attempt that have ended."""
    codes = {}
    for path in Path(folder).glob("exit-*.txt"):
        with suppress(FileNotFoundError):  # A requeued job has just started again.
            codes[int(path.stem.removeprefix("exit-"))] = int(path.read_text())
    return dict(sorted(codes.items()))
