"""What `fit` and `refit` share: their flags, and the TOML file that can stand in for them."""

import argparse
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sl_tracker.cli.sources import add_source_arguments, columns_of, settings_of
from sl_tracker.errors import InputError

if TYPE_CHECKING:
    from sl_tracker.analysis.options import Options


@dataclass(frozen=True)
class Job:
    experiments: list[str]
    tracking_uri: str | None
    every: str | None
    options: "Options"


def add_job_arguments(parser: argparse.ArgumentParser, *, tables: bool) -> None:
    add_source_arguments(parser, laws=False, tables=tables, required=False)
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings; flags outrank it")
    parser.add_argument("--flops", metavar="C", help="the budget to plan for (default: 10× the largest run)")
    parser.add_argument("--model", metavar="NAME", help="the registered model (default: EXPERIMENT-law)")
    parser.add_argument("--ui-url", metavar="URL", help="the MLflow UI's address, for links in the report")
    parser.set_defaults(every=None, out=None)


def job_of(args: argparse.Namespace) -> Job:
    from sl_tracker.analysis.options import Options

    given = _read(Path(args.config)) if args.config else {}
    named = ("experiment", "tracking_uri", "every", "study", "flops", "model", "ui_url", "out")
    flags = {name: getattr(args, name) for name in named} | settings_of(args) | {"columns": columns_of(args)}
    for name, value in flags.items():
        if isinstance(value, dict) and isinstance(given.get(name), dict):
            given[name] |= value
        elif value is not None:
            given[name] = value
    experiments = given.pop("experiment", [])
    experiments = experiments if isinstance(experiments, list) else [experiments]
    if not (experiments or args.csv):
        raise InputError(
            "name the points with --experiment (or --csv, for fit), or as experiment in --config"
        )
    tracking_uri, every = given.pop("tracking_uri", None), given.pop("every", None)
    return Job(experiments, tracking_uri, every, Options.of(given))


def _read(path: Path) -> dict[str, Any]:
    try:
        given = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    if "out" in given:
        raise InputError(f"{path} sets out, which a scheduled job cannot use; give fit the flag --out")
    experiments = given.get("experiment", [])
    texts = [given.get("tracking_uri", ""), given.get("every", "")]
    texts += experiments if isinstance(experiments, list) else [experiments]
    if wrong := [value for value in texts if not isinstance(value, str)]:
        raise InputError(
            f"in {path}, experiment, tracking_uri and every take text in quotes, not {wrong[0]!r}"
        )
    return given
