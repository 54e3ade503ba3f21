"""Marks a law whose points were withdrawn, in every place where MLflow shows it."""

import html
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import MlflowClient
from mlflow.entities import Run, RunTag
from mlflow.exceptions import MlflowException

from sl_tracker.report.folder import REPORT_FILE
from sl_tracker.tracking import keys
from sl_tracker.tracking.client import files_of
from sl_tracker.tracking.publishing.descriptions import marked
from sl_tracker.tracking.publishing.registration import mark_version
from sl_tracker.tracking.publishing.saved_model import WITHDRAWN_FILE
from sl_tracker.tracking.reading.lineage import Lineage
from sl_tracker.tracking.reading.registry import RegistryRefusal
from sl_tracker.tracking.reading.series import Series

_BODY = re.compile(r'(</head>\s*<body[^>]*>)(?:<p id="withdrawn".*?</p>)?')
_BADGES = re.compile(r'<p class="badges">.*?</p>', re.DOTALL)
_BANNER = (
    '<p id="withdrawn" role="alert" style="position:sticky;top:0;z-index:99;margin:0;padding:1em;'
    'background:#a11;color:#fff;font-weight:bold">Withdrawn: {} Do not plan on this report.</p>'
)


def laws_to_withdraw(
    lineage: Lineage, series: Series, study: str, has_law: bool
) -> Iterator[tuple[Run, str]]:
    """Give the analyses on show that have lost their points, each with the reason.

    Args:
        study: The study that the series is about now.
        has_law: Whether that study's points still give a law. If so, an analysis is withdrawn only once
            most of its points are gone, as when it keeps the alias because later ones failed their checks.
    """
    for run in {run.info.run_id: run for run in (series.best, *series.history[-1:]) if run}.values():
        if run.data.params[keys.MEANING] != lineage.meaning:
            continue
        where = lineage.whereabouts(run)
        gone = where.total - where.feeding[study]
        reason = f"{'all' if gone == where.total else f'{gone / where.total:.0%}'} of its points were"
        if gone and not has_law:
            yield run, f"{reason} left out, deleted or moved, and what remains gives no law."
        elif 2 * gone > where.total:
            yield run, f"{reason} left out, deleted or moved."


def withdraw(client: MlflowClient, series: Series, run: Run, reason: str, successor: str = "") -> Series:
    """Mark the analysis, and give the series as it is then.

    `successor` is the series that has taken over its points. The run's tag is written last, so a job that
    dies on the way leaves the work to the next.
    """
    tags = run.data.tags
    if (tags.get(keys.WITHDRAWN), tags.get(keys.SUCCESSOR, "")) == (reason, successor):
        return series
    _mark_files(client, run, reason)
    with suppress(RegistryRefusal):
        mark_version(client, series, run, reason)
    news = {
        keys.NOTE: marked(tags.get(keys.NOTE, ""), reason),
        keys.RUN_NAME: f"Withdrawn {run.info.run_name.removeprefix('Withdrawn ')}",
        keys.WITHDRAWN: reason,
    }
    if successor or keys.SUCCESSOR in tags:
        news[keys.SUCCESSOR] = successor
    client.log_batch(run.info.run_id, tags=[RunTag(*tag) for tag in news.items()], synchronous=True)
    return series.with_run(client.get_run(run.info.run_id))


def _mark_files(client: MlflowClient, run: Run, reason: str) -> None:
    with TemporaryDirectory() as folder, files_of(client, run) as files:
        notice = Path(folder, WITHDRAWN_FILE)
        notice.parent.mkdir(parents=True)
        notice.write_text(reason, encoding="utf-8")
        # A report that is lost misleads nobody, and must not keep the other marks from being made.
        with suppress(MlflowException, OSError):
            report = Path(files.download_artifacts(REPORT_FILE, folder))
            banner = _BANNER.format(html.escape(reason))
            page = _BADGES.sub("", report.read_text(encoding="utf-8"), count=1)
            report.write_text(_BODY.sub(lambda body: body[1] + banner, page, count=1), encoding="utf-8")
        files.log_artifacts(folder)
