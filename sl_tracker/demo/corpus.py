"""Text as windows of symbols, split once into a training part and a validation part."""

import sysconfig
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import torch

from sl_tracker.errors import InputError

CONTEXT = 8
# The most common bytes; all others share the last symbol.
SYMBOLS = 96
FEWEST_BYTES = 30_000
# More than the longest run reads.
MOST_BYTES = 4_000_000
MOST_VALIDATION_WINDOWS = 20_000
# Blocks from all through the text are held out, so that both parts are the same kind of text.
_BLOCK, _HELD_OUT_EVERY = 256, 10


@dataclass(frozen=True)
class Corpus:
    """Row i of `windows` is CONTEXT symbols and the one that follows; the two parts are row numbers."""

    name: str
    windows: torch.Tensor
    training: torch.Tensor
    validation: torch.Tensor


def load_corpus(path: Path | None) -> Corpus:
    """The file's first megabytes, or those of the source of Python's standard library."""
    text = _standard_library() if path is None else _read(path)
    name = "stdlib" if path is None else path.name
    if len(text) < FEWEST_BYTES:
        raise InputError(
            f"the demo needs at least {FEWEST_BYTES:,} bytes of text, and {name} has {len(text):,}; "
            "name a longer file with --text"
        )
    codes = torch.frombuffer(bytearray(text), dtype=torch.uint8).long()
    ranks = torch.bincount(codes, minlength=256).argsort(descending=True, stable=True).argsort()
    windows = ranks.clamp(max=SYMBOLS - 1)[codes].unfold(0, CONTEXT + 1, 1)
    starts = torch.arange(len(windows))
    within_block = starts % _BLOCK < _BLOCK - CONTEXT
    held_out = starts // _BLOCK % _HELD_OUT_EVERY == 0
    validation = starts[within_block & held_out]
    return Corpus(
        name=f"{Path(name).stem[:40]}-{sha256(text).hexdigest()[:6]}",
        windows=windows,
        training=starts[within_block & ~held_out],
        validation=validation[:: len(validation) // MOST_VALIDATION_WINDOWS + 1],
    )


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MOST_BYTES)


def _standard_library() -> bytes:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return b"".join(source.read_bytes() for source in sources)[:MOST_BYTES]
