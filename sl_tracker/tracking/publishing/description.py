"""The Markdown that the MLflow UI shows on an analysis run and on its experiment."""

import re

from mlflow import MlflowClient
from mlflow.entities import Experiment, Run

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.ledger import track_record
from sl_tracker.analysis.links import run_url
from sl_tracker.analysis.wording import counted
from sl_tracker.tracking import keys
from sl_tracker.tracking.publishing.artifacts import REPORT_FILE

_WARNINGS_SHOWN = 4
# What can start markup, a list, an emoji or an automatic link.
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~#$@]|:(?=\S)|(?<=www)\.|\A[-+=]|\A\d(?=\d*[.)] )", re.IGNORECASE)


def as_text(text: str) -> str:
    """One line that any Markdown renderer shows as it is. Entities work everywhere; backslashes do not."""
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", " ".join(text.split()))


def describe(analysis: Analysis, run: Run, previous: Run | None) -> str:
    """The UI folds all but the first two lines, so those hold the link and the plan."""
    verdict = analysis.verdict
    opening = [
        f"[Open the report]({run_url('', run.info.experiment_id, run.info.run_id, REPORT_FILE)})",
        f"**{as_text(verdict.headline)}**",
    ]
    if serious := sum(found.serious for found in verdict.warnings):
        opening.append(f"**{counted(serious, 'warning')}**")
    shown = verdict.pressing[:_WARNINGS_SHOWN]
    forecast, *rest = map(as_text, verdict.lines)
    items = [
        forecast,
        *(f"**{d.label}:** {as_text(str(d))}" for d in shown),
        *rest,
    ]
    if len(analysis.ledger):
        items.append(as_text(track_record(analysis.ledger)))
    if more := len(verdict.warnings) - len(shown):
        items.append(f"The report has {counted(more, 'more remark')} on this fit.")
    paragraphs = [" · ".join(opening), "\n".join(f"- {item}" for item in items)]
    if previous:
        address = run_url("", previous.info.experiment_id, previous.info.run_id)
        paragraphs.append(f"[Previous analysis]({address})")
    return "\n\n".join(paragraphs)[: keys.LONGEST_VALUE]


def point_to(client: MlflowClient, experiment: Experiment, run: Run) -> None:
    """Link the experiment to the analysis. Of its description, only our own link is ever replaced."""
    model = run.data.tags[keys.MODEL]
    if experiment.tags.get(keys.LATEST + model) == run.info.run_id:
        return
    # Read again, since someone may have typed in it while the law was being fitted.
    note = client.get_experiment(experiment.experiment_id).tags.get(keys.NOTE, "")
    label = f"[Latest analysis of {as_text(model)}: "
    caveat = " It failed its checks." if run.data.tags.get(keys.CHECKS) == keys.FAILED else ""
    address = run_url("", run.info.experiment_id, run.info.run_id)
    link = f"{label}{as_text(run.data.params[keys.HEADLINE])}{caveat}]({address})"
    linked, replaced = re.subn(re.escape(label) + r"[^\[\]]*\]\([^()\s]*\)", lambda _: link, note)
    if not replaced:
        linked = f"{note}\n\n{link}" if note else link
    if len(linked) <= keys.LONGEST_VALUE:
        client.set_experiment_tag(experiment.experiment_id, keys.NOTE, linked)
    client.set_experiment_tag(experiment.experiment_id, keys.LATEST + model, run.info.run_id)
