"""One small model, three token budgets, three annealed points: python examples/plain_loop.py"""

import argparse
from pathlib import Path

import torch
from torch import nn

from sl_tracker.callbacks import ScalingRun, warmup_constant

BATCH, CONTEXT = 128, 8

torch.manual_seed(0)
text = torch.tensor(list(Path(argparse.__file__).read_bytes()))  # some text that every machine has
windows = text.unfold(0, CONTEXT + 1, 1)
training, validation = windows[:-5000], windows[-4000:]

model = nn.Sequential(
    nn.Embedding(256, 16), nn.Flatten(), nn.Linear(CONTEXT * 16, 64), nn.GELU(), nn.Linear(64, 256)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
scheduler = warmup_constant(optimizer, warmup_steps=20)


def loss_of(batch):
    return nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1])


def train_step(batch):
    loss_of(batch).backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()


@torch.no_grad()
def validation_loss():
    return loss_of(validation)


with ScalingRun(
    model,
    optimizer,
    train_step,
    experiment="plain-loop",
    evaluate=validation_loss,
    tokens_per_step=BATCH,
    budgets=["16k", "32k", "64k"],
) as run:
    for batch in training[torch.randperm(len(training))].split(BATCH):
        run.step(batch)
        if run.done:
            break

for point in run.points:
    print(f"{point.params:,} parameters, {point.tokens:,} tokens: loss {point.loss:.3f}")
