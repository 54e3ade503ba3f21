"""A plan in words."""

import math
from collections.abc import Callable, Iterator

import pandas as pd

from sl_tracker.fitting.settings import COUNTS
from sl_tracker.fitting.summary import describe_reach
from sl_tracker.planning.result import Plan
from sl_tracker.points.wording import compute, dollars, ranged, rough, size

_SETTINGS: dict[str, tuple[str, Callable[[float], str]]] = {
    "lr": ("learning rate", "{:.3g}".format),
    "batch_tokens": ("batch tokens", size),
    "batch_size": ("batch size", size),
}


def rows_of(plan: Plan) -> list[tuple[str, str]]:
    """The plan's facts, each with its label."""
    return [*_run_rows(plan), *_cost_rows(plan), *_shape_rows(plan), *_recipe_rows(plan)]


def as_text(plan: Plan) -> str:
    parts = [f"Train {plan.headline}.", "\n".join(f"  {label:<13} {text}" for label, text in rows_of(plan))]
    if len(plan.candidates) > 1:
        parts.append(_candidates(plan.candidates))
    return "\n\n".join([*parts, "\n".join([f"N counts {COUNTS[plan.count]}.", *plan.notes])])


def _run_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    yield "params", ranged(size, plan.params, plan.params_low, plan.params_high)
    tokens = ranged(size, plan.tokens, plan.tokens_low, plan.tokens_high)
    ratio = "times N" if plan.count == "flops_per_token" else "per parameter"
    yield plan.unit, f"{tokens}, {rough(plan.tokens_per_param)} {ratio}"
    yield "loss", ranged("{:.4g}".format, plan.loss, plan.low, plan.high)
    if score := plan.score:
        yield "score", f"{score.name} {ranged('{:.4g}'.format, score.score, score.low, score.high)}"
    if not math.isnan(plan.reach_flops):
        yield "reach", describe_reach(vars(plan)) + (": a bet" if plan.bet else "")


def _cost_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    yield "FLOPs", ranged(compute, plan.flops, plan.flops_low, plan.flops_high)
    if plan.serving_flops:
        price = dollars(plan.hardware.dollars(plan.serving_flops))
        yield "serving", f"{compute(plan.serving_flops)} FLOPs more, {price} at the same MFU and price"
    yield "hardware", str(plan.hardware)
    yield "time", f"{rough(plan.gpu_hours)} GPU-hours, {_wait(plan.days)}"
    yield "cost", ranged(dollars, plan.dollars, plan.dollars_low, plan.dollars_high)
    if match := plan.match:
        training, serving = rough(match.training_ratio), rough(match.serving_ratio)
        costs = f"{training}× the training cost and {serving}× the serving cost"
        yield "matches", f"{size(match.params)} on {size(match.tokens)} {plan.unit}, at {costs}"


def _wait(days: float) -> str:
    if days >= 1:
        return f"{rough(days)} days"
    return f"{rough(24 * days)} hours" if 24 * days >= 1 else f"{rough(24 * 60 * days)} minutes"


def _shape_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    sizes = f"{size(plan.valley_low)} to {size(plan.valley_high)}"
    yield "valley", f"{sizes} come within {plan.within:g} of the best loss on this compute"
    if plan.wasted or len(plan.candidates):
        extra = ranged("{:+.4f}".format, plan.extra_loss, plan.extra_loss_low, plan.extra_loss_high)
        wasted = ranged("{:.1%}".format, plan.wasted, plan.wasted_low, plan.wasted_high)
        yield "price of size", f"{extra} in loss; {wasted} of the compute is wasted"


def _recipe_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    if plan.epochs and (law := plan.repetition):
        yield "epochs", rough(plan.epochs)
        repeats = ranged(rough, law.token_repeats, law.token_repeats_low, law.token_repeats_high)
        error = f", {law.error:.1%} median error on {law.points} repeated points" if law.points else ""
        yield "repeats", f"R_D* {repeats}, R_N* {rough(law.param_repeats)} ({law.source}{error})"
    for name, tuned in plan.tuning.items():
        label, show = _SETTINGS[name]
        yield label, f"{ranged(show, tuned.value, tuned.low, tuned.high)}, from {tuned.formula}"


def _candidates(table: pd.DataFrame) -> str:
    formats: dict[str, Callable[[float], str]] = {
        "params": size,
        "tokens": size,
        "flops": compute,
        "loss": "{:.4f}".format,
        "extra_loss": "{:+.4f}".format,
        "wasted": "{:.1%}".format,
        "chance_best": "{:.0%}".format,
    }
    shown = {name: table[name].map(show, na_action="ignore") for name, show in formats.items()}
    return pd.DataFrame(shown).dropna(axis=1, how="all").to_string(index=False, na_rep="–")
