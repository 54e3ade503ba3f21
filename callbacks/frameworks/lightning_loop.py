"""All that is known here of Lightning's private training loop."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from sl_tracker.callbacks.frameworks.adapter import ignore, lacking, swapped

_LOOP = "fit_loop.epoch_loop"
# These drive accumulation, `global_step` and `current_epoch`.
_COUNTERS = tuple(
    f"{progress}.{part}"
    for progress in (
        "fit_loop.epoch_progress",
        f"{_LOOP}.batch_progress",
        f"{_LOOP}.automatic_optimization.optim_progress.optimizer.step",
        f"{_LOOP}.automatic_optimization.optim_progress.optimizer.zero_grad",
        f"{_LOOP}.manual_optimization.optim_step_progress",
    )
    for part in ("total", "current")
)
INTERNALS = (
    *_COUNTERS,
    f"{_LOOP}.batch_progress.is_last_batch",
    f"{_LOOP}.automatic_optimization.run",
    f"{_LOOP}.manual_optimization.run",
)
# The module's methods that run inside one training step.
STEP_HOOKS = (
    "training_step",
    "backward",
    "optimizer_step",
    "optimizer_zero_grad",
    "configure_gradient_clipping",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_before_zero_grad",
)


class Loop:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._module = module = trainer.lightning_module
        self.obstacle = lacking(trainer, INTERNALS, "this Lightning")
        if "dataloader_iter" in inspect.signature(module.training_step).parameters:
            self.obstacle = "training_step takes dataloader_iter, and so fetches its own data"
        if not self.obstacle:
            self._epoch = trainer.fit_loop.epoch_loop
            kind = "automatic" if module.automatic_optimization else "manual"
            self._optimization = getattr(self._epoch, f"{kind}_optimization")
            self._run = self._optimization.run
            self._counters = attrgetter(*_COUNTERS)(trainer)

    def tapped(
        self, before: Callable[[Any, Any], None], after: Callable[[], None], wanted: Callable[[], bool]
    ) -> Any:
        """A context in which the loop reports each micro-batch, after all hooks have had their say."""

        def run(*args: Any) -> Any:
            arguments = args[-1]
            place = self._place() if wanted() else None
            before((dict(arguments), args[1:-1], place), arguments["batch"])
            result = self._run(*args)
            after()
            return result

        return swapped(self._optimization, run=run)

    def repeat(self, call: Any) -> None:
        arguments, index, place = call
        self._go_to(place)
        self._run(*self._trainer.optimizers[: len(index)], *index, OrderedDict(arguments))

    def forward(self, call: Any) -> None:
        with self._trainer.precision_plugin.train_step_context():
            self._module.training_step(*call[0].values())

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Else epoch means would absorb a branch's losses, hooks fire again, and a branch stop the trunk."""
        place = None if self.obstacle else self._place()
        try:
            with (
                swapped(self._trainer, callbacks=[], should_stop=self._trainer.should_stop),
                swapped(self._module, log=ignore),
            ):
                yield
        finally:
            if place is not None:
                self._go_to(place)

    def _place(self) -> Any:
        counts = [tuple(vars(counter).values()) for counter in self._counters]
        return counts, self._epoch.batch_progress.is_last_batch, self._trainer.accumulate_grad_batches

    def _go_to(self, place: Any) -> None:
        counts, self._epoch.batch_progress.is_last_batch, self._trainer.accumulate_grad_batches = place
        for counter, values in zip(self._counters, counts, strict=True):
            vars(counter).update(zip(list(vars(counter)), values, strict=True))
