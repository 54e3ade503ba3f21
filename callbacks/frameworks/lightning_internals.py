"""The private parts of Lightning that the callback uses, and the check that this version has them.

Lightning is installed under two names, `lightning` and `pytorch_lightning`, each with its own classes. So
the classes are taken from the trainer's objects here, and not imported.
"""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.profilers import PassThroughProfiler
from torch.utils.data import DataLoader

from sl_tracker.callbacks.frameworks.patching import ignore, missing_internal, swapped
from sl_tracker.callbacks.trunk.trunk import Trunk

# Lightning skips a hook that is None.
_NO_HOOKS = dict.fromkeys(name for name in vars(Callback) if name.startswith("on_"))
_EPOCH = "fit_loop.epoch_loop"
# These counters decide when gradients accumulate, and give `global_step` and `current_epoch`.
_COUNTERS = tuple(
    f"{progress}.{part}"
    for progress in (
        "fit_loop.epoch_progress",
        f"{_EPOCH}.batch_progress",
        f"{_EPOCH}.automatic_optimization.optim_progress.optimizer.step",
        f"{_EPOCH}.automatic_optimization.optim_progress.optimizer.zero_grad",
        f"{_EPOCH}.manual_optimization.optim_step_progress",
    )
    for part in ("total", "current")
)
TRAINING_INTERNALS = (
    *_COUNTERS,
    f"{_EPOCH}.batch_progress.is_last_batch",
    f"{_EPOCH}.automatic_optimization.run",
    f"{_EPOCH}.manual_optimization.run",
    "_loggers",
)
_RESUMING_INTERNALS = (
    "_checkpoint_connector._restore_modules_and_callbacks",
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
)
_LOADED_DATA = ("_data_source", "_combined_loader", "_max_batches", "_last_val_dl_reload_epoch")
_METRIC_TABLES = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
VALIDATION_INTERNALS = (
    *(f"{_EPOCH}.val_loop.{name}" for name in (*_LOADED_DATA, "_trainer_fn", "_stage", "_evaluation_step")),
    *(f"_logger_connector.{name}" for name in (*_METRIC_TABLES, "_first_loop_iter", "_current_fx")),
    "_signal_connector.received_sigterm",
    "lightning_module._current_fx_name",
    "_loggers",
)


def is_a(instance: object, *class_names: str) -> bool:
    """Whether this is an instance of one of Lightning's classes, under either name of the package."""
    return any(
        kind.__name__ in class_names and "lightning" in kind.__module__ for kind in type(instance).mro()
    )


def mlflow_address(logger: Any) -> str | None:
    """The tracking address of an MLFlowLogger."""
    return getattr(logger, "_tracking_uri", None)


def mlflow_run_name(logger: Any) -> str:
    """The name that an MLFlowLogger was given for its run, or "" if MLflow made one up."""
    return str(getattr(logger, "_run_name", None) or (logger.tags or {}).get("mlflow.runName", ""))


def device_mesh(trainer: Any) -> Any:
    """The mesh of a ModelParallelStrategy, or None for any other strategy."""
    return getattr(trainer.strategy, "_device_mesh", None)


def limit_to(trainer: Any, steps: int) -> None:
    """Have training go on for these steps, or else stop as soon as `should_stop` is set."""
    loop = trainer.fit_loop
    loop.max_epochs, loop.epoch_loop.max_steps = -1, steps
    loop.min_epochs = loop.epoch_loop.min_steps = None


def resume_from(trainer: Any, path: Path) -> bool:
    """From a `setup` hook, have this `fit` resume from a checkpoint. False if this version cannot."""
    if missing_internal(trainer, _RESUMING_INTERNALS, "Lightning"):
        return False
    connector = trainer._checkpoint_connector

    def restore(_: object, *args: Any, **kwargs: Any) -> None:
        del connector._restore_modules_and_callbacks
        connector._restore_modules_and_callbacks(path, *args, **kwargs)

    connector._restore_modules_and_callbacks = restore
    return True


def skip_batches_done(trainer: Any) -> None:
    """A loader that saves no state starts a resumed epoch from its first batch, and so repeats its data."""
    loop = trainer.fit_loop
    if not loop._combined_loader._state_dicts():
        fetcher, done = loop._data_fetcher, loop.epoch_loop.batch_progress.current.processed
        fetched = fetcher.fetched
        for _ in range(done):
            next(fetcher, None)
        fetcher.fetched = fetched  # Lightning adds the batches that are done itself.


