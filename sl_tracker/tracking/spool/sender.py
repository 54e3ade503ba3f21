"""The process that talks to MLflow for a trainer: `python -m sl_tracker.tracking.spool.sender`.

In a thread of the trainer, MLflow's client would hold the GIL for milliseconds at a time, draw from the
global `random` when it retries, and print. Orders come as JSON lines on standard input and news goes back
on standard output; sender_link.py is the other end. One process serves one workspace, which it takes from its
environment.
"""

import json
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from sl_tracker.errors import InputError, SlTrackerError
from sl_tracker.tracking.address import same_store
from sl_tracker.tracking.client import NO_RETRIES, Denied, connect, explain
from sl_tracker.tracking.spool import files as spool
from sl_tracker.tracking.spool.files import Header, Record
from sl_tracker.tracking.spool.upload import (
    PATIENCE_SECONDS,
    QUICK_PAUSE_SECONDS,
    Upload,
    batches,
    damage_notice,
)

POLL_SECONDS = 2.0
LONGEST_PAUSE_SECONDS = 30.0
MOST_HANDED_RECORDS = 100_000

# Stopping while MLflow creates a new database's tables would leave it unusable.
_opening_database = threading.Lock()


class Job:
    """Follows one recorder's spool until it is closed and everything has arrived."""

    def __init__(self, order: dict[str, Any], tell: Callable[[str, str], None]) -> None:
        self._uri: str = order["tracking_uri"]
        self._path = Path(order["path"])
        self._header = Header(**order["header"])
        self._tell = tell
        self._upload: Upload | None = None
        # These are the records that the trainer could not write to the spool.
        self._handed: deque[Record] = deque()
        self._closing = False
        self._wake = threading.Event()
        self._failing_since: float | None = None
        threading.Thread(target=self._follow, daemon=True).start()

    def hand(self, records: list[Record]) -> None:
        room = len(self._handed) < MOST_HANDED_RECORDS
        self._handed.extend(record for record in records if room or record["kind"] != "metrics")

    def close(self) -> None:
        self._closing = True
        self._wake.set()

    def retry(self) -> None:
        """Cut short the pause after a failure."""
        self._wake.set()

    def _follow(self) -> None:
        while True:
            self._wake.clear()
            closing = self._closing
            try:
                self._send_all()
            # After any failure the records are still in the spool, and the next try may succeed.
            except Exception as error:
                self._wake.wait(self._note_failure(error, closing))
                continue
            self._failing_since = None
            if closing:
                return self._tell("done", "")
            self._wake.wait(POLL_SECONDS)

    def _note_failure(self, error: Exception, closing: bool) -> float:
        """Report a failure that lasts, and give the pause before the next try."""
        failure = error if isinstance(error, SlTrackerError) else explain(error, self._uri)
        self._failing_since = self._failing_since or time.monotonic()
        lasted = time.monotonic() - self._failing_since
        if lasted < PATIENCE_SECONDS and not isinstance(failure, Denied | InputError):
            return QUICK_PAUSE_SECONDS
        self._tell("denied" if isinstance(failure, Denied) else "failing", str(failure))
        if closing:
            self._tell("stalled", "")
        return min(max(lasted / 4, POLL_SECONDS), LONGEST_PAUSE_SECONDS)

    def _send_all(self) -> None:
        upload = self._upload = self._upload or self._open()
        # Earlier files of the trunk come from attempts that were killed before all was sent.
        for path in spool.files(self._path.parent, self._header.trunk):
            try:
                if self._is_meant_for_us(path) and (damaged := upload.send_file(path)):
                    self._tell("damaged", damage_notice(path, damaged))
            except InputError as error:
                if path == self._path:
                    raise
                self._tell("damaged", str(error))
            except OSError:
                if not self._handed:
                    raise
        for records, _, _ in batches((record, 0) for record in self._handed.copy()):
            upload.send(self._header, records)
            for _ in records:
                self._handed.popleft()

    def _is_meant_for_us(self, path: Path) -> bool:
        """Files for another store are left to `sync`, unless the user has redirected the trunk since."""
        ours = self._header
        try:
            header = path != self._path and spool.read_header(path)
        except FileNotFoundError:
            return False  # Another process has just finished sending it.
        if not header:
            return path == self._path
        uri, workspace = spool.destination_of(path, header)
        is_here = same_store(uri, self._uri) and workspace in (None, ours.workspace)
        return is_here or (ours.redirected and not ours.side_job and path < self._path)

    def _open(self) -> Upload:
        local = self._uri.startswith("sqlite:")
        try:
            with _opening_database if local else nullcontext(), connect(self._uri, create=True) as client:
                return Upload(client, self._header.workspace or "", on_sent=self._note_progress)
        finally:
            self._tell("ready", "")

    def _note_progress(self, records: list[Record]) -> None:
        self._failing_since = None


def serve() -> None:
    news = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    jobs: dict[str, Job] = {}

    def teller(name: str) -> Callable[[str, str], None]:
        def tell(event: str, text: str) -> None:
            news.write(spool.encode({"job": name, "event": event, "text": text}))

        return tell

    for line in sys.stdin.buffer:
        if not line.endswith(b"\n"):
            break
        order = json.loads(line)
        if order["order"] == "follow":
            _follow_trainer(order["environment"], order["cwd"])
            for job in jobs.values():
                job.retry()
        elif order["order"] == "open":
            jobs[order["job"]] = Job(order, teller(order["job"]))
        elif order["order"] == "hand":
            jobs[order["job"]].hand(order["records"])
        else:
            jobs.pop(order["job"]).close()
    # The trainer is gone. What is left is in the spool, and a request that hangs must not keep us alive.
    _opening_database.acquire(timeout=60)
    os._exit(0)


def _follow_trainer(environment: dict[str, str], cwd: str) -> None:
    """Take on the credentials and the folder that the trainer has now, as a thread of it would."""
    wanted = environment | NO_RETRIES
    os.environ.update(wanted)
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    with suppress(OSError):
        os.chdir(cwd)


if __name__ == "__main__":
    serve()
