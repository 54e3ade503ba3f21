"""Tables as CSV that a spreadsheet can open safely."""

import os
import re
from typing import IO

import pandas as pd

# A spreadsheet runs a cell that starts with one of these; a leading apostrophe makes it text.
_FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r\n])")


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str] | IO[str]) -> None:
    """Numbers keep full precision, and text never becomes a formula."""
    safe = frame.rename(columns=_as_text)
    for name in safe.select_dtypes(exclude=["number", "bool"]):
        safe[name] = safe[name].map(_as_text)
    safe.to_csv(path, index=False, lineterminator="\r\n")


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescape(text: str) -> str:
    """The text that write_csv was given."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text
