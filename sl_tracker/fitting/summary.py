"""A fit and its forecasts in words, the same in a terminal, a notebook and the report."""

from collections.abc import Mapping
from html import escape
from typing import Any

import pandas as pd

from sl_tracker.fitting.backtests import REACHES
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.fit_settings import COUNTS, size_unit
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.laws.forms import FLOPS, PARAMS, SCALES, TOKENS
from sl_tracker.points.sizes import format_size
from sl_tracker.points.table import left_out_rows
from sl_tracker.wording import format_flops, format_ratio

BET = "bet"
_REASONS_SHOWN = 5
# A law in one variable is fitted to the best runs at each value of it.
_BLIND_SPOTS = {
    PARAMS: "This law ignores D: it holds for a model trained as well as the best runs of each size.",
    TOKENS: "This law ignores N: it holds for a model as well sized as the best runs at each D.",
    FLOPS: "This law sees only compute: it holds for a run that splits it as well as the best runs did.",
}


def describe_run(params: float, tokens: float, count: str, unit: str) -> str:
    return f"{format_size(params)} {size_unit(count)} on {format_size(tokens)} {unit}"


def describe_left_out(points: pd.DataFrame) -> list[str]:
    """Give a line for each of the commonest reasons, and one for the rest."""
    reasons = left_out_rows(points)["left_out"].value_counts()
    counts = list(reasons.head(_REASONS_SHOWN).items())
    if rest := reasons.iloc[_REASONS_SHOWN:].sum():
        counts.append(("other reasons", rest))
    return [f"Left out: {count:,} ({reason})" for reason, count in counts]


def serious_warnings(fit: FittedLaw) -> list[str]:
    """Give the warnings that go with every answer from this law."""
    return [f"Warning: {found}" for found in fit.diagnostics if found.serious]


def fit_as_text(fit: FittedLaw) -> str:
    parts = ["\n".join([fit.formula, *_facts(fit)])]
    parts += [table.to_string(index=False) for table in _tables(fit)]
    parts += [f"{found.label}: {found}" for found in fit.diagnostics]
    return "\n\n".join(parts)


def fit_as_html(fit: FittedLaw) -> str:
    parts = [f"<p><b>{escape(fit.formula)}</b><br>{'<br>'.join(map(escape, _facts(fit)))}</p>"]
    parts += [table.to_html(index=False, border=0) for table in _tables(fit)]
    parts += [f"<p><b>{d.label}:</b> {escape(str(d))}</p>" for d in fit.diagnostics]
    return "\n".join(parts)


def _facts(fit: FittedLaw) -> list[str]:
    settings, sample = fit.settings, fit.sample
    facts = [f"N counts {COUNTS[settings.count]}."]
    if settings.loss_name != "loss":
        facts.append(f"L is {settings.loss_name}.")
    if not len(sample):
        return [*facts, "This law was given, not fitted, so its answers carry no interval."]
    spans = [
        " to ".join(map(format_flops if name == "flops" else format_size, (values.min(), values.max())))
        for name, values in sample.inputs.items()
    ]
    study = f" of study {fit.study!r}" if fit.study else ""
    facts.append(f"Fitted to {len(sample):,} points{study}: N {spans[0]}, D {spans[1]}, C {spans[2]} FLOPs.")
    facts += [f"{name} is held at {value:g}." for name, value in fit.surface.held.items()]
    facts += describe_left_out(fit.points)
    facts.append(
        "Standard errors: " + ", ".join(f"{name} {error:.2g}" for name, error in fit.errors.items()) + "."
    )
    return facts


def _tables(fit: FittedLaw) -> list[pd.DataFrame]:
    tests, methods = fit.backtests, fit.allocations
    backtests = {
        "backtest": tests["test"],
        "reach in C": tests["reach_flops"].map("{:.3g}×".format),
        "error": tests["error"].map("{:.2%}".format),
        "bias": tests["bias"].map("{:+.2%}".format),
        "polynomial's error": tests["baseline_error"].map("{:.2%}".format),
    }
    exponents = [f"{row.exponent:.3f} ({row.low:.3f} to {row.high:.3f})" for row in methods.itertuples()]
    tables = [
        pd.DataFrame(backtests),
        pd.DataFrame({"method": methods["method"], "a in N* ∝ C^a": exponents}),
    ]
    return [table for table in tables if len(table)]


def describe_forecast(fit: FittedLaw, forecast: Mapping[str, Any]) -> str:
    """Describe one row of `Fit.predict`, with all that a reader needs to weigh it."""
    run = describe_run(forecast["params"], forecast["tokens"], fit.settings.count, fit.data_unit)
    names = ("loss", "low", "high") if fit.settings.ceiling is None else ("score", "score_low", "score_high")
    value, low, high = (forecast[name] for name in names)
    lines = [f"{run} ({format_flops(forecast['flops'])} FLOPs): {fit.settings.metric} {value:.4g}"]
    if not fit.law.has_optimum:
        lines.append(_BLIND_SPOTS[fit.law.scales[0]])
    if not len(fit.sample):
        return "\n".join(lines + _facts(fit))
    lines[0] += f" (95%: {low:.4g} to {high:.4g})"
    lines.append(f"Against the largest runs fitted, that is {describe_reach(forecast)}.")
    if forecast["bet"]:
        lines.append(str(explain_bet(fit, forecast)))
    return "\n".join([*lines, _facts(fit)[0], *describe_left_out(fit.points), *serious_warnings(fit)])


def describe_reach(reach: Mapping[str, Any]) -> str:
    params, tokens, flops = (format_ratio(reach[name]) for name in REACHES)
    return f"{params} in N, {tokens} in D and {flops} in C"


def explain_bet(fit: FittedLaw, run: Mapping[str, Any]) -> Diagnostic:
    """Say why a run is a bet, and what would make it safer."""
    limits = fit.supported_reach
    beyond = [
        f"{format_ratio(run[name], 3)} the largest {scale.symbol} (backtests held to "
        f"{format_ratio(limits[name], 3)})"
        for scale, name in zip(SCALES, REACHES, strict=True)
        if run[name] > limits[name]
    ]
    advice = "Train a run part of the way there before paying for this one."
    if not beyond:
        reason, advice = "no fitted run is like it", "Add a run of that kind, with as many tokens and epochs."
    elif max(limits.values()) <= 1:
        reason = "no backtest has held beyond the data"
    else:
        reason = f"it takes {' and '.join(beyond)}"
    return Diagnostic(BET, False, f"This is a bet: {reason}.", advice)
