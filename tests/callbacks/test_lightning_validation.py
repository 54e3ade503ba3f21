"""A Lightning point equals Lightning's own validation of a run from scratch, which the trunk never sees."""

import io
import math
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import schedulefree
import torch
import torchmetrics
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

from sl_tracker.errors import InputError
from tests.callbacks import toy
from tests.callbacks.fronts import QUIET, ForLightning
from tests.callbacks.toy import ROWS, assert_same, loss_of, schedule, weights_of

STEPS, WINDOW = 20, (16, 20)


def rows(count, seed):
    return TensorDataset(*toy.make_batch(torch.Generator().manual_seed(seed), count))


class Module(lightning.LightningModule):
    def __init__(self, share):
        super().__init__()
        self.model, self.share = toy.make_model(), share

    def training_step(self, batch):
        return loss_of(self.model, batch)

    def validation_step(self, batch):
        self.log("val_loss", loss_of(self.model, batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), toy.RATE)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, self.share)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(rows(6 * ROWS, 0), ROWS, shuffle=True)

    def val_dataloader(self):
        return DataLoader(rows(21, 1), ROWS)


class Results(lightning.Callback):
    """Keeps the outcome of each validation that the trainer itself runs."""

    def __init__(self):
        self.seen = []

    def on_validation_end(self, trainer, module):
        self.seen.append({name: value.item() for name, value in trainer.callback_metrics.items()})


def fit(module=Module, data=Data, callbacks=list, steps=STEPS, window=None, scaling=None, **options):
    """The trainer validates every ninth step, which is once inside the window, or else on the last."""
    toy.seed_all()
    module, results = module(schedule(window=window)), Results()
    ours = [] if scaling is None else [ForLightning(tokens_per_step=ROWS, **scaling)]
    options = {"logger": False, "enable_checkpointing": False, **QUIET} | options
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=steps,
        val_check_interval=STEPS if window else 9,
        check_val_every_n_epoch=None,
        callbacks=[*ours, *callbacks(), results],
        **options,
    )
    trainer.fit(module, data())
    return ours[0].points if ours else [], results.seen, [weights_of(module), toy.next_random_numbers()]


def point_and_truth(**parts):
    """Checks that the trunk is as without the callback; gives the point and a from-scratch validation."""
    (point,), *trunk = fit(steps=28, scaling={"budgets": [STEPS * ROWS], "evaluate_every": 7}, **parts)
    assert_same(trunk, fit(steps=28, **parts)[1:])
    return point, fit(window=WINDOW, **parts)[1][-1]


@pytest.fixture(autouse=True)
def same_batches(offline, monkeypatch):
    """Validation draws from the global generator, so runs that validate at other steps need their own."""

    def with_generator(self, *args, **kwargs):
        initialize(self, *args, **kwargs | {"generator": torch.Generator().manual_seed(0)})

    initialize = DataLoader.__init__
    monkeypatch.setattr(DataLoader, "__init__", with_generator)


class ScalesBeforeTransfer(Data):
    def on_before_batch_transfer(self, batch, index):
        return [each * 0.25 for each in batch]


class AugmentsInTraining(Data):
    def on_after_batch_transfer(self, batch, index):
        assert self.trainer.training != self.trainer.validating
        return [batch[0] + torch.randn_like(batch[0]), batch[1]] if self.trainer.training else batch


class DropsTheLastBatch(Data):
    def val_dataloader(self):
        return DataLoader(rows(21, 1), ROWS, drop_last=True)


class LogsAtTheEnd(Module):
    def on_validation_epoch_start(self):
        self.errors = []

    def validation_step(self, batch):
        self.errors.append((self.model(batch[0]) - batch[1]).abs())

    def on_validation_epoch_end(self):
        self.log("val_loss", torch.cat(self.errors).median())


class UsesTorchmetrics(Module):
    def __init__(self, share):
        super().__init__(share)
        self.error = torchmetrics.MeanSquaredError(squared=False)

    def validation_step(self, batch):
        self.error.update(self.model(batch[0]), batch[1])
        self.log("val_loss", self.error)


class ShrinksForValidation(Module):
    def on_validation_start(self):
        self.model[0].weight.data *= 0.5

    def on_validation_end(self):
        self.model[0].weight.data *= 2


class StatesItsTokens(Module):
    def validation_step(self, batch):
        errors = (self.model(batch[0]) - batch[1]).square() * batch[0]
        errors = errors[batch[0] > -0.5]
        self.log("val_loss", errors.mean(), batch_size=len(errors))


