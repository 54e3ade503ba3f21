"""The study and the trunk of each row, where the table does not state them."""

from collections import Counter

import numpy as np
import pandas as pd

from sl_tracker.points.cells import is_blank
from sl_tracker.points.left_out import Table
from sl_tracker.points.sheet import Sheet
from sl_tracker.points.sizes import format_size


def study_names(table: Table) -> np.ndarray:
    """Without a `study` column, runs on different data or tokenizers are still kept apart."""
    feeds = table["left_out"] == ""
    names = np.full(len(feeds), "", dtype=object)
    if "study" in table:
        names = table["study"]
    elif varying := [
        table[name]
        for name in ("dataset", "tokenizer", "validation_set")
        if name in table and sum(not is_blank(value) for value in set(table[name][feeds])) > 1
    ]:
        names = np.array(
            [", ".join(filter(None, parts)) for parts in zip(*varying, strict=True)], dtype=object
        )
    # A note, or a run that crashed before it logged its study, is listed with the rows around it.
    if (names == "").any() and feeds.any() and (names[feeds] != "").all():
        return pd.Series(names).mask(names == "").ffill().bfill().to_numpy(object)
    return names


def run_names(sheet: Sheet, table: Table) -> np.ndarray:
    """Rows that name no trunk each get their own, called after what they hold and not where they stand."""
    names = table["run"].copy() if "run" in table else np.full(len(sheet.cells), "", dtype=object)
    for column in ("parent_run_id", "name", "run_id"):
        if column in table and (names == "").any():
            # A trunk has one size. A name shared by several is that of a sweep or of a script.
            sizes = pd.Series(table["params"]).groupby(table[column]).transform("nunique").to_numpy()
            rows = (names == "") & (sizes <= 1)
            names[rows] = table[column][rows]
    rows = np.flatnonzero(names == "")
    seen: Counter[str] = Counter()
    for row in rows[np.lexsort([table[name][rows] for name in ("loss", "tokens", "params")])].tolist():
        params, tokens = float(table["params"][row]), float(table["tokens"][row])
        name = f"{format_size(params)} on {format_size(tokens)}" if params * tokens > 0 else sheet.row(row)
        seen[name] += 1
        names[row] = name if seen[name] == 1 else f"{name} #{seen[name]}"
    return names
