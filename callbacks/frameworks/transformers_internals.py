"""The private parts of Transformers and Accelerate that the callback uses, and the check for them."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from sl_tracker.callbacks.core.training import unwrap
from sl_tracker.callbacks.frameworks.patching import ignore, missing_internal, swapped

TRAINING_INTERNALS = (
    "_run_epoch",
    "_clip_grad_norm",
    "_prepare_inputs",
    "accelerator.gradient_state._set_sync_gradients",
)
VALIDATION_INTERNALS = (
    "_get_num_items_in_batch",
    "_prepare_inputs",
    "accelerator._dataloaders",
    "accelerator.gradient_state._dataloader_references_ref",
)
_SAVE, _LOAD = "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"
# The events that the Trainer sends to its callbacks inside a step, where they may edit gradients or weights.
STEP_EVENTS = ("on_pre_optimizer_step", "on_optimizer_step")


def follow_checkpoints(trainer: Any, save: Callable[[str], None], load: Callable[[str | None], None]) -> str:
    """Have `save` and `load` called with the folder of each checkpoint. Gives the reason if they cannot be.

    `save` comes before trainer_state.json is written, so every checkpoint that can be resumed has its file.
    """
    missing = missing_internal(trainer, (_SAVE, _LOAD), "Transformers")
    if not missing:
        setattr(trainer, _SAVE, _followed_by(getattr(trainer, _SAVE), save))
        setattr(trainer, _LOAD, _followed_by(getattr(trainer, _LOAD), load))
    return missing


def made_its_own_scheduler(trainer: Any) -> bool:
    """Whether the schedule is the one that the training arguments describe."""
    return bool(getattr(trainer, "_created_lr_scheduler", False))


def machinery(trainer: Any) -> list[Any]:
    """The Trainer's and Accelerate's own objects, which `aside` looks after and the core leaves alone."""
    found = [trainer.callback_handler, trainer.args, trainer.state, trainer.control, trainer.accelerator]
    optimizer = trainer.optimizer
    while hasattr(optimizer, "gradient_state"):  # Each call of `train` wraps the optimizer once more.
        found += [optimizer.gradient_state, optimizer.accelerator_state]
        optimizer = optimizer.optimizer
    return found


def mean_loss(trainer: Any, model: Any, inputs: Any, items: Any = None) -> Any:
    """The loss of one batch, without a backward pass."""
    with trainer.compute_loss_context_manager():
        return trainer.compute_loss(model, trainer._prepare_inputs(inputs), num_items_in_batch=items)


def hidden(trainer: Any, callbacks: list[Any]) -> AbstractContextManager[None]:
    """Keep what happens inside from the Trainer's log, its checkpoints and all but these callbacks."""
    silenced = dict.fromkeys(("log", "save_model", "save_metrics", "_save_checkpoint"), ignore)
    if trainer.callback_handler.callbacks is callbacks and silenced.items() <= vars(trainer).items():
        return nullcontext()  # It is hidden already, as on most steps of a branch.
    handler = copy.copy(trainer.callback_handler)
    handler.callbacks = callbacks
    return swapped(trainer, callback_handler=handler, control=copy.copy(trainer.control), **silenced)


