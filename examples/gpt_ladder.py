"""Five GPT sizes, four budgets each, and the law that they follow: python examples/gpt_ladder.py"""

import argparse

import torch
from gpt import CONTEXT, GPT, load_rows

import sl_tracker
from sl_tracker.callbacks import ScalingRun, warmup_constant

SHAPES = [(8, 1), (16, 1), (24, 2), (40, 2), (64, 2)]  # width and layers
BATCH = 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=2400, help="of each trunk")
parser.add_argument("--experiment", default="gpt-ladder")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
training, validation = (rows.to(device) for rows in load_rows())


def train(width, layers):
    torch.manual_seed(0)
    model = GPT(width, layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.04 / width**0.5, betas=(0.9, 0.95))
    scheduler = warmup_constant(optimizer, warmup_steps=args.steps // 40)

    def train_step(batch):
        model(batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    with ScalingRun(
        model,
        optimizer,
        train_step,
        experiment=args.experiment,
        name=f"{width}x{layers}",
        evaluate=torch.no_grad()(lambda: model(validation)),
        evaluate_every=args.steps // 8,
        tokens_per_step=BATCH * CONTEXT,
        budgets=[args.steps // share * BATCH * CONTEXT for share in (8, 4, 2, 1)],
        decay_last=True,
        data="python-stdlib",
        tokenizer="bytes",
        unique_tokens=len(training) * CONTEXT,
    ) as run:
        for batch in training.split(BATCH)[: args.steps]:
            run.step(batch)
    print(f"{run.params:>7,} parameters:", *(f"{point.loss:.3f}" for point in run.points))


for shape in SHAPES:
    train(*shape)
print(sl_tracker.analyze(args.experiment))
