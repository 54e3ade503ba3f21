"""The small table in which the user says what logs leave out, such as each run's N and its tokens a step."""

import io
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.points.schema import Kind, table_columns
from sl_tracker.points.table import write_csv
from sl_tracker.sources.cells import cell_text, decimal_mark, is_blank, read_counts, read_measures, read_texts
from sl_tracker.sources.headers import match_header, unit_of
from sl_tracker.sources.logs.formats import Log
from sl_tracker.sources.tables import TableSource, sheet_of

# A table of this name in a folder of logs is read without being named.
RUN_TABLE = "runs.csv"
_MOST_SHOWN = 30


def read_run_table(source: TableSource) -> dict[str, dict[str, str]]:
    """Give each row's filled cells by its run, under our names for the columns that we know."""
    sheet = sheet_of(source, ["run"])
    ranked = sorted(
        (found.rank, header, found.column) for header in sheet.headers if (found := match_header(header))
    )
    ours = {column: header for _, header, column in reversed(ranked) if header.lower() != "trunk"}
    key = ours.pop("run", None) or ours.pop("name", None) or sheet.headers[0]
    kinds = {ours[column.name]: column for column in table_columns(ours) if column.name != "loss"}
    columns = {}
    for header in (header for header in sheet.headers if header != key):
        cells, column = sheet.cells[header], kinds.get(header)
        if column and column.kind in (Kind.COUNT, Kind.MEASURE):
            numbers = (
                read_counts(cells, decimal_mark(cells)) if column.kind is Kind.COUNT else read_measures(cells)
            )
            for position, problem in numbers.problems.items():
                raise sheet.error(position, header, problem)
            numbers.values[numbers.bare] *= unit_of(header) or 1
            columns[column.name] = list(map(cell_text, numbers.values.tolist()))
        else:
            columns[column.name if column else header] = list(read_texts(sheet, header))
    rows: dict[str, dict[str, str]] = {}
    for position, name in enumerate(read_texts(sheet, key)):
        row = {column: cells[position] for column, cells in columns.items() if not is_blank(cells[position])}
        if name and rows.setdefault(name, row) != row:
            raise sheet.error(position, key, f"the run {name!r} has another row above; give each run one")
    return rows


def row_for(name: str, log: Log, rows: Mapping[str, Mapping[str, str]]) -> Mapping[str, str]:
    """Find the run's row, by its name or else by the longest and innermost part of its path that has one."""
    parts = log.path.parts
    labels = [
        "/".join(parts[start : start + size])
        for size in range(len(parts), 0, -1)
        for start in range(len(parts) - size, -1, -1)
    ]
    return next((rows[label] for label in (name, str(log.path), *labels) if label in rows), {})


def incomplete_runs(sizes: pd.DataFrame, folder: Path | None) -> InputError:
    """Give the error that shows the table to fill in. `sizes` has run, params and batch_tokens."""
    lacking = sizes[sizes.isna().any(axis="columns")]
    words = {"params": "the number of parameters", "batch_tokens": "the tokens in a step"}
    what = " and ".join(text for name, text in words.items() if lacking[name].isna().any())
    shown = lacking if len(sizes) > _MOST_SHOWN else sizes
    text = io.StringIO()
    write_csv(
        shown[:_MOST_SHOWN].map(
            lambda cell: cell_text(round(cell) if isinstance(cell, float) and cell > 0 else cell)
        ),
        text,
    )
    more = f"and so on for {len(shown) - _MOST_SHOWN:,} more runs\n" if len(shown) > _MOST_SHOWN else ""
    place = f"Save it as {folder / RUN_TABLE}, or name it" if folder else "Name it"
    alone = ". This is the log of one run; to fit a law, name a folder with the logs of several sizes"
    return InputError(
        f"the logs do not give {what} for {len(lacking):,} of {len(sizes):,} runs. Fill in this table, "
        f"where batch_tokens is the tokens in one optimizer step, over all devices:\n\n"
        f"{text.getvalue().replace(chr(13), '')}{more}\n{place} with --run-table. "
        "In Python, pass it as runs= to load_curves or read_points, and fit the table that they give. "
        "A formula over the logs' settings works too, as in --column 'batch_tokens=batch_size*1024*8'"
        + (alone if len(sizes) == 1 else "")
    )
