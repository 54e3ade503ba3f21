"""The front end for Lightning: `Trainer(callbacks=[ScalingCallback(...)])`."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

try:
    from lightning.pytorch import Callback
except ImportError as error:
    raise ImportError('this callback needs Lightning: pip install "sl-tracker[lightning]"') from error

from sl_tracker.callbacks.core.training import Training
from sl_tracker.callbacks.frameworks import lightning_internals as internals
from sl_tracker.callbacks.frameworks.adapter import Adapter, most_steps_of, names_of_active_run, names_of_run
from sl_tracker.callbacks.frameworks.lightning_hooks import INSIDE_STEP, Hooks
from sl_tracker.callbacks.frameworks.lightning_validation import Validation, loss_among
from sl_tracker.callbacks.frameworks.patching import missing_internal, swapped
from sl_tracker.callbacks.frameworks.schedule_free import training_weights
from sl_tracker.callbacks.notices import describe_error, warn
from sl_tracker.callbacks.settings import Settings
from sl_tracker.callbacks.trunk.checkpoints import save_whole
from sl_tracker.callbacks.trunk.trunk import Trunk
from sl_tracker.errors import InputError
from sl_tracker.running.launched_job import LaunchedJob, checkpoint_dir

# If the process is killed between writing our file and Lightning's checkpoint, the older file is needed.
_FILES_KEPT = 2
_JOB_CHECKPOINT = "lightning.ckpt"
_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end", *INSIDE_STEP)


class ScalingCallback(Adapter, Callback):
    """Logs a Lightning run to MLflow, and gets an annealed point for each token budget from it.

    The learning rate must be constant after its warm-up until the last budget ends. The loss of a point
    comes from the module's own validation, weighted by tokens, unless `evaluate` is given. The callback's
    state is saved in Lightning's checkpoints, so `ckpt_path=` resumes it.

    Args:
        The keywords are those of `ScalingRun`. `Settings` and docs/training.md describe each of them. A
        number for `tokens_per_step` is for a whole optimizer step, and a function gets each micro-batch.

    Raises:
        InputError: A keyword has a wrong value. During `fit`: there are budgets but no validation loss,
            the step cannot be replayed, or the checkpoint lacks this callback's state and `tokens_seen` is
            not given.

    Example:
        callback = ScalingCallback(experiment="ladder", budgets=["100M", "200M"])
        trainer = lightning.Trainer(max_steps=4000, callbacks=[callback])
        trainer.fit(module, train_loader, validation_loader)
        print([(point.tokens, point.loss) for point in callback.points])
    """

    _WHAT_IS_REPEATED = (
        "In Lightning the step is training_step, optimizer_step and the hooks between them, and the "
        "on_train_batch_end of a callback that also has an on_validation_start; all other hooks are the loop"
    )
    _has_seen_loss = _is_resumed = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Under a study, have training last until the job is done, and resume from the job's checkpoint."""
        job = self._settings().with_job(counts_tokens=True).job
        self._is_resumed = False
        if stage == "fit" and isinstance(job, LaunchedJob):
            internals.limit_to(trainer, most_steps_of(job))
            path = checkpoint_dir(job.folder) / _JOB_CHECKPOINT if job.folder else None
            if path and path.exists() and trainer.ckpt_path is None:
                self._is_resumed = internals.resume_from(trainer, path)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        """Note whether Lightning's sanity check gave a loss, which saves trying the validation out."""
        self._has_seen_loss = trainer.sanity_checking and loss_among(trainer.callback_metrics) is not None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Open the run. Any sooner, the optimizers and the run of `autolog` would not exist yet."""
        settings, logger = _share_logger(trainer, _with_data_group(trainer, self._settings()).with_job())
        validates = settings.evaluate is None and trainer.enable_validation
        missing = missing_internal(trainer, internals.VALIDATION_INTERNALS, "Lightning") if validates else ""
        validates = validates and not missing
        hooks = Hooks(trainer, validates)
        loop = internals.TrainingLoop(trainer, hooks.step_callbacks, hooks.followers)
        validation = Validation(
            trainer, hooks.validation_callbacks, settings.tokens_per_step, lambda: training.weights_kept()
        )
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._automatic = pl_module.automatic_optimization
        training: Training = Training(
            model=trainer.model,
            optimizers=trainer.optimizers,
            evaluate=validation if validates else settings.evaluate,
            repeat=None if loop.obstacle else loop.repeat,
            forward=loop.forward if self._automatic and not loop.obstacle else None,
            state=[*settings.state, *schedulers, scaler, *hooks.callbacks],
            functions=hooks.of_step,
            feeds=[internals.ValidationLoop.data_source(trainer), *hooks.of_validation] if validates else [],
            avoid=[trainer, self],
            aside=loop.aside,
        )
        # This callback goes first, so that it sees the trunk's last weights before another replaces them.
        trainer.callbacks = [self, *(each for each in trainer.callbacks if each is not self)]
        self._trainer, self._counted_step = trainer, -1
        self._files: list[Path] = []
        self._patches = ExitStack()
        trunk = self._open(training, settings, trainer.global_step, loop.obstacle or missing, logger)
        if training.forward is None and trainer.model is not pl_module:
            # Under DDP, Lightning replaces the module's `forward` during a step, so its children are watched.
            trunk.counter.watch(list(pl_module.children()))
        total = trainer.estimated_stepping_batches if self._automatic else -1
        self._start(trunk, 0, total - trainer.global_step + trunk.meter.steps if total > 0 else math.inf)
        if validates and trunk.branches.unfinished and not any(trunk.ranks.gather(self._has_seen_loss)):
            _require_loss(validation, trunk)
        if not loop.obstacle:
            self._patches.enter_context(loop.reporting(trunk, self._begin, self._end))
            # Lightning times each hook that it calls, even an empty one, but skips those that are None.
            self._patches.enter_context(swapped(self, **dict.fromkeys(_BATCH_HOOKS)))
            if trunk.job:
                self._patches.enter_context(swapped(self, on_train_batch_start=self._save_for_job))
        if self._is_resumed:
            internals.skip_batches_done(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        """Count a batch. This hook and the next are called only where steps cannot be replayed."""
        self._save_for_job(trainer)
        self._global_step = trainer.global_step
        self._begin(None, batch)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        """End the step, if an optimizer has taken one."""
        self._end(trainer.global_step != self._global_step)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """Record the final point if the module's own schedule has annealed it, and close the run."""
        self._finish(reached_end=not trainer.should_stop)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Close the run as failed."""
        self._close(failed=True)

    def state_dict(self) -> dict[str, Any]:
        """Give the state that Lightning saves in a checkpoint.

        Lightning keeps only the state of rank 0, so with several ranks each saves its open branches to a
        file of its own, and the state names those files.
        """
        trunk = self._trunk
        if trunk is None or not trunk.started:
            return dict(self._saved or {})
        with training_weights(trunk):
            return self._state_of(trunk)

    def _state_of(self, trunk: Trunk) -> dict[str, Any]:
        if trunk.ranks.size == 1 or not trunk.branches.recording():
            self._drop_files(keep=0)
            return trunk.state_dict()
        name = f"{trunk.run_log.identity['trunk']}-{trunk.meter.steps}"
        stem = Path(self._trainer.default_root_dir, "sl_tracker", name).absolute()
        path = _file_of_rank(stem, trunk.ranks.rank)
        try:
            save_whole(trunk.state_dict(), path)
            self._files = [*(file for file in self._files if file != path), path]
            self._drop_files(keep=_FILES_KEPT)
        except (OSError, RuntimeError) as error:
            warn(f"the open branches will not outlive a restart: {describe_error(error)}")
        return trunk.state_dict(forks=False) | {"files": str(stem)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the state of a checkpoint, which the run continues from when training starts."""
        self._saved = state_dict
        if "files" in state_dict and torch.distributed.is_initialized():
            path = _file_of_rank(Path(state_dict["files"]), torch.distributed.get_rank())
            try:
                self._saved = torch.load(path) if path.exists() else state_dict
            except Exception as error:
                warn(f"the open branches are lost, since {path} cannot be read ({describe_error(error)})")

    def _begin(self, call: Any, batch: Any) -> None:
        if self._automatic:
            share = 1 / self._trainer.accumulate_grad_batches
        else:
            # The number of micro-batches is unknown, so the first one stands for the whole step.
            steps = self._running().meter.steps
            share, self._counted_step = float(steps != self._counted_step), steps
        self._running().begin(call, batch, share)

    def _end(self, stepped: bool, outputs: Any = None) -> Any:
        trunk = self._running()
        # Lightning does not count the steps of an optimizer that the module uses without its wrapper.
        if stepped or trunk.rates.used:
            outputs = self._end_step(trunk, outputs)
        if trunk.job and trunk.job.is_over:
            self._trainer.should_stop = True
        return outputs

    def _save_for_job(self, trainer: Any, *_: Any) -> None:
        """Between two batches, every callback has finished with the step that asked for the checkpoint."""
        job = self._running().job
        if job and job.wants_checkpoint and job.checkpoint_dir:
            trainer.save_checkpoint(job.checkpoint_dir / _JOB_CHECKPOINT)
            job.finish_checkpoint(is_saved=True)

    def _running(self) -> Trunk:
        assert self._trunk is not None
        return self._trunk

    def _close(self, failed: bool) -> None:
        if self._trunk is not None and not self._trunk.closed:
            self._patches.close()
            super()._close(failed)
            if not self._trunk.branches.open:
                self._drop_files(keep=0)

    def _drop_files(self, keep: int) -> None:
        while len(self._files) > keep:
            self._files.pop(0).unlink(missing_ok=True)


