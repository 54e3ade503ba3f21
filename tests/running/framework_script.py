"""An ordinary Lightning or Transformers script, whose own rate, schedule and length are not its job's.

It notes the batch and the rate of each step of the trunk, and is pre-empted once, inside a branch's window.
"""

import json
import os
import signal
import sys

import torch

from tests.running.toy import note, notes

# Each row's first token is its number. A batch is one row of 32 tokens.
ROWS = [{"input_ids": torch.cat([torch.tensor([n]), torch.arange(31)])} for n in range(100)]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(100, 4), torch.nn.Linear(4, 100)

    def forward(self, input_ids, labels=None):
        self.row = int(input_ids[0, 0])
        logits = self.head(self.embedding(input_ids[0, :-1]))
        return {"loss": torch.nn.functional.cross_entropy(logits, input_ids[0, 1:])}


class Noting(torch.optim.AdamW):
    def step(self, closure=None):
        loss = closure and closure()
        if not callback.in_branch:
            note("trunk.txt", json.dumps([model.row, self.param_groups[0]["lr"]]))
            if len(notes("trunk.txt")) == 35:
                os.kill(os.getpid(), signal.SIGTERM)
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                weight -= self.param_groups[0]["lr"] * weight.grad
        return loss


model = Model()
if sys.argv[1] == "lightning":
    import lightning

    from sl_tracker.callbacks.lightning import ScalingCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            self.log("val_loss", self.model(**batch)["loss"], batch_size=1)

        def configure_optimizers(self):
            return Noting(self.parameters(), lr=1e-4)

    callback = ScalingCallback()
    trainer = lightning.Trainer(max_steps=5, callbacks=[callback], accelerator="cpu", logger=False)
    trainer.fit(Module(), torch.utils.data.DataLoader(ROWS), torch.utils.data.DataLoader(ROWS[:2]))
else:
    from transformers import Trainer, TrainingArguments

    from sl_tracker.callbacks.huggingface import ScalingCallback

    rows = [row | {"labels": row["input_ids"]} for row in ROWS]
    arguments = TrainingArguments(
        "output",
        per_device_train_batch_size=1,
        max_steps=5,
        use_cpu=True,
        train_sampling_strategy="sequential",
    )
    optimizers = Noting(model.parameters(), lr=1e-4), None
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:1], optimizers=optimizers)
    callback = ScalingCallback().attach(trainer)
    trainer.train()
