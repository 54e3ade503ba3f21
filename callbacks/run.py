"""The front end for a plain PyTorch loop."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from types import TracebackType
from typing import Any, Self, TypeVar

from torch import nn
from torch.optim import Optimizer

from sl_tracker.callbacks.core.evaluation import Result, judge, read_metrics
from sl_tracker.callbacks.core.training import Training
from sl_tracker.callbacks.counting.meter import Position
from sl_tracker.callbacks.replay.recorded_iterator import RecordedIterator
from sl_tracker.callbacks.settings import DEFAULT_DECAY, Folder, Settings, Size, read_size
from sl_tracker.callbacks.state.batches import tensors_in
from sl_tracker.callbacks.trunk.checkpoints import load_fork, read_fork
from sl_tracker.callbacks.trunk.job_checkpoint import CatchUp, save_checkpoint
from sl_tracker.callbacks.trunk.job_control import JobControl, JobOver
from sl_tracker.callbacks.trunk.trunk import Trunk
from sl_tracker.design.jobs import Job
from sl_tracker.errors import InputError
from sl_tracker.points.schedules import DECAY_SHAPES
from sl_tracker.tracking.spool.recorder import Point

T = TypeVar("T")
# This is recorded in place of an iterator passed to `step`, whose items are recorded as they are drawn.
_ITERATOR = "sl_tracker: the step's iterator"


class ScalingRun:
    """Logs a training run to MLflow, and gets an annealed point for each token budget from it.

    The run itself, the trunk, keeps a constant learning rate. For each budget its last steps are repeated
    with a decaying rate, in a branch that leaves the trunk as it was. Sizes may be numbers or text such as
    "100M".

    Args:
        model: The model, or a list of its parts on this process, such as pipeline stages.
        optimizer: An optimizer, a list of them, or an object that holds some.
        train_step: Does one whole optimizer step. It takes the batch, or nothing if it draws its own from
            an iterator that `recorded` gave. Without it the run only logs.
        job: The job that `sl_tracker.run_study` has passed to your function. By default it is that of this
            process's environment, if a study has started it. It sets the warm-up and the learning rate,
            and gives the budgets, the batch size and the place in MLflow unless other keywords do.
        experiment: The MLflow experiment.
        tracking_uri: The MLflow store. By default it is MLflow's own default, or that of a loaded state.
        run_id: An MLflow run to join. By default the active run is joined, or else a new one is made.
        name: The run's name.
        study: Names the runs that share one law.
        data: Names the training data. Runs that differ in it are never pooled.
        tokenizer: Names the tokenizer, likewise.
        validation_set: Names the validation set, likewise.
        unique_tokens: The size of the corpus, so that points from repeated data are known.
        inputs: Numbers to record with each point, for a law in them: `{"weight_decay": 0.1}`.
        seed: The seed to record. It is not set.
        tokens_per_step: This process's tokens in one step, or a function that counts them in a batch. By
            default they are counted in a batch's `attention_mask` or `input_ids`.
        tokens_seen: The tokens that the model was trained on before this run, when no state is loaded.
        unit: What is counted, if not tokens, such as "images".
        active_params: The parameters that one token passes through, in place of the run's own count.
        flops_per_token: The training FLOPs of one token, in place of the run's own count.
        peak_flops: One device's peak FLOPs a second, for MFU.
        data_group: The data-parallel process group, when some ranks share a batch.
        evaluate: Returns the validation loss, or a dict of metrics that has "loss".
        evaluate_every: The steps between evaluations of the trunk. By default they grow ever rarer.
        log_every: The steps between logs of tokens, FLOPs, rates and speed.
        budgets: The total tokens of each point, its decay included.
        decay: The share of a budget over which the rate decays.
        decay_shape: "sqrt", "linear" or "cosine", or a function from the decay's progress, between 0 and 1,
            to the share of the rate.
        decay_floor: The share of the rate at which a decay ends.
        on_decay: Called with the decay's progress before each update of a decay, to set what else follows
            it, such as momentum. Its changes to `param_groups` last for that update.
        decay_last: Decay the last budget in the trunk itself, so that training ends on an annealed model.
            This is the default for a job.
        state: Objects that the step changes but that its code does not name.
        snapshot_dir: A folder for snapshots and recorded batches, in place of host memory.
        weights_dir: A folder for each point's weights.
        fork_dir: A folder for checkpoints that separate jobs decay, in place of branches.
        fork: One of those checkpoints. It makes this run the job that decays it.

    Raises:
        InputError: An argument is not valid.

    Example:
        >>> with ScalingRun(model, optimizer, train_step, experiment="ladder", evaluate=validation_loss,
        ...                 tokens_per_step=batch_size * context, budgets=["100M", "200M"]) as run:
        ...     while not run.done:
        ...         run.step(next(batches))
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: Optimizer | Sequence[Optimizer] | object,
        train_step: Callable[[Any], Any] | Callable[[], Any] | None = None,
        *,
        job: Job | None = None,
        experiment: str | None = None,
        tracking_uri: str | None = None,
        run_id: str | None = None,
        name: str | None = None,
        study: str | None = None,
        data: str | None = None,
        tokenizer: str | None = None,
        validation_set: str | None = None,
        unique_tokens: Size | None = None,
        inputs: Mapping[str, float] | None = None,
        seed: int | None = None,
        tokens_per_step: Size | Callable[[Any], Any] | None = None,
        tokens_seen: Size | None = None,
        unit: str = "tokens",
        active_params: Size | None = None,
        flops_per_token: Size | None = None,
        peak_flops: Size | None = None,
        data_group: Any = None,
        evaluate: Callable[[], Any] | None = None,
        evaluate_every: int | None = None,
        log_every: int = 10,
        budgets: Sequence[Size] = (),
        decay: float = DEFAULT_DECAY,
        decay_shape: str | Callable[[float], float] = "sqrt",
        decay_floor: float = 0.0,
        on_decay: Callable[[float], Any] | None = None,
        decay_last: bool | None = None,
        state: Sequence[Any] = (),
        snapshot_dir: Folder | None = None,
        weights_dir: Folder | None = None,
        fork_dir: Folder | None = None,
        fork: Folder | None = None,
    ) -> None:
        given = locals()
        settings = Settings(**{each.name: given[each.name] for each in fields(Settings)}).with_job()
        if train_step is not None and not callable(train_step):
            raise InputError(f"train_step must be a function of one batch, not {train_step!r:.80}")
        self._train_step: Any = train_step
        self._takes_batch = train_step is None or _takes_an_argument(train_step)
        self._has_recorded = self._draws_batches = False
        training = Training(
            model=_as_one_module(model),
            optimizers=list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer],
            evaluate=evaluate,
            repeat=None if train_step is None else self._repeat,
            state=state,
            functions={} if train_step is None else {"train_step": train_step},
        )
        self._fixed = bool(settings.size_of_step)
        if fork is None:
            self._trunk = Trunk(training, settings, self._fixed)
        else:
            self._trunk = _decay_job(training, settings, self._fixed, fork)
        if train_step is None:
            self._trunk.counter.watch([training.model])
        folder = self._trunk.job and self._trunk.job.checkpoint_dir
        self._catch_up = CatchUp.find(self._trunk, folder) if folder else None

    def step(self, batch: Any = None) -> Any:
        """Take one training step, and then run any branch or evaluation that is due.

        Args:
            batch: What `train_step` is given. If it is an iterator, the step may draw its batches from it.

        Returns:
            What `train_step` returned on the trunk.

        Raises:
            InputError: In the first steps, if the step cannot be replayed or counted. The message says what
                to change, and the model is as the steps so far have left it.

        Example:
            >>> loss = run.step(batch)
        """
        if (catch_up := self._catch_up) is not None:
            result = catch_up.step()
            self._catch_up = None if catch_up.is_done else catch_up
            return result
        trunk = self._started()
        call, counted = batch, batch
        if isinstance(batch, Iterator):
            call, counted = _ITERATOR, None
            batch = batch if isinstance(batch, RecordedIterator) else RecordedIterator(batch, self._draw)
        # A step that draws its batches is counted as it draws them.
        draws = call is _ITERATOR or (self._has_recorded and next(tensors_in(batch), None) is None)
        try:
            trunk.begin(call, counted, counts=self._fixed or not draws)
            result = None if self._train_step is None else self._call(batch)
        except BaseException:
            trunk.abandon()
            raise
        trunk.pause()
        result = trunk.end(result)
        if trunk.job and trunk.job.wants_checkpoint:
            self._save_checkpoint(trunk.job, result)
        return result

    def recorded(self, batches: Iterable[T]) -> Iterator[T]:
        """Wrap an iterator, so that the step may draw its own batches from it.

        A branch is given the items that the trunk's steps drew, and never touches the iterator itself. The
        loop may draw from it too.

        Args:
            batches: An iterator, or anything that gives one, such as a `DataLoader`.

        Returns:
            An iterator over the same items.

        Example:
            >>> batches = run.recorded(loader)  # train_step calls next(batches)
            >>> run.step()
        """
        self._has_recorded = True
        return batches if isinstance(batches, RecordedIterator) else RecordedIterator(batches, self._draw)

    def evaluate(self) -> dict[str, float]:
        """Evaluate the trunk now and log the result. Whatever `evaluate` changes is undone.

        Returns:
            The metrics, over all ranks. The loss is NaN if the evaluation failed.

        Raises:
            InputError: The run has no `evaluate`, or is closed.

        Example:
            >>> print(run.evaluate()["loss"])
        """
        if self._catch_up is not None:  # The model is not yet the one that this step had.
            return {"loss": math.nan}
        return {"loss": math.nan, **self._started().evaluate().metrics}

    def log_point(self, loss: Any, *, tokens: Size | None = None, flops: Size | None = None) -> None:
        """Record the final loss of a run whose own schedule has annealed it.

        Args:
            loss: The validation loss, or a dict of metrics that has "loss".
            tokens: The tokens trained on. By default they are those that the run has counted.
            flops: The training FLOPs. By default they follow from the tokens.

        Raises:
            InputError: `loss` holds no loss, or no step has been counted and `tokens` is not given.

        Example:
            >>> run.log_point(validation_loss())
        """
        result = judge(read_metrics(loss))
        trunk = self._started()
        count = self.tokens if tokens is None else round(read_size("tokens", tokens))
        if not count:
            raise InputError("no step has been counted, so log_point needs tokens=")
        if tokens is None:
            trunk.token_history.check(wait=True)
            result = Result(result.metrics, result.problem or trunk.token_history.problem)
        trunk.run_log.describe(trunk.counter.flops_facts())
        each = self.flops / self.tokens if self.flops else trunk.counter.guess_per_token()
        spent = count * each if flops is None else read_size("flops", flops)
        trunk.history.settle()
        trunk.run_log.describe(trunk.counter.flops_facts())
        trunk.run_log.point(count, (self.steps, count, spent), result)

    @property
    def steps(self) -> int:
        """The steps that the trunk has taken."""
        return self._position()[0]

    @property
    def tokens(self) -> int:
        """The tokens that the trunk has seen, over all data-parallel ranks."""
        self._trunk.meter.settle()
        return self._position()[1]

    @property
    def flops(self) -> float:
        """The training FLOPs of the trunk, over all ranks."""
        self._trunk.meter.settle()
        return self._position()[2]

    @property
    def params(self) -> int:
        """The N of this run's points: all parameters, or the active ones of a mixture of experts."""
        return self._trunk.run_log.params

    @property
    def points(self) -> list[Point]:
        """The points that this process has recorded, by budget. Fits leave out one that has a `problem`."""
        return self._trunk.run_log.points

    @property
    def done(self) -> bool:
        """Whether the run has budgets, and none of them is still ahead."""
        return bool(self._trunk.settings.token_budgets) and not self._trunk.branches.unfinished

    @property
    def in_branch(self) -> bool:
        """Whether the step is being repeated. A step that prints or logs can check this, to do so once."""
        return self._trunk.branches.replayer.branch is not None

    @property
    def decay_progress(self) -> float:
        """How much of a decay is done when this step begins, from 0 to 1. It is 0 outside a decay."""
        return self._trunk.rates.progress or 0.0

    def state_dict(self) -> dict[str, Any]:
        """The counters, the MLflow run, its finished points and this rank's open windows.

        Returns:
            Plain values and tensors, to be saved with the model. `torch.load` opens them by default.

        Example:
            >>> torch.save({"model": model.state_dict(), "run": run.state_dict()}, "checkpoint.pt")
        """
        return self._trunk.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue a saved run, before the first step.

        If this run was given another name, study, experiment, data or decay than the saved one, it becomes a
        new MLflow run that names the saved one as its parent.

        Args:
            state: What `state_dict` gave.

        Raises:
            InputError: The state is damaged, is from a newer release, or comes after the first step.

        Example:
            >>> run.load_state_dict(torch.load("checkpoint.pt")["run"])
        """
        self._catch_up = None  # A loop that has checkpoints of its own resumes from those.
        self._trunk.load_state_dict(state)

    def close(self) -> None:
        """Evaluate the trunk once more, and wait up to ten seconds for the records to reach MLflow.

        Leaving a `with` block does this too.
        """
        self._trunk.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, _: object, __: TracebackType | None) -> bool:
        self._trunk.close(failed=kind not in (None, JobOver))
        return kind is JobOver

    def _save_checkpoint(self, job: JobControl, result: Any) -> None:
        folder = job.checkpoint_dir
        # Passing over a step would not move an iterator that the step itself draws from.
        can_resume = self._train_step is not None and not self._draws_batches
        job.finish_checkpoint(bool(folder and can_resume and save_checkpoint(self._trunk, folder, result)))

    def _call(self, batch: Any) -> Any:
        return self._train_step(batch) if self._takes_batch else self._train_step()

    def _repeat(self, call: Any) -> None:
        is_iterator = type(call) is str and call == _ITERATOR
        self._call(RecordedIterator((), self._draw) if is_iterator else call)

    def _draw(self, source: Callable[[], T]) -> T:
        trunk = self._trunk
        if trunk.branches.replayer.branch is not None:
            return trunk.branches.replayer.branch.draw()  # type: ignore[no-any-return]
        if trunk.training.is_aside:
            raise InputError("evaluate must not take the step's batches; give it an iterator of its own")
        self._draws_batches |= trunk.rates.in_step
        return trunk.draw(source) if trunk.rates.in_step else source()

    def _position(self) -> Position:
        """A step that reads the counters finds the same values when it is repeated."""
        if self._catch_up is not None:
            return self._catch_up.position
        branch = self._trunk.branches.replayer.branch
        return (branch.position if branch else None) or self._trunk.meter.position

    def _started(self) -> Trunk:
        """Starting late lets `load_state_dict` come before or after the `with`."""
        trunk = self._trunk
        if trunk.closed:
            raise InputError("this run is closed; make a new ScalingRun and give it this one's state_dict()")
        if trunk.training.is_aside:
            raise InputError(
                "train_step and evaluate must not call the run's own methods; call them in the loop"
            )
        if not trunk.started:
            trunk.start()
        return trunk


def _as_one_module(model: Any) -> Any:
    is_list = isinstance(model, list | tuple) and all(isinstance(each, nn.Module) for each in model)
    return nn.ModuleList(model) if is_list else model


def _takes_an_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # Python cannot tell for some built-in functions
        pass
    return True


def _decay_job(training: Training, settings: Settings, fixed: bool, folder: Folder) -> Trunk:
    """A run that starts at the fork and decays its one budget in place.

    Its point goes to the trunk's run, unless it was given another name or recipe.
    """
    saved = read_fork(folder)
    shape, floor = settings.decay_shape, settings.decay_floor or saved.get("floor", 0.0)
    shape = saved["shape"] if shape == Settings.decay_shape else shape
    if isinstance(shape, str) and shape not in DECAY_SHAPES:
        raise InputError("the trunk's decay_shape was a function, which a fork cannot hold; pass it again")
    decay = {
        "budgets": [saved["budget"]],
        "decay": saved["decay"],
        "decay_shape": shape,
        "decay_floor": floor,
    }
    trunk = Trunk(training, replace(settings, **decay, decay_last=True, fork_dir=None), fixed)
    trunk.run_log.logs_trunk = False
    load_fork(training, folder, saved["ranks"], trunk.ranks)
    trunk.load_state_dict(saved)
    if trunk.run_log.identity:
        trunk.run_log.identity["ends_run"] = 0
    return trunk
