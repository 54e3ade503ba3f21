"""The demo's training function: a small language model whose size is its width."""

from sl_tracker.demo.corpus import CONTEXT, SYMBOLS, TextCorpus
from sl_tracker.design.jobs import Job

# Only the width changes, by equal factors, so that the sizes lie on one curve.
WIDTHS = (16, 32, 64, 128, 256, 512)
_EMBEDDING = 12


def params_of(width: int) -> int:
    return SYMBOLS * _EMBEDDING + (CONTEXT * _EMBEDDING + 1) * width + (width + 1) * SYMBOLS


def train(corpus: TextCorpus, job: Job) -> None:
    # Only the workers need PyTorch, so the driver does not wait for it to load.
    import torch
    from torch import nn

    from sl_tracker.callbacks import ScalingRun

    # Models this small are slower on several threads.
    torch.set_num_threads(1)
    torch.manual_seed(job.seed)
    model = nn.Sequential(
        nn.Embedding(SYMBOLS, _EMBEDDING),
        nn.Flatten(),
        nn.Linear(CONTEXT * _EMBEDDING, job.size),
        nn.GELU(),
        nn.Linear(job.size, SYMBOLS),
    )
    optimizer = torch.optim.AdamW(model.parameters(), job.lr, (0.9, 0.99), weight_decay=0, fused=True)
    windows = torch.tensor(corpus.symbols).unfold(0, CONTEXT + 1, 1)
    validation = windows[torch.tensor(corpus.validation)]
    starts = torch.tensor(corpus.training[: job.budgets[-1]]).view(job.steps, job.tokens_per_step)
    batches = (windows[each] for each in starts)

    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        symbols = batch.long()
        return nn.functional.cross_entropy(model(symbols[:, :-1]), symbols[:, -1])

    def train_step(batch: torch.Tensor) -> None:
        loss_of(batch).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()

    evaluate = torch.no_grad()(lambda: loss_of(validation))
    with ScalingRun(
        model, optimizer, train_step, job=job, evaluate=evaluate, data=corpus.name, log_every=50
    ) as run:
        while not run.done:
            run.step(next(batches))
