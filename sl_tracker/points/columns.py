"""Deciding which of a sheet's columns are ours."""

import re
from collections.abc import Mapping

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.points.cells import texts
from sl_tracker.points.headers import COLUMNS, SIZES, meaning_of
from sl_tracker.points.sheet import Sheet

FIRST_COLUMNS = ("study", "run", "params", "tokens", "flops", "loss", "left_out")
_LISTED_HEADERS = 40
_EXAMPLES = {
    "params": "params, N or model size",
    "tokens": "tokens or D, or flops to work them out from",
    "loss": "loss or val_loss",
}


def is_points_table(sheet: Sheet) -> bool:
    """Whether read_points made this table, so that its names and units are settled already.

    The order counts: a user's own table may well have all of these names.
    """
    return tuple(sheet.headers[: len(FIRST_COLUMNS)]) == FIRST_COLUMNS


def find_columns(sheet: Sheet, chosen: Mapping[str, str]) -> dict[str, str]:
    """Maps our names to the sheet's headers. Those that the user has `chosen` come first."""
    picked = {ours: _header_called(sheet, ours, theirs) for ours, theirs in chosen.items()}
    if is_points_table(sheet):
        return {name: name for name in COLUMNS if name in sheet.cells} | picked
    candidates: dict[str, dict[str, int]] = {}
    for header in sheet.headers:
        meaning = meaning_of(header)
        if meaning and meaning.column not in picked and not _is_taken(header, meaning.column, picked):
            candidates.setdefault(meaning.column, {})[header] = meaning.rank
    found = {ours: _surest(sheet, ours, ranks) for ours, ranks in candidates.items()} | picked
    for count in ("total_params", "active_params", "non_embedding_params"):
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
    if ours not in COLUMNS:
        raise InputError(f"{ours!r} is not a column that can be chosen; those are {', '.join(COLUMNS)}")
    if theirs in sheet.cells:
        return theirs
    wanted = str(theirs).strip().casefold()
    alike = [header for header in sheet.headers if wanted in (header.casefold(), header.partition(".")[2])]
    if len(alike) != 1:
        raise InputError(f"{sheet.origin} has no column {theirs!r} to use as {ours}. {_listed(sheet)}")
    return str(alike[0])


def _surest(sheet: Sheet, ours: str, ranks: Mapping[str, int]) -> str:
    if len(ranks) == 1:
        return next(iter(ranks))
    cells = {header: texts(sheet.cells[header]) for header in ranks}
    # A column that is empty, or has "small" and "large" where numbers belong, is no rival.
    sign = r"\d" if ours in ("loss", *SIZES) else r"\w"
    filled = [header for header in ranks if re.search(sign, "".join(cells[header]))] or list(ranks)
    first, *rivals = [header for header in filled if ranks[header] == min(map(ranks.__getitem__, filled))]
    # Among the other columns, a wrong choice cannot change the law.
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