@contextmanager
def hidden(trainer: Any, callbacks: list[Any]) -> Iterator[None]:
    """Keep what happens inside from the trainer's loggers, its checkpoints and all but these callbacks."""
    # A progress bar's thread looks for the bar among the callbacks, so the bar stays, without its hooks.
    bars = [each for each in trainer.callbacks if is_a(each, "ProgressBar")]
    stand_ins = {
        "callbacks": [*(each for each in callbacks if each not in bars), *bars],
        "_loggers": [_SilentLogger(logger) for logger in trainer.loggers],
        "profiler": PassThroughProfiler(),
        "save_checkpoint": ignore,
        "should_stop": trainer.should_stop,
    }
    with ExitStack() as stack:
        stack.enter_context(swapped(trainer, **stand_ins))
        for bar in bars:
            stack.enter_context(swapped(bar, **_NO_HOOKS))
        for each in (trainer.lightning_module, *callbacks):
            stack.enter_context(swapped(each, log=ignore))
        yield


class TrainingLoop:
    """Reports the micro-batches of Lightning's training loop, and runs them again."""

    def __init__(self, trainer: Any, callbacks: list[Any], followers: list[Any]) -> None:
        """A micro-batch includes the hooks of `callbacks` inside the step, and then the
        `on_train_batch_end` of each of the `followers`."""
        self._trainer = trainer
        self._callbacks = callbacks
        self._followers = followers
        self._follow = [each.on_train_batch_end for each in followers]
        self._repeated: tuple[Any, ...] = ()  # The outputs, batch and index that the followers are given.
        self._stepped: bool | None = None  # None unless a micro-batch is waiting for its followers.
        self._module = module = trainer.lightning_module
        self.obstacle = missing_internal(trainer, TRAINING_INTERNALS, "Lightning")
        if "dataloader_iter" in inspect.signature(module.training_step).parameters:
            self.obstacle = "training_step takes dataloader_iter, so its batches cannot be recorded"
        if not self.obstacle:
            self._epoch = trainer.fit_loop.epoch_loop
            if module.automatic_optimization:
                self._optimization = self._epoch.automatic_optimization
                self._steps = self._optimization.optim_progress.optimizer.step
            else:
                self._optimization = self._epoch.manual_optimization
                self._steps = self._optimization.optim_step_progress
            self._run = self._optimization.run
            self._counters = attrgetter(*_COUNTERS)(trainer)

    @contextmanager
    def reporting(
        self, trunk: Trunk, begin: Callable[[Any, Any], None], end: Callable[[bool, Any], Any]
    ) -> Iterator[None]:
        """Have the loop call `begin` and `end` around each micro-batch.

        `begin` gets what `repeat` needs, and the batch as the hooks have left it. `end` is told whether an
        optimizer has stepped, and gives back the outputs that it is passed.
        """

        def run(*args: Any) -> Any:
            arguments, steps = args[-1], self._steps.total.completed
            position = self._position() if trunk.records else None
            begin((dict(arguments), args[1:-1], position), arguments["batch"])
            result = self._run(*args)
            trunk.pause()
            if self._followers:
                self._stepped = self._steps.total.completed != steps
                return result
            return end(self._steps.total.completed != steps, result)

        def follow(number: int, *args: Any) -> None:
            if self._stepped is None:  # Lightning has skipped this batch.
                self._follow[number](*args)
                return
            trunk.begin((None, number, self._position() if trunk.records else None), None, counts=False)
            self._follow[number](*args)
            trunk.pause()
            if number == len(self._followers) - 1:
                stepped, self._stepped = self._stepped, None
                end(stepped, None)

        with ExitStack() as stack:
            stack.enter_context(swapped(self._optimization, run=run))
            for number, follower in enumerate(self._followers):
                stack.enter_context(swapped(follower, on_train_batch_end=partial(follow, number)))
            yield

    def repeat(self, call: Any) -> None:
        """Run a micro-batch again, or else the hook of the follower that the call names."""
        trainer, (arguments, which, position) = self._trainer, call
        self._go_to(position)
        # Going back to the fork has put back the module's own `log`, so it is silenced again.
        with hidden(trainer, self._followers if arguments is None else self._callbacks):
            if arguments is None:
                self._follow[which](trainer, self._module, *self._repeated)
            else:
                # Only automatic optimization is given the optimizer and the batch's index.
                outputs = self._run(*trainer.optimizers[: len(which)], *which, OrderedDict(arguments))
                self._repeated = outputs, arguments["batch"], trainer.fit_loop.epoch_loop.batch_idx

    def forward(self, call: Any) -> None:
        with self._trainer.precision_plugin.train_step_context():
            self._module.training_step(*call[0].values())

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Hide a branch or an evaluation from Lightning, and put its counters back afterwards."""
        position = None if self.obstacle else self._position()
        try:
            with hidden(self._trainer, self._callbacks):
                yield
        finally:
            self._repeated = ()
            if position is not None:
                self._go_to(position)

    def _position(self) -> Any:
        counts = [tuple(vars(counter).values()) for counter in self._counters]
        return counts, self._epoch.batch_progress.is_last_batch, self._trainer.accumulate_grad_batches

    def _go_to(self, position: Any) -> None:
        counts, self._epoch.batch_progress.is_last_batch, self._trainer.accumulate_grad_batches = position
        for counter, values in zip(self._counters, counts, strict=True):
            vars(counter).update(zip(list(vars(counter)), values, strict=True))


class ValidationLoop:
    """A second copy of the validation loop of `fit`, with its own progress, results and loaders."""

    def __init__(self, trainer: Any) -> None:
        theirs = trainer.fit_loop.epoch_loop.val_loop
        self._trainer = trainer
        self._loop = type(theirs)(trainer, theirs._trainer_fn, theirs._stage, False, theirs.inference_mode)
        vars(self._loop).update({name: getattr(theirs, name) for name in _LOADED_DATA})

    @staticmethod
    def data_source(trainer: Any) -> Any:
        """The validation loaders, or the user's method that makes them."""
        source = trainer.fit_loop.epoch_loop.val_loop._data_source
        return getattr(source.instance, source.name, source.instance)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Put the trainer in its validating stage, with this loop and a copy of its tables of metrics."""
        trainer, loop = self._trainer, self._loop
        connector = copy.copy(trainer._logger_connector)
        vars(connector).update({name: dict(getattr(connector, name)) for name in _METRIC_TABLES})
        connector._first_loop_iter = connector._current_fx = None
        with (
            # The loop notes the time of its end, from which the trunk's next validation may be scheduled.
            swapped(trainer, _logger_connector=connector, _last_val_time=None),
            swapped(trainer.fit_loop.epoch_loop, val_loop=loop),
            swapped(trainer.state, stage=loop._stage),
            swapped(trainer.lightning_module, _current_fx_name=None),
            # The trunk will act on a SIGTERM after this step, which must not cost the step its point.
            swapped(trainer._signal_connector, received_sigterm=False),
        ):
            loop.setup_data()
            loop._combined_loader = copy.copy(loop._combined_loader)
            loop._combined_loader.flattened = list(map(_own_copy, loop._combined_loader.flattened))
            loop._combined_loader._iterator = None
            try:
                yield
            finally:
                loop.teardown()

    @property
    def loaders(self) -> list[Any]:
        return list(self._loop._combined_loader.flattened)

    def shorten(self, batches: int) -> None:
        """Run at most this many batches of each loader."""
        self._loop._max_batches = [min(each, batches) for each in self._loop._max_batches]

    def run(self, around_batch: Callable[[int, int], AbstractContextManager[Any]]) -> None:
        """`around_batch` gets the index of a loader and of a batch, and encloses that batch's hooks."""
        step = self._loop._evaluation_step

        def enclosed_step(batch: Any, batch_index: int, loader_index: int, *rest: Any) -> None:
            with around_batch(loader_index, batch_index):
                step(batch, batch_index, loader_index, *rest)

        with swapped(self._loop, _evaluation_step=enclosed_step):
            self._loop.run()


class _SilentLogger(DummyLogger):
    """Takes every call and logs nothing, but has the names and folders of the logger that it replaces."""

    def __init__(self, logger: Any) -> None:
        super().__init__()
        self._logger = logger

    name = property(attrgetter("_logger.name"))
    version = property(attrgetter("_logger.version"))
    root_dir = property(attrgetter("_logger.root_dir"))
    log_dir = property(attrgetter("_logger.log_dir"))
    save_dir = property(attrgetter("_logger.save_dir"))


def _own_copy(loader: Any) -> Any:
    """Copy a loader without its persistent workers, which go on serving the trunk's own validation."""
    if isinstance(loader, DataLoader):
        loader = copy.copy(loader)
        loader._iterator = None
    return loader
