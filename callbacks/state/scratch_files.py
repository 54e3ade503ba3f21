"""Keeps a branch's checkpoints away from the trunk's.

A step may save a checkpoint, rename it into place and delete older ones. Repeated in a branch, that would put
the branch's weights where the trunk's were. So a branch writes to a scratch folder that mirrors the real
ones, and reads back from there. Lines that are appended to a log, and new text files, still reach the disk.
"""

import builtins
import io
import math
import os
import shutil
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch

from sl_tracker.callbacks.settings import Folder
from sl_tracker.callbacks.state.containers import replace_everywhere
from sl_tracker.callbacks.state.found import Found
from sl_tracker.callbacks.state.object_kinds import is_machinery
from sl_tracker.callbacks.torch_internals import FILE_WRITER

# Compilers, importers and some loggers write files for other programs to read, which must therefore be real.
_CACHES = ("torch._inductor", "torch._dynamo", "torch._functorch", "triton", "importlib", "filelock", "wandb")

_thread = threading.local()  # its `scratch` is set in a branch's thread, and in those that work for it
_lock = threading.Lock()
_users: list["Scratch"] = []  # one entry for each thread or task that is diverted
_originals: list[tuple[Any, str, Any]] = []


@contextmanager
def files_diverted(scratch: "Scratch", found: Found) -> Iterator[None]:
    """Divert this thread's writes, and those of threads that it hands work to.

    The program may hold the functions under names of its own, as after `from os import remove`, and it may
    hold open files. Those are replaced too, and it is left to the caller's snapshot to put them back.
    """
    with _enlist(scratch)():
        replacements = {id(real): getattr(owner, name) for owner, name, real in _originals}
        files = filter(_is_out_of_bounds, found.outputs) if scratch.diverts_open_files else ()
        replacements |= {id(file): sink_for(file) for file in files}
        replace_everywhere(found.containers.values(), replacements)
        yield


def sink_for(file: Any) -> Any:
    """A file in memory that takes what a branch would have written to this one."""
    return io.StringIO() if isinstance(file, io.TextIOBase) else io.BytesIO()


def _is_out_of_bounds(file: Any) -> bool:
    """Logs are text or are appended to, and the rest may be checkpoints. The loop may have closed either."""
    mode = str(getattr(file, "mode", ""))
    return bool(file.closed or ("b" in mode and "a" not in mode and file.seekable()))


def works_for_a_branch() -> bool:
    return getattr(_thread, "scratch", None) is not None


