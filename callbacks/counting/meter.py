"""The trunk's running totals of steps, tokens and FLOPs, and the peak speed that its MFU is a share of."""

import math
import time
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.errors import InputError
from sl_tracker.planning.hardware import find_accelerator

Position = tuple[int, int, float]  # steps, tokens and FLOPs

_SPEED_TRIALS = 5


class Meter:
    """Sums each step's counts over all ranks, without making the host wait for a GPU."""

    def __init__(self, ranks: Ranks, device: torch.device, fixed: bool) -> None:
        """`fixed` promises that all ranks give the same counts in a step, so that they need not be sent."""
        self.steps = 0
        self.tokens = 0
        self.flops = 0.0
        self.largest = 0  # the most tokens of one step
        # Whether `tokens` may be behind, and by different amounts on different ranks.
        self.lags = device.type != "cpu" or ranks.size > 1
        self._unsettled: list[tuple[Any, Any, Any]] = []
        self._ranks = ranks
        self._fixed = fixed

    @property
    def position(self) -> Position:
        return self.steps, self.tokens, self.flops

    @property
    def is_behind(self) -> bool:
        """Whether some steps have yet to be added to `tokens` and `flops`."""
        return bool(self._unsettled)

    def add(self, tokens: float | Tensor, flops: float | Tensor) -> None:
        """Count a step, given this rank's part of its tokens and FLOPs. Every rank must call this."""
        self.steps += 1
        size = self._ranks.size
        if size > 1 and not self._fixed:
            counts = torch.stack([self._sendable(tokens), self._sendable(flops)])
            self._unsettled.append((self._ranks.start_sum(counts), counts[0], counts[1]))
        elif isinstance(tokens, Tensor) and not tokens.is_cpu:
            self._unsettled.append((None, tokens, flops))
        else:
            self._count(float(tokens) * size, float(flops) * size)

    def settle(self) -> None:
        """Bring `tokens` and `flops` up to date. This starts no collective, so one rank may do it alone."""
        for work, tokens, flops in self._unsettled:
            if work is not None:
                work.wait()
            self._count(float(tokens), float(flops))
        self._unsettled.clear()

    def _count(self, tokens: float, flops: float) -> None:
        if not 0 <= tokens < math.inf:
            raise InputError(f"tokens_per_step must give a finite count, 0 or more, not {tokens!r}")
        whole = round(tokens)
        self.tokens += whole
        self.flops += flops
        if whole > self.largest:
            self.largest = whole

    def _sendable(self, count: float | Tensor) -> Tensor:
        if isinstance(count, Tensor) and not count.is_cpu:
            return count.double().reshape(()).to(self._ranks.device)
        # Unlike a copy from the host, filling a tensor does not wait for the GPU.
        return torch.full((), float(count), dtype=torch.float64, device=self._ranks.device)


def describe_device(device: torch.device, given: float | None) -> dict[str, object]:
    """The device's name and its peak FLOPs a second: as given, else as published, else as measured."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    if given is not None:
        peak, source = given, "given"
    elif known := find_accelerator(name):
        peak, source = known.peak, "published"
    else:
        peak, source = _measure_peak(device), "measured"
    return {"device": name, "peak_flops": peak, "peak_source": source}


@cache
def _measure_peak(device: torch.device) -> float:
    """The best speed of a few large matrix products. It draws no random numbers."""
    size, dtype = (384, torch.float32) if device.type == "cpu" else (4096, torch.float16)
    matrix = torch.linspace(-1, 1, size, device=device).to(dtype).repeat(size, 1)
    seconds = []
    with torch.autocast(device.type, enabled=False):
        for _ in range(_SPEED_TRIALS):
            start = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
