"""`analyze` for a scheduler: it acts only on change, and says by its exit code whether to look."""

from collections.abc import Sequence

from sl_tracker.analysis.options import Options
from sl_tracker.analysis.outcome import FAILED, WAITING, Outcome, Outcomes
from sl_tracker.errors import TooFewPoints
from sl_tracker.tracking.analyze import analyze_experiments
from sl_tracker.tracking.client import StoreError

FINE, COULD_NOT_RUN, NEEDS_A_LOOK = 0, 1, 3


def refit(experiments: Sequence[str], tracking_uri: str | None, options: Options) -> Outcomes:
    try:
        return analyze_experiments(experiments, tracking_uri, options, only_changed=True)
    except TooFewPoints as error:
        study = options.study or ""
        return Outcomes({study: Outcome(study, WAITING, error=error)})


def exit_code(outcomes: Outcomes) -> int:
    if all(o.status == FAILED for o in outcomes) or any(isinstance(o.error, StoreError) for o in outcomes):
        return COULD_NOT_RUN
    return NEEDS_A_LOOK if any(outcome.needs_a_look for outcome in outcomes) else FINE
