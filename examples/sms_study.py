"""A character model at six sizes and four budgets: python examples/sms_study.py FILE

FILE is text with one message a line, such as the UCI SMS Spam Collection (Almeida, Gómez Hidalgo and
Yamakami, CC BY 4.0); a label before a tab is dropped. An MLP predicts each character from the six before it.
Each size is trained once, and its shorter budgets are decay branches of that one trunk.
"""

import argparse
from collections import Counter
from pathlib import Path

import torch
from torch import nn

import sl_tracker
from sl_tracker.callbacks import ScalingRun, warmup_constant

CONTEXT, SYMBOLS, BATCH = 6, 44, 64
# (embedding, hidden): 588 to 53,724 parameters.
SHAPES = [(2, 8), (4, 16), (6, 40), (10, 80), (14, 160), (20, 320)]
BUDGETS = [20_000, 60_000, 150_000, 320_000]


def read_windows(path):
    """Windows of the first 80% of the text and of the rest."""
    lines = path.read_text(encoding="utf-8", errors="replace").lower().splitlines()
    # A message that is in both parts would reward memorising.
    text = "\n".join(dict.fromkeys(line.rpartition("\t")[2] for line in lines))
    common = {letter: code for code, (letter, _) in enumerate(Counter(text).most_common(SYMBOLS - 1))}
    codes = torch.tensor([common.get(letter, SYMBOLS - 1) for letter in text])
    return [part.unfold(0, CONTEXT + 1, 1) for part in codes.tensor_split([len(codes) * 4 // 5])]


def train(embedding, hidden, training, validation, budgets, **settings):
    torch.manual_seed(settings["seed"])
    shuffled = training[torch.randperm(len(training))]
    layers = [nn.Embedding(SYMBOLS, embedding), nn.Flatten(), nn.Linear(CONTEXT * embedding, hidden)]
    model = nn.Sequential(*layers, nn.GELU(), nn.Linear(hidden, SYMBOLS))
    # Wider layers need smaller steps; one rate for all would bend the curve at one end.
    optimizer = torch.optim.Adam(model.parameters(), lr=0.04 / hidden**0.5, betas=(0.9, 0.99), fused=True)
    scheduler = warmup_constant(optimizer, warmup_steps=10)

    def loss_of(windows):
        return nn.functional.cross_entropy(model(windows[:, :-1]), windows[:, -1])

    def train_step(windows):
        optimizer.zero_grad()
        loss_of(windows).backward()
        optimizer.step()

    settings |= {"name": f"hidden {hidden}", "tokens_per_step": BATCH, "unique_tokens": len(training)}
    evaluate = torch.no_grad()(lambda: loss_of(validation))
    with ScalingRun(
        model, optimizer, train_step, evaluate=evaluate, budgets=budgets, decay_last=True, **settings
    ) as run:
        batches = iter(shuffled.split(BATCH))
        while not run.done:
            run.step(next(batches))
            scheduler.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the budgets")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--experiment", default="sms")
    args = parser.parse_args()

    budgets = [round(budget * args.scale) for budget in BUDGETS]
    if not args.file.is_file() or args.file.stat().st_size < 100:
        parser.error(f"{args.file} is not a file of text")
    training, validation = read_windows(args.file)
    if len(training) < budgets[-1] + BATCH:
        parser.error(
            f"the text gives {len(training):,} of the {budgets[-1]:,} characters needed; lower --scale"
        )
    torch.set_num_threads(1)
    for shape in SHAPES:
        train(
            *shape,
            training,
            validation,
            budgets,
            experiment=args.experiment,
            data=args.file.name,
            seed=args.seed,
        )
    print(sl_tracker.analyze(args.experiment))


if __name__ == "__main__":
    main()
