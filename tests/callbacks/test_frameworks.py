"""What is particular to Lightning or to Transformers."""

import shutil

import lightning
import mlflow
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from sl_tracker import InputError
from sl_tracker.callbacks.frameworks import lightning_internals, transformers_internals
from tests.callbacks import fronts, toy
from tests.callbacks.fronts import ForLightning, ForTransformers, Job, true_loss
from tests.callbacks.toy import ROWS, assert_same, schedule, weights_of
from tests.stores import Store


@pytest.fixture
def fluent(store, monkeypatch):
    """MLflow's process-wide settings point at the test's store, and are put back afterwards."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", store.experiment)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", store.client.create_experiment(store.experiment))
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", None)
    monkeypatch.setattr("mlflow.tracking.fluent._active_experiment_id", None)
    yield
    mlflow.pytorch.autolog(disable=True)


@pytest.mark.parametrize("neighbour", ["MLFlowLogger", "autolog", "MLflowCallback"])
def test_shares_its_run(neighbour, store, fluent, monkeypatch):
    front, options, theirs = "lightning", {}, "train_loss"
    if neighbour == "MLFlowLogger":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///elsewhere.db")
        options = {"logger": lightning.pytorch.loggers.MLFlowLogger(store.experiment, tracking_uri=store.uri)}
    elif neighbour == "autolog":
        mlflow.pytorch.autolog(log_models=False, checkpoint=False)
    else:
        front, options, theirs = "transformers", {"report_to": "mlflow"}, "learning_rate"
    Job("gpt2", 12, {"budgets": [400]}, options=options).train(front)
    (trunk,) = (run for run in store.runs() if run.data.tags.get("sl.kind") != "point")
    assert {theirs, "sl/trunk/tokens"} <= trunk.data.metrics.keys()
    assert trunk.info.status == "FINISHED"
    assert list(store.points().left_out) == [""]


def train_beside_logger(front, uri, experiment, name, monkeypatch, steps=12, **job):
    if front == "lightning":
        options = {"logger": lightning.pytorch.loggers.MLFlowLogger(experiment, name, uri)}
    else:
        monkeypatch.delenv("MLFLOW_EXPERIMENT_ID", raising=False)
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", experiment)
        options = {"report_to": "mlflow", "run_name": name}
    Job("gpt2", steps, {"budgets": [400]}, options=options, **job).train(front)


@pytest.mark.parametrize("front", ["lightning", "transformers"])
def test_a_logger_with_other_names_starts_a_new_run_from_a_checkpoint(front, store, fluent, monkeypatch):
    home, other = store.experiment, f"{store.experiment}-other"
    train_beside_logger(front, store.uri, home, "first", monkeypatch, steps=4, save_at=4)
    (parent,) = store.runs("trunk")
    for experiment, name in [(home, "first"), (home, None), (home, "second"), (other, "first")]:
        train_beside_logger(front, store.uri, experiment, name, monkeypatch, resume=True)

    (_, renamed), (moved,) = store.runs("trunk"), store.runs("trunk", other)
    assert (renamed.info.run_name, moved.info.run_name) == ("second", "first")
    assert {run.data.tags["sl.forked_from_run"] for run in (renamed, moved)} == {parent.info.run_id}
    for experiment, trunks in {home: [parent, renamed], other: [moved]}.items():
        points = store.runs("point", experiment)
        assert [run.data.tags["mlflow.parentRunId"] for run in points] == [run.info.run_id for run in trunks]
        assert {run.info.status for run in points} == {"FINISHED"}


def test_autolog_in_another_experiment_starts_a_new_run_from_a_checkpoint(store, fluent):
    mlflow.pytorch.autolog(log_models=False, checkpoint=False)
    Job("gpt2", 4, {"budgets": [400]}, save_at=4).train("lightning")
    other = mlflow.set_experiment(f"{store.experiment}-other").name
    Job("gpt2", 12, {"budgets": [400]}, resume=True).train("lightning")
    (parent,), (trunk,) = store.runs("trunk"), store.runs("trunk", other)
    assert trunk.data.tags["sl.forked_from_run"] == parent.info.run_id
    assert list(store.points(other).left_out) == [""]


def test_a_logger_on_another_store_takes_the_run_to_its_experiment(store, fluent, monkeypatch, tmp_path):
    elsewhere = Store(f"sqlite:///{tmp_path}/elsewhere.db", store.experiment)
    shutil.copy(store.uri.removeprefix("sqlite:///"), tmp_path / "elsewhere.db")
    train_beside_logger("lightning", store.uri, store.experiment, None, monkeypatch, steps=4, save_at=4)
    train_beside_logger("lightning", elsewhere.uri, store.experiment, None, monkeypatch, resume=True)
    (trunk,), (point,) = elsewhere.runs("trunk"), elsewhere.runs("point")
    assert point.data.tags["mlflow.parentRunId"] == trunk.info.run_id
    assert trunk.data.tags["sl.id"] == store.runs("trunk")[0].data.tags["sl.id"]
    assert (point.info.status, elsewhere.runs(experiment="Default")) == ("FINISHED", [])


INTERNALS = {"lightning": lightning_internals, "transformers": transformers_internals}


@pytest.mark.parametrize("front", INTERNALS)
def test_a_version_without_the_internals_marks_the_budgets_and_logs(front, offline, monkeypatch, caplog):
    monkeypatch.setattr(INTERNALS[front], "TRAINING_INTERNALS", ("renamed.away",))
    last = fronts.tokens_after(12)
    job = Job("gpt2", 12, {"budgets": [400, last], "decay_last": True}).train(front)
    assert "has no trainer.renamed.away" in caplog.text
    assert [point.budget for point in job.points] == [400, last]
    assert "has no trainer.renamed.away" in job.points[0].problem
    assert (job.points[1].problem, offline.logs[-1]["tokens"]) == ("", last)
    assert job.points[1].loss == pytest.approx(true_loss(job.model), rel=1e-6)


@pytest.mark.parametrize("front", INTERNALS)
def test_a_version_without_the_internals_of_validation_marks_every_budget(front, store, monkeypatch):
    monkeypatch.setattr(INTERNALS[front], "VALIDATION_INTERNALS", ("renamed.away",))
    place = {"experiment": store.experiment, "tracking_uri": store.uri}
    Job("gpt2", 4, {"budgets": [100, 160], "decay_last": True, **place}).train(front)
    assert ["has no trainer.renamed.away" in reason for reason in store.points().left_out] == [True, True]


@pytest.mark.parametrize("front", ["lightning", "transformers"])
def test_a_number_of_tokens_is_for_a_whole_step(front, offline):
    Job("gpt2", 4, {"tokens_per_step": 100}).train(front)
    assert offline.logs[-1]["tokens"] == 350  # the last step has one micro-batch of two


@pytest.mark.parametrize("front", ["lightning", "transformers"])
def test_a_checkpoint_from_before_the_callback_is_refused(front, offline):
    Job("gpt2", 4, save_at=4).train(front)
    with pytest.raises(InputError, match="tokens seen so far are unknown"):
        Job("gpt2", 8, {}, resume=True).train(front)


@pytest.mark.parametrize(
    ("front", "options"),
    [
        ("lightning", {"precision": "bf16-mixed"}),
        ("transformers", {"bf16": True, "gradient_checkpointing": True, "neftune_noise_alpha": 5}),
        ("transformers", {"torch_compile": True, "torch_compile_backend": "aot_eager"}),
    ],
)
def test_mixed_precision_and_compilation_stay_exact(front, options, offline, monkeypatch, caplog):
    for name in ("MIXED_PRECISION", "DYNAMO_BACKEND", "DYNAMO_MODE"):  # Transformers leaves these set
        monkeypatch.setenv(f"ACCELERATE_{name}", "default" if name == "DYNAMO_MODE" else "no")
    seen = []
    job = Job("llama", 10, options=options)
    job.scaling = {"budgets": [400], "evaluate": lambda: seen.append(weights_of(job.model)) or 1.0}
    job.train(front)
    assert "sl-tracker:" not in caplog.text
    assert_same(job.weights, Job("llama", 10, options=options).train(front).weights)
    scratch = Job("llama", 10, options=options, share=schedule(window=fronts.window_of(400))).train(front)
    assert_same(seen[0], scratch.weights)


def test_transformers_default_schedule_is_named_at_the_start(offline, caplog):
    job = Job("gpt2", 4)
    job.optimizer = job.scheduler = None
    trainer = fronts.transformers_trainer(job)
    callback = ForTransformers(budgets=[150]).attach(trainer)
    trainer.train()
    assert "lr_scheduler_type is 'linear'" in caplog.messages[0]
    assert "not constant" in callback.points[0].problem


def test_transformers_own_warm_up_and_best_model(offline, caplog):
    options = {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 8, "learning_rate": 0.01}
    best = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True}
    job = Job("gpt2", 12, options=options | best, save_at=4)
    job.optimizer = job.scheduler = None
    trainer = fronts.transformers_trainer(job)
    callback = ForTransformers(budgets=[300, 400]).attach(trainer)
    trainer.train()
    assert "budget 300 would decay inside the warm-up" in caplog.messages[0]
    assert [bool(point.problem) for point in callback.points] == [True, False]
    assert trainer.state.best_global_step < 12
    last = transformers.GPT2LMHeadModel.from_pretrained("saved/checkpoint-12")
    assert offline.logs[-1]["loss"] == pytest.approx(true_loss(last), rel=1e-6)


def test_a_trainer_subclass_with_state_of_its_own(offline):
    class Counting(transformers.Trainer):
        calls = 0

        def compute_loss(self, model, inputs, **options):
            self.calls += model.training
            if model.training and self.calls % 5 == 0:
                self.log({"calls": self.calls})
            return super().compute_loss(model, inputs, **options) * (
                1 + model.training * self.state.global_step
            )

    def train(share, **scaling):
        job = Job("gpt2", 10, share=share)
        trainer = fronts.transformers_trainer(job, Counting)
        callback = scaling and ForTransformers(**scaling).attach(trainer)
        trainer.train()
        return job.model, callback, [trainer.calls, trainer.state.log_history[:-1], weights_of(job.model)]

    _, callback, trunk = train(schedule(), budgets=[400])
    assert_same(trunk, train(schedule())[2])
    scratch, _, _ = train(schedule(window=fronts.window_of(400)))
    assert callback.points[0].loss == pytest.approx(true_loss(scratch), rel=1e-6)


def test_transformers_needs_attach_and_marks_a_crash(offline):
    trainer = fronts.transformers_trainer(Job("gpt2", 4))
    callback = ForTransformers()
    trainer.add_callback(callback)
    with pytest.raises(InputError, match=r"attach\(trainer\)"):
        trainer.train()
    callback.attach(trainer)
    trainer.compute_loss = lambda *_, **__: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert offline.failed


class Manual(lightning.LightningModule):
    """Two optimizers, accumulation and schedulers by hand, a metric, and notes kept in lists."""

    def __init__(self, share):
        import torchmetrics

        super().__init__()
        self.automatic_optimization, self.share = False, share
        self.model, self.error, self.outputs = toy.make_model(), torchmetrics.MeanSquaredError(), []

    def configure_optimizers(self):
        optimizers = [
            torch.optim.AdamW(part.parameters(), lr=0.01) for part in (self.model[:2], self.model[2:])
        ]
        return optimizers, [torch.optim.lr_scheduler.LambdaLR(each, self.share) for each in optimizers]

    def training_step(self, batch, batch_idx):
        self.manual_backward(toy.loss_of(self.model, batch) * (1 + self.global_step % 3))
        self.error.update(batch[0][:, :1], batch[1])
        if batch_idx % 2:
            for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers(), strict=True):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()

    def validation_step(self, batch):
        self.outputs.append(batch)
        self.error.update(self.model(batch[0]), batch[1])
        self.log_dict({"rows": float(len(batch[0]))})
        return toy.loss_of(self.model, batch)


def test_lightning_with_manual_optimization(offline):
    def train(share, **scaling):
        toy.seed_all()
        module, callbacks = Manual(share), [ForLightning(**scaling)] if scaling else []
        batches, validation = [toy.make_batch() for _ in range(40)], [toy.make_batch(rows=n) for n in (6, 2)]
        options = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, **fronts.QUIET}
        trainer = lightning.Trainer(max_epochs=1, callbacks=callbacks, **options)
        trainer.fit(module, DataLoader(batches, None), DataLoader(validation, None))
        whole = [torch.cat(parts) for parts in zip(*validation, strict=True)]
        seen = [weights_of(module), module.error.compute(), len(module.outputs), trainer.global_step]
        return seen, toy.loss_of(module.model.eval(), whole).item()

    trunk, _ = train(schedule(), budgets=[40 * ROWS], tokens_per_step=2 * ROWS)
    assert_same(trunk, train(schedule())[0])
    (point,) = offline.points
    assert (point.step, point.flops, point.metrics["rows"]) == (20, 40 * ROWS * 352, (6 * 6 + 2 * 2) / 8)
    assert point.loss == pytest.approx(train(schedule(window=(16, 20)))[1], rel=1e-6)


def test_a_lightning_module_that_asks_to_stop_in_a_branch_does_not_stop_the_trunk(offline, monkeypatch):
    training_step = fronts.Module.training_step

    def stopping(self, batch, batch_idx):
        self.trainer.should_stop |= not self.trainer.callbacks  # as in a branch
        return training_step(self, batch, batch_idx)

    monkeypatch.setattr(fronts.Module, "training_step", stopping)
    job = Job("gpt2", 12, {"budgets": [400]}).train("lightning")
    assert [point.problem for point in job.points] == [""]
    assert offline.logs[-1]["step"] == 12
