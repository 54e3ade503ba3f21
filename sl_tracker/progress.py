"""A progress bar on standard error, shown only once a job has taken long enough to need it."""

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")
PATIENCE_SECONDS = 1.5


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    from tqdm import tqdm

    return tqdm(items, desc=description, total=total, delay=PATIENCE_SECONDS, mininterval=1.0, leave=False)
