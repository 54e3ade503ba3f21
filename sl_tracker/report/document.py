"""The report: one HTML file that needs no network."""

import base64
import gzip
import json
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

import sl_tracker
from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.ledger import track_record
from sl_tracker.analysis.wording import counted
from sl_tracker.fitting.backtests import TOLERATED_ERROR
from sl_tracker.fitting.settings import COUNTS
from sl_tracker.fitting.summary import data_unit, loss_name
from sl_tracker.planning.text import rows_of
from sl_tracker.points.wording import compute, size
from sl_tracker.report.cards import MOST_DRAWN, Cards
from sl_tracker.report.chart import Chart
from sl_tracker.report.fit_tables import fit_tables
from sl_tracker.report.lab import lab_json
from sl_tracker.report.plan_tables import plan_tables
from sl_tracker.report.traces import figure

_TEMPLATES = Environment(
    loader=PackageLoader("sl_tracker.report", "page"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "size": size,
    "compute": compute,
    "counted": counted,
    "data_unit": data_unit,
    "loss_name": loss_name,
    "plan_rows": rows_of,
    "track_record": track_record,
}


def render(analysis: Analysis, charts: Mapping[str, Chart]) -> str:
    cards = Cards(analysis.ui_url)
    data: dict[str, Any] = {"figures": {name: figure(chart, cards) for name, chart in charts.items()}}
    if analysis.answers:
        data["lab"] = lab_json(analysis, analysis.answers.lab, cards)
    data["cards"] = cards.as_json()
    return _TEMPLATES.get_template("report.html").render(
        **vars(analysis) | {"scores": analysis.scores},
        charts=charts,
        tables=fit_tables(analysis) | plan_tables(analysis),
        count=COUNTS[analysis.fit.settings.count],
        most_drawn=MOST_DRAWN,
        tolerated_error=TOLERATED_ERROR,
        version=sl_tracker.__version__,
        data=_packed(json.dumps(data, separators=(",", ":"), allow_nan=False).encode()),
        plotly=_plotly(),
    )


@cache
def _plotly() -> str:
    return _packed((files("plotly") / "package_data" / "plotly.min.js").read_bytes())


def _packed(content: bytes) -> str:
    """Less than half the size, and no name in it can end the element that holds it."""
    return base64.b64encode(gzip.compress(content, compresslevel=3, mtime=0)).decode()
