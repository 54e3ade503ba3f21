"""Keeps a branch's checkpoints away from the trunk's.

A step may save a checkpoint, rename it into place and delete older ones. Repeated in a branch, that would put
the branch's weights where the trunk's were. So a branch writes to a scratch folder that mirrors the real
ones, and reads back from there. Lines that are appended to a log, and new text files, still reach the disk.
"""

import builtins
import io
import os
import shutil
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch

from sl_tracker.callbacks.settings import Folder
from sl_tracker.callbacks.state.containers import Container, replace_everywhere
from sl_tracker.callbacks.state.object_kinds import is_machinery
from sl_tracker.callbacks.torch_internals import FILE_WRITER

# Compilers, importers and some loggers write files for other programs to read, which must therefore be real.
_CACHES = ("torch._inductor", "torch._dynamo", "torch._functorch", "triton", "importlib", "filelock", "wandb")

_thread = threading.local()  # its `scratch` is set in a branch's thread, and in those that work for it
_lock = threading.Lock()
_users: list["_Scratch"] = []  # one entry for each thread or task that is diverted
_originals: list[tuple[Any, str, Any]] = []


@contextmanager
def files_diverted(folder: Folder | None, variables: Iterable[Container]) -> Iterator[None]:
    """Divert this thread's writes, and those of threads that it hands work to, into a folder in `folder`.

    The `variables` may hold the functions under names of their own, as after `from os import remove`. Those
    are replaced too, and it is left to the caller's snapshot to put them back.
    """
    with _enlist(_Scratch(folder))():
        replace_everywhere(variables, {id(real): getattr(owner, name) for owner, name, real in _originals})
        yield


class _Scratch:
    """Each method stands in for the function that it is given first, which it may call."""

    def __init__(self, parent: Folder | None) -> None:
        self._parent = parent
        self._root: Path | None = None
        self._made: set[Path] = set()  # real files and folders that did not exist before the branch

    def open(self, real: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = _absolute(file)
        if path is None or kwargs.get("opener") or not set(mode) & set("wxa+"):
            return real(self._current(file), mode, *args, **kwargs)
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
            elif (
                place == source
                and destination.parent.is_dir()
                and not self._diverts(destination, False, False)
            ):
                shutil.move(place, destination)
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


def _absolute(file: Any) -> Path | None:
    """None for a descriptor or an open file."""
    is_path = isinstance(file, str | bytes | os.PathLike)
    return Path(os.path.normpath(Path(os.fsdecode(file)).absolute())) if is_path else None


def _patches() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    yield from ((owner, "open", _Scratch.open) for owner in (builtins, io))
    yield os, "open", _Scratch.open_descriptor
    yield from ((os, name, _Scratch.read) for name in ("stat", "lstat"))
    yield from (
        (os, name, _Scratch.alter) for name in ("remove", "unlink", "rmdir", "chmod", "truncate", "utime")
    )
    yield from ((shutil, name, _Scratch.alter) for name in ("rmtree",))
    yield from ((os, name, _Scratch.move) for name in ("rename", "replace"))
    yield from ((os, name, _Scratch.link) for name in ("symlink", "link"))
    yield shutil, "copystat", _Scratch.link
    yield os, "mkdir", _Scratch.mkdir
    yield threading.Thread, "start", _Scratch.start_thread
    yield ThreadPoolExecutor, "submit", _Scratch.submit
    yield torch.serialization, FILE_WRITER, _Scratch.torch_save
    for module in filter(
        None, map(sys.modules.get, ("safetensors", "safetensors.torch", "safetensors.numpy"))
    ):
        yield module, "serialize_file", _Scratch.safetensors_save
        if module.__name__ != "safetensors":
            yield module, "safe_open", _Scratch.read


def _patched(real: Callable[..., Any], method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(real, updated=())
    def patched(*args: Any, **kwargs: Any) -> Any:
        scratch = getattr(_thread, "scratch", None)
        if scratch is None or _called_by_a_cache():
            return real(*args, **kwargs)
        _thread.scratch = None  # the method's own calls are real
        try:
            return method(scratch, real, *args, **kwargs)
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


def _enlist(scratch: _Scratch) -> Callable[[], Any]:
    """The functions stay patched until every thread and task that was enlisted has ended."""
    with _lock:
        for owner, name, method in () if _users else _patches():
            _originals.append((owner, name, getattr(owner, name)))
            setattr(owner, name, _patched(getattr(owner, name), method))
        _users.append(scratch)
    return partial(_working_for, scratch)


@contextmanager
def _working_for(scratch: _Scratch) -> Iterator[None]:
    _thread.scratch = scratch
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


def _diverted(work: Callable[..., Any], context: Callable[[], Any]) -> Callable[..., Any]:
    def diverted(*args: Any, **kwargs: Any) -> Any:
        with context():
            return work(*args, **kwargs)

    return diverted
