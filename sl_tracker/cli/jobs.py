"""The commands that write something: fit, refit, import, demo and sync."""

import argparse
import re
import signal
import sys
import tomllib
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from time import sleep, strftime
from typing import TYPE_CHECKING, Any, NoReturn

from sl_tracker.cli.flags import PLANNING, values_of
from sl_tracker.cli.inputs import columns_of, settings_of
from sl_tracker.cli.output import emit
from sl_tracker.errors import InputError, refuse_unknown
from sl_tracker.fitting.fit_settings import FitSettings

if TYPE_CHECKING:
    from sl_tracker.analysis.options import AnalysisOptions

# A settings file takes these flags by name, the fit's settings, and the tables `columns` and `plan`.
_JOB_FLAGS = ("experiment", "tracking_uri", "every", "study", "flops", "model", "ui_url")

_SETTINGS = [setting.name for setting in fields(FitSettings)]
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True)
class Job:
    """What `fit` or `refit` was asked to do, from its flags and its settings file together."""

    experiments: list[str]
    tracking_uri: str | None
    every: str | None
    options: "AnalysisOptions"


def run_fit(args: argparse.Namespace) -> int:
    from sl_tracker.analysis.outcomes import FAILED, WITHDRAWN, Outcomes

    job = _job_of(args)
    if args.csv:
        from sl_tracker.analysis.pipeline import analyze_studies
        from sl_tracker.analysis.study import studies_of_table
        from sl_tracker.report.folder import FolderOutput

        studies = studies_of_table(args.csv, job.options, args.run_table)
        output = FolderOutput(args.out, studies)
        done = analyze_studies(studies, job.options, output)
        outcomes = Outcomes(done, output.finish(done.values(), job.options))
    else:
        from sl_tracker.tracking.analyze import analyze_experiments

        outcomes = analyze_experiments(job.experiments, job.tracking_uri, job.options, out=args.out)
    statuses = {outcome.status for outcome in outcomes}
    emit(args, (outcomes if WITHDRAWN in statuses else outcomes.require_one()).record(), str(outcomes))
    return 1 if FAILED in statuses else 3 if WITHDRAWN in statuses else 0


def run_refit(args: argparse.Namespace) -> int:
    job = _job_of(args)
    return _refit_once(args, job) if job.every is None else _repeat(args, job, _seconds(job.every))


def _refit_once(args: argparse.Namespace, job: Job) -> int:
    from sl_tracker.credentials import public_uri
    from sl_tracker.tracking.address import resolve_uri
    from sl_tracker.tracking.analyze import exit_code, refit

    outcomes = refit(job.experiments, job.tracking_uri, job.options)
    # A scheduler starts in a folder and with variables of its own, so the log says which store was meant.
    store, code = public_uri(resolve_uri(job.tracking_uri)), exit_code(outcomes)
    text = f"{strftime('%Y-%m-%d %H:%M:%S')} {', '.join(job.experiments)} at {store}\n{outcomes}"
    emit(args, outcomes.record() | {"tracking_uri": store, "exit_code": code}, text)
    return code


def _repeat(args: argparse.Namespace, job: Job, seconds: float) -> NoReturn:
    # As process 1 of a container, Python would ignore the request to stop.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    while True:
        try:
            _refit_once(args, job)
        except Exception as error:
            print(f"sl-tracker: {error}; trying again in {job.every}", file=sys.stderr)
        sys.stdout.flush()
        sleep(seconds)


def _seconds(text: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*) ?([smhd])", text)
    if not found or not 1 <= (seconds := float(found[1]) * _SECONDS[found[2]]) <= 365 * _SECONDS["d"]:
        raise InputError(f"every takes a time from 1s to 365d with its unit, such as 30m, not {text!r}")
    return seconds


def _job_of(args: argparse.Namespace) -> Job:
    from sl_tracker.analysis.options import AnalysisOptions

    given = _read_settings_file(Path(args.config)) if args.config else {}
    flags = {name: vars(args).get(name) for name in _JOB_FLAGS} | {"columns": columns_of(args)}
    # The budget in FLOPs is a setting of the job itself, and the planner's other flags join the table `plan`.
    planning = {name: value for name, value in values_of(args, PLANNING).items() if name != "flops"}
    flags["plan"] = planning or None
    for name, value in (flags | settings_of(args)).items():
        if isinstance(value, dict) and isinstance(given.get(name), dict):
            given[name] |= value
        elif value is not None:
            given[name] = value
    experiments = given.pop("experiment", [])
    experiments = experiments if isinstance(experiments, list) else [experiments]
    if not (experiments or vars(args).get("csv")):
        raise InputError(
            "name the points with --experiment (or --csv, for fit), or as experiment in --config"
        )
    tracking_uri, every = given.pop("tracking_uri", None), given.pop("every", None)
    settings = FitSettings(**{name: given.pop(name) for name in _SETTINGS if name in given})
    return Job(experiments, tracking_uri, every, AnalysisOptions.parse(settings, **given))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def _read_settings_file(path: Path) -> dict[str, Any]:
    given = read_toml(path)
    if "out" in given:
        raise InputError(f"{path} sets out, which a scheduled job cannot use; give fit the flag --out")
    refuse_unknown(given, [*_JOB_FLAGS, "columns", "plan", *_SETTINGS], "there is no setting")
    experiments = given.get("experiment", [])
    texts = [given.get("tracking_uri", ""), given.get("every", "")]
    texts += experiments if isinstance(experiments, list) else [experiments]
    if wrong := [value for value in texts if not isinstance(value, str)]:
        raise InputError(
            f"in {path}, experiment, tracking_uri and every take text in quotes, not {wrong[0]!r}"
        )
    return given


def run_import(args: argparse.Namespace) -> None:
    from sl_tracker.tracking.importer import import_points

    imported = import_points(
        args.file,
        args.experiment,
        tracking_uri=args.tracking_uri,
        columns=columns_of(args),
        study=args.study,
        runs=args.run_table,
    )
    emit(args, vars(imported), str(imported))


def run_demo(args: argparse.Namespace) -> None:
    from sl_tracker.demo.demo import run_demo_study

    demo = run_demo_study(args.out, args.experiment, args.tracking_uri, args.text, args.steps)
    emit(args, demo.record(), str(demo))


def run_sync(args: argparse.Namespace) -> int:
    from sl_tracker.tracking.spool.sync import sync

    synced = sync(args.spool, tracking_uri=args.tracking_uri, workspace=args.workspace)
    emit(args, asdict(synced), str(synced))
    for problem in synced.problems:
        print(f"sl-tracker: {problem}", file=sys.stderr)
    return 1 if synced.problems else 0
