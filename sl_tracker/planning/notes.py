"""What a reader must know before acting on a plan."""

from collections.abc import Iterator

from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.settings import Settings
from sl_tracker.fitting.summary import bet_on, describe_left_out, loss_name, warnings_on
from sl_tracker.planning.corpus import Repetition
from sl_tracker.planning.measured import corpus_size
from sl_tracker.planning.request import Request
from sl_tracker.planning.result import Plan
from sl_tracker.points.wording import size

# Up to here the paper found repeats almost as good as fresh data.
_SAFE_EPOCHS = 4


def safe_epochs(repetition: Repetition) -> float:
    return repetition.supported_epochs if repetition.supported_epochs > _SAFE_EPOCHS else _SAFE_EPOCHS


def notes_on(plan: Plan, fit: Fit, request: Request) -> tuple[str, ...]:
    return (
        *_on_law(plan, fit),
        *_on_cost(plan, fit, request),
        *_on_data(plan, fit, request),
        *_on_tuning(plan),
        *(f"{line}." for line in describe_left_out(fit)),
    )


def on_metric(settings: Settings) -> Iterator[str]:
    if loss_name(settings) != "loss":
        yield f"Loss here is {loss_name(settings)}."


def _on_law(plan: Plan, fit: Fit) -> Iterator[str]:
    yield from on_metric(fit.settings)
    if not len(fit.sample):
        yield "This law was given, not fitted: it has no interval, and holds only for its own data."
    elif plan.bet:
        yield str(bet_on(fit, vars(plan)))
    yield from warnings_on(fit)


def _on_cost(plan: Plan, fit: Fit, request: Request) -> Iterator[str]:
    if not fit.cost.is_6nd and plan.count != "flops_per_token":
        factor = plan.flops / (6 * plan.params * plan.tokens)
        yield f"FLOPs follow what the runs logged: {factor:.3g} × 6ND at this size."
    if request.served_tokens:
        served = f"{size(request.served_tokens)} {plan.unit}"
        yield f"Serving {served} counts with training, against any budget too."
    if plan.needed_mfu is not None and request.flops is not None:
        speed = plan.needed_mfu * plan.hardware.peak / 1e12
        yield (
            f"The FLOPs given fit in the hours given at {plan.needed_mfu:.1%} MFU, "
            f"{speed:.3g} TFLOP/s a GPU. The plan keeps to the tighter of the two."
        )
    if "mfu" in plan.hardware.logged and request.gpu is not None:
        yield "The MFU is the ladder's; give mfu if the ladder ran on another device."


def _on_data(plan: Plan, fit: Fit, request: Request) -> Iterator[str]:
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
    elif plan.tokens > (corpus := corpus_size(fit)):
        yield (
            "The plan takes every token to be fresh, but the largest corpus that the runs recorded has "
            f"{size(corpus)}. Give unique_tokens to plan for repeats."
        )


def _on_tuning(plan: Plan) -> Iterator[str]:
    for name, tuned in plan.tuning.items():
        if tuned.at_edge > tuned.sweeps / 4:
            yield (
                f"In {tuned.at_edge} of {tuned.sweeps} sweeps the best {name} was the highest or lowest "
                "tried, so the suggestion may be off; widen the sweep."
            )
