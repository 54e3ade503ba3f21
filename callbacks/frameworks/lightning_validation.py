"""Run Lightning's own validation loop inside `fit`, and weight what it logs by tokens."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader

from sl_tracker.callbacks.core.evaluation import FrameworkValidation, Metrics, combine, read_numbers
from sl_tracker.callbacks.frameworks.lightning_internals import ValidationLoop, hidden
from sl_tracker.callbacks.frameworks.patching import swapped
from sl_tracker.callbacks.frameworks.validation_batches import (
    count_labels,
    drop_repeated_example,
    estimate_targets,
)
from sl_tracker.callbacks.state.batches import tensors_in
from sl_tracker.errors import InputError

_LOSS_NAMES = ("val_loss", "val/loss", "valid_loss", "validation_loss", "validation/loss", "loss")
# A name such as "loss/val" or "avg_eval_loss" says no more than "val_loss" does.
_PLAIN_WORDS = {"loss", "val", "valid", "validation", "eval", "dev", "avg", "mean", "epoch"}
_SANITY_BATCHES = 2
_COUNTS = ("tokens", "bytes")
Undo = Callable[[], AbstractContextManager[Any]]


class NoLoss(InputError):
    """The validation ran to its end, and none of its metrics is known to be the loss."""

    def __init__(self, names: list[str]) -> None:
        found = f"gave {', '.join(names)}, and none is known to be its loss" if names else "gave no loss"
        super().__init__(
            f'validation {found}; it must log "val_loss" or return its loss, or else pass evaluate='
        )
        self.names = names


class Validation(FrameworkValidation):
    """The `evaluate` of a Lightning run. It is called with the trunk set aside."""

    def __init__(self, trainer: Any, callbacks: list[Any], tokens_per_step: Any, undo: Undo) -> None:
        """Only `callbacks` see the validation. `undo` gives a context whose effects are all taken back."""
        self._trainer = trainer
        self._callbacks = callbacks
        self._tokens_per_step = tokens_per_step
        self._undo = undo

    def try_briefly(self) -> NoLoss | None:
        """Validate on a few batches, as Lightning's sanity check does, to see whether a loss comes out."""
        try:
            with self._undo():
                self(_SANITY_BATCHES)
        except NoLoss as error:
            return error
        except (Exception, SystemExit):
            pass  # The user's hooks may need the whole set, or a model that has begun to train.
        return None

    def __call__(self, most_batches: int | None = None) -> dict[str, Any] | None:
        trainer, loop = self._trainer, ValidationLoop(self._trainer)
        with hidden(trainer, self._callbacks), loop.in_place():
            if most_batches:
                loop.shorten(most_batches)
            fillers = [drop_repeated_example(x) if isinstance(x, DataLoader) else None for x in loop.loaders]
            observer = _Observer(trainer, self._tokens_per_step, fillers, self._undo)
            observer.watch(loop)
            sets, overall = observer.results()
            names = _loader_names(trainer.val_dataloaders, len(sets))
        if len(sets) == 1:
            result: dict[str, Any] = _name_loss(sets[0] | overall)
        else:
            sets = list(map(_name_loss, sets))
            # What was logged at the end of the epoch has no count of its own to weight the ranks by.
            overall = _name_loss({"tokens": sets[0]["tokens"]} | overall, rivals=sets[0])
            result = overall | dict(zip(names, sets, strict=True))
        if "loss" in result or "loss" in result.get(names[0], ()):
            return result
        if trainer.is_global_zero:
            raise NoLoss([name for name in sets[0] | overall if name not in _COUNTS])
        return None  # The loss may be logged on the first rank alone.


@dataclass
class _Batch:
    """What one validation batch gave."""

    is_filler: bool
    means: Metrics = field(default_factory=dict)
    labels: float | None = None
    estimate: float = 1.0  # In proportion to its targets.
    rows: int = 0
    batch_size: float = 0  # As it was passed to `log`.


