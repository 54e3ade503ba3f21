"""Framework validation on two ranks, which are forks of this process so that the frameworks load once."""

import math
import os
import sys

import lightning
import pytest
import torch
import torch.distributed as dist
import torchmetrics
import transformers
from torch.utils.data import DataLoader, IterableDataset

from tests.callbacks import fronts, toy
from tests.callbacks.fronts import ForLightning, ForTransformers, true_loss
from tests.callbacks.leave_group import leave_group
from tests.callbacks.test_lightning_validation import Module, rows
from tests.stores import free_port

PLACE = {"experiment": "ranks", "tracking_uri": sys.argv[1]}


class Counting(Module):
    def __init__(self):
        super().__init__(toy.schedule())
        self.model[1] = torch.nn.Identity()  # The statistics of batch norm would differ between the ranks.
        self.error, self.examples = torchmetrics.MeanSquaredError(), []

    def validation_step(self, batch):
        self.error.update(self.model(batch[0]), batch[1])
        self.examples += list(batch[0])
        self.log("val_loss", toy.loss_of(self.model, batch), on_step=True, on_epoch=True, sync_dist=True)
        self.log("error", self.error)
        self.log("rows", float(len(batch[0])), reduce_fx="sum", sync_dist=True)
        return {"tokens": len(batch[0]), "bytes": (batch[0] > 0).sum()}

    def on_validation_epoch_end(self):
        self.log("examples", float(len(self.examples)), reduce_fx="sum", sync_dist=True)
        self.examples.clear()


def lightning_scores_each_example_once(count):
    toy.seed_all()
    module, validation = Counting(), rows(count, 1)
    callback = ForLightning(tokens_per_step=4, budgets=[80], decay_last=True, **PLACE)
    options = {"logger": False, "enable_checkpointing": False, **fronts.QUIET}
    trainer = lightning.Trainer(
        accelerator="cpu", strategy="ddp", devices=2, max_steps=10, callbacks=[callback], **options
    )
    trainer.fit(module, DataLoader(rows(48, 0), 4), DataLoader(validation, 4))
    (point,) = callback.points
    loss = toy.loss_of(module.model.eval(), validation.tensors).item()
    bits = loss * count / (validation.tensors[0] > 0).sum().item() / math.log(2)
    assert (point.loss, point.problem) == (pytest.approx(loss, rel=1e-5), "")
    expected = {"error": loss, "rows": count, "examples": count, "bits_per_byte": bits}
    assert {name: point.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(fronts.VALIDATION)


def transformers_scores_each_example_once():
    job = fronts.Job("llama", 12, options={"ddp_backend": "gloo"})
    trainer = fronts.transformers_trainer(job)
    trainer.eval_dataset = {"rows": fronts.VALIDATION, "stream": Stream(), "one": fronts.VALIDATION[:1]}
    trainer.compute_metrics = lambda prediction: {"examples": len(prediction.label_ids), "bytes": 100}
    callback = ForTransformers(budgets=[fronts.tokens_after(12, 2)], decay_last=True, **PLACE).attach(trainer)
    trainer.train()
    (point,) = callback.points
    loss = true_loss(job.model)
    assert (point.loss, point.problem) == (pytest.approx(loss, rel=1e-5), "")
    expected = {"stream_loss": loss, "examples": 5, "stream_examples": 5, "one_examples": 1}
    expected["bits_per_byte"] = loss * 41 / 100 / math.log(2)
    assert {name: point.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def run_rank(rank):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
    dist.init_process_group("gloo")
    transformers.logging.set_verbosity_error()
    # The second rank's repeated example is its only one, a whole batch, part of a batch, or not there.
    for count in (1, 9, 11, 12):
        lightning_scores_each_example_once(count)
    transformers_scores_each_example_once()
    leave_group()


if __name__ == "__main__":
    # These are the variables that torchrun sets.
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GROUP_RANK": "0"}
    os.environ |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "validating"}
    fronts.make_lm("llama")  # Transformers imports its models late.
    torch.multiprocessing.start_processes(run_rank, nprocs=2, start_method="fork")
