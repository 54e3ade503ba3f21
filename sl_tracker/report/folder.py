"""Writes an analysis to a folder: the fit, the tables, the figures and the report."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.options import AnalysisOptions
from sl_tracker.analysis.outcomes import Outcome
from sl_tracker.analysis.study import Study, slug
from sl_tracker.errors import InputError
from sl_tracker.points.table import usable, write_csv
from sl_tracker.progress import progress

REPORT_FILE = "report.html"
FIT_FILE = "fit.json"
# Only some analyses have these, and one left from an earlier analysis would pass for current.
_OCCASIONAL = (
    *(f"tables/{name}_by_budget.csv" for name in ("optimum", "forecast")),
    *(
        f"tables/{name}.csv"
        for name in (
            "backtests",
            "next_runs",
            "ledger",
            "watch",
            "watch_ahead",
            "scores",
            "domain_effects",
            "extrapolations",
            "expected_curve",
            "decays",
        )
    ),
    *(f"figures/{name}.png" for name in ("forecast", "surface", "isoflop", "trunks", "expected_curve")),
    *(f"figures/residuals_{name}.png" for name in ("params", "tokens", "flops")),
    *(f"figures/{name}_[1-9].png" for name in ("on_track", "score", "emergence", "sampling", "input")),
)


class FolderOutput:
    """The pipeline's output for `--out`.

    Several studies get a subfolder each. With no folder, nothing is written.
    """

    def __init__(self, folder: str | os.PathLike[str] | None, studies: Iterable[Study]) -> None:
        self._studies = studies = list(studies)
        self._folder, self._title = folder, studies[0].title if studies else ""
        self._has_several = sum(len(usable(study.points)) > 0 for study in studies) > 1

    def unchanged(self, study: str) -> None:
        """A folder is always written anew."""

    def write(self, analysis: Analysis, outcome: Outcome) -> Outcome:
        if self._folder is None:
            return outcome
        folder = Path(self._folder, slug(outcome.study) if self._has_several else "")
        return replace(outcome, report=str(write_analysis(analysis, folder)))

    def finish(self, outcomes: Iterable[Outcome], options: AnalysisOptions) -> str | None:
        """Write the overview of several studies, and give its path."""
        if self._folder is None:
            return None
        # A fit that is only printed should not wait for the templates.
        from sl_tracker.comparison.recipes import small_recipes
        from sl_tracker.report.overview import OVERVIEW_FILE, ListedStudy, render_overview

        path = Path(self._folder, OVERVIEW_FILE).absolute()
        studies = [ListedStudy.of(outcome, f"{slug(outcome.study)}/{REPORT_FILE}") for outcome in outcomes]
        fitted = sum(study.fit is not None for study in studies)
        if self._has_several and fitted:
            small = small_recipes(pd.concat([study.points for study in self._studies]), options.settings)
            path.write_text(render_overview(studies, options, self._title, small), encoding="utf-8")
            return str(path)
        if fitted:
            # One left from earlier studies would pass for current.
            path.unlink(missing_ok=True)
        return None


def write_analysis(analysis: Analysis, folder: str | os.PathLike[str]) -> Path:
    """Write the files and give the report's path. Nothing in `folder` changes until all are complete."""
    folder = Path(folder).absolute()
    try:
        # The files are staged on the folder's own file system, so that each move is a rename.
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        with TemporaryDirectory(prefix=".sl-tracker-", dir=nearest) as temporary:
            staged = Path(temporary) / "analysis"
            write_results(analysis, staged)
            write_drawings(analysis, staged)
            _move(staged, folder)
    except OSError as error:
        raise InputError(f"cannot write the analysis to {folder}: {error.strerror}") from error
    return folder / REPORT_FILE


def write_results(analysis: Analysis, folder: Path) -> None:
    """Write the fit and the tables."""
    (folder / "tables").mkdir(parents=True)
    analysis.fit.save(folder / FIT_FILE)
    for name, table in analysis.tables.items():
        write_csv(table, folder / "tables" / f"{name}.csv")


def write_drawings(analysis: Analysis, folder: Path) -> None:
    """Write the figures and the report."""
    # Matplotlib would double the time of a fit that is only printed, or of a refit that finds nothing
    # changed.
    from sl_tracker.report.analysis_charts import charts_of
    from sl_tracker.report.html_page import render_page
    from sl_tracker.report.png import write_png

    (folder / "figures").mkdir()
    charts = charts_of(analysis)
    for name in progress(charts, "Drawing figures"):
        write_png(charts[name], folder / "figures" / f"{name}.png")
    (folder / REPORT_FILE).write_text(render_page(analysis, charts), encoding="utf-8")


def _move(staged: Path, folder: Path) -> None:
    for name in ("tables", "figures"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    stale = {path for pattern in _OCCASIONAL for path in folder.glob(pattern)}
    # The report goes last: once it is there, so is the rest.
    for path in (*staged.glob("*/*"), staged / FIT_FILE, staged / REPORT_FILE):
        stale.discard(path.replace(folder / path.relative_to(staged)))
    for path in stale:
        path.unlink()
