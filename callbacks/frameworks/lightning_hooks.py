"""Which of the user's Lightning hooks and callbacks take part in a branch and in its validation."""

from typing import Any

from sl_tracker.callbacks.frameworks.lightning_internals import is_a
from sl_tracker.callbacks.frameworks.patching import users_hooks

# Modules and callbacks both have these hooks, which run inside a training step and may edit gradients.
INSIDE_STEP = ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad")
_AFTER_STEP = ("on_train_batch_end",)
# These run before the last validation batch is done, so they can change what is scored.
_BEFORE_SCORE = (
    "on_validation_start",
    "on_validation_epoch_start",
    "on_validation_batch_start",
    "on_validation_batch_end",
)
_AFTER_SCORE = ("on_validation_epoch_end", "on_validation_end")
_BATCH_TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_MODULE_STEP = (
    "training_step",
    "backward",
    "optimizer_step",
    "optimizer_zero_grad",
    "configure_gradient_clipping",
)
_MODULE_VALIDATION = ("validation_step", "on_validation_model_eval", "on_validation_model_train")
# Whatever hooks a subclass of these has, they act on the trunk's behalf.
_TRUNK_ONLY = ("Checkpoint", "EarlyStopping", "ProgressBar")


class Hooks:
    def __init__(self, trainer: Any, validates: bool) -> None:
        """`validates` says whether points come from Lightning's validation, and not from `evaluate=`."""
        self._trainer = trainer
        self._validates = validates
        others = [each for each in trainer.callbacks if not is_a(each, *_TRUNK_ONLY)]
        self.step_callbacks = [each for each in others if users_hooks(each, INSIDE_STEP)]
        self.validation_callbacks = [
            each
            for each in others
            if validates and (is_a(each, "WeightAveraging") or users_hooks(each, _BEFORE_SCORE))
        ]
        # A callback that swaps an average of the weights in for validation updates it after each batch.
        self.followers = [
            each
            for each in self.validation_callbacks
            if is_a(each, "WeightAveraging") or users_hooks(each, _AFTER_STEP)
        ]

    @property
    def callbacks(self) -> list[Any]:
        """The callbacks whose state a branch can change."""
        return [*self.step_callbacks, *self.validation_callbacks]

    @property
    def functions(self) -> dict[str, Any]:
        """The user's code that a branch runs, under names that stay the same after a restart."""
        trainer, module = self._trainer, self._trainer.lightning_module
        owners: list[tuple[str, Any, tuple[str, ...]]] = [("", module, (*_MODULE_STEP, *INSIDE_STEP))]
        owners += [(f"{each.state_key}.", each, INSIDE_STEP) for each in self.step_callbacks]
        if self._validates:
            validation = (*_BEFORE_SCORE, *_AFTER_SCORE)
            owners += [("", module, (*_MODULE_VALIDATION, *validation, *_BATCH_TRANSFER))]
            owners += [("datamodule.", trainer.datamodule, _BATCH_TRANSFER)]
            owners += [
                (f"{each.state_key}.", each, (*validation, *_AFTER_STEP))
                for each in self.validation_callbacks
            ]
        functions: dict[str, Any] = {}
        for prefix, owner, names in owners:
            for name, hook in users_hooks(owner, names).items():
                # Two callbacks of one class have the same prefix.
                functions[prefix + name + (f"[{len(functions)}]" if prefix + name in functions else "")] = (
                    hook
                )
        return functions
