"""The budget lab as the page takes it: two charts whose marks the sliders move, and their numbers."""

from dataclasses import replace

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.lab import Lab
from sl_tracker.fitting.summary import size_unit
from sl_tracker.points.wording import compute, size
from sl_tracker.report.axis import Axis, axis_of, power_of_ten
from sl_tracker.report.cards import Cards
from sl_tracker.report.chart import BLUE, GREY, INK, ORANGE, Area, Chart, Dots, Layer, Line, band
from sl_tracker.report.traces import Json, figure, numbers

_COSTS = ("tokens", "reach_flops", "bet", "gpu_hours", "days", "dollars")


def lab_json(analysis: Analysis, lab: Lab, cards: Cards) -> Json:
    # What a run costs does not depend on the quality of its tokens, so it is sent once.
    costs = lab.valleys[lab.valleys["quality"] == 1]
    best = ("params", "loss", "low", "high", "valley_low", "valley_high", *_COSTS)
    return {
        "budgets": numbers(lab.budgets),
        "sizes": numbers(lab.sizes),
        "labels": {
            "budget": [f"{compute(flops)} FLOPs" for flops in lab.budgets],
            "served": [size(tokens) if tokens else "none" for tokens in lab.served_tokens],
            "quality": [f"{quality:g}×" for quality in lab.qualities],
        },
        "start": dict(zip(("budget", "served", "quality"), lab.start, strict=True)),
        "unit": size_unit(analysis.fit.settings.count),
        "best": {name: numbers(lab.best[name]) for name in best},
        "valleys": {name: numbers(lab.valleys[name]) for name in ("loss", "extra_loss", "wasted")},
        "costs": {name: numbers(costs[name]) for name in _COSTS},
        "valley": figure(_valley(analysis, lab), cards),
        "ridge": figure(_ridge(analysis, lab), cards),
    }


def _marks() -> list[Dots]:
    return [Dots([], [], "", ORANGE, "star", 13), Dots([], [], "", INK, "diamond", 8)]


def _sizes(analysis: Analysis, lab: Lab, margin: float) -> Axis:
    """Around the sizes that are best without serving. The page widens it for a mark that falls outside."""
    best = lab.best.loc[lab.best["served_tokens"] == 0, "params"]
    return axis_of(analysis.fit, "params", best / margin, best * margin, margin=0)


def _valley(analysis: Analysis, lab: Lab) -> Chart:
    layers: list[Layer] = [Area([], []), Line([], [], color=BLUE, width=2.2), *_marks()]
    loss = replace(axis_of(analysis.fit, "loss", 1), log=False)
    return Chart("The valley", _sizes(analysis, lab, 5), loss, layers)


def _ridge(analysis: Analysis, lab: Lab) -> Chart:
    ridge = analysis.by_budget
    layers: list[Layer] = [
        band(ridge["flops"], ridge["params_low"], ridge["params_high"], color=GREY),
        Line(ridge["flops"], ridge["params"], color=GREY, width=1, dash="dash"),
        Line([], [], color=BLUE, width=2.2),
        *_marks(),
    ]
    x = Axis.around("Budget, FLOPs", lab.budgets, text=power_of_ten, margin=0.04)
    return Chart("The ridge", x, _sizes(analysis, lab, 2), layers)
