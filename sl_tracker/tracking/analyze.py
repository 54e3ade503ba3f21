"""The public `analyze`: read experiments, fit each study, and write the analyses back."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from sl_tracker.analysis.options import Options
from sl_tracker.analysis.outcome import Outcome, Outcomes, attempt
from sl_tracker.errors import SlTrackerError
from sl_tracker.progress import progress
from sl_tracker.tracking.publishing.reading import Reading
from sl_tracker.tracking.publishing.series import Overtaken
from sl_tracker.tracking.publishing.study import analyze_study

# Each lost race means that another job published, so only a crowd of jobs exhausts these.
_PASSES = 5


def analyze(
    experiment: str | Sequence[str],
    *,
    tracking_uri: str | None = None,
    study: str | None = None,
    columns: Mapping[str, str] | None = None,
    flops: float | str | None = None,
    plan: Mapping[str, Any] | None = None,
    model: str | None = None,
    ui_url: str | None = None,
    out: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Outcomes:
    """Fit each study of one or several experiments, and log each analysis as a run of the first.

    `flops` is the budget to plan for, and `plan` holds further keywords of `sl_tracker.plan`. `model` names
    the registered model. With `out`, the analyses go to that folder and MLflow is only read. `study`,
    `columns` and the settings are those of `sl_tracker.fit`. Raises if no study can be analyzed.
    """
    given = {"study": study, "columns": columns, "flops": flops, "plan": plan, "model": model}
    options = Options.of({**given, "ui_url": ui_url, "out": out, **settings})
    return analyze_experiments(experiment, tracking_uri, options, only_changed=False).require_one()


def analyze_experiments(
    names: str | Sequence[str], tracking_uri: str | None, options: Options, *, only_changed: bool
) -> Outcomes:
    outcomes: dict[str, Outcome] = {}
    for _ in range(_PASSES):
        reading = Reading.of(names, tracking_uri, options)
        for study in progress(
            [name for name in reading.studies if name not in outcomes], "Analyzing studies"
        ):
            outcome = attempt(study, partial(analyze_study, reading, study, only_changed))
            if not isinstance(outcome.error, Overtaken):
                outcomes[study] = outcome
        if reading.studies.keys() <= outcomes.keys():
            return Outcomes(dict(sorted(outcomes.items())))
    raise SlTrackerError(f"other jobs published first {_PASSES} times in a row; run fewer at once")
