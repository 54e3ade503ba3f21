"""Runs logged by Transformers' and Lightning's own MLflow support, with no callback of ours."""

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import MLFlowLogger

from sl_tracker.errors import InputError

CONTEXT, BATCH, STEPS = 32, 8, 20
TEXT = torch.randint(50, (64, CONTEXT), generator=torch.Generator().manual_seed(0))


class StopEarly(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        control.should_training_stop = state.global_step == STEPS // 2


def train_with_transformers(name, callbacks=(), **options):
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=CONTEXT, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    usual = {"max_steps": STEPS, "eval_strategy": "steps", "eval_steps": 10, "logging_steps": 5}
    arguments = transformers.TrainingArguments(
        "out",
        run_name=name,
        report_to="mlflow",
        per_device_train_batch_size=BATCH,
        include_num_input_tokens_seen="all",
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        **usual | options,
    )
    rows = [{"input_ids": row, "labels": row} for row in TEXT]
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows[:8], callbacks=list(callbacks)
    )
    trainer.train()
    return model, [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry][-1]


def test_runs_logged_by_transformers(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", store.experiment)
    model, loss = train_with_transformers("full")
    train_with_transformers("constant", lr_scheduler_type="constant_with_warmup")
    train_with_transformers("stopped", [StopEarly()])

    with pytest.raises(InputError) as caught:
        store.points()
    assert "--column tokens=num_input_tokens_seen --column loss=eval_loss" in str(caught.value)
    assert "flops=total_flos" in str(caught.value)

    columns = {"flops": "total_flos", "tokens": "num_input_tokens_seen", "loss": "eval_loss"}
    points = store.points(columns=columns).set_index("name")
    assert points.loc["full", ["params", "tokens", "loss", "left_out"]].tolist() == [
        model.num_parameters(exclude_embeddings=True),
        STEPS * BATCH * CONTEXT,
        loss,
        "",
    ]
    assert "its learning rate is constant" in points.loc["constant", "left_out"]
    assert "stopped at step 10 of 20" in points.loc["stopped", "left_out"]


class Bigram(lightning.LightningModule):
    def __init__(self, width, lr, decays, batch_size=BATCH, context=CONTEXT):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Embedding(50, width), torch.nn.Linear(width, 50))
        self.save_hyperparameters()
        self.save_hyperparameters({"n_params": sum(weights.numel() for weights in self.parameters())})

    def loss(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[:, :-1]).mT, batch[:, 1:])

    def training_step(self, batch):
        self.log("train_loss", loss := self.loss(batch))
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: 1 - self.hparams.decays * step / 24
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


@pytest.mark.filterwarnings("ignore")
def test_runs_logged_by_lightning(store):
    loader, losses = torch.utils.data.DataLoader(TEXT, BATCH), {}
    for name, decays in (("decayed", True), ("constant", False)):
        trainer = lightning.Trainer(
            max_epochs=3,
            logger=MLFlowLogger(store.experiment, name, store.uri),
            callbacks=[LearningRateMonitor()],
            log_every_n_steps=4,
            accelerator="cpu",
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Bigram(32, 0.01, decays), loader, loader)
        losses[name] = trainer.callback_metrics["val_loss"].item()

    with pytest.raises(InputError, match=r"--column params=n_params .* --column loss=val_loss"):
        store.points()

    # Lightning counts steps from 0.
    tokens = "step*batch_size*context + batch_size*context"
    points = store.points(columns={"params": "n_params", "tokens": tokens, "loss": "val_loss"}).set_index(
        "name"
    )
    expected = [3250, 24 * BATCH * CONTEXT, losses["decayed"], ""]
    assert points.loc["decayed", ["params", "tokens", "loss", "left_out"]].tolist() == expected
    assert "ended at 100% of the peak" in points.loc["constant", "left_out"]
