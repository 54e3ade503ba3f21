"""Five small language models, each trained once and annealed at four budgets."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sl_tracker.callbacks import ScalingRun, warmup_constant
from sl_tracker.demo.corpus import CONTEXT, SYMBOLS, Corpus
from sl_tracker.progress import progress
from sl_tracker.tracking.spool.recorder import Point

# Only the width changes, by equal factors, so that the sizes lie on one curve.
WIDTHS = (16, 32, 64, 128, 256)
EMBEDDING = 12
LARGEST_BATCH = 256
WARMUP_STEPS = 20


@dataclass(frozen=True)
class Ladder:
    corpus: Corpus
    steps: int

    @property
    def batch(self) -> int:
        """Smaller for a short text: no window is seen twice, and the shortest run still has its steps."""
        return min(LARGEST_BATCH, len(self.corpus.training) // self.steps)

    def train(self, width: int, seed: int, **logging: Any) -> list[Point]:
        """Train one size. `logging` holds the keywords of ScalingRun that say where it is recorded."""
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
            **logging,
        ) as run:
            for rows in progress(batches, f"Width {width}"):
                run.step(rows)
                scheduler.step()
        return run.points
