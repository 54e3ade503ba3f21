"""What an analysis run shows in the MLflow UI: metrics, params, and the descriptions that link to it."""

import math
import re
from collections.abc import Sequence
from dataclasses import asdict

from mlflow import MlflowClient
from mlflow.entities import Experiment, Metric, Param, Run, RunTag

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.ledger import track_record
from sl_tracker.analysis.study import MlflowUi
from sl_tracker.report.folder import REPORT_FILE
from sl_tracker.tracking import keys
from sl_tracker.tracking.mlflow_internals import current_workspace
from sl_tracker.tracking.reading.series import number_of
from sl_tracker.tracking.reading.tracked_study import TrackedStudy
from sl_tracker.version import __version__
from sl_tracker.wording import pluralize

_WARNINGS_SHOWN = 4
# These characters can start markup, a list, an emoji or an automatic link.
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~#$@]|:(?=\S)|(?<=www)\.|\A[-+=]|\A\d(?=\d*[.)] )", re.IGNORECASE)

# The target budget may grow with the ladder, so the optimum is also logged at powers of ten, which stay put.
_FIXED_BUDGETS = 3
_EARLIER_CHARTED = 50
# Version 0.1.0 logged the held-out error under this key, and the chart of a stored series carries on from it.
_FORMER_KEYS = {keys.FIT_METRIC + "hidden_size_error": keys.FIT_METRIC + "holdout_error"}


def fill_run(client: MlflowClient, run: Run, analysis: Analysis, study: TrackedStudy) -> None:
    number, earlier = study.series.next_number, study.earlier_runs
    facts = {**asdict(analysis.fit.settings), "study": analysis.fit.study, "version": __version__}
    params = {keys.FACT + name: str(value) for name, value in facts.items()}
    params |= {keys.FINGERPRINT: study.fingerprint, keys.MEANING: study.meaning}
    params |= {keys.NUMBER: str(number), keys.HEADLINE: analysis.verdict.headline}
    client.log_batch(
        run.info.run_id,
        _metrics(analysis, number, run.info.start_time, earlier),
        [Param(key, text[: keys.LONGEST_VALUE]) for key, text in params.items()],
        [RunTag(keys.NOTE, _description(analysis, run, earlier[-1] if earlier else None))],
        synchronous=True,
    )


def _metrics(analysis: Analysis, number: int, time: int, history: Sequence[Run]) -> list[Metric]:
    """Use the analysis's number as the step, and add the earlier analyses, so that one run charts all."""
    values = {keys.key(keys.FIT_METRIC, name): x for name, x in _values(analysis).items() if math.isfinite(x)}
    values[keys.FIT_METRIC + "number"] = number
    earlier = [
        (
            {_FORMER_KEYS.get(key, key): x for key, x in run.data.metrics.items()},
            run.info.start_time,
            number_of(run),
        )
        for run in history[-_EARLIER_CHARTED:]
    ]
    return [
        Metric(key, float(known[key]), logged_at, step)
        for known, logged_at, step in [*earlier, (values, time, number)]
        for key in values
        if key in known
    ]


def _values(analysis: Analysis) -> dict[str, float]:
    fit = analysis.fit
    values = {
        **fit.coefficients,
        **{f"standard_error/{name}": error for name, error in fit.errors.items()},
        "objective": fit.objective,
        "holdout_error": fit.holdout_error,
        "points": len(fit.sample),
        "left_out": len(fit.points) - len(fit.sample),
    }
    if len(ledger := analysis.ledger):
        values |= {"ledger/inside": ledger["inside"].mean(), "ledger/error": ledger["error"].abs().mean()}
    if analysis.optimum:
        values |= {f"optimum/{name}": value for name, value in asdict(analysis.optimum).items()}
        first = math.ceil(math.log10(fit.sample.flops.max()))
        powers = range(first, first + _FIXED_BUDGETS)
        sizes = fit.ridge([10.0**power for power in powers])["params"]
        values |= {f"optimum/params_at_1e{power}": size for power, size in zip(powers, sizes, strict=True)}
    return values


def escape_markdown(text: str) -> str:
    """Make one line that any Markdown renderer shows as it is.

    Entities work everywhere, unlike backslashes.
    """
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", " ".join(text.split()))


def _description(analysis: Analysis, run: Run, previous: Run | None) -> str:
    """Describe the analysis.

    The UI folds all but the first two lines, so those hold the link and the plan.
    """
    verdict = analysis.verdict
    opening = [f"[Open the report]({_link(run, REPORT_FILE)})", f"**{escape_markdown(verdict.headline)}**"]
    if serious := sum(found.serious for found in verdict.warnings):
        opening.append(f"**{pluralize(serious, 'warning')}**")
    shown = verdict.urgent[:_WARNINGS_SHOWN]
    forecast, *rest = map(escape_markdown, verdict.lines)
    items = [forecast, *(f"**{d.label}:** {escape_markdown(str(d))}" for d in shown), *rest]
    if len(analysis.ledger):
        items.append(escape_markdown(track_record(analysis.ledger)))
    if more := len(verdict.warnings) - len(shown):
        items.append(f"The report has {pluralize(more, 'more remark')} on this fit.")
    paragraphs = [" · ".join(opening), "\n".join(f"- {item}" for item in items)]
    if previous:
        paragraphs.append(f"[Previous analysis]({_link(previous)})")
    return "\n\n".join(paragraphs)[: keys.LONGEST_VALUE]


def link_experiment(client: MlflowClient, experiment: Experiment, run: Run) -> None:
    """Link the experiment to the analysis. Of its description, only our own link is ever replaced."""
    model = run.data.tags[keys.MODEL]
    if experiment.tags.get(keys.LATEST + model) == run.info.run_id:
        return
    # Read again, since someone may have typed in it while the law was being fitted.
    note = client.get_experiment(experiment.experiment_id).tags.get(keys.NOTE, "")
    label = f"[Latest analysis of {escape_markdown(model)}: "
    caveat = " It failed its checks." if run.data.tags.get(keys.CHECKS) == keys.FAILED else ""
    link = f"{label}{escape_markdown(run.data.params[keys.HEADLINE])}{caveat}]({_link(run)})"
    linked, replaced = re.subn(re.escape(label) + r"[^\[\]]*\]\([^()\s]*\)", lambda _: link, note)
    if not replaced:
        linked = f"{note}\n\n{link}" if note else link
    if len(linked) <= keys.LONGEST_VALUE:
        client.set_experiment_tag(experiment.experiment_id, keys.NOTE, linked)
    client.set_experiment_tag(experiment.experiment_id, keys.LATEST + model, run.info.run_id)


def _link(run: Run, artifact: str = "") -> str:
    """Give an address relative to the UI's own page, so that it holds however the UI is reached."""
    return MlflowUi("", current_workspace()).run_url(run.info.experiment_id, run.info.run_id, artifact)
