"""A fit and its answers in words, the same in a terminal, a notebook and the report."""

from collections.abc import Mapping
from html import escape
from typing import Any

import pandas as pd

from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.reach import REACHES
from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.sample import COLUMNS
from sl_tracker.fitting.settings import COUNTS, Settings
from sl_tracker.points.wording import clipped, compute, size, times

BET = "bet"
_REASONS_SHOWN = 5
_SIZE_UNITS = {
    "params": "parameters",
    "total_params": "total parameters",
    "non_embedding_params": "non-embedding parameters",
    "flops_per_token": "FLOPs per token",
}
# A law in one variable is fitted to the best runs at each value of it.
_BLIND_SPOTS: dict[tuple[str, ...], str] = {
    ("N",): "This law ignores D: it holds for a model trained as well as the best runs of each size.",
    ("D",): "This law ignores N: it holds for a model as well sized as the best runs at each D.",
    ("C",): "This law sees only compute: it holds for a run that splits it as well as the best runs did.",
}


def size_unit(count: str) -> str:
    return _SIZE_UNITS[count]


def data_unit(fit: Fit) -> str:
    """What D counts: tokens, unless the runs say images or samples."""
    units = list(fit.residuals["unit"].dropna().unique()) if "unit" in fit.points else []
    return clipped(units[0], 20) if len(units) == 1 and isinstance(units[0], str) and units[0] else "tokens"


def loss_name(settings: Settings) -> str:
    """What the law's L stands for."""
    return settings.metric if settings.ceiling is None else f"{settings.ceiling:g} − {settings.metric}"


def describe_run(params: float, tokens: float, count: str, unit: str) -> str:
    return f"{size(params)} {size_unit(count)} on {size(tokens)} {unit}"


def describe_left_out(fit: Fit) -> list[str]:
    """A line for each of the commonest reasons, and one for the rest."""
    reasons = fit.points["left_out"][fit.points["left_out"] != ""].value_counts()
    counts = list(reasons.head(_REASONS_SHOWN).items())
    if rest := reasons.iloc[_REASONS_SHOWN:].sum():
        counts.append(("other reasons", rest))
    return [f"Left out: {count:,} ({reason})" for reason, count in counts]


def warnings_on(fit: Fit) -> list[str]:
    """What goes with every answer from this law."""
    return [f"Warning: {found}" for found in fit.diagnostics if found.serious]


def as_text(fit: Fit) -> str:
    parts = ["\n".join([fit.formula, *_facts(fit)])]
    parts += [table.to_string(index=False) for table in _tables(fit)]
    parts += [f"{found.label}: {found}" for found in fit.diagnostics]
    return "\n\n".join(parts)


def as_html(fit: Fit) -> str:
    parts = [f"<p><b>{escape(fit.formula)}</b><br>{'<br>'.join(map(escape, _facts(fit)))}</p>"]
    parts += [table.to_html(index=False, border=0) for table in _tables(fit)]
    parts += [f"<p><b>{d.label}:</b> {escape(str(d))}</p>" for d in fit.diagnostics]
    return "\n".join(parts)


def _facts(fit: Fit) -> list[str]:
    settings, sample = fit.settings, fit.sample
    facts = [f"N counts {COUNTS[settings.count]}."]
    if loss_name(settings) != "loss":
        facts.append(f"L is {loss_name(settings)}.")
    if not len(sample):
        return [*facts, "This law was given, not fitted, so its answers carry no interval."]
    spans = [
        " to ".join(map(compute if name == "C" else size, (values.min(), values.max())))
        for name, values in sample.variables.items()
    ]
    study = f" of study {fit.study!r}" if fit.study else ""
    facts.append(f"Fitted to {len(sample):,} points{study}: N {spans[0]}, D {spans[1]}, C {spans[2]} FLOPs.")
    facts += describe_left_out(fit)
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
    run = describe_run(forecast["params"], forecast["tokens"], fit.settings.count, data_unit(fit))
    names = ("loss", "low", "high") if fit.settings.ceiling is None else ("score", "score_low", "score_high")
    value, low, high = (forecast[name] for name in names)
    lines = [f"{run} ({compute(forecast['flops'])} FLOPs): {fit.settings.metric} {value:.4g}"]
    if blind_spot := _BLIND_SPOTS.get(fit.surface.law.variables):
        lines.append(blind_spot)
    if not len(fit.sample):
        return "\n".join(lines + _facts(fit))
    lines[0] += f" (95%: {low:.4g} to {high:.4g})"
    lines.append(f"Against the largest runs fitted, that is {describe_reach(forecast)}.")
    if forecast["bet"]:
        lines.append(str(bet_on(fit, forecast)))
    return "\n".join([*lines, _facts(fit)[0], *describe_left_out(fit), *warnings_on(fit)])


def describe_reach(reach: Mapping[str, Any]) -> str:
    params, tokens, flops = (times(reach[name]) for name in REACHES)
    return f"{params} in N, {tokens} in D and {flops} in C"


def bet_on(fit: Fit, run: Mapping[str, Any]) -> Diagnostic:
    """Why a run that is a bet is one, and what would settle it."""
    limits = fit.supported_reach
    beyond = [
        f"{times(run[name], 3)} the largest {letter} (backtests held to {times(limits[name], 3)})"
        for letter, name in zip(COLUMNS, REACHES, strict=True)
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
