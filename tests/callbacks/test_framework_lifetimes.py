"""The callbacks over a trainer's whole life: their keywords, tuning, training again, and the final point."""

import inspect
import io
import math
from pathlib import Path

import lightning
import pytest
import transformers
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from sl_tracker.callbacks.settings import Settings
from sl_tracker.errors import InputError
from tests.callbacks import fronts, toy
from tests.callbacks.fronts import ForLightning, ForTransformers, Job, tokens_after, true_loss, window_of
from tests.callbacks.test_lightning_validation import Data, Module, rows
from tests.callbacks.toy import ROWS, schedule

FRAMEWORKS = ("lightning", "transformers")


def lightning_trainer(callback, steps):
    options = {"logger": False, "enable_checkpointing": False, **fronts.QUIET}
    return lightning.Trainer(accelerator="cpu", max_steps=steps, callbacks=[callback], **options)


@pytest.mark.parametrize("kind", [ForLightning, ForTransformers])
def test_the_keywords_are_spelled_out(kind):
    assert inspect.signature(kind).parameters == inspect.signature(Settings).parameters
    assert {each.kind for each in inspect.signature(kind).parameters.values()} == {
        inspect.Parameter.KEYWORD_ONLY
    }


def test_transformers_goes_on_counting_when_it_trains_the_same_weights_again(store):
    job = Job("gpt2", 8, options={"lr_scheduler_type": "constant"})
    job.optimizer = job.scheduler = None
    trainer = fronts.transformers_trainer(job)
    callback = ForTransformers(budgets=[600], experiment=store.experiment, tracking_uri=store.uri).attach(
        trainer
    )
    trainer.train()
    trainer.train()
    assert [(point.step, point.tokens, point.problem) for point in callback.points] == [(14, 600, "")]
    (trunk,) = store.runs("trunk")
    assert store.history(trunk, "tokens")[-1] == (16, tokens_after(16))


def test_transformers_starts_a_new_trunk_for_each_new_model(store):
    arguments = transformers.TrainingArguments("out", max_steps=2, use_cpu=True, save_strategy="no")
    trainer = transformers.Trainer(
        args=arguments,
        train_dataset=fronts.make_rows([16] * 16, 0),
        model_init=lambda: fronts.make_lm("gpt2"),
    )
    ForTransformers(experiment=store.experiment, tracking_uri=store.uri).attach(trainer)
    trainer.train()
    trainer.train()
    assert [store.history(trunk, "tokens") for trunk in store.runs("trunk")] == [[(2, 256)]] * 2


