"""The commands that ask a law a question: predict, plan, suggest and compare."""

import argparse
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from sl_tracker.cli.flags import PLANNING, SUGGEST_REQUEST, TRAINING_DATA, values_of
from sl_tracker.cli.inputs import fit_of, laws_of, read_source, refuse_fitting_flags, settings_of
from sl_tracker.cli.output import emit
from sl_tracker.errors import InputError
from sl_tracker.fitting.fit_settings import FitSettings

if TYPE_CHECKING:
    from sl_tracker.comparison.comparison import Comparison
    from sl_tracker.design.suggestion import Suggestion
    from sl_tracker.fitting.result import Fit

# This is the code with which `refit` says that something needs a look.
_FAILED_CHECKS = 3


def run_predict(args: argparse.Namespace) -> None:
    from sl_tracker.fitting.repeated_data import TrainingData
    from sl_tracker.fitting.result import forecast_runs
    from sl_tracker.fitting.run_findings import findings_on
    from sl_tracker.fitting.summary import describe_forecast, describe_sources
    from sl_tracker.planning.request import PlanRequest

    if not args.score and (args.chance, args.score_ceiling, args.steps) != (None, None, None):
        raise InputError("--chance, --score-ceiling and --steps describe a score; name it with --score")
    asked = PlanRequest.parse(values_of(args, TRAINING_DATA))
    fit = fit_of(args)
    data = TrainingData.of(fit, asked.unique_tokens, asked.repetition, asked.quality)
    row = forecast_runs(fit, args.params, args.tokens, data, args.level, args.at).iloc[0]
    forecast = {str(name): value for name, value in row.items()}
    findings = findings_on(fit, forecast, data)
    record = forecast | {"count": fit.settings.count, "diagnostics": fit.diagnostics, "columns": fit.columns}
    record |= findings.record()
    parts = [describe_forecast(fit, forecast, data)]
    if args.score and (args.score != fit.settings.metric or fit.settings.ceiling is None):
        from sl_tracker.scores.score_curve import describe_score, fit_score

        curve = fit_score(fit, args.score, chance=args.chance, ceiling=args.score_ceiling, steps=args.steps)
        size, fresh = data.worth(forecast["params"], forecast["tokens"] if args.tokens else 1.0)
        keys, text = describe_score(curve, size.flat[0], fresh.flat[0], args.level)
        record |= keys
        parts.append(text)
    if args.sampling:
        from sl_tracker.scores.pass_at_k import fit_sampling

        if asked.given:
            raise InputError(
                f"--sampling assumes the ladder's own data, so it takes no {next(iter(asked.given))}"
            )
        if args.tokens is None:
            raise InputError("--sampling needs the run's training tokens; give --tokens")
        sampling = fit_sampling(fit, None if args.sampling is True else args.sampling)
        record["sampling"] = comparison = sampling.against(args.params, args.tokens, level=args.level)
        parts.append(str(comparison))
    emit(args, record, "\n".join([findings.around(*parts), "", *describe_sources(fit)]))


def run_plan(args: argparse.Namespace) -> int:
    from sl_tracker.curves.of_study import curve_law_beside
    from sl_tracker.planning.expected_curve import with_curve
    from sl_tracker.planning.planner import make_plan
    from sl_tracker.planning.plans import Impossible
    from sl_tracker.planning.request import PlanRequest
    from sl_tracker.points.table import write_csv

    request = PlanRequest.parse(values_of(args, PLANNING))
    # A mistake in the request is reported before the wait for a fit. A law that holds N and D needs no
    # budget.
    if not (args.inputs or args.mixture or args.fit):
        request.require_question()
    fit, curve_law = laws_of(args)
    try:
        plan = make_plan(fit, request, args.level)
    except Impossible as error:
        if args.json:
            emit(args, {"impossible": str(error), "nearest": error.nearest.record()}, "")
        raise
    plan = with_curve(
        plan,
        fit,
        request,
        curve_law_beside(args.curves, fit.points) if args.curves else curve_law(),
        is_needed=bool(args.curve_out),
    )
    if args.curve_out:
        write_csv(plan.curve, args.curve_out)
    emit(args, plan.record(), str(plan))
    return _FAILED_CHECKS if plan.failed_checks else 0


def run_suggest(args: argparse.Namespace) -> None:
    from sl_tracker.design.suggest import suggest

    has_source = args.experiment or args.csv or args.fit or args.published or args.coefficients
    if not has_source:
        refuse_fitting_flags(args, "neither was given")
    fit = fit_of(args) if has_source else None
    result = suggest(fit, **values_of(args, SUGGEST_REQUEST))
    _emit_with_evidence(args, result, vars(result), {"": fit} if fit else {})


def run_compare(args: argparse.Namespace) -> None:
    import pandas as pd

    from sl_tracker.comparison.compare import JointFit
    from sl_tracker.comparison.recipes import recipes_of

    if args.study is not None:
        raise InputError("compare takes two or more studies: name them with --studies")
    settings = FitSettings(**settings_of(args))
    if args.experiment:
        tables = {name: read_source(args, settings, [name]).points for name in args.experiment}
        points = pd.concat(tables.values())
        # Where the runs do not name two studies, each experiment is one.
        if points["study"].nunique() < 2:
            points = pd.concat(table.assign(study=name) for name, table in tables.items())
    else:
        points = read_source(args, settings, None).points
    recipes = recipes_of(points, settings, args.studies)
    result = JointFit(recipes, args.baseline, args.level).at(args.flops)
    fits = {name: recipe.fit for name, recipe in recipes.items() if recipe.fit}
    _emit_with_evidence(args, result, result.record(), fits)


def _emit_with_evidence(
    args: argparse.Namespace,
    result: "Suggestion | Comparison",
    record: Mapping[str, object],
    fits: "Mapping[str, Fit]",
) -> None:
    """Print an answer between the doubts about its laws, by study, and the columns that they came from."""
    from sl_tracker.fitting.findings import Findings
    from sl_tracker.points.origins import describe_origins

    doubts = Findings(
        replace(found, finding=f"In {study}: {found.finding}") if study else found
        for study, fit in fits.items()
        for found in fit.findings.doubts
    )
    # The answer's own notes hold the serious ones too, for those who print it from Python.
    told = tuple(str(found) for fit in fits.values() for found in fit.findings.doubts)
    answer = replace(result, notes=tuple(note for note in result.notes if not note.endswith(told)))
    origins = dict.fromkeys(describe_origins(fit.columns) for fit in fits.values())
    columns = next((fit.columns for fit in fits.values()), {})
    text = "\n".join(filter(None, [doubts.around(str(answer)), *origins]))
    emit(args, {**record, **doubts.record(), "columns": columns}, text)
