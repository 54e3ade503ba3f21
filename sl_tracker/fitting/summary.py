"""A fit and its forecasts in words, the same in a terminal, a notebook and the report."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

import pandas as pd

from sl_tracker.fitting.backtests import REACHES, failed
from sl_tracker.fitting.findings import labelled
from sl_tracker.fitting.fit_settings import COUNTS, size_unit
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.fitting.intervals import describe_in_compute
from sl_tracker.fitting.repeated_data import TrainingData
from sl_tracker.laws.forms import FLOPS, PARAMS, SCALES, TOKENS
from sl_tracker.points.origins import describe_origins
from sl_tracker.points.sizes import format_size
from sl_tracker.points.table import left_out_rows, usable, without_estimates
from sl_tracker.wording import (
    format_change,
    format_flops,
    format_level,
    format_ratio,
    format_rough,
    listed,
    with_interval,
)

_REASONS_SHOWN = 5
# A law in one variable is fitted to the best runs at each value of it.
_BLIND_SPOTS = {
    PARAMS: "This law ignores D: it holds for a model trained as well as the best runs of each size.",
    TOKENS: "This law ignores N: it holds for a model as well sized as the best runs at each D.",
    FLOPS: "This law sees only compute: it holds for a run that splits it as well as the best runs did.",
}


def describe_run(params: float, tokens: float, count: str, unit: str) -> str:
    model = f"{format_size(params)} {size_unit(count)}"
    return model if math.isnan(tokens) else f"{model} on {format_size(tokens)} {unit}"


def describe_left_out(points: pd.DataFrame) -> list[str]:
    """Give a line for each of the commonest reasons, and one for the rest."""
    reasons = left_out_rows(points)["left_out"].value_counts()
    counts = list(reasons.head(_REASONS_SHOWN).items())
    if rest := reasons.iloc[_REASONS_SHOWN:].sum():
        counts.append(("other reasons", rest))
    return [f"Left out: {count:,} ({reason})" for reason, count in counts]


def describe_sources(fit: FittedLaw) -> tuple[str, ...]:
    """Say which columns were read, what N and L stand for, and which rows did not feed the law."""
    settings = fit.settings
    lines = [*filter(None, [describe_origins(fit.columns)]), f"N counts {COUNTS[settings.count]}."]
    if settings.loss_name != "loss":
        lines.append(f"Loss here is {settings.loss_name}.")
    if estimates := len(used := usable(fit.points)) - len(without_estimates(used)):
        lines.append(
            f"{estimates:,} of the {len(used):,} points are estimates, from runs that were never annealed."
        )
    return (*lines, *(f"{line}." for line in describe_left_out(fit.points)))


def describe_inputs(fit: FittedLaw) -> list[str]:
    """Say which further inputs the law has, which of them its formula is for, and what it holds."""
    if fit.effects is None:
        return []
    space, lines = fit.effects.space, []
    if space.names:
        ranges = [
            f"{name} ({format_setting(axis.lowest)} to {format_setting(axis.highest)})"
            for name, axis in zip(space.settings, space.axes, strict=True)
        ]
        ranges += [f"a mixture of {len(space.domains)} domains"] * bool(space.domains)
        drifts = dict(zip(space.settings, fit.effects.main.settings.drifts, strict=True))
        fixed = {name: fit.reference_inputs[name] for name in space.settings if not drifts[name]}
        moving = listed([name for name in drifts if drifts[name]])
        parts = [describe_values(fixed), moving and f"{moving} near the best for each N and D"]
        values = listed([*filter(None, parts), *["the best mixture that was tried"] * bool(space.domains)])
        lines += [f"The loss depends on {listed(ranges)} too. The formula is for {values}."]
    scales = {
        name: size for name, size in space.held_scales.items() if fit.sample.has_tokens or name == "params"
    }
    if len(space.path):
        scales, lines = {}, [*lines, f"With so few sizes {space.describe_path()}."]
    held = [f"{name} {format_size(size)}" for name, size in scales.items()] + [
        f"{name} {value:g}" for name, value in space.held.items()
    ]
    return lines + [f"Every run had {listed(held)}, so the law holds only there."] * bool(held)


def describe_values(values: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {format_setting(value)}" for name, value in values.items())


def format_setting(value: float) -> str:
    if abs(value) >= 1000:
        return format_size(value) if value >= 1e5 else f"{value:.0f}"
    if 0 < abs(value) < 1e-3:
        return f"{value:.2e}".replace("e-0", "e-")
    # A momentum of 0.9995 is not one of 1.
    return f"{value:.4g}" if 0.99 < value < 1 else f"{value:.3g}"


def describe_data(data: TrainingData, tokens: float, unit: str) -> Iterator[str]:
    """Name the limit on the corpus and the what-if on its quality, if there are any."""
    if data.corpus is not None:
        epochs = format_rough(tokens / data.unique_tokens)
        passes = f"{epochs} epoch{'' if epochs == '1' else 's'}"
        yield f"a corpus of {format_size(data.unique_tokens)} unique {unit} ({passes})"
    if data.quality != 1:
        yield f"what if its {unit} had quality {data.quality:g} against those that the law was fitted on"


def describe_conditions(conditions: Sequence[str]) -> str:
    return f"Given: {'; '.join(conditions)}." if conditions else ""


def serious_warnings(fit: FittedLaw) -> list[str]:
    return [labelled(found) for found in fit.findings if found.serious]


def fit_as_text(fit: FittedLaw) -> str:
    tables = (table.to_string(index=False) for table in _tables(fit))
    return fit.findings.around("\n".join([fit.formula, *_facts(fit)]), *tables)


def fit_as_html(fit: FittedLaw) -> str:
    findings = fit.findings
    told = [f"<p><b>{found.label}:</b> {escape(str(found))}</p>" for found in findings]
    parts = [f"<p><b>{findings.caveat}</b></p>"] if findings.caveat else []
    parts += told[: len(findings.doubts)]
    parts += [f"<p><b>{escape(fit.formula)}</b><br>{'<br>'.join(map(escape, _facts(fit)))}</p>"]
    parts += [table.to_html(index=False, border=0) for table in _tables(fit)]
    return "\n".join(parts + told[len(findings.doubts) :])


def _facts(fit: FittedLaw) -> list[str]:
    facts, sample = list(describe_sources(fit)), fit.sample
    if not len(sample):
        return [*facts, "This law was given, not fitted, so its answers carry no interval."]
    spans = [
        " to ".join(map(format_flops if name == "flops" else format_size, (values.min(), values.max())))
        for name, values in sample.inputs.items()
    ]
    study = f" of study {fit.study!r}" if fit.study else ""
    training = f", D {spans[1]}, C {spans[2]} FLOPs" if fit.points["tokens"].notna().any() else ""
    facts.append(f"Fitted to {len(sample):,} points{study}: N {spans[0]}{training}.")
    facts += describe_inputs(fit)
    errors = ", ".join(f"{name} {error:.2g}" for name, error in fit.errors.items())
    return facts + [f"Standard errors: {errors}."] * any(fit.errors.values())


def _tables(fit: FittedLaw) -> list[pd.DataFrame]:
    tests, methods = fit.backtests, fit.allocations
    backtests = {
        "backtest": tests["test"],
        "reach in C": tests["reach_flops"].map("{:.3g}×".format),
        "error": tests["error"].map("{:.2%}".format),
        "bias": tests["bias"].map("{:+.2%}".format),
        "polynomial's error": tests["baseline_error"].map("{:.2%}".format),
        "result": ["failed" if miss else "held" for miss in failed(tests)],
    }
    exponents = [f"{row.exponent:.3f} ({row.low:.3f} to {row.high:.3f})" for row in methods.itertuples()]
    tables = [
        pd.DataFrame(backtests),
        pd.DataFrame({"method": methods["method"], "a in N* ∝ C^a": exponents}),
        domain_summary(fit.domain_effects),
    ]
    return [table for table in tables if len(table)]


def domain_summary(effects: pd.DataFrame) -> pd.DataFrame:
    """Give a row for each domain, with the losses that more of it surely lowers and raises most."""

    def named(rows: pd.DataFrame) -> str:
        strongest = rows.sort_values("change", key=abs, ascending=False).head(2).to_dict("records")
        return ", ".join(f"{row['loss']} {format_change(row['change'])}" for row in strongest) or "–"

    return pd.DataFrame(
        {
            "domain": domain,
            "more by": f"{rows['step'].iloc[0]:.2g}",
            "helps": named(rows[rows["high"] < 0]),
            "harms": named(rows[rows["low"] > 0]),
        }
        for domain, rows in effects.groupby("domain", sort=False)
    )


def describe_forecast(fit: FittedLaw, forecast: Mapping[str, Any], data: TrainingData) -> str:
    """Describe one row of `Fit.predict`."""
    run = describe_run(forecast["params"], forecast["tokens"], fit.settings.count, fit.data_unit)
    names = ("loss", "low", "high") if fit.settings.ceiling is None else ("score", "score_low", "score_high")
    value, low, high = (forecast[name] for name in names)
    cost = "" if math.isnan(forecast["flops"]) else f" ({format_flops(forecast['flops'])} FLOPs)"
    lines = [
        f"{run}{cost}: {fit.settings.metric} {value:.4g}",
        describe_conditions(list(describe_data(data, forecast["tokens"], fit.data_unit))),
    ]
    if fit.effects:
        space = fit.effects.space
        lines.append(
            f"With {describe_values({name: forecast[name] for name in (*space.names, *space.held)})}."
        )
        for name in fit.effects.responses if len(fit.effects.responses) > 1 else ():
            own, least, most = (forecast[name + end] for end in ("", "_low", "_high"))
            lines.append(f"  {name} {with_interval('{:.4g}'.format, own, least, most, forecast['level'])}")
    if not (fit.law.has_optimum or (fit.effects and fit.effects.space.held_scales)):
        lines.append(_BLIND_SPOTS[fit.law.scales[0]])
    if len(fit.sample):
        lines[0] += f" ({format_level(forecast['level'])}: {low:.4g} to {high:.4g})"
        if worth := describe_in_compute(forecast["compute_low"], forecast["compute_high"]):
            lines.insert(1, f"That interval is {worth}.")
        lines.append(f"Against the largest runs fitted, that is {describe_reach(forecast)}.")
    return "\n".join(filter(None, lines))


def describe_reach(reach: Mapping[str, Any]) -> str:
    reaches = {scale.symbol: reach[name] for scale, name in zip(SCALES, REACHES, strict=True)}
    return listed(
        [f"{format_ratio(ratio)} in {of}" for of, ratio in reaches.items() if not math.isnan(ratio)]
    )
