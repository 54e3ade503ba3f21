"""Sends what trainers left in a spool."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from filelock import Timeout

from sl_tracker.credentials import public_uri
from sl_tracker.errors import InputError, SlTrackerError
from sl_tracker.progress import progress
from sl_tracker.tracking.address import resolve_uri, with_credentials
from sl_tracker.tracking.client import NO_RETRIES, Denied, StoreError, Unreachable, connect
from sl_tracker.tracking.mlflow_internals import current_workspace
from sl_tracker.tracking.spool import files as spool
from sl_tracker.tracking.spool.files import Header, Record
from sl_tracker.tracking.spool.upload import PATIENCE_SECONDS, QUICK_PAUSE_SECONDS, Upload, damage_notice


@dataclass
class Delivery:
    """How much was sent to one store and workspace. The address holds no credentials."""

    tracking_uri: str
    workspace: str
    records: int = 0
    points: int = 0

    def __str__(self) -> str:
        workspace = f", workspace {self.workspace}" if self.workspace else ""
        return (
            f"  to {self.tracking_uri}{workspace}: {self.records:,} records, {self.points:,} of them points"
        )


@dataclass
class Synced:
    """What `sync` has sent, where to, and what it could not send."""

    spool: str
    records: int = 0
    points: int = 0
    destinations: list[Delivery] = field(default_factory=list)
    files_left: int = 0
    problems: list[str] = field(default_factory=list)

    def count(self, uri: str, workspace: str, records: list[Record]) -> None:
        """Note that these records have arrived."""
        place = public_uri(uri), workspace
        delivery = next((d for d in self.destinations if (d.tracking_uri, d.workspace) == place), None)
        if delivery is None:
            self.destinations.append(delivery := Delivery(*place))
        for total in (self, delivery):
            total.records += len(records)
            total.points += records[0]["kind"] == "point"

    def __str__(self) -> str:
        if not (self.records or self.problems):
            return f"Nothing to send in {self.spool}."
        lines = [f"Sent {self.records:,} records, {self.points:,} of them points, from {self.spool}"]
        lines += map(str, self.destinations)
        if self.files_left:
            lines.append(f"Files that are still there: {self.files_left}.")
        return "\n".join(lines)


def sync(
    folder: str | os.PathLike[str] | None = None,
    *,
    tracking_uri: str | None = None,
    workspace: str | None = None,
) -> Synced:
    """Send every file of a spool to the store and workspace that its trainer named.

    MLFLOW_TRACKING_URI redirects nothing. It only lends its credentials to files for the same store.

    Args:
        folder: The spool. The default is the folder that trainers on this machine use.
        tracking_uri: Send everything to this store instead.
        workspace: Send everything to this workspace instead; "" is the server's default.

    Returns:
        The counts for each destination, and a sentence for each problem. Files that fail are kept.

    Raises:
        InputError: `folder` is not a folder.

    Example:
        >>> print(sync("spool-from-node"))
    """
    if folder is not None and not Path(folder).is_dir():
        raise InputError(f"the spool {os.fspath(folder)!r} is not a folder")
    folder = Path(folder or spool.default_folder())
    synced = Synced(str(folder))
    tracking_uri = tracking_uri and resolve_uri(tracking_uri)
    failures: dict[str, SlTrackerError] = {}
    for path in progress(spool.files(folder), "Sending"):
        uri = ""
        try:
            if header := spool.read_header(path):
                uri, its_workspace = _destination(path, header, tracking_uri, workspace)
                if uri in failures:
                    raise failures[uri]
                _send_file(path, uri, its_workspace, synced)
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
                # Otherwise each further file for that store would wait just as long.
                failures[uri] = error
    return synced


def _destination(path: Path, header: Header, uri: str | None, workspace: str | None) -> tuple[str, str]:
    """The address, with credentials, and the workspace for a file. What the user asks for comes first."""
    saved_uri, saved_workspace = spool.destination_of(path, header)
    # Files of version 1 do not name their workspace, so the current one is the only word on it.
    workspace = next(name for name in (workspace, saved_workspace, current_workspace()) if name is not None)
    return uri or with_credentials(saved_uri), workspace


def _send_file(path: Path, uri: str, workspace: str, synced: Synced) -> None:
    last_progress = time.monotonic()

    def count(records: list[Record]) -> None:
        nonlocal last_progress
        last_progress = time.monotonic()
        synced.count(uri, workspace, records)

    upload = None
    while True:
        try:
            with connect(uri, create=True, waits=NO_RETRIES, workspace=workspace) as client:
                upload = upload or Upload(client, workspace, on_sent=count)
                damaged = upload.send_file(path)
                break
        except StoreError as error:
            if isinstance(error, Denied) or time.monotonic() - last_progress > PATIENCE_SECONDS:
                raise
            time.sleep(QUICK_PAUSE_SECONDS)
    if damaged:
        synced.problems.append(damage_notice(path, damaged))
