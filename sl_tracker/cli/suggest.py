"""`sl-tracker suggest`."""

import argparse

from sl_tracker.cli.output import emit
from sl_tracker.cli.sources import add_source_arguments, load_fit, refuse_fitting_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    add_source_arguments(parser, required=False)


def run(args: argparse.Namespace) -> None:
    from sl_tracker.planning.suggest import suggest

    has_source = args.experiment or args.csv or args.fit or args.published or args.coefficients
    if not has_source:
        refuse_fitting_flags(args, "neither was given")
    names = ("flops", "target_flops", "target_params", "target_tokens", "runs", "sizes", "decay")
    result = suggest(load_fit(args) if has_source else None, **{name: getattr(args, name) for name in names})
    emit(args, vars(result), str(result))
