"""One job for each front end: a real GPT-2 or Llama, dropout, padding, accumulation, many short epochs."""

import itertools
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lightning
import torch
import transformers
from torch.utils.data import DataLoader

from sl_tracker.callbacks import ScalingRun
from sl_tracker.callbacks.huggingface import ScalingCallback as ForTransformers
from sl_tracker.callbacks.lightning import ScalingCallback as ForLightning
from tests.callbacks.toy import next_random_numbers, schedule, seed_all, weights_of

CONTEXT, VOCABULARY, BATCH, ACCUMULATE, CLIP = 16, 50, 2, 2, 0.5
REAL = 12  # tokens of each training row; the rest is padding
# Seven micro-batches make an epoch, so its last step is short.
STEP_TOKENS = [BATCH * REAL * count for count in (2, 2, 2, 1)]


def make_lm(name):
    common = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    if name == "gpt2":
        config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, n_positions=CONTEXT, **common)
        return transformers.GPT2LMHeadModel(config)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(attention_dropout=0.1, **sizes, **common))


def make_rows(lengths, seed):
    ids = torch.randint(VOCABULARY, (len(lengths), CONTEXT), generator=torch.Generator().manual_seed(seed))
    masks = (torch.arange(CONTEXT) < torch.tensor(lengths)[:, None]).long()
    return [
        {"input_ids": row, "attention_mask": mask, "labels": row.where(mask.bool(), -100)}
        for row, mask in zip(ids, masks, strict=True)
    ]


VALIDATION = make_rows([16, 16, 3, 2, 9], seed=1)


def true_loss(model):
    """Over all validation tokens, one row at a time and without padding."""
    model.eval()
    total = count = 0
    for row in VALIDATION:
        ids = row["input_ids"][row["attention_mask"].bool()]
        with torch.no_grad():
            logits = model(ids[None]).logits[0]
        total += torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="sum").item()
        count += len(ids) - 1
    return total / count


def tokens_after(steps, ranks=1):
    return ranks * sum(itertools.islice(itertools.cycle(STEP_TOKENS), steps))


def window_of(budget, decay=0.2, ranks=1):
    """The steps at which the decay of a budget starts and ends."""
    marks = (round(budget * (1 - decay)), budget)
    return tuple(next(n for n in itertools.count() if tokens_after(n, ranks) >= mark) for mark in marks)


@dataclass
class Job:
    lm: str
    steps: int
    scaling: dict | None = None  # the callback's keywords; None trains without it
    share: Any = field(default_factory=schedule)
    save_at: int | None = None  # a step at the end of an epoch
    resume: bool = False
    options: dict = field(default_factory=dict)  # for the framework's Trainer

    def __post_init__(self):
        seed_all()
        self.ranks = int(os.environ.get("WORLD_SIZE", 1))
        self.model = make_lm(self.lm)
        self.rows = make_rows([REAL] * 7 * BATCH * self.ranks, seed=0)
        matrices = [param for param in self.model.parameters() if param.dim() > 1]
        vectors = [param for param in self.model.parameters() if param.dim() == 1]
        self.optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "lr": 0.003}], lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, self.share)
        self.logged = []  # what the framework itself reports

    def train(self, front):
        callback = FRONTS[front](self)
        self.points = callback.points if callback else []
        self.weights, self.random = weights_of(self.model), next_random_numbers()
        return self


