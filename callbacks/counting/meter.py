"""Steps, tokens and FLOPs of the trunk, summed over ranks without making the host wait for a GPU."""

import math
from typing import Any

import torch
from torch import Tensor

from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.errors import InputError

Position = tuple[int, int, float]  # steps, tokens and FLOPs


class Meter:
    def __init__(self, ranks: Ranks, device: torch.device, fixed: bool) -> None:
        """`fixed` promises that every step has the same count, so ranks need to be summed only once."""
        self.steps = 0
        self.tokens = 0
        self.flops = 0.0
        self.largest = 0  # the most tokens of one step
        self._unsettled: list[tuple[Any, Any, Any]] = []
        # Whether `tokens` may be behind, and by different amounts on different ranks.
        self.lags = device.type != "cpu" or ranks.size > 1
        self._ranks = ranks
        self._device = device
        self._fixed = fixed
        self._each: tuple[int, float] | None = None

    @property
    def position(self) -> Position:
        return self.steps, self.tokens, self.flops

    def add(self, tokens: float | Tensor, flops: float | Tensor) -> None:
        self.steps += 1
        if self._each is not None:
            self.tokens += self._each[0]
            self.flops += self._each[1]
        elif self._ranks.data_size > 1:
            counts = torch.stack([self._on_device(tokens), self._on_device(flops)])
            self._unsettled.append((self._ranks.start_sum(counts), counts[0], counts[1]))
        elif isinstance(tokens, Tensor) and not tokens.is_cpu:
            self._unsettled.append((None, tokens, flops))
        else:
            self._count(float(tokens), float(flops))

    def settle(self) -> None:
        """Bring `tokens` and `flops` up to date. Starts no collective, so one rank may do it alone."""
        for work, tokens, flops in self._unsettled:
            if work is not None:
                work.wait()
            self._count(float(tokens), float(flops))
        self._unsettled.clear()

    def _count(self, tokens: float, flops: float) -> None:
        if not 0 <= tokens < math.inf:
            raise InputError(f"tokens_per_step must give a finite count, 0 or more, not {tokens!r}")
        self.tokens += round(tokens)
        self.flops += flops
        self.largest = max(self.largest, round(tokens))
        if self._fixed:
            self._each = round(tokens), flops

    def _on_device(self, count: float | Tensor) -> Tensor:
        if isinstance(count, Tensor) and not count.is_cpu:
            return count.double().reshape(())
        return torch.full((), float(count), dtype=torch.float64, device=self._device)