class Scratch:
    """Each public method stands in for the function that it is given first, which it may call."""

    diverts_open_files = True

    def __init__(self, parent: Folder | None, forked_at: float = math.inf) -> None:
        self.problem = ""  # set if a branch has loaded a checkpoint that the trunk saved after the fork
        self._forked_at = forked_at
        self._parent = parent
        self._root: Path | None = None
        self._made: set[Path] = set()  # real files and folders that did not exist before the branch

    def open(self, real: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = _absolute(file)
        if kwargs.get("opener"):  # as for a temporary file; the opener's own call is the one to divert
            _thread.scratch = self
            return real(file, mode, *args, **kwargs)
        if path is None or not set(mode) & set("wxa+"):
            loads = sys._getframe(2).f_globals.get("__name__") == torch.serialization.__name__
            return (self.load if loads else self.read)(real, file, mode, *args, **kwargs)
        if not self._diverts(path, appends="a" in mode, binary="b" in mode):
            return real(file, mode, *args, **kwargs)
        return real(self._target(path, keep="r" in mode), mode.replace("x", "w"), *args, **kwargs)

    def open_descriptor(self, real: Any, file: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        path = _absolute(file)
        if path is None or kwargs.get("dir_fd") is not None or not flags & (os.O_WRONLY | os.O_RDWR):
            return real(self._current(file), flags, *args, **kwargs)
        if not self._diverts(path, appends=bool(flags & os.O_APPEND), binary=False):
            return real(file, flags, *args, **kwargs)
        target = self._target(path, keep=not flags & os.O_TRUNC)
        return real(target, flags & ~os.O_EXCL | os.O_CREAT, *args, **kwargs)

    def torch_save(self, real: Any, file: Any) -> Any:
        return real(self._written(file))

    def safetensors_save(self, real: Any, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        return real(tensors, self._written(filename), *args, **kwargs)

    def read(self, real: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return real(self._current(path), *args, **kwargs)

    def load(self, real: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
        path = _absolute(file)
        if path and self._mirror(path) is None and path.is_file() and path.stat().st_mtime > self._forked_at:
            self.problem = f"the step loads {file}, which the trunk has saved since the fork"
        return self.read(real, file, *args, **kwargs)

    def alter(self, real: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Deleting or altering reaches only the branch's own files. For the trunk's it seems to succeed."""
        if (absolute := _absolute(path)) is None or kwargs.get("dir_fd") is not None:
            return real(path, *args, **kwargs)
        for place in self._own_places(absolute):
            real(place, *args, **kwargs)
        return None

    def move(self, real: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source, destination = Path(os.fsdecode(src)).absolute(), Path(os.fsdecode(dst)).absolute()
        for place in self._own_places(source):
            if place.is_dir():
                shutil.copytree(place, self._target(destination), symlinks=True, dirs_exist_ok=True)
                shutil.rmtree(place)
            else:
                shutil.move(place, self._target(destination))

    def link(self, real: Any, *args: Any, **kwargs: Any) -> None:
        """A link such as "latest" must go on leading to the trunk's checkpoint."""

    def mkdir(self, real: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        with suppress(FileExistsError):  # the trunk made it when it took this step
            real(path, *args, **kwargs)
            self._made.add(Path(os.fsdecode(path)).absolute())

    def start_thread(self, real: Any, thread: threading.Thread) -> None:
        # The threads of queues, progress bars and loggers live on, and serve the trunk too.
        starter = sys._getframe(2).f_globals.get("__name__") or ""
        serves_trunk = is_machinery(starter) or starter.partition(".")[0] in sys.stdlib_module_names
        if starter.startswith("torch.distributed.checkpoint") or not serves_trunk:
            thread.run = _diverted(thread.run, _enlist(self))  # type: ignore[method-assign]
        real(thread)

    def submit(self, real: Any, executor: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
        return real(executor, _diverted(task, _enlist(self)), *args, **kwargs)

    def discard(self) -> None:
        if self._root is not None:
            shutil.rmtree(self._root, ignore_errors=True)
        for path in sorted(self._made, reverse=True):
            with suppress(OSError):  # only a folder that is empty goes
                path.rmdir()

    def _diverts(self, path: Path, appends: bool, binary: bool) -> bool:
        if self._mirror(path) is not None:
            return True
        if appends or (path.exists() and not path.is_file()):  # such as /dev/null
            return False
        if binary or (path.exists() and path not in self._made) or not path.parent.exists():
            return True
        self._made.add(path)
        return False

    def _written(self, file: Any) -> Any:
        path = _absolute(file)
        return file if path is None else str(self._target(path))

    def _current(self, file: Any) -> Any:
        path = _absolute(file)
        mirror = None if path is None else self._mirror(path)
        return file if mirror is None or (mirror.is_dir() and Path(file).exists()) else str(mirror)

    def _own_places(self, path: Path) -> list[Path]:
        real = [path] if path in self._made and os.path.lexists(path) else []
        return real + [mirror for mirror in [self._mirror(path)] if mirror is not None]

    def _mirror(self, path: Path) -> Path | None:
        mirror = None if self._root is None else self._root.joinpath(*path.parts[1:])
        return mirror if mirror is not None and os.path.lexists(mirror) else None

    def _target(self, path: Path, keep: bool = False) -> Path:
        """Where a file goes instead. With `keep`, it starts with the real file's contents."""
        self._root = (
            self._root or Path(tempfile.mkdtemp(prefix="sl-tracker-branch-", dir=self._parent)).absolute()
        )
        target = self._root.joinpath(*path.parts[1:])
        target.parent.mkdir(parents=True, exist_ok=True)
        if keep and path.is_file() and not target.exists():
            shutil.copyfile(path, target)
        return target


class EvaluationScratch(Scratch):
    """A user's `evaluate` may write files of its own. Only those that the rest of the program has saved are
    kept from it, such as the best model so far."""

    diverts_open_files = False

    def __init__(self, parent: Folder | None, written: dict[Path, int], since: float) -> None:
        """`written` has the times of the files that earlier evaluations wrote, and is added to."""
        super().__init__(parent)
        self._written_at = written
        self._since = since

    def alter(self, real: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        absolute = _absolute(path)
        is_kept = absolute is not None and kwargs.get("dir_fd") is None and self._is_programs(absolute)
        return None if is_kept else real(path, *args, **kwargs)

    def move(self, real: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source, destination = Path(os.fsdecode(src)).absolute(), Path(os.fsdecode(dst)).absolute()
        if self._is_programs(source) or self._diverts(destination, appends=False, binary=True):
            super().move(real, src, dst, **kwargs)
        else:
            real(src, dst, **kwargs)

    def link(self, real: Any, *args: Any, **kwargs: Any) -> None:
        with suppress(FileExistsError):
            real(*args, **kwargs)

    def mkdir(self, real: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        real(path, *args, **kwargs)

    def discard(self) -> None:
        self._written_at |= {path: path.stat().st_mtime_ns for path in self._made if path.is_file()}
        super().discard()

    def _diverts(self, path: Path, appends: bool, binary: bool) -> bool:
        if self._is_programs(path):
            return not appends
        self._made.add(path)
        return False

    def _written(self, file: Any) -> Any:
        path = _absolute(file)
        return super()._written(file) if path and self._diverts(path, appends=False, binary=True) else file

    def _is_programs(self, path: Path) -> bool:
        if path in self._made or not path.is_file():
            return False
        status = path.stat()
        return status.st_mtime >= self._since and status.st_mtime_ns != self._written_at.get(path)


def _absolute(file: Any) -> Path | None:
    """None for a descriptor or an open file."""
    is_path = isinstance(file, str | bytes | os.PathLike)
    return Path(os.path.normpath(Path(os.fsdecode(file)).absolute())) if is_path else None


def _patches() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    yield from ((owner, "open", Scratch.open) for owner in (builtins, io))
    yield os, "open", Scratch.open_descriptor
    yield from ((os, name, Scratch.read) for name in ("stat", "lstat"))
    yield from (
        (os, name, Scratch.alter) for name in ("remove", "unlink", "rmdir", "chmod", "truncate", "utime")
    )
    yield from ((shutil, name, Scratch.alter) for name in ("rmtree",))
    yield from ((os, name, Scratch.move) for name in ("rename", "replace"))
    yield from ((os, name, Scratch.link) for name in ("symlink", "link"))
    yield shutil, "copystat", Scratch.link
    yield os, "mkdir", Scratch.mkdir
    yield threading.Thread, "start", Scratch.start_thread
    yield ThreadPoolExecutor, "submit", Scratch.submit
    yield torch.serialization, FILE_WRITER, Scratch.torch_save
    for module in filter(
        None, map(sys.modules.get, ("safetensors", "safetensors.torch", "safetensors.numpy"))
    ):
        yield module, "serialize_file", Scratch.safetensors_save
        if module.__name__ != "safetensors":
            yield module, "safe_open", Scratch.load


def _patched(real: Callable[..., Any], method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(real, updated=())
    def patched(*args: Any, **kwargs: Any) -> Any:
        scratch = getattr(_thread, "scratch", None)
        if scratch is None or _called_by_a_cache():
            return real(*args, **kwargs)
        _thread.scratch = None  # the method's own calls are real
        try:
            return getattr(scratch, method.__name__)(real, *args, **kwargs)
        finally:
            _thread.scratch = scratch

    return patched


def _called_by_a_cache() -> bool:
    """Whether the innermost code outside Python's own library is one of `_CACHES`."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(_CACHES):
            return True
        if module.partition(".")[0] not in sys.stdlib_module_names and module != __name__:
            return False
    return False


def _enlist(scratch: Scratch) -> Callable[[], Any]:
    """The functions stay patched until every thread and task that was enlisted has ended."""
    with _lock:
        patched = {(id(owner), name) for owner, name, _ in _originals}
        for owner, name, method in _patches():
            if (id(owner), name) not in patched:
                _originals.append((owner, name, getattr(owner, name)))
                setattr(owner, name, _patched(getattr(owner, name), method))
        _users.append(scratch)
    return partial(_working_for, scratch)


@contextmanager
def _working_for(scratch: Scratch) -> Iterator[None]:
    outer, _thread.scratch = getattr(_thread, "scratch", None), scratch
    try:
        yield
    finally:
        _thread.scratch = None
        with _lock:
            _users.remove(scratch)
            while _originals and not _users:
                setattr(*_originals.pop())
            if scratch not in _users:
                scratch.discard()
        _thread.scratch = outer


def _diverted(work: Callable[..., Any], context: Callable[[], Any]) -> Callable[..., Any]:
    def diverted(*args: Any, **kwargs: Any) -> Any:
        with context():
            return work(*args, **kwargs)

    return diverted
