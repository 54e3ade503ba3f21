"""`sl-tracker refit`."""

import argparse
import re
import signal
import sys
from time import sleep, strftime
from typing import NoReturn

from sl_tracker.cli.job import Job, add_job_arguments, job_of
from sl_tracker.cli.output import emit
from sl_tracker.errors import InputError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, tables=False)
    parser.add_argument("--every", metavar="30m", help="repeat until stopped; in s, m, h or d")
    parser.epilog = "Exit codes: 0 fine, 1 could not run, 3 ran and something needs a look."


def run(args: argparse.Namespace) -> int:
    job = job_of(args)
    return _once(args, job) if job.every is None else _repeat(args, job, _seconds(job.every))


def _once(args: argparse.Namespace, job: Job) -> int:
    from sl_tracker.tracking.address import public_uri, resolve_uri
    from sl_tracker.tracking.refit import exit_code, refit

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
            _once(args, job)
        except Exception as error:
            print(f"sl-tracker: {error}; trying again in {job.every}", file=sys.stderr)
        sys.stdout.flush()
        sleep(seconds)


def _seconds(text: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*) ?([smhd])", text)
    if not found or not 1 <= (seconds := float(found[1]) * _SECONDS[found[2]]) <= 365 * _SECONDS["d"]:
        raise InputError(f"every takes a time from 1s to 365d with its unit, such as 30m, not {text!r}")
    return seconds
