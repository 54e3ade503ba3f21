"""`load_points`, and one read of MLflow experiments that all their studies share."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Experiment, Run

from sl_tracker.errors import InputError
from sl_tracker.points.exclusions import exclude_for_law
from sl_tracker.points.table import one_study
from sl_tracker.sources.formulas import split_choices
from sl_tracker.sources.records import Row
from sl_tracker.sources.runs import rows_to_points
from sl_tracker.sources.tables import Columns
from sl_tracker.tracking import keys
from sl_tracker.tracking.address import resolve_uri
from sl_tracker.tracking.client import SHORT_WAITS, all_runs, connect, explain, find_experiment
from sl_tracker.tracking.reading.run_rows import pending_rows, read_rows

_IDS_PER_FILTER = 200
_TABLES = (".csv", ".tsv", ".xlsx", ".parquet", ".json", ".jsonl", ".md")
_QUIET = SHORT_WAITS | {"MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"}


def load_points(
    experiment: str | Sequence[str],
    *,
    tracking_uri: str | None = None,
    study: str | None = None,
    columns: Columns | None = None,
    higher_is_better: bool = False,
) -> pd.DataFrame:
    """Read the points of MLflow experiments. Nothing is written to MLflow.

    Args:
        experiment: The name of one experiment, or of several to read as one table.
        tracking_uri: The store. The default is MLflow's own, as set by MLFLOW_TRACKING_URI.
        study: The study to keep. The default is all of them.
        columns: Maps our names to the keys of runs that never used the callback, or to formulas of those
            keys. For the callback's points it chooses another metric, as in `{"loss": "bpb"}`. A key
            that maps to None is ignored.
        higher_is_better: Whether `loss` holds a score that rises as models improve.

    Returns:
        The points table, as `read_points` gives it, ready for `fit` or `compare`. Every run that does not
        feed the law has a row too, with its reason in `left_out`.

    Raises:
        TooFewPoints: The experiments have no training runs yet.
        InputError: There is no such experiment or study, or the runs' keys need a mapping.
        SlTrackerError: MLflow cannot be reached, or refuses the request.

    Example:
        >>> points = sl_tracker.load_points("ladder")
        >>> fit = sl_tracker.fit(points)
    """
    if isinstance(experiment, Path) or (
        str(experiment).endswith(_TABLES) and Path(str(experiment)).is_file()
    ):
        raise InputError(f"{experiment} is a file, and load_points reads MLflow experiments; use read_points")
    points = Experiments.read(experiment, tracking_uri, columns, higher_is_better).points
    return exclude_for_law(
        points if study is None else one_study(points, study), higher_is_better=higher_is_better
    )


@dataclass(frozen=True)
class Experiments:
    """What one or several experiments held when they were read. It keeps no connection open.

    Attributes:
        found: The experiments, in the order given.
        runs: Every run by its id, deleted ones and analyses included.
        point_rows, trunk_rows: The runs as rows, before their studies are told apart.
        points: The points table.
        columns, mapping: The keys that the user chose for our columns, and all that were used for other runs.
    """

    uri: str
    found: list[Experiment]
    runs: dict[str, Run]
    point_rows: list[Row]
    trunk_rows: list[Row]
    points: pd.DataFrame
    columns: Mapping[str, str] = field(default_factory=dict)
    mapping: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(
        cls,
        names: str | Sequence[str],
        tracking_uri: str | None,
        columns: Columns | None,
        higher_is_better: bool,
    ) -> "Experiments":
        uri, names = resolve_uri(tracking_uri), [names] if isinstance(names, str) else names
        if not names:
            raise InputError("name at least one experiment")
        with connect(uri) as client:
            found = [find_experiment(client, name) for name in dict.fromkeys(names)]
            runs = _fetch_runs(client, sorted(experiment.experiment_id for experiment in found))
        points, trunks, mapping = read_rows(runs, columns, higher_is_better)
        # A trunk is listed by the budgets that it is still training, or else if no point stands for it.
        branched = {
            run.data.tags.get(keys.PARENT) for run in runs if run.data.tags.get(keys.KIND) == keys.POINT
        }
        by_id, rows = {run.info.run_id: run for run in runs}, list(points)
        for trunk in trunks:
            rows += pending_rows(trunk, by_id[trunk["run_id"]]) or [trunk] * (trunk["run_id"] not in branched)
        return cls(
            uri,
            found,
            by_id,
            points,
            trunks,
            rows_to_points(rows, mapping, higher_is_better),
            split_choices(columns)[0],
            mapping,
        )

    @contextmanager
    def connect(self) -> Iterator[MlflowClient]:
        with connect(self.uri, waits=_QUIET) as client:
            try:
                yield client
            except OSError as error:
                # Artifact transfers raise the HTTP library's own errors, whose text may hold the password.
                raise explain(error, self.uri) from None

    @cached_property
    def running(self) -> dict[str, Run]:
        """The runs that are still going, by id."""
        return {key: run for key, run in self.runs.items() if run.info.status == "RUNNING" and is_active(run)}


def is_active(run: Run) -> bool:
    return bool(run.info.lifecycle_stage == "active")


def _fetch_runs(client: MlflowClient, ids: list[str]) -> list[Run]:
    """Fetch the experiments' runs, and the trunks that their points have in other experiments."""
    runs = all_runs(client, ids)
    elsewhere = defaultdict(set)
    for run in runs:
        tags = run.data.tags
        home = tags.get(keys.TRUNK_EXPERIMENT)
        # The id goes into a filter and anyone can edit a tag, so only letters and digits are accepted.
        if home and home not in ids and tags.get(keys.PARENT, "").isalnum():
            elsewhere[home].add(f"'{tags[keys.PARENT]}'")
    for home, parents in elsewhere.items():
        quoted = sorted(parents)
        for start in range(0, len(quoted), _IDS_PER_FILTER):
            listed = ", ".join(quoted[start : start + _IDS_PER_FILTER])
            runs += all_runs(client, [home], f"attributes.run_id IN ({listed})")
    return runs
