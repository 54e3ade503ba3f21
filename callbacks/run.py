"""The front end for a plain PyTorch loop."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer

from sl_tracker.callbacks.core.checkpoints import load_fork, read_fork
from sl_tracker.callbacks.core.evaluation import judge, read_metrics
from sl_tracker.callbacks.core.preflight import steps_taken
from sl_tracker.callbacks.core.training import Training
from sl_tracker.callbacks.core.trunk import Trunk
from sl_tracker.callbacks.counting.meter import Position
from sl_tracker.callbacks.settings import Folder, Settings, Size, read_size
from sl_tracker.errors import InputError
from sl_tracker.tracking.spool.recorder import Point


class ScalingRun:
    """Logs a training run to MLflow, and gets an annealed point for each token budget from it.

        with ScalingRun(model, optimizer, train_step, experiment="ladder", evaluate=validation_loss,
                        tokens_per_step=batch_size * context, budgets=["100M", "200M"]) as run:
            for batch in batches:
                run.step(batch)

    `fork` makes this the decay job of a fork that another run left in its `fork_dir`. The other keywords
    are the fields of `Settings`.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: Optimizer | Sequence[Optimizer],
        train_step: Callable[[Any], Any] | None = None,
        *,
        fork: Folder | None = None,
        **keywords: Any,
    ) -> None:
        settings = Settings.of(keywords)
        if train_step is not None and not callable(train_step):
            raise InputError(f"train_step must be a function of one batch, not {train_step!r:.80}")
        self._train_step = train_step
        training = Training(
            model=nn.ModuleList(model) if isinstance(model, list | tuple) else model,  # type: ignore[arg-type]
            optimizers=list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer],  # type: ignore[list-item]
            evaluate=settings.evaluate,
            repeat=train_step,
            state=settings.state,
            functions={} if train_step is None else {"train_step": train_step},
        )
        fixed = settings.tokens_per_step is not None and not callable(settings.tokens_per_step)
        self._trunk = (
            Trunk(training, settings, fixed) if fork is None else _decay_job(training, settings, fixed, fork)
        )
        if train_step is None:
            self._trunk.counter.watch([training.model])

    def step(self, batch: Any = None) -> Any:
        """Call `train_step(batch)` and return its result; a branch that is due runs before that."""
        trunk = self._started()
        try:
            trunk.begin(batch, batch)
            result = None if self._train_step is None else self._train_step(batch)
        except BaseException:
            trunk.abandon()
            raise
        trunk.pause()
        trunk.end()
        return result

    def evaluate(self) -> dict[str, float]:
        """Evaluate the trunk now and log it, leaving its random numbers, modes and buffers untouched."""
        return {"loss": math.nan, **self._started().evaluate().metrics}

    def log_point(self, loss: Any, *, tokens: Size | None = None, flops: Size | None = None) -> None:
        """Record a final loss, or a dict of metrics with one, that was reached by any full schedule."""
        result = judge(read_metrics(loss))
        trunk = self._started()
        count = self.tokens if tokens is None else round(read_size("tokens", tokens))
        if not count:
            raise InputError("no step has been counted, so log_point needs tokens=")
        each = self.flops / self.tokens if self.tokens else trunk.counter.guess_per_token()
        spent = count * each if flops is None else read_size("flops", flops)
        trunk.history.settle()
        trunk.run_log.describe(trunk.counter.flops_facts())
        trunk.run_log.point(count, (self.steps, count, spent), result)

    @property
    def steps(self) -> int:
        return (self._trunk.replayer.position or self._trunk.meter.position)[0]

    @property
    def tokens(self) -> int:
        """Seen by the trunk, over all data-parallel ranks."""
        return self._settled()[1]

    @property
    def flops(self) -> float:
        return self._settled()[2]

    @property
    def params(self) -> int:
        """The N of this run's points: all parameters, or the active ones of a mixture of experts."""
        return self._trunk.run_log.params

    @property
    def points(self) -> list[Point]:
        """Those that this process has recorded, by budget; one with a `problem` is not annealed."""
        return self._trunk.run_log.points

    @property
    def done(self) -> bool:
        """Whether there are budgets, and none of them is still ahead."""
        return bool(self._trunk.settings.token_budgets) and not self._trunk.branches.unfinished

    @property
    def in_branch(self) -> bool:
        """For a step function that prints or logs, and should not do so twice."""
        return self._trunk.replayer.in_branch

    def state_dict(self) -> dict[str, Any]:
        """The counters, the MLflow run and this rank's open branches, to be saved with the model."""
        return self._trunk.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._trunk.load_state_dict(state)

    def close(self) -> None:
        """Evaluate the trunk once more and wait, ten seconds at most, for the records to reach MLflow."""
        self._trunk.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, _: object, __: TracebackType | None) -> None:
        self._trunk.close(failed=kind is not None)

    def _settled(self) -> Position:
        """A step that reads the counters finds the same values when it is replayed."""
        self._trunk.meter.settle()
        return self._trunk.replayer.position or self._trunk.meter.position

    def _started(self) -> Trunk:
        """Starting late lets `load_state_dict` come before or after the `with`."""
        trunk = self._trunk
        if trunk.closed:
            raise InputError("this run is closed; make a new ScalingRun and give it this one's state_dict()")
        if trunk.replayer.in_branch:
            raise InputError(
                "train_step and evaluate must not call the run's own methods; call them in the loop"
            )
        if not trunk.started:
            taken = steps_taken(trunk.rates.optimizers[0])
            if taken > (self._train_step is None) and not trunk.meter.steps:
                trunk.run_log.warn(
                    f"the optimizer has already taken {taken} steps, whose tokens are not counted; "
                    "when resuming, restore this run too with load_state_dict()"
                )
            trunk.start()
        return trunk


def _decay_job(training: Training, settings: Settings, fixed: bool, folder: Folder) -> Trunk:
    """A run that starts at the fork, decays its one budget in place and adds the point to the trunk's run."""
    saved = read_fork(folder)
    decay = {"budgets": [saved["budget"]], "decay": saved["decay"], "decay_shape": saved["shape"]}
    trunk = Trunk(training, replace(settings, **decay, decay_last=True, fork_dir=None), fixed)
    trunk.run_log.logs_trunk = False
    saved["trunk"][0]["identity"]["ends_run"] = 0
    load_fork(training, folder, saved["ranks"], trunk.ranks)
    trunk.load_state_dict(saved)
    return trunk
