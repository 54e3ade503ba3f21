"""What to train, how sure that is and what to watch out for, as plain text for every output."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.fitting.result import Forecast
from sl_tracker.fitting.summary import BET, describe_reach, describe_run, explain_bet
from sl_tracker.laws.forms import FLOPS, PARAMS, TOKENS
from sl_tracker.planning.plans import Plan
from sl_tracker.points.sizes import format_size
from sl_tracker.wording import format_flops, format_number, format_percent, format_ratio, pluralize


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

    `warnings` has the serious ones first and then any bet. `changed` is empty for a first fit.
    """

    headline: str
    facts: tuple[KeyFigure, ...]
    warnings: tuple[Diagnostic, ...]
    changed: str = ""

    @property
    def lines(self) -> tuple[str, ...]:
        return (*map(str, self.facts), *filter(None, [self.changed]))

    @property
    def urgent(self) -> tuple[Diagnostic, ...]:
        """The warnings that even a reader in a hurry must see."""
        return tuple(found for found in self.warnings if found.serious or found.name == BET)

    def __str__(self) -> str:
        warnings = [f"{found.label}: {found}" for found in self.warnings]
        return "\n".join([self.headline, *self.lines, *warnings])


def build_verdict(fit: FittedLaw, run: Forecast, alerts: Sequence[Diagnostic], changed: str) -> Verdict:
    """Word the recommended run, which is a `Plan` unless the law has only one variable."""
    settings = fit.settings
    value, low, high = map(format_number, settings.in_metric(run.loss, run.low, run.high))
    facts = [KeyFigure(f"Forecast {settings.metric}", value, f"95%: {low} to {high}")]
    found = [explain_bet(fit, vars(run))] if run.bet else []
    if isinstance(run, Plan):
        serving = (
            f", keeping {format_flops(run.serving_flops)} FLOPs for serving" if run.serving_flops else ""
        )
        model = describe_run(run.params, run.tokens, run.count, run.unit)
        headline = f"With {format_flops(run.flops + run.serving_flops)} FLOPs, train {model}{serving}."
        sizes = f"{format_size(run.params_low)} to {format_size(run.params_high)}"
        tokens = f"{format_size(run.tokens_low)} to {format_size(run.tokens_high)} {run.unit}"
        facts.append(KeyFigure("Model size", format_size(run.params), f"95%: {sizes}, on {tokens}"))
        reach, against = run.reach_flops, f"the largest runs: {describe_reach(vars(run))}"
    else:
        (scale,) = fit.law.scales
        amount, reach = {
            PARAMS: (f"{format_size(run.params)} {settings.size_unit}", run.reach_params),
            TOKENS: (f"{format_size(run.tokens)} {fit.data_unit}", run.reach_tokens),
            FLOPS: (f"{format_flops(run.flops)} FLOPs", run.reach_flops),
        }[scale]
        headline, against = (
            f"With {amount}, expect {settings.metric} {value}.",
            f"the largest {scale.symbol} fitted",
        )
        finding = f"The {settings.law} law has one variable, so it cannot trade model size against tokens."
        found.append(Diagnostic("no_optimum", False, finding, "For a plan, fit the default law."))
    facts += [KeyFigure("Reach", format_ratio(reach), against), _holdout_figure(fit)]
    warnings = sorted([*found, *alerts, *fit.diagnostics], key=lambda diagnostic: not diagnostic.serious)
    return Verdict(headline, tuple(facts), tuple(warnings), changed)


def _holdout_figure(fit: FittedLaw) -> KeyFigure:
    error = fit.holdout_error
    if math.isnan(error):
        detail = "too few points remain without the largest size"
    else:
        detail = (
            f"the miss on the largest of {pluralize(fit.sample.size.max() + 1, 'size')}, fitted without it"
        )
    return KeyFigure("Held-out error", format_percent(error), detail)
