"""A fit in a few lines, for a terminal or a notebook."""

from collections.abc import Mapping
from html import escape
from typing import Any

import pandas as pd

from sl_tracker.fitting.reach import REACHES
from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.settings import COUNTS
from sl_tracker.points.sizes import format_size


def as_text(fit: Fit) -> str:
    parts = ["\n".join([fit.formula, *_facts(fit)])]
    parts += [table.to_string(index=False) for table in _tables(fit)]
    parts += [f"{'Warning' if found.serious else 'Note'}: {found}" for found in fit.diagnostics]
    return "\n\n".join(parts)


def as_html(fit: Fit) -> str:
    parts = [f"<p><b>{escape(fit.formula)}</b><br>{'<br>'.join(map(escape, _facts(fit)))}</p>"]
    parts += [table.to_html(index=False, border=0) for table in _tables(fit)]
    parts += [
        f"<p><b>{'Warning' if d.serious else 'Note'}:</b> {escape(str(d))}</p>" for d in fit.diagnostics
    ]
    return "\n".join(parts)


def _facts(fit: Fit) -> list[str]:
    settings, sample = fit.settings, fit.sample
    facts = [f"N counts {COUNTS[settings.count]}."]
    if settings.metric != "loss" or settings.ceiling is not None:
        facts.append(
            f"L is {'' if settings.ceiling is None else f'{settings.ceiling:g} − '}{settings.metric}."
        )
    if not len(sample):
        return [*facts, "This law was given, not fitted, so its answers carry no interval."]
    spans = [
        f"{format_size(values.min())} to {format_size(values.max())}" for values in sample.variables.values()
    ]
    study = f" of study {fit.study!r}" if fit.study else ""
    facts.append(f"Fitted to {len(sample):,} points{study}: N {spans[0]}, D {spans[1]}, C {spans[2]} FLOPs.")
    facts.append(
        "Standard errors: " + ", ".join(f"{name} {error:.2g}" for name, error in fit.errors.items()) + "."
    )
    return facts


def _tables(fit: Fit) -> list[pd.DataFrame]:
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


def describe_forecast(fit: Fit, forecast: Mapping[str, Any]) -> str:
    """One row of `Fit.predict`, with all that a reader needs to weigh it."""
    size, tokens, flops = (format_size(forecast[name]) for name in ("params", "tokens", "flops"))
    names = ("loss", "low", "high") if fit.settings.ceiling is None else ("score", "score_low", "score_high")
    value, low, high = (forecast[name] for name in names)
    lines = [f"{size} parameters on {tokens} tokens ({flops} FLOPs): {fit.settings.metric} {value:.4g}"]
    if not len(fit.sample):
        return "\n".join(lines + _facts(fit))
    lines[0] += f" (95%: {low:.4g} to {high:.4g})"
    lines.append(f"Against the largest runs fitted, that is {describe_reach(forecast)}.")
    if forecast["bet"]:
        lines.append(f"This is a bet: backtests support {describe_reach(fit.supported_reach)}.")
    warnings = [f"Warning: {found}" for found in fit.diagnostics if found.serious]
    return "\n".join([*lines, _facts(fit)[0], *warnings])


def describe_reach(reach: Mapping[str, Any]) -> str:
    size, tokens, flops = (f"{float(f'{reach[name]:.2g}'):,g}×" for name in REACHES)
    return f"{size} in N, {tokens} in D and {flops} in C"
