"""`Plan`: the run to launch, how sure that is and what it costs, as data and in words."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.fitting.findings import Findings, labelled
from sl_tracker.fitting.fit_settings import COUNTS
from sl_tracker.fitting.intervals import describe_in_compute
from sl_tracker.fitting.repeated_data import Repetition
from sl_tracker.fitting.result import Optimum
from sl_tracker.fitting.summary import describe_conditions, describe_reach, describe_run, format_setting
from sl_tracker.planning.cluster import Cluster
from sl_tracker.planning.hyperparameters import TUNED_SETTINGS, TunedSetting
from sl_tracker.planning.launch import Launch, describe_launch
from sl_tracker.points.sizes import format_size
from sl_tracker.wording import format_dollars, format_flops, format_rough, with_interval

# A smaller price would be printed as zero.
_NOTABLE_PRICE = _NOTABLE_GAIN = 5e-5
# The printed plan gives its curve at these shares of the run.
_STAGES = (0.1, 0.25, 0.5, 0.75)


@dataclass(frozen=True)
class MatchedModel:
    """The model that a plan equals, and the plan's costs as multiples of that model's."""

    params: float
    tokens: float
    training_ratio: float
    serving_ratio: float


@dataclass(frozen=True)
class DenseModel:
    """The dense model that reaches a sparse plan's loss on the same tokens.

    Its size has an interval, and is infinite if no dense model does. `flops_ratio` is its cost over the
    plan's.
    """

    params: float
    low: float
    high: float
    flops_ratio: float


@dataclass(frozen=True)
class ScoreForecast:
    """The score that a planned run is expected to reach, with its interval at the plan's level."""

    name: str
    score: float
    low: float
    high: float


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Optimum):
    """The best run under a request's constraints, from `sl_tracker.plan`. Printing it explains it.

    Names that end in `_low` and `_high` bound intervals that hold `level`. They are NaN for a published or
    typed law, and infinite where some draws never reach the goal. `flops`, time and money are those of
    training alone.

    Attributes:
        count, unit: What N counts, and what D counts.
        needed_mfu: The MFU at which the FLOPs asked for would fit in the hours asked for, if both were given.
        valley_low, valley_high: The sizes whose loss on the same compute is `within` of the best.
        extra_loss, wasted: What the constraints on size cost, in loss and as a share of the compute.
        size_is_constrained: Whether any of those constraints binds.
        candidates: A row for each size that was offered in `params`.
        match, score, epochs, repetition: These are filled in where they apply.
        inputs, at: The best value of each further input that was left free, and the values that were given.
        tuning: For each free input, and for a learning rate or a batch size that the study swept, the best
            value with its interval and the price of missing it.
        reach_inputs: How far out the inputs lie, where 1 is the edge of what was tried.
        total_params, dense: With experts, all the parameters, and the dense model of equal loss.
        launch: The shape, batch size, warm-up, learning rate and steps of the run. If it is None, one of the
            assumptions says why.
        schedule, curve: With the study's curves, the schedule in words, and a table of the run's `step`,
            `tokens`, `lr`, `loss`, `low` and `high` under it. Without them both are empty.
        decays: For each share of the steps that could `decay`, the final `loss`, and its `change` as a share,
            with `change_low` and `change_high`.
        conditions: The goals, constraints and what-ifs that the plan was given, in words.
        findings: What may be wrong with the law or the run, with the one that matters most first.
        columns: The columns that gave the law its N, D, FLOPs and loss.
        assumptions, sources: What the costs rest on, and what N and the loss stand for, in sentences.
    """

    flops_low: float
    flops_high: float
    serving_flops: float
    count: str
    unit: str
    hardware: Cluster
    needed_mfu: float | None
    within: float
    valley_low: float
    valley_high: float
    match: MatchedModel | None
    score: ScoreForecast | None
    repetition: Repetition | None
    tuning: dict[str, TunedSetting]
    launch: Launch | None = None
    schedule: str = ""
    curve: pd.DataFrame = field(default_factory=pd.DataFrame)
    decays: pd.DataFrame = field(default_factory=pd.DataFrame)
    epochs: float | None = None
    inputs: dict[str, float] = field(default_factory=dict)
    at: dict[str, float] = field(default_factory=dict)
    reach_inputs: float = 0.0
    total_params: float | None = None
    dense: DenseModel | None = None
    extra_loss: float = 0.0
    extra_loss_low: float = 0.0
    extra_loss_high: float = 0.0
    wasted: float = 0.0
    wasted_low: float = 0.0
    wasted_high: float = 0.0
    candidates: pd.DataFrame = field(default_factory=pd.DataFrame)
    size_is_constrained: bool = False
    conditions: tuple[str, ...] = ()
    findings: Findings = field(default_factory=Findings)
    assumptions: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    columns: dict[str, str] = field(default_factory=dict)

    @property
    def failed_checks(self) -> bool:
        """Whether the law failed its checks, so that nobody should spend on this plan."""
        return self.findings.failed

    @property
    def notes(self) -> tuple[str, ...]:
        """The findings, the assumptions and the sources, in sentences."""
        return (*map(labelled, self.findings), *self.assumptions, *self.sources)

    @property
    def ratio_unit(self) -> str:
        return "times N" if self.count == "flops_per_token" else "per parameter"

    @property
    def tokens_per_param(self) -> float:
        return self.tokens / self.params

    @property
    def gpu_hours(self) -> float:
        return self.hardware.gpu_hours(self.flops)

    @property
    def days(self) -> float:
        return self.hardware.days(self.flops)

    @property
    def dollars(self) -> float:
        return self.hardware.dollars(self.flops)

    @property
    def dollars_low(self) -> float:
        return self.hardware.dollars(self.flops_low)

    @property
    def dollars_high(self) -> float:
        return self.hardware.dollars(self.flops_high)

    def record(self) -> dict[str, Any]:
        """Give every attribute by name, as `--json` prints them."""
        derived = ("tokens_per_param", "gpu_hours", "days", "dollars", "dollars_low", "dollars_high")
        return (
            vars(self) | {name: getattr(self, name) for name in (*derived, "notes")} | self.findings.record()
        )

    def __repr__(self) -> str:
        run = describe_run(self.params, self.tokens, self.count, self.unit)
        return f"<Plan {'on a fit that failed its checks: ' * self.failed_checks}{run}, loss {self.loss:.4g}>"

    def __str__(self) -> str:
        facts = plan_rows(self)
        width = max(13, *(len(label) for label, _ in facts))
        rows = "\n".join(f"  {label:<{width}} {text}" for label, text in facts)
        candidates = [_candidates(self.candidates)] if len(self.candidates) > 1 else []
        headline = "\n".join(
            filter(None, [f"Train {_headline(self)}.", describe_conditions(self.conditions)])
        )
        answer = self.findings.around(headline, rows, *candidates)
        return "\n".join([answer, "", *self.assumptions, *self.sources])