def in_plain_loop(job):
    def train_step(micro_batches):
        for batch in micro_batches:
            loss = job.model(**batch).loss / len(micro_batches)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(job.model.parameters(), CLIP)
        job.optimizer.step()
        job.optimizer.zero_grad()
        return loss.item()

    def one_shot():
        while True:
            loader = iter(DataLoader(job.rows, BATCH, shuffle=True))
            while micro_batches := list(itertools.islice(loader, ACCUMULATE)):
                yield micro_batches

    keywords = {"evaluate": lambda: true_loss(job.model)} | (job.scaling or {})
    run = None if job.scaling is None else ScalingRun(job.model, job.optimizer, train_step, **keywords)
    parts = (job.model, job.optimizer, job.scheduler, run)
    if job.resume:
        for part, state in zip(parts, torch.load("saved.pt"), strict=True):
            part.load_state_dict(state)
    for step, micro_batches in zip(range(run.steps if run else 0, job.steps), one_shot(), strict=False):
        job.logged.append(run.step(micro_batches) if run else train_step(micro_batches))
        job.scheduler.step()
        if step + 1 == job.save_at:
            torch.save([part.state_dict() for part in parts], "saved.pt")
    if run:
        run.close()
    return run


class Module(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.model, self.job = job.model, job

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch).loss
        self.log("train_loss", loss, on_step=False, on_epoch=True, batch_size=BATCH)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.model(**batch).loss, batch_size=BATCH)

    def on_train_epoch_end(self):
        metrics = {name: value.item() for name, value in self.trainer.callback_metrics.items()}
        self.job.logged.append((self.global_step, self.current_epoch, metrics))

    def configure_optimizers(self):
        return [self.job.optimizer], [{"scheduler": self.job.scheduler, "interval": "step"}]


QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


class SavesEachStepOnce(lightning.Callback):
    """After resuming, ModelCheckpoint saves the same step again in mid-accumulation, losing a micro-batch."""

    def __init__(self, every):
        self.every = every

    def on_train_batch_end(self, trainer, *_):
        path = Path(f"step={trainer.global_step}.ckpt")
        if trainer.global_step % self.every == 0 and not path.exists():
            trainer.save_checkpoint(path)


def checkpoints():
    """Those of either framework, the latest last."""
    found = [*Path().glob("step=*.ckpt"), *Path("saved").glob("checkpoint-*")]
    return sorted(found, key=lambda path: path.stat().st_mtime)


def in_lightning(job):
    callback = None if job.scaling is None else ForLightning(**job.scaling)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        ".", "{step}", every_n_train_steps=job.save_at, save_top_k=-1
    )
    if job.resume:
        saver = SavesEachStepOnce(job.save_at)
    options = {"accelerator": "cpu", "logger": False, "check_val_every_n_epoch": 2} | QUIET | job.options
    trainer = lightning.Trainer(
        max_steps=job.steps,
        accumulate_grad_batches=ACCUMULATE,
        gradient_clip_val=CLIP,
        enable_checkpointing=bool(job.save_at) and not job.resume,
        callbacks=[saver] * bool(job.save_at) + [callback] * bool(callback),
        **options,
    )
    loaders = DataLoader(job.rows, BATCH, shuffle=True), DataLoader(VALIDATION, BATCH)
    trainer.fit(Module(job), *loaders, ckpt_path=checkpoints()[-1] if job.resume else None)
    return callback


def transformers_trainer(job, kind=transformers.Trainer):
    arguments = {
        "max_steps": job.steps,
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": BATCH,
        "gradient_accumulation_steps": ACCUMULATE,
        "max_grad_norm": CLIP,
        "logging_steps": 3,
        "save_strategy": "steps" if job.save_at else "no",
        "save_steps": job.save_at or 1,
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return kind(
        job.model,
        transformers.TrainingArguments("saved", **arguments | job.options),
        train_dataset=job.rows,
        eval_dataset=VALIDATION,
        optimizers=(job.optimizer, job.scheduler),
    )


def in_transformers(job):
    trainer = transformers_trainer(job)
    callback = None if job.scaling is None else ForTransformers(**job.scaling).attach(trainer)
    trainer.train(resume_from_checkpoint=job.resume and str(checkpoints()[-1]))
    job.logged = [*trainer.state.log_history[:-1], trainer.state.total_flos]
    return callback


FRONTS = {"plain": in_plain_loop, "lightning": in_lightning, "transformers": in_transformers}
