"""The point at the end of a run whose own schedule has annealed it, as a warm-up-stable-decay one does.

A plain loop records that point with `log_point`. Under a framework the user has no place to call it.
"""

from sl_tracker.callbacks.core.evaluation import Result
from sl_tracker.callbacks.trunk.trunk import Trunk

# The usual schedules end at zero or at a tenth of their peak.
_USUAL_FLOOR = 0.1
_ROUNDING = 1.001


def record_final_point(trunk: Trunk, floor: float = 0.0) -> None:
    """Record the trunk as a point if it is annealed. Every rank calls this when training has run to its end.

    `floor` is the share of the peak rate at which the schedule is known to end.
    """
    history, meter, budgets = trunk.history, trunk.meter, trunk.settings.token_budgets
    meter.settle()
    history.settle()
    fell_for_good = history.fell_on > history.steady_since
    # Budgets ask for points that decay from a constant rate, and no other kind is mixed in with those.
    if not fell_for_good or (budgets and not history.was_constant) or not _is_annealed(trunk, floor):
        return
    # A budget that ends here was marked when the rate began to fall. This point takes the mark's place.
    budget = next((each for each in budgets if abs(each - meter.tokens) < meter.largest), meter.tokens)
    if history.rate == 0 and history.changed_on < meter.steps:
        problem = (
            f"the learning rate has been zero since step {history.changed_on}, so later tokens were idle"
        )
        trunk.run_log.point(budget, meter.position, Result({}, problem))
    else:
        trunk.point_here(budget)


def _is_annealed(trunk: Trunk, floor: float) -> bool:
    """Whether the rate of every parameter group has come down to the floor."""
    history, optimizers = trunk.history, trunk.rates.optimizers
    # A decay reaches its floor only with the rate that the scheduler sets after the last step.
    upcoming = [float(optimizers[number].param_groups[at].get("lr") or 0) for number, at in history.groups]
    rates = zip(history.by_group(), upcoming, history.by_group(peaks=True), strict=True)
    return all(min(last, after) <= max(floor, _USUAL_FLOOR) * _ROUNDING * peak for last, after, peak in rates)
