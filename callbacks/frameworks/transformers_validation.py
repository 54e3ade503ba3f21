"""Run the Trainer's own `evaluate` inside `train`, with its loss weighted by tokens."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from statistics import fmean
from typing import Any

import torch
from transformers import Trainer

from sl_tracker.callbacks.core.evaluation import FrameworkValidation, Metrics, combine
from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.frameworks.patching import swapped, users_hooks
from sl_tracker.callbacks.frameworks.transformers_internals import (
    counting_labels,
    mean_loss,
    own_evaluation,
    trl_metrics,
)
from sl_tracker.callbacks.frameworks.validation_batches import RankShare, count_labels, estimate_targets
from sl_tracker.callbacks.settings import Settings

# The Trainer's methods that an evaluation runs, any of which a subclass may override.
VALIDATION_METHODS = (
    "evaluate",
    "evaluation_loop",
    "prediction_step",
    "get_eval_dataloader",
    "compute_metrics",
    "preprocess_logits_for_metrics",
)
_TIMINGS = ("runtime", "samples_per_second", "steps_per_second", "model_preparation_time")
# Mixtures of experts add the losses of their routers to the cross-entropy, with these weights.
_ROUTER_WEIGHTS = ("router_aux_loss_coef", "router_z_loss_coef", "aux_loss_coef")


class Validation(FrameworkValidation):
    """The `evaluate` of a Transformers run. It is called with the trunk set aside.

    Everything is the Trainer's own but one figure. `Trainer.evaluation_loop` gives a mean of batch means,
    which is replaced by the mean over tokens before `evaluate` or a subclass gets to see it.
    """

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer = trainer
        self._settings = settings

    def __call__(self) -> dict[str, Any]:
        trainer, stock_loop = self._trainer, Trainer.evaluation_loop
        tokens: dict[str, float] = {}

        def evaluation_loop(owner: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
            def run(loader: Any) -> Any:
                return stock_loop(owner, loader, *args, **kwargs)

            if owner is not trainer:
                return run(dataloader)
            with trl_metrics(trainer) as extras:
                output, whole = self._weighted(run, dataloader, undivided.get(id(dataloader)))
            prefix = args[3] if len(args) > 3 else kwargs.get("metric_key_prefix", "eval")
            output.metrics.update({f"{prefix}_{name}": fmean(each) for name, each in extras.items() if each})
            if whole:
                output.metrics[f"{prefix}_loss"], tokens[f"{prefix}_tokens"] = whole["loss"], whole["tokens"]
            return output

        with own_evaluation(trainer) as undivided, swapped(Trainer, evaluation_loop=evaluation_loop):
            metrics = trainer.evaluate()
        names = list(trainer.eval_dataset) if isinstance(trainer.eval_dataset, Mapping) else []
        return _by_set(tokens | metrics, names)

    def _weighted(self, run: Any, loader: Any, undivided: Any) -> tuple[Any, Metrics]:
        """Run the Trainer's loop. Give its output, and the loss and tokens of the set over all ranks."""
        trainer, ranks = self._trainer, Ranks(self._settings.data_group, self._trainer.args.device)
        if ranks.data_size == 1 or undivided is None:
            with self._scoring(None) as scores:
                output = run(loader)
        else:
            # Accelerate fills the last batches with repeated examples, which a batch's mean cannot be rid of.
            share = RankShare(undivided, ranks)
            with self._scoring(share) as scores, swapped(trainer, compute_metrics=None):
                output = run(share)
            if trainer.compute_metrics is not None:
                output = run(loader)
        whole = combine(ranks.gather(combine(scores)))
        if whole:
            whole["tokens"] *= ranks.data_size / ranks.size  # Ranks that share a batch have each counted it.
        return output, whole

    @contextmanager
    def _scoring(self, share: RankShare | None) -> Iterator[list[Metrics]]:
        """Collect each batch's mean loss, without label smoothing or a router's loss, and its targets."""
        trainer, scores = self._trainer, []
        prediction_step = trainer.prediction_step

        def scoring_step(model: Any, inputs: Any, loss_only: bool, *args: Any, **kwargs: Any) -> Any:
            targets = self._count_labels(inputs)
            if targets is None:
                targets = estimate_targets(inputs, self._settings.tokens_per_step)
            if self._has_no_loss(inputs):
                with torch.no_grad():
                    result = mean_loss(trainer, model, inputs).mean(), None, None
            else:
                result = prediction_step(model, inputs, loss_only or share is not None, *args, **kwargs)
            if result[0] is not None and not (share and share.is_filler):
                scores.append({"loss": float(result[0].mean()), "tokens": targets})
            return result

        with ExitStack() as stack:
            stack.enter_context(swapped(trainer, prediction_step=scoring_step))
            stack.enter_context(counting_labels(trainer, self._count_labels))
            if self._predicts_next_token():
                stack.enter_context(swapped(trainer, label_smoother=None))
                modules = list(trainer.model.modules())
                configs = [each.config.get_text_config() for each in modules if hasattr(each, "can_generate")]
                for owner in (trainer, *modules, *configs):
                    if weights := vars(owner).keys() & _ROUTER_WEIGHTS:
                        stack.enter_context(swapped(owner, **dict.fromkeys(weights, 0.0)))
            yield scores

    def _count_labels(self, inputs: Any) -> float | None:
        names = self._trainer.label_names
        if "labels" not in inputs and names and names[0] in inputs:
            return count_labels({"labels": inputs[names[0]]})
        return count_labels(inputs, shifted=self._predicts_next_token() or None)

    def _has_no_loss(self, inputs: Any) -> bool:
        """Whether the stock `prediction_step` would give no loss, as it does for batches without labels."""
        trainer, names = self._trainer, self._trainer.label_names
        has_loss = all(inputs.get(name) is not None for name in names) if names else trainer.can_return_loss
        return not has_loss and type(trainer).prediction_step is Trainer.prediction_step

    def _predicts_next_token(self) -> bool:
        model = self._trainer.accelerator.unwrap_model(self._trainer.model)
        return hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder


def can_validate(trainer: Any) -> bool:
    return trainer.eval_dataset is not None or bool(users_hooks(trainer, ["get_eval_dataloader"]))


def _by_set(metrics: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Turn keys such as "eval_code_loss" into {"code": {"loss": ...}}, and drop the timings."""
    result: dict[str, Any] = {name: {} for name in names}
    for key, value in metrics.items():
        bare = key.removeprefix("eval_")
        name = max((name for name in names if bare.startswith(f"{name}_")), key=len, default=None)
        owner, metric = (result, bare) if name is None else (result[name], bare.removeprefix(f"{name}_"))
        if metric not in _TIMINGS:
            owner[metric] = value
    return result
