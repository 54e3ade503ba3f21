"""Works out which of a table's headers stand for the columns of the schema."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.points.schema import (
    FIRST_COLUMNS,
    GROUP_RATE,
    OTHER_DATA_UNITS,
    PARAM_COUNTS,
    SCHEMA,
    SIZES,
    table_columns,
)
from sl_tracker.sources.cells import Sheet, cell_texts

# The prefix that a tracker's export adds to a key, followed by the prefix that the callback adds. "sl.params"
# keeps its prefix, since it is the size of a trunk and not of a point.
_EXPORT_PREFIX = re.compile(
    r"^((params|metrics|tags|config|summary)[.:](?=\S))?(sl/point/|sl\.(?!(params|problem|data|trunk)$))?"
)
_UNITS = {"count": 1.0, "k": 1e3, "thousand": 1e3, "m": 1e6, "mio": 1e6, "million": 1e6}
_UNITS |= {"b": 1e9, "bn": 1e9, "g": 1e9, "billion": 1e9, "t": 1e12, "trillion": 1e12}
_UNITS |= {"gflop": 1e9, "tflop": 1e12, "pflop": 1e15, "eflop": 1e18, "zflop": 1e21, "pfday": 8.64e19}
_FILLER = {"in", "x", "nats", "bits"}
_LISTED_HEADERS = 40
_EXAMPLES = {
    "params": "params, N or model size",
    "tokens": "tokens or D, or flops to work them out from",
    "loss": "loss or val_loss",
}


@dataclass(frozen=True)
class HeaderMatch:
    """The column that a header stands for, and how surely. Rank 0 is the surest."""

    column: str
    rank: int


@lru_cache(maxsize=4096)
def match_header(header: str) -> HeaderMatch | None:
    if header[:1].isdigit():
        return None
    name = _EXPORT_PREFIX.sub("", _folded(header))
    if found := _match(_split_unit(name)[0]):
        return found
    # Trackers put keys in groups, as in "model/params", so the last part is tried alone, at a lower rank.
    found = _match(_split_unit(re.split(r"[/.](?=\w\w)", name)[-1])[0])
    return HeaderMatch(found.column, found.rank + 10) if found and found.column in ("loss", *SIZES) else None


def unit_of(header: str) -> float | None:
    """Give the unit that a header states, such as 1e6 for "Params (M)", or None if it states none."""
    return _split_unit(_folded(header))[1]


def data_unit_of(header: str) -> str:
    """Give what a header says that D counts, such as "images", or "" for tokens."""
    found = re.search(OTHER_DATA_UNITS, _folded(header))
    return found[0] if found and "token" not in _folded(header) else ""


def _folded(header: str) -> str:
    # "loss #7" is the second of two columns headed "loss".
    name = re.sub(r" #\d+$", "", header[:200])
    name = re.sub(r"10\^?([⁰¹²³⁴-⁹]+|(?<=\^)\d+)", r"1e\1", name)
    return unicodedata.normalize("NFKC", name).casefold().strip()


def _split_unit(name: str) -> tuple[str, float | None]:
    words = [word for word in re.findall(r"pf.?days?|1e\d\d?|x(?=1e)|[^\W_]+", name) if word not in _FILLER]
    last = re.sub(r"\W|(?<=\w\w)s$", "", words[-1]) if words else ""
    unit = float(last) if re.fullmatch(r"1e\d\d?", last) else _UNITS.get(last)
    if unit is None or len(words) == 1:
        return "".join(words), None
    return "".join(words[:-1]), unit


def _match(letters: str) -> HeaderMatch | None:
    for column in (*SCHEMA, *table_columns([letters.replace("lrgroup", GROUP_RATE)])):
        for rank, pattern in enumerate(column.headers):
            if re.fullmatch(pattern, letters):
                return HeaderMatch(column.name, rank)
    return None


def is_points_table(sheet: Sheet) -> bool:
    """Tell whether the table is already a points table, whose names and units need no checking.

    The order of the columns counts, since a user's own table may well have all of these names.
    """
    return tuple(sheet.headers[: len(FIRST_COLUMNS)]) == FIRST_COLUMNS


def find_columns(sheet: Sheet, chosen: Mapping[str, str]) -> dict[str, str]:
    """Map the schema's names to the sheet's headers. Those that the user has `chosen` take precedence."""
    picked = {ours: _header_called(sheet, ours, theirs) for ours, theirs in chosen.items()}
    if is_points_table(sheet):
        return {column.name: column.name for column in table_columns(sheet.headers)} | picked
    candidates: dict[str, dict[str, int]] = {}
    for header in sheet.headers:
        meaning = match_header(header)
        if meaning and meaning.column not in picked and not _is_taken(header, meaning.column, picked):
            candidates.setdefault(meaning.column, {})[header] = meaning.rank
    found = {ours: _surest(sheet, ours, ranks) for ours, ranks in candidates.items()} | picked
    for count in PARAM_COUNTS:
        if count in found:
            found.setdefault("params", found[count])
    present = {*found, *(["tokens"] if "flops" in found else [])}
    if missing := [name for name in _EXAMPLES if name not in present]:
        lacks = " and ".join(f"no column for {name} (such as {_EXAMPLES[name]})" for name in missing)
        raise InputError(
            f"{sheet.origin} has {lacks}. {_listed(sheet)}. {_how_to_choose(missing[0], 'NAME')}"
        )
    return found


def _is_taken(header: str, meaning: str, picked: Mapping[str, str]) -> bool:
    """A column chosen as `tokens` is not also the FLOPs, but one chosen as `params` may say which count."""
    return header in picked.values() and not meaning.endswith("_params")


def _header_called(sheet: Sheet, ours: str, theirs: str) -> str:
    if not table_columns([ours]):
        known = ", ".join(column.name for column in SCHEMA if column.headers)
        raise InputError(f"{ours!r} is not a column that can be chosen; those are {known}")
    if theirs in sheet.cells:
        return theirs
    wanted = str(theirs).strip().casefold()
    alike = [header for header in sheet.headers if wanted in (header.casefold(), header.partition(".")[2])]
    if len(alike) != 1:
        raise InputError(f"{sheet.origin} has no column {theirs!r} to use as {ours}. {_listed(sheet)}")
    return str(alike[0])


def _surest(sheet: Sheet, ours: str, ranks: Mapping[str, int]) -> str:
    """Choose among several headers for one column, and refuse if equally likely ones differ."""
    if len(ranks) == 1:
        return next(iter(ranks))
    cells = {header: cell_texts(sheet.cells[header]) for header in ranks}
    # A column that is empty, or has "small" and "large" where numbers belong, is not a candidate.
    sign = r"\d" if ours in ("loss", *SIZES) else r"\w"
    filled = [header for header in ranks if re.search(sign, "".join(cells[header]))] or list(ranks)
    first, *rivals = [header for header in filled if ranks[header] == min(map(ranks.__getitem__, filled))]
    # For the other columns a wrong choice cannot change the law, so the first is taken.
    for rival in rivals if ours in ("loss", "study", *SIZES) else ():
        if differing := np.flatnonzero(cells[first] != cells[rival]).tolist():
            row = differing[0]
            raise InputError(
                f"{sheet.origin}: columns {first!r} and {rival!r} could both be the {ours}, and they differ "
                f"({sheet.row(row)} has {cells[first][row]!r} and {cells[rival][row]!r}). "
                + _how_to_choose(ours, rival)
            )
    return first


def _listed(sheet: Sheet) -> str:
    headers = [header[:60] for header in sheet.headers]
    more = f" and {len(headers) - _LISTED_HEADERS} more" if len(headers) > _LISTED_HEADERS else ""
    return f"Its columns are {', '.join(map(repr, headers[:_LISTED_HEADERS]))}{more}"


def _how_to_choose(ours: str, theirs: str) -> str:
    return f"Say which to use with --column {f'{ours}={theirs}'!r} (columns={ {ours: theirs} } in Python)"