class ScheduleFree(Module):
    def configure_optimizers(self):
        # The gradient of a bias before batch norm is pure rounding, which each `eval` and `train` changes.
        self.model[0].bias = None
        self.optimizer = schedulefree.AdamWScheduleFree(self.parameters(), toy.RATE)
        self.optimizer.train()
        scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, self.share)
        return [self.optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_validation_start(self):
        self.optimizer.eval()

    def on_validation_end(self):
        self.optimizer.train()


class EditsValidationBatches(lightning.Callback):
    def on_validation_batch_start(self, trainer, module, batch, index):
        batch[0].neg_()


class EditsSomeGradients(lightning.Callback):
    calls = 0

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.calls += 1
        if self.calls % 6 == 0:
            module.model[0].weight.grad.data.neg_()


class Average(lightning.Callback):
    def on_fit_start(self, trainer, module):
        self.means = [weight.detach().clone() for weight in module.parameters()]

    def on_train_batch_end(self, trainer, module, *_):
        for mean, weight in zip(self.means, module.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.2)

    def on_validation_start(self, trainer, module):
        for mean, weight in zip(self.means, module.parameters(), strict=True):
            mean.data, weight.data = weight.data, mean.data

    on_validation_end = on_validation_start


class KeepsItsLosses(Module):
    def on_validation_start(self):
        self.losses = []

    def validation_step(self, batch):
        self.losses.append(loss_of(self.model, batch))
        self.log("val_aux_loss", self.model[0].weight.square().mean())


class LogsTheLoss(lightning.Callback):
    def on_validation_epoch_end(self, trainer, module):
        self.log("val_loss", torch.stack(module.losses).mean())


class WritesTheLoss(lightning.Callback):
    def on_validation_epoch_end(self, trainer, module):
        trainer.callback_metrics["val_loss"] = torch.stack(module.losses).mean()


class ScoresItsAverage(Average):
    on_validation_start = on_validation_end = lightning.Callback.on_validation_start

    def on_validation_epoch_end(self, trainer, module):
        module.log("val_loss", self.means[0].square().mean())


class Summarizes(lightning.Callback):
    """It reads what a branch does not repeat, which must not cost the point."""

    def __init__(self):
        self.losses = [torch.ones(())]

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(outputs["loss"])

    def on_validation_end(self, trainer, module):
        self.mean = torch.stack(self.losses).mean()


SET_UPS = {
    "a callback that logs the loss": {"module": KeepsItsLosses, "callbacks": lambda: [LogsTheLoss()]},
    "a callback that writes the loss": {"module": KeepsItsLosses, "callbacks": lambda: [WritesTheLoss()]},
    "a callback that scores an average": {
        "module": KeepsItsLosses,
        "callbacks": lambda: [ScoresItsAverage()],
    },
    "a callback that summarizes": {"callbacks": lambda: [Summarizes()]},
    "a data module's hook": {"data": ScalesBeforeTransfer},
    "a hook that asks trainer.training": {"data": AugmentsInTraining},
    "drop_last": {"data": DropsTheLastBatch},
    "limit_val_batches": {"limit_val_batches": 0.7},
    "a loss logged at the end": {"module": LogsAtTheEnd},
    "torchmetrics": {"module": UsesTorchmetrics},
    "hooks that change the weights": {"module": ShrinksForValidation},
    "tokens as batch_size": {"module": StatesItsTokens},
    "a callback that edits batches": {"callbacks": lambda: [EditsValidationBatches()]},
    "a callback that edits gradients": {"callbacks": lambda: [EditsSomeGradients()]},
    "EMAWeightAveraging": {"callbacks": lambda: [stock.EMAWeightAveraging(decay=0.8, use_buffers=False)]},
    "an average of the user's": {"callbacks": lambda: [Average()]},
    "two averages": {"callbacks": lambda: [Average(), stock.WeightAveraging(use_buffers=False)]},
    "schedule-free": {"module": ScheduleFree},
    "a compiled module": {"module": lambda share: torch.compile(Module(share), backend="eager")},
    "bf16": {"precision": "bf16-mixed"},
}


@pytest.mark.parametrize("name", SET_UPS)
def test_the_point_is_lightnings_own_figure(name):
    point, truth = point_and_truth(**SET_UPS[name])
    assert (point.loss, point.problem) == (pytest.approx(truth["val_loss"], rel=1e-5), "")


def test_a_gradient_scaler_is_rewound_with_the_branch():
    class Scaled(lightning.pytorch.plugins.MixedPrecision):
        def __init__(self):
            # The scale doubles on every step, so that some steps overflow and are skipped.
            super().__init__("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2**12, growth_interval=1))

    (point,), *trunk = fit(steps=28, scaling={"budgets": [STEPS * ROWS]}, plugins=Scaled())
    assert_same(trunk, fit(steps=28, plugins=Scaled())[1:])
    assert point.problem == ""
    assert point.loss == pytest.approx(fit(window=WINDOW, plugins=Scaled())[1][-1]["val_loss"], rel=0.01)


def test_an_average_that_is_updated_between_epochs_marks_the_point():
    class OnceAnEpoch(Average):
        on_train_batch_end = lightning.Callback.on_train_batch_end
        on_train_epoch_end = Average.on_train_batch_end

    point, _ = point_and_truth(callbacks=lambda: [OnceAnEpoch()])
    assert "the loop changed OnceAnEpoch.means" in point.problem
    assert point.problem.endswith("all other hooks are the loop")


def test_a_callback_that_scores_an_average_which_no_branch_updates_is_refused():
    class OnceAnEpoch(ScoresItsAverage):
        on_train_batch_end = lightning.Callback.on_train_batch_end
        on_train_epoch_end = Average.on_train_batch_end

    with pytest.raises(InputError, match=r"evaluate scores OnceAnEpoch\.means.*In Lightning the step is"):
        point_and_truth(callbacks=lambda: [OnceAnEpoch()], module=KeepsItsLosses)


def logging(*names):
    class Logging(Module):
        def validation_step(self, batch):
            self.log_dict({name: float(number) for number, name in enumerate(names)})

    return Logging


@pytest.mark.parametrize("names", [["ce_loss"], ["loss/val", "aux_loss"], ["eval_loss", "accuracy"]])
def test_a_loss_under_another_name(names):
    (point,), *_ = fit(logging(*names), scaling={"budgets": [STEPS * ROWS]})
    assert (point.loss, point.problem) == (0.0, "")


@pytest.mark.parametrize("sanity_steps", [0, 2])
@pytest.mark.parametrize("names", [["val_nll", "val_aux_loss"], ["accuracy"]])
def test_a_loss_that_would_be_a_guess_is_refused_before_the_first_step(names, sanity_steps, offline):
    scaling = {"budgets": [STEPS * ROWS], "log_every": 1}
    with pytest.raises(InputError, match=f"gave {', '.join(names)}, and none"):
        fit(logging(*names), scaling=scaling, num_sanity_val_steps=sanity_steps)
    assert (offline.logs, offline.failed) == ([], True)


def test_a_validation_that_gives_nothing_at_first_is_warned_of(caplog):
    class Waiting(Module):
        def validation_step(self, batch):
            return loss_of(self.model, batch) if self.global_step else None

    (point,), *_ = fit(Waiting, scaling={"budgets": [STEPS * ROWS]})
    assert "before the first step, validation gave no loss" in caplog.text
    assert point.problem == ""


def test_the_progress_bars_thread_can_draw_during_a_branch():
    validations = io.StringIO()  # A branch would take back what it added to a list.

    class Bar(stock.RichProgressBar):
        def on_validation_start(self, *args):
            validations.write("x")
            super().on_validation_start(*args)

    class Drawing(Module):
        def validation_step(self, batch):
            bar.progress.get_renderable()  # The bar's thread may call this at any moment.
            return loss_of(self.model, batch)

    bar = Bar()
    scaling = {"budgets": [STEPS * ROWS]}
    (point,), seen, _ = fit(Drawing, callbacks=lambda: [bar], scaling=scaling, enable_progress_bar=True)
    assert point.problem == ""
    assert len(validations.getvalue()) == len(seen) == 2


def test_a_schedule_free_checkpoint_between_eval_and_train():
    def saver():
        return [stock.ModelCheckpoint(save_top_k=-1, save_on_train_epoch_end=False)]

    point, truth = point_and_truth(module=ScheduleFree, callbacks=saver, enable_checkpointing=True)
    assert (point.loss, point.problem) == (pytest.approx(truth["val_loss"], rel=1e-5), "")


class TwoSets(Module):
    def validation_step(self, batch, index, dataloader_idx):
        loss = loss_of(self.model, batch)
        self.log("val_loss", loss)
        self.log("worst", loss, reduce_fx="max")
        return {"tokens": len(batch[0]), "bytes": (3 + dataloader_idx) * len(batch[0])}

    def on_validation_epoch_end(self):
        self.log("best_loss", 0.5)


@pytest.mark.parametrize(
    ("pack", "second"), [(dict, "code"), (lambda **sets: [*sets.values()], "dataloader_idx_1")]
)
def test_several_loaders_and_bits_per_byte(pack, second):
    class Sets(Data):
        def val_dataloader(self):
            return pack(web=DataLoader(rows(21, 1), ROWS), code=DataLoader(rows(9, 2), ROWS))

    point, truth = point_and_truth(module=TwoSets, data=Sets)
    web, code = truth["val_loss/dataloader_idx_0"], truth["val_loss/dataloader_idx_1"]
    assert point.loss == pytest.approx(web)
    expected = {
        "best_loss": 0.5,
        "bits_per_byte": web / 3 / math.log(2),
        f"{second}_loss": code,
        f"{second}_bits_per_byte": code / 4 / math.log(2),
        f"{second}_worst": truth["worst/dataloader_idx_1"],
    }
    assert {name: point.metrics[name] for name in expected} == pytest.approx(expected)


class Busy(Module):
    """Its hooks read the trainer's metrics, log by hand, save and ask to stop."""

    def on_validation_epoch_end(self):
        loss = self.trainer.callback_metrics["val_loss"]
        self.log("perplexity", loss.exp())
        self.logger.log_metrics({"by_hand": loss}, self.global_step)
        self.trainer.save_checkpoint(Path(self.logger.log_dir, f"by-hand-{self.global_step}.ckpt"))
        self.trainer.should_stop |= self.global_step % 9 != 0


def test_logs_checkpoints_and_early_stopping_see_only_the_trunks_validation():
    def traces(folder, scaling):
        stopping = stock.EarlyStopping("val_loss", min_delta=100, patience=3)
        saver = stock.ModelCheckpoint(folder, monitor="val_loss", save_top_k=-1)
        logger = CSVLogger(folder)
        options = {"logger": logger, "enable_checkpointing": True, "profiler": "simple"}
        points, *trunk = fit(Busy, Data, lambda: [stopping, saver], 28, None, scaling, **options)
        files = sorted(file.name for file in Path(folder).rglob("*.ckpt"))
        return points, [trunk, files, stopping.wait_count, Path(logger.log_dir, "metrics.csv").read_text()]

    (point,), seen = traces("with", {"budgets": [STEPS * ROWS], "evaluate_every": 7})
    assert_same(seen, traces("without", None)[1])
    assert point.metrics["perplexity"] == pytest.approx(math.exp(point.loss))


def test_a_validation_that_raises_marks_the_point_and_spares_the_trunk():
    class Failing(Module):
        def validation_step(self, batch):
            self.log("val_loss", loss_of(self.model, batch) * (1 / (self.global_step != STEPS)))

    (point,), *trunk = fit(Failing, steps=28, scaling={"budgets": [STEPS * ROWS]})
    assert "ZeroDivisionError" in point.problem
    assert_same(trunk, fit(Failing, steps=28)[1:])


def test_a_step_that_fetches_its_own_data_is_logged_and_its_budget_marked(offline):
    class Fetching(Module):
        def training_step(self, dataloader_iter):
            return loss_of(self.model, next(dataloader_iter)[0])

    (point,), results, _ = fit(Fetching, steps=18, scaling={"budgets": [16 * ROWS]})
    assert "dataloader_iter" in point.problem
    assert offline.logs[-1]["tokens"] == 18 * ROWS
    assert offline.logs[-1]["loss"] == pytest.approx(results[-1]["val_loss"])


def test_the_package_under_its_other_name():
    methods = {
        name: vars(Module)[name] for name in ("training_step", "validation_step", "configure_optimizers")
    }
    toy.seed_all()
    module = type("Module", (pytorch_lightning.LightningModule,), methods)()
    module.model, module.share = toy.make_model(), schedule()
    callback = ForLightning(tokens_per_step=ROWS, budgets=[STEPS * ROWS])
    trainer = pytorch_lightning.Trainer(accelerator="cpu", max_steps=STEPS, callbacks=[callback], **QUIET)
    trainer.fit(module, Data().train_dataloader(), Data().val_dataloader())
    assert callback.points[0].loss == pytest.approx(fit(window=WINDOW)[1][-1]["val_loss"])


def test_an_average_follows_a_branch_across_a_restart():
    class InOrder(Data):
        def train_dataloader(self):
            return DataLoader(rows(6 * ROWS, 0), ROWS)

    def train(steps, checkpoint=None):
        toy.seed_all()
        module, callback = Module(schedule()), ForLightning(tokens_per_step=ROWS, budgets=[STEPS * ROWS])
        module.model[3].p = 0.0  # Lightning does not restore the random state.
        saver = stock.ModelCheckpoint(".", "{step}", every_n_train_steps=18)
        callbacks = [stock.EMAWeightAveraging(decay=0.8, use_buffers=False), callback, saver]
        trainer = lightning.Trainer(
            accelerator="cpu", max_steps=steps, callbacks=callbacks, logger=False, **QUIET
        )
        trainer.fit(module, InOrder(), ckpt_path=checkpoint)
        return callback.points[0]

    whole = train(STEPS)
    resumed = train(STEPS, "step=18.ckpt")
    assert (resumed.loss, resumed.problem) == (pytest.approx(whole.loss, rel=1e-6), "")
