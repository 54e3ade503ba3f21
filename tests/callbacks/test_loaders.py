"""Validation that shares something with the training data must not change what the trunk is given."""

import random

import lightning
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, Dataset, default_collate

from tests.callbacks import fronts, toy
from tests.callbacks.fronts import ForLightning, ForTransformers
from tests.callbacks.toy import ROWS, assert_same, loss_of, make_batch, weights_of


class Jittered(Dataset):
    def __init__(self, noise):
        self.inputs, self.targets = make_batch(rows=4 * ROWS)
        self.noise, self.random = noise, random.Random(0)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + self.noise * self.random.random(), self.targets[index]


class Masking:
    def __init__(self):
        self.random = random.Random(0)

    def __call__(self, rows):
        batch = default_collate(rows)
        batch["input_ids"][:, self.random.randrange(fronts.REAL)] = 0
        return batch


@pytest.mark.parametrize("shared", ["generator", "data set", "workers"])
def test_in_a_plain_loop(shared, offline):
    def train(logged):
        job = toy.Job()
        rows = Jittered(noise=shared == "data set")
        options = {
            "generator": {"generator": torch.Generator().manual_seed(0)},
            "workers": {"num_workers": 1, "persistent_workers": True},
        }.get(shared, {})
        training, validation = DataLoader(rows, ROWS, True, **options), DataLoader(rows, ROWS, **options)

        def evaluate():
            return sum(loss_of(job.model, batch).item() for batch in validation)

        step = job.run(evaluate=evaluate, evaluate_every=3).step if logged else job.step
        for _ in range(2):
            for batch in training:
                step(batch)
            evaluate()
        return weights_of(job.model)

    assert_same(train(logged=True), train(logged=False))
    assert any("loss" in log for log in offline.logs)


class Scored(fronts.Module):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        return torch.tensor(-1.0)  # an accuracy, say


@pytest.mark.parametrize("front", ["lightning", "transformers"])
def test_a_collator_with_its_own_generator(front, offline):
    def train(logged):
        job, collate = fronts.Job("gpt2", 4), Masking()
        if front == "lightning":
            callbacks = [ForLightning(evaluate_every=2)] if logged else []
            quiet = fronts.QUIET | {"logger": False, "enable_checkpointing": False}
            trainer = lightning.Trainer(max_steps=4, callbacks=callbacks, accelerator="cpu", **quiet)
            trainer.fit(Scored(job), *(DataLoader(job.rows, 2, collate_fn=collate) for _ in range(2)))
        else:
            arguments = transformers.TrainingArguments("out", max_steps=4, use_cpu=True, save_strategy="no")
            trainer = transformers.Trainer(job.model, arguments, collate, job.rows, job.rows)
            if logged:
                ForTransformers(evaluate_every=2).attach(trainer)
            trainer.train()
        return weights_of(job.model)

    assert_same(train(logged=True), train(logged=False))
    losses = [log["loss"] for log in offline.logs if "loss" in log]
    assert losses == pytest.approx([3.8, 3.8], abs=0.3)
