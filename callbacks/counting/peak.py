"""The peak speed that MFU is a share of."""

import time
from functools import cache

import torch

from sl_tracker.planning.hardware import find_accelerator

_TRIES = 5


def describe_device(device: torch.device, given: float | None) -> dict[str, object]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    if given is not None:
        peak, source = given, "given"
    elif known := find_accelerator(name):
        peak, source = known.peak, "published"
    else:
        peak, source = _measure(device), "measured"
    return {"device": name, "peak_flops": peak, "peak_source": source}


@cache
def _measure(device: torch.device) -> float:
    """The best of a few large matrix products; draws no random numbers."""
    size, dtype = (384, torch.float32) if device.type == "cpu" else (4096, torch.float16)
    matrix = torch.linspace(-1, 1, size, device=device).to(dtype).repeat(size, 1)
    seconds = []
    with torch.autocast(device.type, enabled=False):
        for _ in range(_TRIES):
            start = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
