"""The one way in for files, folders and DataFrames, whether they hold a table or the logs of another tool."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.points.curves import check_curves, no_curves
from sl_tracker.points.exclusions import NOT_ANNEALED, exclude_for_law
from sl_tracker.sources.logs.folders import is_log
from sl_tracker.sources.logs.logged_runs import LoggedRuns
from sl_tracker.sources.missing_tokens import require_tokens_if_implied
from sl_tracker.sources.tables import Columns, TableSource, read_as_given, read_table

# Logs may lie in several folders or files.
Source = TableSource | Sequence[str | os.PathLike[str]]


def read_points(
    source: Source,
    *,
    columns: Columns | None = None,
    runs: TableSource | None = None,
    higher_is_better: bool = False,
) -> pd.DataFrame:
    """Read and check a table of results, or logs, and show which rows the default law would use.

    Args:
        source: A DataFrame, the path of a CSV, TSV, Excel, Parquet, JSON or Markdown file, or the folders or
            files of logs that `load_curves` takes.
        columns: Maps our names to the table's headers, or to formulas or constants, as in `{"loss": "bpb",
            "tokens": "steps*4096"}`. A column that maps to None is ignored.
        runs: For logs, the table of runs that `load_curves` takes.
        higher_is_better: Whether `loss` holds a score that rises as models improve.

    Returns:
        The points table. It begins with `study`, `run`, `params`, `tokens`, `flops`, `loss` and `left_out`,
        which holds the reason for each row that does not feed the law. Reading it again changes nothing.

    Raises:
        InputError: The file cannot be read, a column is missing or ambiguous, or a cell is wrong.

    Example:
        >>> points = sl_tracker.read_points("ladder.csv")
        >>> reasons = points["left_out"].value_counts()
    """
    points = Reading(source, columns, higher_is_better, runs).points
    require_tokens_if_implied(points)
    return exclude_for_law(points, higher_is_better=higher_is_better)


@dataclass(frozen=True, eq=False)
class Reading:
    """A source with the user's choices for it. Each of its tables is read when it is first asked for."""

    source: Source
    columns: Columns | None = None
    higher_is_better: bool = False
    runs: TableSource | None = None

    @cached_property
    def points(self) -> pd.DataFrame:
        """The points table, without the exclusions that depend on the law."""
        return self.logs.points if self.logs else read_table(self._table, self.columns, self.higher_is_better)

    @property
    def points_as_given(self) -> pd.DataFrame:
        """The points with the source's own texts and studies, by which an import knows its rows."""
        if self.logs:
            return self.points.assign(study=[row.get("study", "") for row in self.logs.rows])
        return read_as_given(self._table, self.columns, self.higher_is_better)

    @cached_property
    def curves(self) -> pd.DataFrame:
        """The curves table. A table gives one if it has a `step` column."""
        if self.logs:
            return self.logs.curves
        points = self.points
        if not (steps := [name for name in map(str, points) if name.lower() in ("step", "global_step")]):
            return no_curves()
        if len(points) > 1 and points["run"].is_unique:
            raise InputError(
                "each row here is a run of its own; a table of curves names them in a column `run`"
            )
        reasons = points["left_out"]
        rows = points[
            (reasons == "") | reasons.str.contains(f"^{NOT_ANNEALED}|^the loss is missing|^diverged")
        ]
        return check_curves(rows.assign(step=rows[steps[0]]).drop(columns="left_out"))

    def curves_of(self, study: str) -> pd.DataFrame:
        """Give a study's curves, for work that is about its points and does without unsound curves.

        In a table of final losses alone, `lr` is each run's peak and says nothing of its decay.
        """
        if self.logs or self.points["left_out"].str.startswith(NOT_ANNEALED).any():
            with suppress(InputError):
                return self.curves[self.curves["study"] == study]
        return no_curves()

    @cached_property
    def logs(self) -> LoggedRuns | None:
        given = [self.source] if isinstance(self.source, str | os.PathLike) else self.source
        is_paths = isinstance(given, list | tuple) and all(isinstance(x, str | os.PathLike) for x in given)
        paths = [Path(each).expanduser() for each in given] if is_paths else []  # type: ignore[arg-type]
        size = [(self.columns or {}).get("params") or ""]
        if paths and (given is self.source or is_log(paths[0], size)):
            return LoggedRuns.read(paths, self.runs, self.columns, self.higher_is_better)
        if self.runs is not None:
            raise InputError("a table of runs describes logs; a table of results needs its own columns")
        return None

    @property
    def _table(self) -> TableSource:
        return self.source  # type: ignore[return-value]
