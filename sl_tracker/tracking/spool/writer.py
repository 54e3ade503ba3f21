"""The thread that moves a recorder's records to the spool and keeps the sender process on the job."""

import atexit
import logging
import os
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import asdict

from sl_tracker.tracking.address import is_on_disk
from sl_tracker.tracking.spool import files as spool
from sl_tracker.tracking.spool.files import Appender, Header, Record
from sl_tracker.tracking.spool.sender_link import SenderLink, shared_link

FLUSH_SECONDS = 0.5
# This leaves one of the promised ten seconds for the interpreter to exit.
CLOSE_SECONDS = 9.0
LOCAL_START_SECONDS = 60.0
MOST_SENDER_STARTS = 3
# If this variable is set, records stay in the spool for another process to send.
SPOOL_ONLY = "SL_TRACKER_SPOOL_ONLY"

# A step, the time in nanoseconds, and the metrics.
Logged = tuple[int, int, dict[str, float]]

_log = logging.getLogger("sl_tracker")
_unclosed: set["Writer"] = set()


class Writer:
    """The queue, the spool file and the background thread of one recorder."""

    def __init__(self, header: Header, tracking_uri: str) -> None:
        self.queue: deque[Record | Logged] = deque()
        self.closed = False
        self.pid = os.getpid()
        self._file = Appender(spool.new_file(spool.default_folder(), header.trunk), header)
        self._job = self._file.path.name
        self._uri, self._workspace = tracking_uri, header.workspace or ""
        # The address may hold a password, so it goes through the pipe and never to the disk.
        self._order = {"tracking_uri": tracking_uri, "path": str(self._file.path), "header": asdict(header)}
        self._unspooled: deque[Record] = deque()
        self._flushing = threading.RLock()
        self._warned: set[str] = set()
        self._wake, self._ready, self._settled = threading.Event(), threading.Event(), threading.Event()
        self._arrived = False
        self._sends = not os.environ.get(SPOOL_ONLY)
        _unclosed.add(self)
        threading.Thread(target=self._work, name="sl-tracker writer", daemon=True).start()

    def flush(self) -> None:
        """Put the queue on disk, from any thread."""
        with self._flushing:
            records = [self._checked(self.queue.popleft()) for _ in range(len(self.queue))]
            try:
                self._file.append(records)
            except OSError as error:
                self._unspooled.extend(records)
                self.warn_once(
                    "disk",
                    f"cannot write to the spool {self._file.path.parent} ({error.strerror}). Records go "
                    "to MLflow from memory meanwhile; free some space, or set SL_TRACKER_SPOOL",
                )

    def end(self, failed: bool) -> None:
        self.queue.append({"kind": "end", "time": now(), "failed": bool(failed)})
        self.flush()
        self.closed = True
        _unclosed.discard(self)
        self._wake.set()

    def wait_until_started(self) -> None:
        """Wait for the sender to open a local store, since a short run can end before MLflow has loaded."""
        if is_on_disk(self._uri):
            self._ready.wait(LOCAL_START_SECONDS)

    def wait_until_sent(self, deadline: float) -> None:
        self._settled.wait(max(deadline - time.monotonic(), 0))
        self._settled.set()
        if self._arrived:
            return
        if self._file.is_behind:
            self.warn_once("lost", "some records have reached neither MLflow nor the spool, which is full")
        elif self._sends:
            folder = self._file.path.parent
            self.warn_once(
                "unsent", f"not all has reached MLflow yet; `sl-tracker sync` sends it from {folder}"
            )

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            _log.warning("sl-tracker: %s.", text)

    def _checked(self, record: Record | Logged) -> Record:
        """Turn what was logged into a record of plain numbers. Doing so here spares the training thread."""
        if isinstance(record, tuple):
            step, nanoseconds, metrics = record
            record = {
                "kind": "metrics",
                "time": nanoseconds // 1_000_000,
                "step": int(step),
                "metrics": metrics,
            }
        if "metrics" in record:
            given, record["metrics"] = record["metrics"], {}
            for name, value in given.items():
                try:
                    record["metrics"][str(name)] = float(value)
                # A tensor of several elements raises RuntimeError, and other types raise other errors.
                except Exception:
                    self.warn_once(f"metric {name}", f"the metric {name!r} is not a number and is not logged")
        return record

    def _work(self) -> None:
        if self._sends:
            for _ in range(MOST_SENDER_STARTS):
                with suppress(OSError):
                    if self._work_with(shared_link(self._uri, self._workspace)):
                        return
            self.warn_once(
                "sender", "the process that sends to MLflow keeps stopping; records stay in the spool"
            )
        self._ready.set()
        self._settled.set()
        while not self._wake.wait(FLUSH_SECONDS):
            self.flush()
            self._unspooled.clear()

    def _work_with(self, link: SenderLink) -> bool:
        """Keep the sender supplied until the run is closed. The result is False if it dies before that."""
        self.flush()
        link.open(self._job, self._order, self._hear)
        closed = False
        while link.is_usable() and not closed:
            self._wake.wait(FLUSH_SECONDS)
            closed = self.closed
            link.share_environment()
            self.flush()
            if records := [self._unspooled.popleft() for _ in range(len(self._unspooled))]:
                link.order(self._job, "hand", {"records": records})
        link.order(self._job, "close", {})
        while link.is_usable():
            if self._settled.wait(FLUSH_SECONDS):
                return True
        return False

    def _hear(self, event: str, text: str) -> None:
        if event == "ready":
            self._ready.set()
        elif event in ("done", "stalled"):
            self._arrived = event == "done"
            self._settled.set()
        elif event == "damaged":
            self.warn_once(text, text)
        elif not self._settled.is_set():
            self.warn_once(event, f"{text}. Training goes on, and the records wait in the spool")


def now() -> int:
    """The time as MLflow keeps it, in milliseconds since 1970."""
    return time.time_ns() // 1_000_000


def close(writers: list[Writer], failed: bool) -> None:
    """End the runs, wait a short while for their records to arrive, and say so if they have not."""
    for writer in writers:
        writer.end(failed)
        writer.wait_until_started()
    deadline = time.monotonic() + CLOSE_SECONDS
    for writer in writers:
        writer.wait_until_sent(deadline)


def close_unclosed(failed: bool) -> None:
    """End the runs that this process has left open. A forked child must not end its parent's."""
    close([writer for writer in _unclosed if writer.pid == os.getpid()], failed)


# Python sets last_value when an exception ends a program.
atexit.register(lambda: close_unclosed(failed=hasattr(sys, "last_value")))