def _require_loss(validation: Validation, trunk: Trunk) -> None:
    """Say now, and not when the first budget has been paid for, that the validation gives no loss."""
    error = validation.try_briefly()
    if problem := trunk.ranks.first_problem(str(error) if error and error.names else ""):
        raise InputError(problem)
    if error:  # Hooks that log nothing at all may only be waiting for training to begin.
        trunk.run_log.warn(f"no budget will give a point unless this changes: before the first step, {error}")


def _with_data_group(trainer: Any, settings: Settings) -> Settings:
    """Count tokens over the data-parallel ranks alone."""
    mesh = internals.device_mesh(trainer)
    if mesh is not None and settings.data_group is None and "data_parallel" in (mesh.mesh_dim_names or ()):
        settings = replace(settings, data_group=mesh.get_group("data_parallel"))
    return settings


def _share_logger(trainer: Any, settings: Settings) -> tuple[Settings, dict[str, str]]:
    """Join the run of an MLFlowLogger. Also gives the names of that run, or of the one of `autolog`."""
    logger = next((each for each in trainer.loggers if internals.is_a(each, "MLFlowLogger")), None)
    address = internals.mlflow_address(logger)
    if logger is None or settings.run_id or settings.tracking_uri not in (None, address):
        autologs = any(type(each).__module__.startswith("mlflow.") for each in trainer.callbacks)
        return settings, names_of_active_run() if autologs else {}
    shared = replace(settings, run_id=logger.run_id, tracking_uri=address)
    if not trainer.is_global_zero:
        return shared, {}
    return shared, names_of_run(logger.experiment, logger.experiment_id, internals.mlflow_run_name(logger))


def _file_of_rank(stem: Path, rank: int) -> Path:
    return stem.with_name(f"{stem.name}-rank-{rank}.pt")
