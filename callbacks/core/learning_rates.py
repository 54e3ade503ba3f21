"""The learning rate as optimizers really use it: watched on the trunk, scaled in a decay.

Both happen in hooks around `optimizer.step`, so it does not matter who sets the rate, or where.
"""

import math
from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

Rate = float | Tensor
_SAME = 1e-6


class Rates:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers: list[Optimizer] = []
        self.factor = 1.0
        self.on_device = False  # whether a rate is a tensor on a GPU
        self.recorded: dict[int, list[Rate]] = {}  # in a replay, what the trunk used on this step
        self.used: dict[int, list[Rate]] = {}  # by optimizer, before `factor`
        self._unscaled: dict[int, list[Rate]] = {}
        self._nested: list[Optimizer] = []  # a subclass's `super().step()` runs the hooks again
        self._index: dict[int, int] = {}
        self._hooks: list[Any] = []
        self.add(optimizers)

    def add(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in _distinct([*self.optimizers, *optimizers])[len(self.optimizers) :]:
            self._index[id(optimizer)] = len(self.optimizers)
            self.optimizers.append(optimizer)
            self._hooks.append(optimizer.register_step_pre_hook(_untraced(self._before)))
            self._hooks.append(optimizer.register_step_post_hook(_untraced(self._after)))

    def reset(self, factor: float, recorded: dict[int, list[Rate]] | None = None) -> None:
        """Get ready for one step."""
        self.factor, self.recorded, self.used, self._unscaled = factor, recorded or {}, {}, {}
        self._nested.clear()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self.factor == 1 and not self.recorded:
            return None
        if self._index[id(optimizer)] in self._unscaled:
            self._nested.append(optimizer)
            return None
        self._scale(optimizer)
        if kwargs.get("closure") is not None:
            return args, {**kwargs, "closure": self._around(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._around(optimizer, args[1]), *args[2:]), kwargs
        return None

    def _around(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Lightning runs the whole training step as the closure, and that step may set the rate."""

        def unscaled_closure() -> Any:
            self._unscale(optimizer)
            result = closure()
            self._scale(optimizer)
            return result

        return unscaled_closure

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._nested and self._nested[-1] is optimizer:
            self._nested.pop()
            return
        # Left scaled, the rate would be compounded by schedulers that multiply it.
        if self._unscaled:
            self._unscale(optimizer)
        self.used[self._index[id(optimizer)]] = self._read(optimizer)

    def _read(self, optimizer: Optimizer) -> list[Rate]:
        rates = [group.get("lr") for group in optimizer.param_groups]
        return [rate if type(rate) is float else self._copy(rate) for rate in rates]

    def _copy(self, rate: Any) -> Rate:
        if isinstance(rate, Tensor) and not rate.is_cpu:
            self.on_device = True
            return rate.clone()
        return float(rate or 0)  # some optimizers choose their own, and have None here

    def _scale(self, optimizer: Optimizer) -> None:
        index = self._index[id(optimizer)]
        rates = self._unscaled[index] = self._read(optimizer)
        _write(optimizer, [rate * self.factor for rate in self.recorded.get(index, rates)])

    def _unscale(self, optimizer: Optimizer) -> None:
        if rates := self._unscaled.pop(self._index[id(optimizer)], None):
            _write(optimizer, rates)


class RateHistory:
    """Whether the trunk's rate is what a branch needs: a warm-up, then constant."""

    def __init__(self) -> None:
        self.latest: dict[int, list[float]] = {}
        self.steady_since = 0  # the last step on which a rate rose
        self.fell = ""
        self.peak = 0.0
        self._unread: list[tuple[int, dict[int, list[Rate]]]] = []

    @property
    def rate(self) -> float:
        """That of the first optimizer's first group."""
        return self.latest.get(0, [math.nan])[0]

    def add(self, step: int, used: dict[int, list[Rate]], later: bool) -> bool:
        """True if a rate has changed. `later` puts off reading, which for a rate on a GPU means a wait."""
        if not later and not self._unread and used == self.latest:
            return False
        self._unread.append((step, used))
        return not later and self.settle()

    def settle(self) -> bool:
        changed = False
        for step, used in self._unread:
            for index, rates in used.items():
                now = list(map(float, rates))
                # Compared with the last real change, so that a very slow decay adds up and is seen.
                if now != (before := self.latest.get(index)) and self._differ(step, before or [], now):
                    self.latest[index] = now
                    self.peak = max(self.peak, self.rate)
                    changed = True
        self._unread.clear()
        return changed

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        return {name: copy(getattr(self, name)) for name in ("latest", "steady_since", "fell", "peak")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unread.clear()
        vars(self).update(deepcopy(state))

    def _differ(self, step: int, before: list[float], now: list[float]) -> bool:
        pairs = zip(before, now, strict=False)  # groups may be added on the way
        changes = [(old, new) for old, new in pairs if not math.isclose(old, new, rel_tol=_SAME)]
        for old, new in changes:
            # A loop that sets the rate after each step takes its first step at the peak.
            if new > old or step <= 2:
                self.steady_since = step
            elif not self.fell:
                self.fell = f"it fell from {old:.6g} to {new:.6g} on step {step}"
        return bool(changes) or len(before) != len(now)


def _untraced(hook: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled `optimizer.step` must not trace a hook, or it would recompile for each factor."""
    hidden = torch.compiler.disable(hook)  # type: ignore[no-untyped-call]
    return lambda *args: hidden(*args) if torch.compiler.is_compiling() else hook(*args)


def _distinct(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """One optimizer for each parameter: a wrapper and the optimizer inside it must not both be scaled."""
    chosen: list[Optimizer] = []
    covered: set[int] = set()
    for optimizer in optimizers:
        while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = optimizer.optimizer  # type: ignore[attr-defined]
        owned = {id(param) for group in optimizer.param_groups for param in group["params"]}
        if not owned <= covered:
            chosen.append(optimizer)
            covered |= owned
    return chosen


def _write(optimizer: Optimizer, rates: list[Rate]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=False):
        if isinstance(group.get("lr"), Tensor):
            group["lr"].fill_(rate)
        elif group.get("lr") is not None:
            group["lr"] = rate
