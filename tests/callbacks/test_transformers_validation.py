"""A Transformers point equals the Trainer's own evaluation of a run from scratch, also under TRL."""

import math

import datasets
import pytest
import tokenizers
import torch
import transformers
import trl

from tests.callbacks import fronts, toy
from tests.callbacks.fronts import CONTEXT, VOCABULARY, ForTransformers, make_lm, make_rows, true_loss
from tests.callbacks.toy import assert_same, schedule, weights_of

pytestmark = pytest.mark.usefixtures("offline")

STEPS, WINDOW, STEP_TOKENS = 10, (8, 10), 2 * CONTEXT
EVEN = make_rows([CONTEXT] * 5, seed=1)
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "learning_rate": 0.01,
    "logging_steps": 3,
    "save_strategy": "no",
    "use_cpu": True,
    "disable_tqdm": True,
}


def make_trainer(steps, share, kind=transformers.Trainer, lm="llama", options=None, **parts):
    model = make_lm(lm) if isinstance(lm, str) else lm()
    arguments = transformers.TrainingArguments("out", max_steps=steps, **ARGUMENTS | (options or {}))
    parts = {"train_dataset": make_rows([CONTEXT] * 14, seed=0), "eval_dataset": EVEN} | parts
    return with_schedule(kind(model, arguments, **parts), share)


def with_schedule(trainer, share):
    trainer.create_optimizer()
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, share)
    return trainer


def point_and_scratch(make=make_trainer, **parts):
    """Checks that the trunk is as without the callback; gives the point and a trainer from scratch."""

    def train(steps, window=None, tracked=False):
        toy.seed_all()
        trainer = make(steps, schedule(window=window), **parts)
        callback = ForTransformers(
            budgets=[STEPS * STEP_TOKENS], tokens_per_step=STEP_TOKENS, evaluate_every=4
        )
        if tracked:
            callback.attach(trainer)
        trainer.train()
        return trainer, callback.points

    def traces(trainer):
        logs = [*trainer.state.log_history[:-1], trainer.evaluate()]
        timeless = [{k: v for k, v in log.items() if not k.endswith(("time", "second"))} for log in logs]
        return [weights_of(trainer.model), timeless]

    trainer, (point,) = train(13, tracked=True)
    assert_same(traces(trainer), traces(train(13)[0]))
    assert point.problem == ""
    return point, train(STEPS, WINDOW)[0]


