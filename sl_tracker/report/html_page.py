"""Renders the report as one HTML file that needs no network."""

import base64
import gzip
import json
from collections.abc import Mapping
from functools import cache
from typing import Any

from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.forecasts import has_scale
from sl_tracker.fitting.backtests import TOLERATED_ERROR
from sl_tracker.fitting.summary import describe_inputs
from sl_tracker.planning.request import INPUT_KEYWORDS
from sl_tracker.report.chart import Chart
from sl_tracker.report.lab_data import lab_json
from sl_tracker.report.page_tables import fit_tables, input_tables, plan_tables
from sl_tracker.report.plotly_figures import MOST_DRAWN, Cards, page_color, plotly_figure
from sl_tracker.report.templates import render

# The templates use these parts of the analysis by their own names.
_SHOWN = (
    "fit",
    "title",
    "request",
    "run",
    "optimum",
    "plans",
    "verdict",
    "changes",
    "ledger",
    "scores",
    "inputs",
    "plan",
)


def render_page(analysis: Analysis, charts: Mapping[str, Chart]) -> str:
    cards = Cards(analysis.ui)
    # The lab knows N and D alone, so it could not keep to limits on the further inputs.
    has_lab = analysis.request.given.keys().isdisjoint(INPUT_KEYWORDS)
    data: dict[str, Any] = {
        "figures": {name: plotly_figure(chart, cards) for name, chart in charts.items()},
        "lab": lab_json(analysis.scale_fit, analysis.plans, cards) if analysis.plans and has_lab else None,
        "cards": cards.as_json(),
    }
    return render(
        "report.html",
        **{name: getattr(analysis, name) for name in _SHOWN},
        lab=data["lab"],
        charts=charts,
        has_scale=has_scale(analysis.fit),
        inputs_in_words=describe_inputs(analysis.fit),
        page_color=page_color,
        tables=fit_tables(analysis) | plan_tables(analysis) | input_tables(analysis),
        most_drawn=MOST_DRAWN,
        tolerated_error=TOLERATED_ERROR,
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