class _Observer:
    """Notes what the hooks of one validation log and return, while Lightning gets all of it as usual."""

    def __init__(self, trainer: Any, tokens_per_step: Any, fillers: list[int | None], undo: Undo) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._tokens_per_step = tokens_per_step
        self._fillers = fillers
        self._undo = undo
        self._step = trainer.strategy.validation_step
        self._batches: dict[int, list[_Batch]] = defaultdict(list)
        self._loader: int | None = None  # None is for the hooks outside the batches.
        # The names of the metrics that Lightning reduces in another way than by a mean over batches.
        self._reduced: dict[int | None, set[str]] = defaultdict(set)
        self._logged: set[str] = set()
        self._earlier = dict(trainer.callback_metrics)

    def watch(self, loop: ValidationLoop) -> None:
        with swapped(self._trainer.strategy, validation_step=self._validation_step), self._logging():
            loop.run(self._around_batch)

    def results(self) -> tuple[list[Metrics], Metrics]:
        """The metrics of each loader, and those that were logged outside the batches."""
        table = self._trainer.callback_metrics
        # Some hooks write their loss straight into the trainer's table.
        written = {name for name in _LOSS_NAMES if table.get(name) is not self._earlier.get(name)}
        self._reduced[None] |= written - self._logged

        def reduced(loader: int | None) -> Metrics:
            names = sorted(self._reduced[loader])
            return read_numbers({n: table.get(f"{n}/dataloader_idx_{loader}", table.get(n)) for n in names})

        sets = [reduced(index) | _weigh(self._batches[index]) for index in range(len(self._fillers))]
        return sets, reduced(None)

    @contextmanager
    def _logging(self) -> Iterator[None]:
        # A compiled `validation_step` must not trace the noting of its metrics.
        log = torch.compiler.disable(self._log)  # type: ignore[no-untyped-call]
        with ExitStack() as stack:
            for each in (self._module, *self._trainer.callbacks):
                stack.enter_context(swapped(each, log=log))
            yield

    @contextmanager
    def _around_batch(self, loader: int, index: int) -> Iterator[None]:
        is_filler = index == self._fillers[loader]
        self._batches[loader].append(_Batch(is_filler))
        self._loader, callbacks = loader, self._trainer.callbacks
        # A filler runs like any batch, for the sake of the other ranks, and then metrics and lists forget it.
        with self._undo() if is_filler else nullcontext(), hidden(self._trainer, callbacks), self._logging():
            yield
        self._loader = None

    def _validation_step(self, batch: Any, *rest: Any) -> Any:
        assert self._loader is not None
        noted = self._batches[self._loader][-1]
        noted.labels = count_labels(batch)
        if noted.labels is None:
            # Only the first loader's batches are sure to look like those that `tokens_per_step` is for.
            noted.estimate = estimate_targets(batch, None if self._loader else self._tokens_per_step)
            noted.rows = next((len(each) for each in tensors_in(batch) if each.dim()), 0)
        returned = self._step(batch, *rest)
        noted.means |= read_numbers(returned)
        return returned

    def _log(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        noted = None if self._loader is None else self._batches[self._loader][-1]
        self._logged.add(name)
        is_metric = isinstance(value, torch.nn.Module)
        reduction = options.get("reduce_fx", "mean")
        is_mean = getattr(reduction, "__name__", reduction) in ("mean", "avg")
        if noted is None or is_metric or not (is_mean or name in _COUNTS):
            self._reduced[self._loader].add(name)
        else:
            noted.means |= read_numbers({name: value})
            noted.batch_size = max(noted.batch_size, float(options.get("batch_size") or 0))
        if noted is not None and noted.is_filler and not is_metric:
            options["batch_size"] = 0
            value = value * 0 if getattr(reduction, "__name__", reduction) == "sum" else value
        type(self._module).log(self._module, name, value, *args, **options)


def _weigh(batches: list[_Batch]) -> Metrics:
    """Combine the batches of one loader, each weighted by the best count of its targets that is known."""
    real = [batch for batch in batches if not batch.is_filler]
    # A `batch_size` above the number of rows is how Lightning's users state the tokens of a batch.
    stated = max((batch.batch_size for batch in real), default=0) > max((b.rows for b in real), default=0)

    def targets(batch: _Batch) -> float:
        if batch.labels is not None:
            return batch.labels
        return batch.batch_size if stated else batch.estimate

    whole = combine({"tokens": targets(batch)} | batch.means for batch in real)
    if not all("tokens" in batch.means or batch.labels is not None for batch in real):
        whole.pop("bytes", None)  # Bits per byte need the true number of tokens, and not an estimate.
    return {"tokens": 0.0} | whole


def loss_among(names: Iterable[str]) -> str | None:
    """The name that says that its metric is the validation loss, if there is one."""
    words = {name: set(re.split(r"[\W_]+", name.lower())) for name in names}
    plain = [name for name, each in words.items() if "loss" in each and each <= _PLAIN_WORDS]
    return next((name for name in _LOSS_NAMES if name in words), plain[0] if len(plain) == 1 else None)


def _name_loss(metrics: Metrics, rivals: Iterable[str] = ()) -> Metrics:
    """Rename the validation loss to "loss". A name such as "ce_loss" will do only if it has no rival."""
    name = loss_among(metrics)
    candidates = [each for each in (*metrics, *rivals) if each not in _COUNTS]
    if name is None and len(candidates) == 1:
        name = next((each for each in metrics if each.endswith("loss")), None)
    if name is None:
        return metrics
    return {key: value for key, value in metrics.items() if key != name} | {"loss": metrics[name]}


def _loader_names(loaders: Any, count: int) -> list[str]:
    if isinstance(loaders, Mapping) and len(loaders) == count:
        return list(map(str, loaders))
    return [f"dataloader_idx_{index}" for index in range(count)]
