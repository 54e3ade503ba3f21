"""The page's tables of forecasts and plans."""

from dataclasses import replace

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.answers import Answers
from sl_tracker.analysis.scores import Scores
from sl_tracker.analysis.wording import share
from sl_tracker.points.wording import compute, size, times
from sl_tracker.report.cards import Row
from sl_tracker.report.table import Cell, Table, loss, ranged, value, words


def plan_tables(analysis: Analysis) -> dict[str, Table]:
    run = {"N": value("params"), "D": value("tokens")}
    optimum = {"N": ranged("params"), "D": ranged("tokens")} if analysis.optimum else run
    forecast = {"L": loss(), "Reach in C": _reach}
    budgets = analysis.by_budget
    budgets = budgets[budgets["flops"] >= min(analysis.fit.sample.flops.max(), analysis.flops)]
    tables = {
        "by_budget": Table.of(budgets, {"FLOPs": value("flops", compute)} | optimum | forecast),
        "extrapolations": Table.of(analysis.extrapolations, run | forecast),
    }
    return tables | _scores(analysis.scores) | (_answers(analysis.answers) if analysis.answers else {})


def _scores(scores: Scores) -> dict[str, Table]:
    three_digits = "{:#.3g}".format
    columns = {
        "Score": lambda row: replace(words("name")(row), detail=row["problem"]),
        "Best measured": value("best_measured", three_digits),
        "Forecast": ranged("score", three_digits),
    }
    duel = {
        "N": value("params"),
        "Samples": lambda row: Cell(f"{row['samples']:,.0f}", "a bet" if row["bet"] else ""),
        "Solves": ranged("coverage", share, ends=""),
        "Large, once": value("large_coverage", share),
        "Winner": value("winner", str),
    }
    duels = {f"duel_{at}": Table.of(found.table, duel) for at, (_, found) in enumerate(scores.sampling, 1)}
    return {"scores": Table.of(scores.forecasts, columns)} | duels


def _reach(row: Row) -> Cell:
    return Cell(times(row["reach_flops"]), "a bet" if row["bet"] else "")


def _answers(answers: Answers) -> dict[str, Table]:
    tables = {}
    if not isinstance(answers.next_runs, str):
        tables["next_runs"] = Table.of(
            answers.next_runs.runs,
            {
                "Run": lambda row: replace(
                    words("run")(row), detail=f"{row['action']}, N {size(row['params'])}"
                ),
                "Branch at": lambda row: Cell(", ".join(map(size, row["budgets"])), words=True),
                "FLOPs": value("flops", compute),
                "Uncertainty left": value("uncertainty", "{:.0%}".format),
            },
        )
    if not isinstance(answers.other_sizes, str):
        tables["other_sizes"] = Table.of(
            answers.other_sizes.candidates,
            {
                "N": value("params"),
                "D": value("tokens"),
                "Extra loss": ranged("extra_loss", "{:+.4f}".format),
                "Compute wasted": ranged("wasted", share),
            },
        )
    tables["serving"] = Table.of(
        answers.serving,
        {
            "Tokens served": value("served_tokens"),
            "N": ranged("params"),
            "D": ranged("tokens"),
            "FLOPs saved": ranged("saved", "{:.0%}".format),
            "Reach in C": _reach,
        },
    )
    return tables
