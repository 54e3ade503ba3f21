"""Recognises the rows of a table that an earlier import stored under another id.

An id holds the names of the row's study and run. Where the table states none, they are made up from its other
rows: a study is called after its corpus only once there are two, and seeds are numbered by their loss. Such
names change as the table grows, and from one version to the next.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import sha256

from mlflow.entities import Run

from sl_tracker.points.schema import CONDITIONS
from sl_tracker.sources.headers import match_header
from sl_tracker.tracking import keys
from sl_tracker.tracking.own_runs import PointRun

_RUN = f"{keys.FACT}run"
_CONDITIONS = {column.name for column in CONDITIONS}


def as_imported_before(points: Sequence[PointRun], known: Mapping[str, Run]) -> list[PointRun]:
    """Give each point that is already among `known` its id there, and new points their study's name there."""
    points = [_apart_from_other_corpora(point, known.get(point.id)) for point in points]
    ids, unclaimed = {point.id for point in points}, defaultdict(list)
    for stored_id, run in known.items():
        if stored_id not in ids and keys.TRUNK_ID not in run.data.tags:
            unclaimed[_content(run.data.metrics, run.data.params)].append(stored_id)
    stored_ids, stored_studies = {}, {}
    for point in points if known else ():
        params = point.whole_run.params
        if point.id in known:
            # A run whose write was cut short has no params yet, and takes them as a new one does.
            same = point.id if known[point.id].data.params else None
        else:
            alike = unclaimed[_content(point.stored_metrics, params)]
            if same := next((x for x in alike if _may_share_study(params, known[x].data.params)), None):
                alike.remove(same)
        if same:
            stored_ids[point.id] = same
            stored_studies[point.facts.get("study", "")] = known[same].data.params.get(keys.STUDY, "")

    def as_stored(point: PointRun) -> PointRun:
        facts = dict(point.facts)
        study = facts.pop("study", "")
        if point.id in stored_ids:
            return replace(point, id=stored_ids[point.id], facts=facts)
        study = stored_studies.get(study, study)
        return replace(point, facts=facts | ({"study": study} if study else {}))

    return list(map(as_stored, points))


def _apart_from_other_corpora(point: PointRun, run: Run | None) -> PointRun:
    """Two tables, each on one corpus, may happen to hold the same numbers. They are different results."""
    if run is None:
        return point
    ours, theirs = _conditions(point.whole_run.params), _conditions(run.data.params)
    if ours <= theirs or theirs <= ours:
        return point
    return replace(point, id=f"{point.id}-{sha256(repr(sorted(ours)).encode()).hexdigest()[:16]}")


def _content(metrics: Mapping[str, float], params: Mapping[str, str]) -> tuple[object, ...]:
    """What a row says of itself, whatever other rows its table has."""
    numbers = (metrics.get(keys.POINT_METRIC + name) for name in ("params", "tokens", "loss"))
    return *numbers, re.sub(r" #\d+$", "", params.get(_RUN, "")), _conditions(params)


def _conditions(params: Mapping[str, str]) -> frozenset[str]:
    """The row's corpus, tokenizer and validation set. A header that was once unknown is stored as it was."""
    found = {key: match_header(keys.unescape(key.removeprefix(keys.FACT))) for key in params}
    return frozenset(params[key].casefold() for key, x in found.items() if x and x.column in _CONDITIONS)


def _may_share_study(*rows: Mapping[str, str]) -> bool:
    """Rows that the user has put into different studies are copies, and were meant to be."""
    studies = [params.get(keys.STUDY, "") for params in rows]
    return len(set(studies)) == 1 or any(
        study and set(study.casefold().split(", ")) <= set(", ".join(_conditions(params)).split(", "))
        for study, params in zip(studies, rows, strict=True)
    )
