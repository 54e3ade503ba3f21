"""Starts the sender process from the trainer, gives it orders and listens to its news."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sl_tracker.tracking.address import needs_global_uri
from sl_tracker.tracking.spool.files import Record, encode, stand_in_home

Listener = Callable[[str, str], None]


class SenderLink:
    """One sender process. The variables in `fixed` override the trainer's, and "" unsets one."""

    def __init__(self, fixed: dict[str, str]) -> None:
        self._fixed = fixed
        self._followed: Record = {}
        self._listening: threading.Thread | None = None
        self._listeners: dict[str, Listener] = {}
        self._writing = threading.RLock()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "sl_tracker.tracking.spool.sender"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # MLflow's own log lines can hold the password; failures come back as news instead.
            stderr=subprocess.DEVNULL,
            env=os.environ
            | fixed
            | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"},
            # Ctrl-C is for the trainer, which then closes its runs through this process.
            start_new_session=True,
        )

    def listen(self) -> None:
        """Begin to use the sender. A thread does not survive a fork, so only this process can then use it."""
        self._listening = threading.Thread(target=self._listen, name="sl-tracker news", daemon=True)
        self._listening.start()

    def abandon(self) -> None:
        """Have the sender exit. What it has not sent stays in the spool."""
        assert self._process.stdin
        self._process.stdin.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    def is_usable(self) -> bool:
        return self._listening is not None and self._listening.is_alive()

    def open(self, job: str, order: Record, listener: Listener) -> None:
        self._listeners[job] = listener
        self.share_environment()
        self.order(job, "open", order)

    def share_environment(self) -> None:
        """Pass on the trainer's variables and folder when they change, as when a token is refreshed."""
        folder = "."
        with suppress(OSError):
            folder = str(Path.cwd())
        # Another thread may remove a variable while they are copied. The next call sees the outcome.
        with self._writing, suppress(KeyError):
            variables = os.environ | self._fixed
            variables = {name: value for name, value in variables.items() if value or name not in self._fixed}
            current = {"environment": variables, "cwd": folder}
            if current != self._followed:
                self._followed = current
                self.order("", "follow", current)

    def order(self, job: str, order: str, details: Record) -> None:
        assert self._process.stdin
        # If the process has died, is_usable says so at the caller's next turn.
        with self._writing, suppress(OSError):
            self._process.stdin.write(encode({"job": job, "order": order, **details}))
            self._process.stdin.flush()

    def _listen(self) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            # A library may have printed while the process was starting.
            with suppress(ValueError, KeyError, TypeError):
                news = json.loads(line)
                listener = self._listeners[news["job"]]
                if news["event"] == "done":
                    del self._listeners[news["job"]]
                listener(news["event"], news["text"])


_links: dict[tuple[str, str], SenderLink] = {}
_for_forks: dict[tuple[str, str], SenderLink] = {}
_starting = threading.Lock()


def shared_link(uri: str = "", workspace: str = "") -> SenderLink:
    """The sender for a store, started anew if it has died or belongs to the process that forked this one.

    MLflow keeps the workspace and the global address for a whole process, so only runs that agree on them
    share a sender.
    """
    key = _key_of(uri, workspace)
    with _starting:
        link = _links.get(key)
        if link is None or not link.is_usable():
            link = _links[key] = _new_link(*key)
            link.listen()
        return link


def start_link_for_forks(uri: str, workspace: str) -> None:
    """Start a sender for the forks of this process to use, one after the other, so that none waits for MLflow
    to load. It takes the place of any earlier one."""
    key = _key_of(uri, workspace)
    if key in _for_forks:
        _for_forks[key].abandon()
    _for_forks[key] = _new_link(*key)


def inherit_links() -> None:
    """In a fork, take over the senders that `start_link_for_forks` has started."""
    while _for_forks:
        key, _links[key] = _for_forks.popitem()
        _links[key].listen()


def _key_of(uri: str, workspace: str) -> tuple[str, str]:
    return uri if needs_global_uri(uri) else "", workspace


def _new_link(global_uri: str, workspace: str) -> SenderLink:
    return SenderLink({"MLFLOW_TRACKING_URI": global_uri, "MLFLOW_WORKSPACE": workspace} | stand_in_home())
