"""The trainer's end of the sender process, of which each training process has one."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from sl_tracker.tracking.spool.files import Record, encode

Listener = Callable[[str, str], None]


class SenderLink:
    def __init__(self) -> None:
        self._owner = os.getpid()
        self._listeners: dict[str, Listener] = {}
        self._writing = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "sl_tracker.tracking.spool.sender"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # MLflow's own log lines can hold the password; failures come back as news instead.
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"},
            # Ctrl-C is for the trainer, which then closes its runs through this process.
            start_new_session=True,
        )
        threading.Thread(target=self._listen, name="sl-tracker news", daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def open(self, job: str, order: Record, listener: Listener) -> None:
        self._listeners[job] = listener
        self.order(job, "open", order)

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


_link: SenderLink | None = None
_starting = threading.Lock()


def shared_link() -> SenderLink:
    """The running sender, started anew if it has died or belongs to the process that forked this one."""
    global _link
    with _starting:
        if _link is None or not _link.is_usable():
            _link = SenderLink()
        return _link
