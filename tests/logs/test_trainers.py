"""The logs of real training in Transformers and Lightning, which is stopped and resumed."""

import shutil
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from sl_tracker import InputError, load_curves, read_points
from tests.logs.written import rates_of, tear

STEPS, CRASH, ROWS, CONTEXT = 40, 27, 4, 16
RATES = [0.01 * min(done / 4, (STEPS - done) / (STEPS - 4)) for done in range(STEPS)]


class Crash(Exception):
    pass


def train_transformer(folder, crash=None, resume=None):
    class Crashes(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == crash:
                raise Crash

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=CONTEXT, n_embd=16, n_layer=1, n_head=2)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(8, (ROWS * STEPS, CONTEXT))]
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=STEPS, per_device_train_batch_size=ROWS, learning_rate=0.01, warmup_steps=4,
        logging_steps=1, eval_strategy="steps", eval_steps=5, save_steps=10, report_to="tensorboard",
        include_num_input_tokens_seen="all", use_cpu=True, disable_tqdm=True,
    )  # fmt: skip
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows[:8], callbacks=[Crashes]
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder as the crash left it, the folder at the end, and the finished trainer."""
    root = tmp_path_factory.mktemp("transformers")
    with pytest.raises(Crash):
        train_transformer(root / "whole" / "tiny", crash=CRASH)
    # The folder is named after the second in which the attempt began, which the next attempt must not share.
    next((root / "whole/tiny/runs").iterdir()).rename(root / "whole/tiny/runs/Dec31_23-59-59_host")
    shutil.copytree(root / "whole", root / "crashed")
    return root / "crashed", root / "whole", train_transformer(root / "whole" / "tiny", resume=True)


@pytest.mark.parametrize("without", ["nothing", "runs", "checkpoint-*"])
def test_a_resumed_trainer_is_one_run_in_either_of_its_logs(trained, without):
    _, whole, trainer = trained
    shutil.copytree(whole, "out", ignore=shutil.ignore_patterns(without))
    logged = [each for each in trainer.state.log_history if "eval_loss" in each]

    curves, point = load_curves("out"), read_points("out").iloc[0]

    assert curves[["run", "step", "tokens"]].to_numpy().tolist() == [
        ["tiny", step, step * ROWS * CONTEXT] for step in range(5, STEPS + 1, 5)
    ]
    assert curves["loss"].tolist() == pytest.approx([each["eval_loss"] for each in logged])
    assert rates_of(curves, "tiny") == pytest.approx(RATES, abs=1e-5)
    assert (point["left_out"], point["tokens"]) == ("", STEPS * ROWS * CONTEXT)
    assert point["params"] == pytest.approx(trainer.model.num_parameters(exclude_embeddings=True))


def test_a_crashed_trainer_gives_its_curve_so_far_and_no_point(trained):
    shutil.copytree(trained[0], "out")
    assert load_curves("out", columns={"loss": "eval/loss"})["step"].max() == 25
    assert "it stopped at step 26 of 40" in read_points("out")["left_out"].item()
    shutil.rmtree("out/tiny/runs")
    assert load_curves("out/tiny/checkpoint-20/trainer_state.json")[["run", "step"]].max().tolist() == [
        "tiny",
        20,
    ]
    tear(Path("out/tiny/checkpoint-20/trainer_state.json"), 300)
    assert load_curves("out")["step"].max() == 10
    with pytest.raises(InputError, match="holds no logs that can be read"):
        load_curves("out/tiny/checkpoint-20/trainer_state.json")


class Module(lightning.LightningModule):
    def __init__(self, n_params, batch_size, seq_len, dtype=torch.float32):
        super().__init__()
        self.save_hyperparameters()
        self.layer, self.crash, self.losses = torch.nn.Linear(2, 1), None, {}

    def training_step(self, batch, _):
        if self.global_step == self.crash:
            self.logger.save()
            raise Crash
        loss = 1 + self.layer(batch).square().mean()
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, _):
        self.losses[self.global_step] = 1 + self.layer(batch).square().mean().item()
        self.log("val_loss", self.losses[self.global_step], batch_size=ROWS)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 1.0)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: [*RATES, 0][done])
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("logger", [CSVLogger, TensorBoardLogger])
def test_a_resumed_lightning_run_is_one_run_whose_steps_count_from_one(logger):
    module, rows = Module(10**6, ROWS, CONTEXT), torch.ones(5, ROWS, 2)

    def fit(crash, checkpoint):
        module.crash = crash
        trainer = lightning.Trainer(
            max_steps=STEPS, logger=logger("logs", name="tiny"), log_every_n_steps=1, accelerator="cpu",
            callbacks=[LearningRateMonitor(), ModelCheckpoint("saved", "last", every_n_epochs=4)],
            enable_progress_bar=False, enable_model_summary=False, num_sanity_val_steps=0,
        )  # fmt: skip
        loaders = (torch.utils.data.DataLoader(each, batch_size=None) for each in (rows, rows[:1]))
        trainer.fit(module, *loaders, ckpt_path=checkpoint, weights_only=False)

    with pytest.raises(Crash):
        fit(CRASH, None)
    fit(None, "saved/last.ckpt")

    curves = load_curves("logs")
    assert curves[["run", "params"]].drop_duplicates().to_numpy().tolist() == [["tiny", 10**6]]
    # After this kind of checkpoint, Lightning itself numbers the steps in its logs one too high.
    assert curves["step"].tolist() == [5, 10, 15, 20, 25, 26, 31, 36, 41]
    assert (curves["tokens"] == curves["step"] * ROWS * CONTEXT).all()
    assert curves["loss"].tolist() == pytest.approx([module.losses[step // 5 * 5] for step in curves["step"]])
    assert rates_of(curves, "tiny")[:21] == pytest.approx(RATES[:21], abs=1e-5)
    assert curves["annealed"].tolist() == [False] * 8 + [True]
