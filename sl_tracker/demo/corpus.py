"""The demo's text, as windows of symbols to train and to validate on."""

import sysconfig
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import numpy as np

from sl_tracker.errors import InputError

CONTEXT = 8
# The most common bytes have a symbol each, and all the others share the last one.
SYMBOLS = 96
FEWEST_BYTES = 30_000
# This is more than the longest run reads.
MOST_BYTES = 4_000_000
MOST_VALIDATION_WINDOWS = 20_000
# Blocks from all through the text are held out, so that both parts are the same kind of text.
_BLOCK, _HELD_OUT_EVERY = 256, 10


@dataclass(frozen=True)
class TextCorpus:
    """A window is CONTEXT `symbols` and the one that follows. Each part lists where its windows start."""

    name: str
    symbols: np.ndarray
    training: np.ndarray
    validation: np.ndarray


def load_corpus(path: Path | None) -> TextCorpus:
    """Read the file's first megabytes, or those of the source of Python's standard library."""
    text = _standard_library() if path is None else _read(path)
    name = "stdlib" if path is None else path.name
    if len(text) < FEWEST_BYTES:
        raise InputError(
            f"the demo needs at least {FEWEST_BYTES:,} bytes of text, and {name} has {len(text):,}; "
            "name a longer file with --text"
        )
    codes = np.frombuffer(text, np.uint8)
    ranks = np.argsort(np.argsort(-np.bincount(codes, minlength=256), kind="stable"))
    starts = np.arange(len(codes) - CONTEXT, dtype=np.int32)
    within_block = starts % _BLOCK < _BLOCK - CONTEXT
    held_out = starts // _BLOCK % _HELD_OUT_EVERY == 0
    validation = starts[within_block & held_out]
    return TextCorpus(
        name=f"{Path(name).stem[:40]}-{sha256(text).hexdigest()[:6]}",
        symbols=ranks.clip(max=SYMBOLS - 1).astype(np.uint8)[codes],
        # Every job reads the same batches, so that their luck cancels in the differences between jobs.
        training=np.random.default_rng(0).permutation(starts[within_block & ~held_out]),
        validation=validation[:: len(validation) // MOST_VALIDATION_WINDOWS + 1],
    )


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MOST_BYTES)


def _standard_library() -> bytes:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return b"".join(source.read_bytes() for source in sources)[:MOST_BYTES]
