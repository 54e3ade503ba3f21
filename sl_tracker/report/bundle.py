"""Writes an analysis as files: the fit, the tables, the figures and the report."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.errors import InputError
from sl_tracker.points.export import write_csv
from sl_tracker.progress import progress
from sl_tracker.report.charts import charts_of
from sl_tracker.report.document import render
from sl_tracker.report.png import write_png

REPORT = "report.html"
FIT = "fit.json"
# Only some analyses have these, and one left from an earlier analysis would pass for current.
_OCCASIONAL = (
    *(f"tables/{name}_by_budget.csv" for name in ("optimum", "forecast")),
    *(f"tables/{name}.csv" for name in ("backtests", "next_runs", "ledger", "watch", "scores")),
    *(f"figures/{name}.png" for name in ("surface", "isoflop", "trunks")),
    *(f"figures/{name}_[1-9].png" for name in ("on_track", "score", "emergence", "sampling")),
)


def write_analysis(analysis: Analysis, folder: str | os.PathLike[str]) -> Path:
    """Returns the report's path. Nothing in `folder` changes until every file is complete."""
    folder = Path(folder).absolute()
    try:
        # On the folder's own file system, so that each move is a rename.
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        with TemporaryDirectory(prefix=".sl-tracker-", dir=nearest) as temporary:
            staged = Path(temporary) / "analysis"
            _write(analysis, staged)
            _move(staged, folder)
    except OSError as error:
        raise InputError(f"cannot write the analysis to {folder}: {error.strerror}") from error
    return folder / REPORT


def _write(analysis: Analysis, folder: Path) -> None:
    (folder / "tables").mkdir(parents=True)
    (folder / "figures").mkdir()
    analysis.fit.save(folder / FIT)
    for name, table in analysis.tables.items():
        write_csv(table, folder / "tables" / f"{name}.csv")
    charts = charts_of(analysis)
    for name in progress(charts, "Drawing figures"):
        write_png(charts[name], folder / "figures" / f"{name}.png")
    (folder / REPORT).write_text(render(analysis, charts), encoding="utf-8")


def _move(staged: Path, folder: Path) -> None:
    for name in ("tables", "figures"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    stale = {path for pattern in _OCCASIONAL for path in folder.glob(pattern)}
    # The report goes last: once it is there, so is the rest.
    for path in (*staged.glob("*/*"), staged / FIT, staged / REPORT):
        stale.discard(path.replace(folder / path.relative_to(staged)))
    for path in stale:
        path.unlink()
