"""What to train, how sure that is, and what to watch out for: plain text for the page, MLflow and the CLI."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sl_tracker.analysis.wording import counted, in_metric, share
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.optimum import has_optimum
from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.summary import BET, bet_on, data_unit, describe_reach, describe_run, size_unit
from sl_tracker.points.wording import compute, number, size, times


@dataclass(frozen=True)
class Fact:
    label: str
    value: str
    detail: str

    def __str__(self) -> str:
        return f"{self.label}: {self.value} ({self.detail})."


@dataclass(frozen=True)
class Verdict:
    headline: str
    facts: tuple[Fact, ...]
    # The serious ones come first, and a bet leads the rest.
    warnings: tuple[Diagnostic, ...]
    # Empty for a first fit.
    changed: str = ""

    @property
    def lines(self) -> tuple[str, ...]:
        return (*map(str, self.facts), *filter(None, [self.changed]))

    @property
    def pressing(self) -> tuple[Diagnostic, ...]:
        """What a reader with one minute must see."""
        return tuple(found for found in self.warnings if found.serious or found.name == BET)

    def __str__(self) -> str:
        warnings = [f"{found.label}: {found}" for found in self.warnings]
        return "\n".join([self.headline, *self.lines, *warnings])


def judge(fit: Fit, run: Mapping[str, Any], alerts: Sequence[Diagnostic], changed: str) -> Verdict:
    """`run` is the recommended run: a plan's fields, or a row of `Fit.predict` for a law in one variable."""
    unit, (value, low, high) = size_unit(fit.settings.count), in_metric(fit.settings, *_loss(run))
    facts = [Fact(f"Forecast {fit.settings.metric}", number(value), f"95%: {number(low)} to {number(high)}")]
    if has_optimum(fit.surface.law):
        serving = (
            f", keeping {compute(run['serving_flops'])} FLOPs for serving" if run["serving_flops"] else ""
        )
        model = describe_run(run["params"], run["tokens"], fit.settings.count, data_unit(fit))
        headline = f"With {compute(run['flops'] + run['serving_flops'])} FLOPs, train {model}{serving}."
        sizes, tokens = (f"{size(run[f'{x}_low'])} to {size(run[f'{x}_high'])}" for x in ("params", "tokens"))
        facts.append(Fact("Model size", size(run["params"]), f"95%: {sizes}, on {tokens} {data_unit(fit)}"))
        reach = Fact("Reach", times(run["reach_flops"]), f"the largest runs: {describe_reach(run)}")
    else:
        (variable,) = fit.surface.law.variables
        column, amount = {
            "N": ("params", f"{size(run['params'])} {unit}"),
            "D": ("tokens", f"{size(run['tokens'])} {data_unit(fit)}"),
            "C": ("flops", f"{compute(run['flops'])} FLOPs"),
        }[variable]
        headline = f"With {amount}, expect {fit.settings.metric} {number(value)}."
        reach = Fact("Reach", times(run[f"reach_{column}"]), f"the largest {variable} fitted")
    found = [*_cautions(fit, run), *alerts, *fit.diagnostics]
    warnings = tuple(sorted(found, key=lambda diagnostic: not diagnostic.serious))
    return Verdict(headline, (*facts, reach, _hidden_size(fit)), warnings, changed)


def _loss(run: Mapping[str, Any]) -> tuple[float, float, float]:
    return run["loss"], run["low"], run["high"]


def _hidden_size(fit: Fit) -> Fact:
    error = fit.hidden_size_error
    if math.isnan(error):
        detail = "too few points remain without the largest size"
    else:
        detail = f"the miss on the largest of {counted(fit.sample.size.max() + 1, 'size')}, fitted without it"
    return Fact("Hidden-size error", share(error), detail)


def _cautions(fit: Fit, run: Mapping[str, Any]) -> list[Diagnostic]:
    cautions = []
    if run["bet"]:
        cautions.append(bet_on(fit, run))
    if not has_optimum(fit.surface.law):
        finding = (
            f"The {fit.settings.law} law has one variable, so it cannot trade model size against tokens."
        )
        cautions.append(Diagnostic("no_optimum", False, finding, "For a plan, fit the default law."))
    return cautions
