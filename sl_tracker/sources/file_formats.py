"""Reads delimited text, Excel, Parquet, JSON and Markdown files into sheets.

Each format's library is imported where it is used, so that a command pays only for the one that it needs.
"""

import csv
import io
import json
import re
import zipfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path

import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.limits import MAX_CELLS, MAX_COLUMNS, MAX_ROWS, MAX_TABLE_BYTES
from sl_tracker.points.schema import SIZES
from sl_tracker.progress import progress
from sl_tracker.sources.cells import Sheet, cell_text, distinct_headers
from sl_tracker.sources.headers import match_header
from sl_tracker.sources.json_runs import find_runs, flatten

# The rows that hold anything, by their number in the file.
NumberedRows = dict[int, Sequence[object]]
_ROWS_ABOVE_HEADER = 50

_HEADER_WITHIN_CHARACTERS = 50_000
_SNIFFED_CHARACTERS = 500
_ADVICE = "keep one row for each final loss, and only the columns you need"
_SEPARATORS = ",;\t|"
_MARKDOWN_RULE = re.compile(r"(?=.*\|)(?=.*-)[-:| \t]+")
# Links, emphasis, code, mathematics and tags, each with the text that it holds.
_MARKUP = re.compile(r"\[([^\[\]]*)\]\([^()]*\)|(?<!\w)_+(?=\w)|(?<=[^\W_])_+(?!\w)|[*`$\\]|</?\w+ ?/?>")


def read_sheet(path: Path, chosen: Collection[str] = ()) -> Sheet:
    """Read a file by its suffix.

    `chosen` holds headers that the user named, which help to find the header row.
    """
    kind = path.suffix.lower()
    if kind in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path}: {kind} files cannot be read; save the table as .xlsx or .csv")
    content = read_bytes(path)
    if not content.strip():
        raise InputError(f"{path} is empty")
    try:
        if kind in (".xlsx", ".xlsm"):
            return _read_excel(content, path, chosen)
        if kind in (".parquet", ".pq"):
            return _read_parquet(content, path)
        if kind in (".jsonl", ".ndjson", ".json"):
            return _read_json(content, path, chosen)
        if kind in (".md", ".markdown"):
            return _read_markdown(content, path, chosen)
        return below_header(
            read_delimited(decode(content, path), path, chosen), str(path), chosen, is_text=True
        )
    except InputError:
        raise
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise InputError(f"{path} is damaged or is not a {kind or 'CSV'} table: {error}") from error


def read_bytes(path: Path, first: int = MAX_TABLE_BYTES + 1) -> bytes:
    try:
        with path.expanduser().open("rb") as stream:
            content = stream.read(first)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    _check_size(path, size=len(content))
    return content


def check_shape(origin: object, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise InputError(
            f"{origin} is past the limit of {MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns or "
            f"{MAX_CELLS:,} cells; {_ADVICE}"
        )


def _check_size(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise InputError(f"{path} holds more than the limit of {MAX_TABLE_BYTES // 10**6} MB; {_ADVICE}")


def decode(content: bytes, path: Path) -> str:
    import chardet

    encoding = chardet.detect(content, max_bytes=len(content))["encoding"]
    if encoding is None:
        raise InputError(
            f"{path} is not text; tables are read from CSV, .xlsx, .parquet, .json and .md files"
        )
    return content.decode(encoding)


def read_delimited(text: str, path: Path, chosen: Collection[str]) -> NumberedRows:
    import clevercsv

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
    title = _with_results(tabs, path, "on several sheets", chosen)
    return below_header(tabs[title], f"{path}, sheet {title!r}", chosen)


def _with_results(tables: Mapping[str, NumberedRows], path: Path, where: str, chosen: Collection[str]) -> str:
    """Choose the one of a file's tables that holds results."""
    scores = {title: min(find_header(rows.values(), chosen)[1], 3) for title, rows in tables.items()}
    titles = [title for title, score in scores.items() if score == max(scores.values())]
    if len(titles) > 1 and scores[titles[0]] >= 2:
        raise InputError(f"{path} has results {where}, {titles}; save the one to fit on its own")
    return titles[0]


def _read_markdown(content: bytes, path: Path, chosen: Collection[str]) -> Sheet:
    """Read a document's table of results. Tables with the same header are one, with a `section` column."""
    text = decode(content, path)
    check_shape(path, text.count("|") // (2 * MAX_COLUMNS), MAX_COLUMNS)
    lines = text.splitlines()
    tables: dict[tuple[str, ...], NumberedRows] = {}
    section, rows = "", None
    for number, (line, following) in enumerate(zip(lines, [*lines[1:], ""], strict=True), start=1):
        if "|" not in line:
            section, rows = line.strip("# ") if line.startswith("#") else section, None
        elif rows is None and _MARKDOWN_RULE.fullmatch(following):
            header = _markdown_cells(line)
            rows = tables.setdefault(header, {number: ("section", *header)})
        elif rows is not None and not _MARKDOWN_RULE.fullmatch(line):
            rows[number] = (section, *_markdown_cells(line))
            check_shape(path, len(rows) - 1, len(rows[number]))
    if not tables:
        raise InputError(f"{path} holds no table; one starts with a header and a line such as |---|---|")
    by_line = {f"line {min(rows)}": rows for rows in tables.values()}
    rows = by_line[_with_results(by_line, path, "in several tables", chosen)]
    if len({row[0] for row in rows.values()}) <= 2:
        rows = {number: row[1:] for number, row in rows.items()}
    return below_header(rows, str(path), chosen, is_text=True)


def _markdown_cells(line: str) -> tuple[str, ...]:
    cells = re.split(r"(?<!\\)\|", line.strip().removeprefix("|").removesuffix("|"))
    return tuple(_MARKUP.sub(r"\1", cell).strip() for cell in cells)


def _read_parquet(content: bytes, path: Path) -> Sheet:
    import pyarrow.parquet  # type: ignore[import-untyped]

    file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
    check_shape(path, file.metadata.num_rows, file.metadata.num_columns)
    _check_size(path, sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)))
    cells = file.read().to_pandas(ignore_metadata=True)
    return Sheet.of(cells.set_axis(range(1, len(cells) + 1)), str(path))


def _read_json(content: bytes, path: Path, chosen: Collection[str]) -> Sheet:
    text = decode(content, path).strip()
    check_shape(path, text.count("{") // 10, 1)
    document, end = json.JSONDecoder().raw_decode(text) if path.suffix.lower() == ".json" else (None, 0)
    if end < len(text) and not (end == 0 and text.startswith("[")):
        records = _json_lines(text, path)
    else:
        document = document if end else json.loads(text)
        records = dict(enumerate(find_runs(document, chosen), start=1))
    check_shape(path, len(records), len(set().union(*records.values())))
    return Sheet.of(pd.DataFrame(list(records.values()), list(records)), str(path))


def _json_lines(text: str, path: Path) -> dict[int, dict[str, object]]:
    check_shape(path, text.count("\n"), 1)
    records = {}
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        try:
            if line.strip():
                records[number] = flatten(json.loads(line))
        except (ValueError, AttributeError) as error:
            raise InputError(f"{path}, row {number}: each row must be one JSON object") from error
    return records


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
