"""Reads delimited text, Excel, Parquet and JSON Lines files into sheets.

Each format's library is imported where it is used, so that a command pays only for the one that it needs.
"""

import csv
import io
import json
import re
import zipfile
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.limits import MAX_CELLS, MAX_COLUMNS, MAX_ROWS, MAX_TABLE_BYTES
from sl_tracker.points.schema import SIZES
from sl_tracker.progress import progress
from sl_tracker.sources.cells import Sheet, cell_text, distinct_headers
from sl_tracker.sources.headers import match_header

# The rows that hold anything, by their number in the file.
NumberedRows = dict[int, Sequence[object]]
_ROWS_ABOVE_HEADER = 50

_HEADER_WITHIN_CHARACTERS = 50_000
_SNIFFED_CHARACTERS = 500
_ADVICE = "keep one row for each final loss, and only the columns you need"
_SEPARATORS = ",;\t|"


def read_sheet(path: Path, chosen: Collection[str] = ()) -> Sheet:
    """Read a file by its suffix.

    `chosen` holds headers that the user named, which help to find the header row.
    """
    kind = path.suffix.lower()
    if kind in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path}: {kind} files cannot be read; save the table as .xlsx or .csv")
    try:
        with path.expanduser().open("rb") as stream:
            content = stream.read(MAX_TABLE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    _check_size(path, size=len(content))
    if not content.strip():
        raise InputError(f"{path} is empty")
    try:
        if kind in (".xlsx", ".xlsm"):
            return _read_excel(content, path, chosen)
        if kind in (".parquet", ".pq"):
            return _read_parquet(content, path)
        if kind in (".jsonl", ".ndjson", ".json"):
            return _read_json(content, path)
        return below_header(_read_delimited(content, path, chosen), str(path), chosen, is_text=True)
    except InputError:
        raise
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise InputError(f"{path} is damaged or is not a {kind or 'CSV'} table: {error}") from error


def check_shape(origin: object, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise InputError(
            f"{origin} is past the limit of {MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns or "
            f"{MAX_CELLS:,} cells; {_ADVICE}"
        )


def _check_size(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise InputError(f"{path} holds more than the limit of {MAX_TABLE_BYTES // 10**6} MB; {_ADVICE}")


def _decode(content: bytes, path: Path) -> str:
    import chardet

    encoding = chardet.detect(content, max_bytes=len(content))["encoding"]
    if encoding is None:
        raise InputError(f"{path} is not text; tables are read from CSV, .xlsx, .parquet and .jsonl files")
    return content.decode(encoding)


def _read_delimited(content: bytes, path: Path, chosen: Collection[str]) -> NumberedRows:
    import clevercsv

    text = _decode(content, path)
    # Only the header is shown to the sniffer: titles, decimal commas and digit groups mislead it.
    lines = text.lstrip()[:_HEADER_WITHIN_CHARACTERS].splitlines() or [""]
    header = lines[find_header((re.split(f'["{_SEPARATORS}]', line) for line in lines), chosen)[0]]
    dialect = clevercsv.Sniffer().sniff(header[:_SNIFFED_CHARACTERS], delimiters=_SEPARATORS)
    separator = (dialect and dialect.delimiter) or ","
    # The separators are counted first, because one endless line would be split in full before any limit is
    # seen.
    check_shape(path, text.count(separator) // MAX_COLUMNS, MAX_COLUMNS)
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return _filled(rows, path)
    except csv.Error as error:
        raise InputError(f"{path}, line {rows.line_num}: {error}; look for a stray quotation mark") from error


def _read_excel(content: bytes, path: Path, chosen: Collection[str]) -> Sheet:
    import openpyxl  # type: ignore[import-untyped]

    _check_size(path, sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()))
    tabs = {}
    for tab in openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets:
        # The extent that a workbook states is often wrong.
        tab.reset_dimensions()
        tabs[tab.title] = _filled(tab.values, path)
    scores = {title: find_header(rows.values(), chosen)[1] for title, rows in tabs.items()}
    titles = [title for title, score in scores.items() if min(score, 3) == min(max(scores.values()), 3)]
    if len(titles) > 1 and scores[titles[0]] >= 3:
        raise InputError(f"{path} has results on several sheets, {titles}; save the one to fit on its own")
    return below_header(tabs[titles[0]], f"{path}, sheet {titles[0]!r}", chosen)


def _read_parquet(content: bytes, path: Path) -> Sheet:
    import pyarrow.parquet  # type: ignore[import-untyped]

    file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
    check_shape(path, file.metadata.num_rows, file.metadata.num_columns)
    _check_size(path, sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)))
    cells = file.read().to_pandas(ignore_metadata=True)
    return Sheet.of(cells.set_axis(range(1, len(cells) + 1)), str(path))


def _read_json(content: bytes, path: Path) -> Sheet:
    text = _decode(content, path)
    is_list = text.lstrip().startswith("[")
    check_shape(path, text.count("{" if is_list else "\n") - 1, 1)
    records = {}
    lines: Iterable[Any] = json.loads(text) if is_list else io.StringIO(text, newline=None)
    for number, line in enumerate(lines, start=1):
        try:
            if is_list or line.strip():
                records[number] = dict((line if is_list else json.loads(line)).items())
        except (ValueError, AttributeError) as error:
            raise InputError(f"{path}, row {number}: each row must be one JSON object") from error
    check_shape(path, len(records), len(set().union(*records.values())))
    return Sheet.of(pd.json_normalize(list(records.values())).set_axis(list(records)), str(path))


def _filled(rows: Iterable[Sequence[object]], path: Path) -> NumberedRows:
    """Collect the rows that hold anything, and stop as soon as a limit is passed."""
    filled: NumberedRows = {}
    width = 0
    for number, row in enumerate(progress(rows, f"Reading {path.name}"), start=1):
        if any(map(cell_text, row)):
            filled[number] = row
            width = max(width, len(row))
        # A spreadsheet may end in a million blank rows.
        check_shape(path, max(len(filled) - 1, number // 10), width)
    return filled


def find_header(rows: Iterable[Sequence[object]], chosen: Collection[str]) -> tuple[int, int]:
    """Find the row that names most of the columns that a law needs. Give its position and that count."""
    scores = [0]
    for row in islice(rows, _ROWS_ABOVE_HEADER):
        headers = set(map(cell_text, row))
        named = {meaning.column for meaning in map(match_header, headers) if meaning}
        scores.append(len(named & {"loss", *SIZES}) + len(headers.intersection(chosen)))
    return max(scores.index(max(scores)) - 1, 0), max(scores)


def below_header(rows: NumberedRows, file: str, chosen: Collection[str], is_text: bool = False) -> Sheet:
    """Make a sheet of the rows below the header, which may itself stand below a title."""
    if not rows:
        raise InputError(f"{file} is empty")
    (header_number, header_row), *body = list(rows.items())[find_header(rows.values(), chosen)[0] :]
    headers, width = list(header_row), max(map(len, rows.values()))
    # In text, a row wider than its header has had its values pushed into the wrong columns.
    for number, row in body if is_text else ():
        if any(map(cell_text, row[len(headers) :])):
            raise InputError(
                f"{file}, row {number}: {len(row)} values under the {len(headers)} headers of row "
                f'{header_number}; put quotes around a value that holds the separator, as in "1,300,000"'
            )
    headers += [None] * (width - len(headers))
    padded = [[*row, *[None] * (width - len(row))] for _, row in body]
    cells = pd.DataFrame(padded, [number for number, _ in body], distinct_headers(headers), dtype=object)
    unused = [
        name
        for name, header in zip(cells, headers, strict=True)
        if not cell_text(header) and not any(map(cell_text, cells[name]))
    ]
    return Sheet(cells.drop(columns=unused), file)
