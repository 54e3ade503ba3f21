"""Finding the header among the rows of a file, below any title."""

from collections.abc import Collection, Iterable, Sequence
from itertools import islice

import pandas as pd

from sl_tracker.errors import InputError
from sl_tracker.points.headers import SIZES, meaning_of
from sl_tracker.points.sheet import Sheet, as_text, distinct_headers

# The rows that hold anything, by their number in the file.
Rows = dict[int, Sequence[object]]
_ROWS_ABOVE_HEADER = 50


def find_header(rows: Iterable[Sequence[object]], chosen: Collection[str]) -> tuple[int, int]:
    """The position of the row that names most of the columns a law needs, and how many it names."""
    scores = [0]
    for row in islice(rows, _ROWS_ABOVE_HEADER):
        headers = set(map(as_text, row))
        named = {meaning.column for meaning in map(meaning_of, headers) if meaning}
        scores.append(len(named & {"loss", *SIZES}) + len(headers.intersection(chosen)))
    return max(scores.index(max(scores)) - 1, 0), max(scores)


def below_header(rows: Rows, file: str, chosen: Collection[str], is_text: bool = False) -> Sheet:
    if not rows:
        raise InputError(f"{file} is empty")
    (header_number, header_row), *body = list(rows.items())[find_header(rows.values(), chosen)[0] :]
    headers, width = list(header_row), max(map(len, rows.values()))
    # In text, a row wider than its header has had its values pushed into the wrong columns.
    for number, row in body if is_text else ():
        if any(map(as_text, row[len(headers) :])):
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
        if not as_text(header) and not any(map(as_text, cells[name]))
    ]
    return Sheet(cells.drop(columns=unused), file)