class OwnPredictionStep(transformers.Trainer):
    def prediction_step(self, model, inputs, *args, **kwargs):
        return super().prediction_step(
            model, inputs | {"input_ids": inputs["input_ids"] // 2}, *args, **kwargs
        )


class OwnEvaluate(transformers.Trainer):
    def evaluate(self, *args, **kwargs):
        metrics = super().evaluate(*args, **kwargs)
        return metrics | {"eval_loss": metrics["eval_loss"] / math.log(2)}


class OwnLoop(transformers.Trainer):
    def evaluation_loop(self, *args, **kwargs):
        output = super().evaluation_loop(*args, **kwargs)
        output.metrics["eval_loss"] += 1
        return output


class OwnLoader(transformers.Trainer):
    def get_eval_dataloader(self, eval_dataset=None):
        return torch.utils.data.DataLoader(EVEN[1:], 2)


class WithScaler(transformers.Trainer):
    """Accelerate makes a scaler only on a GPU. The scale of this one changes on every other step."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**10, growth_interval=2)


class KeepsAnAverage(transformers.TrainerCallback):
    """Its average is no part of the Trainer's evaluation, so it stays the trunk's."""

    def on_train_begin(self, args, state, control, model, **_):
        self.average = torch.optim.swa_utils.AveragedModel(model)

    def on_step_end(self, args, state, control, model, **_):
        self.average.update_parameters(model)
        assert self.average.n_averaged == state.global_step


def summed_loss(outputs, labels, num_items_in_batch):
    return (outputs.logits[:, :-1] - 1).square().sum() / num_items_in_batch


class EditsSomeGradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if state.global_step == 8:
            model.lm_head.weight.grad.data.neg_()


SET_UPS = {
    "stock": {},
    "prediction_step": {"kind": OwnPredictionStep},
    "evaluate": {"kind": OwnEvaluate},
    "evaluation_loop": {"kind": OwnLoop},
    "get_eval_dataloader": {"kind": OwnLoader, "eval_dataset": None},
    "compute_loss_func": {"compute_loss_func": summed_loss},
    "a callback that edits gradients": {"callbacks": [EditsSomeGradients]},
    "a gradient scaler": {"kind": WithScaler, "options": {"max_grad_norm": 0}},
    "an average": {"callbacks": [KeepsAnAverage]},
    "schedule-free": {"options": {"optim": "schedule_free_adamw"}},
    "its own evaluations": {"options": {"eval_strategy": "steps", "eval_steps": 11}},
}


@pytest.mark.parametrize("name", SET_UPS)
def test_the_point_is_the_trainers_own_figure(name):
    point, scratch = point_and_scratch(**SET_UPS[name])
    assert point.loss == pytest.approx(scratch.evaluate()["eval_loss"], rel=1e-6)


class EvaluatesByHand(transformers.Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        callback = transformers.TrainerCallback()
        callback.on_step_end = lambda *_, **__: self.evaluate() and None
        self.add_callback(callback)


@pytest.mark.parametrize(
    ("saves", "kind"),
    [("no", transformers.Trainer), ("steps", transformers.Trainer), ("no", EvaluatesByHand)],
)
def test_schedule_free_with_the_trainers_own_evaluation_inside_the_window(saves, kind):
    options = {"optim": "schedule_free_adamw", "eval_strategy": "steps", "eval_steps": 3}
    point, scratch = point_and_scratch(kind=kind, options=options | {"save_strategy": saves, "save_steps": 3})
    assert point.loss == pytest.approx(scratch.evaluate()["eval_loss"], rel=1e-6)


def test_gpt2s_own_figure_is_low_by_one_label_a_row():
    point, scratch = point_and_scratch(lm="gpt2")
    assert point.loss * (CONTEXT - 1) / CONTEXT == pytest.approx(scratch.evaluate()["eval_loss"], rel=1e-6)


def mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_local_experts": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    routing = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(vocab_size=VOCABULARY, **sizes, **heads, **routing)
    )


@pytest.mark.parametrize("parts", [{"options": {"label_smoothing_factor": 0.3}}, {"lm": mixtral}])
def test_a_language_models_loss_is_its_cross_entropy_alone(parts):
    point, scratch = point_and_scratch(eval_dataset=fronts.VALIDATION, **parts)
    assert point.loss == pytest.approx(true_loss(scratch.model), rel=1e-6)


def test_several_sets_with_compute_metrics_and_bytes():
    def compute_metrics(prediction):
        return {
            "accuracy": (prediction.predictions[:, :-1] == prediction.label_ids[:, 1:]).mean(),
            "bytes": 99,
        }

    point, scratch = point_and_scratch(
        eval_dataset={"web": fronts.VALIDATION, "web_even": EVEN},
        compute_metrics=compute_metrics,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
    )
    theirs, loss = scratch.evaluate(), true_loss(scratch.model)
    assert point.loss == pytest.approx(loss, rel=1e-6)
    web = {"accuracy": theirs["eval_web_accuracy"], "bits_per_byte": loss * 41 / 99 / math.log(2)}
    expected = web | {f"web_{name}": value for name, value in web.items()} | {"web_loss": loss}
    expected |= {f"web_even_{name}": theirs[f"eval_web_even_{name}"] for name in ("loss", "accuracy")}
    expected["web_even_bits_per_byte"] = theirs["eval_web_even_loss"] * 75 / 99 / math.log(2)
    assert {name: value for name, value in point.metrics.items() if name != "mfu"} == pytest.approx(expected)


def test_a_model_that_makes_its_own_labels_is_scored_by_compute_loss():
    class OwnLabels(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs, labels=inputs["input_ids"]).loss

    rows = [{"input_ids": row["input_ids"]} for row in EVEN]
    toy.seed_all()
    trainer = make_trainer(STEPS, schedule(), OwnLabels, train_dataset=rows[:4], eval_dataset=rows)
    callback = ForTransformers(budgets=[STEPS * STEP_TOKENS], decay_last=True).attach(trainer)
    trainer.train()
    ids = torch.stack([row["input_ids"] for row in rows])
    assert callback.points[0].loss == pytest.approx(trainer.model.eval()(ids, labels=ids).loss.item())


def texts(lengths, seed):
    rows = [
        row["input_ids"][:length].tolist()
        for row, length in zip(make_rows(lengths, seed), lengths, strict=True)
    ]
    return datasets.Dataset.from_dict({"input_ids": rows})


def make_sft_trainer(steps, share, **options):
    words = tokenizers.models.WordLevel({str(index): index for index in range(VOCABULARY)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), bos_token="0", eos_token="0", pad_token="0"
    )
    lengths = {"max_length": CONTEXT if options.get("packing") else None}
    arguments = trl.SFTConfig("out", max_steps=steps, bf16=False, **ARGUMENTS | lengths | options)
    data = {"train_dataset": texts([5, 9, 7, 11] * 6, 0), "eval_dataset": texts([16, 16, 3, 2, 9], 1)}
    return with_schedule(
        trl.SFTTrainer(make_lm("llama"), arguments, processing_class=tokenizer, **data), share
    )


@pytest.mark.parametrize("options", [{}, {"padding_free": True}, {"packing": True}])
def test_trl(options):
    """The trunk's logs, which hold TRL's running means and its count of tokens, are compared too."""
    point, scratch = point_and_scratch(make_sft_trainer, gradient_accumulation_steps=2, **options)
    assert point.metrics["mean_token_accuracy"] == pytest.approx(
        scratch.evaluate()["eval_mean_token_accuracy"]
    )
    scratch.args.per_device_eval_batch_size = 5  # In one batch, TRL's own figure is the mean over tokens.
    assert point.loss == pytest.approx(scratch.evaluate()["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"packing": True}])
def test_tokens_are_counted_as_trl_counts_them(options, offline):
    trainer = make_sft_trainer(6, schedule(), **options)
    ForTransformers().attach(trainer)
    trainer.train()
    assert offline.logs[-1]["tokens"] == trainer.state.log_history[-2]["num_tokens"]


def test_trl_resumes_inside_a_window_where_it_has_evaluated():
    def train(checkpoint):
        toy.seed_all()
        nine = {"save_strategy": "steps", "save_steps": 9, "eval_strategy": "steps", "eval_steps": 9}
        trainer = make_sft_trainer(STEPS, schedule(), **nine)
        callback = ForTransformers(budgets=[STEPS * STEP_TOKENS], tokens_per_step=STEP_TOKENS).attach(trainer)
        trainer.train(checkpoint)
        return callback.points[0]

    whole, resumed = train(None), train("out/checkpoint-9")
    assert (whole.problem, resumed.problem) == ("", "")
    assert resumed.loss == pytest.approx(whole.loss, rel=1e-6)
