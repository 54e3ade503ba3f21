"""Find the best mixture of Python source and English prose for a small model: python examples/two_texts.py

Both texts come with Python. Each of seven mixtures is trained once, with three annealed budgets. A law in the
tokens and the weights then chooses a mixture for a run twice as long, and that run is trained to check it.
"""

import argparse
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn

import sl_tracker
from sl_tracker.callbacks import ScalingRun, warmup_constant

EXPERIMENT, BATCH, CONTEXT = "two-texts", 200, 8
# Prose matters twice as much to us as code.
LOSSES = {"loss_prose": 2, "loss_code": 1}


def windows_of(text):
    """Give shuffled training windows, and validation windows from passages that training never sees."""
    passages = torch.tensor(list(text[: len(text) // 1000 * 1000])).view(-1, 1000)
    passages = passages[torch.randperm(len(passages))]
    training, validation = (
        part.unfold(1, CONTEXT + 1, 1).flatten(0, 1) for part in (passages[40:], passages[:40])
    )
    return training[torch.randperm(len(training))], validation[::4]


def train(texts, code, steps, experiment=EXPERIMENT):
    """Train on batches whose share of code is `code`, and give the annealed points at these steps."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(256, 16), nn.Flatten(), nn.Linear(CONTEXT * 16, 128), nn.GELU(), nn.Linear(128, 256)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    scheduler = warmup_constant(optimizer, warmup_steps=20)
    rows = {"code": round(code * BATCH), "prose": BATCH - round(code * BATCH)}

    def loss_of(batch):
        return nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1])

    def train_step(batch):
        loss_of(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    @torch.no_grad()
    def evaluate():
        losses = {f"loss_{name}": loss_of(validation) for name, (_, validation) in texts.items()}
        return losses | {"loss": sum(LOSSES[name] * losses[name] for name in LOSSES) / sum(LOSSES.values())}

    with ScalingRun(
        model,
        optimizer,
        train_step,
        experiment=experiment,
        name=f"{code:.0%} code",
        inputs={f"weight_{name}": count / BATCH for name, count in rows.items()},
        evaluate=evaluate,
        tokens_per_step=BATCH,
        budgets=[BATCH * count for count in steps],
        decay_last=True,
    ) as run:
        for step in range(steps[-1]):
            run.step(torch.cat([texts[name][0][step * count :][:count] for name, count in rows.items()]))
    return run.points


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800, help="steps of the longest budget")
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-d]*.py"))
    code = b"".join(path.read_bytes() for path in modules)
    # The reference manual repeats some passages, and a repeat would leak into validation.
    paragraphs = dict.fromkeys(each for topic in topics.values() for each in topic.split("\n\n"))
    texts = {"code": windows_of(code), "prose": windows_of("\n\n".join(paragraphs).encode())}
    for share in (0, 0.05, 0.2, 0.4, 0.6, 0.8, 1):
        train(texts, share, [steps // 4, steps // 2, steps])

    fit = sl_tracker.fit(sl_tracker.load_points(EXPERIMENT), mixture="weight_*", losses=LOSSES)
    plan = sl_tracker.plan(fit, flops=2 * fit.sample.flops.max())
    print(fit, plan, sep="\n\n")
    (point,) = train(texts, plan.inputs["weight_code"], [2 * steps], f"{EXPERIMENT}-check")
    print(f"\nWith {plan.inputs['weight_code']:.0%} code the run reached {point.loss:.4g}.")
    return plan, point


if __name__ == "__main__":
    main()
