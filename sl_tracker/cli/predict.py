"""`sl-tracker predict`."""

import argparse

from sl_tracker.cli.output import emit
from sl_tracker.cli.sources import add_source_arguments, load_fit
from sl_tracker.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--params", required=True, metavar="N", help="model size, such as 7B")
    parser.add_argument("--tokens", required=True, metavar="D", help="training tokens, such as 2T")
    scores = parser.add_argument_group("scores")
    scores.add_argument(
        "--score", metavar="NAME", help="also forecast this column or metric, through the loss"
    )
    scores.add_argument("--chance", type=float, help="the score of guessing (default: fitted)")
    scores.add_argument("--score-ceiling", type=float, help="the best possible score (default: fitted)")
    scores.add_argument("--steps", type=int, metavar="K", help="the score needs K right steps in a row")
    scores.add_argument(
        "--sampling",
        nargs="?",
        const=True,
        metavar="TASK",
        help="compare one sample of this model with many of smaller ones, from columns such as pass@8",
    )
    add_source_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from sl_tracker.fitting.summary import describe_forecast
    from sl_tracker.scores.forecast import forecast_score
    from sl_tracker.scores.sampling import fit_sampling

    options = {"chance": args.chance, "ceiling": args.score_ceiling, "steps": args.steps}
    if not args.score and any(value is not None for value in options.values()):
        raise InputError("--chance, --score-ceiling and --steps describe a score; name it with --score")
    fit = load_fit(args)
    forecast = {str(name): value for name, value in fit.predict(args.params, args.tokens).iloc[0].items()}
    record = forecast | {"count": fit.settings.count, "diagnostics": fit.diagnostics}
    parts = [describe_forecast(fit, forecast)]
    if args.score and (args.score != fit.settings.metric or fit.settings.ceiling is None):
        keys, text = forecast_score(fit, args.score, args.params, args.tokens, **options)
        record |= keys
        parts.append(text)
    if args.sampling:
        sampling = fit_sampling(fit, None if args.sampling is True else args.sampling)
        record["sampling"] = duel = sampling.against(args.params, args.tokens)
        parts.append(str(duel))
    emit(args, record, "\n\n".join(parts))
