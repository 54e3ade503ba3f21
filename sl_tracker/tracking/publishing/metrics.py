"""An analysis as MLflow metrics, named for MLflow's own charts."""

import math
from collections.abc import Sequence
from dataclasses import asdict

from mlflow.entities import Metric, Run

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.tracking import keys
from sl_tracker.tracking.publishing.series import number_of

# The target budget may grow with the ladder, so the optimum is also logged at powers of ten, which stay put.
_FIXED_BUDGETS = 3
_EARLIER_CHARTED = 50


def metrics_of(analysis: Analysis, number: int, time: int, history: Sequence[Run]) -> list[Metric]:
    """The step is the analysis's number, and earlier ones fill the earlier steps: one run charts them all."""
    values = {keys.key(keys.FIT_METRIC, name): x for name, x in _values(analysis).items() if math.isfinite(x)}
    values[keys.FIT_METRIC + "number"] = number
    earlier = [(run.data.metrics, run.info.start_time, number_of(run)) for run in history[-_EARLIER_CHARTED:]]
    return [
        Metric(key, float(known[key]), logged_at, step)
        for known, logged_at, step in [*earlier, (values, time, number)]
        for key in values
        if key in known
    ]


def _values(analysis: Analysis) -> dict[str, float]:
    fit = analysis.fit
    values = {
        **fit.coefficients,
        **{f"standard_error/{name}": error for name, error in fit.errors.items()},
        "objective": fit.objective,
        "hidden_size_error": fit.hidden_size_error,
        "points": len(fit.sample),
        "left_out": len(fit.points) - len(fit.sample),
    }
    if len(ledger := analysis.ledger):
        values |= {"ledger/inside": ledger["inside"].mean(), "ledger/error": ledger["error"].abs().mean()}
    if analysis.optimum:
        values |= {f"optimum/{name}": value for name, value in asdict(analysis.optimum).items()}
        first = math.ceil(math.log10(fit.sample.flops.max()))
        powers = range(first, first + _FIXED_BUDGETS)
        sizes = fit.ridge([10.0**power for power in powers])["params"]
        values |= {f"optimum/params_at_1e{power}": size for power, size in zip(powers, sizes, strict=True)}
    return values