@contextmanager
def own_evaluation(trainer: Any) -> Iterator[dict[int, Any]]:
    """Let `trainer.evaluate` run unseen, with loaders that the Trainer and its Accelerator then forget.

    This gives the loaders as they were before Accelerate divided them, by the id of the divided one.
    """
    accelerator, undivided = trainer.accelerator, {}
    prepare, gradients = accelerator.prepare_data_loader, accelerator.gradient_state

    def prepare_data_loader(loader: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = prepare(loader, *args, **kwargs)
        undivided[id(prepared)] = loader
        return prepared

    # Each of the Trainer's own evaluations replaces its gather function, which a branch cannot follow.
    gather = partial(accelerator.gather_for_metrics, use_gather_object=trainer.args.eval_use_gather_object)
    with (
        hidden(trainer, []),
        swapped(trainer, _eval_dataloaders={}, gather_function=gather),
        swapped(accelerator, _dataloaders=[], prepare_data_loader=prepare_data_loader),
        swapped(gradients, _dataloader_references_ref=[None]),
    ):
        yield undivided


@contextmanager
def counting_labels(trainer: Any, count: Callable[[Any], float | None]) -> Iterator[None]:
    """Have the loss of an evaluation batch divided by this count of its own labels, and not by all ranks'."""
    theirs = trainer._get_num_items_in_batch

    def count_items(batches: list[Any], device: Any) -> Any:
        items = theirs(batches, device)
        return None if items is None else torch.full_like(items, count(batches[0]) or 0)

    with (
        swapped(trainer.args, average_tokens_across_devices=False),
        swapped(trainer, _get_num_items_in_batch=count_items),
    ):
        yield


@contextmanager
def trl_metrics(trainer: Any) -> Iterator[dict[str, list[float]]]:
    """Collect the figures that TRL keeps for each evaluation batch, and reports only through its `log`."""
    kept, collected = vars(trainer).get("_metrics"), defaultdict[str, list[float]](list)
    is_trl = isinstance(kept, dict) and "eval" in kept
    with swapped(trainer, _metrics=trainer._metrics | {"eval": collected}) if is_trl else nullcontext():
        yield collected


class TrainingLoop:
    """Runs a micro-batch of the Trainer's loop again."""

    def __init__(self, trainer: Any, training_step: Callable[..., Any], callbacks: list[Any]) -> None:
        """`training_step` is the Trainer's own. The events inside a step go to `callbacks` alone."""
        self._trainer = trainer
        self._training_step = training_step
        self._callbacks = callbacks
        self.obstacle = missing_internal(trainer, TRAINING_INTERNALS, "Transformers")
        if "lomo" in trainer.args.optim or "layerwise" in trainer.args.optim:
            self.obstacle = f"the optimizer {trainer.args.optim.value} steps inside the backward pass"
        elif getattr(trainer, "is_distributed_loading_by_transformers", False):
            self.obstacle = "the model was sharded as it was loaded, so its steps cannot be replayed"

    def position(self) -> Any:
        """Where in the loop the current micro-batch is."""
        trainer, state = self._trainer, self._trainer.state
        micro_batches = getattr(trainer, "current_gradient_accumulation_steps", 1)
        return trainer.accelerator.sync_gradients, micro_batches, state.global_step, state.epoch

    def repeat(self, call: Any) -> None:
        inputs, items, position = call
        self._go_to(position)
        # Going back to the fork has put back the Trainer's own `log`, so it is silenced again.
        with hidden(self._trainer, self._callbacks):
            self._run(inputs, items)

    def _run(self, inputs: Any, items: Any) -> None:
        """Do what the body of `Trainer._run_epoch` does, without its scheduler and its logging."""
        trainer, model = self._trainer, self._trainer.model_wrapped
        is_last = trainer.accelerator.sync_gradients
        syncs = is_last or trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
        with nullcontext() if syncs else trainer.accelerator.no_sync(model=model):
            self._training_step(model, inputs, items)
        if is_last:
            if trainer.args.max_grad_norm > 0:
                trainer._clip_grad_norm(model)
            trainer.callback_handler.on_pre_optimizer_step(trainer.args, trainer.state, trainer.control)
            trainer.optimizer.step()
            trainer.callback_handler.on_optimizer_step(trainer.args, trainer.state, trainer.control)
            model.zero_grad()

    def forward(self, call: Any) -> None:
        inputs, items, _ = call
        mean_loss(self._trainer, unwrap(self._trainer.model_wrapped), inputs, items)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Hide a branch or an evaluation from the Trainer's logs, checkpoints and other callbacks."""
        position = None if self.obstacle else self.position()
        state = self._trainer.state
        copied = vars(state) | {"log_history": list(state.log_history)}
        try:
            with hidden(self._trainer, self._callbacks), swapped(state, **copied):
                yield
        finally:
            if position is not None:
                self._go_to(position)

    def _go_to(self, position: Any) -> None:
        trainer, state = self._trainer, self._trainer.state
        is_last, trainer.current_gradient_accumulation_steps, state.global_step, state.epoch = position
        trainer.accelerator.gradient_state._set_sync_gradients(is_last)


def _followed_by(method: Callable[[Any], None], ours: Callable[[Any], None]) -> Callable[[Any], None]:
    def both(checkpoint: Any) -> None:
        method(checkpoint)
        ours(checkpoint)

    return both
