"""`sl-tracker predict`."""

import argparse

from sl_tracker.cli.output import emit
from sl_tracker.cli.sources import add_source_arguments, load_fit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--params", required=True, metavar="N", help="model size, such as 7B")
    parser.add_argument("--tokens", required=True, metavar="D", help="training tokens, such as 2T")
    add_source_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from sl_tracker.fitting.summary import describe_forecast

    fit = load_fit(args)
    forecast = {str(name): value for name, value in fit.predict(args.params, args.tokens).iloc[0].items()}
    record = forecast | {"count": fit.settings.count, "diagnostics": fit.diagnostics}
    emit(args, record, describe_forecast(fit, forecast))
