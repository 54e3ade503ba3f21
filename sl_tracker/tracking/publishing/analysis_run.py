"""What an analysis run shows in the MLflow UI: its name, tags, metrics, params and description."""

import math
import re
from collections.abc import Sequence
from dataclasses import asdict

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from sl_tracker.analysis.analysis import Analysis
from sl_tracker.analysis.ledger import of_laws, track_record
from sl_tracker.points.table import without_estimates
from sl_tracker.report.folder import REPORT_FILE
from sl_tracker.tracking import keys
from sl_tracker.tracking.publishing.descriptions import address_of, escape_markdown
from sl_tracker.tracking.reading.lineage import name_points
from sl_tracker.tracking.reading.series import number_of
from sl_tracker.tracking.reading.tracked_study import TrackedStudy
from sl_tracker.version import __version__
from sl_tracker.wording import pluralize

_WARNINGS_SHOWN = 4

# The target budget may grow with the ladder, so the optimum is also logged at powers of ten, which stay put.
_FIXED_BUDGETS = 3
_EARLIER_CHARTED = 50
# Version 0.1.0 logged the held-out error under this key, and the chart of a stored series carries on from it.
_FORMER_KEYS = {keys.FIT_METRIC + "hidden_size_error": keys.FIT_METRIC + "holdout_error"}


def create_draft(client: MlflowClient, analysis: Analysis, study: TrackedStudy) -> Run:
    series, lineage, verdict = study.series, study.lineage, analysis.verdict
    tags = {
        **watch_tags(study),
        **keys.marks(keys.ANALYSIS),
        keys.SERIES: series.id,
        keys.MODEL: series.model.name,
        keys.CHOSEN_MODEL: lineage.choice,
        keys.EXPERIMENTS: " ".join(lineage.experiment_ids),
        keys.POINTS: name_points(without_estimates(analysis.fit.points)),
        keys.FOLLOWS: str(series.head),
        keys.CHECKS: keys.FAILED if any(d.serious for d in analysis.fit.diagnostics) else keys.PASSED,
        keys.WARNINGS: ", ".join(sorted({d.name for d in verdict.warnings if d.serious})),
        keys.CAVEAT: verdict.caveat,
        keys.GIVEN: verdict.given,
        keys.SIZE_UNIT: analysis.fit.settings.size_unit,
    }
    return client.create_run(
        study.experiments.found[0].experiment_id,
        tags={key: keys.value(value) for key, value in tags.items() if value},
        run_name=_run_name(study),
    )


def _run_name(study: TrackedStudy) -> str:
    """The runs table shows about twenty characters, so what tells analyses apart goes first."""
    options, names = study.lineage.options, list(study.lineage.studies - {""})
    starts = (study.name[: gap.end()] for gap in re.finditer(r"[ _./-]+(?=.)", study.name))
    shared = max((s for s in starts if len(names) > 1 and all(n.startswith(s) for n in names)), default="")
    metric = "" if options.settings.metric == "loss" else options.settings.metric
    parts = [f"#{study.series.next_number}", study.name.removeprefix(shared), metric, study.series.model.name]
    return keys.value(" ".join(filter(None, parts)))[: keys.LONGEST_NAME]


def watch_tags(study: TrackedStudy) -> dict[str, str]:
    words = " ".join(f"{found.name.capitalize()}: {found.finding}" for found in study.watch.statuses.values())
    return {
        keys.WATCH: words[: keys.LONGEST_VALUE],
        keys.OFF_TRACK: " ".join(study.watch.off_track),
        keys.WATCHED: study.trunks_digest,
    }


def fill_run(client: MlflowClient, run: Run, analysis: Analysis, study: TrackedStudy) -> None:
    number, earlier = study.series.next_number, study.earlier_runs
    facts = {**asdict(analysis.fit.settings), "study": analysis.fit.study, "version": __version__}
    params = {keys.FACT + name: str(value) for name, value in facts.items()}
    params |= {keys.FINGERPRINT: study.fingerprint, keys.MEANING: study.lineage.meaning}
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
    if len(ledger := of_laws(analysis.ledger)):
        values |= {"ledger/inside": ledger["inside"].mean(), "ledger/error": ledger["error"].abs().mean()}
    if analysis.optimum:
        values |= {f"optimum/{name}": value for name, value in asdict(analysis.optimum).items()}
        first = math.ceil(math.log10(fit.sample.flops.max()))
        powers = range(first, first + _FIXED_BUDGETS)
        sizes = fit.ridge([10.0**power for power in powers])["params"]
        values |= {f"optimum/params_at_1e{power}": size for power, size in zip(powers, sizes, strict=True)}
    return values


def _description(analysis: Analysis, run: Run, previous: Run | None) -> str:
    """Describe the analysis.

    The UI folds all but the first two lines, so those hold the link and the plan.
    """
    verdict = analysis.verdict
    answer = " ".join(filter(None, [verdict.caveat, verdict.headline, verdict.given]))
    opening = [f"[Open the report]({address_of(run, REPORT_FILE)})", f"**{escape_markdown(answer)}**"]
    shown = verdict.urgent[:_WARNINGS_SHOWN]
    forecast, *rest = map(escape_markdown, verdict.lines)
    items = [forecast, *(f"**{d.label}:** {escape_markdown(str(d))}" for d in shown), *rest]
    if len(analysis.ledger):
        items.append(escape_markdown(track_record(analysis.ledger)))
    if more := len(verdict.warnings) - len(shown):
        items.append(f"The report has {pluralize(more, 'more remark')} on this fit.")
    paragraphs = [" · ".join(opening), "\n".join(f"- {item}" for item in items)]
    if previous:
        paragraphs.append(f"[Previous analysis]({address_of(previous)})")
    return "\n\n".join(paragraphs)[: keys.LONGEST_VALUE]
