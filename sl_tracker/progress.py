"""Progress on standard error: a bar in a terminal, and otherwise lines. A quick job shows neither."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

T = TypeVar("T")
PATIENCE_SECONDS = 1.5
_SECONDS_BETWEEN_LINES = 10


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    if not sys.stderr.isatty():
        return _in_lines(items, description, len(items) if isinstance(items, Sized) else total)
    from tqdm import tqdm

    return tqdm(items, desc=description, total=total, delay=PATIENCE_SECONDS, mininterval=1.0, leave=False)


def _in_lines(items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    due = time.monotonic() + PATIENCE_SECONDS
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) >= due:
            print(f"{description}: {done:,}" + (f" of {total:,}" if total else ""), file=sys.stderr)
            due = now + _SECONDS_BETWEEN_LINES
