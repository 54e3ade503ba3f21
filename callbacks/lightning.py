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
    from lightning.pytorch.loggers import MLFlowLogger
except ImportError as error:
    raise ImportError('this callback needs Lightning: pip install "sl-tracker[lightning]"') from error

from sl_tracker.callbacks.core.checkpoints import save_whole
from sl_tracker.callbacks.core.training import Training
from sl_tracker.callbacks.core.trunk import Trunk
from sl_tracker.callbacks.frameworks.adapter import Adapter
from sl_tracker.callbacks.frameworks.lightning_loop import STEP_HOOKS, Loop
from sl_tracker.callbacks.frameworks.lightning_validation import Validation, can_validate
from sl_tracker.callbacks.notices import describe_error, warn
from sl_tracker.callbacks.settings import Settings

# A kill between our file and Lightning's checkpoint leaves the one before as the latest.
_FILES_KEPT = 2


class ScalingCallback(Adapter, Callback):
    """Logs the trunk to MLflow and gets an annealed point for each budget. Takes ScalingRun's keywords."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Not sooner: autolog opens its run around `fit`, and the optimizers must exist.
        loop, settings = Loop(trainer), _settings_for(trainer, self._settings)
        evaluate = Validation(trainer, settings) if can_validate(trainer) else None
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        training = Training(
            model=trainer.model,
            optimizers=trainer.optimizers,
            evaluate=settings.evaluate or evaluate,
            repeat=None if loop.obstacle else loop.repeat,
            forward=loop.forward if pl_module.automatic_optimization and not loop.obstacle else None,
            state=[*settings.state, *schedulers, getattr(trainer.precision_plugin, "scaler", None)],
            functions={name: getattr(pl_module, name) for name in STEP_HOOKS},
            feeds=[evaluate.source] if evaluate else [],
            avoid=[trainer],
            aside=loop.aside,
        )
        self._trainer, self._tapped, self._fresh = trainer, not loop.obstacle, True
        self._files: list[Path] = []
        trunk = self._open(training, settings, trainer.global_step, loop.obstacle)
        if training.forward is None and trainer.model is not pl_module:
            # Under DDP the module's own `forward` is a passing stand-in for `training_step`.
            trunk.counter.watch(list(pl_module.children()))
        total = trainer.estimated_stepping_batches if pl_module.automatic_optimization else -1
        trunk.start(total_steps=total if total > 0 else math.inf)
        self._undo = ExitStack()
        if self._tapped:
            self._undo.enter_context(loop.tapped(self._begin, trunk.pause, lambda: trunk.records))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._global_step = trainer.global_step
        if not self._tapped:
            self._begin(None, batch)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        # Lightning calls checkpoint callbacks last, so they see this step and its branch as done.
        trunk = self._running()
        if not self._fresh and (trainer.global_step != self._global_step or trunk.rates.used):
            self._fresh = True
            trunk.end()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close(failed=False)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(failed=True)

    def state_dict(self) -> dict[str, Any]:
        """Lightning keeps only rank 0's state, so each rank's open branches go to a file of their own."""
        trunk = self._trunk
        if trunk is None or not trunk.started:
            return dict(self._saved or {})
        if trunk.ranks.size == 1 or not trunk.branches.recording():
            self._drop_files(keep=0)
            return trunk.state_dict()
        name = f"{trunk.run_log.identity['trunk']}-{trunk.meter.steps}"
        stem = Path(self._trainer.default_root_dir, "sl_tracker", name).absolute()
        path = _own_file(stem, trunk.ranks.rank)
        try:
            save_whole(trunk.state_dict(), path)
            self._files = [*(file for file in self._files if file != path), path]
            self._drop_files(keep=_FILES_KEPT)
        except (OSError, RuntimeError) as error:
            warn(f"the open branches will not outlive a restart: {describe_error(error)}")
        return trunk.state_dict(forks=False) | {"files": str(stem)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._saved = state_dict
        if "files" in state_dict and torch.distributed.is_initialized():
            path = _own_file(Path(state_dict["files"]), torch.distributed.get_rank())
            if path.exists():
                self._saved = torch.load(path)

    def _begin(self, call: Any, batch: Any) -> None:
        automatic = self._trainer.lightning_module.automatic_optimization
        share = 1 / self._trainer.accumulate_grad_batches if automatic else float(self._fresh)
        self._fresh = False
        self._running().begin(call, batch, share)

    def _running(self) -> Trunk:
        assert self._trunk is not None
        return self._trunk

    def _close(self, failed: bool) -> None:
        if self._trunk is not None and not self._trunk.closed:
            if self._trunk.started:
                self._undo.close()
            self._trunk.close(failed)
            if not self._trunk.branches.open:
                self._drop_files(keep=0)

    def _drop_files(self, keep: int) -> None:
        while len(self._files) > keep:
            self._files.pop(0).unlink(missing_ok=True)


def _settings_for(trainer: Any, settings: Settings) -> Settings:
    """Share the run of an MLFlowLogger, and count tokens over the data-parallel ranks alone."""
    mesh = getattr(trainer.strategy, "_device_mesh", None)
    if mesh is not None and settings.data_group is None and "data_parallel" in (mesh.mesh_dim_names or ()):
        settings = replace(settings, data_group=mesh.get_group("data_parallel"))
    logger = next((each for each in trainer.loggers if isinstance(each, MLFlowLogger)), None)
    if logger is None or settings.run_id or settings.tracking_uri not in (None, logger._tracking_uri):
        return settings
    return replace(settings, run_id=logger.run_id, tracking_uri=logger._tracking_uri)


def _own_file(stem: Path, rank: int) -> Path:
    return stem.with_name(f"{stem.name}-rank-{rank}.pt")
