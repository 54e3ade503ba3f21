"""The command `run`, and the TOML file that describes its study."""

import argparse
import inspect
import re
from contextlib import chdir
from pathlib import Path
from typing import Any

from sl_tracker.cli.jobs import read_toml
from sl_tracker.cli.output import emit
from sl_tracker.errors import InputError, refuse_unknown
from sl_tracker.running.study import run_study
from sl_tracker.tracking.address import resolve_uri

_KEYWORDS = inspect.signature(run_study).parameters
_TEXTS = ("tracking_uri", "folder")


def run_run(args: argparse.Namespace) -> None:
    path = Path(args.file)
    flags = {name: getattr(args, name) for name in ("flops", "workers", "experiment", "dry_run")}
    flags["tracking_uri"] = args.tracking_uri and resolve_uri(args.tracking_uri)
    keywords = _read_study_file(path) | {name: value for name, value in flags.items() if value}
    required = [name for name, keyword in _KEYWORDS.items() if keyword.default is keyword.empty]
    if missing := [name for name in required if name not in keywords]:
        raise InputError(f"{path} must set {', '.join(missing).replace('train', 'train or command')}")
    # Paths in the file start from its folder, so the study is the same from wherever it is run.
    with chdir(path.parent):
        study = run_study(**keywords)
    emit(args, study.record(), str(study))


def _read_study_file(path: Path) -> dict[str, Any]:
    given = read_toml(path)
    refuse_unknown(given, [*_KEYWORDS, "command"], f"in {path} there is no setting")
    if "command" in given:
        if "train" in given:
            raise InputError(f"{path} sets both train and command; keep one of them")
        given["train"] = given.pop("command")
    for name in _TEXTS:
        if not isinstance(given.get(name, ""), str):
            raise InputError(f"in {path}, {name} takes text in quotes, not {given[name]!r}")
    if isinstance(sizes := given.get("sizes"), dict):
        if strays := sizes.keys() & {*_KEYWORDS, "command"}:
            raise InputError(
                f"in {path}, {min(strays)} stands below [sizes] and so names a size; move it above"
            )
        # TOML's keys are always text, but a width is wanted as a number.
        given["sizes"] = {int(key) if re.fullmatch(r"[1-9]\d*", key) else key: n for key, n in sizes.items()}
    return given
