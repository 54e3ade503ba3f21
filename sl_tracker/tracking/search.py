"""Fetches the runs of experiments: a request for each page, and none for each run."""

from collections import defaultdict
from collections.abc import Sequence

from mlflow import MlflowClient
from mlflow.entities import Run

from sl_tracker.errors import InputError
from sl_tracker.tracking import keys
from sl_tracker.tracking.client import all_runs, find_experiment

_IDS_PER_FILTER = 200


def search(client: MlflowClient, experiments: str | Sequence[str]) -> list[Run]:
    """Every run, deleted ones and analyses too, and the trunks that points have in other experiments."""
    names = [experiments] if isinstance(experiments, str) else list(experiments)
    if not names:
        raise InputError("name at least one experiment")
    ids = sorted({find_experiment(client, name).experiment_id for name in names})
    runs = all_runs(client, ids)
    elsewhere = defaultdict(set)
    for run in runs:
        tags = run.data.tags
        home = tags.get(keys.TRUNK_EXPERIMENT)
        # The id goes into a filter, and anyone can edit a tag.
        if home and home not in ids and tags.get(keys.PARENT, "").isalnum():
            elsewhere[home].add(f"'{tags[keys.PARENT]}'")
    for home, parents in elsewhere.items():
        quoted = sorted(parents)
        for start in range(0, len(quoted), _IDS_PER_FILTER):
            listed = ", ".join(quoted[start : start + _IDS_PER_FILTER])
            runs += all_runs(client, [home], f"attributes.run_id IN ({listed})")
    return runs
