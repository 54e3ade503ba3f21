"""The commands that ask a law a question: predict, plan, suggest and compare."""

import argparse
from collections.abc import Callable

from sl_tracker.cli.output import emit
from sl_tracker.cli.source_flags import add_source_flags, fit_of, points_of, refuse_fitting_flags, settings_of
from sl_tracker.errors import InputError
from sl_tracker.fitting.fit_settings import FitSettings

# Each flag is the keyword of `sl_tracker.plan` with the same name: (name, metavar, help).
_PLAN_FLAGS: dict[str, list[tuple[str, str | tuple[str, str], str]]] = {
    "budget (the tightest holds)": [
        ("flops", "C", "FLOPs, such as 5.76e23"),
        ("hours", "H", "wall-clock hours on --gpus"),
        ("dollars", "X", "money, at --price"),
    ],
    "goal (at most one)": [
        ("loss", "L", "the loss to reach with the fewest FLOPs"),
        ("score", "NAME=VALUE", "a benchmark score to reach"),
        ("match", ("N", "D"), "a model to equal, such as 70B 1.4T"),
    ],
    "what is known of the score": [
        ("chance", "S", "the score of guessing (default: fitted)"),
        ("score_ceiling", "S", "the best possible score (default: fitted)"),
        ("steps", "K", "the score needs K right steps in a row"),
    ],
    "model": [
        ("params", "N", "the size, or sizes to choose among"),
        ("max_params", "N", "the largest size allowed"),
        ("tokens_per_param", "R", "a fixed ratio, such as 20"),
        ("served_tokens", "Q", "tokens to be served; their FLOPs count with training's"),
        ("within", "LOSS", "the extra loss that bounds the valley (default: 0.01)"),
    ],
    "data": [
        ("unique_tokens", "U", "the size of the corpus; tokens beyond it are repeats"),
        ("max_epochs", "E", "the most passes over it"),
        ("repetition", "fitted|published", "repeat constants (default: fitted, if runs repeated data)"),
        ("quality", "Q", "what one token is worth against the ladder's, such as 0.5"),
    ],
    "hardware": [
        ("gpu", "NAME|PEAK", "A100, H100, B200… or a peak in FLOP/s (default: the ladder's, or H100)"),
        ("gpus", "G", "how many (default: 8)"),
        ("mfu", "F", "the fraction of the peak reached (default: the ladder's, or 0.4)"),
        ("price", "X", "dollars a GPU-hour (default: 2)"),
    ],
}
_SEVERAL: dict[str, int | str] = {"match": 2, "params": "+"}


def predict_flags(parser: argparse.ArgumentParser) -> None:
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
    add_source_flags(parser)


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


def plan_flags(parser: argparse.ArgumentParser) -> None:
    readers: dict[str, Callable[[str], object]] = {"chance": float, "score_ceiling": float, "steps": int}
    readers["score"] = _named_target
    for title, flags in _PLAN_FLAGS.items():
        group = parser.add_argument_group(title)
        for name, metavar, text in flags:
            read = readers.get(name, str)
            flag = f"--{name.replace('_', '-')}"
            group.add_argument(flag, metavar=metavar, help=text, type=read, nargs=_SEVERAL.get(name))
    add_source_flags(parser)


def _named_target(text: str) -> dict[str, float]:
    name, _, value = text.rpartition("=")
    try:
        return {name: float(value if name else "")}
    except ValueError:
        raise argparse.ArgumentTypeError(f"takes NAME=VALUE, such as mmlu=0.6, not {text!r}") from None


def run_plan(args: argparse.Namespace) -> None:
    from sl_tracker.planning.planner import make_plan
    from sl_tracker.planning.plans import Impossible
    from sl_tracker.planning.request import PlanRequest

    request = PlanRequest.parse(
        {name: getattr(args, name) for flags in _PLAN_FLAGS.values() for name, _, _ in flags}
    )
    # A mistake in the request is reported before the wait for a fit.
    request.require_question()
    try:
        plan = make_plan(fit_of(args), request)
    except Impossible as error:
        if args.json:
            emit(args, {"impossible": str(error), "nearest": error.nearest.record()}, "")
        raise
    emit(args, plan.record(), str(plan))


def suggest_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With no source, or a law that has no runs, this designs a whole ladder for --flops."
    parser.add_argument("--flops", metavar="C", help="the compute to spend on these runs")
    parser.add_argument(
        "--target-flops", metavar="C", help="the run to forecast is the optimum at this budget"
    )
    parser.add_argument("--target-params", metavar="N", help="or it has this size")
    parser.add_argument("--target-tokens", metavar="D", help="and this many tokens")
    parser.add_argument("--runs", type=int, default=5, help="the most runs to add to a study (default: 5)")
    parser.add_argument("--sizes", nargs="+", metavar="N", help="the model sizes that you can build")
    parser.add_argument(
        "--decay", type=float, default=0.2, help="a branch's share of its budget (default: 0.2)"
    )
    add_source_flags(parser, required=False)


def run_suggest(args: argparse.Namespace) -> None:
    from sl_tracker.design.suggest import suggest

    has_source = args.experiment or args.csv or args.fit or args.published or args.coefficients
    if not has_source:
        refuse_fitting_flags(args, "neither was given")
    names = ("flops", "target_flops", "target_params", "target_tokens", "runs", "sizes", "decay")
    result = suggest(fit_of(args) if has_source else None, **{name: getattr(args, name) for name in names})
    emit(args, vars(result), str(result))


def compare_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--baseline", metavar="STUDY", help="the study to measure against (default: the first)"
    )
    parser.add_argument("--studies", nargs="+", metavar="STUDY", help="those to compare (default: all)")
    parser.add_argument(
        "--flops", nargs="+", metavar="C", help="budgets (default: those that the data covers)"
    )
    add_source_flags(parser, laws=False)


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
