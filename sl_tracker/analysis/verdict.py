"""What to train, how sure that is and what to watch out for, as plain text for every output."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sl_tracker.fitting.backtests import failed
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.findings import BET, NOTE, SOUND, Badge, Findings
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.fitting.intervals import describe_in_compute
from sl_tracker.fitting.result import Forecast
from sl_tracker.fitting.run_findings import findings_on
from sl_tracker.fitting.summary import (
    describe_conditions,
    describe_reach,
    describe_run,
    describe_sources,
    format_setting,
)
from sl_tracker.fitting.with_inputs import UNSEEN_INPUTS
from sl_tracker.laws.forms import FLOPS, PARAMS, TOKENS
from sl_tracker.planning.plans import Plan, describe_time
from sl_tracker.planning.request import BUDGET_KEYWORDS, HARDWARE_KEYWORDS, PlanRequest
from sl_tracker.points.sizes import format_size
from sl_tracker.wording import (
    format_dollars,
    format_flops,
    format_level,
    format_number,
    format_percent,
    format_ratio,
    listed,
    pluralize,
)

_NAMED_DOMAINS = 4


@dataclass(frozen=True)
class KeyFigure:
    label: str
    value: str
    detail: str

    def __str__(self) -> str:
        return f"{self.label}: {self.value} ({self.detail})."


@dataclass(frozen=True)
class Verdict:
    """The recommendation in words.

    Attributes:
        warnings: Every finding, with the one that matters most first. The badges and the caveat follow from
            these alone.
        conditions: The goals, constraints and what-ifs that the headline depends on.
        sources: Sentences that say what N and L are, and which columns gave them.
        changed: What changed since the previous fit. It is empty for a first fit.
    """

    headline: str
    facts: tuple[KeyFigure, ...]
    warnings: Findings
    conditions: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    changed: str = ""

    @property
    def caveat(self) -> str:
        """The sentence that must come before the headline, if there is one."""
        return self.warnings.caveat

    @property
    def given(self) -> str:
        """The conditions as one sentence, which belongs beside the headline. It is empty without any."""
        return describe_conditions(self.conditions)

    @property
    def badges(self) -> tuple[Badge, ...]:
        """The standing of the law, and that of the recommended run."""
        if any(found.name == BET for found in self.warnings):
            return self.warnings.badge, Badge("A bet", NOTE)
        # The reach of a law that is in doubt is no comfort.
        reach = () if self.warnings.doubts else (Badge("Within backtested reach", SOUND),)
        return self.warnings.badge, *reach

    @property
    def lines(self) -> tuple[str, ...]:
        return (*map(str, self.facts), *filter(None, [self.changed]))

    @property
    def urgent(self) -> tuple[Diagnostic, ...]:
        """The warnings that even a reader in a hurry must see."""
        return self.warnings.urgent

    @property
    def notes(self) -> tuple[Diagnostic, ...]:
        """The other warnings."""
        return self.warnings.notes

    def __str__(self) -> str:
        return self.warnings.around("\n".join(filter(None, [self.headline, self.given, *self.lines])))


def build_verdict(
    fit: FittedLaw, run: Forecast, request: PlanRequest, alerts: Sequence[Diagnostic], changed: str
) -> Verdict:
    """Word the recommended run, which is a `Plan` unless the law has only one variable."""
    settings = fit.settings
    value, low, high = map(format_number, settings.in_metric(run.loss, run.low, run.high))
    ends = f"{format_level(run.level)}: {low} to {high}"
    detail = ", ".join(filter(None, [ends, describe_in_compute(run.compute_low, run.compute_high)]))
    facts = [KeyFigure(f"Forecast {settings.metric}", value, detail)]
    if isinstance(run, Plan):
        shares = (
            f", spending {format_flops(run.flops)} FLOPs on training and keeping "
            f"{format_flops(run.serving_flops)} FLOPs for serving"
        )
        serving = shares if run.serving_flops else ""
        model = describe_run(run.params, run.tokens, run.count, run.unit)
        headline = f"With {format_flops(run.flops + run.serving_flops)} FLOPs, train {model}{serving}."
        facts += _plan_figures(fit, run, request)
        found, conditions = run.findings, run.conditions
    else:
        (scale,) = fit.law.scales
        amount, reach = {
            PARAMS: (f"{format_size(run.params)} {settings.size_unit}", run.reach_params),
            TOKENS: (f"{format_size(run.tokens)} {fit.data_unit}", run.reach_tokens),
            FLOPS: (f"{format_flops(run.flops)} FLOPs", run.reach_flops),
        }[scale]
        headline = f"With {amount}, expect {settings.metric} {value}."
        facts.append(KeyFigure("Reach", format_ratio(reach), f"the largest {scale.symbol} fitted"))
        found, conditions = Findings([*findings_on(fit, vars(run)), _no_optimum(fit, request)]), ()
    facts.append(_holdout_figure(fit))
    warnings = Findings([*found, *alerts])
    return Verdict(headline, tuple(facts), warnings, conditions, describe_sources(fit), changed)


def _plan_figures(fit: FittedLaw, plan: Plan, request: PlanRequest) -> Iterator[KeyFigure]:
    size, low, high = map(format_size, (plan.params, plan.params_low, plan.params_high))
    if low != high:
        tokens = f"{format_size(plan.tokens_low)} to {format_size(plan.tokens_high)} {plan.unit}"
        detail = f"{format_level(plan.level)}: {low} to {high}, on {tokens}"
    elif plan.size_is_constrained:
        detail = f"set by the constraints; a free choice would need {plan.wasted:.0%} less compute"
    else:
        detail = "the same in every draw"
    if not math.isnan(plan.valley_low):
        yield KeyFigure("Model size", size, detail)
    yield from _input_figures(fit, plan)
    yield KeyFigure(
        "Reach", format_ratio(plan.reach_flops), f"the largest runs: {describe_reach(vars(plan))}"
    )
    if request.given.keys() & {"hours", "dollars", *HARDWARE_KEYWORDS}:
        yield KeyFigure("Cost", format_dollars(plan.dollars), f"{describe_time(plan)}, on {plan.hardware}")


def _input_figures(fit: FittedLaw, plan: Plan) -> Iterator[KeyFigure]:
    for name in fit.settings.inputs:
        if tuned := plan.tuning.get(name):
            value, low, high = map(format_setting, (tuned.value, tuned.low, tuned.high))
            detail = (
                f"{format_level(plan.level)}: {low} to {high}" if low != high else "the same in every draw"
            )
            yield KeyFigure(
                f"Best {name}", value, detail if tuned.is_separable else "not determined by these runs"
            )
    weights = sorted(((plan.inputs | plan.at)[name], name) for name in fit.settings.mixture)[::-1]
    if shares := [f"{weight:.0%} {name}" for weight, name in weights if weight >= 0.005]:
        others = shares[1:_NAMED_DOMAINS] + [f"{len(shares) - _NAMED_DOMAINS} more"] * (
            len(shares) > _NAMED_DOMAINS
        )
        yield KeyFigure(
            f"Best {weights[0][1]}" if weights[0][1] in plan.inputs else weights[0][1],
            f"{weights[0][0]:.0%}",
            f"with {listed(others) or 'nothing else'}",
        )
    if plan.dense and math.isfinite(plan.dense.params):
        total = f"; this one has {format_size(plan.total_params)} in total" if plan.total_params else ""
        yield KeyFigure(
            "Dense equal", format_size(plan.dense.params), f"parameters, on the same {plan.unit}{total}"
        )


def _no_optimum(fit: FittedLaw, request: PlanRequest) -> Diagnostic:
    finding = f"The {fit.settings.law} law has one variable, so it cannot trade model size against tokens."
    step = (
        "fit the default law" if fit.points["tokens"].notna().any() else "add each run's tokens to the table"
    )
    advice = f"For a plan, {step}."
    if ignored := [name for name in request.given if name not in (*BUDGET_KEYWORDS, *HARDWARE_KEYWORDS)]:
        return Diagnostic("ignored_request", False, f"{finding} It ignores {listed(ignored)}.", advice)
    return Diagnostic("no_optimum", False, finding, advice)


def _holdout_figure(fit: FittedLaw) -> KeyFigure:
    error, tests = fit.holdout_error, fit.backtests
    if math.isnan(error):
        detail = "too few points remain without the largest size"
        if len(unseen := tests.loc[tests["test"] == UNSEEN_INPUTS, "error"]):
            error, detail = unseen.iloc[0], "the miss on runs whose inputs were hidden"
    else:
        detail = (
            f"the miss on the largest of {pluralize(fit.sample.size.max() + 1, 'size')}, fitted without it"
        )
    if len(tests):
        detail += f"; {len(tests) - failed(tests).sum()} of {pluralize(len(tests), 'backtest')} held"
    return KeyFigure("Held-out error", format_percent(error), detail)
