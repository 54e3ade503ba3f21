"""The spool: append-only files of records that have yet to reach MLflow. docs/formats.md has the format."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sl_tracker.errors import InputError

VERSION = 1
Record = dict[str, Any]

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


def default_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(os.environ.get("SL_TRACKER_SPOOL") or f"{state}/sl-tracker/spool").expanduser().absolute()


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


def encode_header(header: Header) -> bytes:
    return encode({"spool": VERSION, **asdict(header)})


def read_header(path: Path) -> Header | None:
    """None while the first line is incomplete."""
    with path.open("rb") as file:
        line = file.readline()
    if not line.endswith(b"\n"):
        return None
    fields = _parse(line)
    version = fields.get("spool")
    if isinstance(version, int) and version > VERSION:
        raise InputError(
            f"the spool file {path} has format {version}, and this sl-tracker reads up to {VERSION}; "
            "upgrade sl-tracker to send it"
        )
    if version != VERSION or not _has(fields, Header.__annotations__) or not fields["trunk"].isalnum():
        raise InputError(
            f"the spool file {path} is damaged in its first line, which names its run; "
            "mend that line or delete the file"
        )
    return Header(**{name: fields[name] for name in Header.__annotations__})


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


def _has(fields: Record, types: dict[str, type]) -> bool:
    return all(isinstance(fields.get(name), expected) for name, expected in types.items())


def _is_record(record: Record) -> bool:
    fields = _FIELDS.get(str(record.get("kind")))
    return (
        fields is not None
        and _has(record, fields | {"time": int})
        and ("metrics" not in fields or all(isinstance(x, int | float) for x in record["metrics"].values()))
        and ("facts" not in fields or all(isinstance(x, str) for x in record["facts"].values()))
    )


@dataclass
class Bookmark:
    """How much of a file has reached which store. Losing it only makes records be sent again."""

    tracking_uri: str = ""
    offset: int = 0
    ended: bool = False
    damaged: int = 0

    @classmethod
    def load(cls, path: Path) -> "Bookmark":
        with suppress(OSError):
            fields = _parse(path.with_suffix(".sent").read_bytes())
            if _has(fields, cls.__annotations__):
                return cls(**{name: fields[name] for name in cls.__annotations__})
        return cls()

    def save(self, path: Path) -> None:
        with suppress(OSError):
            path.with_suffix(".sent").write_bytes(encode(asdict(self)))
