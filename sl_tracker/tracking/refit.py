"""`analyze` for a scheduler: it acts only on change, and says by its exit code whether to look."""

from collections.abc import Sequence

from sl_tracker.analysis.options import Options
from sl_tracker.analysis.outcome import FAILED, WAITING, Outcome, Outcomes
from sl_tracker.errors import TooFewPoints
from sl_tracker.tracking.analyze import analyze_experiments
from sl_tracker.tracking.client import StoreError

FINE, COULD_NOT_RUN, NEEDS_A_LOOK = 0, 1, 3


def refit(experiments: Sequence[str], tracking_uri: str | None, options: Options) -> Outcomes:
    """Too few points is no error here. Raises if every study fails."""
    try:
        outcomes = analyze_experiments(experiments, tracking_uri, options, only_changed=True)
    except TooFewPoints as error:
        study = options.study or ""
        return Outcomes({study: Outcome(study, WAITING, error=error)})
    return outcomes.require_one() if all(outcome.status == FAILED for outcome in outcomes) else outcomes


def exit_code(outcomes: Outcomes) -> int:
    if any(isinstance(outcome.error, StoreError) for outcome in outcomes):
        return COULD_NOT_RUN
    return NEEDS_A_LOOK if any(outcome.needs_a_look for outcome in outcomes) else FINE
