"""The learning rates that optimizers really use: watched on the trunk, and scaled in a decay.

Both happen in hooks around `optimizer.step`, so it does not matter who sets a rate, or where.
"""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sl_tracker.callbacks.core.training import Training
from sl_tracker.callbacks.state.checksums import has_values
from sl_tracker.callbacks.torch_internals import has_step_hooks, local, norms_of, run_first

Rate = float | Tensor
Used = dict[int, list[Rate]]  # the rate of each parameter group, by the optimizer's number
_SAME = 1e-6
_STEPS_AT_A_PEAK = 2


@dataclass
class _Update:
    """One call of `optimizer.step` that is under way, with its rates scaled."""

    optimizer: Optimizer
    own: list[Rate] = field(default_factory=list)  # the rates that were there, to be put back
    base: list[Rate] = field(default_factory=list)  # the rates before the decay
    written: list[Rate] = field(default_factory=list)
    settings: list[tuple[dict[str, Any], dict[str, Any]]] = field(default_factory=list)  # before `on_decay`


class Rates:
    """Every optimizer that steps is scaled, also one inside another, and each rate exactly once."""

    def __init__(self, training: Training) -> None:
        self.optimizers: list[Optimizer] = []
        self.factor = 1.0
        self.progress: float | None = None  # of the decay, if this step is part of one
        self.used: Used = {}  # on this step, before the factor
        self.on_device = False  # whether a rate is a tensor on a GPU
        self.in_step = False
        self.keeps_norms = False
        # The norms of the "gradients" and of the optimizer's "moments", after this step's first update.
        self.norms: dict[str, Tensor] | None = None
        self.overridden = ""  # the problem, if an optimizer has put its own rate in place of a scaled one
        self.stepped: list[Optimizer] = []  # in the branch that is running
        # How often each optimizer has updated the trunk: in all, and inside the run's steps.
        self.updates: Counter[int] = Counter()
        self.updates_in_steps: Counter[int] = Counter()
        self._training = training
        self._recorded: Used = {}
        self._latest: Used = {}
        self._under_way: list[_Update] = []
        self._numbers: dict[int, int] = {}  # by the optimizer's id
        self._hooks: dict[int, list[Any]] = {}
        self._strangers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.add(training.updaters())

    def add(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            if id(optimizer) not in self._numbers and has_step_hooks(optimizer):
                self.optimizers.append(optimizer)
                self._hook(len(self.optimizers) - 1)

    def watch_for_others(self) -> None:
        """Notice optimizers that step without having been found, such as one that is made later."""
        notice = weakref.WeakMethod(self._notice)

        def hook(optimizer: Optimizer, *_: Any) -> None:
            if (method := notice()) is not None:
                method(optimizer)

        handle = register_optimizer_step_pre_hook(_untraced(hook))
        self._hooks[-1] = [handle]
        weakref.finalize(self, handle.remove)

    def reset(self, factor: float, recorded: Used | None = None, progress: float | None = None) -> None:
        """Get ready for one step. With `recorded`, those rates are scaled in place of the optimizers' own."""
        while self._under_way:  # an optimizer's step has raised
            self._unscale(self._under_way.pop())
        self.factor, self.progress, self._recorded = factor, progress, recorded or {}
        self.used, self.norms = {}, None

    @contextmanager
    def kept(self) -> Iterator[None]:
        """A branch runs inside, and leaves no trace here."""
        names = (
            "factor",
            "progress",
            "used",
            "in_step",
            "keeps_norms",
            "overridden",
            "_recorded",
            "_latest",
        )
        before = {name: getattr(self, name) for name in names}
        self.overridden, self._latest = "", dict(self._latest)
        try:
            yield
        finally:
            vars(self).update(before)
            self.stepped = []

    def close(self) -> None:
        for hooks in self._hooks.values():
            for hook in hooks:
                hook.remove()

    def _hook(self, number: int) -> None:
        optimizer = self.optimizers[number]
        self._numbers[id(optimizer)] = number
        before = optimizer.register_step_pre_hook(_untraced(self._before))
        after = optimizer.register_step_post_hook(_untraced(self._after))
        run_first(optimizer, after)  # another hook may step a scheduler, which must see the unscaled rate
        self._hooks[number] = [before, after]

    def _notice(self, optimizer: Optimizer) -> None:
        if not self.in_step or id(optimizer) in self._numbers or not optimizer.param_groups[0]["params"]:
            return
        weights = set(map(id, self._training.model.parameters()))
        # One that is made for a single step and leaves the model alone, as in an adversarial attack, is no
        # part of the schedule.
        if weights.isdisjoint(_params_of(optimizer)) and optimizer not in self._strangers:
            self._strangers.add(optimizer)
            return
        alike = (
            number
            for number, each in enumerate(self.optimizers)
            if type(each) is type(optimizer) and _params_of(each) == _params_of(optimizer)
        )
        if (number := next(alike, None)) is None:
            self.add([optimizer])
            self._training.adopted.append(optimizer)
            return
        # It has been made anew, and takes the place of the old one.
        old, self.optimizers[number] = self.optimizers[number], optimizer
        for hook in self._hooks[number]:
            hook.remove()
        del self._numbers[id(old)]
        self._hook(number)

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self.factor == 1 and not self._recorded and self.progress is None:
            return None
        if id(optimizer) not in self._numbers or (self._training.is_aside and not self.in_step):
            return None
        again = any(each.optimizer is optimizer for each in self._under_way)  # as in `super().step()`
        self._under_way.append(update := _Update(optimizer))
        if again:
            return None
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 and callable(args[1]) else None)
        self._scale(update, calls_hook=closure is None)
        if closure is None:
            return None

        def unscaled_closure() -> Any:
            # Lightning runs the whole training step as the closure, and that step may set the rate.
            self._unscale(update)
            result = closure()
            self._scale(update, calls_hook=True)
            return result

        if kwargs.get("closure") is not None:
            return args, {**kwargs, "closure": unscaled_closure}
        return (args[0], unscaled_closure, *args[2:]), kwargs

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        number, aside = self._numbers.get(id(optimizer)), self._training.is_aside
        if number is None or (aside and not self.in_step):
            return
        if self._under_way and self._under_way[-1].optimizer is optimizer:
            update = self._under_way.pop()
            if not update.own:
                return
            self._check(update)
            self._unscale(update)  # Left scaled, a rate would be compounded by schedulers that multiply it.
            rates = update.base
        else:
            rates = self._read(optimizer)
        self.used[number] = self._latest[number] = rates
        if self.keeps_norms and self.norms is None:
            self.norms = _norms_after_update(optimizer)
        if not aside:
            self.updates[number] += 1
            self.updates_in_steps[number] += self.in_step
        elif optimizer not in self.stepped:
            self.stepped.append(optimizer)

    def _read(self, optimizer: Optimizer) -> list[Rate]:
        rates = [group.get("lr") for group in optimizer.param_groups]
        return [rate if type(rate) is float else self._copy(rate) for rate in rates]

    def _copy(self, rate: Any) -> Rate:
        if isinstance(rate, Tensor) and not rate.is_cpu:
            self.on_device = True
            return rate.clone()
        return float(rate or 0)  # some optimizers choose their own, and have None here

    def _scale(self, update: _Update, calls_hook: bool) -> None:
        optimizer, on_decay = update.optimizer, self._training.on_decay
        number, is_inner = self._numbers[id(optimizer)], self._under_way[0] is not update
        update.own = update.base = self._read(optimizer)
        if number in self._recorded:
            update.base = self._recorded[number]
        elif is_inner and number in self._latest:
            # The optimizer around this one may share its groups, or have copied its scaled rates into them.
            pairs = zip(update.own, self._latest[number], strict=False)
            update.base = [last if _is_scaled(own, last, self.factor) else own for own, last in pairs]
        if on_decay is not None and self.progress is not None and calls_hook and not is_inner:
            groups = [group for each in self.optimizers for group in each.param_groups]
            before = list(map(dict, groups))
            on_decay(self.progress)
            update.settings = [
                (group, {key: value for key, value in old.items() if group.get(key) is not value})
                for group, old in zip(groups, before, strict=True)
            ]
        update.written = [rate * self.factor for rate in update.base]
        write_rates(optimizer, update.written)

    def _unscale(self, update: _Update) -> None:
        for group, settings in update.settings:
            group.update(settings)
        update.settings = []
        write_rates(update.optimizer, update.own)

    def _check(self, update: _Update) -> None:
        now = [group.get("lr") for group in update.optimizer.param_groups]
        pairs = zip(now, update.written, strict=False)
        if self.factor != 1 and any(type(rate) is float and rate != written for rate, written in pairs):
            self.overridden = (
                f"{type(update.optimizer).__name__} sets its own learning rate inside step(), so the decay "
                "did not reach it; set the rate before optimizer.step()"
            )


