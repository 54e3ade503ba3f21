"""The page's tables about the fit and its points."""

import pandas as pd

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.wording import change, share
from sl_tracker.fitting.backtests import TOLERATED_ERROR
from sl_tracker.fitting.result import Fit
from sl_tracker.points.wording import number, times
from sl_tracker.report.cards import Row, link_to
from sl_tracker.report.table import Cell, Table, loss, ranged, run_name, value, words

_WORST = 10
_METHODS = {"surface": "This surface", "envelope": "Envelope of the runs", "isoflop": "IsoFLOP parabolas"}


def fit_tables(analysis: Analysis) -> dict[str, Table]:
    fit, changes = analysis.fit, analysis.changes
    point = {"Run": run_name(analysis.ui_url), "N": value("params"), "D": value("tokens")}
    measured = point | {"L": value("loss", number)}
    left_out = fit.points[fit.points["left_out"] != ""]
    reasons = left_out["left_out"].value_counts()
    # Rare reasons first, so that one diverged run is not lost among a thousand evaluations.
    left_out = left_out.iloc[left_out["left_out"].map(reasons).argsort(kind="stable")]
    worst = fit.residuals.sort_values("error", key=abs, ascending=False)[:_WORST]
    tables = {
        "backtests": _backtests(fit),
        "coefficients": _coefficients(fit),
        "allocations": Table.of(
            fit.allocations.replace({"method": _METHODS}),
            {"Method": words("method"), "Exponent a": ranged("exponent", "{:.3f}".format, ends="")},
        ),
        "worst": Table.of(
            worst, measured | {"Law": value("fitted", number), "Error": value("error", change)}
        ),
        "reasons": Table.of(
            reasons.reset_index(), {"Reason": words("left_out"), "Points": value("count", "{:,}".format)}, 10
        ),
        "left_out": Table.of(left_out, {"Run": point["Run"], "Reason": words("left_out")} | measured),
        "ledger": _ledger(analysis),
        "watch": _watch(analysis),
    }
    if changes:
        sides = {name.title(): value(name, str) for name in ("before", "now", "change")}
        tables["quantities"] = Table.of(changes.quantities, {"": words("quantity")} | sides)
        tables["changed"] = Table.of(changes.points, {"Run": point["Run"], "Was": words("change")} | measured)
    return tables


def _backtests(fit: Fit) -> Table:
    def error(row: Row) -> Cell:
        return Cell(
            share(row["error"]), f"bias {change(row['bias'])}", flagged=row["error"] > TOLERATED_ERROR
        )

    return Table.of(
        fit.backtests,
        {
            "Test": lambda row: Cell(
                row["test"], f"{row['fitted']:,} fitted, {row['hidden']:,} hidden", words=True
            ),
            "Reach in C": lambda row: Cell(
                times(row["reach_flops"]),
                f"N\xa0{times(row['reach_params'])}, D\xa0{times(row['reach_tokens'])}",
            ),
            "Error": error,
            "Baseline": value("baseline_error", share),
        },
    )


def _coefficients(fit: Fit) -> Table:
    frame = pd.DataFrame({"value": fit.coefficients, "error": fit.errors}).reset_index()
    return Table.of(
        frame,
        {
            "Coefficient": words("index"),
            "Value": value("value", number),
            "Standard error": value("error", "{:.2g}".format),
        },
    )


def _ledger(analysis: Analysis) -> Table:
    def published(row: Row) -> Cell:
        day = f"{pd.Timestamp(row['published_at'], unit='s'):%Y-%m-%d}"
        return Cell(day, url=link_to(analysis.ui_url, row, "analysis_id"))

    return Table.of(
        analysis.ledger[::-1],
        {
            "Run": run_name(analysis.ui_url),
            "Forecast": loss("forecast"),
            "Measured": lambda row: Cell(
                number(row["loss"]), "inside" if row["inside"] else "outside", flagged=not row["inside"]
            ),
            "Error": value("error", change),
            "Reach": value("reach_flops", times),
            "Forecast on": published,
        },
    )


def _watch(analysis: Analysis) -> Table:
    def status(row: Row) -> Cell:
        known: str = "cannot tell yet" if pd.isna(row["high"]) else "on track"
        return Cell("off track" if row["off_track"] else known, words=True, flagged=row["off_track"])

    latest = analysis.watch
    if len(latest):
        latest = latest.groupby("run").tail(1).sort_values(["off_track", "params"], ascending=False)
    return Table.of(
        latest,
        {
            "Run": run_name(analysis.ui_url),
            "Status": status,
            "N": value("params"),
            "D so far": value("tokens"),
            "Loss": value("loss", number),
            "Expected": loss("expected"),
        },
    )
