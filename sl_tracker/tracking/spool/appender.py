"""Appends to one spool file, and holds in memory what a full disk refuses."""

import os
from pathlib import Path

from sl_tracker.tracking.spool.files import Header, Record, encode, encode_header

MOST_HELD_BYTES = 16 << 20


class Appender:
    def __init__(self, path: Path, header: Header) -> None:
        self.path = path
        self._header = encode_header(header)
        self._held = bytearray(self._header)
        self._written = 0

    @property
    def is_behind(self) -> bool:
        return bool(self._held)

    def append(self, records: list[Record]) -> None:
        """Raises OSError if the disk refuses; the next call goes on from the very byte where it did."""
        room = len(self._held) < MOST_HELD_BYTES
        self._held += b"".join(encode(record) for record in records if room or record["kind"] != "metrics")
        if not self._held:
            return
        if self._written and not self.path.exists():
            # Someone emptied the folder meanwhile.
            self._held[:0], self._written = self._header, 0
        if not self._written:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self.path.open("ab", buffering=0) as file:
            while self._held:
                count = file.write(self._held)
                self._written += count
                del self._held[:count]
            if any(record["kind"] == "point" for record in records):
                os.fsync(file.fileno())
