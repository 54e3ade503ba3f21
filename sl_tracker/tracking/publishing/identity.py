"""What a study's analyses are called, and the digests that say whether its inputs changed."""

import hashlib
from collections.abc import Collection, Sequence

import pandas as pd

from sl_tracker import __version__
from sl_tracker.analysis.names import digest, slug
from sl_tracker.analysis.options import Options
from sl_tracker.points.table import usable


def model_name(experiments: Sequence[str], study: str, options: Options) -> str:
    """It does not depend on what other studies there are, so a new one renames nothing."""
    if options.model and options.study is not None:
        return options.model
    metric = options.settings.metric
    name = (
        options.model
        or f"{slug(*sorted(experiments))}-{'law' if metric == 'loss' else slug(metric) + '-law'}"
    )
    return f"{name}.{slug(study)}" if study else name


def meaning(options: Options) -> str:
    """Analyses that differ in this give other things the names `params`, `tokens` and `loss`."""
    return digest(options.mapping, options.settings.count, options.settings.ceiling)


def fingerprint(points: pd.DataFrame, options: Options, running: Collection[str]) -> str:
    """Runs that are still going are no input yet: they change all the time, and feed no law."""
    rows = points[~points["run_id"].isin(running)].sort_values("run_id")
    # A column with no value here belongs to another study.
    used = usable(rows).dropna(axis="columns", how="all").sort_index(axis="columns")
    left_out = rows.loc[rows["left_out"] != "", ["run_id", "left_out"]]
    tables = "".join(
        table.to_json(orient="split", index=False, double_precision=15) for table in (used, left_out)
    )
    asked = options.settings, options.columns, options.flops, options.plan, options.ui_url
    return digest(__version__, asked, hashlib.sha256(tables.encode()).hexdigest())
