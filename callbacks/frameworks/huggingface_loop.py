"""All that is known here of the Transformers Trainer's private loop, and how to validate inside it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch.nn.functional import cross_entropy
from torch.utils.data import IterableDataset
from transformers import Trainer

from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.core.training import unwrap
from sl_tracker.callbacks.frameworks.adapter import ignore, lacking, swapped
from sl_tracker.callbacks.frameworks.validation import IGNORED_LABEL, scored_tokens, share_of, validate
from sl_tracker.callbacks.settings import Settings

INTERNALS = (
    "_run_epoch",
    "_clip_grad_norm",
    "_prepare_inputs",
    "accelerator.gradient_state._set_sync_gradients",
)


class Loop:
    def __init__(self, trainer: Any, settings: Settings) -> None:
        self.training_step = trainer.training_step
        self._trainer = trainer
        self._settings = settings
        self._loader: Any = None

    @property
    def obstacle(self) -> str:
        trainer = self._trainer
        if "lomo" in trainer.args.optim or "layerwise" in trainer.args.optim:
            return f"the optimizer {trainer.args.optim.value} steps inside the backward pass"
        if getattr(trainer, "is_distributed_loading_by_transformers", False):
            return "the model was sharded as it was loaded, and its gradients are synchronised in other ways"
        return lacking(trainer, INTERNALS, "this Transformers")

    def place(self) -> Any:
        """Where in the loop a micro-batch is."""
        trainer = self._trainer
        micro_batches = getattr(trainer, "current_gradient_accumulation_steps", 1)
        return (
            trainer.accelerator.sync_gradients,
            micro_batches,
            trainer.state.global_step,
            trainer.state.epoch,
        )

    def repeat(self, call: Any) -> None:
        """Mirrors the body of `Trainer._run_epoch`, less its scheduler, its callbacks and its books."""
        inputs, items, place = call
        trainer, model = self._trainer, self._trainer.model_wrapped
        self._go_to(place)
        last = trainer.accelerator.sync_gradients
        syncs = last or trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
        with nullcontext() if syncs else trainer.accelerator.no_sync(model=model):
            self.training_step(model, inputs, items)
        if last:
            if trainer.args.max_grad_norm > 0:
                trainer._clip_grad_norm(model)
            trainer.optimizer.step()
            model.zero_grad()

    def forward(self, call: Any) -> None:
        inputs, items, _ = call
        trainer = self._trainer
        with trainer.compute_loss_context_manager():
            model = unwrap(trainer.model_wrapped)
            trainer.compute_loss(model, trainer._prepare_inputs(inputs), num_items_in_batch=items)

    @contextmanager
    def aside(self) -> Iterator[None]:
        place = None if self.obstacle else self.place()
        try:
            with swapped(self._trainer, log=ignore):
                yield
        finally:
            if place is not None:
                self._go_to(place)

    def evaluate(self) -> dict[str, float]:
        """Not `eval_loss`: that is a mean of batch means, and `trainer.evaluate` disturbs the loop."""
        trainer, ranks = self._trainer, Ranks(self._settings.data_group)
        if self._loader is None:
            self._loader = trainer.get_eval_dataloader()
        streamed = isinstance(trainer.eval_dataset, IterableDataset)
        dataset = trainer.eval_dataset if streamed else self._loader.dataset
        unwrap(trainer.model_wrapped).eval()
        batches = share_of(self._loader, dataset, trainer.args.eval_batch_size, ranks)
        return validate(batches, self._score)

    def _score(self, batch: Any) -> dict[str, float]:
        trainer, model = self._trainer, unwrap(self._trainer.model_wrapped)
        inputs = dict(trainer._prepare_inputs(batch))
        with trainer.compute_loss_context_manager():
            if not self._predicts_next_token(model) or "labels" not in inputs:
                tokens = scored_tokens(inputs, self._settings.tokens_per_step)
                return {"loss": float(trainer.compute_loss(model, inputs)), "tokens": tokens}
            # From the logits, which leaves out label smoothing and a router's auxiliary loss.
            labels, shifted = inputs.pop("labels"), inputs.pop("shift_labels", None)
            logits = model(**inputs)[0]
        logits, labels = (logits[:, :-1], labels[:, 1:]) if shifted is None else (logits, shifted)
        loss = cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), ignore_index=IGNORED_LABEL)
        return {"loss": float(loss), "tokens": float((labels != IGNORED_LABEL).sum())}

    def _predicts_next_token(self, model: Any) -> bool:
        trainer = self._trainer
        stock = type(trainer).compute_loss is Trainer.compute_loss and trainer.compute_loss_func is None
        generates = hasattr(model, "can_generate") and model.can_generate()
        return bool(stock and generates and not model.config.is_encoder_decoder)

    def _go_to(self, place: Any) -> None:
        trainer = self._trainer
        last, trainer.current_gradient_accumulation_steps, trainer.state.global_step, trainer.state.epoch = (
            place
        )
        trainer.accelerator.gradient_state._set_sync_gradients(last)
