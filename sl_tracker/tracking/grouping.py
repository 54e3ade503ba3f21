"""Names rows' trunks and studies, so that what differs never shares a name."""

from collections import defaultdict
from collections.abc import Sequence
from hashlib import sha256

from sl_tracker.tracking import keys
from sl_tracker.tracking.rows import TRUNK_KEY, Row


def name_trunks(rows: Sequence[Row]) -> None:
    """MLflow's run names need not be unique. The oldest trunk keeps its name as it is."""
    first_with: dict[str, str] = {}
    for row in rows:
        name, key = row.get("run") or row["name"], row[TRUNK_KEY]
        is_first = first_with.setdefault(name, key) == key
        row["run"] = name if is_first else f"{name} ({sha256(key.encode()).hexdigest()[:6]})"


def name_studies(rows: Sequence[Row], apart: Sequence[Row] = ()) -> None:
    """Split each study whose usable rows differ in data, tokenizer or validation set.

    A row of `apart` is also split off when it alone differs, which no row that is left out should be.
    """
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    for row in rows:
        for fact in keys.STUDY_FACTS if not row["left_out"] else ():
            seen[row.get("study", ""), fact].add(_text(row, fact))
    for group, counts_itself in ((rows, False), (apart, True)):
        for row in group:
            study, differing = row.get("study", ""), []
            for fact in keys.STUDY_FACTS:
                value, others = _text(row, fact), seen[study, fact]
                if len(others | {value} if counts_itself else others) > 1:
                    differing.append(f"{fact}={value or 'unknown'}")
            row["study"] = " ".join(filter(None, [study, *differing]))


def _text(row: Row, fact: str) -> str:
    """A number under such a name, as in a column of amounts of "data", names no study."""
    value = row.get(fact)
    return value if isinstance(value, str) else ""
