"""Timing and printing, shared by the benchmarks."""

import time
from collections.abc import Callable, Iterable, Sequence


def seconds(job: Callable[[], object], repeats: int = 3) -> float:
    """The fastest of a few runs: the others met interference, not more work."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        job()
        times.append(time.perf_counter() - started)
    return min(times)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    if title:
        print(title, end="\n\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()
