"""Renders the report as one HTML file that needs no network."""

import base64
import gzip
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.budget_lab import BudgetLab
from sl_tracker.analysis.ledger import track_record
from sl_tracker.fitting.backtests import TOLERATED_ERROR
from sl_tracker.fitting.fit_settings import COUNTS
from sl_tracker.planning.plans import plan_rows
from sl_tracker.points.sizes import format_size
from sl_tracker.report.chart import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    Area,
    Axis,
    Chart,
    Dots,
    Layer,
    Line,
    axis_of,
    band,
    power_of_ten,
)
from sl_tracker.report.page_tables import fit_tables, plan_tables
from sl_tracker.report.plotly_figures import MOST_DRAWN, Cards, Json, json_numbers, plotly_figure
from sl_tracker.version import __version__
from sl_tracker.wording import format_flops, pluralize

_TEMPLATES = Environment(
    loader=PackageLoader("sl_tracker.report", "page"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "size": format_size,
    "compute": format_flops,
    "counted": pluralize,
    "plan_rows": plan_rows,
    "track_record": track_record,
}

# The templates use these parts of the analysis by their own names.
_SHOWN = ("fit", "title", "run", "optimum", "plans", "verdict", "changes", "ledger", "scores")
_COSTS = ("tokens", "reach_flops", "bet", "gpu_hours", "days", "dollars")


def render_page(analysis: Analysis, charts: Mapping[str, Chart]) -> str:
    cards = Cards(analysis.ui)
    data: dict[str, Any] = {"figures": {name: plotly_figure(chart, cards) for name, chart in charts.items()}}
    if analysis.plans:
        data["lab"] = _lab_json(analysis, analysis.plans.lab, cards)
    data["cards"] = cards.as_json()
    return _TEMPLATES.get_template("report.html").render(
        {name: getattr(analysis, name) for name in _SHOWN},
        charts=charts,
        tables=fit_tables(analysis) | plan_tables(analysis),
        count=COUNTS[analysis.fit.settings.count],
        most_drawn=MOST_DRAWN,
        tolerated_error=TOLERATED_ERROR,
        version=__version__,
        data=_packed(json.dumps(data, separators=(",", ":"), allow_nan=False).encode()),
        plotly=_plotly(),
    )


@cache
def _plotly() -> str:
    return _packed(get_plotlyjs().encode())


def _packed(content: bytes) -> str:
    """Compress and encode content.

    It then takes under half the space, and no name in it can end its element.
    """
    return base64.b64encode(gzip.compress(content, compresslevel=3, mtime=0)).decode()


def _lab_json(analysis: Analysis, lab: BudgetLab, cards: Cards) -> Json:
    """Give the budget lab for the page: two charts whose marks the sliders move, and their numbers."""
    # What a run costs does not depend on the quality of its tokens, so it is sent once.
    costs = lab.valleys[lab.valleys["quality"] == 1]
    best = ("params", "loss", "low", "high", "valley_low", "valley_high", *_COSTS)
    return {
        "budgets": json_numbers(lab.budgets),
        "sizes": json_numbers(lab.sizes),
        "labels": {
            "budget": [f"{format_flops(flops)} FLOPs" for flops in lab.budgets],
            "served": [format_size(tokens) if tokens else "none" for tokens in lab.served_tokens],
            "quality": [f"{quality:g}×" for quality in lab.qualities],
        },
        "start": dict(zip(("budget", "served", "quality"), lab.start, strict=True)),
        "unit": analysis.fit.settings.size_unit,
        "best": {name: json_numbers(lab.best[name]) for name in best},
        "valleys": {name: json_numbers(lab.valleys[name]) for name in ("loss", "extra_loss", "wasted")},
        "costs": {name: json_numbers(costs[name]) for name in _COSTS},
        "valley": plotly_figure(_valley(analysis, lab), cards),
        "ridge": plotly_figure(_ridge(analysis, lab), cards),
    }


def _marks() -> list[Dots]:
    return [Dots([], [], "", ORANGE, "star", 13), Dots([], [], "", INK, "diamond", 8)]


def _sizes(analysis: Analysis, lab: BudgetLab, margin: float) -> Axis:
    """Make an axis around the sizes that are best without serving. The page widens it for a mark outside."""
    best = lab.best.loc[lab.best["served_tokens"] == 0, "params"]
    return axis_of(analysis.fit, "params", best / margin, best * margin, margin=0)


def _valley(analysis: Analysis, lab: BudgetLab) -> Chart:
    layers: list[Layer] = [Area([], []), Line([], [], color=BLUE, width=2.2), *_marks()]
    loss = replace(axis_of(analysis.fit, "loss", 1), log=False)
    return Chart("The valley", _sizes(analysis, lab, 5), loss, layers)


def _ridge(analysis: Analysis, lab: BudgetLab) -> Chart:
    ridge = analysis.by_budget
    layers: list[Layer] = [
        band(ridge["flops"], ridge["params_low"], ridge["params_high"], color=GREY),
        Line(ridge["flops"], ridge["params"], color=GREY, width=1, dash="dash"),
        Line([], [], color=BLUE, width=2.2),
        *_marks(),
    ]
    x = Axis.around("Budget, FLOPs", lab.budgets, text=power_of_ten, margin=0.04)
    return Chart("The ridge", x, _sizes(analysis, lab, 2), layers)