class Impossible(InputError):
    """No run meets the request. `nearest` is the closest plan that can be had."""

    def __init__(self, reason: str, nearest: Plan) -> None:
        failure = f"the fit failed its checks. {nearest.findings[0]} By it, " if nearest.failed_checks else ""
        offer = f"The nearest possible plan is {_headline(nearest)}; N counts {COUNTS[nearest.count]}"
        super().__init__(f"{failure}{reason}. {offer}")
        self.nearest = nearest


def _headline(plan: Plan) -> str:
    run = describe_run(plan.params, plan.tokens, plan.count, plan.unit)
    score = f" and {plan.score.name} {plan.score.score:.3g}" if plan.score else ""
    return f"{run} ({format_flops(plan.flops)} FLOPs) for a loss of {plan.loss:.4g}{score}"


def plan_rows(plan: Plan) -> list[tuple[str, str]]:
    """Give the plan's facts, each with its label."""
    launch = [("launch", describe_launch(vars(plan.launch), plan.unit))] if plan.launch else []
    return [
        *_run_rows(plan),
        *launch,
        *_curve_rows(plan),
        *_cost_rows(plan),
        *_shape_rows(plan),
        *_recipe_rows(plan),
    ]


def _run_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    yield "params", with_interval(format_size, plan.params, plan.params_low, plan.params_high, plan.level)
    tokens = with_interval(format_size, plan.tokens, plan.tokens_low, plan.tokens_high, plan.level)
    yield plan.unit, f"{tokens}, {format_rough(plan.tokens_per_param)} {plan.ratio_unit}"
    yield "loss", with_interval("{:.4g}".format, plan.loss, plan.low, plan.high, plan.level)
    if worth := describe_in_compute(plan.compute_low, plan.compute_high):
        yield "in compute", f"the loss's interval is {worth}"
    if score := plan.score:
        forecast = with_interval("{:.4g}".format, score.score, score.low, score.high, plan.level)
        yield "score", f"{score.name} {forecast}"
    if not math.isnan(plan.reach_flops):
        yield "reach", describe_reach(vars(plan)) + (": a bet" if plan.bet else "")


