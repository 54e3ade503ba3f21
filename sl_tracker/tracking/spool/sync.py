"""Sends what trainers left in a spool."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from filelock import Timeout

from sl_tracker.errors import InputError, SlTrackerError
from sl_tracker.progress import progress
from sl_tracker.tracking.address import public_uri, resolve_uri
from sl_tracker.tracking.client import NO_RETRIES, Denied, StoreError, Unreachable, connect
from sl_tracker.tracking.spool import files as spool
from sl_tracker.tracking.spool.files import Bookmark, Header, Record
from sl_tracker.tracking.spool.upload import PATIENCE_SECONDS, QUICK_PAUSE_SECONDS, Upload, damage_notice


@dataclass
class Synced:
    spool: str
    records: int = 0
    points: int = 0
    files_left: int = 0
    problems: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        if not (self.records or self.problems):
            return f"Nothing to send in {self.spool}."
        left = f" {self.files_left} files are still there." if self.files_left else ""
        return f"Sent {self.records:,} records, {self.points:,} of them points, from {self.spool}.{left}"


def sync(folder: str | os.PathLike[str] | None = None, *, tracking_uri: str | None = None) -> Synced:
    """Send every file of the spool to the store it was meant for, or to `tracking_uri`."""
    if folder is not None and not Path(folder).is_dir():
        raise InputError(f"the spool {os.fspath(folder)!r} is not a folder")
    folder = Path(folder or spool.default_folder())
    synced = Synced(str(folder))
    failures: dict[str, SlTrackerError] = {}
    for path in progress(spool.files(folder), "Sending"):
        uri = ""
        try:
            if header := spool.read_header(path):
                uri = _store_for(path, header, tracking_uri)
                if uri in failures:
                    raise failures[uri]
                _send_file(path, uri, synced)
        except FileNotFoundError:
            pass  # Its trainer has just finished sending it.
        except Timeout:
            synced.files_left += 1
            synced.problems.append(f"another process is still sending {path}; try again later")
        except SlTrackerError as error:
            synced.files_left += 1
            if str(error) not in synced.problems:
                synced.problems.append(str(error))
            if isinstance(error, Unreachable):
                # It would cost its whole wait again for each file.
                failures[uri] = error
    return synced


def _store_for(path: Path, header: Header, asked: str | None) -> str:
    """MLFLOW_TRACKING_URI may be set for other work, so it moves no run that has begun elsewhere."""
    if asked:
        return resolve_uri(asked)
    begun_at = Bookmark.load(path).tracking_uri
    if usual := os.environ.get("MLFLOW_TRACKING_URI"):
        usual = resolve_uri(usual)
        if begun_at in ("", public_uri(usual)):
            return usual
    return begun_at or header.tracking_uri


def _send_file(path: Path, uri: str, synced: Synced) -> None:
    last_progress = time.monotonic()

    def count(records: list[Record]) -> None:
        nonlocal last_progress
        last_progress = time.monotonic()
        synced.records += len(records)
        synced.points += records[0]["kind"] == "point"

    upload = None
    while True:
        try:
            with connect(uri, create=True, waits=NO_RETRIES) as client:
                upload = upload or Upload(client, on_sent=count)
                damaged = upload.send_file(path)
                break
        except StoreError as error:
            if isinstance(error, Denied) or time.monotonic() - last_progress > PATIENCE_SECONDS:
                raise
            time.sleep(QUICK_PAUSE_SECONDS)
    if damaged:
        synced.problems.append(damage_notice(path, damaged))