class RateHistory:
    """Whether the trunk's rates are what a branch needs: a warm-up, and then constant."""

    _SAVED = ("latest", "peaks", "steady_since", "fell", "fell_on", "changed_on")

    def __init__(self) -> None:
        self.latest: dict[int, list[float]] = {}
        self.peaks: dict[int, list[float]] = {}
        self.steady_since = 0  # the last step on which a rate rose
        self.fell = ""  # how a rate first fell
        self.fell_on = self.changed_on = 0  # steps
        self.groups = [(0, 0)]  # the optimizer and place of each group that is reported
        self.main = (0, 0)  # the group whose rate stands for the run
        self._unread: list[tuple[int, Used]] = []
        self._changes: dict[int, dict[int, list[float]]] = {}  # `latest` on each step that changed it

    @property
    def rate(self) -> float:
        return _rate_of(self.latest, self.main)

    @property
    def peak(self) -> float:
        return _rate_of(self.peaks, self.main) if self.main[0] in self.peaks else 0.0

    @property
    def was_constant(self) -> bool:
        """Whether the rate stayed at its peak before it fell, rather than only passing through it."""
        return self.fell_on - self.steady_since > _STEPS_AT_A_PEAK

    def by_group(self, peaks: bool = False) -> list[float]:
        return [_rate_of(self.peaks if peaks else self.latest, group) for group in self.groups]

    def choose_groups(self, optimizers: Sequence[Optimizer], ignored: Collection[int]) -> None:
        """The main group is the one that trains the most weights, less those whose ids are `ignored`."""
        stepped = [each for number, each in enumerate(optimizers) if number in self.latest]
        sizes = {
            (optimizers.index(optimizer), place): sum(
                p.numel() for p in group["params"] if id(p) not in ignored
            )
            for optimizer in innermost(stepped)
            for place, group in enumerate(optimizer.param_groups)
        }
        if sizes:
            self.groups, self.main = list(sizes), max(sizes, key=sizes.__getitem__)

    def add(self, step: int, used: Used, later: bool) -> bool:
        """True if a rate has changed. `later` puts off reading, which for a rate on a GPU means a wait."""
        if not later and not self._unread and used == self.latest:
            return False
        self._unread.append((step, used))
        return not later and self.settle()

    def settle(self) -> bool:
        changed = False
        for step, used in self._unread:
            for number, rates in used.items():
                now = list(map(float, rates))
                # Compared with the last real change, so that a very slow decay adds up and is seen.
                if now != (before := self.latest.get(number)) and self._differ(step, before or [], now):
                    peaks = self.peaks.get(number, [])
                    self.latest[number] = now
                    self.peaks[number] = [*map(max, peaks, now), *now[len(peaks) :]]
                    self._changes[step], changed = dict(self.latest), True
        self._unread.clear()
        return changed

    def take_changes(self) -> list[tuple[int, float]]:
        """The steps on which a rate has changed since the last call, each with the main group's rate."""
        changes, self._changes = self._changes, {}
        return [(step, _rate_of(rates, self.main)) for step, rates in changes.items()]

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        return deepcopy({name: getattr(self, name) for name in self._SAVED})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unread.clear()
        self._changes.clear()
        vars(self).update(deepcopy({name: state[name] for name in self._SAVED}))

    def _differ(self, step: int, before: list[float], now: list[float]) -> bool:
        pairs = zip(before, now, strict=False)  # groups may be added on the way
        changes = [(old, new) for old, new in pairs if not math.isclose(old, new, rel_tol=_SAME)]
        for old, new in changes:
            self.changed_on = step
            # A loop that sets the rate after each step takes its first step at the peak.
            if new > old or step <= 2:
                self.steady_since = step
            elif not self.fell:
                self.fell, self.fell_on = f"it fell from {old:.6g} to {new:.6g} on step {step}", step
        return bool(changes) or len(before) != len(now)


