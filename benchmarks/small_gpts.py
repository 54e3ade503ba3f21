"""GPTs that train in seconds on one core, on the source of Python's standard library."""

import sysconfig
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from sl_tracker.callbacks import ScalingRun

CONTEXT, BATCH, LAYERS, HEADS = 16, 32, 2, 2
TOKENS_PER_STEP = CONTEXT * BATCH
# The printable characters have a symbol each, and all other bytes share the first.
SYMBOLS = 96
VALIDATION_ROWS = 2048
DECAY = 0.2


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.mix = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.ReLU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, hidden):
        query, key, value = self.qkv(hidden).view(len(hidden), CONTEXT, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class GPT(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.table, self.positions = nn.Embedding(SYMBOLS, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, SYMBOLS))

    def forward(self, rows):
        rows = rows.long()
        logits = self.head(self.blocks(self.table(rows[:, :-1]) + self.positions.weight))
        return cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def params_of(width):
    return sum(parameter.numel() for parameter in GPT(width).parameters())


def flops_per_token(width):
    """Count as the callback does: the matrices of the layers and of the head, and attention."""
    return 6 * (12 * LAYERS * width + SYMBOLS) * width + 12 * LAYERS * width * CONTEXT


@cache
def load_rows():
    """Give the training and the validation rows."""
    library = Path(sysconfig.get_path("stdlib"))
    skipped = {"site-packages", "test", "encodings", "pydoc_data"}
    files = sorted(file for file in library.rglob("*.py") if skipped.isdisjoint(file.parts))
    codes = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)
    text = torch.from_numpy(np.where((codes > 31) & (codes < 127), codes - 31, 0).astype(np.uint8))
    rows = text.unfold(0, CONTEXT + 1, CONTEXT)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[VALIDATION_ROWS:], rows[:VALIDATION_ROWS]


class Training:
    """A model with its optimizer and its batches."""

    def __init__(self, width, lr, seed):
        torch.set_num_threads(1)
        torch.manual_seed(seed)
        rows, self.validation = load_rows()
        self.batches = iter(rows[torch.randperm(len(rows))].split(BATCH))
        self.model = GPT(width)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), lr, (0.9, 0.95), weight_decay=0, fused=True
        )

    def step(self, batch):
        self.model(batch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(self):
        return float(np.mean([self.model(rows) for rows in self.validation.split(128)]))


def train_job(job):
    """Train one job of `run_study`."""
    training = Training(job.size, job.lr, job.seed)
    keywords = {"evaluate": training.evaluate, "evaluate_every": 10**6, "log_every": 200}
    with ScalingRun(training.model, training.optimizer, training.step, job=job, **keywords) as run:
        while not run.done:
            run.step(next(training.batches))


def train_from_scratch(width, lr, steps, warmup_steps, seed):
    """Train one run on the schedule that a branch has, with no callback, and give its final loss."""
    training = Training(width, lr, seed)
    fork = round((1 - DECAY) * steps)
    for step in range(steps):
        share = min((step + 1) / warmup_steps, 1 - (max(step - fork, 0) / (steps - fork)) ** 0.5)
        training.optimizer.param_groups[0]["lr"] = lr * share
        training.step(next(training.batches))
    return training.evaluate()
