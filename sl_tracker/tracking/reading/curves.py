"""`load_curves`, which reads whole curves from MLflow, from logs or from a table."""

import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from sl_tracker.errors import InputError, TooFewPoints
from sl_tracker.points.table import one_study
from sl_tracker.sources.reading import Reading, Source
from sl_tracker.sources.tables import Columns, TableSource


def load_curves(
    source: Source,
    *,
    tracking_uri: str | None = None,
    study: str | None = None,
    columns: Columns | None = None,
    runs: TableSource | None = None,
) -> pd.DataFrame:
    """Read every evaluation of every run, with the learning rates that led up to it. Nothing is written.

    Args:
        source: The names of MLflow experiments, or the paths of logs: TensorBoard folders, Transformers'
            trainer_state.json, Lightning's metrics.csv, chart exports of Weights & Biases, or folders that
            hold them. A table with a `step` column serves too. Text is a path if such a file or folder
            exists, unless `tracking_uri` is given.
        tracking_uri: The store. The default is MLflow's own, as set by MLFLOW_TRACKING_URI.
        study: The study to keep. The default is all of them.
        columns: Maps our names to the runs' keys, or to formulas of them, as for `load_points`.
        runs: For logs, a table with a row for each `run`, and with the `params` and `batch_tokens` that the
            logs leave out. The default is runs.csv in their folder.

    Returns:
        The curves table, ready for `fit_curves`. It begins with `study`, `run`, `params`, `step`, `tokens`,
        `loss` and `lr`. Each decay branch is a run that names its `trunk`, and each row's `schedule` holds
        its run's rates from the first step on.

    Raises:
        TooFewPoints: No run has an evaluation yet.
        InputError: There is no such source or study, or the runs lack a size or need a mapping.
        SlTrackerError: MLflow cannot be reached, or refuses the request.

    Example:
        >>> curves = sl_tracker.load_curves("ladder_curves.csv")
        >>> law = sl_tracker.fit_curves(curves)
    """
    names = _experiment_names(source, tracking_uri)
    if names is None:
        curves = Reading(source, columns, runs=runs).curves
    elif runs is not None:
        raise InputError(f"a table of runs describes logs, and there is no file or folder {source!r}")
    else:
        # MLflow takes seconds to load, and logs do not need it.
        from sl_tracker.tracking.reading.experiments import Experiments
        from sl_tracker.tracking.reading.histories import read_histories

        curves = read_histories(Experiments.read(names, tracking_uri, columns, higher_is_better=False))
    if curves.empty:
        raise TooFewPoints("no run has losses with their steps yet; a table of curves needs a column `step`")
    return curves if study is None else one_study(curves, study).reset_index(drop=True)


def _experiment_names(source: Source, tracking_uri: str | None) -> Sequence[str] | None:
    given = [source] if isinstance(source, str | os.PathLike) else source
    if not isinstance(given, list | tuple) or not (
        names := [each for each in given if isinstance(each, str)]
    ):
        return None
    is_path = len(names) < len(given) or any(os.path.exists(Path(name).expanduser()) for name in names)  # noqa: PTH110
    return names if tracking_uri is not None or not is_path else None
