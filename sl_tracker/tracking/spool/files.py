"""Writes and reads the spool's files. docs/spool-format.md describes their format."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from sl_tracker.errors import InputError

VERSION = 2
MOST_HELD_BYTES = 16 << 20
Record = dict[str, Any]
_Line = TypeVar("_Line", "Header", "Bookmark")

_FIELDS: dict[str, dict[str, type]] = {
    "facts": {"facts": dict},
    "metrics": {"step": int, "metrics": dict},
    "point": {"budget": int, "step": int, "metrics": dict, "facts": dict, "problem": str},
    "end": {"failed": bool},
}


@dataclass(frozen=True)
class Header:
    """A file's first line: which MLflow run its records belong to."""

    trunk: str
    tracking_uri: str
    experiment: str
    experiment_id: str
    run_id: str
    name: str
    ends_run: bool
    time: int
    # Version 1 lacks the fields from here on. Its workspace is unknown, which None stands for.
    workspace: str | None = None
    side_job: bool = False
    redirected: bool = False
    forked_from: str = ""
    parent_experiment: str = ""
    parent_experiment_id: str = ""
    ancestor_run_id: str = ""
    resumed: bool = False


def stand_in_home() -> dict[str, str]:
    """The variable to set for a user who has no home, as is common in containers; empty for any other.

    MLflow cannot even be imported without a home, so the working directory stands in for it. The shared
    temporary folder would let other users plant records in the spool, and it seldom outlives the job.
    """
    try:
        Path.home()
    except RuntimeError:
        return {"HOME": str(Path.cwd())}
    return {}


def default_folder() -> Path:
    """The spool's folder: SL_TRACKER_SPOOL, else one in the user's state folder."""
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    folder = os.environ.get("SL_TRACKER_SPOOL") or f"{state}/sl-tracker/spool"
    return Path(folder.removeprefix("~/") if stand_in_home() else folder).expanduser().absolute()


def new_file(folder: Path, trunk: str) -> Path:
    """Each process has a file of its own, so nothing is ever appended to a torn line."""
    return folder / f"{trunk}.{time.time_ns()}-{os.getpid()}.jsonl"


def files(folder: Path, trunk: str = "*") -> list[Path]:
    """Spool files, by trunk and then oldest first."""
    return sorted(folder.glob(f"{trunk}.[0-9]*-[0-9]*.jsonl"))


def trunk_of(path: Path) -> str:
    return path.name.partition(".")[0]


def encode(record: Record) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


class Appender:
    """Appends to one spool file, and holds in memory what a full disk refuses."""

    def __init__(self, path: Path, header: Header) -> None:
        self.path = path
        self._header = encode({"spool": VERSION, **asdict(header)})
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


def read_header(path: Path) -> Header | None:
    """The file's header, or None while its first line is incomplete.

    Raises InputError if the line is damaged or has a newer version.
    """
    with path.open("rb") as file:
        line = file.readline()
    if not line.endswith(b"\n"):
        return None
    values = _parse(line)
    version = values.get("spool")
    if isinstance(version, int) and version > VERSION:
        raise InputError(
            f"the spool file {path} has format {version}, and this sl-tracker reads up to {VERSION}; "
            "upgrade sl-tracker to send it"
        )
    header = _build(Header, values) if version in (1, VERSION) else None
    # Both ids go into search filters.
    if header is None or not (header.trunk.isalnum() and (header.trunk + header.forked_from).isalnum()):
        raise InputError(
            f"the spool file {path} is damaged in its first line, which names its run; "
            "mend that line or delete the file"
        )
    return header


def read_records(path: Path, offset: int = 0) -> Iterator[tuple[Record | None, int]]:
    """Each record after `offset`, None for a damaged one, with the offset that follows it.

    A last line with no newline is still being written, or its writer was killed; it is not a record.
    """
    with path.open("rb") as file:
        offset = max(offset, len(file.readline()))
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return
            offset += len(line)
            record = _parse(line)
            yield (record if _is_record(record) else None), offset


def _parse(line: bytes) -> Record:
    try:
        parsed = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _has(values: Record, types: dict[str, type]) -> bool:
    return all(isinstance(values.get(name), expected) for name, expected in types.items())


def _build(kind: type[_Line], values: Record) -> _Line | None:
    """A header or a bookmark from its JSON, or None if a field is missing or has the wrong type."""
    complete = {field.name: values.get(field.name, field.default) for field in fields(kind)}
    return kind(**complete) if _has(complete, kind.__annotations__) else None


def _is_record(record: Record) -> bool:
    types = _FIELDS.get(str(record.get("kind")))
    return (
        types is not None
        and _has(record, types | {"time": int})
        and ("metrics" not in types or all(isinstance(x, int | float) for x in record["metrics"].values()))
        and ("facts" not in types or all(isinstance(x, str) for x in record["facts"].values()))
    )


@dataclass
class Bookmark:
    """How much of a file has reached which store. Losing it only makes records be sent again."""

    tracking_uri: str = ""
    offset: int = 0
    ended: bool = False
    damaged: int = 0
    workspace: str | None = None

    @classmethod
    def load(cls, path: Path) -> "Bookmark":
        with suppress(OSError):
            return _build(Bookmark, _parse(path.with_suffix(".sent").read_bytes())) or cls()
        return cls()

    def save(self, path: Path) -> None:
        with suppress(OSError):
            path.with_suffix(".sent").write_bytes(encode(asdict(self)))


def destination_of(path: Path, header: Header) -> tuple[str, str | None]:
    """The store and workspace where a file has begun to arrive, or else those that its header names."""
    mark = Bookmark.load(path)
    if mark.tracking_uri:
        return mark.tracking_uri, header.workspace if mark.workspace is None else mark.workspace
    return header.tracking_uri, header.workspace
