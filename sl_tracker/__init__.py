"""Scaling laws for MLflow: log a ladder of small runs, forecast the large one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sl_tracker.errors import InputError, SlTrackerError, TooFewPoints
from sl_tracker.version import __version__ as __version__

if TYPE_CHECKING:
    from sl_tracker.analysis.analysis import Analysis
    from sl_tracker.analysis.outcomes import Outcome, Outcomes
    from sl_tracker.analysis.verdict import Verdict
    from sl_tracker.comparison.compare import compare
    from sl_tracker.comparison.comparison import Comparison
    from sl_tracker.curves.estimates import with_estimates
    from sl_tracker.curves.fitting import fit_curves
    from sl_tracker.curves.law import Change, CurveLaw
    from sl_tracker.curves.schedules import Schedule
    from sl_tracker.design.jobs import Job
    from sl_tracker.design.suggest import suggest
    from sl_tracker.design.suggestion import Suggestion
    from sl_tracker.fitting.diagnostics import Diagnostic
    from sl_tracker.fitting.estimate import fit
    from sl_tracker.fitting.fit_settings import FitSettings
    from sl_tracker.fitting.repeated_data import Repetition
    from sl_tracker.fitting.result import Fit, Forecast, Optimum
    from sl_tracker.laws.forms import add_law
    from sl_tracker.planning.cluster import Cluster
    from sl_tracker.planning.hyperparameters import TunedSetting
    from sl_tracker.planning.planner import plan
    from sl_tracker.planning.plans import DenseModel, Impossible, MatchedModel, Plan, ScoreForecast
    from sl_tracker.running.launched_job import current_job
    from sl_tracker.running.outcome import StudyResult
    from sl_tracker.running.study import run_study
    from sl_tracker.scores.pass_at_k import Sampling, SamplingComparison, fit_sampling
    from sl_tracker.scores.score_curve import ScoreCurve, fit_score
    from sl_tracker.sources.reading import read_points
    from sl_tracker.tracking.analyze import analyze
    from sl_tracker.tracking.reading.curves import load_curves
    from sl_tracker.tracking.reading.experiments import load_points

# Each name is loaded on first use, so that `import sl_tracker` and `--help` load no heavy library.
_NAMES_BY_MODULE = {
    "analysis.analysis": ["Analysis"],
    "analysis.outcomes": ["Outcome", "Outcomes"],
    "analysis.verdict": ["Verdict"],
    "comparison.compare": ["compare"],
    "comparison.comparison": ["Comparison"],
    "curves.estimates": ["with_estimates"],
    "curves.fitting": ["fit_curves"],
    "curves.law": ["Change", "CurveLaw"],
    "curves.schedules": ["Schedule"],
    "design.jobs": ["Job"],
    "design.suggest": ["suggest"],
    "design.suggestion": ["Suggestion"],
    "fitting.diagnostics": ["Diagnostic"],
    "fitting.estimate": ["fit"],
    "fitting.fit_settings": ["FitSettings"],
    "fitting.result": ["Fit", "Forecast", "Optimum"],
    "laws.forms": ["add_law"],
    "planning.cluster": ["Cluster"],
    "planning.hyperparameters": ["TunedSetting"],
    "planning.planner": ["plan"],
    "planning.plans": ["DenseModel", "Impossible", "MatchedModel", "Plan", "ScoreForecast"],
    "fitting.repeated_data": ["Repetition"],
    "running.launched_job": ["current_job"],
    "running.outcome": ["StudyResult"],
    "running.study": ["run_study"],
    "scores.pass_at_k": ["Sampling", "SamplingComparison", "fit_sampling"],
    "scores.score_curve": ["ScoreCurve", "fit_score"],
    "sources.reading": ["read_points"],
    "tracking.analyze": ["analyze"],
    "tracking.reading.curves": ["load_curves"],
    "tracking.reading.experiments": ["load_points"],
}

__all__ = [
    "Analysis", "Change", "Cluster", "Comparison", "CurveLaw", "DenseModel", "Diagnostic", "Fit",
    "FitSettings", "Forecast", "Impossible", "InputError", "Job", "MatchedModel", "Optimum", "Outcome",
    "Outcomes", "Plan", "Repetition", "Sampling", "SamplingComparison", "Schedule", "ScoreCurve",
    "ScoreForecast", "SlTrackerError", "StudyResult", "Suggestion", "TooFewPoints", "TunedSetting", "Verdict",
    "add_law", "analyze", "compare", "current_job", "fit", "fit_curves", "fit_sampling", "fit_score",
    "load_curves", "load_points", "plan", "read_points", "run_study", "suggest", "with_estimates",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"sl_tracker.{module}"), name)
    raise AttributeError(f"module 'sl_tracker' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
