"""Fills in the templates of page/. Whatever they print is escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from sl_tracker.analysis.ledger import track_record
from sl_tracker.fitting.fit_settings import COUNTS
from sl_tracker.planning.plans import plan_rows
from sl_tracker.points.sizes import format_size
from sl_tracker.version import __version__
from sl_tracker.wording import format_flops, format_number, pluralize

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
    "number": format_number,
    "counted": pluralize,
    "plan_rows": plan_rows,
    "track_record": track_record,
}


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values, version=__version__, counts=COUNTS)
