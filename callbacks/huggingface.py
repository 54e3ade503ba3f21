"""The front end for the Transformers Trainer: `ScalingCallback(...).attach(trainer)`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch

try:
    from transformers import TrainerCallback
except ImportError as error:
    raise ImportError('this callback needs Transformers: pip install "sl-tracker[transformers]"') from error

from sl_tracker.callbacks.core.checkpoints import save_whole
from sl_tracker.callbacks.core.training import Training
from sl_tracker.callbacks.frameworks.adapter import Adapter
from sl_tracker.callbacks.frameworks.huggingface_loop import Loop
from sl_tracker.callbacks.notices import describe_error, warn
from sl_tracker.errors import InputError

_CONSTANT_SCHEDULES = ("constant", "constant_with_warmup", "warmup_stable_decay")
_SAVE, _LOAD = "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"


class ScalingCallback(Adapter, TrainerCallback):
    """Logs the trunk to MLflow and gets an annealed point for each budget. Takes ScalingRun's keywords."""

    _trainer: Any = None

    def attach(self, trainer: Any) -> Self:
        """Needed because a Trainer shows its callbacks neither itself nor its batches."""
        if self._trainer is not None:
            raise InputError("this callback is already attached; make one for each Trainer")
        self._trainer, self._loop = trainer, Loop(trainer, self._settings)
        # Last, so that MLflowCallback has opened its run by the time that this one looks for it.
        trainer.pop_callback(self)
        trainer.add_callback(self)
        trainer.training_step = self._training_step
        trainer.train = self._closing(trainer.train)
        if hasattr(trainer, _SAVE) and hasattr(trainer, _LOAD):
            setattr(trainer, _SAVE, _followed_by(getattr(trainer, _SAVE), self._save))
            setattr(trainer, _LOAD, _followed_by(getattr(trainer, _LOAD), self._load))
        else:
            warn(f"this Transformers has no Trainer.{_SAVE}, so its checkpoints cannot resume this callback")
        return self

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, settings = self._trainer, self._settings
        if trainer is None:
            raise InputError(
                "add this callback with ScalingCallback(...).attach(trainer), not with callbacks="
            )
        if settings.data_group is None and getattr(args.parallelism_config, "non_data_parallel_size", 1) > 1:
            raise InputError("ranks that share a batch would count it twice; pass data_group=")
        loop, obstacle = self._loop, self._loop.obstacle
        validates = trainer.eval_dataset is not None and not isinstance(trainer.eval_dataset, dict)
        functions = {"training_step": loop.training_step, "compute_loss": trainer.compute_loss}
        training = Training(
            model=trainer.model_wrapped,
            optimizers=[trainer.optimizer],
            evaluate=settings.evaluate or (loop.evaluate if validates else None),
            repeat=None if obstacle else loop.repeat,
            forward=None if obstacle else loop.forward,
            state=[*settings.state, trainer.accelerator.scaler],
            functions=functions | {"compute_loss_func": trainer.compute_loss_func},
            feeds=[trainer.data_collator, trainer.eval_dataset],
            aside=loop.aside,
        )
        trunk = self._open(training, settings, state.global_step, obstacle)
        own_schedule = getattr(trainer, "_created_lr_scheduler", False)
        if trunk.branches.unfinished and own_schedule and args.lr_scheduler_type not in _CONSTANT_SCHEDULES:
            trunk.run_log.warn(
                f"lr_scheduler_type is {args.lr_scheduler_type.value!r}, so no budget will give a point; "
                'a trunk needs "constant_with_warmup"'
            )
        warms_up = own_schedule and args.lr_scheduler_type != "constant"
        # Transformers' warm-up starts from zero, and so reaches the peak one step later.
        trunk.start(args.get_warmup_steps(state.max_steps) + 1 if warms_up else 0, state.max_steps)

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if self._trunk is not None:
            self._trunk.pause()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if self._trunk is not None:
            self._trunk.end()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # By `on_train_end`, `load_best_model_at_end` may have replaced the trunk.
        if control.should_training_stop:
            self.on_train_end()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if self._trunk is not None:
            self._trunk.close()

    def _training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        trunk = self._trunk
        if trunk is None or trunk.closed:
            return self._loop.training_step(model, inputs, num_items_in_batch)
        share = 1 / self._trainer.args.gradient_accumulation_steps
        trunk.begin((inputs, num_items_in_batch, self._loop.place()), inputs, share)
        loss = self._loop.training_step(model, inputs, num_items_in_batch)
        trunk.pause()
        return loss

    def _closing(self, train: Callable[..., Any]) -> Callable[..., Any]:
        """The Trainer has no hook for a failure."""

        def closing_train(*args: Any, **kwargs: Any) -> Any:
            try:
                return train(*args, **kwargs)
            finally:
                if self._trunk is not None:
                    self._trunk.close(failed=True)

        return closing_train

    def _save(self, checkpoint: str) -> None:
        """Before trainer_state.json, so that a checkpoint which can be resumed has this file too."""
        trunk = self._trunk
        if trunk is not None:
            try:
                save_whole(trunk.state_dict(), self._file(checkpoint))
            except (OSError, RuntimeError) as error:
                warn(f"the open branches will not outlive a restart: {describe_error(error)}")
                save_whole(trunk.state_dict(forks=False), self._file(checkpoint))

    def _load(self, checkpoint: str | None) -> None:
        files = [self._file(checkpoint), *Path(checkpoint).glob("sl_tracker-*.pt")] if checkpoint else []
        self._saved = next((torch.load(file) for file in files if file.exists()), None)

    def _file(self, checkpoint: str) -> Path:
        return Path(checkpoint, f"sl_tracker-{self._trainer.args.process_index}.pt")


def _followed_by(method: Callable[[Any], None], ours: Callable[[Any], None]) -> Callable[[Any], None]:
    def both(checkpoint: Any) -> None:
        method(checkpoint)
        ours(checkpoint)

    return both
