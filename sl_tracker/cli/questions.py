"""The commands that ask a law a question: predict, plan, suggest and compare."""

import argparse

from sl_tracker.cli.flags import PLAN_REQUEST, SUGGEST_REQUEST, values_of
from sl_tracker.cli.inputs import fit_of, points_of, refuse_fitting_flags, settings_of
from sl_tracker.cli.output import emit
from sl_tracker.errors import InputError
from sl_tracker.fitting.fit_settings import FitSettings


def run_predict(args: argparse.Namespace) -> None:
    from sl_tracker.fitting.summary import describe_forecast
    from sl_tracker.scores.pass_at_k import fit_sampling
    from sl_tracker.scores.score_curve import describe_score, fit_score

    options = {"chance": args.chance, "ceiling": args.score_ceiling, "steps": args.steps}
    if not args.score and any(value is not None for value in options.values()):
        raise InputError("--chance, --score-ceiling and --steps describe a score; name it with --score")
    fit = fit_of(args)
    forecast = {str(name): value for name, value in fit.predict(args.params, args.tokens).iloc[0].items()}
    record = forecast | {"count": fit.settings.count, "diagnostics": fit.diagnostics}
    parts = [describe_forecast(fit, forecast)]
    if args.score and (args.score != fit.settings.metric or fit.settings.ceiling is None):
        keys, text = describe_score(fit_score(fit, args.score, **options), args.params, args.tokens)
        record |= keys
        parts.append(text)
    if args.sampling:
        sampling = fit_sampling(fit, None if args.sampling is True else args.sampling)
        record["sampling"] = comparison = sampling.against(args.params, args.tokens)
        parts.append(str(comparison))
    emit(args, record, "\n\n".join(parts))


def run_plan(args: argparse.Namespace) -> None:
    from sl_tracker.planning.planner import make_plan
    from sl_tracker.planning.plans import Impossible
    from sl_tracker.planning.request import PlanRequest

    request = PlanRequest.parse(values_of(args, PLAN_REQUEST))
    # A mistake in the request is reported before the wait for a fit.
    request.require_question()
    try:
        plan = make_plan(fit_of(args), request)
    except Impossible as error:
        if args.json:
            emit(args, {"impossible": str(error), "nearest": error.nearest.record()}, "")
        raise
    emit(args, plan.record(), str(plan))


def run_suggest(args: argparse.Namespace) -> None:
    from sl_tracker.design.suggest import suggest

    has_source = args.experiment or args.csv or args.fit or args.published or args.coefficients
    if not has_source:
        refuse_fitting_flags(args, "neither was given")
    result = suggest(fit_of(args) if has_source else None, **values_of(args, SUGGEST_REQUEST))
    emit(args, vars(result), str(result))


def run_compare(args: argparse.Namespace) -> None:
    import pandas as pd

    from sl_tracker.comparison.compare import compare_fits, fit_studies

    if args.study is not None:
        raise InputError("compare takes two or more studies: name them with --studies")
    settings = FitSettings(**settings_of(args))
    if args.experiment:
        tables = {name: points_of(args, settings, [name]) for name in args.experiment}
        points = pd.concat(tables.values())
        # Where the runs do not name two studies, each experiment is one.
        if points["study"].nunique() < 2:
            points = pd.concat(table.assign(study=name) for name, table in tables.items())
    else:
        points = points_of(args, settings, None)
    result = compare_fits(fit_studies(points, settings, args.studies), args.baseline, args.flops)
    emit(args, vars(result), str(result))