def test_auto_find_batch_size_leaves_one_trunk(store):
    class Cramped(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            if len(inputs["input_ids"]) > fronts.BATCH:
                raise RuntimeError("CUDA out of memory.")
            return super().compute_loss(model, inputs, **options)

    job = Job("gpt2", 12, options={"auto_find_batch_size": True, "per_device_train_batch_size": 4})
    trainer = fronts.transformers_trainer(job, Cramped)
    callback = ForTransformers(budgets=[400], experiment=store.experiment, tracking_uri=store.uri).attach(
        trainer
    )
    trainer.train()
    assert [(point.tokens, point.problem) for point in callback.points] == [(tokens_after(10), "")]
    assert [trunk.info.status for trunk in store.runs("trunk")] == ["FINISHED"]
    assert list(store.points().left_out) == [""]


@pytest.mark.parametrize("same_trainer", [True, False])
def test_lightning_goes_on_counting_when_it_fits_the_same_weights_again(same_trainer, offline):
    module, callback = Module(schedule(warmup=1)), ForLightning(tokens_per_step=ROWS, budgets=[20 * ROWS])
    trainer = lightning_trainer(callback, 12)
    trainer.fit(module, Data())
    trainer.fit_loop.epoch_loop.max_steps = 24
    (trainer if same_trainer else lightning_trainer(callback, 12)).fit(module, Data())
    assert [(point.step, point.problem) for point in callback.points] == [(20, "")]
    assert offline.logs[-1]["tokens"] == 24 * ROWS

    lightning_trainer(callback, 3).fit(Module(schedule()), Data())
    assert offline.logs[-1]["tokens"] == 3 * ROWS


def test_the_tuners_trials_are_not_part_of_the_trunk(store):
    class Tuned(Module):
        batch_size, lr = 2, toy.RATE

        def train_dataloader(self):
            return DataLoader(rows(64, 0), self.batch_size)

        def val_dataloader(self):
            return DataLoader(rows(16, 1), ROWS)

    place = {"experiment": store.experiment, "tracking_uri": store.uri}
    callback = ForLightning(tokens_per_step=lambda batch: len(batch[0]), budgets=[160], **place)
    module, trainer = Tuned(schedule()), lightning_trainer(callback, 80)
    Tuner(trainer).scale_batch_size(module, max_trials=2)
    Tuner(trainer).lr_find(module, num_training=20, update_attr=False)
    trainer.fit(module)
    (trunk,) = store.runs("trunk")
    assert store.history(trunk, "tokens")[0] == (10, 10 * module.batch_size)
    assert [(point.tokens, point.problem) for point in callback.points] == [(160, "")]


@pytest.mark.parametrize(("budgets", "floor"), [([], 0), ([400, 750, tokens_after(20)], 0.3)])
def test_warmup_stable_decay_gives_its_final_point(budgets, floor, store, caplog):
    decay = {"num_decay_steps": 4, "min_lr_ratio": floor}
    options = {"lr_scheduler_type": "warmup_stable_decay", "warmup_steps": 2, "lr_scheduler_kwargs": decay}
    job = Job("gpt2", 20, options=options | {"learning_rate": 0.01})
    job.optimizer = job.scheduler = None
    trainer = fronts.transformers_trainer(job)
    ForTransformers(budgets=budgets, experiment=store.experiment, tracking_uri=store.uri).attach(trainer)
    trainer.train()
    points = store.points().sort_values("tokens")
    counted = points[points.left_out == ""]
    assert list(counted.tokens) == [tokens_after(steps) for steps in ([10, 20] if budgets else [20])]
    assert counted.loss.iloc[-1] == pytest.approx(true_loss(job.model), rel=1e-6)
    assert len(points) == max(len(budgets), 1)
    assert caplog.text.count("has no annealed point") == len(points) - len(counted)


def cosine(done):
    return 0.55 + 0.45 * math.cos(math.pi * done / 12)


@pytest.mark.parametrize("front", FRAMEWORKS)
@pytest.mark.parametrize(
    ("share", "budgets", "counted_steps"),
    [
        (schedule(window=(10, 12)), [400], [window_of(400)[1], 12]),
        (cosine, [], [12]),
        (cosine, [400], []),
        (schedule(window=(8, 24)), [], []),  # Training ends halfway down.
        (schedule(window=(6, 8)), [], []),  # The last steps have no rate.
        (schedule(), [], []),
    ],
)
def test_only_a_schedule_that_has_annealed_gives_a_final_point(front, share, budgets, counted_steps, offline):
    job = Job("gpt2", 12, {"budgets": budgets}, share=share).train(front)
    counted = [point for point in job.points if not point.problem]
    assert [point.step for point in counted] == counted_steps
    for last in counted[-1:]:
        assert (last.tokens, last.loss) == (tokens_after(12), pytest.approx(true_loss(job.model), rel=1e-6))


def test_a_run_that_is_stopped_early_gives_no_final_point(offline):
    class Stopping(Module):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop = self.global_step == 19

    callback = ForLightning(tokens_per_step=ROWS)
    lightning_trainer(callback, 20).fit(Stopping(schedule(window=(4, 20))), Data())
    assert (callback.points, offline.logs[-1]["step"]) == ([], 19)


@pytest.mark.parametrize("front", FRAMEWORKS)
def test_a_checkpoint_from_before_the_callback_counts_on_from_tokens_seen(front, offline, caplog):
    Job("gpt2", 4, save_at=4).train(front)
    job = Job("gpt2", 12, {"budgets": [tokens_after(12)], "tokens_seen": tokens_after(4)}, resume=True)
    assert [(point.tokens, point.problem) for point in job.train(front).points] == [(tokens_after(12), "")]
    assert "sl-tracker:" not in caplog.text


def test_a_checkpoint_that_cannot_be_resumed_says_why(offline):
    Job("gpt2", 4, {}, save_at=4).train("transformers")
    file = Path("saved/checkpoint-4/sl_tracker-0.pt")
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(InputError, match=r"sl_tracker-0\.pt cannot be read.*tokens_seen="):
        Job("gpt2", 8, {}, resume=True).train("transformers")

    Job("gpt2", 5, {}, save_at=5, options={"save_only_model": True}).train("transformers")
    with pytest.raises(InputError, match="save_only_model=True"):
        Job("gpt2", 8, {}, resume=True).train("transformers")


def test_hooks_can_tell_that_they_are_in_a_branch(offline):
    notes = io.StringIO()  # A branch would take back what it added to a list.

    def note(*_, **__):
        notes.write(f"{callback.in_branch} {callback.decay_progress:.2f},")

    def check():
        steps = notes.getvalue().split(",")[:-1]
        assert steps.count("False 0.00") == 20
        assert steps[-4:] == ["True 0.00", "True 0.25", "True 0.50", "True 0.75"]
        assert (callback.in_branch, callback.decay_progress, callback.points[0].problem) == (False, 0, "")
        notes.truncate(notes.seek(0))

    callback, module = ForLightning(tokens_per_step=1, budgets=[20]), Module(schedule())
    assert (callback.in_branch, callback.decay_progress) == (False, 0)
    module.on_before_optimizer_step = note
    lightning_trainer(callback, 20).fit(module, Data())
    check()

    trainer, noting = fronts.transformers_trainer(Job("gpt2", 20)), transformers.TrainerCallback()
    trainer.args.gradient_accumulation_steps, noting.on_pre_optimizer_step = 1, note
    trainer.add_callback(noting)
    callback = ForTransformers(tokens_per_step=1, budgets=[20]).attach(trainer)
    trainer.train()
    check()
