"""Finds the logs in folders, joins the attempts at each run, and names the runs."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.limits import MAX_LOG_FOLDERS
from sl_tracker.points.schema import PARAM_COUNTS
from sl_tracker.progress import progress
from sl_tracker.sources.cells import Sheet
from sl_tracker.sources.file_formats import read_bytes
from sl_tracker.sources.formulas import as_number
from sl_tracker.sources.headers import match_header
from sl_tracker.sources.logs import formats
from sl_tracker.sources.logs.axes import with_optimizer_steps
from sl_tracker.sources.logs.formats import LIGHTNING_SETTINGS, Log

TRAINER_STATE, LIGHTNING_LOG = "trainer_state.json", "metrics.csv"
_SETTINGS_FILES = ("config.json", "config.yaml", "args.json", "hparams.json", LIGHTNING_SETTINGS)
_CHECKPOINT = re.compile(r"checkpoint-\d+")
# Lightning and Transformers give each attempt at a run a new folder with a name like these.
_ATTEMPT = re.compile(r"version_\d+|[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_.*")
# These folders say which tool wrote a log, and not whose it is.
_CONTAINERS = {"runs", "logs", "lightning_logs", "tensorboard", "tb", "tb_logs", "csv_logs"}
# Keras and `add_scalars` log each split of one run to a folder of its own.
_SPLIT = re.compile(r"(?:(.+)_)?(train|training|val|valid|validation|eval|test)")
# A resumed run may well have been given other values of these.
_LENGTH = re.compile(r"(max|total|num|train)\w*_(steps|epochs|iters)|rank|^(save|eval|logging)_")
# An attempt may begin this many logging intervals after the last entry of the one before.
_INTERVALS = 2


def is_log(path: Path, chosen: Collection[str] = ()) -> bool:
    """Tell a folder or a file of logs from a table. `chosen` holds the headers that the user named as N."""
    if path.is_dir() or "tfevents" in path.name or path.name == TRAINER_STATE:
        return True
    if path.suffix == ".json":
        return b'"log_history"' in read_bytes(path)
    if path.suffix.lower() != ".csv":
        return False
    # Most tables show in their first lines that they are no log, and need not be read twice.
    start = read_bytes(path, first=4096).replace(b"\0", b"").lower()
    if b"__min" not in start and not (
        b"step" in start and (b" - " in start or path.name.lower() == LIGHTNING_LOG)
    ):
        return False
    sheet = formats.read_log_sheet(path)
    return formats.is_chart(sheet) or (_is_lightning(sheet) and not set(chosen) & set(sheet.headers))


def read_logs(paths: Sequence[Path]) -> dict[str, Log]:
    """Read every run under these folders and in these files, by name."""
    files = sorted({file for path in paths for file in _files(path)}, key=_in_natural_order)
    charts, folders = dict[Path, Log](), _event_logs([file for file in files if "tfevents" in file.name])
    for file in progress([file for file in files if file.suffix.lower() == ".csv"], "Reading logs"):
        if is_log(file) or file.with_name(LIGHTNING_SETTINGS).exists():
            sheet = formats.read_log_sheet(file)
            if formats.is_chart(sheet):
                for log in formats.chart_logs(sheet):
                    _add(charts, log)
            elif file.name.lower() == LIGHTNING_LOG and formats.step_header(sheet):
                _add(folders, formats.lightning_log(sheet))
    for log in folders.values():
        log.settings = _settings_in(log.path) | log.settings
    logs = _join_attempts([log for log in folders.values() if log.histories])
    logs = _with_trainer_states(logs, [file for file in files if file.suffix == ".json"])
    named = _names(logs, paths) | {str(name): with_optimizer_steps(log) for name, log in charts.items()}
    if not named:
        raise InputError(
            f"{', '.join(map(str, paths))} holds no logs that can be read: no TensorBoard event file, whole "
            f"{TRAINER_STATE}, Lightning {LIGHTNING_LOG} or chart export of Weights & Biases"
        )
    return named


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        read_bytes(path, first=1)
        yield path.absolute()
    seen = set()
    for folder, inner, names in os.walk(path.absolute(), followlinks=True):
        # Runs are often gathered by links, which may also lead in a circle.
        is_new = (real := os.path.realpath(folder)) not in seen
        seen.add(real)
        if len(seen) > MAX_LOG_FOLDERS:
            raise InputError(f"{path} holds over {MAX_LOG_FOLDERS:,} folders; name those that hold the logs")
        inner[:] = sorted(name for name in inner if is_new and not name.startswith("."))
        for name in names if is_new else ():
            is_sheet = name == LIGHTNING_LOG or (
                name.endswith(".csv") and (name.startswith("wandb") or Path(folder) == path.absolute())
            )
            if not name.startswith(".") and ("tfevents" in name or name == TRAINER_STATE or is_sheet):
                yield Path(folder, name)


def _is_lightning(sheet: Sheet) -> bool:
    """A table of results may have the same name, but it has sizes and no settings beside it."""
    columns = {meaning.column for meaning in map(match_header, sheet.headers) if meaning}
    has_settings = Path(sheet.file).with_name(LIGHTNING_SETTINGS).exists()
    is_sparse = sheet.cells.isin(["", None]).to_numpy().mean() > 0.25 if len(sheet.cells) else False
    return (
        Path(sheet.file).name.lower() == LIGHTNING_LOG
        and bool(formats.step_header(sheet))
        and (has_settings or is_sparse or not columns & {"params", "flops", *PARAM_COUNTS})
    )


def _event_logs(files: Sequence[Path]) -> dict[Path, Log]:
    logs: dict[Path, Log] = {}
    read = [formats.read_events(file) for file in progress(files, "Reading event files")]
    folders = {log.path for _, log in read}
    for _, log in sorted(read, key=lambda each: each[0]):
        split = _SPLIT.fullmatch(log.path.name)
        if split and (not split[1] or {key.replace("/", "_") for key in log.histories} == {split[1]}):
            log = Log(
                log.path.parent, {f"{split[2]}/{key}": x for key, x in log.histories.items()}, log.settings
            )
        elif log.settings and log.path.parent in folders and log.last_step == 0:
            # `add_hparams` writes to a new folder inside the run's own.
            log = Log(log.path.parent, {}, log.settings)
        _add(logs, log)
    return logs


def _add(logs: dict[Path, Log], log: Log) -> None:
    logs.setdefault(log.path, Log(log.path)).continue_with(log)


def _settings_in(folder: Path) -> dict[str, str]:
    files = [folder / name for name in _SETTINGS_FILES if (folder / name).is_file()]
    return {key: text for file in files for key, text in formats.read_settings(file).items()}


def _join_attempts(logs: Sequence[Log]) -> list[Log]:
    """Join each attempt to the one that it resumed. One that ends before that one did is its branch."""
    joined: dict[Path, list[Log]] = defaultdict(list)
    # The folders of Transformers are named by month and day, which do not sort, but a later one starts later.
    starts = {log: _start(log) for log in logs}
    for log in sorted(logs, key=lambda log: (starts[log][0], _in_natural_order(log.path))):
        family = joined[log.path.parent if _ATTEMPT.fullmatch(log.path.name) else log.path / "alone"]
        start, gap = starts[log]
        reached = (
            each for each in family if starts[each][0] + gap < start <= each.last_step + _INTERVALS * gap
        )
        earlier = [each for each in reached if _are_alike(log, each)]
        # Versions are numbered in order, so the last one before this is the likeliest.
        before = [each for each in earlier if _in_natural_order(each.path) < _in_natural_order(log.path)]
        parent = max(before or earlier, key=lambda each: _in_natural_order(each.path), default=None)
        if parent and log.last_step > parent.last_step:
            parent.continue_with(log)
        else:
            log.trunk = parent
            family.append(log)
    return sorted(
        (log for family in joined.values() for log in family), key=lambda log: _in_natural_order(log.path)
    )


def _start(log: Log) -> tuple[float, float]:
    """Give the step before the log's first one, going by its most frequent metric, and that metric's gap."""
    steps = max((each.steps for each in log.histories.values()), key=len)
    gap = float(np.median(np.diff(steps))) if len(steps) > 1 else float(steps[0])
    return max(float(steps[0]) - gap, 0), gap


def _are_alike(log: Log, earlier: Log) -> bool:
    shared = (key for key in log.settings.keys() & earlier.settings.keys() if not _LENGTH.search(key))
    pairs = ((as_number(log.settings[key]) or 0, as_number(earlier.settings[key]) or 0) for key in shared)
    return not any(abs(ours - theirs) > 0 for ours, theirs in pairs)


def _with_trainer_states(logs: list[Log], files: Sequence[Path]) -> list[Log]:
    """Add the furthest state of each Trainer's folder, to the run that logged to TensorBoard there if any."""
    saved, events = defaultdict(list), defaultdict(list)
    for log in logs:
        events[_run_folder(log.path)].append(log)
    for file in files:
        folder = file.parent.parent if _CHECKPOINT.fullmatch(file.parent.name) else file.parent
        saved[folder if file.name == TRAINER_STATE else file.with_suffix("")].append(file)
    for folder, states in saved.items():
        # Each checkpoint holds the whole history, so only the last whole one and the folder's own are read.
        own = [file for file in states if not _CHECKPOINT.fullmatch(file.parent.name)]
        checkpoints = (formats.read_trainer_state(file) for file in reversed(states) if file not in own)
        read = [*map(formats.read_trainer_state, own), next(filter(None, checkpoints), None)]
        if state := max(filter(None, read), key=lambda log: log.last_step, default=None):
            state.path, state.settings = folder, _settings_in(state.path) | state.settings
            inside = events[folder]
            if len(inside) == 1:
                planned = state.settings.get("max_steps", "")
                state.continue_with(inside[0])
                # The arguments say -1 where the length was given in epochs.
                if not (as_number(state.settings.get("max_steps")) or 0) > 0:
                    state.settings["max_steps"] = planned
                logs.remove(inside[0])
            if len(inside) < 2 and state.histories:
                logs.append(state)
    return logs


def _run_folder(path: Path) -> Path:
    path = path.parent if _ATTEMPT.fullmatch(path.name) else path
    while path.name in _CONTAINERS:
        path = path.parent
    return path


def _names(logs: Sequence[Log], roots: Sequence[Path]) -> dict[str, Log]:
    """Name each run by its folder below the one that was given, less the parts that every tool adds."""
    if not logs:
        return {}
    top = Path(os.path.commonpath([root.absolute() for root in roots]))
    sharing = defaultdict(list)
    for log in logs:
        sharing[_run_folder(log.path)].append(log)
    named = {}
    for folder, same in sharing.items():
        name = folder.relative_to(top).as_posix() if top in folder.parents else folder.name
        for log in same:
            is_inside = top in log.path.parents
            full = log.path.relative_to(top).as_posix() if is_inside else log.path.name
            named[
                name
                if len(same) == 1 and (top in folder.parents or not is_inside or len(logs) == 1)
                else full
            ] = log
    return named


def _in_natural_order(path: Path) -> list[tuple[str, int]]:
    return [(text, int(number or -1)) for text, number in re.findall(r"(\D*)(\d*)", str(path))]