def _curve_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    if not plan.schedule:
        return
    end = plan.curve.iloc[-1]
    final = with_interval("{:.4g}".format, end["loss"], end["low"], end["high"], plan.level)
    yield "schedule", f"{plan.schedule}; it ends at {final}"
    stages = plan.curve.iloc[
        sorted({plan.curve["step"].searchsorted(share * end["step"]) for share in _STAGES})
    ]
    losses = (f"{loss:.4g} at step {step:,.0f}" for step, loss in stages[["step", "loss"]].to_numpy())
    yield "on the way", ", ".join(losses)
    best = plan.decays.sort_values("change").iloc[0]
    change = with_interval(format_gain, best["change"], best["change_low"], best["change_high"], plan.level)
    better = f"one {describe_decay(best['decay'])} would change the loss by {change}"
    yield "other decays", better if best["change"] < -_NOTABLE_GAIN else "no other length is expected to gain"


def describe_decay(share: float) -> str:
    return (
        "over all steps after the warm-up" if share == 1 else f"over the last {100 * share:.3g}% of the steps"
    )


def format_gain(change: float) -> str:
    return f"{change:+.2%}".replace("-", "−") if change else "0"


def _cost_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    yield "FLOPs", with_interval(format_flops, plan.flops, plan.flops_low, plan.flops_high, plan.level)
    if plan.serving_flops:
        price = format_dollars(plan.hardware.dollars(plan.serving_flops))
        yield "serving", f"{format_flops(plan.serving_flops)} FLOPs more, {price} at the same MFU and price"
    yield "hardware", str(plan.hardware)
    yield "time", describe_time(plan)
    yield "cost", with_interval(format_dollars, plan.dollars, plan.dollars_low, plan.dollars_high, plan.level)
    if match := plan.match:
        training, serving = format_rough(match.training_ratio), format_rough(match.serving_ratio)
        costs = f"{training}× the training cost and {serving}× the serving cost"
        yield "matches", f"{format_size(match.params)} on {format_size(match.tokens)} {plan.unit}, at {costs}"


def describe_time(plan: Plan) -> str:
    return f"{format_rough(plan.gpu_hours)} GPU-hours, {_duration(plan.days)}"


def _duration(days: float) -> str:
    if days >= 1:
        return f"{format_rough(days)} days"
    return f"{format_rough(24 * days)} hours" if 24 * days >= 1 else f"{format_rough(24 * 60 * days)} minutes"


def _shape_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    sizes = f"{format_size(plan.valley_low)} to {format_size(plan.valley_high)}"
    proviso = ", were the size free" if plan.size_is_constrained else ""
    if not math.isnan(plan.valley_low):
        yield "valley", f"{sizes} come within {plan.within:g} of the best loss on this compute{proviso}"
    if plan.wasted or len(plan.candidates):
        extra = with_interval(
            "{:+.4f}".format, plan.extra_loss, plan.extra_loss_low, plan.extra_loss_high, plan.level
        )
        wasted = with_interval("{:.1%}".format, plan.wasted, plan.wasted_low, plan.wasted_high, plan.level)
        yield "price of size", f"{extra} in loss; {wasted} of the compute is wasted"


def _recipe_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    if plan.epochs and (law := plan.repetition):
        yield "epochs", format_rough(plan.epochs)
        repeats = with_interval(
            format_rough, law.token_repeats, law.token_repeats_low, law.token_repeats_high, plan.level
        )
        error = f", {law.error:.1%} median error on {law.points} repeated points" if law.points else ""
        yield "repeats", f"R_D* {repeats}, R_N* {format_rough(law.param_repeats)} ({law.source}{error})"
    for name, tuned in plan.tuning.items():
        text = with_interval(format_setting, tuned.value, tuned.low, tuned.high, plan.level)
        text += f", from {tuned.formula}" * bool(tuned.formula)
        if not tuned.is_separable:
            text += "; not determined by these runs"
        elif tuned.price >= _NOTABLE_PRICE:
            text += f"; {format_setting(tuned.missed)} would cost {tuned.price:+.4f} in loss"
        yield TUNED_SETTINGS.get(name, name), text
    if plan.total_params:
        yield "total params", format_size(plan.total_params)
    if (dense := plan.dense) and math.isinf(dense.params):
        yield "dense equal", f"no dense model reaches this loss on these {plan.unit}"
    elif dense:
        size = with_interval(format_size, dense.params, dense.low, dense.high, plan.level)
        yield (
            "dense equal",
            f"{size} on the same {plan.unit}, at {format_rough(dense.flops_ratio)}× the FLOPs",
        )


def _candidates(table: pd.DataFrame) -> str:
    formats: dict[str, Callable[[float], str]] = {
        "params": format_size,
        "tokens": format_size,
        "flops": format_flops,
        "loss": "{:.4f}".format,
        "extra_loss": "{:+.4f}".format,
        "wasted": "{:.1%}".format,
        "chance_best": "{:.0%}".format,
    }
    shown = {name: table[name].map(show, na_action="ignore") for name, show in formats.items()}
    return pd.DataFrame(shown).dropna(axis=1, how="all").to_string(index=False, na_rep="–")
