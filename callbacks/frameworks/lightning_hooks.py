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
# This is the last hook that may log, and many callbacks compute the loss in it.
_SCORING = (*_BEFORE_SCORE, "on_validation_epoch_end")
_VALIDATION = (*_SCORING, "on_validation_end")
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
# The last two report to the searches of Optuna and Ray Tune.
_TRUNK_ONLY = (
    "Checkpoint",
    "EarlyStopping",
    "ProgressBar",
    "PyTorchLightningPruningCallback",
    "TuneCallback",
)


class Hooks:
    def __init__(self, trainer: Any, validates: bool) -> None:
        """`validates` says whether points come from Lightning's validation, and not from `evaluate=`."""
        self._trainer = trainer
        others = [each for each in trainer.callbacks if not is_a(each, *_TRUNK_ONLY)]
        self.step_callbacks = [each for each in others if users_hooks(each, INSIDE_STEP)]
        self.validation_callbacks = [
            each
            for each in others
            if validates and (is_a(each, "WeightAveraging") or users_hooks(each, _VALIDATION))
        ]
        # A callback that has an average of the weights scored updates that average after each batch.
        self.followers = [
            each
            for each in self.validation_callbacks
            if is_a(each, "WeightAveraging")
            or (users_hooks(each, _SCORING) and users_hooks(each, _AFTER_STEP))
        ]

    @property
    def callbacks(self) -> list[Any]:
        """The callbacks that go back to the fork with a branch. The others are only put back afterwards."""
        rewound = [
            each
            for each in self.validation_callbacks
            if each in self.followers or users_hooks(each, _BEFORE_SCORE)
        ]
        return [*self.step_callbacks, *rewound]

    @property
    def of_step(self) -> dict[str, Any]:
        """The user's code that a branch repeats, under names that stay the same after a restart."""
        hooks = users_hooks(self._trainer.lightning_module, (*_MODULE_STEP, *INSIDE_STEP))
        for callbacks, names in ((self.step_callbacks, INSIDE_STEP), (self.followers, _AFTER_STEP)):
            for index, callback in enumerate(callbacks):
                found = users_hooks(callback, names).items()
                hooks |= {f"{type(callback).__name__}[{index}].{name}": hook for name, hook in found}
        return hooks

    @property
    def of_validation(self) -> list[Any]:
        """The user's code that a validation runs, and the callbacks that take part in it."""
        names = (*_MODULE_VALIDATION, *_VALIDATION, *_BATCH_TRANSFER)
        owners = (self._trainer.lightning_module, self._trainer.datamodule, *self.validation_callbacks)
        hooks = [hook for owner in owners for hook in users_hooks(owner, names).values()]
        return [*self.validation_callbacks, *hooks]
