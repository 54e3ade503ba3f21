"""`sl-tracker plan`."""

import argparse
from collections.abc import Callable

from sl_tracker.cli.output import emit
from sl_tracker.cli.sources import add_source_arguments, load_fit

# Each flag is the keyword of `sl_tracker.plan` with the same name: (name, metavar, help).
FLAGS: dict[str, list[tuple[str, str | tuple[str, str], str]]] = {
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    readers: dict[str, Callable[[str], object]] = {"chance": float, "score_ceiling": float, "steps": int}
    readers["score"] = _named_target
    for title, flags in FLAGS.items():
        group = parser.add_argument_group(title)
        for name, metavar, text in flags:
            read = readers.get(name, str)
            flag = f"--{name.replace('_', '-')}"
            group.add_argument(flag, metavar=metavar, help=text, type=read, nargs=_SEVERAL.get(name))
    add_source_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from sl_tracker.planning.plan import plan
    from sl_tracker.planning.request import Request
    from sl_tracker.planning.result import Impossible

    constraints = {name: getattr(args, name) for flags in FLAGS.values() for name, _, _ in flags}
    # A mistake in the request is reported before the wait for a fit.
    Request.of(constraints)
    try:
        result = plan(load_fit(args), **constraints)
    except Impossible as error:
        if args.json:
            emit(args, {"impossible": str(error), "nearest": error.nearest}, "")
        raise
    emit(args, vars(result), str(result))


def _named_target(text: str) -> dict[str, float]:
    name, _, value = text.rpartition("=")
    try:
        return {name: float(value if name else "")}
    except ValueError:
        raise argparse.ArgumentTypeError(f"takes NAME=VALUE, such as mmlu=0.6, not {text!r}") from None