def innermost(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """Leaves out a container, which holds only weights that the optimizers after it hold too."""
    chosen: list[Optimizer] = []
    covered: set[int] = set()
    for optimizer in reversed(optimizers):
        if not covered.issuperset(held := _params_of(optimizer)):
            chosen.append(optimizer)
            covered.update(held)
    return chosen[::-1]


def _params_of(optimizer: Optimizer) -> list[int]:
    return [id(param) for group in optimizer.param_groups for param in group["params"]]


def _rate_of(rates: dict[int, list[float]], group: tuple[int, int]) -> float:
    of_optimizer = rates.get(group[0], [])
    return of_optimizer[group[1]] if group[1] < len(of_optimizer) else math.nan


def _is_scaled(rate: Rate, unscaled: Rate, factor: float) -> bool:
    return isinstance(rate, Tensor) or math.isclose(rate, float(unscaled) * factor, rel_tol=_SAME)


def _norms_after_update(optimizer: Optimizer) -> dict[str, Tensor]:
    grads = [param.grad for group in optimizer.param_groups for param in group["params"]]
    states = (optimizer.state.get(param) for group in optimizer.param_groups for param in group["params"])
    moments = [each for state in states if isinstance(state, dict) for each in state.values()]
    norms = {}
    for name, candidates in (("gradients", grads), ("moments", moments)):
        tensors = [local(each) for each in candidates if isinstance(each, Tensor) and each.dim()]
        dense = [
            each for each in tensors if has_values(each) and each.is_floating_point() and not each.is_sparse
        ]
        if alike := [
            each for each in dense if (each.device, each.dtype) == (dense[0].device, dense[0].dtype)
        ]:
            norms[name] = norms_of(alike)
    return norms


def _untraced(hook: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled `optimizer.step` must not trace a hook, or it would recompile for each factor."""
    hidden = torch.compiler.disable(hook)  # type: ignore[no-untyped-call]
    return lambda *args: hidden(*args) if torch.compiler.is_compiling() else hook(*args)


def write_rates(optimizer: Optimizer, rates: list[Rate]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=False):
        if isinstance(group.get("lr"), Tensor):
            group["lr"].fill_(rate)
        elif group.get("lr") is not None:
            group["lr"] = rate
