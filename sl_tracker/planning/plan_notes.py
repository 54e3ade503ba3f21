"""The warnings and assumptions that a reader must know before acting on a plan."""

from collections.abc import Iterator

from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.fitting.summary import describe_left_out, explain_bet, serious_warnings
from sl_tracker.planning.plans import Plan
from sl_tracker.planning.repeated_data import Repetition, corpus_size
from sl_tracker.planning.request import PlanRequest
from sl_tracker.points.sizes import format_size

# Up to this many epochs, Muennighoff et al. found repeats almost as good as fresh data.
_SAFE_EPOCHS = 4


def safe_epochs(repetition: Repetition) -> float:
    return repetition.supported_epochs if repetition.supported_epochs > _SAFE_EPOCHS else _SAFE_EPOCHS


def plan_notes(plan: Plan, fit: FittedLaw, request: PlanRequest) -> tuple[str, ...]:
    return (
        *_on_law(plan, fit),
        *_on_cost(plan, fit, request),
        *_on_data(plan, fit, request),
        *_on_tuning(plan),
        *(f"{line}." for line in describe_left_out(fit.points)),
    )


def metric_notes(settings: FitSettings) -> Iterator[str]:
    if settings.loss_name != "loss":
        yield f"Loss here is {settings.loss_name}."


def _on_law(plan: Plan, fit: FittedLaw) -> Iterator[str]:
    yield from metric_notes(fit.settings)
    if not len(fit.sample):
        yield "This law was given, not fitted: it has no interval, and holds only for its own data."
    elif plan.bet:
        yield str(explain_bet(fit, vars(plan)))
    yield from serious_warnings(fit)


def _on_cost(plan: Plan, fit: FittedLaw, request: PlanRequest) -> Iterator[str]:
    if not fit.cost.is_6nd and plan.count != "flops_per_token":
        factor = plan.flops / (6 * plan.params * plan.tokens)
        yield f"FLOPs follow what the runs logged: {factor:.3g} × 6ND at this size."
    if request.served_tokens:
        served = f"{format_size(request.served_tokens)} {plan.unit}"
        yield f"Serving {served} counts with training, against any budget too."
    if plan.needed_mfu is not None and request.flops is not None:
        speed = plan.needed_mfu * plan.hardware.peak / 1e12
        yield (
            f"The FLOPs given fit in the hours given at {plan.needed_mfu:.1%} MFU, "
            f"{speed:.3g} TFLOP/s a GPU. The plan keeps to the tighter of the two."
        )
    if "mfu" in plan.hardware.logged and request.gpu is not None:
        yield "The MFU is the ladder's; give mfu if the ladder ran on another device."


def _on_data(plan: Plan, fit: FittedLaw, request: PlanRequest) -> Iterator[str]:
    if request.quality != 1:
        yield f"What if: each token is worth {request.quality:g} of those that the law was fitted on."
    if plan.epochs and plan.repetition:
        if plan.epochs > 1.001 * (safe := safe_epochs(plan.repetition)):
            yield (
                f"The law of repeats is supported up to {safe:.3g} epochs, so this is a bet: it levels off "
                "where real loss rises again. Set max_epochs to stay safe."
            )
        if plan.epochs > 1 and plan.repetition.source == "published":
            yield "The repeat constants are those published for C4; their error is not in the intervals."
    elif plan.tokens > (corpus := corpus_size(fit.points)):
        yield (
            "The plan takes every token to be fresh, but the largest corpus that the runs recorded has "
            f"{format_size(corpus)}. Give unique_tokens to plan for repeats."
        )


def _on_tuning(plan: Plan) -> Iterator[str]:
    for name, tuned in plan.tuning.items():
        if tuned.at_edge > tuned.sweeps / 4:
            yield (
                f"In {tuned.at_edge} of {tuned.sweeps} sweeps the best {name} was the highest or lowest "
                "tried, so the suggestion may be off; widen the sweep."
            )
