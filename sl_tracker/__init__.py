"""Scaling laws for MLflow: log a ladder of small runs, forecast the large one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sl_tracker.errors import InputError, SlTrackerError, TooFewPoints

__version__ = "0.1.0"

# Loaded on first use, so that `import sl_tracker` and `--help` cost nothing.
_HOMES = {
    "Fit": "fitting.result",
    "fit": "fitting.forecast",
    "Impossible": "planning.result",
    "Plan": "planning.result",
    "add_law": "laws.forms",
    "analyze": "tracking.analyze",
    "compare": "planning.compare",
    "fit_sampling": "scores.sampling",
    "fit_score": "scores.curve",
    "read_points": "points.table",
    "plan": "planning.plan",
    "suggest": "planning.suggest",
}

__all__ = [
    "Fit",
    "Impossible",
    "InputError",
    "Plan",
    "SlTrackerError",
    "TooFewPoints",
    "add_law",
    "analyze",
    "compare",
    "fit",
    "fit_sampling",
    "fit_score",
    "plan",
    "read_points",
    "suggest",
]

if TYPE_CHECKING:
    from sl_tracker.fitting.forecast import fit
    from sl_tracker.fitting.result import Fit
    from sl_tracker.laws.forms import add_law
    from sl_tracker.planning.compare import compare
    from sl_tracker.planning.plan import plan
    from sl_tracker.planning.result import Impossible, Plan
    from sl_tracker.planning.suggest import suggest
    from sl_tracker.points.table import read_points
    from sl_tracker.scores.curve import fit_score
    from sl_tracker.scores.sampling import fit_sampling
    from sl_tracker.tracking.analyze import analyze


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sl_tracker' has no attribute {name!r}")
    return getattr(import_module(f"sl_tracker.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
