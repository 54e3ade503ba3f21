"""A plan in words."""

import math
from collections.abc import Callable, Iterator

import pandas as pd

from sl_tracker.fitting.settings import COUNTS
from sl_tracker.fitting.summary import describe_reach
from sl_tracker.planning.amounts import compute, size
from sl_tracker.planning.result import Plan

_SETTINGS: dict[str, tuple[str, Callable[[float], str]]] = {
    "lr": ("learning rate", "{:.3g}".format),
    "batch_tokens": ("batch tokens", size),
}


def as_text(plan: Plan) -> str:
    rows = [*_run_rows(plan), *_cost_rows(plan), *_shape_rows(plan), *_recipe_rows(plan)]
    parts = [f"Train {plan.headline}.", "\n".join(f"  {label:<14}{text}" for label, text in rows)]
    if len(plan.candidates) > 1:
        parts.append(_candidates(plan.candidates))
    return "\n\n".join([*parts, "\n".join([f"N counts {COUNTS[plan.count]}.", *plan.notes])])


def _run_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    yield "params", _ranged(size, plan.params, plan.params_low, plan.params_high)
    tokens = _ranged(size, plan.tokens, plan.tokens_low, plan.tokens_high)
    yield "tokens", f"{tokens}, {_number(plan.tokens_per_param)} per parameter"
    yield "loss", _ranged("{:.4g}".format, plan.loss, plan.low, plan.high)
    if score := plan.score:
        yield "score", f"{score.name} {_ranged('{:.4g}'.format, score.score, score.low, score.high)}"
    if not math.isnan(plan.reach_flops):
        yield "reach", describe_reach(vars(plan)) + (": a bet" if plan.bet else "")


def _cost_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    yield "FLOPs", _ranged(compute, plan.flops, plan.flops_low, plan.flops_high)
    if plan.serving_flops:
        dollars = _dollars(plan.hardware.dollars(plan.serving_flops))
        yield "serving", f"{compute(plan.serving_flops)} FLOPs more, {dollars} at the same MFU and price"
    yield "hardware", str(plan.hardware)
    wait = f"{_number(plan.days)} days" if plan.days >= 1 else f"{_number(24 * plan.days)} hours"
    yield "time", f"{_number(plan.gpu_hours)} GPU-hours, {wait}"
    yield "cost", _ranged(_dollars, plan.dollars, plan.dollars_low, plan.dollars_high)
    if match := plan.match:
        costs = f"{_number(match.training_ratio)}× the training cost, {_number(match.serving_ratio)}× the serving cost"
        yield "matches", f"{size(match.params)} on {size(match.tokens)} tokens, at {costs}"


def _shape_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    sizes = f"{size(plan.valley_low)} to {size(plan.valley_high)}"
    yield "valley", f"{sizes} come within {plan.within:g} of the best loss on this compute"
    if plan.wasted or len(plan.candidates):
        extra = _ranged("{:+.4f}".format, plan.extra_loss, plan.extra_loss_low, plan.extra_loss_high)
        wasted = _ranged("{:.1%}".format, plan.wasted, plan.wasted_low, plan.wasted_high)
        yield "price of size", f"{extra} in loss; {wasted} of the compute is wasted"


def _recipe_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    if plan.epochs and (law := plan.repetition):
        yield "epochs", _number(plan.epochs)
        repeats = _ranged(_number, law.token_repeats, law.token_repeats_low, law.token_repeats_high)
        error = f", {law.error:.1%} median error on {law.points} repeated points" if law.points else ""
        yield "repeats", f"R_D* {repeats}, R_N* {_number(law.param_repeats)} ({law.source}{error})"
    for name, tuned in plan.tuning.items():
        label, show = _SETTINGS[name]
        yield label, f"{_ranged(show, tuned.value, tuned.low, tuned.high)}, from {tuned.formula}"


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


def _ranged(show: Callable[[float], str], value: float, low: float, high: float) -> str:
    if math.isnan(low) or show(low) == show(high):
        return show(value)
    return f"{show(value)} (95%: {show(low)} to {show(high)})"


def _number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}" if value < 1e6 else size(value)


def _dollars(value: float) -> str:
    return f"${_number(value)}" if math.isfinite(value) else size(value)
