"""The front end for the Transformers Trainer: `ScalingCallback(...).attach(trainer)`."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, Self

import torch

try:
    from transformers import TrainerCallback
    from transformers.integrations.integration_utils import MLflowCallback
except ImportError as error:
    raise ImportError('this callback needs Transformers: pip install "sl-tracker[transformers]"') from error

from sl_tracker.callbacks.core.training import Training
from sl_tracker.callbacks.frameworks import transformers_internals as internals
from sl_tracker.callbacks.frameworks.adapter import Adapter, most_steps_of, names_of_active_run
from sl_tracker.callbacks.frameworks.patching import ignore, missing_internal, swapped, users_hooks
from sl_tracker.callbacks.frameworks.schedule_free import training_weights
from sl_tracker.callbacks.frameworks.transformers_validation import (
    VALIDATION_METHODS,
    Validation,
    can_validate,
)
from sl_tracker.callbacks.notices import describe_error, warn
from sl_tracker.callbacks.trunk.checkpoints import save_whole
from sl_tracker.errors import InputError
from sl_tracker.running.launched_job import LaunchedJob, checkpoint_dir

_SCHEDULES_OF_A_TRUNK = ("constant", "constant_with_warmup", "warmup_stable_decay")


class ScalingCallback(Adapter, TrainerCallback):
    """Logs a Transformers run to MLflow, and gets an annealed point for each token budget from it.

    Add it with `attach`, not with `callbacks=`. The learning rate must be constant after its warm-up until
    the last budget ends, as with "constant_with_warmup" or "warmup_stable_decay". The loss of a point comes
    from the Trainer's own `evaluate`, weighted by tokens, unless `evaluate` is given here. The callback's
    state is saved in the Trainer's checkpoints, so `resume_from_checkpoint=` resumes it.

    Args:
        The keywords are those of `ScalingRun`. `Settings` and docs/training.md describe each of them. A
        number for `tokens_per_step` is for a whole optimizer step, and a function gets each micro-batch.

    Raises:
        InputError: A keyword has a wrong value. During `train`: the callback was not attached, there are
            budgets but no `eval_dataset`, the step cannot be replayed, this callback's file in the
            checkpoint is damaged, or that file is missing and `tokens_seen` is not given.

    Example:
        arguments = TrainingArguments(lr_scheduler_type="constant_with_warmup", warmup_steps=100)
        trainer = Trainer(model, arguments, train_dataset=training, eval_dataset=validation)
        callback = ScalingCallback(experiment="ladder", budgets=["100M", "200M"]).attach(trainer)
        trainer.train()
        print([(point.tokens, point.loss) for point in callback.points])
    """

    _WHAT_IS_REPEATED = (
        "Under the Trainer the step is training_step, the optimizer's step and the callbacks' "
        "on_pre_optimizer_step and on_optimizer_step; all other events, such as on_step_end, are the loop"
    )
    _trainer: Any = None

    def attach(self, trainer: Any) -> Self:
        """Add this callback to a Trainer, which shows ordinary callbacks neither itself nor its batches.

        Args:
            trainer: A `Trainer`, or an instance of a subclass such as TRL's `SFTTrainer`.

        Returns:
            This callback.

        Raises:
            InputError: The callback is already attached.

        Example:
            callback = ScalingCallback(experiment="ladder", budgets=["100M"]).attach(trainer)
        """
        if self._trainer is not None:
            raise InputError("this callback is already attached; make one for each Trainer")
        self._trainer, self._own_training_step = trainer, trainer.training_step
        # It goes last, so that MLflowCallback has opened its run by the time that this one looks for it.
        trainer.pop_callback(self)
        trainer.add_callback(self)
        trainer.training_step = self._training_step
        trainer.train = self._closing_on_failure(trainer.train)
        if missing := internals.follow_checkpoints(trainer, self._save, self._load):
            warn(f"checkpoints cannot resume this callback: {missing}")
        return self

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Open the run, or resume the one that the checkpoint names."""
        trainer, settings = self._trainer, self._settings().with_job(counts_tokens=True)
        if trainer is None:
            raise InputError(
                "add this callback with ScalingCallback(...).attach(trainer), not with callbacks="
            )
        if settings.data_group is None and getattr(args.parallelism_config, "non_data_parallel_size", 1) > 1:
            raise InputError("ranks that share a batch would count it twice; pass data_group=")
        validates = settings.evaluate is None and can_validate(trainer)
        missing = (
            missing_internal(trainer, internals.VALIDATION_INTERNALS, "Transformers") if validates else ""
        )
        validates = validates and not missing
        handler = trainer.callback_handler
        callbacks = [each for each in handler.callbacks if users_hooks(each, internals.STEP_EVENTS)]
        self._loop = loop = internals.TrainingLoop(trainer, self._own_training_step, callbacks)
        functions = {"training_step": self._own_training_step, "compute_loss": trainer.compute_loss}
        functions |= users_hooks(trainer, ["compute_loss_func"])
        validation_hooks = users_hooks(trainer, VALIDATION_METHODS if validates else ()).values()
        for index, callback in enumerate(callbacks):
            hooks = users_hooks(callback, internals.STEP_EVENTS)
            functions |= {f"callbacks[{index}].{name}": hook for name, hook in hooks.items()}
        training = Training(
            model=trainer.model_wrapped,
            optimizers=[trainer.optimizer],
            evaluate=Validation(trainer, settings) if validates else settings.evaluate,
            repeat=None if loop.obstacle else loop.repeat,
            forward=None if loop.obstacle else loop.forward,
            state=[*settings.state, trainer.accelerator.scaler, *callbacks],
            functions=functions,
            feeds=[trainer.data_collator, trainer.eval_dataset, *validation_hooks],
            avoid=[self, trainer.train_dataset, *internals.machinery(trainer)],
            aside=loop.aside,
        )
        reports = any(isinstance(each, MLflowCallback) for each in handler.callbacks)
        logger = names_of_active_run(args.run_name) if reports else {}
        trunk = self._open(training, settings, state.global_step, loop.obstacle or missing, logger)
        schedule = args.lr_scheduler_type if internals.made_its_own_scheduler(trainer) else None
        if trunk.branches.unfinished and not trunk.job and schedule not in (None, *_SCHEDULES_OF_A_TRUNK):
            trunk.run_log.warn(
                f"lr_scheduler_type is {args.lr_scheduler_type.value!r}, so no budget will give a point; "
                'a trunk needs "constant_with_warmup" or "warmup_stable_decay"'
            )
        # The warm-up of Transformers starts from zero, so it reaches the peak one step later.
        warmup = 0 if schedule in (None, "constant") else args.get_warmup_steps(state.max_steps) + 1
        uncounted = state.global_step - trunk.meter.steps
        self._start(trunk, warmup - uncounted, state.max_steps - uncounted)

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Note that the part of the step which a branch repeats is over."""
        if self._trunk is not None:
            self._trunk.pause()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Count the step, and run the branch of a budget that it has reached."""
        if self._trunk is not None:
            self._end_step(self._trunk)
            if job := self._trunk.job:
                control.should_training_stop |= job.is_over
                control.should_save |= job.wants_checkpoint

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        """Let a job that has been asked to stop leave, now that its checkpoint is whole."""
        if self._trunk is not None and self._trunk.job is not None:
            self._trunk.job.finish_checkpoint(is_saved=True)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Close the run after the last epoch, before `load_best_model_at_end` can replace the weights."""
        if control.should_training_stop:
            self.on_train_end(args, state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Record the final point if the Trainer's own schedule has annealed it, and close the run."""
        options = args.lr_scheduler_kwargs if internals.made_its_own_scheduler(self._trainer) else None
        self._finish(state.global_step >= state.max_steps, floor=(options or {}).get("min_lr_ratio", 0.0))

    def _training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        trunk = self._trunk
        if trunk is None or trunk.closed:
            return self._own_training_step(model, inputs, num_items_in_batch)
        position = None
        if trunk.records:
            position = self._loop.position()
            # A schedule-free optimizer leaves other weights in the model after the Trainer's own evaluation.
            # The step would switch them back at once. Done here, that is not mistaken for an edit.
            getattr(self._trainer.optimizer, "train", ignore)()
        share = 1 / self._trainer.args.gradient_accumulation_steps
        trunk.begin((inputs, num_items_in_batch, position), inputs, share)
        loss = self._own_training_step(model, inputs, num_items_in_batch)
        # The last micro-batch of a step goes on to the optimizer's update, and ends in `on_optimizer_step`.
        if position is not None and not self._trainer.accelerator.sync_gradients:
            trunk.pause()
        return loss

    def _closing_on_failure(self, train: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `Trainer.train`, since the Trainer tells its callbacks nothing when it fails."""

        @wraps(train)
        def closing_train(*args: Any, **kwargs: Any) -> Any:
            job = self._settings().with_job(counts_tokens=True).job
            for_job = _arguments_for(job) if isinstance(job, LaunchedJob) else {}
            if "output_dir" in for_job and not args and not kwargs.get("resume_from_checkpoint"):
                kwargs["resume_from_checkpoint"] = _latest_checkpoint(Path(for_job["output_dir"]))
            try:
                with swapped(self._trainer.args, **for_job):
                    return train(*args, **kwargs)
            finally:
                self._close(failed=True)

        return closing_train

    def _save(self, checkpoint: str) -> None:
        trunk = self._trunk
        if trunk is None:
            return
        with training_weights(trunk):
            try:
                save_whole(trunk.state_dict(), self._file(checkpoint))
            except (OSError, RuntimeError) as error:
                warn(f"the open branches will not outlive a restart: {describe_error(error)}")
                save_whole(trunk.state_dict(forks=False), self._file(checkpoint))

    def _load(self, checkpoint: str | None) -> None:
        # A run that resumes with more ranks than before takes its counts from the file of any rank.
        files = [self._file(checkpoint), *Path(checkpoint).glob("sl_tracker-*.pt")] if checkpoint else []
        file = next((each for each in files if each.exists()), None)
        try:
            self._saved = torch.load(file) if file else None
        except Exception as error:
            raise InputError(
                f"{file} cannot be read ({type(error).__name__}); resume from another checkpoint, or delete "
                "this checkpoint's sl_tracker-*.pt and pass the tokens seen so far as tokens_seen="
            ) from error
        is_whole = not checkpoint or Path(checkpoint, "scheduler.pt").exists()
        self._why_unsaved = "" if is_whole else " (save_only_model=True saves no state of the training)"

    def _file(self, checkpoint: str) -> Path:
        return Path(checkpoint, f"sl_tracker-{self._trainer.args.process_index}.pt")


def _arguments_for(job: LaunchedJob) -> dict[str, Any]:
    """Training lasts until the job is done. Jobs run side by side, so each saves to a folder of its own."""
    arguments: dict[str, Any] = {"max_steps": most_steps_of(job)}
    if job.folder:
        folder = str(checkpoint_dir(job.folder))
        arguments |= {"output_dir": folder, "save_total_limit": 2, "save_only_model": False}
    return arguments


def _latest_checkpoint(folder: Path) -> str | None:
    """The Trainer writes its own state last, so a checkpoint that has that file is whole."""
    whole = [path.parent for path in folder.glob("checkpoint-*/trainer_state.json")]
    return str(max(whole, key=lambda path: int(path.name.rpartition("-")[2]))) if whole else None
