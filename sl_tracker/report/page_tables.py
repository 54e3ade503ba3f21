"""The page's tables, as text in every cell and with a bounded number of rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import isnan, nan
from typing import Any

import pandas as pd

from sl_tracker.analysis.alternatives import PlanAlternatives
from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.forecasts import ScoreForecasts
from sl_tracker.analysis.study import MlflowUi
from sl_tracker.fitting.backtests import failed
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.fitting.intervals import compute_range
from sl_tracker.fitting.summary import describe_values, format_setting
from sl_tracker.laws.forms import FLOPS, SCALES, Input
from sl_tracker.planning.launch import describe_launch
from sl_tracker.planning.plans import Plan, format_gain
from sl_tracker.points.sizes import format_size
from sl_tracker.points.table import left_out_rows, without_estimates
from sl_tracker.report.plotly_figures import TableRow, link_to, name_of
from sl_tracker.wording import (
    format_change,
    format_flops,
    format_number,
    format_percent,
    format_ratio,
    shorten,
)

_MOST_ROWS = 100
_UNKNOWN = "–"
_WORST = _CURVE_ROWS = 10
_METHODS = {"surface": "This surface", "envelope": "Envelope of the runs", "isoflop": "IsoFLOP parabolas"}


@dataclass(frozen=True)
class Cell:
    text: str
    # The detail is set smaller, under the text. It is usually the interval.
    detail: str = ""
    url: str = ""
    # Words are set to the left, and numbers to the right.
    words: bool = False
    flagged: bool = False


TableColumn = Callable[[TableRow], Cell]


@dataclass(frozen=True)
class PageTable:
    headers: list[str]
    rows: list[tuple[Cell, ...]]
    omitted: int

    @classmethod
    def of(
        cls, frame: pd.DataFrame, columns: Mapping[str, TableColumn], most: int = _MOST_ROWS
    ) -> "PageTable":
        """Make the table, without any column in which nothing is known."""
        records = frame[:most].to_dict("records")
        cells = {header: [cell(row) for row in records] for header, cell in columns.items()}
        known = {header: each for header, each in cells.items() if any(c.text != _UNKNOWN for c in each)}
        return cls(list(known), list(zip(*known.values(), strict=True)), len(frame) - len(records))

    def __len__(self) -> int:
        return len(self.rows)


def _value(name: str, show: Callable[[Any], str] = format_size) -> TableColumn:
    return lambda row: Cell(_shown(show, row[name]))


def _with_interval(
    name: str, show: Callable[[Any], str] = format_size, ends: str | None = None
) -> TableColumn:
    """Show a value over its interval, which is NAME_low to NAME_high unless `ends` gives another prefix."""
    low, high = (f"{f'{name}_' if ends is None else ends}{end}" for end in ("low", "high"))

    def cell(row: TableRow) -> Cell:
        first, last = _shown(show, row[low]), _shown(show, row[high])
        return Cell(_shown(show, row[name]), "" if first == last else f"{first} to {last}")

    return cell


def _metric(fit: FittedLaw, name: str = "loss") -> TableColumn:
    """Show a loss as the metric that was fitted, over its interval if the row has one."""
    column = _with_interval("value", format_number, ends="")

    def cell(row: TableRow) -> Cell:
        values = fit.settings.in_metric(row[name], row.get("low", nan), row.get("high", nan))
        return column(dict(zip(("value", "low", "high"), values, strict=True)))

    return cell


def _in_compute(row: TableRow) -> Cell:
    least, most = row["compute_low"], row["compute_high"]
    if isnan(least) or isnan(most):
        return Cell(_UNKNOWN)
    return Cell(compute_range(least, most))


def _metric_header(fit: FittedLaw) -> str:
    return "L" if fit.settings.ceiling is None else shorten(fit.settings.metric, 30)


def _words(name: str) -> TableColumn:
    return lambda row: Cell(shorten(str(row[name]), 300), words=True)


def _run_name(ui: MlflowUi) -> TableColumn:
    return lambda row: Cell(name_of(row), url=link_to(ui, row), words=True)


def _shown(show: Callable[[Any], str], figure: Any) -> str:
    return _UNKNOWN if pd.isna(figure) else show(figure)


def fit_tables(analysis: Analysis) -> dict[str, PageTable]:
    fit, changes = analysis.fit, analysis.changes
    point = {"Run": _run_name(analysis.ui), "N": _value("params"), "D": _value("tokens")}
    measured = point | {_metric_header(fit): _metric(fit)}
    left_out = left_out_rows(fit.points)
    reasons = left_out["left_out"].value_counts()
    # Rare reasons come first, so that one diverged run is not lost among a thousand evaluations.
    left_out = left_out.iloc[left_out["left_out"].map(reasons).argsort(kind="stable")]
    estimates = fit.points.drop(index=without_estimates(fit.points).index)
    worst = fit.residuals.sort_values("error", key=abs, ascending=False)[:_WORST]
    tables = {
        "backtests": _backtests(fit),
        "coefficients": _coefficients(fit),
        "allocations": PageTable.of(
            fit.allocations.replace({"method": _METHODS}),
            {"Method": _words("method"), "Exponent a": _with_interval("exponent", "{:.3f}".format, ends="")},
        ),
        "worst": PageTable.of(
            worst,
            measured | {"Law": _metric(fit, "fitted"), "Error": _value("error", format_change)},
        ),
        "reasons": PageTable.of(
            reasons.reset_index(),
            {"Reason": _words("left_out"), "Points": _value("count", "{:,}".format)},
            10,
        ),
        "left_out": PageTable.of(left_out, {"Run": point["Run"], "Reason": _words("left_out")} | measured),
        "estimates": PageTable.of(
            estimates,
            point | {"Annealed loss": _with_interval("loss", format_number), "Feeds the law": _feeds},
        ),
        "ledger": _ledger(analysis),
        "watch": _watch(analysis),
    }
    if changes:
        sides = {name.title(): _value(name, str) for name in ("before", "now", "change")}
        tables["quantities"] = PageTable.of(changes.quantities, {"": _words("quantity")} | sides)
        tables["changed"] = PageTable.of(
            changes.points, {"Run": point["Run"], "Was": _words("change")} | measured
        )
    return tables


def _feeds(row: TableRow) -> Cell:
    return Cell("no" if row["left_out"] else "yes", words=True)


def _main_scale(fit: FittedLaw) -> Input:
    """Choose the quantity in which a reach is stated."""
    return FLOPS if fit.law.has_optimum else fit.law.scales[0]


def _backtests(fit: FittedLaw) -> PageTable:
    main = _main_scale(fit)

    def reach(row: TableRow) -> Cell:
        ratios = {scale: format_ratio(row[f"reach_{scale.column}"]) for scale in SCALES}
        others = [f"{scale.symbol}\xa0{ratios[scale]}" for scale in fit.law.scales if scale != main]
        return Cell(ratios[main], ", ".join(others))

    def error(row: TableRow) -> Cell:
        return Cell(
            format_percent(row["error"]),
            f"bias {format_change(row['bias'])}",
            flagged=row["failed"],
        )

    return PageTable.of(
        fit.backtests.assign(failed=failed(fit.backtests)),
        {
            "Test": lambda row: Cell(
                row["test"], f"{row['fitted']:,} fitted, {row['hidden']:,} hidden", words=True
            ),
            f"Reach in {main.symbol}": reach,
            "Error": error,
            "Baseline": _value("baseline_error", format_percent),
        },
    )


def _coefficients(fit: FittedLaw) -> PageTable:
    frame = pd.DataFrame({"value": fit.coefficients, "error": fit.errors}).reset_index()
    return PageTable.of(
        frame,
        {
            "Coefficient": _words("index"),
            "Value": _value("value", format_number),
            "Standard error": _value("error", "{:.2g}".format),
        },
    )


def _ledger(analysis: Analysis) -> PageTable:
    def published(row: TableRow) -> Cell:
        day = f"{pd.Timestamp(row['published_at'], unit='s'):%Y-%m-%d}"
        if row.get("tokens_so_far", 0) > 0:
            return Cell(day, f"after {format_size(row['tokens_so_far'])} tokens of its trunk")
        return Cell(day, url=link_to(analysis.ui, row, "analysis_id"))

    return PageTable.of(
        analysis.ledger.sort_values("published_at", kind="stable")[::-1]
        if len(analysis.ledger)
        else analysis.ledger,
        {
            "Run": _run_name(analysis.ui),
            "Forecast": _metric(analysis.fit, "forecast"),
            "Measured": lambda row: Cell(
                _metric(analysis.fit)(row).text,
                "inside" if row["inside"] else "outside",
                flagged=not row["inside"],
            ),
            "Error": _value("error", format_change),
            "Reach": _value("reach_flops", format_ratio),
            "Forecast on": published,
        },
    )


def _watch(analysis: Analysis) -> PageTable:
    def status(row: TableRow) -> Cell:
        return Cell(row["status"], words=True, flagged=row["off_track"])

    latest = analysis.watch
    if len(latest):
        latest = latest.groupby("run").tail(1).sort_values(["off_track", "params"], ascending=False)
    return PageTable.of(
        latest,
        {
            "Run": _run_name(analysis.ui),
            "Status": status,
            "N": _value("params"),
            "D so far": _value("tokens"),
            "Loss": _value("loss", format_number),
            "Expected": _with_interval("expected", format_number, ends=""),
            "Final loss, annealed": _with_interval("final", format_number),
        },
    )


def plan_tables(analysis: Analysis) -> dict[str, PageTable]:
    fit, budgets, main = analysis.fit, analysis.by_budget, _main_scale(analysis.fit)
    forecast = {
        _metric_header(fit): _metric(fit),
        "In compute": _in_compute,
        f"Reach in {main.symbol}": _reach(main),
    }
    # A law in one variable leaves the other quantities unknown, so their columns are dropped.
    run = {"FLOPs": _value("flops", format_flops), "N": _value("params"), "D": _value("tokens")}
    best = {"Budget": _value("budget", format_flops)} | {
        "N": _with_interval("params"),
        "D": _with_interval("tokens"),
    }
    budgets = budgets[budgets["budget"] >= min(fit.sample.flops.max(), analysis.flops)]
    tables = {
        "by_budget": PageTable.of(budgets, (best if analysis.optimum else run) | forecast),
        "extrapolations": PageTable.of(analysis.extrapolations, run | forecast),
    }
    if analysis.plan and analysis.plan.schedule:
        tables |= _expected_curve(fit, analysis.plan)
    return tables | _scores(analysis.scores) | (_plans(analysis.plans) if analysis.plans else {})


def _expected_curve(fit: FittedLaw, plan: Plan) -> dict[str, PageTable]:
    def length(row: TableRow) -> Cell:
        text = "All after the warm-up" if row["decay"] == 1 else f"The last {100 * row['decay']:.3g}%"
        return Cell(text, "" if row["change"] else "as planned", words=True)

    stages = {"Step": _value("step", "{:,.0f}".format), "D": _value("tokens")}
    stages |= {"Learning rate": _value("lr", "{:.3g}".format), _metric_header(fit): _metric(fit)}
    decays = {"Steps that decay": length, "Final loss": _value("loss", format_number)}
    every = max(len(plan.curve) // _CURVE_ROWS, 1)
    return {
        "expected_curve": PageTable.of(plan.curve[::-every][::-1], stages),
        "decays": PageTable.of(plan.decays, decays | {"Change": _with_interval("change", format_gain)}),
    }


def input_tables(analysis: Analysis) -> dict[str, PageTable]:
    if analysis.inputs is None:
        return {}
    plan = analysis.inputs.plan
    tuned = pd.DataFrame(
        [{"name": name} | vars(each) for name, each in plan.tuning.items() if name in plan.inputs]
    )

    def remark(row: TableRow) -> Cell:
        text = f"the {row['edge']} that was tried" if row["edge"] else row["formula"] or _UNKNOWN
        return Cell(
            text if row["is_separable"] else "not determined", words=True, flagged=not row["is_separable"]
        )

    def change(loss: str) -> TableColumn:
        return lambda row: Cell(format_change(row[loss]) if row[loss] else _UNKNOWN)

    columns = {
        "Input": _words("name"),
        "Best value": _with_interval("value", format_setting, ends=""),
        "Price of a miss": lambda row: Cell(f"{row['price']:+.4f}", f"at {format_setting(row['missed'])}"),
        "Rule or limit": remark,
    }
    effects = analysis.fit.domain_effects
    sure = effects.assign(change=effects["change"].where(effects["low"] * effects["high"] > 0, 0))
    domains = (
        sure.pivot_table("change", ["domain", "step"], "loss", sort=False) if len(sure) else pd.DataFrame()
    )
    by_loss = {shorten(str(loss), 30): change(str(loss)) for loss in domains}
    first = {"Domain": _words("domain"), "More by": _value("step", "{:.2g}".format)}
    names = analysis.inputs.effects.space.names
    trials = {
        "Inputs": lambda row: Cell(
            shorten(describe_values({name: row[name] for name in names}), 600), words=True
        ),
        "N": _value("params"),
        "D": _value("tokens"),
        "Uncertainty left": _value("uncertainty", "{:.0%}".format),
    }
    return {
        "inputs": PageTable.of(tuned, columns),
        "trials": PageTable.of(analysis.inputs.trials, trials),
        "domains": PageTable.of(domains.reset_index(), first | by_loss) if by_loss else PageTable([], [], 0),
    }


def _scores(scores: ScoreForecasts) -> dict[str, PageTable]:
    three_digits = "{:#.3g}".format
    columns = {
        "Score": lambda row: replace(_words("name")(row), detail=row["problem"]),
        "Best measured": _value("best_measured", three_digits),
        "Forecast": _with_interval("score", three_digits),
    }
    sampling_columns = {
        "N": _value("params"),
        "Samples": lambda row: Cell(f"{row['samples']:,.0f}", "a bet" if row["bet"] else ""),
        "Solves": _with_interval("coverage", format_percent, ends=""),
        "Large, once": _value("large_coverage", format_percent),
        "Winner": _value("winner", str),
    }
    by_task = {
        f"sampling_{at}": PageTable.of(found.table, sampling_columns)
        for at, (_, found) in enumerate(scores.sampling, 1)
    }
    return {"scores": PageTable.of(scores.forecasts, columns)} | by_task


def _reach(scale: Input) -> TableColumn:
    return lambda row: Cell(format_ratio(row[f"reach_{scale.column}"]), "a bet" if row["bet"] else "")


def _plans(plans: PlanAlternatives) -> dict[str, PageTable]:
    tables = {}
    if not isinstance(plans.next_runs, str):
        tables["next_runs"] = PageTable.of(
            plans.next_runs.runs,
            {
                "Run": lambda row: replace(
                    _words("run")(row), detail=f"{row['action']}, N {format_size(row['params'])}"
                ),
                "Launch with": lambda row: Cell(
                    describe_launch(row, plans.plan.unit), f"id {row['id']}", words=True
                ),
                "Branch at": lambda row: Cell(", ".join(map(format_size, row["budgets"])), words=True),
                "FLOPs": _value("flops", format_flops),
                "Uncertainty left": _value("uncertainty", "{:.0%}".format),
            },
        )
    if not isinstance(plans.other_sizes, str):
        tables["other_sizes"] = PageTable.of(
            plans.other_sizes.candidates,
            {
                "N": _value("params"),
                "D": _value("tokens"),
                "Extra loss": _with_interval("extra_loss", "{:+.4f}".format),
                "Compute wasted": _with_interval("wasted", format_percent),
            },
        )
    tables["serving"] = PageTable.of(
        plans.serving,
        {
            "Tokens served": _value("served_tokens"),
            "N": _with_interval("params"),
            "D": _with_interval("tokens"),
            "FLOPs saved": _with_interval("saved", "{:.0%}".format),
            "Reach in C": _reach(FLOPS),
        },
    )
    return tables
