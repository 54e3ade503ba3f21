"""Sends spool files from where they were left, and removes those that have arrived whole."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient

from sl_tracker.credentials import public_uri
from sl_tracker.tracking.address import same_store
from sl_tracker.tracking.spool import files as spool
from sl_tracker.tracking.spool.destination import Destination
from sl_tracker.tracking.spool.files import Bookmark, Header, Record

METRICS_PER_REQUEST = 1000
# A server that has failed for this long is not about to recover.
PATIENCE_SECONDS = 5.0
QUICK_PAUSE_SECONDS = 0.2
# A file with no end record may belong to a trainer that is alive on another machine.
KEEP_UNENDED_SECONDS = 7 * 24 * 3600
# Longer than one request can hang in the process that holds the lock.
LOCK_SECONDS = 45


@dataclass
class Upload:
    """Delivers records of one trunk to one store. After a failure, call again."""

    client: MlflowClient
    workspace: str
    on_sent: Callable[[list[Record]], object]
    _destinations: dict[Header, Destination] = field(default_factory=dict)
    # Bookmarks are also kept in memory, because a full disk cannot hold them.
    _bookmarks: dict[Path, Bookmark] = field(default_factory=dict)

    def send(self, header: Header, records: list[Record]) -> int:
        """Send one request's records, and return how many of them MLflow refuses for good."""
        if header not in self._destinations:
            is_home = self._is_here(header.tracking_uri, header.workspace)
            meant = header if is_home else replace(header, redirected=True)
            self._destinations[header] = Destination(self.client, meant)
        if self._destinations[header].send(records):
            self.on_sent(records)
            return 0
        return 1 if len(records) == 1 else sum(self.send(header, [record]) for record in records)

    def send_file(self, path: Path) -> int:
        """Send the rest of a file, and return its number of damaged lines. With any, the file is kept."""
        trunk = spool.trunk_of(path)
        lock = path.with_name(f"{trunk}.lock")
        with FileLock(lock, timeout=LOCK_SECONDS):
            damaged = self._send_rest(path) if path.exists() else 0
        if not spool.files(path.parent, trunk):
            lock.unlink(missing_ok=True)
        return damaged

    def _send_rest(self, path: Path) -> int:
        mark = self._bookmark(path)
        if header := spool.read_header(path):
            for records, damaged, offset in batches(spool.read_records(path, mark.offset)):
                if records:
                    mark.damaged += self.send(header, records)
                    mark.ended = records[-1]["kind"] == "end"
                mark.offset, mark.damaged = offset, mark.damaged + damaged
                mark.save(path)
        if mark.ended or time.time() - path.stat().st_mtime > KEEP_UNENDED_SECONDS:
            # The bookmark goes first: losing it is harmless, but nothing would remove it after its file.
            path.with_suffix(".sent").unlink(missing_ok=True)
            del self._bookmarks[path]
            if mark.damaged:
                path.rename(path.with_suffix(".damaged"))
            else:
                path.unlink()
        return mark.damaged

    def _is_here(self, uri: str, workspace: str | None) -> bool:
        return same_store(uri, self.client.tracking_uri) and workspace in (None, self.workspace)

    def _bookmark(self, path: Path) -> Bookmark:
        """How far the file has come in this store. What another store has received does not count."""
        known = [self._bookmarks.get(path, Bookmark()), Bookmark.load(path)]
        here = (mark for mark in known if self._is_here(mark.tracking_uri, mark.workspace))
        mark = max(here, key=lambda mark: mark.offset, default=Bookmark())
        mark.tracking_uri, mark.workspace = public_uri(self.client.tracking_uri), self.workspace
        self._bookmarks[path] = mark
        return mark


def batches(lines: Iterable[tuple[Record | None, int]]) -> Iterator[tuple[list[Record], int, int]]:
    """Records grouped into requests, each with its count of damaged lines and its last position."""
    batch: list[Record] = []
    size = reached = 0
    for record, position in lines:
        metrics = len(record["metrics"]) if record and record["kind"] == "metrics" else None
        if batch and (metrics is None or size + metrics > METRICS_PER_REQUEST):
            yield batch, 0, reached
            batch, size = [], 0
        if record is None:
            yield [], 1, position
        elif metrics is None:
            yield [record], 0, position
        else:
            batch.append(record)
            size, reached = size + max(metrics, 1), position
    if batch:
        yield batch, 0, reached


def damage_notice(path: Path, lines: int) -> str:
    kept = path if path.exists() else path.with_suffix(".damaged")
    return f"{kept} has lines that are damaged or that MLflow refuses ({lines}); the others were sent"
