"""What a plan was given, what it assumes, and what may be wrong with it beyond its forecast."""

import math
from collections.abc import Iterator

from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.fit_settings import FitSettings, size_unit
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.fitting.repeated_data import TrainingData
from sl_tracker.fitting.summary import describe_data, describe_values, format_setting
from sl_tracker.planning.plans import Plan
from sl_tracker.planning.request import PlanRequest
from sl_tracker.points.sizes import format_size
from sl_tracker.wording import format_dollars, format_flops, format_rough, listed

_SIZES_NAMED = 5


def conditions_of(plan: Plan, request: PlanRequest, data: TrainingData) -> Iterator[str]:
    """Name each goal, constraint and what-if. A budget in FLOPs is left out, since the headline has it."""
    if request.hours:
        yield f"{format_rough(request.hours)} hours on {plan.hardware.gpus:,.0f} × {plan.hardware.gpu}"
    if request.dollars:
        yield f"at most {format_dollars(request.dollars)}"
    if request.loss:
        yield f"a goal of loss {request.loss:g}"
    for name, target in (request.score or {}).items():
        yield f"a goal of {name} {target:g}"
    if request.match:
        size, tokens = map(format_size, request.match)
        yield f"a goal of matching {size} on {tokens} {plan.unit}"
    if sizes := [format_size(size) for size in request.params or ()]:
        few = len(sizes) <= _SIZES_NAMED
        yield f"a size of {listed(sizes, 'or')}" if few else f"one of {len(sizes)} sizes"
    if request.max_params:
        yield f"at most {format_size(request.max_params)} {size_unit(plan.count)}"
    yield from _input_conditions(plan, request)
    if request.tokens_per_param:
        yield f"{request.tokens_per_param:g} {plan.unit} {plan.ratio_unit}"
    if request.served_tokens:
        yield f"{format_size(request.served_tokens)} {plan.unit} to serve"
    if request.max_epochs:
        yield f"at most {request.max_epochs:g} epoch{'' if request.max_epochs == 1 else 's'}"
    yield from describe_data(data, plan.tokens, plan.unit)


def _input_conditions(plan: Plan, request: PlanRequest) -> Iterator[str]:
    if request.max_total_params:
        yield f"at most {format_size(request.max_total_params)} parameters in total"
    if request.at:
        yield describe_values(request.at)
    for name, (low, high) in (request.bounds or {}).items():
        yield f"{name} " + " and ".join(
            [f"at least {low:g}"] * math.isfinite(low) + [f"at most {high:g}"] * math.isfinite(high)
        )
    for name, tokens in (request.domain_tokens or {}).items():
        yield f"{format_size(tokens)} unique {plan.unit} for {name}"
    if request.extrapolate:
        yield "inputs beyond those that were tried"


def metric_notes(settings: FitSettings) -> Iterator[str]:
    if settings.loss_name != "loss":
        yield f"Loss here is {settings.loss_name}."


def assumptions_of(plan: Plan, fit: FittedLaw, request: PlanRequest) -> Iterator[str]:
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


def idle_compute(budget: float) -> Diagnostic:
    return Diagnostic(
        "idle_compute",
        False,
        f"The limits on size or data bind, not the budget of {format_flops(budget)} FLOPs: more compute than "
        "this plan's would not lower the loss.",
        "Lift a limit, or keep the rest.",
    )


def sweep_edges(plan: Plan) -> Iterator[Diagnostic]:
    for name, tuned in plan.tuning.items():
        if tuned.edge:
            yield Diagnostic(
                "input_edge",
                False,
                f"The best {name}, {format_setting(tuned.value)}, is at or near the edge of what was "
                f"tried, so a {'higher' if tuned.edge == 'highest' else 'lower'} value may be better still.",
                "Try one on a small model.",
            )
        if name not in plan.inputs and tuned.at_edge > tuned.sweeps / 4:
            yield Diagnostic(
                "sweep_edge",
                False,
                f"In {tuned.at_edge} of {tuned.sweeps} sweeps the best {name} was the highest or lowest "
                "tried.",
                "The suggestion may be off, so widen the sweep.",
            )
