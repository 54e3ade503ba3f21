"""Five small convolutional networks, and a forecast of their error rate: python examples/vision_ladder.py

The images are the 1,797 handwritten digits that come with scikit-learn (Alpaydin and Kaynak, UCI), each
turned, scaled, moved and speckled anew whenever it is drawn. D counts images, and the law is fitted to the
error rate, not to the loss. The FLOPs are counted from the convolutions, and come to far more than 6ND.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

import sl_tracker
from sl_tracker.callbacks import ScalingRun, warmup_constant

CHANNELS = [4, 6, 9, 13, 20]
BATCH, SIDE, HELD_OUT, VALIDATION_IMAGES = 64, 12, 360, 10_000


def distorted(images, labels, count, generator):
    rows = torch.randint(len(images), (count,), generator=generator)
    angle, zoom, x, y = 2 * torch.rand(4, count, generator=generator) - 1
    cos, sin = (1.35 + 0.2 * zoom) * (0.6 * angle).cos(), (1.35 + 0.2 * zoom) * (0.6 * angle).sin()
    transforms = torch.stack([cos, -sin, 0.35 * x, sin, cos, 0.35 * y], dim=1).view(count, 2, 3)
    grid = nn.functional.affine_grid(transforms, [count, 1, SIDE, SIDE], align_corners=False)
    moved = nn.functional.grid_sample(images[rows], grid, align_corners=False)
    return moved + 0.1 * torch.randn(moved.shape, generator=generator), labels[rows]


def network(channels):
    layers = []
    for inputs, outputs, stride in [
        (1, channels, 1),
        (channels, 2 * channels, 2),
        (2 * channels, 2 * channels, 2),
    ]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2 * channels * (SIDE // 4) ** 2, 10))


def train(channels, digits, validation, steps, experiment, seed):
    torch.manual_seed(seed)
    model = network(channels)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03 / channels**0.5, fused=True)
    scheduler = warmup_constant(optimizer, warmup_steps=10)

    def train_step(batch):
        images, labels = batch
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    @torch.no_grad()
    def evaluate():
        images, labels = validation
        logits = torch.cat([model.eval()(chunk) for chunk in images.split(500)])
        model.train()
        wrong = logits.argmax(dim=1) != labels
        return {"loss": nn.functional.cross_entropy(logits, labels), "error": wrong.float().mean()}

    stream = torch.Generator().manual_seed(seed)
    with ScalingRun(
        model,
        optimizer,
        train_step,
        experiment=experiment,
        name=f"{channels} channels",
        seed=seed,
        unit="images",
        tokens_per_step=BATCH,
        evaluate=evaluate,
        budgets=[steps // share * BATCH for share in (8, 4, 2, 1)],
        decay_last=True,
    ) as run:
        while not run.done:
            run.step(distorted(*digits, BATCH, stream))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000, help="of the longest budget; 160 or more")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--experiment", default="digits")
    args = parser.parse_args()

    torch.set_num_threads(1)
    digits = load_digits()
    images, labels = torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)
    fixed = torch.Generator().manual_seed(0)
    held_out, kept = torch.randperm(len(images), generator=fixed).tensor_split([HELD_OUT])
    validation = distorted(images[held_out], labels[held_out], VALIDATION_IMAGES, fixed)
    for channels in CHANNELS:
        train(channels, (images[kept], labels[kept]), validation, args.steps, args.experiment, args.seed)

    outcome = sl_tracker.analyze(args.experiment, metric="error")
    print(outcome)
    params = sum(weights.numel() for weights in network(30).parameters())
    seen = 2 * args.steps * BATCH
    error, low, high = outcome.fit.predict(params=[params], tokens=[seen]).loc[0, ["loss", "low", "high"]]
    print(
        f"\nWith 30 channels and {seen:,} images: an error rate of {error:.1%} (95%: {low:.1%} to {high:.1%})"
    )


if __name__ == "__main__":
    main()
