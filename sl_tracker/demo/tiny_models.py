"""Five small language models, each trained once on a text and annealed at four budgets."""

import sysconfig
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import torch
from torch import nn

from sl_tracker.callbacks import ScalingRun, warmup_constant
from sl_tracker.errors import InputError
from sl_tracker.progress import progress
from sl_tracker.tracking.spool.recorder import Point

CONTEXT = 8
# The most common bytes have a symbol each, and all the others share the last one.
SYMBOLS = 96
FEWEST_BYTES = 30_000
# This is more than the longest run reads.
MOST_BYTES = 4_000_000
MOST_VALIDATION_WINDOWS = 20_000
# Blocks from all through the text are held out, so that both parts are the same kind of text.
_BLOCK, _HELD_OUT_EVERY = 256, 10

# Only the width changes, by equal factors, so that the sizes lie on one curve.
WIDTHS = (16, 32, 64, 128, 256)
EMBEDDING = 12
LARGEST_BATCH = 256
WARMUP_STEPS = 20


@dataclass(frozen=True)
class TextCorpus:
    """A text as windows of symbols.

    Row i of `windows` is CONTEXT symbols and the one that follows, and the two parts are row numbers.
    """

    name: str
    windows: torch.Tensor
    training: torch.Tensor
    validation: torch.Tensor


def load_corpus(path: Path | None) -> TextCorpus:
    """Read the file's first megabytes, or those of the source of Python's standard library."""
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
    return TextCorpus(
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


@dataclass(frozen=True)
class Ladder:
    corpus: TextCorpus
    steps: int

    @property
    def batch(self) -> int:
        """The batch size. It is smaller for a short text, so that no window is seen twice."""
        return min(LARGEST_BATCH, len(self.corpus.training) // self.steps)

    def train(self, width: int, seed: int, experiment: str, tracking_uri: str, study: str) -> list[Point]:
        """Train one size, and record it in that experiment, store and study."""
        windows = self.corpus.windows
        # Every size reads the same batches, so that their luck cancels in the differences between sizes.
        order = torch.randperm(len(self.corpus.training), generator=torch.manual_seed(seed))
        batches = self.corpus.training[order[: self.steps * self.batch]].view(self.steps, self.batch)
        model = nn.Sequential(
            nn.Embedding(SYMBOLS, EMBEDDING),
            nn.Flatten(),
            nn.Linear(CONTEXT * EMBEDDING, width),
            nn.GELU(),
            nn.Linear(width, SYMBOLS),
        )
        rate = 0.01 * (64 / width) ** 0.25 * (self.batch / LARGEST_BATCH) ** 0.5
        optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.99), weight_decay=0, fused=True)
        scheduler = warmup_constant(optimizer, WARMUP_STEPS)

        def loss_of(rows: torch.Tensor) -> torch.Tensor:
            symbols = windows[rows]
            return nn.functional.cross_entropy(model(symbols[:, :-1]), symbols[:, -1])

        def train_step(rows: torch.Tensor) -> None:
            loss_of(rows).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            optimizer.zero_grad()

        with ScalingRun(
            model,
            optimizer,
            train_step,
            name=f"width {width}, seed {seed}",
            evaluate=torch.no_grad()(lambda: loss_of(self.corpus.validation)),
            evaluate_every=self.steps // 16,
            log_every=50,
            tokens_per_step=self.batch,
            budgets=[self.steps // share * self.batch for share in (8, 4, 2, 1)],
            decay_last=True,
            data=self.corpus.name,
            seed=seed,
            experiment=experiment,
            tracking_uri=tracking_uri,
            study=study,
        ) as run:
            for rows in progress(batches, f"Width {width}"):
                run.step(rows)
                scheduler.step()
        return run.points
