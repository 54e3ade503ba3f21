"""Converts FLOPs to GPU-hours, days and money, and back."""

from dataclasses import dataclass
from typing import TypeVar

import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.numerics import Array
from sl_tracker.planning.hardware import ACCELERATORS, find_accelerator
from sl_tracker.planning.request import Amount, PlanRequest, read_amount

Flops = TypeVar("Flops", float, Array)
_DEFAULTS = {"gpu": "H100", "gpus": 8, "mfu": 0.4, "price": 2.0}
# No chip worth planning for is slower, so a smaller peak was meant in TFLOP/s.
_SLOWEST_PEAK = 1e6


@dataclass(frozen=True)
class Cluster:
    """The hardware that a plan is priced on.

    `peak` is one device's FLOP/s, and `price` is dollars for a GPU-hour. `assumed` names the settings that
    are defaults, and `logged` those that were read from the ladder's runs.
    """

    gpu: str
    peak: float
    gpus: float
    mfu: float
    price: float
    assumed: tuple[str, ...] = ()
    logged: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.mfu > 1:
            raise InputError(f"mfu is a fraction of the peak, such as 0.4, not {self.mfu:g}")
        if self.gpus % 1:
            raise InputError(f"gpus must be a whole number, not {self.gpus:g}")

    @property
    def flops_per_gpu_hour(self) -> float:
        return self.peak * self.mfu * 3600

    def gpu_hours(self, flops: Flops) -> Flops:
        return flops / self.flops_per_gpu_hour

    def days(self, flops: Flops) -> Flops:
        return self.gpu_hours(flops) / self.gpus / 24

    def dollars(self, flops: Flops) -> Flops:
        return self.gpu_hours(flops) * self.price

    def __str__(self) -> str:
        text = f"{self.gpus:,.0f} × {self.gpu} at {self.mfu:.1%} MFU and ${self.price:g} a GPU-hour"
        origins = {"from the ladder": self.logged, "assumed": self.assumed}
        remarks = "; ".join(f"{origin}: {', '.join(names)}" for origin, names in origins.items() if names)
        return f"{text} ({remarks})" if remarks else text


def cluster_for(points: pd.DataFrame, request: PlanRequest) -> Cluster:
    """Take each setting from the request, else from what the ladder logged, else from the defaults."""
    given = {name: value for name, value in request.given.items() if name in _DEFAULTS}
    logged = {name: value for name, value in _logged(points).items() if name not in given}
    values = _DEFAULTS | logged | given
    return Cluster(
        *_accelerator(values["gpu"]),
        gpus=read_amount("gpus", values["gpus"]),
        mfu=read_amount("mfu", values["mfu"]),
        price=read_amount("price", values["price"]),
        assumed=tuple(name for name in _DEFAULTS if name not in given | logged),
        logged=tuple(logged),
    )


def _accelerator(gpu: object) -> tuple[str, float]:
    if known := find_accelerator(str(gpu)):
        return known.name, known.peak
    try:
        peak = read_amount("gpu", gpu)
    except InputError:
        peak = 0
    if peak < _SLOWEST_PEAK:
        names = ", ".join(entry.name for entry in ACCELERATORS)
        raise InputError(f"gpu must be a peak in FLOP/s, such as 989e12, or one of {names}; not {gpu!r}")
    return f"a {peak / 1e12:.3g} TFLOP/s device", peak


def _logged(points: pd.DataFrame) -> dict[str, Amount]:
    """Give the MFU of the largest size, which is the most like the planned run, and the device it ran on."""
    if "mfu" not in points or points["mfu"].isna().all():
        return {}
    mfu = pd.to_numeric(points["mfu"], errors="coerce")
    # Many training scripts log it as a percentage.
    rows = points.assign(mfu=mfu / 100 if mfu.median() > 1 else mfu)
    rows = rows[(rows["mfu"] > 0) & (rows["mfu"] <= 1) & (rows["params"] > 0)]
    if rows.empty:
        return {}
    rows = rows[rows["params"] == rows["params"].max()].sort_values("mfu")
    middle = rows.iloc[(len(rows) - 1) // 2]
    logged: dict[str, Amount] = {"mfu": middle["mfu"]}
    if find_accelerator(str(middle.get("device"))):
        logged["gpu"] = middle["device"]
    elif (peak := pd.to_numeric(middle.get("peak_flops", 0), errors="coerce")) >= _SLOWEST_PEAK:
        logged["gpu"] = peak
    return logged
